#include "reduce.h"

#include <string.h>

#include "platform.h"

/* Elements accumulated at a time: few enough to stay in the first-level cache. */
enum { BLOCK = 512 };

typedef union {
    float value;
    uint32_t bits;
} Single;

static inline float from_half(uint16_t half) {
    /* Moved into place, the exponent only lacks a difference in bias; that covers subnormals. */
    uint32_t magnitude = half & 0x7fffu;
    Single single = {.bits = (magnitude << 13) + (112u << 23)};
    if (magnitude >= 0x7c00u)
        single.bits |= 0x7f800000u;
    else if (magnitude < 0x0400u)
        single.value = (float)magnitude * 0x1p-24f;
    single.bits |= (uint32_t)(half & 0x8000u) << 16;
    return single.value;
}

static inline uint16_t to_half(float value) {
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

#define SAME(a) (a)
#define PLUS(a, b) ((a) + (b))
#define TIMES(a, b) ((a) * (b))
#define WRAPPING_TIMES(a, b) (1u * (a) * (b)) /* 16-bit operands would overflow as int */
#define EITHER(a, b) ((a) || (b))
#define BOTH(a, b) ((a) && (b))
#define LARGER(a, b) ((a) > (b) || (a) != (a) ? (a) : (b)) /* NaN wins, as in NumPy */
#define SMALLER(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define TOTAL(a, n) (a)
#define MEAN(a, n) ((a) / (float)(n))

/* Elements of type T are loaded into an accumulator of type A. */
#define REDUCER(name, T, A, LOAD, STORE, COMBINE, FINISH)                                      \
    VECTORISED static void name(void *out, const void *const *in, int n, size_t count) {       \
        for (size_t at = 0; at < count; at += BLOCK) {                                         \
            size_t length = count - at < BLOCK ? count - at : BLOCK;                           \
            A sofar[BLOCK];                                                                    \
            const T *first = (const T *)in[0] + at, *next = (const T *)in[1] + at;             \
            for (size_t i = 0; i < length; i++)                                                \
                sofar[i] = COMBINE(LOAD(first[i]), LOAD(next[i]));                             \
            for (int rank = 2; rank < n; rank++) {                                             \
                next = (const T *)in[rank] + at;                                               \
                for (size_t i = 0; i < length; i++)                                            \
                    sofar[i] = COMBINE(sofar[i], LOAD(next[i]));                               \
            }                                                                                  \
            for (size_t i = 0; i < length; i++)                                                \
                ((T *)out)[at + i] = STORE(FINISH(sofar[i], n));                               \
        }                                                                                      \
    }

#define PLAIN(name, T, COMBINE) REDUCER(name, T, T, SAME, SAME, COMBINE, TOTAL)

/* Signed sums and products share the unsigned ones: they wrap to the same bits. */
#define INTEGERS(bits)                                                                         \
    PLAIN(sum_##bits, uint##bits##_t, PLUS)                                                    \
    PLAIN(prod_##bits, uint##bits##_t, WRAPPING_TIMES)                                         \
    PLAIN(max_u##bits, uint##bits##_t, LARGER)                                                 \
    PLAIN(min_u##bits, uint##bits##_t, SMALLER)                                                \
    PLAIN(max_i##bits, int##bits##_t, LARGER)                                                  \
    PLAIN(min_i##bits, int##bits##_t, SMALLER)

#define FIELD(name, T, A, LOAD, STORE)                                                         \
    REDUCER(sum_##name, T, A, LOAD, STORE, PLUS, TOTAL)                                        \
    REDUCER(prod_##name, T, A, LOAD, STORE, TIMES, TOTAL)                                      \
    REDUCER(avg_##name, T, A, LOAD, STORE, PLUS, MEAN)

#define REALS(name, T, A, LOAD, STORE)                                                         \
    FIELD(name, T, A, LOAD, STORE)                                                             \
    REDUCER(max_##name, T, A, LOAD, STORE, LARGER, TOTAL)                                      \
    REDUCER(min_##name, T, A, LOAD, STORE, SMALLER, TOTAL)

PLAIN(any, uint8_t, EITHER)
PLAIN(all, uint8_t, BOTH)
INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)
REALS(f16, uint16_t, float, from_half, to_half)
REALS(f32, float, float, SAME, SAME)
REALS(f64, double, double, SAME, SAME)
FIELD(c64, float _Complex, float _Complex, SAME, SAME)
FIELD(c128, double _Complex, double _Complex, SAME, SAME)

#define INTEGER_ROW(sign, bits) {sum_##bits, max_##sign##bits, min_##sign##bits, prod_##bits, NULL}
#define REAL_ROW(name) {sum_##name, max_##name, min_##name, prod_##name, avg_##name}
#define COMPLEX_ROW(name) {sum_##name, NULL, NULL, prod_##name, avg_##name}

static Reducer *const REDUCERS[TYPE_COUNT][OP_COUNT] = {
    [BOOL] = {any, any, all, all, NULL},
    [I8] = INTEGER_ROW(i, 8),   [U8] = INTEGER_ROW(u, 8),
    [I16] = INTEGER_ROW(i, 16), [U16] = INTEGER_ROW(u, 16),
    [I32] = INTEGER_ROW(i, 32), [U32] = INTEGER_ROW(u, 32),
    [I64] = INTEGER_ROW(i, 64), [U64] = INTEGER_ROW(u, 64),
    [F16] = REAL_ROW(f16),      [F32] = REAL_ROW(f32),      [F64] = REAL_ROW(f64),
    [C64] = COMPLEX_ROW(c64),   [C128] = COMPLEX_ROW(c128),
};

Reducer *find_reducer(Type type, Op op) {
    return type < TYPE_COUNT && op < OP_COUNT ? REDUCERS[type][op] : NULL;
}

Type type_of(const char *format, size_t itemsize) {
    const char native = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '<' : '>';
    if (*format == '@' || *format == '=' || *format == native)
        format++;
    if (*format == 'Z')
        return !strcmp(format, "Zf") ? C64 : !strcmp(format, "Zd") ? C128 : OPAQUE;
    if (!format[0] || format[1])
        return OPAQUE;
    switch (*format) {
    case '?': return BOOL;
    case 'e': return F16;
    case 'f': return F32;
    case 'd': return F64;
    case 'b': case 'h': case 'i': case 'l': case 'q': return I8 + __builtin_ctzl(itemsize);
    case 'B': case 'H': case 'I': case 'L': case 'Q': return U8 + __builtin_ctzl(itemsize);
    default: return OPAQUE;
    }
}
