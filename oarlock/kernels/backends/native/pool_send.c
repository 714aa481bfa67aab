/* The sender's side of a pool: which cell the next bytes get, and how it reaches the receiver. */
#include "cells.h"

enum {
    /* A sender waits once one receiver has this much to read. */
    WINDOW_CELLS = 128,
    WINDOW_BYTES = 1 << 20,
    /* A send promises to buffer 32 messages and 64 KiB. These limits leave room for the heads. */
    PROMISED_CELLS = 40,
    PROMISED_BYTES = 112 << 10,
    SPILL_BYTES = 256 << 10,
    /* Below this, two copies in a pipeline beat a single one, which must pin each page. */
    SINGLE_COPY_FROM = 3 << 20,
    SHORTEST_OFFER = 256 << 10,
    LONGEST_OFFER = 16 << 20,
};

/* Say whether a cell has been read. If so, the piece gets the place of the cell that comes back. */
static bool is_read(const Pool *pool, Piece *piece) {
    if (is_spill(pool, piece->place)) {
        Cell cell;
        return cell_load(pool, piece->place, &cell, sizeof(cell), false) && !cell.length;
    }
    _Atomic uint64_t *receipt = &office_of(pool, pool->rank)->receipts[piece->receipt];
    uint64_t place = atomic_load(receipt);
    if (!place)
        return false;
    atomic_store_explicit(receipt, 0, memory_order_relaxed);
    piece->place = place;
    return true;
}

void reclaim(Pool *pool, Peer *peer) {
    while (peer->sent.first && is_read(pool, peer->sent.first)) {
        Piece *piece = queue_pop(&peer->sent);
        if (is_spill(pool, piece->place))
            free(piece);
        else
            queue_append(&stock_of(pool, piece->receipt)->cold, piece);
    }
}

static bool is_promised(const Peer *peer, size_t bytes) {
    return peer->sent.count < PROMISED_CELLS && peer->sent.bytes + bytes <= PROMISED_BYTES;
}

/* Say whether the receiver is known to have begun on a message of which `done` bytes were sent. */
static bool is_reading(const Peer *peer, size_t done) { return peer->sent.bytes < done; }

static size_t capacity_of(int size) { return CELL_BYTES[size] - sizeof(Cell) - LINE; }

/* Take a free cell for the next `bytes` of a message, or for as many of them as it holds. */
static Piece *take_cell(Pool *pool, const Peer *peer, size_t bytes, size_t done) {
    /* A message's first pieces are short, so that the receiver can soon begin. */
    int size = LARGE;
    size_t capacity = smaller(capacity_of(LARGE), 3 * done);
    if (bytes <= capacity_of(MEDIUM) || done < capacity_of(MEDIUM)) {
        size = bytes <= capacity_of(SMALL) ? SMALL : MEDIUM;
        capacity = capacity_of(size);
    }
    Stock *stock = &pool->stocks[size];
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

/* Find a cell for the flow's next bytes. If there is none, errno is 0 for a wait or says why. */
static Piece *next_cell(Pool *pool, Peer *peer, const Flow *flow, size_t done) {
    size_t bytes = flow->parts[0].iov_len + flow->parts[1].iov_len;
    /* Looking whether cells have been read costs cache misses, so it is put off until needed. */
    Piece *piece = take_cell(pool, peer, bytes, done);
    if (piece)
        return piece;
    reclaim(pool, peer);
    if ((piece = take_cell(pool, peer, bytes, done)))
        return piece;
    for (int rank = 0; rank < pool->size; rank++)
        reclaim(pool, &pool->peers[rank]);
    if ((piece = take_cell(pool, peer, bytes, done)))
        return piece;
    errno = 0;
    size_t length = bytes_to_spill(peer, flow, done);
    if (!length || !(piece = calloc(1, sizeof(Piece))))
        return NULL;
    size_t room = in_pages(sizeof(Cell) + length);
    piece->place = pool->bytes + atomic_fetch_add(&pool->shared->spilled, room);
    piece->length = (uint32_t)length;
    return piece;
}

/* Copy the next bytes of the parts into a cell, and put that into the receiver's slot. */
static bool deliver(Pool *pool, int rank, Piece piece, struct iovec *part, bool bypass_cache) {
    Office *office = office_of(pool, rank);
    if (size_of(piece.receipt) != SMALL) {
        uintptr_t start = (uintptr_t)part[1].iov_base - part[0].iov_len;
        piece.padding = (uint8_t)((start - sizeof(Cell)) % LINE);
    }
    uint16_t source = (uint16_t)pool->rank;
    Cell cell = {0, piece.length, source, piece.receipt, piece.padding, piece.is_offer};
    if (!cell_store(pool, piece.place, &cell, sizeof(cell), false))
        return false;
    for (size_t done = 0; done < piece.length; part++) {
        size_t count = smaller(piece.length - done, part->iov_len);
        if (!count)
            continue;
        if (!cell_store(pool, data_of(&piece) + done, part->iov_base, count, bypass_cache))
            return false;
        shorten(part, count);
        done += count;
    }
    while (!atomic_compare_exchange_strong(&office->slot, &cell.previous, piece.place))
        if (!cell_store(pool, piece.place, &cell.previous, sizeof(cell.previous), false))
            return false;
    ring_bell(&office->arrival);
    return true;
}

static void note_sent(Pool *pool, Peer *peer, Piece *piece) {
    pthread_mutex_lock(&pool->lock);
    queue_append(&peer->sent, piece);
    pthread_mutex_unlock(&pool->lock);
}

/* Offer the next bytes for a single copy if the receiver is there, and say whether it is. */
static bool try_offer(Pool *pool, int rank, struct iovec *data, size_t done) {
    Peer *peer = &pool->peers[rank];
    Desk *desk = &office_of(pool, pool->rank)->desk;
    Offer offer = {data->iov_base, smaller(data->iov_len, LONGEST_OFFER)};
    Piece *piece = NULL;
    pthread_mutex_lock(&pool->lock);
    reclaim(pool, peer);
    if (is_reading(peer, done) && can_reach(pool, rank))
        piece = take_cell(pool, peer, sizeof(offer), done);
    if (piece && !offer_begin(desk, &offer)) {
        queue_append(&pool->stocks[SMALL].cold, piece);
        piece = NULL;
    }
    pthread_mutex_unlock(&pool->lock);
    if (!piece)
        return false;
    Piece with_offer = *piece;
    with_offer.is_offer = true;
    deliver(pool, rank, with_offer, (struct iovec[2]){{&offer, sizeof(offer)}}, false);
    note_sent(pool, peer, piece);
    if (offer_serve(desk, &office_of(pool, rank)->desk, &offer))
        shorten(data, offer.length);
    else
        peer->has_declined = true;
    return true;
}

Progress send_piece(Pool *pool, int rank, Flow *flow, size_t done) {
    Peer *peer = &pool->peers[rank];
    struct iovec *data = &flow->parts[1];
    peer->blocked_with = 0;
    if (pool_is_closed(pool, rank))
        return FLOW_BLOCKED;
    peer->blocked_with = INT_MAX;
    size_t total = done + data->iov_len; /* It is short by what is left of the head. */
    if (flow->parts[0].iov_len)
        peer->has_declined = false;
    else if (total >= SINGLE_COPY_FROM && data->iov_len >= SHORTEST_OFFER &&
             peer->reach != UNREACHABLE && !peer->has_declined && try_offer(pool, rank, data, done))
        return FLOW_DONE;

    pthread_mutex_lock(&pool->lock);
    Piece *piece = next_cell(pool, peer, flow, done);
    if (!piece)
        peer->blocked_with = peer->sent.count;
    pthread_mutex_unlock(&pool->lock);
    if (!piece)
        return errno ? FLOW_BROKEN : FLOW_BLOCKED;
    if (!deliver(pool, rank, *piece, flow->parts, total >= BYPASS_FROM)) {
        free(piece); /* Only a spill can fail. */
        return FLOW_BROKEN;
    }
    note_sent(pool, peer, piece);
    return FLOW_DONE;
}

void pool_expect_send(const Pool *pool, int rank) {
    prefetch_to_write(&office_of(pool, rank)->slot);
}

bool pool_has_room(Pool *pool, int rank, size_t bytes) {
    Peer *peer = &pool->peers[rank];
    pthread_mutex_lock(&pool->lock);
    reclaim(pool, peer);
    /* A promised message takes at most three cells and a spill. */
    bool has_room = peer->sent.count + 4 < PROMISED_CELLS && is_promised(peer, bytes);
    pthread_mutex_unlock(&pool->lock);
    return has_room && !pool_is_closed(pool, rank);
}
