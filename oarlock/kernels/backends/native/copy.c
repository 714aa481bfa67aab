/* The loop that makes a batch of copies. copy.h says what it is for. */
#include "copy.h"

#include <stdint.h>

static bool has_avx2;

void copy_allow_avx2(bool allowed) { has_avx2 = allowed; }

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define INLINE __attribute__((always_inline)) inline

enum {
    CACHE_LINE = 64,
    PAGE = 4096,
    SPLIT_FROM = 16 << 10, /* A single copy of this many bytes is cut into parts. */
    SAFE_LEAD = 1024,      /* A store has finished by the time that a loop is this much further. */
};

static Copy skip(Copy copy, size_t bytes) {
    copy.to += bytes;
    copy.from += bytes;
    return copy;
}

/* Advance each copy by one line. All loads come first, because a processor holds a load back
 * behind any store to the same place in another page. */
AVX2 static INLINE void copy_lines(const Copy *copies, int count, size_t at) {
    __m256i low[BATCH_SIZE], high[BATCH_SIZE];
    for (int i = 0; i < count; i++) {
        const __m256i *from = (const __m256i *)(copies[i].from + at);
        low[i] = _mm256_loadu_si256(from);
        high[i] = _mm256_loadu_si256(from + 1);
    }
    for (int i = 0; i < count; i++) {
        __m256i *to = (__m256i *)(copies[i].to + at);
        if (copies[i].spoil_source)
            ((char *)copies[i].from)[at] = 0;
        if (copies[i].bypass_cache) {
            _mm256_stream_si256(to, low[i]);
            _mm256_stream_si256(to + 1, high[i]);
        } else {
            _mm256_storeu_si256(to, low[i]);
            _mm256_storeu_si256(to + 1, high[i]);
        }
    }
}

/* Say whether the stores of a copy can bypass the cache. They must fill whole lines. They are also
 * slow to finish, so they must not be followed by loads from the same place in another page. */
static bool can_bypass(const char *to, const Copy *copies, int count) {
    for (int i = 0; i < count; i++) {
        size_t lead = ((uintptr_t)to - (uintptr_t)copies[i].from) % PAGE;
        if (lead && lead < SAFE_LEAD)
            return false;
    }
    return (uintptr_t)to % CACHE_LINE == 0;
}

/* Make `count` copies in turns of one cache line, counted from the first copy's target.
 * `count` must be a constant, so that the compiler keeps the copies in registers. */
AVX2 static INLINE void interleave(const Copy *copies, int count, size_t length) {
    size_t head = -(uintptr_t)copies[0].to % CACHE_LINE;
    size_t body = (length - head) / CACHE_LINE * CACHE_LINE;
    Copy rest[BATCH_SIZE];
    for (int i = 0; i < count; i++) {
        memcpy(copies[i].to, copies[i].from, head);
        rest[i] = skip(copies[i], head);
    }
    bool has_bypassed = false;
    for (int i = 0; i < count; i++) {
        rest[i].bypass_cache = rest[i].bypass_cache && can_bypass(rest[i].to, rest, count);
        has_bypassed |= rest[i].bypass_cache;
    }
    for (size_t at = 0; at < body; at += CACHE_LINE)
        copy_lines(rest, count, at);
    for (int i = 0; i < count; i++)
        memcpy(rest[i].to + body, rest[i].from + body, length - head - body);
    if (has_bypassed) /* Only a fence orders such stores before later ones. */
        _mm_sfence();
}

/* A copy that is alone in its batch is cut into parts, which make a full batch. */
AVX2 static void copy_in_parts(Copy whole, size_t length) {
    size_t part = length / (BATCH_SIZE * CACHE_LINE) * CACHE_LINE, done = BATCH_SIZE * part;
    Copy parts[BATCH_SIZE];
    for (size_t i = 0; i < BATCH_SIZE; i++)
        parts[i] = skip(whole, i * part);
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
