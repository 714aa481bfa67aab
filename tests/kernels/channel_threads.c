/* Runs every collective on one segment, with threads as the ranks, so that ThreadSanitizer can see
 * whether C's memory model orders all of their accesses. Its argument is the number of ranks. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "collectives.h"

enum { MOST_RANKS = 4, CALLS = 300, LONGEST = 300000, STRIDE = MOST_RANKS * LONGEST };

/* These pass through a post, through one piece, in shares, and through several pieces. */
static const size_t BLOCKS[] = {4, 4, 1000, 1000, 9000, 9000, LONGEST};

static int size;
static char *segment;
static Region region = {.stride = STRIDE, .number = 1};

static void on_slow(Channel *channel) {}
static bool on_tick(Channel *channel) { return true; }

/* This touches the bytes that a real reducer does. Other tests check the values. */
static void take_last(void *out, void *copy, const void *const *in, int n, size_t bytes) {
    char *last = malloc(bytes);
    for (int i = 0; i < n; i++)
        memcpy(last, in[i], bytes);
    memcpy(out, last, bytes);
    memcpy(copy, last, bytes);
    free(last);
}

static void *run_rank(void *argument) {
    const int rank = (int)(intptr_t)argument;
    const void *inputs[MOST_RANKS];
    Channel channel = {.inputs = inputs, .on_slow = on_slow, .on_tick = on_tick};
    channel_attach(&channel, segment, rank, size);
    char *source = region.base + rank * STRIDE, *target = malloc(STRIDE);
    unsigned seed = 0; /* All ranks draw the same calls. */
    for (int number = 0; number < CALLS; number++) {
        Collective call = {.source = source, .target = target, .reduce = take_last};
        call.kind = rand_r(&seed) % KIND_COUNT;
        if (rand_r(&seed) % 3 == 0)
            call.kind = ALL_REDUCE;
        call.root = rand_r(&seed) % size;
        if (call.kind != BARRIER)
            call.block = BLOCKS[rand_r(&seed) % (sizeof BLOCKS / sizeof *BLOCKS)];
        if (call.kind == ALL_REDUCE || call.kind == REDUCE || call.kind == BROADCAST)
            call.target = source;
        if (rank < rand_r(&seed) % 3 * size / 2) /* That holds for no rank, for some, or for all. */
            call.region = &region;
        bool agrees = rand_r(&seed) % 10;
        call.signature = agrees ? 0 : rank;
        memset(source, number, call.block); /* A script would use its array between the calls. */
        assert(run_collective(&channel, &call) == (agrees ? DONE : DISAGREED));
    }
    free(target);
    return NULL;
}

int main(int argc, char **argv) {
    size = atoi(argv[1]);
    segment = memset(aligned_alloc(APART, segment_bytes(size)), 0, segment_bytes(size));
    region.base = calloc(size, STRIDE);
    pthread_t threads[MOST_RANKS];
    for (intptr_t rank = 0; rank < size; rank++)
        pthread_create(&threads[rank], NULL, run_rank, (void *)rank);
    for (int rank = 0; rank < size; rank++)
        pthread_join(threads[rank], NULL);
    puts("done");
}
