/* What an arena consists of. Only arena.c, arena_send.c and arena_receive.c use this.
 *
 * The arenas' part of the file holds `Shared`, and then each rank's cells. A cell's *place* is its
 * offset from the start of that part.
 */
#pragma once

#include <pthread.h>
#include <stdlib.h>

#include "channel.h"
#include "copy.h"
#include "arena.h"
#include "single_copy.h"

/* Cells come in three sizes. A medium one holds 16 KiB and a head. */
enum { SMALL, MEDIUM, LARGE, SIZE_COUNT };
enum { SMALL_CELLS = 256, MEDIUM_CELLS = 56, LARGE_CELLS = 10 };
enum { ALL_CELLS = SMALL_CELLS + MEDIUM_CELLS + LARGE_CELLS };
static const size_t CELL_BYTES[SIZE_COUNT] = {512, 17 << 10, 128 << 10};
static const int CELL_COUNTS[SIZE_COUNT] = {SMALL_CELLS, MEDIUM_CELLS, LARGE_CELLS};

/* A spill has room for this many bytes, of which only those that it uses take memory. */
enum { SPILL_BYTES = 256 << 10 };

/* From these lengths of a message on, its copies use the two options that copy.h describes. */
enum {
    SPOIL_FROM = 1 << 20,  /* The sender fills the same cells again for one message. */
    BYPASS_FROM = 8 << 20, /* The message would not stay in the caches. */
};

typedef struct {
    uint64_t previous; /* the place of the cell that was in the slot before this one, or 0 */
    uint32_t length;   /* A spill that has been given back reads as zeros. */
    uint16_t source, receipt;
    uint8_t padding; /* The data starts this far in, so that it is aligned like the sender's. */
    bool is_offer; /* The data is an Offer, which stands for the next bytes of the message. */
    alignas(32) char data[];
} Cell;

/* A sleeper adds itself to the count, and then sleeps until the number of calls changes. */
typedef struct {
    _Atomic uint32_t sleepers, calls;
} Bell;

/* This is what the other ranks see of a rank. */
typedef struct {
    alignas(APART) _Atomic uint64_t slot; /* the place of the newest cell, or 0 */
    Bell arrival;
    alignas(APART) Bell room; /* This line is rarely written, so reading it is cheap. */
    _Atomic uint32_t is_closed;
    _Atomic int core; /* where the rank last waited, plus 1 */
    Copier copier;
    /* For each cell that the rank has sent, this is 0 or the place of the one it gets back. */
    _Atomic uint64_t receipts[ALL_CELLS];
} Status;

typedef struct {
    alignas(APART) _Atomic uint64_t spilled; /* the bytes that are set aside for spills */
    Status statuses[];
} Shared;

/* A piece is this process's own record of a cell. */
typedef struct Piece {
    struct Piece *next;
    uint64_t place;
    uint32_t length;
    uint16_t source, receipt; /* Receipts are numbered in the order of the cells' sizes. */
    uint8_t padding;
    bool is_offer;
} Piece;

typedef struct {
    Piece *first, *last;
    _Atomic int count; /* A waiter reads this without the lock. */
    size_t bytes;
} Queue;

/* These are the free cells of one size. The warm ones were last read by this rank. */
typedef struct {
    Queue warm, cold;
} Stock;

typedef enum { UNTRIED, REACHABLE, UNREACHABLE } Reach;

typedef struct {
    Queue sent;    /* Its first few may have been read since this rank last looked. */
    Queue arrived; /* `offset` bytes of the first have been read. */
    size_t offset;
    int blocked_with;    /* A send waits until fewer cells than this are unread. */
    bool has_declined;   /* An offer of the present message has come to nothing. */
    _Atomic Reach reach; /* for single copies */
} Peer;

struct Arena {
    int descriptor, rank, size;
    bool crowded;
    size_t offset, bytes;
    Shared *shared;
    uint64_t mark;
    pthread_mutex_t lock; /* It guards the queues, and is never held during a wait. */
    int cell_count;       /* This is 0 until the arena is reserved. */
    Stock stocks[SIZE_COUNT];
    Queue free_spills;
    Piece *unsorted;              /* the cells taken from the slot so far, oldest first */
    _Atomic uint64_t uncollected; /* the place of the one before those, or 0 */
    Peer peers[];
};

static inline void queue_count(Queue *queue, int change) {
    int count = atomic_load_explicit(&queue->count, memory_order_relaxed);
    atomic_store_explicit(&queue->count, count + change, memory_order_relaxed);
}

static inline void queue_append(Queue *queue, Piece *piece) {
    piece->next = NULL;
    if (queue->first)
        queue->last->next = piece;
    else
        queue->first = piece;
    queue->last = piece;
    queue->bytes += piece->length;
    queue_count(queue, 1);
}

static inline Piece *queue_pop(Queue *queue) {
    Piece *piece = queue->first;
    queue->first = piece->next;
    queue->bytes -= piece->length;
    queue_count(queue, -1);
    return piece;
}

static inline int size_of(int receipt) {
    return (receipt >= SMALL_CELLS) + (receipt >= SMALL_CELLS + MEDIUM_CELLS);
}

static inline Stock *stock_of(Arena *arena, int receipt) {
    return &arena->stocks[size_of(receipt)];
}

static inline Status *status_of(const Arena *arena, int rank) {
    return &arena->shared->statuses[rank];
}

static inline Copier *copier_of(const Arena *arena, int rank) {
    return &status_of(arena, rank)->copier;
}

static inline bool is_spill(const Arena *arena, uint64_t place) { return place >= arena->bytes; }

static inline void ring_bell(Bell *bell) {
    if (atomic_load(&bell->sleepers)) {
        atomic_fetch_add(&bell->calls, 1);
        wake_all(&bell->calls);
    }
}

static inline void shorten(struct iovec *part, size_t count) {
    *part = (struct iovec){(char *)part->iov_base + count, part->iov_len - count};
}

static inline void prefetch_to_write(const void *address) {
#if defined(__x86_64__)
    __asm__ volatile("prefetchw (%0)" : : "r"(address)); /* GCC would emit a prefetch to read. */
#else
    __builtin_prefetch(address, 1);
#endif
}

static inline uint64_t data_of(const Piece *piece) {
    return piece->place + sizeof(Cell) + piece->padding;
}

static inline void copy_alone(Copy copy, size_t length) {
    Batch batch;
    batch.count = 0;
    batch_add(&batch, copy, length);
    if (batch.count)
        batch_run(&batch);
}

/* These two reach a cell, whether it is mapped or is a spill. The bytes belong to a message of
 * `total` bytes, which decides how they are best copied. It is 0 for a look at a cell. */

static inline bool cell_load(const Arena *arena, uint64_t place, void *to, size_t length,
                             size_t total) {
    if (is_spill(arena, place)) {
        ssize_t count = pread(arena->descriptor, to, length, (off_t)(arena->offset + place));
        return count == (ssize_t)length;
    }
    Copy copy = {.to = to, .from = (char *)arena->shared + place};
    copy.bypass_cache = total >= BYPASS_FROM;
    copy.spoil_source = total >= SPOIL_FROM && !copy.bypass_cache;
    copy_alone(copy, length);
    return true;
}

static inline bool cell_store(const Arena *arena, uint64_t place, const void *from, size_t length,
                              size_t total) {
    if (is_spill(arena, place)) {
        ssize_t count = pwrite(arena->descriptor, from, length, (off_t)(arena->offset + place));
        return count == (ssize_t)length;
    }
    char *to = (char *)arena->shared + place;
    /* memcpy writes whole lines without fetching them first. A cell's padding keeps it out of the
     * trap that copy.h describes. */
    if (total < BYPASS_FROM)
        memcpy(to, from, length);
    else
        copy_alone((Copy){.to = to, .from = from, .bypass_cache = true}, length);
    return true;
}

/* arena.c */
bool can_reach(Arena *arena, int rank);

/* arena_send.c. `send_piece` and `receive_piece` return FLOW_DONE to be called again. */
void reclaim(Arena *arena, Peer *peer); /* Take back cells that were read. Hold the lock. */
Progress send_piece(Arena *arena, int rank, Flow *flow, size_t done);

/* arena_receive.c */
void collect(Arena *arena);
Progress receive_piece(Arena *arena, int rank, Flow *flow, size_t done);
