#include "channel.h"

#include <sched.h>

enum {
    MAX_SLOT = 256 << 10,
    MAX_TRAY = 64 << 10,
    SLOTS = 3,            /* for each rank: its two, and one that is cut into trays */
    ALL_SLOTS = 48 << 20, /* leaves 16 bytes, the largest element, for each pair of MAX_RANKS */
    SPINS = 256,
    YIELD_NS = 200000,
    TICK_NS = 10000000,
};

static size_t slot_bytes(int size) {
    return smaller(MAX_SLOT, ALL_SLOTS / SLOTS / (size_t)size / APART * APART);
}

size_t segment_bytes(int size) {
    return (size_t)size * (sizeof(Mailbox) + SLOTS * slot_bytes(size));
}

void channel_attach(Channel *channel, void *segment, int rank, int size) {
    channel->mailboxes = segment;
    channel->slots = (char *)(channel->mailboxes + size);
    channel->slot_bytes = slot_bytes(size);
    channel->trays = channel->slots + 2 * (size_t)size * channel->slot_bytes;
    /* Whole elements, and if possible whole cache lines. */
    size_t tray = smaller(MAX_TRAY, channel->slot_bytes / (size_t)size);
    channel->tray_bytes = tray & -(size_t)(tray >= LINE ? LINE : LARGEST_ITEM);
    channel->rank = rank;
    channel->size = size;
}

bool channel_has_posted(const Channel *channel, int rank) {
    _Atomic uint32_t *word = &post_of(channel, rank, channel->step)->step;
    return atomic_load_explicit(word, memory_order_acquire) == channel->step;
}

static bool await(Channel *channel, int rank) {
    for (int spins = channel->crowded ? 1 : SPINS; spins; spins--) {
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
    bool going = true;
    atomic_fetch_add(sleepers, 1);
    for (uint32_t seen; going && (seen = atomic_load(word)) != channel->step;)
        going = sleep_on(word, seen, tick) || channel->on_tick(channel);
    atomic_fetch_sub(sleepers, 1);
    return going;
}

Result channel_step(Channel *channel, uint64_t signature, uint32_t region) {
    Post *mine = post_of(channel, channel->rank, ++channel->step);
    mine->signature = signature;
    mine->region = region;
    /* Sequentially consistent, like a sleeper's two accesses, so that one side sees the other. */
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
