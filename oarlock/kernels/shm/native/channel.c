#include "channel.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>

enum {
    MAX_SLOT = 256 << 10, /* stays in the second-level cache */
    ALL_SLOTS = 32 << 20,
    SLOW_BYTES = 32 << 10,
    SHARE_WORK_FROM = 8 << 10, /* bytes; below it a second step costs more than it saves */
    SPINS = 256,
    YIELD_NS = 200000,
    TICK_NS = 10000000,
};

static const uint64_t NOTE = 0;

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static size_t slot_bytes(int size) {
    return smaller(MAX_SLOT, ALL_SLOTS / 2 / (size_t)size / APART * APART);
}

size_t segment_bytes(int size) { return (size_t)size * (sizeof(Mailbox) + 2 * slot_bytes(size)); }

void channel_attach(Channel *channel, void *segment, int rank, int size) {
    channel->mailboxes = segment;
    channel->slots = (char *)(channel->mailboxes + size);
    channel->slot_bytes = slot_bytes(size);
    channel->rank = rank;
    channel->size = size;
}

static Post *post_of(const Channel *channel, int rank, uint32_t step) {
    return &channel->mailboxes[rank].posts[step & 1];
}

/* Where a rank puts this many bytes in a step. */
static char *slot_of(const Channel *channel, int rank, uint32_t step, size_t bytes) {
    if (bytes <= INLINE_BYTES)
        return post_of(channel, rank, step)->data;
    return channel->slots + (2 * (size_t)rank + (step & 1)) * channel->slot_bytes;
}

static char *outgoing(const Channel *channel, size_t bytes) {
    return slot_of(channel, channel->rank, channel->step + 1, bytes);
}

static const char *incoming(const Channel *channel, int rank, size_t bytes) {
    return slot_of(channel, rank, channel->step, bytes);
}

bool channel_has_posted(const Channel *channel, int rank) {
    _Atomic uint32_t *word = &post_of(channel, rank, channel->step)->step;
    return atomic_load_explicit(word, memory_order_acquire) == channel->step;
}

static void post(Channel *channel, uint64_t signature) {
    Post *mine = post_of(channel, channel->rank, ++channel->step);
    mine->signature = signature;
    /* Sequentially consistent, like a sleeper's two accesses, so that one side sees the other. */
    atomic_store(&mine->step, channel->step);
    if (atomic_load(&channel->mailboxes[channel->rank].sleepers))
        wake_all(&mine->step);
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

static Result gather_posts(Channel *channel, uint64_t signature) {
    Result result = DONE;
    for (int rank = 0; rank < channel->size; rank++) {
        if (rank == channel->rank)
            continue;
        if (!await(channel, rank))
            return ABANDONED;
        if (post_of(channel, rank, channel->step)->signature != signature)
            result = DISAGREED;
    }
    return result;
}

static Result step(Channel *channel, uint64_t signature) {
    post(channel, signature);
    return gather_posts(channel, signature);
}

/* Every call starts here, before it touches a slot. */
static bool begin(Channel *channel, size_t bytes) {
    if (bytes >= SLOW_BYTES)
        channel->on_slow(channel);
    if (channel->unsettled && gather_posts(channel, NOTE) == ABANDONED)
        return false;
    channel->unsettled = false;
    return true;
}

Result channel_barrier(Channel *channel, uint64_t signature) {
    return begin(channel, 0) ? step(channel, signature) : ABANDONED;
}

Result channel_broadcast(Channel *channel, uint64_t signature, char *data, size_t bytes, int root) {
    if (!bytes || channel->size == 1)
        return channel_barrier(channel, signature);
    if (!begin(channel, bytes))
        return ABANDONED;
    for (size_t at = 0, length; at < bytes; at += length) {
        length = smaller(bytes - at, channel->slot_bytes);
        if (channel->rank == root)
            memcpy(outgoing(channel, length), data + at, length);
        Result result = step(channel, signature);
        if (result != DONE)
            return result;
        if (channel->rank != root)
            memcpy(data + at, incoming(channel, root, length), length);
    }
    return DONE;
}

/* Reduces `count` elements, from `offset` bytes into a chunk that all ranks have just posted. */
static void combine(Channel *channel, char *chunk, size_t bytes, size_t offset, size_t count,
                    Reducer *reduce) {
    for (int rank = 0; rank < channel->size; rank++)
        channel->inputs[rank] =
            (rank == channel->rank ? chunk : incoming(channel, rank, bytes)) + offset;
    reduce(chunk + offset, channel->inputs, channel->size, count);
}

static Result reduce_chunk(Channel *channel, uint64_t signature, char *chunk, size_t count,
                           size_t itemsize, Reducer *reduce) {
    size_t bytes = count * itemsize;
    memcpy(outgoing(channel, bytes), chunk, bytes);
    Result result = step(channel, signature);
    if (result != DONE)
        return result;
    if (channel->size == 2 || bytes < SHARE_WORK_FROM) {
        combine(channel, chunk, bytes, 0, count, reduce);
        return DONE;
    }

    /* Each rank reduces one share, and a second step hands the shares round. */
    size_t share = (count + (size_t)channel->size - 1) / (size_t)channel->size * itemsize;
    size_t start = smaller(bytes, share * (size_t)channel->rank);
    size_t length = smaller(share, bytes - start);
    combine(channel, chunk, bytes, start, length / itemsize, reduce);
    memcpy(outgoing(channel, bytes), chunk + start, length);
    if ((result = step(channel, signature)) != DONE)
        return result;
    start = 0;
    for (int rank = 0; start < bytes; rank++, start += share)
        if (rank != channel->rank)
            memcpy(chunk + start, incoming(channel, rank, bytes), smaller(share, bytes - start));
    return DONE;
}

Result channel_all_reduce(Channel *channel, uint64_t signature, char *data, size_t count,
                          size_t itemsize, Reducer *reduce) {
    if (!count || channel->size == 1)
        return channel_barrier(channel, signature);
    Result result = begin(channel, count * itemsize) ? DONE : ABANDONED;
    for (size_t at = 0, length; result == DONE && at < count; at += length) {
        length = smaller(count - at, channel->slot_bytes / itemsize);
        result = reduce_chunk(channel, signature, data + at * itemsize, length, itemsize, reduce);
    }
    return result;
}

Result channel_post_note(Channel *channel, const char *text, bool wait) {
    if (!begin(channel, 0))
        return ABANDONED;
    snprintf(outgoing(channel, NOTE_BYTES), NOTE_BYTES, "%s", text);
    post(channel, NOTE);
    channel->unsettled = !wait;
    return wait ? gather_posts(channel, NOTE) : DONE;
}

const char *channel_note(const Channel *channel, int rank) {
    bool is_note = post_of(channel, rank, channel->step)->signature == NOTE;
    return is_note ? incoming(channel, rank, NOTE_BYTES) : NULL;
}
