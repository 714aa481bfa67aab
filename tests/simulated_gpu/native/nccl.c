/* NCCL's blocking interface, with the hard edges of the real one.
 *
 *  - Making a communicator blocks until all its ranks do, and two ranks on one GPU are refused.
 *  - The first send or recv with a peer blocks the host until the peer has made the matching
 *    call. So does the first collective, unless NCCL_RUNTIME_CONNECT is 0.
 *  - A communicator's calls run in order, whatever their streams.
 *  - A dead peer or a wrong count hangs the stream until an abort, which leaves the result unwritten.
 *  - max and min ignore NaN, halves are rounded at each step, and avg divides first.
 *
 * What NCCL forbids ends the process here: two threads inside one communicator, as in an abort
 * during a blocking call; any use after an abort; and a buffer that is not on its device.
 */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

#include "device.h"
#include "floats.h"
#include "network.h"

typedef enum { SUCCESS = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, IN_PROGRESS = 7 } Result;
typedef enum { SUM, PROD, MAX, MIN, AVG } Op;
typedef enum { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER } Kind;
typedef struct { char text[128]; } UniqueId;

/* These are indexed by ncclDataType_t. */
static const struct {
    size_t size;
    bool is_signed;
    FloatType float_type;
} TYPES[] = {
    {1, true}, {1, false}, {4, true}, {4, false}, {8, true}, {8, false},
    {2, true, F16}, {4, true, F32}, {8, true, F64}, {2, true, BF16},
};

/* A rank connects to each peer separately for sending, for receiving and for collectives. */
typedef enum { SENDING, RECEIVING, COLLECTIVES, PURPOSE_COUNT } Purpose;

/* A communicator is never freed, so that a use after its end can be named. */
typedef struct {
    int rank, size, device;
    Network data;    /* Streams use this one. */
    Network control; /* Calling threads use this one, to connect. */
    bool offered[MAX_RANKS][PURPOSE_COUNT], answered[MAX_RANKS][PURPOSE_COUNT];
    Mark last_call;
    const char *_Atomic current_call;
    bool ended;
} Comm;

static _Atomic int async_error;

/* A test calls this to play a failure of the network. */
void simulate_nccl_error(int error) { async_error = error; }

static void enter(Comm *comm, const char *name) {
    const char *other = atomic_exchange(&comm->current_call, name);
    if (other)
        refuse("%s was called while another thread was inside %s", name, other);
    if (comm->ended)
        refuse("%s was called on a communicator that had been freed", name);
}

static Result leave(Comm *comm) {
    comm->current_call = NULL;
    return SUCCESS;
}

static bool is_zero(const char *variable) {
    const char *value = getenv(variable);
    return value && strcmp(value, "0") == 0;
}

Result ncclGetVersion(int *version) { return *version = 22809, SUCCESS; }
const char *ncclGetErrorString(Result error) { return "the simulated NCCL failed"; }

/* Sends `size` bytes to every rank, and puts each rank's into `all`. */
static bool exchange(Comm *comm, Network *network, void *mine, size_t size, char *all) {
    Transfer transfers[2 * MAX_RANKS];
    for (int peer = 0; peer < comm->size; peer++) {
        transfers[2 * peer] = (Transfer){true, peer, mine, size};
        transfers[2 * peer + 1] = (Transfer){false, peer, all + peer * size, size};
    }
    return network_transfer(network, transfers, 2 * comm->size);
}

/* The life of a communicator */

Result ncclGetUniqueId(UniqueId *id) {
    unsigned long number;
    getrandom(&number, sizeof number, 0);
    memset(id, 0xFF, sizeof *id); /* A real id also has bytes that are negative as chars. */
    sprintf(id->text, "simulated-nccl-%lx", number);
    return SUCCESS;
}

static bool shares_a_gpu(Comm *comm) {
    char places[MAX_RANKS][256], mine[256] = "";
    const char *host = getenv("NCCL_HOSTID");
    snprintf(mine, sizeof mine, "%d %s", device_physical_index(comm->device), host ? host : "");
    exchange(comm, &comm->control, mine, sizeof mine, places[0]);
    for (int rank = 0; rank < comm->size; rank++)
        for (int other = 0; other < rank; other++)
            if (strcmp(places[rank], places[other]) == 0)
                return true;
    return false;
}

Result ncclCommInitRankConfig(Comm **result, int size, UniqueId id, int rank, void *config) {
    if (size > MAX_RANKS || rank < 0 || rank >= size || strncmp(id.text, "simulated", 9))
        return INVALID_ARGUMENT;
    if (is_zero("NCCL_COMM_BLOCKING"))
        return IN_PROGRESS;
    Comm *comm = calloc(1, sizeof *comm);
    comm->rank = rank;
    comm->size = size;
    comm->device = device_current();
    device_await_lock(comm->device);
    network_open(&comm->data, id.text, rank, size);
    network_open(&comm->control, strcat(id.text, "-control"), rank, size);
    if (shares_a_gpu(comm))
        return INVALID_USAGE;
    *result = comm;
    return SUCCESS;
}

Result ncclCommInitRank(Comm **result, int size, UniqueId id, int rank) {
    return ncclCommInitRankConfig(result, size, id, rank, NULL);
}

static Result end(Comm *comm, const char *name, bool abort) {
    enter(comm, name);
    comm->data.aborted = abort;
    mark_await(comm->last_call);
    device_await_lock(comm->device);
    network_close(&comm->data, comm->size);
    network_close(&comm->control, comm->size);
    comm->ended = true;
    return leave(comm);
}

Result ncclCommDestroy(Comm *comm) { return end(comm, __func__, false); }
Result ncclCommAbort(Comm *comm) { return end(comm, __func__, true); }

Result ncclCommGetAsyncError(Comm *comm, int *error) {
    if (!comm)
        return INVALID_ARGUMENT;
    enter(comm, __func__);
    *error = async_error;
    return leave(comm);
}

/* Connecting has two halves, so that a group can make all its offers before it waits for any. */
static void offer_connection(Comm *comm, int peer, Purpose purpose) {
    if (peer == comm->rank || comm->offered[peer][purpose])
        return;
    comm->offered[peer][purpose] = true;
    Purpose theirs = purpose;
    if (purpose != COLLECTIVES)
        theirs = purpose == SENDING ? RECEIVING : SENDING;
    network_transfer(&comm->control, &(Transfer){true, peer, &theirs, sizeof theirs}, 1);
}

static void await_connection(Comm *comm, int peer, Purpose purpose) {
    while (peer != comm->rank && !comm->answered[peer][purpose]) {
        Purpose answered;
        network_transfer(&comm->control, &(Transfer){false, peer, &answered, sizeof answered}, 1);
        comm->answered[peer][answered] = true;
    }
}

static void check_buffer(const Comm *comm, const void *buffer, size_t size) {
    if (size && memory_owner(buffer, size) != comm->device)
        refuse("%s got a buffer that is not all on GPU %d", comm->current_call, comm->device);
}

static void launch(Comm *comm, void *handle, void (*run)(void *), const void *data, size_t size) {
    Stream *stream = stream_from_handle(handle, comm->device);
    if (stream_device(stream) != comm->device)
        refuse("%s got a stream of another GPU than %d", comm->current_call, comm->device);
    simulated_counts()->launches++;
    stream_wait(stream, comm->last_call);
    stream_enqueue(stream, run, data, size);
    comm->last_call = stream_mark(stream);
}

/* Arithmetic */

static double combine_floats(double a, double b, Op op) {
    switch (op) {
    case PROD: return a * b;
    case MAX: return fmax(a, b);
    case MIN: return fmin(a, b);
    default: return a + b;
    }
}

static __int128 combine_integers(__int128 a, __int128 b, Op op) {
    switch (op) {
    case PROD: return (uint64_t)a * (uint64_t)b;
    case MAX: return a > b ? a : b;
    case MIN: return a < b ? a : b;
    case SUM: return a + b;
    default: refuse("its NCCL does not average integers");
    }
}

static __int128 load_integer(const char *array, size_t index, int type) {
    uint64_t bits = 0;
    memcpy(&bits, array + index * TYPES[type].size, TYPES[type].size);
    if (!TYPES[type].is_signed)
        return bits;
    int unused = 64 - 8 * TYPES[type].size;
    return (int64_t)(bits << unused) >> unused;
}

static void combine(char *total, const char *other, size_t count, int type, Op op) {
    FloatType float_type = TYPES[type].float_type;
    for (size_t index = 0; index < count; index++) {
        if (float_type != NOT_FLOAT) {
            double a = load_float(total, index, float_type), b = load_float(other, index, float_type);
            store_float(total, index, float_type, combine_floats(a, b, op));
        } else {
            __int128 a = load_integer(total, index, type), b = load_integer(other, index, type);
            uint64_t bits = combine_integers(a, b, op);
            memcpy(total + index * TYPES[type].size, &bits, TYPES[type].size);
        }
    }
}

/* Collectives. In each of them, every rank gets all ranks' inputs and takes what it needs. */

typedef struct {
    Kind kind;
    Comm *comm;
    void *source, *target;
    size_t count; /* of elements in the source */
    int type;
    Op op;
    int root;
} Collective;

/* This leaves the result in the last row. The ranks' order is one that no CPU backend uses. */
static char *reduce_rows(const Collective *call, char *rows, size_t row_size) {
    const int size = call->comm->size;
    FloatType float_type = TYPES[call->type].float_type;
    if (call->op == AVG && float_type != NOT_FLOAT)
        for (size_t index = 0; index < call->count * size; index++)
            store_float(rows, index, float_type, load_float(rows, index, float_type) / size);
    char *total = rows + (size - 1) * row_size;
    for (int rank = size - 2; rank >= 0; rank--)
        combine(total, rows + rank * row_size, call->count, call->type, call->op);
    return total;
}

static void run_collective(void *data) {
    const Collective *call = data;
    Comm *comm = call->comm;
    const size_t size = call->count * TYPES[call->type].size, block = size / comm->size;
    char *rows = malloc(size * comm->size);
    if (exchange(comm, &comm->data, call->source, size, rows)) {
        if (call->kind == ALL_GATHER)
            memcpy(call->target, rows, size * comm->size);
        else if (call->kind == BROADCAST)
            memcpy(call->target, rows + call->root * size, size);
        else if (call->kind == REDUCE_SCATTER)
            memcpy(call->target, reduce_rows(call, rows, size) + comm->rank * block, block);
        else if (call->kind == ALL_REDUCE || comm->rank == call->root)
            memcpy(call->target, reduce_rows(call, rows, size), size);
    }
    free(rows);
}

static Result collective(const char *name, Collective call, size_t target_count, void *stream) {
    Comm *comm = call.comm;
    if (!comm || call.root < 0 || call.root >= comm->size)
        return INVALID_ARGUMENT;
    enter(comm, name);
    check_buffer(comm, call.source, call.count * TYPES[call.type].size);
    check_buffer(comm, call.target, target_count * TYPES[call.type].size);
    if (!is_zero("NCCL_RUNTIME_CONNECT")) {
        for (int peer = 0; peer < comm->size; peer++)
            offer_connection(comm, peer, COLLECTIVES);
        for (int peer = 0; peer < comm->size; peer++)
            await_connection(comm, peer, COLLECTIVES);
    }
    if (call.count) /* NCCL drops an empty collective, which is therefore no barrier. */
        launch(comm, stream, run_collective, &call, sizeof call);
    return leave(comm);
}

Result ncclAllReduce(void *source, void *target, size_t count, int type, Op op, Comm *comm,
                     void *stream) {
    Collective call = {ALL_REDUCE, comm, source, target, count, type, op};
    return collective(__func__, call, count, stream);
}

Result ncclReduce(void *source, void *target, size_t count, int type, Op op, int root, Comm *comm,
                  void *stream) {
    Collective call = {REDUCE, comm, source, target, count, type, op, root};
    return collective(__func__, call, count, stream);
}

Result ncclReduceScatter(void *source, void *target, size_t target_count, int type, Op op,
                         Comm *comm, void *stream) {
    Collective call = {REDUCE_SCATTER, comm, source, target, target_count * comm->size, type, op};
    return collective(__func__, call, target_count, stream);
}

Result ncclBroadcast(void *source, void *target, size_t count, int type, int root, Comm *comm,
                     void *stream) {
    Collective call = {BROADCAST, comm, source, target, count, type, .root = root};
    return collective(__func__, call, count, stream);
}

Result ncclAllGather(void *source, void *target, size_t count, int type, Comm *comm, void *stream) {
    Collective call = {ALL_GATHER, comm, source, target, count, type};
    return collective(__func__, call, count * comm->size, stream);
}

/* Sends and receives. Those in one group go side by side, as one launch. */

typedef struct {
    Comm *comm;
    void *stream;
    int count;
    Transfer transfers[2 * MAX_RANKS];
} Group;

static _Thread_local Group group;
static _Thread_local int group_depth;

static void run_group(void *data) {
    Group *queued = data;
    network_transfer(&queued->comm->data, queued->transfers, queued->count);
}

Result ncclGroupStart(void) { return group_depth++, SUCCESS; }

static Purpose purpose_of(const Transfer *transfer) { return transfer->sending ? SENDING : RECEIVING; }

Result ncclGroupEnd(void) {
    if (group_depth == 0)
        return INVALID_USAGE;
    if (--group_depth > 0 || group.count == 0)
        return SUCCESS;
    Comm *comm = group.comm;
    const Transfer *first = group.transfers, *end = first + group.count;
    enter(comm, "a send or recv");
    for (const Transfer *each = first; each < end; each++) {
        check_buffer(comm, each->buffer, each->size);
        offer_connection(comm, each->peer, purpose_of(each));
    }
    for (const Transfer *each = first; each < end; each++)
        await_connection(comm, each->peer, purpose_of(each));
    launch(comm, group.stream, run_group, &group, sizeof group);
    group.count = 0;
    return leave(comm);
}

static Result add_to_group(Comm *comm, Transfer transfer, void *stream) {
    if (!comm || transfer.peer < 0 || transfer.peer >= comm->size)
        return INVALID_ARGUMENT;
    if (group.count && (group.comm != comm || group.stream != stream || group.count == 2 * MAX_RANKS))
        refuse("a group holds at most %d calls, on one communicator and stream", 2 * MAX_RANKS);
    ncclGroupStart();
    group.comm = comm;
    group.stream = stream;
    group.transfers[group.count++] = transfer;
    return ncclGroupEnd();
}

Result ncclSend(void *source, size_t count, int type, int peer, Comm *comm, void *stream) {
    return add_to_group(comm, (Transfer){true, peer, source, count * TYPES[type].size}, stream);
}

Result ncclRecv(void *target, size_t count, int type, int peer, Comm *comm, void *stream) {
    return add_to_group(comm, (Transfer){false, peer, target, count * TYPES[type].size}, stream);
}
