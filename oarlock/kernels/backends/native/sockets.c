/* sockets.h describes these functions. */
#include "sockets.h"

#include <sched.h>
#include <sys/socket.h>

#include "channel.h"

enum { MOST_AT_ONCE = 4 << 20 };

static ssize_t move_some(const Flow *flow) {
    struct iovec parts[2] = {flow->parts[0], flow->parts[1]};
    for (int i = 0; i < 2; i++)
        parts[i].iov_len = smaller(parts[i].iov_len, MOST_AT_ONCE);
    if (parts[0].iov_len < flow->parts[0].iov_len)
        parts[1].iov_len = 0;
    if (parts[0].iov_len && parts[1].iov_len) {
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
        if (flow->sending)
            return sendmsg(flow->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
        return recvmsg(flow->socket, &message, MSG_DONTWAIT);
    }
    /* These calls are quicker, because the kernel need not fetch a list of parts. */
    const struct iovec *part = &parts[!parts[0].iov_len];
    if (flow->sending)
        return send(flow->socket, part->iov_base, part->iov_len, MSG_DONTWAIT | MSG_NOSIGNAL);
    return recv(flow->socket, part->iov_base, part->iov_len, MSG_DONTWAIT);
}

Progress flow_advance(Flow *flow) {
    size_t remaining = flow->parts[0].iov_len + flow->parts[1].iov_len;
    if (!remaining)
        return FLOW_DONE;
    ssize_t moved = move_some(flow);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR))
        return FLOW_BLOCKED;
    if (moved <= 0)
        return FLOW_BROKEN;
    size_t count = (size_t)moved;
    for (struct iovec *part = flow->parts; count; part++) {
        size_t taken = smaller(count, part->iov_len);
        if (taken)
            *part = (struct iovec){(char *)part->iov_base + taken, part->iov_len - taken};
        count -= taken;
    }
    return (size_t)moved == remaining ? FLOW_DONE : FLOW_BLOCKED;
}

bool await_sockets(struct pollfd *events, size_t count) {
    /* Waking from a sleep takes longer than a small message, so the wait spins first. It yields in
     * each turn, which costs little beside the poll, and lets ranks share a core. */
    for (int64_t until = now_ns() + YIELD_NS; now_ns() < until; sched_yield())
        if (poll(events, count, 0) > 0)
            return true;
    return poll(events, count, TICK_NS / 1000000) > 0;
}
