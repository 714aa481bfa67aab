/* Carries out a schedule over sockets. Nothing here knows about Python.
 *
 * tcp/schedule.py says what each step means, and tcp/portable.py is the same code in Python.
 */
#pragma once

#include "collectives.h"
#include "sockets.h"

/* These three types must match Action, Buffer and STEP in tcp/schedule.py. */
typedef enum {
    CONNECT, SEND, RECEIVE, ANNOUNCE, HEAR, WAIT, STOP, COPY, INPUT, COMBINE,
    REDUCE_INSIDE, BROADCAST_INSIDE, GATHER_INSIDE,
} Action;
typedef enum { SOURCE, TARGET, SCRATCH, BUFFER_COUNT } Buffer;
typedef struct {
    uint64_t action, peer, buffer, start, length;
} Step;

typedef struct {
    uint64_t signature; /* This is what goes into headers. It is the same in C and in Python. */
    size_t scratch_bytes;
    const Step *steps;
    size_t count;
} Schedule;

/* A transfer is a step that has been started on a socket, and has not finished. */
typedef struct {
    Flow flow;
    size_t step;       /* its index in the schedule */
    uint64_t unwanted; /* how many bytes are to be read and dropped after those of the flow */
    bool is_polled;    /* It is the first in line for its socket, which is neither ready nor broken. */
} Transfer;

typedef struct {
    int socket;             /* This is -1 until the first schedule connects to the peer. */
    bool blocked[2];        /* for receiving and for sending: the socket has to be waited for */
    uint64_t headers[2][8]; /* the one that comes in and the one that goes out, each a HEADER */
} Peer;

typedef enum {
    NEEDS_PEER, /* `needed_peer` has no socket. */
    STALLED,    /* Nothing has moved for a tick, or a signal has come. */
    RESUMED,    /* A wait that had stalled is over. */
    STILL_BUSY, /* Bytes have moved for a long time without a stall. */
} Event;

/* A runner is one rank's connections to a group, and the state of the call in progress. */
typedef struct Runner Runner;
struct Runner {
    int size;
    Peer *peers;
    Channel inside; /* to the group's other ranks on this host, if the schedules use that */
    bool (*on_event)(Runner *, Event); /* If it returns false, the call is abandoned. */
    char *scratch;
    size_t scratch_bytes;
    Transfer *transfers; /* in the order in which they were started */
    size_t transfer_count, transfer_room;
    struct pollfd *events; /* room for two for each peer */
    const void **inputs;   /* room for one for each rank */
    const Schedule *schedule;
    bool agreed;
    bool has_stalled; /* in the present wait */
    bool is_inside;   /* The present wait is on the channel, and not on sockets. */
    int needed_peer, broken_peer;
    double drained_at, broken_at; /* _native.pyi describes these. */
    int64_t next_event_ns;        /* when STILL_BUSY is due */
};

/* These two return false if memory has run out. */
bool runner_open(Runner *runner, int size);
bool runner_reserve(Runner *runner, const Schedule *schedule);

/* Take over a channel. Its memory must outlive the runner's use of it. */
void runner_use_inside(Runner *runner, const Channel *channel);

/* Close the sockets and free the memory. Doing so again is harmless. */
void runner_close(Runner *runner);

/* Carry out a schedule that `runner_reserve` has been given, with the arrays of the call. */
Result runner_run(Runner *runner, const Schedule *schedule, const Collective *call);

/* Return the rank at the other end of a transfer. */
static inline int peer_of(const Runner *runner, const Transfer *transfer) {
    return (int)runner->schedule->steps[transfer->step].peer;
}
