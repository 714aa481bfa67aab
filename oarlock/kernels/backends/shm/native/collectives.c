#include "collectives.h"

#include <string.h>

enum {
    SLOW_BYTES = 32 << 10,
    SHARE_WORK_FROM = 8 << 10, /* bytes; below it a second step costs more than it saves */
    WARM_BYTES = 16 << 10,     /* stay in the first-level cache */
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

/* Where a piece of so many bytes passes from one rank to another in a step. */
static char *passage(const Channel *channel, bool dealt, int giver, int taker, uint32_t step,
                     size_t length) {
    if ((dealt ? (size_t)channel->size * length : length) <= INLINE_BYTES)
        return post_of(channel, giver, step)->data + (dealt ? (size_t)taker * length : 0);
    return dealt || channel->size == 2 ? tray_of(channel, giver, taker, step)
                                       : slot_of(channel, giver, step);
}

/* Any pattern: givers copy a piece of each block to where its takers read it. */
static Result exchange(Channel *channel, const Collective *call) {
    const Pattern pattern = PATTERNS[call->kind];
    const bool dealt = pattern.deals;
    const int me = channel->rank, size = channel->size;
    const int first = pattern.from_root ? call->root : 0, givers = pattern.from_root ? 1 : size;
    const size_t most = dealt || size == 2 ? channel->tray_bytes : channel->slot_bytes;
    const size_t stride = dealt ? call->block : 0;
    const bool giving = gives(call->kind, me, call->root) && !(pattern.to_root && me == call->root);
    size_t at = 0;
    do {
        size_t length = smaller(call->block - at, most);
        for (int i = 1; length && giving && i < (dealt ? size : 2); i++) {
            int taker = me + i < size ? me + i : me + i - size;
            memcpy(passage(channel, dealt, me, taker, channel->step + 1, length),
                   call->source + (size_t)taker * stride + at, length);
        }
        Result result = channel_step(channel, call->signature, 0);
        if (result != DONE)
            return result;
        if (length && takes(call->kind, me, call->root)) {
            for (int i = 0; i < givers; i++)
                channel->inputs[i] =
                    first + i == me ? call->source + (size_t)me * stride + at
                                    : passage(channel, dealt, first + i, me, channel->step, length);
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

/* Replaces each of the channel's inputs with the result. */
static void reduce_inputs(Channel *channel, const Collective *call, size_t bytes) {
    char **arrays = (char **)channel->inputs;
    for (size_t length; bytes; bytes -= length) {
        length = channel->size == 2 ? bytes : smaller(bytes, WARM_BYTES);
        call->reduce(arrays[0], arrays[1], channel->inputs, channel->size, length);
        for (int rank = channel->size - 1; rank >= 0; rank--) {
            if (rank >= 2)
                memcpy(arrays[rank], arrays[0], length);
            arrays[rank] += length;
        }
    }
}

/* Copies the other ranks' shares of a chunk into this rank's slot for a step, or back out. */
static void carry(Channel *channel, char *data, Span chunk, uint32_t step, bool back) {
    for (int rank = 0; chunk.length && rank < channel->size; rank++) {
        Span share = share_of(channel, chunk, rank, channel->tray_bytes);
        char *place = slot_of(channel, channel->rank, step) + (size_t)rank * channel->tray_bytes;
        if (rank != channel->rank)
            memcpy(back ? data + share.start : place, back ? place : data + share.start,
                   share.length);
    }
}

/* Each rank reduces one share of each chunk, right in the others' slots. They find the results
 * there a step later. */
static Result reduce_in_shares(Channel *channel, const Collective *call) {
    const int me = channel->rank, size = channel->size;
    const size_t place = channel->tray_bytes;
    for (Span before = {0, 0}, chunk;; before = chunk) {
        chunk.start = before.start + before.length;
        chunk.length = smaller(call->block - chunk.start, place * (size_t)size);
        carry(channel, call->target, chunk, channel->step + 1, false);
        Result result = channel_step(channel, call->signature, 0);
        if (result != DONE)
            return result;
        Span share = share_of(channel, chunk, me, place);
        for (int rank = 0; rank < size; rank++)
            channel->inputs[rank] = slot_of(channel, rank, channel->step) + (size_t)me * place;
        channel->inputs[me] = call->target + share.start;
        reduce_inputs(channel, call, share.length);
        carry(channel, call->target, before, channel->step - 1, true);
        if (!chunk.length)
            return DONE;
    }
}

/* Each rank reduces one share, reading and writing all the arrays where they are. */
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
