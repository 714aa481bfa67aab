/* The loop that makes a batch of copies. copy.h says what it is for. */
#include "copy.h"

#include <stdint.h>

static bool has_avx2;

void copy_allow_avx2(bool allowed) { has_avx2 = allowed; }

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define INLINE __attribute__((always_inline)) inline

enum { CACHE_LINE = 64, SPLIT_FROM = 16 << 10 };

AVX2 static INLINE void copy_line(Copy copy, size_t at) {
    const __m256i *from = (const __m256i *)(copy.from + at);
    __m256i *to = (__m256i *)(copy.to + at);
    __m256i low = _mm256_loadu_si256(from), high = _mm256_loadu_si256(from + 1);
    if (copy.bypass_cache) {
        _mm256_stream_si256(to, low);
        _mm256_stream_si256(to + 1, high);
    } else {
        _mm256_store_si256(to, low);
        _mm256_store_si256(to + 1, high);
    }
}

/* Make `count` copies in turns of one cache line. Each first copies what lies before its target's
 * first whole line. So a copy whose target starts a line is never ahead of an earlier copy.
 * `count` must be a constant, so that the compiler keeps the copies in registers. */
AVX2 static INLINE void interleave(const Copy *copies, int count, size_t length) {
    Copy rest[BATCH_SIZE];
    bool has_bypassed = false;
    for (int i = 0; i < count; i++) {
        size_t head = -(uintptr_t)copies[i].to % CACHE_LINE;
        memcpy(copies[i].to, copies[i].from, head);
        rest[i] = (Copy){copies[i].to + head, copies[i].from + head, copies[i].bypass_cache};
        has_bypassed |= copies[i].bypass_cache;
    }
    size_t at = 0;
    for (; at + 2 * CACHE_LINE <= length; at += CACHE_LINE)
        for (int i = 0; i < count; i++)
            copy_line(rest[i], at);
    for (int i = 0; i < count; i++) {
        size_t tail = (size_t)(copies[i].to + length - (rest[i].to + at));
        memcpy(rest[i].to + at, rest[i].from + at, tail);
    }
    if (has_bypassed) /* Only a fence orders such stores before later ones. */
        _mm_sfence();
}

/* A copy that is alone in its batch is cut into parts, which make a full batch. */
AVX2 static void copy_in_parts(Copy whole, size_t length) {
    size_t part = length / (BATCH_SIZE * CACHE_LINE) * CACHE_LINE, done = BATCH_SIZE * part;
    Copy parts[BATCH_SIZE];
    for (size_t i = 0; i < BATCH_SIZE; i++)
        parts[i] = (Copy){whole.to + i * part, whole.from + i * part, whole.bypass_cache};
    interleave(parts, BATCH_SIZE, part);
    memcpy(whole.to + done, whole.from + done, length - done);
}

AVX2 static void run_with_avx2(const Copy *copies, int count, size_t length) {
    if (count == 1 && length >= SPLIT_FROM)
        copy_in_parts(copies[0], length);
    else if (count == 1)
        interleave(copies, 1, length);
    else if (count == 2)
        interleave(copies, 2, length);
    else if (count == 3)
        interleave(copies, 3, length);
    else if (count == 4)
        interleave(copies, 4, length);
}
#endif

void batch_run(Batch *batch) {
    int count = batch->count;
    batch->count = 0;
#if defined(__x86_64__)
    if (count && has_avx2) {
        run_with_avx2(batch->copies, count, batch->length);
        return;
    }
#endif
    for (int i = 0; i < count; i++)
        memcpy(batch->copies[i].to, batch->copies[i].from, batch->length);
}
