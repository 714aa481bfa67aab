/* Element-wise reductions over several arrays. */
#pragma once

#include <stddef.h>

typedef enum { SUM, MAX, MIN, PROD, AVG, OP_COUNT } Op;

typedef enum {
    BOOL, I8, I16, I32, I64, U8, U16, U32, U64, BF16, F16, F32, F64, C64, C128,
    TYPE_COUNT,
    OPAQUE = TYPE_COUNT, /* can be moved, but not reduced */
} Type;

/* Combines n >= 2 inputs strictly in their order, so that every rank computes the same bits.
 * The result goes to both `out` and `copy`, which may be each other or any of the inputs. */
typedef void Reducer(void *out, void *copy, const void *const *in, int n, size_t bytes);

/* Picks the best instruction set that the processor has, but none above `limit` (which may be
 * NULL). Returns its name, or NULL if there is no such limit. */
const char *choose_instructions(const char *limit);

/* NULL where the operation makes no sense for the type. */
Reducer *find_reducer(Type type, Op op);

/* The type that a buffer's struct-style format describes. */
Type type_of(const char *format, size_t itemsize);
