/* The few NVML calls that oarlock makes, for a host with four GPUs. The last has two MIG instances.
 * A handle is a GPU's index plus 1, or an instance's index plus 100. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
typedef intptr_t Handle;

int nvmlInitWithFlags(unsigned flags) { return atoi(getenv("FAKE_NVML_ERROR") ?: "0"); }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 4, SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *gpu) { return *gpu = index + 1, SUCCESS; }
int nvmlDeviceGetGpuInstanceId(Handle mig, unsigned *id) { return *id = mig - 99, SUCCESS; }
int nvmlDeviceGetComputeInstanceId(Handle mig, unsigned *id) { return *id = 0, SUCCESS; }

int nvmlDeviceGetUUID(Handle device, char *uuid, unsigned size) {
    if (device >= 100)
        snprintf(uuid, size, "MIG-%d%d-ffff", (int)device - 100, (int)device - 100);
    else
        snprintf(uuid, size, "GPU-a%d-ffff", (int)device - 1);
    return SUCCESS;
}

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device;
} PciInfo;

/* The GPUs are on the buses a0 to a3. */
int nvmlDeviceGetPciInfo_v3(Handle gpu, PciInfo *pci) {
    *pci = (PciInfo){.bus = 0xa0 + gpu - 1};
    return SUCCESS;
}

int nvmlDeviceGetName(Handle gpu, char *name, unsigned size) {
    snprintf(name, size, "model %d", getenv("FAKE_NVML_MIXED") ? (int)gpu : 0);
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(Handle gpu, unsigned *count) {
    return gpu == 4 ? (*count = 7, SUCCESS) : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Handle gpu, unsigned index, Handle *mig) {
    return index < 2 ? (*mig = 100 + index, SUCCESS) : NOT_FOUND;
}

typedef struct {
    unsigned pid;
    unsigned long long memory;
    unsigned gpu_instance, compute_instance;
} Process;

int nvmlDeviceGetComputeRunningProcesses_v3(Handle gpu, unsigned *count, Process *processes) {
    const char *pid = getenv("FAKE_NVML_PID");
    *count = pid && gpu <= 2;
    if (*count && !processes)
        return INSUFFICIENT_SIZE;
    if (*count)
        processes[0] = (Process){atoi(pid), 1500000000};
    return SUCCESS;
}
