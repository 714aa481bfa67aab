/* A pool's memory, and its waits. pool.h explains the pools. */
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

size_t in_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

static size_t shared_bytes(int size) { return sizeof(Shared) + (size_t)size * sizeof(Office); }

/* Return the bytes that a pool's first so many cells take. */
static size_t bytes_of_cells(int count) {
    size_t bytes = 0;
    for (int size = 0; size < SIZE_COUNT && count > 0; count -= CELL_COUNTS[size++])
        bytes += smaller((size_t)count, (size_t)CELL_COUNTS[size]) * CELL_BYTES[size];
    return bytes;
}

static size_t start_of_pool(int rank, int size) {
    return in_pages(shared_bytes(size)) + (size_t)rank * in_pages(bytes_of_cells(ALL_CELLS));
}

size_t pool_file_bytes(int size) { return start_of_pool(size, size); }

Pool *pool_new(int descriptor, size_t offset, int rank, int size, bool crowded) {
    Pool *pool = calloc(1, sizeof(Pool) + (size_t)size * sizeof(Peer));
    if (!pool)
        return NULL;
    pool->descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (pool->descriptor < 0) {
        free(pool);
        return NULL;
    }
    pool->rank = rank;
    pool->size = size;
    pool->crowded = crowded;
    pool->offset = offset;
    pool->bytes = pool_file_bytes(size);
    pthread_mutex_init(&pool->lock, NULL);
    return pool;
}

static void free_pieces(Piece *piece) {
    while (piece) {
        Piece *next = piece->next;
        free(piece);
        piece = next;
    }
}

void pool_free(Pool *pool) {
    if (pool->shared)
        munmap(pool->shared, pool->bytes);
    close(pool->descriptor);
    for (int rank = 0; rank < pool->size; rank++) {
        free_pieces(pool->peers[rank].sent.first);
        free_pieces(pool->peers[rank].arrived.first);
    }
    for (int size = 0; size < SIZE_COUNT; size++) {
        free_pieces(pool->stocks[size].warm.first);
        free_pieces(pool->stocks[size].cold.first);
    }
    free_pieces(pool->unsorted);
    free(pool);
}

/* Allocate the pages of a part of the file. */
static bool allocate(const Pool *pool, size_t place, size_t bytes) {
    do
        errno = posix_fallocate(pool->descriptor, (off_t)(pool->offset + place), (off_t)bytes);
    while (errno == EINTR);
    return !errno;
}

bool pool_open(Pool *pool) {
    if (pool->shared)
        return true;
    if (!allocate(pool, 0, shared_bytes(pool->size)))
        return false;
    void *shared = mmap(NULL, pool->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, pool->descriptor,
                        (off_t)pool->offset);
    if (shared == MAP_FAILED)
        return false;
    pool->shared = shared;
    desk_open(&office_of(pool, pool->rank)->desk, &pool->mark);
    return true;
}

static bool add_cell(Pool *pool) {
    Piece *piece = calloc(1, sizeof(Piece));
    if (!piece)
        return false;
    piece->place = start_of_pool(pool->rank, pool->size) + bytes_of_cells(pool->cell_count);
    piece->receipt = (uint16_t)pool->cell_count++;
    pthread_mutex_lock(&pool->lock);
    queue_append(&stock_of(pool, piece->receipt)->cold, piece);
    pthread_mutex_unlock(&pool->lock);
    return true;
}

bool pool_reserve(Pool *pool) {
    if (!pool->cell_count &&
        !allocate(pool, start_of_pool(pool->rank, pool->size), bytes_of_cells(ALL_CELLS)))
        return false;
    while (pool->cell_count < ALL_CELLS)
        if (!add_cell(pool))
            return false;
    return true;
}

void pool_close(Pool *pool) {
    if (pool->shared)
        atomic_store(&office_of(pool, pool->rank)->is_closed, 1);
}

bool pool_is_closed(const Pool *pool, int rank) {
    return pool->shared && atomic_load(&office_of(pool, rank)->is_closed);
}

bool can_reach(Pool *pool, int rank) {
    Peer *peer = &pool->peers[rank];
    if (peer->reach == UNTRIED)
        peer->reach = desk_can_reach(&office_of(pool, rank)->desk) ? REACHABLE : UNREACHABLE;
    return peer->reach == REACHABLE;
}

Progress pool_advance(Pool *pool, int rank, Flow *flow, size_t done) {
    size_t total = done + flow->parts[0].iov_len + flow->parts[1].iov_len;
    for (size_t until = done + MOST_AT_ONCE; done < total;) {
        if (done >= until)
            return FLOW_BLOCKED;
        Progress progress = flow->sending ? send_piece(pool, rank, flow, done)
                                          : receive_piece(pool, rank, flow, done);
        if (progress != FLOW_DONE)
            return progress;
        done = total - flow->parts[0].iov_len - flow->parts[1].iov_len;
    }
    return FLOW_DONE;
}

static bool has_been_read(Pool *pool, Peer *peer) {
    pthread_mutex_lock(&pool->lock);
    reclaim(pool, peer);
    pthread_mutex_unlock(&pool->lock);
    return peer->sent.count < peer->blocked_with;
}

bool pool_is_ready(Pool *pool, const int *ranks, int count, bool sending) {
    if (!sending)
        collect(pool);
    for (int i = 0; i < count; i++) {
        Peer *peer = &pool->peers[ranks[i]];
        if (sending ? has_been_read(pool, peer) : peer->arrived.count > 0)
            return true;
    }
    return false;
}

/* The system may put two ranks on one core for a while, even if the host is not crowded. */
static bool shares_core(Pool *pool, int rank) {
    int core = sched_getcpu() + 1;
    Office *mine = office_of(pool, pool->rank);
    if (mine->core != core)
        mine->core = core;
    return office_of(pool, rank)->core == core;
}

bool pool_spin(Pool *pool, const int *ranks, int count, bool sending) {
    for (int spins = spin_limit(pool->crowded || shares_core(pool, ranks[0])); spins; spins--) {
        if (pool_is_ready(pool, ranks, count, sending))
            return true;
        relax();
    }
    return false;
}

bool pool_await(Pool *pool, const int *ranks, int count, bool sending) {
    int64_t began = now_ns();
    for (; now_ns() < began + YIELD_NS; sched_yield())
        if (pool_is_ready(pool, ranks, count, sending))
            return true;
    Office *office = office_of(pool, pool->rank);
    Bell *bell = sending ? &office->room : &office->arrival;
    bool is_ready;
    atomic_fetch_add(&bell->sleepers, 1);
    for (;;) {
        uint32_t calls = atomic_load(&bell->calls);
        int64_t left = began + TICK_NS - now_ns();
        is_ready = pool_is_ready(pool, ranks, count, sending);
        if (is_ready || left <= 0 || !sleep_on(&bell->calls, calls, left))
            break;
    }
    atomic_fetch_sub(&bell->sleepers, 1);
    return is_ready;
}
