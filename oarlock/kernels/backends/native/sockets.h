/* Moves bytes over sockets that do not block. Nothing here knows about Python or needs the GIL.
 *
 * This is the C form of peers/transfer.py. A caller advances its flows, and waits when none of them
 * can go on. If that wait ends with nothing ready, it lets Python look for signals and lost peers.
 */
#pragma once

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/uio.h>

/* A flow is the bytes that are still to go out over one socket, or to come in. They lie in two
 * parts, so that a header and its data take one system call. Either part may be empty. */
typedef struct {
    int socket;
    bool sending;
    struct iovec parts[2];
} Flow;

typedef enum {
    FLOW_DONE,
    FLOW_BLOCKED, /* Wait for the socket, and then advance the flow again. */
    FLOW_BROKEN,  /* The peer has closed the connection, or cannot be reached. */
} Progress;

/* Move what one system call can, and shorten the parts by that. A call moves a few megabytes at
 * most, so a caller that loops can see to signals and to its other flows. */
Progress flow_advance(Flow *flow);

/* Return what to wait for when the flow is blocked. */
static inline struct pollfd flow_event(const Flow *flow) {
    return (struct pollfd){flow->socket, flow->sending ? POLLOUT : POLLIN, 0};
}

/* Wait until one of the events has come, and set their `revents`. The wait spins, and then sleeps
 * for at most one tick. Return false if the tick has passed, or a signal has come first. */
bool await_sockets(struct pollfd *events, size_t count);
