#include "collectives.h"

#include <string.h>

enum {
    SLOW_BYTES = 32 << 10,
    SHARE_WORK_FROM = 8 << 10, /* bytes; below it a second step costs more than it saves */
    WARM_BYTES = 16 << 10,     /* stay in the first-level cache */
    LINE = 64,
    LARGEST_ITEM = 16,
};

const Pattern PATTERNS[KIND_COUNT] = {
    [ALL_REDUCE] = {.reduces = true},
    [REDUCE] = {.reduces = true, .to_root = true},
    [BROADCAST] = {.from_root = true},
    [GATHER] = {.to_root = true},
    [REDUCE_SCATTER] = {.reduces = true, .deals = true},
    [SCATTER] = {.from_root = true, .deals = true},
    [ALL_TO_ALL] = {.deals = true},
};

/* The most whole elements, and if possible whole cache lines, that fit in one of `parts`. */
static size_t room(const Channel *channel, size_t parts) {
    size_t bytes = channel->slot_bytes / parts;
    return bytes & -(size_t)(bytes >= LINE ? LINE : LARGEST_ITEM);
}

/* Any pattern: givers copy a piece of each block into their slot, and takers read it there. */
static Result exchange(Channel *channel, const Collective *call) {
    const Pattern pattern = PATTERNS[call->kind];
    const int me = channel->rank, first = pattern.from_root ? call->root : 0;
    const int givers = pattern.from_root ? 1 : channel->size;
    const size_t pieces = pattern.deals ? (size_t)channel->size : 1;
    const size_t mine = pattern.deals ? (size_t)me : 0, most = room(channel, pieces);
    const bool giving = gives(call->kind, me, call->root) && !(pattern.to_root && me == call->root);
    size_t at = 0;
    do {
        size_t length = smaller(call->block - at, most), posted = pieces * length;
        for (size_t piece = 0; length && giving && piece < pieces; piece++)
            if (!pattern.deals || piece != mine)
                memcpy(outgoing(channel, posted) + piece * length,
                       call->source + piece * call->block + at, length);
        Result result = channel_step(channel, call->signature, 0);
        if (result != DONE)
            return result;
        if (length && takes(call->kind, me, call->root)) {
            for (int i = 0; i < givers; i++)
                channel->inputs[i] = first + i == me
                                         ? call->source + mine * call->block + at
                                         : incoming(channel, first + i, posted) + mine * length;
            char *target = call->target + at;
            if (pattern.reduces)
                call->reduce(target, target, channel->inputs, givers, length);
            for (int i = 0; i < givers && !pattern.reduces; i++)
                memcpy(target + (size_t)i * call->block, channel->inputs[i], length);
        }
        at += length;
    } while (at < call->block);
    return DONE;
}

typedef struct {
    size_t start, length;
} Span;

/* One rank's share of the work on a span. */
static Span share_of(const Channel *channel, Span whole, int rank, size_t most) {
    size_t size = (size_t)channel->size;
    size_t even = smaller(((whole.length + size - 1) / size + LINE - 1) & -(size_t)LINE, most);
    size_t skipped = smaller(whole.length, even * (size_t)rank);
    return (Span){whole.start + skipped, smaller(even, whole.length - skipped)};
}

/* Each rank reduces one share of each chunk. Its slot has a place for every rank: the others'
 * hold their shares of this chunk, and its own holds its result for the chunk before. */
static Result reduce_in_shares(Channel *channel, const Collective *call) {
    const int me = channel->rank, size = channel->size;
    const size_t place = room(channel, (size_t)size), slot = channel->slot_bytes;
    char *data = call->target;
    for (Span before = {0, 0}, chunk;; before = chunk) {
        chunk.start = before.start + before.length;
        chunk.length = smaller(call->block - chunk.start, place * (size_t)size);
        for (int rank = 0; rank < size; rank++) {
            Span share = share_of(channel, chunk, rank, place);
            if (rank != me)
                memcpy(outgoing(channel, slot) + (size_t)rank * place, data + share.start,
                       share.length);
        }
        Result result = channel_step(channel, call->signature, 0);
        if (result != DONE)
            return result;
        for (int rank = 0; rank < size; rank++) {
            Span share = share_of(channel, before, rank, place);
            const char *theirs = incoming(channel, rank, slot);
            if (rank != me)
                memcpy(data + share.start, theirs + (size_t)rank * place, share.length);
            channel->inputs[rank] = theirs + (size_t)me * place;
        }
        if (!chunk.length)
            return DONE;
        Span share = share_of(channel, chunk, me, place);
        channel->inputs[me] = data + share.start;
        call->reduce(data + share.start, outgoing(channel, slot) + (size_t)me * place,
                     channel->inputs, size, share.length);
    }
}

/* Each rank reduces one share, reading and writing all the arrays where they are. */
static Result reduce_in_region(Channel *channel, const Collective *call) {
    const Region *region = call->region;
    const int size = channel->size;
    size_t offset = (size_t)(call->target - region->base);
    memcpy(outgoing(channel, sizeof offset), &offset, sizeof offset);
    Result result = channel_step(channel, call->signature, region->number);
    if (result != DONE)
        return result;

    Span share = share_of(channel, (Span){0, call->block}, channel->rank, SIZE_MAX);
    char **arrays = (char **)channel->inputs;
    for (int rank = 0; rank < size; rank++) {
        memcpy(&offset, incoming(channel, rank, sizeof offset), sizeof offset);
        arrays[rank] = region->base + offset + share.start;
    }
    for (size_t left = share.length, length; left; left -= length) {
        length = size == 2 ? left : smaller(left, WARM_BYTES);
        call->reduce(arrays[0], arrays[1], channel->inputs, size, length);
        for (int rank = size - 1; rank >= 0; rank--) {
            if (rank >= 2)
                memcpy(arrays[rank], arrays[0], length);
            arrays[rank] += length;
        }
    }
    return channel_step(channel, call->signature, 0);
}

static Result staged(Channel *channel, const Collective *call) {
    bool in_shares = call->kind == ALL_REDUCE && call->block >= SHARE_WORK_FROM;
    return in_shares ? reduce_in_shares(channel, call) : exchange(channel, call);
}

Result run_collective(Channel *channel, const Collective *call) {
    if (call->block * (size_t)channel->size >= SLOW_BYTES)
        channel->on_slow(channel);
    bool in_region = call->region && call->kind == ALL_REDUCE;
    Result result = in_region ? reduce_in_region(channel, call) : staged(channel, call);
    return result == SCATTERED ? staged(channel, call) : result;
}
