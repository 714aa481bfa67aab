/* Sockets between the ranks of one simulated NCCL communicator.
 *
 * Like NCCL, this has no timeouts. A peer that is dead, or that sends another number of bytes than
 * expected, makes a transfer wait until the network is aborted.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { MAX_RANKS = 16 };

/* A rank writes to `to[peer]` and reads from `from[peer]`. It is its own peer too. */
typedef struct {
    int to[MAX_RANKS], from[MAX_RANKS];
    _Atomic bool aborted;
} Network;

typedef struct {
    bool sending;
    int peer;
    void *buffer;
    size_t size;
} Transfer;

/* This blocks until all ranks have called it with the same name. */
void network_open(Network *network, const char *name, int rank, int size);
void network_close(Network *network, int size);

/* This does the transfers side by side, and returns false if the network was aborted first. */
bool network_transfer(Network *network, const Transfer *transfers, int count);
