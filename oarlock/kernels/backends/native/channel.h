/* The steps that ranks take together over one shared segment. Nothing here knows about Python.
 *
 * In a step, each rank copies its data into the segment, posts the step's number together with the
 * signature of its call, and waits for every other rank's post. So no rank is ever more than one
 * step ahead. Two alternating places for each thing are therefore enough, and all ranks see a
 * disagreement in the same step. These steps are finer than those of backends/base.py: one of
 * those is one whole collective here, which may take many of ours.
 *
 * Data passes through one of three places:
 *   a post   holds a few bytes, in the cache line that announces them;
 *   a slot   belongs to one rank, and all others read it;
 *   a tray   belongs to one pair of ranks, and holds what only one of them will read.
 *
 * Most of the time goes into moving cache lines between cores. A line that one core has read must
 * move again before another core can write it. So where possible, the reader is the next to write.
 */
#pragma once

#include <stdalign.h>
#include <stddef.h>

#include "platform.h"

enum { MAX_RANKS = 1024, INLINE_BYTES = 48, LINE = 64, LARGEST_ITEM = 16 };

/* A wait first spins, then yields its core, and then sleeps, waking once in each tick. */
enum { SPINS = 256, YIELD_NS = 200000, TICK_NS = 10000000 };

/* A host is crowded if it has more ranks than cores. Spinning then only delays the awaited rank. */
static inline int spin_limit(bool crowded) {
    if (crowded)
        return 1;
    return SPINS;
}

typedef struct {
    alignas(APART) _Atomic uint32_t step;
    uint32_t region; /* the number of the Region that holds the rank's array, or 0 */
    uint64_t signature;
    alignas(16) char data[INLINE_BYTES];
} Post;

/* Each rank has one of these. */
typedef struct {
    Post posts[2];
    alignas(APART) _Atomic uint32_t sleepers; /* how many ranks are asleep, waiting for a post */
} Mailbox;

/* SCATTERED means that the ranks agree on the call, but that their arrays are not in one region. */
typedef enum { DONE, SCATTERED, DISAGREED, ABANDONED } Result;

/* This is one rank's view of the segment. */
typedef struct Channel Channel;
struct Channel {
    Mailbox *mailboxes;
    char *slots, *trays;
    /* This is 0 until a rank abandons a call, and then that rank plus 1. The abandoned call's post
     * is still there, so no later call may start. The word is written at most once, so reading it
     * hits the cache. */
    _Atomic uint32_t *abandoned_by;
    size_t slot_bytes, tray_bytes;
    int rank, size;
    uint32_t step;
    bool crowded;
    const void **inputs; /* room for one pointer for each rank */
    /* This is called before anything that may take more than microseconds. */
    void (*on_slow)(Channel *);
    /* This is called now and then during a sleep. If it returns false, the call is abandoned. */
    bool (*on_tick)(Channel *);
};

size_t segment_bytes(int size);
void channel_attach(Channel *channel, void *segment, int rank, int size);

/* Post the next step, and wait until all other ranks have posted it. */
Result channel_step(Channel *channel, uint64_t signature, uint32_t region);
bool channel_has_posted(const Channel *channel, int rank);

static inline Post *post_of(const Channel *channel, int rank, uint32_t step) {
    return &channel->mailboxes[rank].posts[step & 1];
}

static inline char *slot_of(const Channel *channel, int rank, uint32_t step) {
    return channel->slots + (2 * (size_t)rank + (step & 1)) * channel->slot_bytes;
}

/* A slot can be cut into one part of a tray's size for each other rank. Return where one starts. */
static inline size_t part_for(const Channel *channel, int owner, int other) {
    if (other > owner)
        other--;
    return (size_t)other * channel->tray_bytes;
}

/* Each pair of ranks has two trays and swaps them at every step, so a rank writes where it read. */
static inline char *tray_of(const Channel *channel, int sender, int receiver, uint32_t step) {
    int row = receiver, column = sender;
    if (step & 1) {
        row = sender;
        column = receiver;
    }
    return channel->trays + (size_t)row * channel->slot_bytes + part_for(channel, row, column);
}

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
