/* These functions convert between float32 and the two 16-bit floats, which are called halves here.
 * A conversion to a half rounds to the nearest value, and a tie goes to the even one.
 *
 *   type      sign  exponent  fraction  exponent bias
 *   float32   1     8         23        127
 *   bfloat16  1     8         7         127
 *   float16   1     5         10        15
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* This union gives access to the bits of a float32. */
typedef union {
    float value;
    uint32_t bits;
} Single;

/* A bfloat16 is the upper half of a float32. */
static inline float from_bf16(uint16_t half) {
    return (Single){.bits = (uint32_t)half << 16}.value;
}

/* A NaN must be the canonical one. Rounding could turn another into a number. */
static inline uint16_t to_bf16(float value) {
    uint32_t bits = (Single){value}.bits;
    /* Adding just under half of the last place rounds to nearest. An odd last bit breaks a tie. */
    return (uint16_t)((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}

static inline float from_f16(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu;
    /* A normal number moves into place, and its exponent grows by the difference of the biases. */
    Single single = {.bits = (magnitude << 13) + (112u << 23)};
    if (magnitude >= 0x7c00u) /* infinity or NaN */
        single.bits |= 0x7f800000u;
    else if (magnitude < 0x0400u) /* zero or a subnormal, which is a multiple of 2^-24 */
        single.value = (float)magnitude * 0x1p-24f;
    single.bits |= (uint32_t)(half & 0x8000u) << 16;
    return single.value;
}

static inline uint16_t to_f16(float value) {
    Single single = {value};
    uint32_t sign = (single.bits >> 16) & 0x8000u;
    single.bits &= 0x7fffffffu;
    /* A NaN stays a NaN, and any other magnitude from 65536 upwards becomes infinity. */
    if (single.bits >= 0x47800000u)
        return (uint16_t)(sign | (single.bits > 0x7f800000u ? 0x7e00u : 0x7c00u));
    /* A magnitude below 2^-14 becomes a subnormal. Adding 0.5 makes the processor round it to a
     * multiple of 2^-24, and subtracting the bits of 0.5 then leaves the half's fraction. */
    if (single.bits < 0x38800000u) {
        single.value += 0.5f;
        return (uint16_t)(sign | (single.bits - 0x3f000000u));
    }
    /* A normal number has its exponent's bias changed, and is rounded as in to_bf16. */
    uint32_t rounding = 0xfffu + ((single.bits >> 13) & 1u);
    return (uint16_t)(sign | ((single.bits - (112u << 23) + rounding) >> 13));
}

#if defined(__x86_64__)
#include <immintrin.h>

/* These two functions convert float16 with the F16C instructions, which compilers do not use for
 * the code above. They work on groups of eight, and return how many elements they converted. */
__attribute__((target("avx,f16c"))) static inline size_t
widen_f16c(float *to, const uint16_t *from, size_t count) {
    for (size_t i = 0; i + 8 <= count; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from + i))));
    return count / 8 * 8;
}

__attribute__((target("avx,f16c"))) static inline size_t
narrow_f16c(uint16_t *to, const float *from, size_t count) {
    for (size_t i = 0; i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i *)(to + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    return count / 8 * 8;
}
#endif
