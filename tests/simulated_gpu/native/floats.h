/* Floats of every width, as the bits that registers and memory hold. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

static inline float from_f16(uint64_t bits) {
    return (union { uint16_t bits; _Float16 value; }){bits}.value;
}

static inline float from_f32(uint64_t bits) {
    return (union { uint32_t bits; float value; }){bits}.value;
}

static inline double from_f64(uint64_t bits) {
    return (union { uint64_t bits; double value; }){bits}.value;
}

static inline float from_bf16(uint64_t bits) { return from_f32(bits << 16); }

static inline uint64_t to_f16(double value) {
    return (union { _Float16 value; uint16_t bits; }){value}.bits;
}

static inline uint64_t to_f32(float value) {
    return (union { float value; uint32_t bits; }){value}.bits;
}

static inline uint64_t to_f64(double value) {
    return (union { double value; uint64_t bits; }){value}.bits;
}

/* A bfloat16 is the upper half of a float32, rounded to the nearest even. */
static inline uint64_t to_bf16(float value) {
    uint64_t bits = to_f32(value), is_odd = bits >> 16 & 1;
    return isnan(value) ? 0x7FFF : (bits + 0x7FFF + is_odd) >> 16;
}

typedef enum { NOT_FLOAT, F16, BF16, F32, F64 } FloatType;

static inline size_t float_size(FloatType type) { return type == F64 ? 8 : type == F32 ? 4 : 2; }

static inline double load_float(const void *array, size_t index, FloatType type) {
    switch (type) {
    case F16: return from_f16(((const uint16_t *)array)[index]);
    case BF16: return from_bf16(((const uint16_t *)array)[index]);
    case F32: return ((const float *)array)[index];
    default: return ((const double *)array)[index];
    }
}

static inline void store_float(void *array, size_t index, FloatType type, double value) {
    switch (type) {
    case F16: ((uint16_t *)array)[index] = to_f16(value); break;
    case BF16: ((uint16_t *)array)[index] = to_bf16(value); break;
    case F32: ((float *)array)[index] = value; break;
    default: ((double *)array)[index] = value;
    }
}
