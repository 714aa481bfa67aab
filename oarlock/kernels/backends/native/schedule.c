/* schedule.h describes these functions. */
#include "schedule.h"

#include <endian.h>
#include <stdlib.h>

#include "copy.h"

enum {
    DROPPED_AT_ONCE = 64 << 10, /* Unwanted bytes are read into this many after the scratch space. */
    BUSY_NS = 50000000,
};

bool runner_open(Runner *runner, int size) {
    runner->peers = calloc((size_t)size, sizeof(Peer));
    runner->events = calloc(2 * (size_t)size, sizeof(struct pollfd));
    runner->inputs = calloc((size_t)size, sizeof(void *));
    if (!runner->peers || !runner->events || !runner->inputs)
        return false;
    runner->size = size;
    for (int peer = 0; peer < size; peer++)
        runner->peers[peer].socket = -1;
    return true;
}

bool runner_reserve(Runner *runner, const Schedule *schedule) {
    if (!runner->scratch || runner->scratch_bytes < schedule->scratch_bytes) {
        free(runner->scratch);
        runner->scratch_bytes = schedule->scratch_bytes;
        /* It starts as zeros, because a rank with nothing to give may send a row of it. */
        runner->scratch = calloc(runner->scratch_bytes + DROPPED_AT_ONCE, 1);
    }
    if (!runner->transfers || runner->transfer_room < schedule->count) {
        free(runner->transfers);
        runner->transfer_room = schedule->count;
        runner->transfers = malloc((runner->transfer_room + 1) * sizeof(Transfer));
    }
    return runner->scratch && runner->transfers;
}

void runner_close(Runner *runner) {
    for (int peer = 0; peer < runner->size; peer++)
        if (runner->peers[peer].socket >= 0)
            close(runner->peers[peer].socket);
    free(runner->peers);
    free(runner->events);
    free(runner->inputs);
    free(runner->scratch);
    free(runner->transfers);
    *runner = (Runner){0};
}

static bool stall(Runner *runner) {
    runner->has_stalled = true;
    return runner->on_event(runner, STALLED);
}

static bool stall_inside(Channel *channel) {
    return stall((Runner *)((char *)channel - offsetof(Runner, inside)));
}

static void ignore(Channel *channel) { (void)channel; }

void runner_use_inside(Runner *runner, const Channel *channel) {
    runner->inside = *channel;
    runner->inside.on_slow = ignore; /* All of a schedule counts as slow. */
    runner->inside.on_tick = stall_inside;
}

static double now(void) { return (double)now_ns() / 1e9; }

/* Start a step that sends or receives the span, or its header. */
static void start(Runner *runner, size_t index, char *span) {
    const Step *step = &runner->schedule->steps[index];
    Peer *peer = &runner->peers[step->peer];
    const bool sending = step->action == SEND || step->action == ANNOUNCE;
    uint64_t *header = peer->headers[sending];
    Transfer transfer = {.flow = {.socket = peer->socket, .sending = sending}, .step = index};
    if (step->action == ANNOUNCE || step->action == HEAR)
        transfer.flow.parts[0] = (struct iovec){header, sizeof peer->headers[0]};
    if (step->action == ANNOUNCE) {
        header[0] = htole64(runner->agreed ? runner->schedule->signature : 0);
        header[1] = htole64(step->length);
    }
    if (step->action == RECEIVE && !runner->agreed)
        transfer.unwanted = le64toh(header[1]);
    else if (step->action != HEAR)
        transfer.flow.parts[1] = (struct iovec){span, step->length};
    runner->transfers[runner->transfer_count++] = transfer;
}

/* Take in a header that has arrived. Return false if no rank that keeps the rules would send it. */
static bool read_header(Runner *runner, const Step *step) {
    const uint64_t *header = runner->peers[step->peer].headers[0];
    if (le64toh(header[0]) == runner->schedule->signature)
        return le64toh(header[1]) == step->length;
    runner->agreed = false;
    return true;
}

static Progress advance(Runner *runner, Transfer *transfer) {
    const Step *step = &runner->schedule->steps[transfer->step];
    struct iovec *data = &transfer->flow.parts[1];
    if (transfer->unwanted && !data->iov_len) {
        data->iov_base = runner->scratch + runner->scratch_bytes;
        data->iov_len = smaller(transfer->unwanted, DROPPED_AT_ONCE);
        transfer->unwanted -= data->iov_len;
    }
    Progress progress = flow_advance(&transfer->flow);
    if (progress != FLOW_DONE)
        return progress;
    if (transfer->unwanted)
        return FLOW_BLOCKED;
    if (step->action == HEAR && !read_header(runner, step))
        return FLOW_BROKEN;
    return FLOW_DONE;
}

/* Advance each transfer whose turn it is on a socket that may be ready, and forget the finished
 * ones. Return whether any of those that are left is one of the steps from `first` to `end`. */
static bool advance_all(Runner *runner, size_t first, size_t end) {
    size_t kept = 0;
    bool is_awaited = false;
    for (size_t i = 0; i < runner->transfer_count; i++) {
        Transfer *transfer = &runner->transfers[i];
        const int peer = peer_of(runner, transfer);
        bool *blocked = &runner->peers[peer].blocked[transfer->flow.sending];
        if (!*blocked) {
            Progress progress = advance(runner, transfer);
            if (progress == FLOW_DONE)
                continue;
            *blocked = true;
            if (progress == FLOW_BROKEN && !runner->broken_at) {
                runner->broken_at = now();
                runner->broken_peer = peer;
            }
            transfer->is_polled = progress == FLOW_BLOCKED;
        }
        is_awaited |= first <= transfer->step && transfer->step < end;
        runner->transfers[kept++] = *transfer;
    }
    runner->transfer_count = kept;
    return is_awaited;
}

/* Wait for the sockets of the blocked transfers, and unblock the ready ones. Return false if the
 * wait has stalled instead. */
static bool await_transfers(Runner *runner) {
    Transfer *const end = runner->transfers + runner->transfer_count;
    struct pollfd *event = runner->events;
    for (Transfer *transfer = runner->transfers; transfer < end; transfer++)
        if (transfer->is_polled)
            *event++ = flow_event(&transfer->flow);
    if (!await_sockets(runner->events, (size_t)(event - runner->events)))
        return false;
    event = runner->events;
    for (Transfer *transfer = runner->transfers; transfer < end; transfer++)
        if (transfer->is_polled && event++->revents)
            runner->peers[peer_of(runner, transfer)].blocked[transfer->flow.sending] = false;
    return true;
}

/* Report STILL_BUSY if that is due. Return false if the call is to be abandoned. */
static bool pause_if_due(Runner *runner, int64_t time) {
    if (time < runner->next_event_ns)
        return true;
    runner->next_event_ns = time + BUSY_NS;
    return runner->on_event(runner, STILL_BUSY);
}

/* Report the end of a wait if it has stalled. Return false if the call is to be abandoned. */
static bool resume(Runner *runner) {
    if (!runner->has_stalled)
        return pause_if_due(runner, now_ns());
    runner->has_stalled = false;
    return runner->on_event(runner, RESUMED);
}

/* Move bytes until the steps from `first` to `end` are done. Return false to abandon the call. */
static bool wait_for(Runner *runner, size_t first, size_t end) {
    while (advance_all(runner, first, end)) {
        int64_t began = now_ns();
        if (!pause_if_due(runner, began))
            return false;
        if (await_transfers(runner))
            continue;
        runner->drained_at = (double)began / 1e9;
        if (!stall(runner))
            return false;
    }
    return resume(runner);
}

/* Run a collective with the other ranks of this host. Return false to abandon the call. */
static bool run_inside(Runner *runner, Collective call) {
    call.signature = runner->schedule->signature;
    if (!call.block)
        call.kind = BARRIER;
    if (!runner->agreed) /* Real signatures are odd, so this one is unlike any other rank's. */
        call = (Collective){.kind = BARRIER, .signature = 2 * (uint64_t)runner->inside.rank};
    runner->is_inside = true;
    Result result = run_collective(&runner->inside, &call);
    runner->is_inside = false;
    if (result == DISAGREED)
        runner->agreed = false;
    return result != ABANDONED && resume(runner);
}

/* End a call on which the ranks disagree. All ranks of a host take two steps together in any call,
 * because the second is how their leader tells them what it has heard. */
static Result stop(Runner *runner, int steps_inside) {
    if (!wait_for(runner, 0, SIZE_MAX))
        return ABANDONED;
    if (steps_inside == 1 && !run_inside(runner, (Collective){0}))
        return ABANDONED;
    return DISAGREED;
}

Result runner_run(Runner *runner, const Schedule *schedule, const Collective *call) {
    char *const buffers[BUFFER_COUNT] = {(char *)call->source, call->target, runner->scratch};
    int input_count = 0, steps_inside = 0;
    runner->schedule = schedule;
    runner->agreed = true;
    runner->next_event_ns = now_ns() + BUSY_NS;
    for (size_t index = 0; index < schedule->count; index++) {
        const Step *step = &schedule->steps[index];
        char *span = NULL;
        if (step->action != WAIT && step->length)
            span = buffers[step->buffer] + step->start;
        switch ((Action)step->action) {
        case CONNECT:
            runner->needed_peer = (int)step->peer;
            if (runner->peers[step->peer].socket < 0 && !runner->on_event(runner, NEEDS_PEER))
                return ABANDONED;
            break;
        case SEND: case RECEIVE: case ANNOUNCE: case HEAR:
            start(runner, index, span);
            break;
        case WAIT:
            if (!wait_for(runner, step->start, step->start + step->length))
                return ABANDONED;
            break;
        case STOP:
            if (!runner->agreed)
                return stop(runner, steps_inside);
            break;
        case INPUT:
            runner->inputs[input_count++] = span;
            break;
        case COPY:
            copy_bytes(span, runner->inputs[0], step->length);
            input_count = 0;
            break;
        case COMBINE:
            call->reduce(span, span, runner->inputs, input_count, step->length);
            input_count = 0;
            break;
        case REDUCE_INSIDE: case BROADCAST_INSIDE: case GATHER_INSIDE:
            if (!run_inside(runner, (Collective){
                    .kind = (Kind[]){REDUCE, BROADCAST, GATHER}[step->action - REDUCE_INSIDE],
                    .root = (int)step->peer,
                    .source = runner->inputs[0],
                    .target = span,
                    .block = step[-1].length, /* The step before this one is its input. */
                    .reduce = call->reduce,
                }))
                return ABANDONED;
            input_count = 0;
            steps_inside++;
            break;
        }
    }
    return DONE;
}
