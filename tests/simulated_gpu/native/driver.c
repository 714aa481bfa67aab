/* As much of the CUDA driver as CuPy and oarlock need. It loads kernels and runs them.
 *
 * NVRTC compiles each kernel to PTX, as it would for a real device. ptx.py turns that into a
 * shared library, which is kept in $SIMULATED_GPU_KERNELS under a hash of the PTX.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device.h"
#include "kernel.h"

enum { MAX_THREADS = 1024, PARAMETER_BYTES = 4096, PARAMETER_ALIGNMENT = 16 };

CUresult cuGetErrorName(CUresult error, const char **name) {
    return *name = "CUDA_ERROR", CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    return *text = "the simulated driver failed", CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = device_is_selected() ? (CUcontext)(intptr_t)(device_current() + 1) : NULL;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = device_has_context(device);
    return CUDA_SUCCESS;
}

/* Loading */

static uint64_t hash(const char *text) { /* FNV-1a */
    uint64_t value = 0xCBF29CE484222325;
    for (; *text; text++)
        value = (value ^ (uint8_t)*text) * 0x100000001B3;
    return value;
}

static bool translate(const char *ptx, char *library) {
    char source[PATH_MAX + 32];
    snprintf(source, sizeof source, "%s.%d.ptx", library, gettid());
    FILE *file = fopen(source, "w");
    if (!file)
        return false;
    fputs(ptx, file);
    fclose(file);

    char *python = getenv("SIMULATED_GPU_PYTHON"), *translator = getenv("SIMULATED_GPU_TRANSLATOR");
    char *command[] = {python, "-ES", translator, source, library, NULL};
    pid_t child;
    if (posix_spawn(&child, python, NULL, NULL, command, environ))
        return false;
    while (waitpid(child, NULL, 0) < 0 && kill(child, 0) == 0)
        continue; /* A signal has interrupted the wait. */
    return access(library, R_OK) == 0;
}

CUresult cuModuleLoadData(CUmodule *module, const void *ptx) {
    char library[PATH_MAX];
    snprintf(library, sizeof library, "%s/%016lx.so", getenv("SIMULATED_GPU_KERNELS"), hash(ptx));
    if (access(library, R_OK) && !translate(ptx, library))
        return CUDA_ERROR_INVALID_PTX;
    *module = dlopen(library, RTLD_NOW);
    if (!*module)
        refuse("%s", dlerror());
    return CUDA_SUCCESS;
}

/* CUDA loads lazily, so this is the call that puts the code on the device. */
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    simulated_counts()->waits++;
    device_synchronize_holding_lock(device_current());
    *function = dlsym(module, name);
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0;
    return CUDA_SUCCESS;
}

/* Running */

typedef struct {
    const Kernel *kernel;
    int device;
    unsigned blocks, threads;
    size_t offsets[MAX_PARAMETERS];
    _Alignas(PARAMETER_ALIGNMENT) char parameters[PARAMETER_BYTES];
} Launch;

/* The threads take turns, each as far as its next barrier. This returns false after a trap. */
static bool run_block(const Launch *launch, unsigned block, char **parameters, char *registers) {
    _Alignas(16) char shared[SHARED_BYTES];
    Thread threads[MAX_THREADS];
    Stop stops[MAX_THREADS];
    for (unsigned index = 0; index < launch->threads; index++) {
        threads[index] = (Thread){
            .tid = {index},
            .ntid = {launch->threads, 1, 1},
            .ctaid = {block},
            .nctaid = {launch->blocks, 1, 1},
            .shared = shared,
        };
        stops[index] = AT_BARRIER;
    }
    for (bool unfinished = true; unfinished;) {
        unfinished = false;
        for (unsigned index = 0; index < launch->threads; index++) {
            if (stops[index] == RETURNED)
                continue;
            void *own = registers + index * launch->kernel->registers_size;
            stops[index] = launch->kernel->run(&threads[index], parameters, own);
            if (stops[index] == TRAPPED)
                return false;
            unfinished |= stops[index] == AT_BARRIER;
        }
    }
    return true;
}

static void run_kernel(void *data) {
    Launch *launch = data;
    char *parameters[MAX_PARAMETERS];
    for (int index = 0; index < launch->kernel->parameter_count; index++)
        parameters[index] = launch->parameters + launch->offsets[index];
    char *registers = malloc(launch->threads * launch->kernel->registers_size);
    for (unsigned block = 0; block < launch->blocks && !device_fault(launch->device); block++)
        if (!run_block(launch, block, parameters, registers))
            device_set_fault(launch->device, CUDA_ERROR_LAUNCH_FAILED);
    free(registers);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream handle, void **parameters, void **extra) {
    if (!grid_x || !block_x || block_x > MAX_THREADS)
        return CUDA_ERROR_INVALID_VALUE;
    if (grid_y * grid_z * block_y * block_z != 1)
        refuse("it runs only grids and blocks of one dimension");
    Stream *stream = stream_from_handle(handle, device_current());
    if (stream_device(stream) != device_current())
        return CUDA_ERROR_INVALID_HANDLE;

    Launch launch = {(Kernel *)function, device_current(), grid_x, block_x};
    size_t used = 0;
    for (int index = 0; index < launch.kernel->parameter_count; index++) {
        size_t size = launch.kernel->parameter_sizes[index];
        if (used + size > PARAMETER_BYTES)
            return CUDA_ERROR_INVALID_VALUE;
        launch.offsets[index] = used;
        memcpy(launch.parameters + used, parameters[index], size);
        used += (size + PARAMETER_ALIGNMENT - 1) / PARAMETER_ALIGNMENT * PARAMETER_ALIGNMENT;
    }
    simulated_counts()->launches++;
    stream_enqueue(stream, run_kernel, &launch, offsetof(Launch, parameters) + used);
    return CUDA_SUCCESS;
}
