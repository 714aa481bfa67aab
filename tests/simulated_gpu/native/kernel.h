/* What driver.c shares with the C that ptx.py makes of a kernel, and the helpers which that C calls. */
#pragma once

#include <fenv.h>

#include "floats.h"

enum { MAX_PARAMETERS = 64, SHARED_BYTES = 48 << 10 };

/* One CUDA thread. The first four members are PTX's special registers. */
typedef struct {
    struct { unsigned x, y, z; } tid, ntid, ctaid, nctaid;
    char *shared;  /* its block's shared memory */
    int barrier;   /* the number of the barrier where it goes on, or 0 at the start */
} Thread;

typedef enum { RETURNED, AT_BARRIER, TRAPPED } Stop;

/* `run` takes one thread as far as its next barrier. Its registers last from call to call. */
typedef struct {
    Stop (*run)(Thread *thread, char **parameters, void *registers);
    size_t registers_size;
    int parameter_count;
    size_t parameter_sizes[MAX_PARAMETERS];
} Kernel;

/* This is PTX's .ftz, which turns a denormal number into zero. */
static inline float flush(float value) {
    return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value;
}

/* PTX converts NaN to the integer 0, and clamps whatever is out of range. */
static inline __int128 clamp(long double value, long double least, long double most) {
    return isnan(value) ? 0 : (__int128)fminl(fmaxl(value, least), most);
}

/* This is PTX's prmt. Each digit of `choice` picks one of eight bytes, or that byte's sign. */
static inline uint32_t permute(uint32_t low, uint32_t high, uint32_t choice) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    for (int place = 0; place < 4; place++) {
        int digit = choice >> 4 * place & 15;
        uint8_t byte = bytes >> 8 * (digit & 7);
        if (digit & 8)
            byte = byte & 0x80 ? 0xFF : 0;
        result |= (uint32_t)byte << 8 * place;
    }
    return result;
}
