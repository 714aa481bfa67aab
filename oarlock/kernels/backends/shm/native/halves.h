/* Conversions between the 16-bit floats and float32. They round to the nearest even. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef union {
    float value;
    uint32_t bits;
} Single;

static inline float from_bf16(uint16_t half) { return (Single){.bits = (uint32_t)half << 16}.value; }

static inline uint16_t to_bf16(float value) {
    uint32_t bits = (Single){value}.bits;
    uint32_t rounded = bits + 0x7fffu + ((bits >> 16) & 1u);
    return (uint16_t)(((bits & 0x7fffffffu) > 0x7f800000u ? bits | 0x400000u : rounded) >> 16);
}

static inline float from_f16(uint16_t half) {
    /* Moved into place, the exponent only lacks a difference in bias. */
    uint32_t magnitude = half & 0x7fffu;
    Single single = {.bits = (magnitude << 13) + (112u << 23)};
    if (magnitude >= 0x7c00u)
        single.bits |= 0x7f800000u;
    else if (magnitude < 0x0400u)
        single.value = (float)magnitude * 0x1p-24f;
    single.bits |= (uint32_t)(half & 0x8000u) << 16;
    return single.value;
}

static inline uint16_t to_f16(float value) {
    Single single = {value};
    uint32_t sign = (single.bits >> 16) & 0x8000u;
    single.bits &= 0x7fffffffu;
    if (single.bits >= 0x47800000u)
        return (uint16_t)(sign | (single.bits > 0x7f800000u ? 0x7e00u : 0x7c00u));
    if (single.bits < 0x38800000u) {
        single.value += 0.5f; /* the addition rounds to a subnormal half's precision */
        return (uint16_t)(sign | (single.bits - 0x3f000000u));
    }
    uint32_t to_even = 0xfffu + ((single.bits >> 13) & 1u);
    return (uint16_t)(sign | ((single.bits - (112u << 23) + to_even) >> 13));
}

#if defined(__x86_64__)
#include <immintrin.h>

/* Compilers do not find these instructions by themselves. Each returns how many it converted. */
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
