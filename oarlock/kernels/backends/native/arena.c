/* An arena's memory, and its waits. arena.h explains the arenas. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>

#include "cells.h"

enum {
    PAGE = 64 << 10, /* This is a multiple of every system's page size. */
    MOST_AT_ONCE = 4 << 20,
};

static size_t in_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

static size_t shared_bytes(int size) { return sizeof(Shared) + (size_t)size * sizeof(Status); }

/* Return the bytes that an arena's first so many cells take. */
static size_t bytes_of_cells(int count) {
    size_t bytes = 0;
    for (int size = 0; size < SIZE_COUNT && count > 0; count -= CELL_COUNTS[size++])
        bytes += smaller((size_t)count, (size_t)CELL_COUNTS[size]) * CELL_BYTES[size];
    return bytes;
}

static size_t start_of_arena(int rank, int size) {
    return in_pages(shared_bytes(size)) + (size_t)rank * in_pages(bytes_of_cells(ALL_CELLS));
}

size_t arena_file_bytes(int size) { return start_of_arena(size, size); }

Arena *arena_new(int descriptor, size_t offset, int rank, int size, bool crowded) {
    Arena *arena = calloc(1, sizeof(Arena) + (size_t)size * sizeof(Peer));
    if (!arena)
        return NULL;
    arena->descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (arena->descriptor < 0) {
        free(arena);
        return NULL;
    }
    arena->rank = rank;
    arena->size = size;
    arena->crowded = crowded;
    arena->offset = offset;
    arena->bytes = arena_file_bytes(size);
    pthread_mutex_init(&arena->lock, NULL);
    return arena;
}

static void free_pieces(Piece *piece) {
    while (piece) {
        Piece *next = piece->next;
        free(piece);
        piece = next;
    }
}

void arena_free(Arena *arena) {
    if (arena->shared)
        munmap(arena->shared, arena->bytes);
    close(arena->descriptor);
    for (int rank = 0; rank < arena->size; rank++) {
        free_pieces(arena->peers[rank].sent.first);
        free_pieces(arena->peers[rank].arrived.first);
    }
    for (int size = 0; size < SIZE_COUNT; size++) {
        free_pieces(arena->stocks[size].warm.first);
        free_pieces(arena->stocks[size].cold.first);
    }
    free_pieces(arena->free_spills.first);
    free_pieces(arena->unsorted);
    free(arena);
}

/* Allocate the pages of a part of the file. */
static bool allocate(const Arena *arena, size_t place, size_t bytes) {
    do
        errno = posix_fallocate(arena->descriptor, (off_t)(arena->offset + place), (off_t)bytes);
    while (errno == EINTR);
    return !errno;
}

bool arena_open(Arena *arena) {
    if (arena->shared)
        return true;
    if (!allocate(arena, 0, shared_bytes(arena->size)))
        return false;
    void *shared = mmap(NULL, arena->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, arena->descriptor,
                        (off_t)arena->offset);
    if (shared == MAP_FAILED)
        return false;
    arena->shared = shared;
    copier_open(copier_of(arena, arena->rank), &arena->mark);
    return true;
}

static bool add_cell(Arena *arena) {
    Piece *piece = calloc(1, sizeof(Piece));
    if (!piece)
        return false;
    piece->place = start_of_arena(arena->rank, arena->size) + bytes_of_cells(arena->cell_count);
    piece->receipt = (uint16_t)arena->cell_count++;
    pthread_mutex_lock(&arena->lock);
    queue_append(&stock_of(arena, piece->receipt)->cold, piece);
    pthread_mutex_unlock(&arena->lock);
    return true;
}

bool arena_reserve(Arena *arena) {
    if (!arena->cell_count &&
        !allocate(arena, start_of_arena(arena->rank, arena->size), bytes_of_cells(ALL_CELLS)))
        return false;
    while (arena->cell_count < ALL_CELLS)
        if (!add_cell(arena))
            return false;
    return true;
}

void arena_close(Arena *arena) {
    if (arena->shared)
        atomic_store(&status_of(arena, arena->rank)->is_closed, 1);
}

bool arena_is_closed(const Arena *arena, int rank) {
    return arena->shared && atomic_load(&status_of(arena, rank)->is_closed);
}

bool can_reach(Arena *arena, int rank) {
    Peer *peer = &arena->peers[rank];
    if (peer->reach == UNTRIED)
        peer->reach = copier_can_reach(copier_of(arena, rank)) ? REACHABLE : UNREACHABLE;
    return peer->reach == REACHABLE;
}

Progress arena_advance(Arena *arena, int rank, Flow *flow, size_t done) {
    size_t total = done + flow->parts[0].iov_len + flow->parts[1].iov_len;
    for (size_t until = done + MOST_AT_ONCE; done < total;) {
        if (done >= until)
            return FLOW_BLOCKED;
        Progress progress = flow->sending ? send_piece(arena, rank, flow, done)
                                          : receive_piece(arena, rank, flow, done);
        if (progress != FLOW_DONE)
            return progress;
        done = total - flow->parts[0].iov_len - flow->parts[1].iov_len;
    }
    return FLOW_DONE;
}

static bool has_been_read(Arena *arena, Peer *peer) {
    pthread_mutex_lock(&arena->lock);
    reclaim(arena, peer);
    pthread_mutex_unlock(&arena->lock);
    return peer->sent.count < peer->blocked_with;
}

bool arena_is_ready(Arena *arena, const int *ranks, int count, bool sending) {
    if (!sending)
        collect(arena);
    for (int i = 0; i < count; i++) {
        Peer *peer = &arena->peers[ranks[i]];
        if (sending ? has_been_read(arena, peer) : peer->arrived.count > 0)
            return true;
    }
    return false;
}

/* The system may put two ranks on one core for a while, even if the host is not crowded. */
static bool shares_core(Arena *arena, int rank) {
    int core = sched_getcpu() + 1;
    Status *mine = status_of(arena, arena->rank);
    if (mine->core != core)
        mine->core = core;
    return status_of(arena, rank)->core == core;
}

bool arena_spin(Arena *arena, const int *ranks, int count, bool sending) {
    for (int spins = spin_limit(arena->crowded || shares_core(arena, ranks[0])); spins; spins--) {
        if (arena_is_ready(arena, ranks, count, sending))
            return true;
        relax();
    }
    return false;
}

bool arena_await(Arena *arena, const int *ranks, int count, bool sending) {
    int64_t began = now_ns();
    for (; now_ns() < began + YIELD_NS; sched_yield())
        if (arena_is_ready(arena, ranks, count, sending))
            return true;
    Status *status = status_of(arena, arena->rank);
    Bell *bell = sending ? &status->room : &status->arrival;
    bool is_ready;
    atomic_fetch_add(&bell->sleepers, 1);
    for (;;) {
        uint32_t calls = atomic_load(&bell->calls);
        int64_t left = began + TICK_NS - now_ns();
        is_ready = arena_is_ready(arena, ranks, count, sending);
        if (is_ready || left <= 0 || !sleep_on(&bell->calls, calls, left))
            break;
    }
    atomic_fetch_sub(&bell->sleepers, 1);
    return is_ready;
}
