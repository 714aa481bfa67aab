/* The receiver's side: it sorts the cells from its slot, reads them, and trades them. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <fcntl.h>

#include "cells.h"

/* Move the cells from this rank's slot to their senders' queues. The slot lists the newest first.
 * If memory runs out, a later call goes on from there. */
void collect(Arena *arena) {
    _Atomic uint64_t *slot = &status_of(arena, arena->rank)->slot;
    uint64_t place = atomic_load(slot);
    if (!place && !arena->uncollected)
        return;
    for (int line = 0; line < 3 && !is_spill(arena, place); line++) /* These come meanwhile. */
        prefetch_to_write((char *)arena->shared + place + line * LINE);
    pthread_mutex_lock(&arena->lock);
    place = arena->uncollected ? arena->uncollected : atomic_exchange(slot, 0);
    while (place) {
        Cell cell;
        Piece *piece = malloc(sizeof(Piece));
        if (!piece || !cell_load(arena, place, &cell, sizeof(cell), 0)) {
            free(piece);
            break;
        }
        *piece = (Piece){arena->unsorted, place, cell.length, cell.source, cell.receipt,
                         cell.padding, cell.is_offer};
        arena->unsorted = piece;
        place = cell.previous;
    }
    atomic_store_explicit(&arena->uncollected, place, memory_order_relaxed);
    while (!place && arena->unsorted) {
        Piece *piece = arena->unsorted;
        arena->unsorted = piece->next;
        queue_append(&arena->peers[piece->source].arrived, piece);
    }
    pthread_mutex_unlock(&arena->lock);
}

size_t arena_peek(Arena *arena, int rank, char *buffer, size_t length) {
    Peer *peer = &arena->peers[rank];
    collect(arena);
    size_t done = 0, offset = peer->offset;
    pthread_mutex_lock(&arena->lock);
    for (Piece *piece = peer->arrived.first; piece && done < length; piece = piece->next) {
        size_t count = smaller(length - done, piece->length - offset);
        if (!cell_load(arena, data_of(piece) + offset, buffer + done, count, 0))
            break;
        done += count;
        offset = 0;
    }
    pthread_mutex_unlock(&arena->lock);
    return done;
}

/* Keep a cell that has been read, if there is a free one to give for it. Return the place of the
 * cell that the sender gets. Hold the lock. */
static uint64_t trade(Arena *arena, const Piece *read) {
    Stock *stock = stock_of(arena, read->receipt);
    if (!stock->cold.first)
        reclaim(arena, &arena->peers[read->source]);
    Queue *queue = stock->cold.first ? &stock->cold : &stock->warm;
    if (!queue->first)
        return read->place;
    Piece *mine = queue_pop(queue);
    uint64_t given = mine->place;
    mine->place = read->place;
    queue_append(&stock->warm, mine);
    return given;
}

/* Give a spill's memory back to the system. Its sender then reads zeros there, and so learns that
 * it has been read. Some sandboxes cannot free a part of a file, and get the zeros written. */
static void erase_spill(const Arena *arena, uint64_t place) {
    int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    if (fallocate(arena->descriptor, mode, (off_t)(arena->offset + place), SPILL_BYTES) < 0)
        cell_store(arena, place, &(Cell){0}, sizeof(Cell), 0);
}

static void finish_with_first(Arena *arena, Peer *peer) {
    peer->offset = 0;
    pthread_mutex_lock(&arena->lock);
    Piece *piece = queue_pop(&peer->arrived);
    uint64_t given = is_spill(arena, piece->place) ? 0 : trade(arena, piece);
    pthread_mutex_unlock(&arena->lock);
    Status *sender = status_of(arena, piece->source);
    if (given)
        atomic_store_explicit(&sender->receipts[piece->receipt], given, memory_order_release);
    else
        erase_spill(arena, piece->place);
    /* With no fence before this, a sender that is just falling asleep may be missed. The next cell
     * wakes it, or at worst its tick does. A fence would delay every small message. */
    ring_bell(&sender->room);
    free(piece);
}

static void take_offer(Arena *arena, int rank, const Piece *piece, struct iovec *data) {
    Offer offer;
    memcpy(&offer, (char *)arena->shared + data_of(piece), sizeof(offer));
    /* The kernel's copy has the trap that copy.h describes. The cells are then twice as fast. */
    uintptr_t ahead = ((uintptr_t)data->iov_base - (uintptr_t)offer.source) % 4096;
    bool is_slow = ahead > 0 && ahead < 32;
    char *target = NULL;
    if (data->iov_len >= offer.length && !is_slow && can_reach(arena, rank))
        target = data->iov_base;
    if (offer_take(copier_of(arena, arena->rank), copier_of(arena, rank), &offer, target))
        shorten(data, offer.length);
}

Progress receive_piece(Arena *arena, int rank, Flow *flow, size_t done) {
    Peer *peer = &arena->peers[rank];
    if (!peer->arrived.count)
        collect(arena);
    pthread_mutex_lock(&arena->lock);
    const Piece *piece = peer->arrived.first;
    pthread_mutex_unlock(&arena->lock);
    if (!piece)
        return FLOW_BLOCKED;
    if (piece->is_offer) {
        take_offer(arena, rank, piece, &flow->parts[1]);
        finish_with_first(arena, peer);
        return FLOW_DONE;
    }
    size_t total = done + flow->parts[1].iov_len;
    for (struct iovec *part = flow->parts; part < flow->parts + 2; part++) {
        size_t count = smaller(piece->length - peer->offset, part->iov_len);
        uint64_t place = data_of(piece) + peer->offset;
        if (!count)
            continue;
        if (!cell_load(arena, place, part->iov_base, count, total))
            return FLOW_BROKEN;
        shorten(part, count);
        peer->offset += count;
    }
    if (peer->offset == piece->length)
        finish_with_first(arena, peer);
    return FLOW_DONE;
}
