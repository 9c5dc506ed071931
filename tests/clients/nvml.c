// A stand-in for NVML over ptxsim's devices. A device has an uncorrected ECC error while it has a file in the folder
// of PTXSIM_FAULTS, and raises Xid 48 when that appears. It is hot and throttled while the folder has a file "hot".

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, TIMEOUT = 10, XID_EVENT = 8, HARDWARE_THERMAL = 0x40, DEVICES = 64 };

typedef struct { int number, is_watched, has_raised; } Device;
typedef struct { Device *device; uint64_t type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned version; uint64_t total, reserved, free, used; } Memory;

static Device devices[DEVICES];

static int has_file(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("PTXSIM_FAULTS"), name);
    return access(path, F_OK) == 0;
}

static int is_broken(const Device *device) {
    char name[16];
    snprintf(name, sizeof name, "%d", device->number);
    return has_file(name);
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlEventSetCreate(void **set) { return *set = devices, SUCCESS; }
int nvmlEventSetFree(void *set) { return SUCCESS; }
int nvmlDeviceRegisterEvents(Device *device, uint64_t types, void *set) { return device->is_watched = 1, SUCCESS; }
int nvmlDeviceGetTemperature(Device *device, int sensor, unsigned *out) { return *out = has_file("hot") ? 93 : 50, SUCCESS; }
int nvmlDeviceGetPowerUsage(Device *device, unsigned *out) { return *out = 300000, SUCCESS; }
int nvmlDeviceGetMemoryInfo_v2(Device *device, Memory *out) { return out->used = 1 << 30, SUCCESS; }
int nvmlDeviceGetTotalEccErrors(Device *device, int type, int counter, uint64_t *out) { return *out = is_broken(device), SUCCESS; }

int nvmlDeviceGetCurrentClocksThrottleReasons(Device *device, uint64_t *out) {
    return *out = has_file("hot") ? HARDWARE_THERMAL : 0, SUCCESS;
}

// ptxsim's UUIDs end with the device's number.
int nvmlDeviceGetHandleByUUID(const char *uuid, Device **out) {
    int number = strtol(uuid + strlen(uuid) - 2, NULL, 16) % DEVICES;
    devices[number].number = number;
    return *out = &devices[number], SUCCESS;
}

int nvmlEventSetWait_v2(void *set, Event *event, unsigned milliseconds) {
    for (unsigned waited = 0; waited < milliseconds; waited += 20, usleep(20000)) {
        for (Device *device = devices; device < devices + DEVICES; device++) {
            if (device->is_watched && !device->has_raised && is_broken(device)) {
                device->has_raised = 1;
                return *event = (Event){device, XID_EVENT, 48}, SUCCESS;
            }
        }
    }
    return TIMEOUT;
}
