/* The sender's side of an arena: which cell the next bytes get, and how it reaches the receiver. */
#include "cells.h"

enum {
    /* A sender waits once one receiver has this much to read. */
    WINDOW_CELLS = 128,
    WINDOW_BYTES = 1 << 20,
    /* A send promises to buffer 32 messages and 64 KiB. These limits leave room for the heads. */
    PROMISED_CELLS = 40,
    PROMISED_BYTES = 112 << 10,
    /* Below this, two copies in a pipeline beat a single one, which must pin each page. */
    SINGLE_COPY_FROM = 16 << 20,
    SHORTEST_OFFER = 256 << 10,
    LONGEST_OFFER = 16 << 20,
};

/* Say whether a cell has been read. If so, the piece gets the place of the cell that comes back. */
static bool is_read(const Arena *arena, Piece *piece) {
    if (is_spill(arena, piece->place)) {
        Cell cell;
        return cell_load(arena, piece->place, &cell, sizeof(cell), 0) && !cell.length;
    }
    _Atomic uint64_t *receipt = &status_of(arena, arena->rank)->receipts[piece->receipt];
    uint64_t place = atomic_load(receipt);
    if (!place)
        return false;
    atomic_store_explicit(receipt, 0, memory_order_relaxed);
    piece->place = place;
    return true;
}

void reclaim(Arena *arena, Peer *peer) {
    while (peer->sent.first && is_read(arena, peer->sent.first)) {
        Piece *piece = queue_pop(&peer->sent);
        if (is_spill(arena, piece->place))
            queue_append(&arena->free_spills, piece);
        else
            queue_append(&stock_of(arena, piece->receipt)->cold, piece);
    }
}

static bool is_promised(const Peer *peer, size_t bytes) {
    return peer->sent.count < PROMISED_CELLS && peer->sent.bytes + bytes <= PROMISED_BYTES;
}

/* Say whether the receiver is known to have begun on a message of which `done` bytes were sent. */
static bool is_reading(const Peer *peer, size_t done) { return peer->sent.bytes < done; }

static size_t capacity_of(int size) { return CELL_BYTES[size] - sizeof(Cell) - LINE; }

/* Take a free cell for the next `bytes` of a message, or for as many of them as it holds. */
static Piece *take_cell(Arena *arena, const Peer *peer, size_t bytes, size_t done) {
    /* A message's first pieces are short, so that the receiver can soon begin. */
    int size = LARGE;
    size_t capacity = smaller(capacity_of(LARGE), 2 * done);
    if (bytes <= capacity_of(MEDIUM) || done < capacity_of(MEDIUM)) {
        size = bytes <= capacity_of(SMALL) ? SMALL : MEDIUM;
        capacity = capacity_of(size);
    }
    Stock *stock = &arena->stocks[size];
    int kept = 0; /* Messages that lie unread must not slow down one that is being read. */
    if (!is_reading(peer, done))
        kept = CELL_COUNTS[size] / 4;
    if (stock->warm.count + stock->cold.count <= kept || peer->sent.count >= WINDOW_CELLS ||
        peer->sent.bytes >= WINDOW_BYTES)
        return NULL;
    Piece *piece = queue_pop(stock->warm.first ? &stock->warm : &stock->cold);
    piece->length = (uint32_t)smaller(bytes, capacity);
    return piece;
}

/* Return how many bytes must go into a spill if no cell is free, or 0 if the sender may wait. */
static size_t bytes_to_spill(const Peer *peer, const Flow *flow, size_t done) {
    size_t head = flow->parts[0].iov_len, bytes = head + flow->parts[1].iov_len;
    if (is_promised(peer, bytes))
        return bytes;
    if (peer->sent.bytes > done) /* The receiver has earlier messages still to read. */
        return 0;
    if (head) /* The receiver reads nothing of a message before it has seen the whole head. */
        return head;
    if (peer->sent.first)
        return 0;
    return smaller(bytes, SPILL_BYTES - sizeof(Cell));
}

/* Places are used again, or else the file would grow until it met `ulimit -f`. */
static Piece *take_spill(Arena *arena) {
    if (arena->free_spills.first)
        return queue_pop(&arena->free_spills);
    Piece *piece = calloc(1, sizeof(Piece));
    if (piece)
        piece->place = arena->bytes + atomic_fetch_add(&arena->shared->spilled, SPILL_BYTES);
    return piece;
}

/* Find a cell for the flow's next bytes. If there is none, errno is 0 for a wait or says why. */
static Piece *next_cell(Arena *arena, Peer *peer, const Flow *flow, size_t done) {
    size_t bytes = flow->parts[0].iov_len + flow->parts[1].iov_len;
    /* Looking whether cells have been read costs cache misses, so it is put off until needed. */
    Piece *piece = take_cell(arena, peer, bytes, done);
    if (piece)
        return piece;
    reclaim(arena, peer);
    if ((piece = take_cell(arena, peer, bytes, done)))
        return piece;
    for (int rank = 0; rank < arena->size; rank++)
        reclaim(arena, &arena->peers[rank]);
    if ((piece = take_cell(arena, peer, bytes, done)))
        return piece;
    errno = 0;
    size_t length = bytes_to_spill(peer, flow, done);
    if (!length || !(piece = take_spill(arena)))
        return NULL;
    piece->length = (uint32_t)length;
    return piece;
}

/* Copy the next bytes of the parts into a cell, and put that into the receiver's slot. */
static bool deliver(Arena *arena, int rank, Piece piece, struct iovec *part, size_t total) {
    Status *status = status_of(arena, rank);
    if (size_of(piece.receipt) != SMALL) {
        uintptr_t start = (uintptr_t)part[1].iov_base - part[0].iov_len;
        piece.padding = (uint8_t)((start - sizeof(Cell)) % LINE);
    }
    uint16_t source = (uint16_t)arena->rank;
    Cell cell = {0, piece.length, source, piece.receipt, piece.padding, piece.is_offer};
    if (!cell_store(arena, piece.place, &cell, sizeof(cell), 0))
        return false;
    for (size_t done = 0; done < piece.length; part++) {
        size_t count = smaller(piece.length - done, part->iov_len);
        if (!count)
            continue;
        if (!cell_store(arena, data_of(&piece) + done, part->iov_base, count, total))
            return false;
        shorten(part, count);
        done += count;
    }
    while (!atomic_compare_exchange_strong(&status->slot, &cell.previous, piece.place))
        if (!cell_store(arena, piece.place, &cell.previous, sizeof(cell.previous), 0))
            return false;
    ring_bell(&status->arrival);
    return true;
}

static void note_sent(Arena *arena, Peer *peer, Piece *piece) {
    pthread_mutex_lock(&arena->lock);
    queue_append(&peer->sent, piece);
    pthread_mutex_unlock(&arena->lock);
}

/* Offer the next bytes for a single copy if the receiver is there, and say whether it is. */
static bool try_offer(Arena *arena, int rank, struct iovec *data, size_t done) {
    Peer *peer = &arena->peers[rank];
    if (peer->reach == UNREACHABLE)
        return false;
    Copier *copier = copier_of(arena, arena->rank);
    Offer offer = {.source = data->iov_base, .length = smaller(data->iov_len, LONGEST_OFFER)};
    Piece *piece = NULL;
    pthread_mutex_lock(&arena->lock);
    reclaim(arena, peer);
    if (is_reading(peer, done) && can_reach(arena, rank))
        piece = take_cell(arena, peer, sizeof(offer), done);
    if (piece && !offer_begin(copier, &offer)) {
        queue_append(&arena->stocks[SMALL].cold, piece);
        piece = NULL;
    }
    pthread_mutex_unlock(&arena->lock);
    if (!piece)
        return false;
    Piece with_offer = *piece;
    with_offer.is_offer = true;
    deliver(arena, rank, with_offer, (struct iovec[2]){{&offer, sizeof(offer)}}, 0);
    note_sent(arena, peer, piece);
    if (offer_serve(copier, copier_of(arena, rank), &offer))
        shorten(data, offer.length);
    else
        peer->has_declined = true;
    return true;
}

Progress send_piece(Arena *arena, int rank, Flow *flow, size_t done) {
    Peer *peer = &arena->peers[rank];
    struct iovec *data = &flow->parts[1];
    peer->blocked_with = 0;
    if (arena_is_closed(arena, rank))
        return FLOW_BLOCKED;
    peer->blocked_with = INT_MAX;
    size_t total = done + data->iov_len; /* It is short by what is left of the head. */
    bool is_long = total >= SINGLE_COPY_FROM && data->iov_len >= SHORTEST_OFFER;
    if (flow->parts[0].iov_len)
        peer->has_declined = false;
    else if (is_long && !peer->has_declined && try_offer(arena, rank, data, done))
        return FLOW_DONE;

    pthread_mutex_lock(&arena->lock);
    Piece *piece = next_cell(arena, peer, flow, done);
    if (!piece)
        peer->blocked_with = peer->sent.count;
    pthread_mutex_unlock(&arena->lock);
    if (!piece)
        return errno ? FLOW_BROKEN : FLOW_BLOCKED;
    if (!deliver(arena, rank, *piece, flow->parts, total)) {
        free(piece); /* Only a spill can fail. */
        return FLOW_BROKEN;
    }
    note_sent(arena, peer, piece);
    return FLOW_DONE;
}

void arena_expect_send(const Arena *arena, int rank) {
    prefetch_to_write(&status_of(arena, rank)->slot);
}

/* Say whether `take_cell` has cells for a whole message, even if the receiver reads nothing. */
static bool has_cells(const Arena *arena, const Peer *peer, size_t bytes) {
    /* The first and the last piece may be short, and three large cells may not be filled. */
    int needed[SIZE_COUNT] = {1, 2, 3 + (int)(smaller(bytes, WINDOW_BYTES) / capacity_of(LARGE))};
    int cells = peer->sent.count;
    for (int size = 0; size < SIZE_COUNT; size++) {
        const Stock *stock = &arena->stocks[size];
        if (stock->warm.count + stock->cold.count < needed[size] + CELL_COUNTS[size] / 4)
            return false;
        cells += needed[size];
    }
    return cells <= WINDOW_CELLS && peer->sent.bytes + bytes <= WINDOW_BYTES;
}

bool arena_has_room(Arena *arena, int rank, size_t bytes) {
    Peer *peer = &arena->peers[rank];
    pthread_mutex_lock(&arena->lock);
    reclaim(arena, peer);
    /* A promised message takes at most three cells and a spill. */
    bool has_room = peer->sent.count + 4 < PROMISED_CELLS && is_promised(peer, bytes);
    has_room = has_room || has_cells(arena, peer, bytes);
    pthread_mutex_unlock(&arena->lock);
    return has_room && !arena_is_closed(arena, rank);
}
