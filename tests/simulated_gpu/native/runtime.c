/* As much of the CUDA runtime as CuPy needs. startup/sitecustomize.py sends CuPy's calls here. */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

enum { VERSION = 13000, WARP_SIZE = 32, MAX_THREADS = 1024 };

/* The runtime creates the current device's context when a call first needs it. */
static int active_device(void) {
    device_select(device_current());
    return device_current();
}

static Stream *stream_of(cudaStream_t handle) { return stream_from_handle(handle, active_device()); }

static cudaError_t await_on_host(Mark mark) {
    simulated_counts()->waits++;
    mark_await(mark);
    return mark.stream ? device_fault(stream_device(mark.stream)) : cudaSuccess;
}

/* Devices */

cudaError_t cudaGetLastError(void) { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = VERSION, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = device_current(), cudaSuccess; }

cudaError_t cudaGetDeviceCount(int *count) {
    *count = device_count();
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= device_count())
        return cudaErrorInvalidDevice;
    device_select(device);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    simulated_counts()->waits++;
    device_synchronize(active_device());
    return device_fault(device_current());
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrMultiProcessorCount: *value = 1; break;
    case cudaDevAttrWarpSize: *value = WARP_SIZE; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = MAX_THREADS; break;
    default: *value = 0;
    }
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "a simulated GPU",
        .major = 9,
        .warpSize = WARP_SIZE,
        .maxThreadsPerBlock = MAX_THREADS,
    };
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int device) {
    snprintf(text, length, "0000:%02x:00.0", device_physical_index(device));
    return cudaSuccess;
}

/* Without peer access, CuPy raises an error for a kernel that is given another device's array. */
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 0, cudaSuccess; }

/* Streams */

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *handle, unsigned flags) {
    *handle = (cudaStream_t)stream_create(active_device(), !(flags & cudaStreamNonBlocking));
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *handle, unsigned flags, int priority) {
    return cudaStreamCreateWithFlags(handle, flags);
}

cudaError_t cudaStreamCreate(cudaStream_t *handle) { return cudaStreamCreateWithFlags(handle, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t handle) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    return await_on_host(stream_mark(stream_of(handle)));
}

typedef struct {
    cudaHostFn_t function;
    void *argument;
} HostCall;

static void run_host_call(void *data) {
    HostCall *call = data;
    call->function(call->argument);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void *argument) {
    HostCall call = {function, argument};
    stream_enqueue(stream_of(handle), run_host_call, &call, sizeof call);
    return cudaSuccess;
}

/* Events */

struct CUevent_st {
    int device;
    Mark mark;
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    (*event)->device = active_device();
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    device_await_lock(event->device);
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    Stream *stream = stream_of(handle);
    if (stream_device(stream) != event->device)
        return cudaErrorInvalidResourceHandle;
    device_await_lock(event->device);
    event->mark = stream_mark(stream);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    device_await_lock(event->device);
    bool reached = mark_is_reached(event->mark);
    if (device_fault(event->device))
        return device_fault(event->device);
    return reached ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    device_await_lock(event->device);
    return await_on_host(event->mark);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
    stream_wait(stream_of(handle), event->mark);
    return cudaSuccess;
}

/* Memory */

cudaError_t cudaMalloc(void **pointer, size_t size) {
    device_await_lock(active_device());
    *pointer = memory_allocate(size, device_current());
    return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    device_await_lock(active_device());
    *pointer = memory_allocate(size, PINNED_MEMORY);
    return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}

/* As in CUDA, freeing first waits for the work that may still use the memory. */
cudaError_t cudaFree(void *pointer) {
    int owner = memory_owner(pointer, 0);
    simulated_counts()->waits++;
    device_synchronize(owner >= 0 ? owner : active_device());
    memory_free(pointer);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    active_device();
    *available = *total = (size_t)8 << 30;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
    int owner = memory_owner(pointer, 1);
    found->type = cudaMemoryTypeUnregistered;
    found->device = owner;
    found->devicePointer = found->hostPointer = NULL;
    if (owner == PINNED_MEMORY) {
        found->type = cudaMemoryTypeHost;
        found->device = device_current();
        found->devicePointer = found->hostPointer = (void *)pointer;
    } else if (owner != PAGEABLE_MEMORY) {
        found->type = cudaMemoryTypeDevice;
        found->devicePointer = (void *)pointer;
    }
    return cudaSuccess;
}

typedef struct {
    void *target;
    const void *source;
    size_t size;
    void *staging; /* a copy of a pageable source, to be freed afterwards */
} Copy;

static void run_copy(void *data) {
    Copy *copy = data;
    memmove(copy->target, copy->source, copy->size);
    free(copy->staging);
}

/* The device cannot reach pageable memory. So the runtime copies such a source at once, and
 * waits until it can fill such a target. */
cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t handle) {
    Copy copy = {target, source, size, NULL};
    int source_owner = memory_owner(source, size);
    if (source_owner == PAGEABLE_MEMORY)
        copy.source = copy.staging = memcpy(malloc(size), source, size);
    if (source_owner < 0)
        simulated_counts()->uploads++;
    else if (memory_owner(target, size) >= 0)
        simulated_counts()->launches++;
    stream_enqueue(stream_of(handle), run_copy, &copy, sizeof copy);
    if (memory_owner(target, size) == PAGEABLE_MEMORY)
        return cudaStreamSynchronize(handle);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
    cudaMemcpyAsync(target, source, size, kind, NULL);
    return cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemcpyPeerAsync(void *target, int target_device, const void *source,
                                int source_device, size_t size, cudaStream_t handle) {
    return cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, handle);
}

typedef struct {
    void *target;
    int value;
    size_t size;
} Fill;

static void run_fill(void *data) {
    Fill *fill = data;
    memset(fill->target, fill->value, fill->size);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t handle) {
    Fill fill = {target, value, size};
    simulated_counts()->launches++;
    stream_enqueue(stream_of(handle), run_fill, &fill, sizeof fill);
    return cudaSuccess;
}

cudaError_t cudaMemset(void *target, int value, size_t size) {
    return cudaMemsetAsync(target, value, size, NULL);
}
