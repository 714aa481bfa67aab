/* The receiver's side of a pool: it sorts the cells from its slot, reads them, and trades them. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <fcntl.h>

#include "cells.h"

/* Move the cells from this rank's slot to their senders' queues. The slot lists the newest first.
 * If memory runs out, a later call goes on from there. */
void collect(Pool *pool) {
    _Atomic uint64_t *slot = &office_of(pool, pool->rank)->slot;
    uint64_t place = atomic_load(slot);
    if (!place && !pool->uncollected)
        return;
    for (int line = 0; line < 3 && !is_spill(pool, place); line++) /* These come meanwhile. */
        prefetch_to_write((char *)pool->shared + place + line * LINE);
    pthread_mutex_lock(&pool->lock);
    place = pool->uncollected ? pool->uncollected : atomic_exchange(slot, 0);
    while (place) {
        Cell cell;
        Piece *piece = malloc(sizeof(Piece));
        if (!piece || !cell_load(pool, place, &cell, sizeof(cell), false)) {
            free(piece);
            break;
        }
        *piece = (Piece){pool->unsorted, place, cell.length, cell.source, cell.receipt,
                         cell.padding, cell.is_offer};
        pool->unsorted = piece;
        place = cell.previous;
    }
    atomic_store_explicit(&pool->uncollected, place, memory_order_relaxed);
    while (!place && pool->unsorted) {
        Piece *piece = pool->unsorted;
        pool->unsorted = piece->next;
        queue_append(&pool->peers[piece->source].arrived, piece);
    }
    pthread_mutex_unlock(&pool->lock);
}

size_t pool_peek(Pool *pool, int rank, char *buffer, size_t length) {
    Peer *peer = &pool->peers[rank];
    collect(pool);
    size_t done = 0, offset = peer->offset;
    pthread_mutex_lock(&pool->lock);
    for (Piece *piece = peer->arrived.first; piece && done < length; piece = piece->next) {
        size_t count = smaller(length - done, piece->length - offset);
        if (!cell_load(pool, data_of(piece) + offset, buffer + done, count, false))
            break;
        done += count;
        offset = 0;
    }
    pthread_mutex_unlock(&pool->lock);
    return done;
}

/* Keep a cell that has been read, if there is a free one to give for it. Return the place of the
 * cell that the sender gets. Hold the lock. */
static uint64_t trade(Pool *pool, const Piece *read) {
    Stock *stock = stock_of(pool, read->receipt);
    if (!stock->cold.first)
        reclaim(pool, &pool->peers[read->source]);
    Queue *queue = stock->cold.first ? &stock->cold : &stock->warm;
    if (!queue->first)
        return read->place;
    Piece *mine = queue_pop(queue);
    uint64_t given = mine->place;
    mine->place = read->place;
    queue_append(&stock->warm, mine);
    return given;
}

static void finish_with_first(Pool *pool, Peer *peer) {
    peer->offset = 0;
    pthread_mutex_lock(&pool->lock);
    Piece *piece = queue_pop(&peer->arrived);
    uint64_t given = is_spill(pool, piece->place) ? 0 : trade(pool, piece);
    pthread_mutex_unlock(&pool->lock);
    Office *sender = office_of(pool, piece->source);
    if (given)
        atomic_store_explicit(&sender->receipts[piece->receipt], given, memory_order_release);
    else
        fallocate(pool->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                  (off_t)(pool->offset + piece->place),
                  (off_t)in_pages(sizeof(Cell) + piece->length));
    /* With no fence before this, a sender that is just falling asleep may be missed. The next cell
     * wakes it, or at worst its tick does. A fence would delay every small message. */
    ring_bell(&sender->room);
    free(piece);
}

static void take_offer(Pool *pool, int rank, const Piece *piece, struct iovec *data) {
    Offer offer;
    memcpy(&offer, (char *)pool->shared + data_of(piece), sizeof(offer));
    /* The kernel's copy has the trap that copy.h describes. The cells are then twice as fast. */
    uintptr_t ahead = ((uintptr_t)data->iov_base - (uintptr_t)offer.source) % 4096;
    bool is_slow = ahead > 0 && ahead < 32;
    char *target = NULL;
    if (data->iov_len >= offer.length && !is_slow && can_reach(pool, rank))
        target = data->iov_base;
    Desk *mine = &office_of(pool, pool->rank)->desk, *theirs = &office_of(pool, rank)->desk;
    if (offer_take(mine, theirs, &offer, target))
        shorten(data, offer.length);
}

Progress receive_piece(Pool *pool, int rank, Flow *flow, size_t done) {
    Peer *peer = &pool->peers[rank];
    if (!peer->arrived.count)
        collect(pool);
    pthread_mutex_lock(&pool->lock);
    const Piece *piece = peer->arrived.first;
    pthread_mutex_unlock(&pool->lock);
    if (!piece)
        return FLOW_BLOCKED;
    if (piece->is_offer) {
        take_offer(pool, rank, piece, &flow->parts[1]);
        finish_with_first(pool, peer);
        return FLOW_DONE;
    }
    bool bypass_cache = done + flow->parts[1].iov_len >= BYPASS_FROM;
    for (struct iovec *part = flow->parts; part < flow->parts + 2; part++) {
        size_t count = smaller(piece->length - peer->offset, part->iov_len);
        uint64_t place = data_of(piece) + peer->offset;
        if (!count)
            continue;
        if (!cell_load(pool, place, part->iov_base, count, bypass_cache))
            return FLOW_BROKEN;
        shorten(part, count);
        peer->offset += count;
    }
    if (peer->offset == piece->length)
        finish_with_first(pool, peer);
    return FLOW_DONE;
}
