// Preloaded, it makes a server leak 64 KiB for each connection that it accepts.

#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int accept4(int listener, void *address, void *length, int flags) {
    int connection = syscall(SYS_accept4, listener, address, length, flags);
    if (connection >= 0) memset(malloc(1 << 16), 1, 1 << 16);
    return connection;
}
