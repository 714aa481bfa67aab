/* Every collective, as a sequence of steps on a channel. */
#pragma once

#include "channel.h"
#include "reduce.h"

typedef enum {
    ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, GATHER, REDUCE_SCATTER, SCATTER, ALL_TO_ALL, BARRIER,
    KIND_COUNT,
} Kind;

/* A pattern says who sends what to whom. Nothing else tells one kind from another. */
typedef struct {
    bool from_root; /* Only the root sends. */
    bool to_root;   /* Only the root receives. */
    bool splits;    /* Each receiver gets its own block of the source, instead of all of it. */
    bool reduces;   /* A receiver combines its blocks, instead of laying them side by side. */
} Pattern;

extern const Pattern PATTERNS[KIND_COUNT];

/* A region is memory from Group.empty. All ranks have mapped it, and each owns `stride` bytes. */
typedef struct {
    char *base;
    size_t stride;
    uint32_t number; /* This is the same on all ranks, and never 0. */
} Region;

typedef struct {
    Kind kind;
    int root;
    uint64_t signature; /* a hash of everything that the ranks must agree on */
    const char *source;
    char *target; /* This is the source, or has it as this rank's block, or is apart from it. */
    size_t block; /* the number of bytes that one rank sends to another */
    Reducer *reduce;
    const Region *region; /* the region that holds the source, or NULL */
} Collective;

static inline bool sends(Kind kind, int rank, int root) {
    return !PATTERNS[kind].from_root || rank == root;
}

static inline bool receives(Kind kind, int rank, int root) {
    if (kind == BROADCAST)
        return rank != root;
    return !PATTERNS[kind].to_root || rank == root;
}

Result run_collective(Channel *channel, const Collective *call);
