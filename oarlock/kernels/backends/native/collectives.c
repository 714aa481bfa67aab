/* The three algorithms: one for every pattern, and two faster ones for a large all-reduce. */
#include "collectives.h"

#include <string.h>

enum {
    SLOW_BYTES = 32 << 10,     /* A call that moves this many bytes releases the GIL. */
    SHARE_WORK_FROM = 8 << 10, /* Below this many bytes, a second step costs more than it saves. */
    WARM_BYTES = 16 << 10,     /* This many bytes stay in the first-level cache. */
};

const Pattern PATTERNS[KIND_COUNT] = {
    [ALL_REDUCE] = {.reduces = true},
    [REDUCE] = {.reduces = true, .to_root = true},
    [BROADCAST] = {.from_root = true},
    [GATHER] = {.to_root = true},
    [REDUCE_SCATTER] = {.reduces = true, .splits = true},
    [SCATTER] = {.from_root = true, .splits = true},
    [ALL_TO_ALL] = {.splits = true},
};

/* Return the place through which a piece of `length` bytes passes between two ranks in a step. */
static char *place_of_piece(const Channel *channel, bool splits, int sender, int receiver,
                            uint32_t step, size_t length) {
    if (splits) {
        if ((size_t)channel->size * length <= INLINE_BYTES)
            return post_of(channel, sender, step)->data + (size_t)receiver * length;
        return tray_of(channel, sender, receiver, step);
    }
    if (length <= INLINE_BYTES)
        return post_of(channel, sender, step)->data;
    if (channel->size == 2)
        return tray_of(channel, sender, receiver, step);
    return slot_of(channel, sender, step);
}

/* Run any pattern. In each step, the senders copy a piece of each block to where the block's
 * receivers read it. */
static Result exchange(Channel *channel, const Collective *call) {
    const Pattern pattern = PATTERNS[call->kind];
    const bool splits = pattern.splits;
    const int me = channel->rank, size = channel->size;
    const bool is_sender =
        sends(call->kind, me, call->root) && !(pattern.to_root && me == call->root);
    int first_sender = 0, senders = size;
    if (pattern.from_root) {
        first_sender = call->root;
        senders = 1;
    }
    /* Unless the source is split, all receivers read the same copy of the same block. */
    int copies = 1;
    size_t stride = 0, most = channel->slot_bytes;
    if (splits) {
        copies = size - 1;
        stride = call->block;
    }
    if (splits || size == 2)
        most = channel->tray_bytes;

    size_t at = 0;
    do {
        size_t length = smaller(call->block - at, most);
        for (int i = 1; length && is_sender && i <= copies; i++) {
            int receiver = me + i;
            if (receiver >= size)
                receiver -= size;
            memcpy(place_of_piece(channel, splits, me, receiver, channel->step + 1, length),
                   call->source + (size_t)receiver * stride + at, length);
        }
        Result result = channel_step(channel, call->signature, 0);
        if (result != DONE)
            return result;
        if (length && receives(call->kind, me, call->root)) {
            for (int i = 0; i < senders; i++) {
                int sender = first_sender + i;
                if (sender == me)
                    channel->inputs[i] = call->source + (size_t)me * stride + at;
                else
                    channel->inputs[i] =
                        place_of_piece(channel, splits, sender, me, channel->step, length);
            }
            char *target = call->target + at;
            if (pattern.reduces)
                call->reduce(target, target, channel->inputs, senders, length);
            else
                for (int i = 0; i < senders; i++)
                    memcpy(target + (size_t)i * call->block, channel->inputs[i], length);
        }
        at += length;
    } while (at < call->block);
    return DONE;
}

typedef struct {
    size_t start, length;
} Span;

/* Return one rank's share of the work on a span, in whole cache lines and at most `most` bytes. */
static Span share_of(const Channel *channel, Span whole, int rank, size_t most) {
    size_t size = (size_t)channel->size;
    size_t even = smaller(((whole.length + size - 1) / size + LINE - 1) & -(size_t)LINE, most);
    size_t skipped = smaller(whole.length, even * (size_t)rank);
    return (Span){whole.start + skipped, smaller(even, whole.length - skipped)};
}

/* Reduce the channel's inputs, and overwrite each of them with the result. */
static void reduce_inputs(Channel *channel, const Collective *call, size_t bytes) {
    char **arrays = (char **)channel->inputs;
    for (size_t length; bytes; bytes -= length) {
        length = bytes;
        if (channel->size > 2) /* The reducer writes two results, and the others are copies. */
            length = smaller(bytes, WARM_BYTES);
        call->reduce(arrays[0], arrays[1], channel->inputs, channel->size, length);
        for (int rank = channel->size - 1; rank >= 0; rank--) {
            if (rank >= 2)
                memcpy(arrays[rank], arrays[0], length);
            arrays[rank] += length;
        }
    }
}

/* Copy the other ranks' shares of a chunk into this rank's slot for a step, or back out of it. */
static void copy_shares(Channel *channel, char *data, Span chunk, uint32_t step, bool back) {
    for (int rank = 0; chunk.length && rank < channel->size; rank++) {
        Span share = share_of(channel, chunk, rank, channel->tray_bytes);
        char *place = slot_of(channel, channel->rank, step) + (size_t)rank * channel->tray_bytes;
        if (rank == channel->rank)
            continue;
        if (back)
            memcpy(data + share.start, place, share.length);
        else
            memcpy(place, data + share.start, share.length);
    }
}

/* All-reduce an array chunk by chunk. Each rank reduces one share of each chunk, right in the other
 * ranks' slots, and those ranks find the results there one step later. */
static Result reduce_in_shares(Channel *channel, const Collective *call) {
    const int me = channel->rank, size = channel->size;
    const size_t place = channel->tray_bytes;
    for (Span before = {0, 0}, chunk;; before = chunk) {
        chunk.start = before.start + before.length;
        chunk.length = smaller(call->block - chunk.start, place * (size_t)size);
        copy_shares(channel, call->target, chunk, channel->step + 1, false);
        Result result = channel_step(channel, call->signature, 0);
        if (result != DONE)
            return result;
        Span share = share_of(channel, chunk, me, place);
        for (int rank = 0; rank < size; rank++)
            channel->inputs[rank] = slot_of(channel, rank, channel->step) + (size_t)me * place;
        channel->inputs[me] = call->target + share.start;
        reduce_inputs(channel, call, share.length);
        copy_shares(channel, call->target, before, channel->step - 1, true);
        if (!chunk.length)
            return DONE;
    }
}

/* All-reduce arrays that lie in one region. Each rank reduces one share, reading and writing all
 * the arrays where they are. The first step exchanges their offsets, and the second waits for all
 * shares to be done. */
static Result reduce_in_region(Channel *channel, const Collective *call) {
    const Region *region = call->region;
    size_t offset = (size_t)(call->target - region->base);
    memcpy(post_of(channel, channel->rank, channel->step + 1)->data, &offset, sizeof offset);
    Result result = channel_step(channel, call->signature, region->number);
    if (result != DONE)
        return result;

    Span share = share_of(channel, (Span){0, call->block}, channel->rank, SIZE_MAX);
    for (int rank = 0; rank < channel->size; rank++) {
        memcpy(&offset, post_of(channel, rank, channel->step)->data, sizeof offset);
        channel->inputs[rank] = region->base + offset + share.start;
    }
    reduce_inputs(channel, call, share.length);
    return channel_step(channel, call->signature, 0);
}

static Result run_with_copies(Channel *channel, const Collective *call) {
    if (call->kind == ALL_REDUCE && call->block >= SHARE_WORK_FROM)
        return reduce_in_shares(channel, call);
    return exchange(channel, call);
}

Result run_collective(Channel *channel, const Collective *call) {
    if (call->block * (size_t)channel->size >= SLOW_BYTES)
        channel->on_slow(channel);
    Result result;
    if (call->kind == ALL_REDUCE && call->region)
        result = reduce_in_region(channel, call);
    else
        result = run_with_copies(channel, call);
    /* If only some ranks' arrays are in the region, all find that out in the first step. */
    if (result == SCATTERED)
        result = run_with_copies(channel, call);
    return result;
}
