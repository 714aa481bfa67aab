/* Does for messages what channel_threads.c does for collectives. Each rank is two threads, of which
 * one sends and the other receives. Its argument is the number of ranks. */
#define _GNU_SOURCE
#include <assert.h>
#include <stdio.h>
#include <sys/mman.h>

#include "cells.h"

enum { MOST_RANKS = 4, MESSAGES = 600, HEAD = 24, LONGEST = 300000 };

/* These take a small cell, a medium one, and several large ones. */
static const size_t LENGTHS[] = {0, 8, 8, 300, 300, 5000, 5000, 40000, LONGEST};

static int size;
static Arena *arenas[MOST_RANKS];

static void *run_direction(void *argument) {
    const int rank = (int)(intptr_t)argument / 2;
    const bool sending = (intptr_t)argument % 2;
    char head[HEAD] = {0}, *data = malloc(LONGEST), *expected = malloc(LONGEST);
    unsigned seed = 0; /* All threads draw the same messages. */
    for (int number = 0; number < MESSAGES; number++) {
        size_t length = LENGTHS[rand_r(&seed) % (sizeof LENGTHS / sizeof *LENGTHS)];
        int distance = 1 + rand_r(&seed) % (size - 1);
        int peer = (rank + (sending ? distance : size - distance)) % size;
        memset(sending ? data : expected, number, length);
        Flow flow = {-1, sending, {{head, HEAD}, {data, length}}};
        for (;;) {
            size_t done = HEAD + length - flow.parts[0].iov_len - flow.parts[1].iov_len;
            Progress progress = arena_advance(arenas[rank], peer, &flow, done);
            if (progress == FLOW_DONE)
                break;
            assert(progress == FLOW_BLOCKED);
            arena_await(arenas[rank], &peer, 1, sending);
        }
        assert(sending || memcmp(data, expected, length) == 0);
    }
    free(data);
    free(expected);
    return NULL;
}

int main(int argc, char **argv) {
    size = atoi(argv[1]);
    int file = memfd_create("arenas", 0);
    assert(ftruncate(file, (off_t)arena_file_bytes(size)) == 0);
    for (int rank = 0; rank < size; rank++) {
        arenas[rank] = arena_new(file, 0, rank, size, true);
        assert(arena_open(arenas[rank]) && arena_reserve(arenas[rank]));
        arenas[rank]->shared = arenas[0]->shared; /* The sanitizer knows memory by its address. */
    }
    pthread_t threads[2 * MOST_RANKS];
    for (intptr_t number = 0; number < 2 * size; number++)
        pthread_create(&threads[number], NULL, run_direction, (void *)number);
    for (int number = 0; number < 2 * size; number++)
        pthread_join(threads[number], NULL);
    puts("done");
}
