/* Every collective, as steps on a channel. */
#pragma once

#include "channel.h"
#include "reduce.h"

typedef enum {
    ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, GATHER, REDUCE_SCATTER, SCATTER, ALL_TO_ALL, BARRIER,
    KIND_COUNT,
} Kind;

/* Who gives what to whom. It is all that tells one kind from another. */
typedef struct {
    bool from_root; /* only the root gives */
    bool to_root;   /* only the root takes */
    bool deals;     /* each taker gets a block of its own, instead of the same one */
    bool reduces;   /* a taker combines its blocks, instead of laying them side by side */
} Pattern;

extern const Pattern PATTERNS[KIND_COUNT];

/* Memory that all ranks have mapped, with one part for each. */
typedef struct {
    char *base;
    size_t stride;
    uint32_t number; /* the same on all ranks, and not 0 */
} Region;

typedef struct {
    Kind kind;
    int root;
    uint64_t signature; /* a hash of all that the ranks must agree on */
    const char *source;
    char *target; /* the same as the source, or apart from it */
    size_t block; /* the bytes that one rank gives to another */
    Reducer *reduce;
    const Region *region; /* the one that holds the source, if any */
} Collective;

static inline bool gives(Kind kind, int rank, int root) {
    return !PATTERNS[kind].from_root || rank == root;
}

static inline bool takes(Kind kind, int rank, int root) {
    return kind == BROADCAST ? rank != root : !PATTERNS[kind].to_root || rank == root;
}

Result run_collective(Channel *channel, const Collective *call);
