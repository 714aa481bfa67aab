/* This file builds a reducer for each type, operator and instruction set, and chooses among them.
 *
 * The macros below are templates for the reducers, and reducers.h instantiates them. The results
 * must match those of kernels/arrays/reduction.py bit for bit. */
#include "reduce.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "halves.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* A reducer accumulates this many elements at a time, so that they stay in the L1 cache. */
enum { BLOCK = 512 };

typedef Reducer *Table[TYPE_COUNT][OP_COUNT];

/* EACH is a `for` loop that the compiler may vectorise without checking for overlap. That is safe,
 * because any two arrays of a reducer are either identical or disjoint. */
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
#define EACH(i, count) INDEPENDENT for (size_t i = 0; i < (count); i++)

/* A reducer's COMBINE argument is one of these macros, which combine two elements. */
#define PLUS(a, b) ((a) + (b))
#define TIMES(a, b) ((a) * (b))
#define WRAPPING_TIMES(a, b) (1u * (a) * (b)) /* Without 1u, 16-bit operands overflow as int. */
#define EITHER(a, b) (((a) | (b)) != 0)
#define BOTH(a, b) (((a) != 0) & ((b) != 0))
#define LARGER(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b)) /* NaN wins, as in NumPy. */
#define SMALLER(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))

/* Processors and compilers differ in which of two NaNs wins, and in the sign of a new one. Ranks
 * must get the same bits, so every NaN in a result is replaced by the one that is `numpy.nan`. */
#define CANONICAL(a) ((a) != (a) ? NAN : (a))

/* A reducer's FINISH argument is one of these macros, which turn a total into the result. */
#define TOTAL(a, n) (a)
#define REAL_TOTAL(a, n) CANONICAL(a)
#define MEAN(a, n) CANONICAL((a) / (float)(n))

/* This macro defines a complex type with parts of type T, and its multiplication. */
#define COMPLEX(bits, T)                                                                       \
    typedef struct {                                                                           \
        T re, im;                                                                              \
    } Complex##bits;                                                                           \
    static inline Complex##bits times_c##bits(Complex##bits a, Complex##bits b) {              \
        T re = a.re * b.re - a.im * b.im, im = a.re * b.im + a.im * b.re;                      \
        return (Complex##bits){CANONICAL(re), CANONICAL(im)};                                  \
    }
COMPLEX(64, float)
COMPLEX(128, double)

#define SIGNATURE(name)                                                                        \
    TARGET static void NAME(name)(void *out, void *copy, const void *const *in, int n, size_t bytes)

/* This macro defines a reducer for elements of type T. For each block, all inputs but the last are
 * accumulated in `partial`, and a final pass adds the last input and writes both outputs. Two
 * inputs need no accumulator, so they are handled as a single block. */
#define REDUCER(name, T, COMBINE, FINISH)                                                      \
    SIGNATURE(name) {                                                                          \
        T partial[BLOCK];                                                                      \
        for (size_t at = 0, count = bytes / sizeof(T), length; at < count; at += length) {     \
            length = n == 2 || count - at < BLOCK ? count - at : BLOCK;                        \
            const T *left = (const T *)in[0] + at, *right = (const T *)in[1] + at;             \
            for (int next = 2; next < n; left = partial, right = (const T *)in[next++] + at)   \
                EACH(i, length) {                                                              \
                    T a = left[i], b = right[i];                                               \
                    partial[i] = COMBINE(a, b);                                                \
                }                                                                              \
            T *to = (T *)out + at, *also = (T *)copy + at;                                     \
            EACH(i, length) {                                                                  \
                T a = left[i], b = right[i], total = COMBINE(a, b), result = FINISH(total, n); \
                to[i] = result;                                                                \
                also[i] = result;                                                              \
            }                                                                                  \
        }                                                                                      \
    }

/* This macro defines a reducer for a 16-bit float, whose `format` is f16 or bf16. It accumulates in
 * float32, and rounds only once at the end. */
#define HALF_REDUCER(name, format, COMBINE, FINISH)                                            \
    SIGNATURE(name) {                                                                          \
        float partial[BLOCK], next[BLOCK];                                                     \
        for (size_t at = 0, count = bytes / 2, length; at < count; at += length) {             \
            length = count - at < BLOCK ? count - at : BLOCK;                                  \
            NAME(widen_##format)(partial, (const uint16_t *)in[0] + at, length);               \
            for (int rank = 1; rank < n; rank++) {                                             \
                NAME(widen_##format)(next, (const uint16_t *)in[rank] + at, length);           \
                EACH(i, length) partial[i] = COMBINE(partial[i], next[i]);                     \
            }                                                                                  \
            for (size_t i = 0; i < length; i++)                                                \
                partial[i] = FINISH(partial[i], n);                                            \
            NAME(narrow_##format)((uint16_t *)out + at, partial, length);                      \
            if (copy != out)                                                                   \
                memcpy((uint16_t *)copy + at, (uint16_t *)out + at, 2 * length);               \
        }                                                                                      \
    }

/* This macro defines the reducers for the integers of one size. Signed integers use the unsigned
 * sum and product, which wrap around to the same bits. */
#define INTEGERS(bits)                                                                         \
    REDUCER(sum_##bits, uint##bits##_t, PLUS, TOTAL)                                           \
    REDUCER(prod_##bits, uint##bits##_t, WRAPPING_TIMES, TOTAL)                                \
    REDUCER(max_u##bits, uint##bits##_t, LARGER, TOTAL)                                        \
    REDUCER(min_u##bits, uint##bits##_t, SMALLER, TOTAL)                                       \
    REDUCER(max_i##bits, int##bits##_t, LARGER, TOTAL)                                         \
    REDUCER(min_i##bits, int##bits##_t, SMALLER, TOTAL)

/* This macro defines the reducers for one type of float. DEFINE is REDUCER or HALF_REDUCER. */
#define REALS(DEFINE, name, T)                                                                 \
    DEFINE(sum_##name, T, PLUS, REAL_TOTAL)                                                    \
    DEFINE(max_##name, T, LARGER, REAL_TOTAL)                                                  \
    DEFINE(min_##name, T, SMALLER, REAL_TOTAL)                                                 \
    DEFINE(prod_##name, T, TIMES, REAL_TOTAL)                                                  \
    DEFINE(avg_##name, T, PLUS, MEAN)

/* These macros build the rows of a Table. The sum and the average of complex numbers work on each
 * part separately, so they use the reducers of the part's type. */
#define INTEGER_ROW(sign, bits)                                                                \
    {NAME(sum_##bits), NAME(max_##sign##bits), NAME(min_##sign##bits), NAME(prod_##bits), NULL}
#define REAL_ROW(name)                                                                         \
    {NAME(sum_##name), NAME(max_##name), NAME(min_##name), NAME(prod_##name), NAME(avg_##name)}
#define COMPLEX_ROW(name, part) {NAME(sum_##part), NULL, NULL, NAME(prod_##name), NAME(avg_##part)}

/* Each inclusion of reducers.h compiles all reducers for one instruction set. */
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

/* choose_instructions points this at the best table that the processor can run. */
static const Table *reducers = &REDUCERS_portable;

const char *choose_instructions(const char *limit) {
    static const char *const NAMES[] = {"portable", "avx2", "avx512"};
    /* Both are indices into NAMES. The loop searches downwards for the limit. */
    int allowed = 2, level = 0;
    while (limit && *limit && strcmp(limit, NAMES[allowed]))
        if (--allowed < 0)
            return NULL;
#if defined(__x86_64__)
    unsigned eax, ebx, features, edx;
    bool f16c = __get_cpuid(1, &eax, &ebx, &features, &edx) && features & bit_F16C;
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
    /* If an instruction set has fused multiply-adds, GCC may use them for a complex product in
     * spite of -ffp-contract=off. They round differently, so that product uses portable code. */
    bool is_complex_product = op == PROD && (type == C64 || type == C128);
    return (is_complex_product ? REDUCERS_portable : *reducers)[type][op];
}

Type type_of(const char *format, size_t itemsize) {
    /* The format may start with a byte order. Only this machine's own order can be reduced. */
    const char native = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '<' : '>';
    if (*format == '@' || *format == '=' || *format == native)
        format++;
    if (*format == 'Z') /* a complex type */
        return !strcmp(format, "Zf") ? C64 : !strcmp(format, "Zd") ? C128 : OPAQUE;
    if (!format[0] || format[1]) /* Every other type that can be reduced is one letter. */
        return OPAQUE;
    switch (*format) {
    case '?': return BOOL;
    case 'e': return F16;
    case 'f': return F32;
    case 'd': return F64;
    /* Counting the trailing zeros turns the sizes 1, 2, 4 and 8 into the offsets 0 to 3. */
    case 'b': case 'h': case 'i': case 'l': case 'q': return I8 + __builtin_ctzl(itemsize);
    case 'B': case 'H': case 'I': case 'L': case 'Q': return U8 + __builtin_ctzl(itemsize);
    default: return OPAQUE;
    }
}
