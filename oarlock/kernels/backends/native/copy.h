/* Copies that are faster than memcpy for data that comes from another core, or from main memory.
 *
 * Such a copy spends its time waiting for cache lines, and a core can wait for more of them at once
 * if it works in several places. So copies are collected in a batch, and then advance together.
 *
 * memcpy also has a trap. On AMD's Zen 3 it is five times slower if the target lies a few bytes
 * further into its page than the source does, as a large NumPy array does after a mapping's start.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

enum {
    BATCH_SIZE = 4,
    BATCH_FROM = 2 << 10, /* A shorter copy is left to memcpy. */
};

typedef struct {
    char *to;
    const char *from;
    bool bypass_cache; /* The target is too large to stay in the cache, so it may skip it. */
    /* The source is shared memory that only this core reads, and that another will fill again. It
     * may be overwritten, as that core gets a modified line back sooner than one that both hold. */
    bool spoil_source;
} Copy;

/* A batch holds copies of one length that are yet to be made. It is empty if `count` is 0. */
typedef struct {
    int count;
    size_t length;
    Copy copies[BATCH_SIZE];
} Batch;

/* Until this is called with true, every copy is a memcpy. */
void copy_allow_avx2(bool allowed);

/* Make the batch's copies, and empty it. */
void batch_run(Batch *batch);

/* Add a copy to the batch. It may be made at any time until batch_run returns.
 *
 * The copies must not overlap, except that a copy may overwrite its own source or an earlier one's,
 * if it starts at the same address. */
static inline void batch_add(Batch *batch, Copy copy, size_t length) {
    if (copy.to == copy.from)
        return;
    if (batch->count && (batch->count == BATCH_SIZE || batch->length != length))
        batch_run(batch);
    if (length < BATCH_FROM) {
        memcpy(copy.to, copy.from, length);
        return;
    }
    batch->length = length;
    batch->copies[batch->count++] = copy;
}

/* Make one copy, like memcpy. */
static inline void copy_bytes(void *to, const void *from, size_t length) {
    Batch batch;
    batch.count = 0;
    batch_add(&batch, (Copy){.to = to, .from = from}, length);
    batch_run(&batch);
}
