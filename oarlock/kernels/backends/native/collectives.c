/* The three algorithms: one for every pattern, and two faster ones for a large all-reduce. */
#include "collectives.h"

#include "copy.h"

enum {
    SLOW_BYTES = 256 << 10,    /* A call that moves this many bytes releases the GIL. */
    SHARE_WORK_FROM = 8 << 10, /* Below this many bytes, a second step costs more than it saves. */
    WARM_BYTES = 16 << 10,     /* This many bytes stay in the first-level cache. */
    PIECES = 4,                /* A block is cut into at least this many pieces, */
    SHORT_PIECE = 64 << 10,    /* unless they would be shorter than this. */
    CACHE_BYTES = 32 << 20,    /* A rank's arrays of this size do not stay in the last cache. */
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

typedef struct {
    size_t start, length;
} Span;

/* Say whether each piece has a single reader, and so passes through a tray instead of a slot. */
static bool uses_trays(const Channel *channel, const Collective *call) {
    return PATTERNS[call->kind].splits || channel->size == 2;
}

/* Return the place through which a piece of `length` bytes passes between two ranks in a step. */
static char *place_of_piece(const Channel *channel, const Collective *call, int sender,
                            int receiver, uint32_t step, size_t length) {
    char *data = post_of(channel, sender, step)->data;
    if (PATTERNS[call->kind].splits) {
        if ((size_t)channel->size * length <= INLINE_BYTES)
            return data + (size_t)receiver * length;
    } else if (length <= INLINE_BYTES) {
        return data;
    }
    if (uses_trays(channel, call))
        return tray_of(channel, sender, receiver, step);
    return slot_of(channel, sender, step);
}

/* Return how many bytes of a block go into a tray at a time. A receiver can start only when the
 * first piece is there, so a block is cut into several. But long pieces move faster. */
static size_t tray_load(const Channel *channel, size_t block) {
    size_t load = block / PIECES / LINE * LINE;
    if (load < SHORT_PIECE)
        load = SHORT_PIECE;
    return smaller(load, channel->tray_bytes);
}

/* Return the piece of a block that starts at `start`. It is empty at the block's end. */
static Span piece_at(const Channel *channel, const Collective *call, size_t start) {
    size_t most = channel->slot_bytes;
    if (uses_trays(channel, call))
        most = tray_load(channel, call->block);
    return (Span){start, smaller(call->block - start, most)};
}

/* Return where this rank's source holds a piece for a receiver. */
static const char *outgoing(const Collective *call, int receiver, Span piece) {
    if (PATTERNS[call->kind].splits)
        return call->source + (size_t)receiver * call->block + piece.start;
    return call->source + piece.start;
}

/* Return where this rank finds a sender's piece in the present step. Its own is never staged. */
static const char *incoming(const Channel *channel, const Collective *call, int sender,
                            Span piece) {
    if (sender == channel->rank)
        return outgoing(call, sender, piece);
    return place_of_piece(channel, call, sender, channel->rank, channel->step, piece.length);
}

/* Say whether a call's arrays are so large that its result cannot stay in the cache. */
static bool exceeds_cache(const Channel *channel, const Collective *call) {
    const Pattern *pattern = &PATTERNS[call->kind];
    size_t source = call->block, target = call->block;
    if (pattern->splits)
        source *= (size_t)channel->size;
    if (!pattern->from_root)
        target *= (size_t)channel->size;
    if (call->kind == BROADCAST) /* The two are one array. */
        source = 0;
    return source + target >= CACHE_BYTES;
}

/* Take in the piece that has arrived in this step, and stage the piece for the next step. Either
 * may be empty. A tray is refilled in the batch that empties it, while its lines are at hand. */
static void move_pieces(Channel *channel, const Collective *call, Span arrived, Span next) {
    const Pattern *pattern = &PATTERNS[call->kind];
    const int me = channel->rank, size = channel->size, root = call->root;
    bool takes = arrived.length && receives(call->kind, me, root);
    bool gives = next.length && sends(call->kind, me, root) && !(pattern->to_root && me == root);
    if (takes && pattern->reduces) {
        for (int sender = 0; sender < size; sender++)
            channel->inputs[sender] = incoming(channel, call, sender, arrived);
        char *target = call->target + arrived.start;
        call->reduce(target, target, channel->inputs, size, arrived.length);
        takes = false;
    }

    bool is_one_way = pattern->from_root || pattern->to_root;
    Batch batch;
    batch.count = 0;
    for (int turn = 1; (takes || gives) && turn <= size; turn++) {
        int peer = me + turn;
        if (peer >= size)
            peer -= size;
        if (takes && sends(call->kind, peer, root)) {
            Copy copy = {
                .to = call->target + arrived.start,
                .from = incoming(channel, call, peer, arrived),
                .bypass_cache = exceeds_cache(channel, call),
                .spoil_source = is_one_way && peer != me && uses_trays(channel, call),
            };
            if (!pattern->from_root)
                copy.to += (size_t)peer * call->block;
            batch_add(&batch, copy, arrived.length);
        }
        if (gives && peer != me) {
            char *place = place_of_piece(channel, call, me, peer, channel->step + 1, next.length);
            batch_add(&batch, (Copy){.to = place, .from = outgoing(call, peer, next)}, next.length);
            gives = pattern->splits; /* Otherwise all receivers read this one copy. */
        }
    }
    batch_run(&batch);
}

/* Run any pattern. In each step, one piece of each block goes from its sender to its receivers. */
static Result exchange(Channel *channel, const Collective *call) {
    Span piece = piece_at(channel, call, 0);
    move_pieces(channel, call, (Span){0, 0}, piece);
    do {
        Result result = channel_step(channel, call->signature, 0);
        if (result != DONE)
            return result;
        Span next = piece_at(channel, call, piece.start + piece.length);
        move_pieces(channel, call, piece, next);
        piece = next;
    } while (piece.length);
    return DONE;
}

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
                copy_bytes(arrays[rank], arrays[0], length);
            arrays[rank] += length;
        }
    }
}

/* Return the place in which a rank stages the share that another rank reduces in a step. */
static char *place_of_share(const Channel *channel, int owner, int worker, uint32_t step) {
    return slot_of(channel, owner, step) + part_for(channel, owner, worker);
}

/* Copy the results for a finished chunk out of this rank's slot for the next step, and fill that
 * slot with the other ranks' shares of the next chunk. Either chunk may be empty. */
static void swap_shares(Channel *channel, char *data, Span finished, Span next) {
    Batch batch;
    batch.count = 0;
    for (int rank = 0; rank < channel->size; rank++) {
        if (rank == channel->rank)
            continue;
        char *place = place_of_share(channel, channel->rank, rank, channel->step + 1);
        Span share = share_of(channel, finished, rank, channel->tray_bytes);
        batch_add(&batch, (Copy){.to = data + share.start, .from = place}, share.length);
        share = share_of(channel, next, rank, channel->tray_bytes);
        batch_add(&batch, (Copy){.to = place, .from = data + share.start}, share.length);
    }
    batch_run(&batch);
}

/* All-reduce an array chunk by chunk. Each rank reduces one share of each chunk, right in the other
 * ranks' slots, and those ranks find the results there one step later. */
static Result reduce_in_shares(Channel *channel, const Collective *call) {
    const int me = channel->rank, size = channel->size;
    const size_t most = tray_load(channel, call->block / (size_t)size) * (size_t)size;
    Span before = {0, 0}, chunk = {0, smaller(call->block, most)};
    swap_shares(channel, call->target, before, chunk);
    while (before.length || chunk.length) {
        Result result = channel_step(channel, call->signature, 0);
        if (result != DONE)
            return result;
        Span share = share_of(channel, chunk, me, channel->tray_bytes);
        for (int rank = 0; rank < size; rank++)
            if (rank == me)
                channel->inputs[rank] = call->target + share.start;
            else
                channel->inputs[rank] = place_of_share(channel, rank, me, channel->step);
        reduce_inputs(channel, call, share.length);
        size_t end = chunk.start + chunk.length;
        Span next = {end, smaller(call->block - end, most)};
        swap_shares(channel, call->target, before, next);
        before = chunk;
        chunk = next;
    }
    return DONE;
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
