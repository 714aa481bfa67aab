/* The layout of a segment, and the wait for a step. channel.h explains both. */
#include "channel.h"

#include <sched.h>

enum {
    MAX_SLOT = 256 << 10,
    SLOTS = 3, /* Each rank has its two slots, and a third that is cut into trays. */
    /* With MAX_RANKS, this still leaves each tray 16 bytes, which is the largest element. */
    ALL_SLOTS = 48 << 20,
};

static size_t slot_bytes(int size) {
    return smaller(MAX_SLOT, ALL_SLOTS / SLOTS / (size_t)size / APART * APART);
}

/* A segment holds the mailboxes, the slots, the trays, and last a line for `abandoned_by`. */
size_t segment_bytes(int size) {
    return (size_t)size * (sizeof(Mailbox) + SLOTS * slot_bytes(size)) + APART;
}

void channel_attach(Channel *channel, void *segment, int rank, int size) {
    channel->mailboxes = segment;
    channel->slots = (char *)(channel->mailboxes + size);
    channel->slot_bytes = slot_bytes(size);
    channel->trays = channel->slots + 2 * (size_t)size * channel->slot_bytes;
    channel->abandoned_by = (_Atomic uint32_t *)((char *)segment + segment_bytes(size) - APART);
    /* A tray holds whole elements, and whole cache lines if it is large enough. */
    size_t tray = channel->slot_bytes / (size_t)(size - 1), unit = LINE;
    if (tray < LINE)
        unit = LARGEST_ITEM;
    channel->tray_bytes = tray / unit * unit;
    channel->rank = rank;
    channel->size = size;
}

bool channel_has_posted(const Channel *channel, int rank) {
    _Atomic uint32_t *word = &post_of(channel, rank, channel->step)->step;
    return atomic_load_explicit(word, memory_order_acquire) == channel->step;
}

/* Wait for a rank to post the present step. Return false if the call is to be abandoned. */
static bool await(Channel *channel, int rank) {
    for (int spins = spin_limit(channel->crowded); spins; spins--) {
        if (channel_has_posted(channel, rank))
            return true;
        relax();
    }
    channel->on_slow(channel);
    for (int64_t until = now_ns() + YIELD_NS; now_ns() < until; sched_yield())
        if (channel_has_posted(channel, rank))
            return true;

    _Atomic uint32_t *word = &post_of(channel, rank, channel->step)->step;
    _Atomic uint32_t *sleepers = &channel->mailboxes[rank].sleepers;
    /* Larger groups tick less often, so that a group asleep costs about the same at any size. */
    int64_t tick = (int64_t)TICK_NS * (1 + channel->size / 8);
    bool keep_waiting = true;
    atomic_fetch_add(sleepers, 1);
    for (uint32_t seen; keep_waiting && (seen = atomic_load(word)) != channel->step;)
        keep_waiting = sleep_on(word, seen, tick) || channel->on_tick(channel);
    atomic_fetch_sub(sleepers, 1);
    return keep_waiting;
}

Result channel_step(Channel *channel, uint64_t signature, uint32_t region) {
    Post *mine = post_of(channel, channel->rank, ++channel->step);
    mine->signature = signature;
    mine->region = region;
    /* These two accesses are sequentially consistent, like a sleeper's two. So either the sleeper
     * sees the post, or this rank sees the sleeper. */
    atomic_store(&mine->step, channel->step);
    if (atomic_load(&channel->mailboxes[channel->rank].sleepers))
        wake_all(&mine->step);

    Result result = DONE;
    for (int rank = 0; rank < channel->size; rank++) {
        if (rank == channel->rank)
            continue;
        if (!await(channel, rank))
            return ABANDONED;
        const Post *theirs = post_of(channel, rank, channel->step);
        if (theirs->signature != signature)
            result = DISAGREED;
        else if (theirs->region != region && result == DONE)
            result = SCATTERED;
    }
    return result;
}
