#include "reduce.h"

#include <stdbool.h>
#include <string.h>

#include "halves.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* Elements accumulated at a time: few enough to stay in the first-level cache. */
enum { BLOCK = 512 };

typedef Reducer *Table[TYPE_COUNT][OP_COUNT];

/* Arrays are the same or apart, never shifted, so the compiler need not check before vectorising. */
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
#define EACH(i, count) INDEPENDENT for (size_t i = 0; i < (count); i++)

#define PLUS(a, b) ((a) + (b))
#define TIMES(a, b) ((a) * (b))
#define WRAPPING_TIMES(a, b) (1u * (a) * (b)) /* 16-bit operands would overflow as int */
#define EITHER(a, b) (((a) | (b)) != 0)
#define BOTH(a, b) (((a) != 0) & ((b) != 0))
#define LARGER(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b)) /* NaN wins, as in NumPy */
#define SMALLER(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
#define TOTAL(a, n) (a)
#define MEAN(a, n) ((a) / (float)(n))

#define COMPLEX(bits, T)                                                                       \
    typedef struct {                                                                           \
        T re, im;                                                                              \
    } Complex##bits;                                                                           \
    static inline Complex##bits times_c##bits(Complex##bits a, Complex##bits b) {              \
        return (Complex##bits){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};          \
    }
COMPLEX(64, float)
COMPLEX(128, double)

#define SIGNATURE(name)                                                                        \
    TARGET static void NAME(name)(void *out, void *copy, const void *const *in, int n, size_t bytes)

#define REDUCER(name, T, COMBINE, FINISH)                                                      \
    SIGNATURE(name) {                                                                          \
        T sofar[BLOCK];                                                                        \
        for (size_t at = 0, count = bytes / sizeof(T), length; at < count; at += length) {     \
            length = n == 2 || count - at < BLOCK ? count - at : BLOCK;                        \
            const T *left = (const T *)in[0] + at, *right = (const T *)in[1] + at;             \
            for (int next = 2; next < n; left = sofar, right = (const T *)in[next++] + at)     \
                EACH(i, length) {                                                              \
                    T a = left[i], b = right[i];                                               \
                    sofar[i] = COMBINE(a, b);                                                  \
                }                                                                              \
            T *to = (T *)out + at, *also = (T *)copy + at;                                     \
            EACH(i, length) {                                                                  \
                T a = left[i], b = right[i], result = FINISH(COMBINE(a, b), n);                \
                to[i] = result;                                                                \
                also[i] = result;                                                              \
            }                                                                                  \
        }                                                                                      \
    }

/* Halves accumulate in float32, and are rounded once. */
#define HALF_REDUCER(name, format, COMBINE, FINISH)                                            \
    SIGNATURE(name) {                                                                          \
        float sofar[BLOCK], next[BLOCK];                                                       \
        for (size_t at = 0, count = bytes / 2, length; at < count; at += length) {             \
            length = count - at < BLOCK ? count - at : BLOCK;                                  \
            NAME(widen_##format)(sofar, (const uint16_t *)in[0] + at, length);                 \
            for (int rank = 1; rank < n; rank++) {                                             \
                NAME(widen_##format)(next, (const uint16_t *)in[rank] + at, length);           \
                EACH(i, length) sofar[i] = COMBINE(sofar[i], next[i]);                         \
            }                                                                                  \
            for (size_t i = 0; i < length; i++)                                                \
                sofar[i] = FINISH(sofar[i], n);                                                \
            NAME(narrow_##format)((uint16_t *)out + at, sofar, length);                        \
            if (copy != out)                                                                   \
                memcpy((uint16_t *)copy + at, (uint16_t *)out + at, 2 * length);               \
        }                                                                                      \
    }

/* Signed sums and products share the unsigned ones: they wrap to the same bits. */
#define INTEGERS(bits)                                                                         \
    REDUCER(sum_##bits, uint##bits##_t, PLUS, TOTAL)                                           \
    REDUCER(prod_##bits, uint##bits##_t, WRAPPING_TIMES, TOTAL)                                \
    REDUCER(max_u##bits, uint##bits##_t, LARGER, TOTAL)                                        \
    REDUCER(min_u##bits, uint##bits##_t, SMALLER, TOTAL)                                       \
    REDUCER(max_i##bits, int##bits##_t, LARGER, TOTAL)                                         \
    REDUCER(min_i##bits, int##bits##_t, SMALLER, TOTAL)

#define REALS(DEFINE, name, T)                                                                 \
    DEFINE(sum_##name, T, PLUS, TOTAL)                                                         \
    DEFINE(max_##name, T, LARGER, TOTAL)                                                       \
    DEFINE(min_##name, T, SMALLER, TOTAL)                                                      \
    DEFINE(prod_##name, T, TIMES, TOTAL)                                                       \
    DEFINE(avg_##name, T, PLUS, MEAN)

#define INTEGER_ROW(sign, bits)                                                                \
    {NAME(sum_##bits), NAME(max_##sign##bits), NAME(min_##sign##bits), NAME(prod_##bits), NULL}
#define REAL_ROW(name)                                                                         \
    {NAME(sum_##name), NAME(max_##name), NAME(min_##name), NAME(prod_##name), NAME(avg_##name)}
#define COMPLEX_ROW(name, part) {NAME(sum_##part), NULL, NULL, NAME(prod_##name), NAME(avg_##part)}

#define NAME(name) name##_portable
#define TARGET
#define F16C 0
#include "reducers.h"

#if defined(__x86_64__)
#define NAME(name) name##_avx2
#define TARGET __attribute__((target("avx2,f16c")))
#define F16C 1
#include "reducers.h"

#define NAME(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c")))
#define F16C 1
#include "reducers.h"
#endif

static const Table *reducers = &REDUCERS_portable;

const char *choose_instructions(const char *limit) {
    static const char *const NAMES[] = {"portable", "avx2", "avx512"};
    int allowed = 2, level = 0;
    while (limit && *limit && strcmp(limit, NAMES[allowed]))
        if (--allowed < 0)
            return NULL;
#if defined(__x86_64__)
    unsigned a, b, features, d;
    bool f16c = __get_cpuid(1, &a, &b, &features, &d) && features & bit_F16C;
    if (allowed >= 1 && f16c && __builtin_cpu_supports("avx2"))
        level = 1, reducers = &REDUCERS_avx2;
    if (allowed >= 2 && level && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        level = 2, reducers = &REDUCERS_avx512;
#endif
    return NAMES[level];
}

Reducer *find_reducer(Type type, Op op) {
    if (type >= TYPE_COUNT || op >= OP_COUNT)
        return NULL;
    /* Where it has fused multiply-adds, GCC may use them here in spite of -ffp-contract=off. */
    bool fusible = op == PROD && (type == C64 || type == C128);
    return (fusible ? REDUCERS_portable : *reducers)[type][op];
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
