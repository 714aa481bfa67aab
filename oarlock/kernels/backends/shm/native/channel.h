/* Steps over one shared segment, with no knowledge of Python.
 *
 * In a step each rank fills its slot, posts the step's number with the signature of its call, and
 * waits for every other post. So no rank is ever more than one step ahead, which makes two
 * alternating slots enough, and all ranks see a disagreement together.
 *
 * Most of the time goes into moving cache lines between cores, and a line that one core has read
 * must move again before another can write it. So where possible the reader is the next to write.
 */
#pragma once

#include <stdalign.h>
#include <stddef.h>

#include "platform.h"

enum { MAX_RANKS = 1024, INLINE_BYTES = 48, LINE = 64, LARGEST_ITEM = 16 };

typedef struct {
    alignas(APART) _Atomic uint32_t step;
    uint32_t region;
    uint64_t signature;
    /* A tiny array travels in the cache line that announces it. */
    alignas(16) char data[INLINE_BYTES];
} Post;

typedef struct {
    Post posts[2];
    alignas(APART) _Atomic uint32_t sleepers;
} Mailbox;

/* With SCATTERED the ranks agree on the call, but their arrays are not in one region. */
typedef enum { DONE, SCATTERED, DISAGREED, ABANDONED } Result;

typedef struct Channel Channel;
struct Channel {
    Mailbox *mailboxes;
    char *slots, *trays;
    size_t slot_bytes, tray_bytes;
    int rank, size;
    uint32_t step;
    bool crowded;               /* there are more ranks than cores, so spinning only delays them */
    const void **inputs;        /* room for one pointer per rank */
    void (*on_slow)(Channel *); /* before anything that may take more than microseconds */
    bool (*on_tick)(Channel *); /* now and then while asleep; false abandons the call */
};

size_t segment_bytes(int size);
void channel_attach(Channel *channel, void *segment, int rank, int size);

Result channel_step(Channel *channel, uint64_t signature, uint32_t region);
bool channel_has_posted(const Channel *channel, int rank);

static inline Post *post_of(const Channel *channel, int rank, uint32_t step) {
    return &channel->mailboxes[rank].posts[step & 1];
}

static inline char *slot_of(const Channel *channel, int rank, uint32_t step) {
    return channel->slots + (2 * (size_t)rank + (step & 1)) * channel->slot_bytes;
}

/* For what only one rank will read. Each pair has two trays, and swaps them at every step. */
static inline char *tray_of(const Channel *channel, int giver, int taker, uint32_t step) {
    size_t row = (size_t)(step & 1 ? giver : taker), column = (size_t)(step & 1 ? taker : giver);
    return channel->trays + row * channel->slot_bytes + column * channel->tray_bytes;
}

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
