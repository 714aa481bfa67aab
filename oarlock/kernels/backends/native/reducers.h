/* This file defines every reducer for one instruction set, and a table of them.
 *
 * reduce.c includes it once for each instruction set, after defining three macros:
 *
 *   NAME(name)  adds the set's suffix to a name, so that the copies do not collide.
 *   TARGET      is the attribute that lets the compiler use the set in a function.
 *   F16C        is 1 if the set has instructions that convert float16, and otherwise 0.
 */

/* These four functions convert arrays of 16-bit floats to float32 (widen) and back (narrow). */

TARGET static void NAME(widen_f16)(float *to, const uint16_t *from, size_t count) {
    size_t i = 0;
#if F16C
    i = widen_f16c(to, from, count);
#endif
    for (; i < count; i++)
        to[i] = from_f16(from[i]);
}

TARGET static void NAME(narrow_f16)(uint16_t *to, const float *from, size_t count) {
    size_t i = 0;
#if F16C
    i = narrow_f16c(to, from, count);
#endif
    for (; i < count; i++)
        to[i] = to_f16(from[i]);
}

TARGET static void NAME(widen_bf16)(float *to, const uint16_t *from, size_t count) {
    EACH(i, count) to[i] = from_bf16(from[i]);
}

TARGET static void NAME(narrow_bf16)(uint16_t *to, const float *from, size_t count) {
    EACH(i, count) to[i] = to_bf16(from[i]);
}

/* For booleans, sum and max are a logical or, and min and prod are a logical and. */
REDUCER(any, uint8_t, EITHER, TOTAL)
REDUCER(all, uint8_t, BOTH, TOTAL)
INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)
REALS(REDUCER, f32, float)
REALS(REDUCER, f64, double)
REALS(HALF_REDUCER, f16, f16)
REALS(HALF_REDUCER, bf16, bf16)
REDUCER(prod_c64, Complex64, times_c64, TOTAL)
REDUCER(prod_c128, Complex128, times_c128, TOTAL)

/* Each row lists a type's reducers in the order of Op. */
static const Table NAME(REDUCERS) = {
    [BOOL] = {NAME(any), NAME(any), NAME(all), NAME(all), NULL},
    [I8] = INTEGER_ROW(i, 8),      [U8] = INTEGER_ROW(u, 8),
    [I16] = INTEGER_ROW(i, 16),    [U16] = INTEGER_ROW(u, 16),
    [I32] = INTEGER_ROW(i, 32),    [U32] = INTEGER_ROW(u, 32),
    [I64] = INTEGER_ROW(i, 64),    [U64] = INTEGER_ROW(u, 64),
    [BF16] = REAL_ROW(bf16),       [F16] = REAL_ROW(f16),
    [F32] = REAL_ROW(f32),         [F64] = REAL_ROW(f64),
    [C64] = COMPLEX_ROW(c64, f32), [C128] = COMPLEX_ROW(c128, f64),
};

#undef NAME
#undef TARGET
#undef F16C
