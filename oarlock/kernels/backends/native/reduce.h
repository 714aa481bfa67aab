/* A reducer combines several arrays into one, element by element. reduce.c defines them all. */
#pragma once

#include <stddef.h>

/* The order of the operators must match `OPS` in kernels/calls.py. */
typedef enum { SUM, MAX, MIN, PROD, AVG, OP_COUNT } Op;

/* These are the types of elements. type_of relies on the integers being in order of size. */
typedef enum {
    BOOL, I8, I16, I32, I64, U8, U16, U32, U64, BF16, F16, F32, F64, C64, C128,
    TYPE_COUNT,
    OPAQUE = TYPE_COUNT, /* any other type, which can be moved but not reduced */
} Type;

/* A Reducer combines the `n` arrays of `in`, where n >= 2 and each array is `bytes` long. It goes
 * strictly from left to right, so that every rank computes the same bits.
 *
 * It writes the result to both `out` and `copy`. Those may be the same array, and either may be
 * one of the inputs, but no two arrays may overlap in part. */
typedef void Reducer(void *out, void *copy, const void *const *in, int n, size_t bytes);

/* Makes find_reducer use the best instruction set that the processor has, and returns its name:
 * "portable", "avx2" or "avx512". If `limit` is one of those names, no better set is chosen. A
 * limit that is NULL or empty allows them all. For any other limit, the function returns NULL. */
const char *choose_instructions(const char *limit);

/* Returns the reducer, or NULL if the operator is not defined for the type. */
Reducer *find_reducer(Type type, Op op);

/* Returns the type of a Python buffer's elements, given its format in the `struct` notation. */
Type type_of(const char *format, size_t itemsize);
