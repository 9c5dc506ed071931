// Preloaded, it keeps the bytes that a process has allocated and not freed in $LIVE_HEAP_DIR/PID.
// The file is one 64-bit integer, renewed five times a second. Needs glibc 2.33.

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int file;

static void *report(void *unused) {
    for (;;) {
        struct mallinfo2 heap = mallinfo2();
        uint64_t bytes = heap.uordblks + heap.hblkhd;
        if (pwrite(file, &bytes, sizeof bytes, 0) < 0) return unused;
        usleep(200000);
    }
}

__attribute__((constructor)) static void start(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", getenv("LIVE_HEAP_DIR"), getpid());
    file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    // The thread must take none of the program's signals.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    pthread_create(&thread, NULL, report, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}
