/* The Wire type. It is the C form of PythonWire in wire.py, and adds shared memory. */
#include "wire.h"

#include <endian.h>
#include <sched.h>
#include <sys/socket.h>

enum {
    USUAL_HEAD = 256, /* Most heads are shorter, and take one look. */
    FEW_LINKS = 16,
};

static void release(Wire *self) {
    for (Link *link = self->links; link && link < self->links + 2 * self->size; link++) {
        link->is_shut = true;
        link->socket = -1;
        Py_CLEAR(link->connection);
    }
    if (self->arena && self->forks == port_forks()) {
        arena_close(self->arena);
        arena_free(self->arena);
    }
    self->arena = NULL; /* A forked child frees nothing, as a thread may have been at work there. */
}

static PyThreadState *leave_python(Wire *self) {
    self->users++;
    return PyEval_SaveThread();
}

static void enter_python(Wire *self, PyThreadState *thread) {
    PyEval_RestoreThread(thread);
    if (!--self->users && self->is_closed)
        release(self);
}

static bool is_shared(const Link *link) { return link->neighbour >= 0 && !link->is_shut; }
static bool is_socket(const Link *link) { return link->socket >= 0 && !link->is_shut; }

/* Raise oarlock.Error for the present errno. */
static void raise_no_memory(void) {
    const char *problem = strerror(errno ? errno : ENOSPC); /* A short write sets no error. */
    PyObject *errors = PyImport_ImportModule("oarlock.errors");
    PyObject *type = errors ? PyObject_GetAttrString(errors, "Error") : NULL;
    if (type)
        PyErr_Format(type, "a message cannot get shared memory (%s); raise the job's limit on "
                           "memory, or on file size (ulimit -f)", problem);
    Py_XDECREF(errors);
    Py_XDECREF(type);
}

void write_fields(char *head, const Fields *fields) {
    uint32_t context = htole32(fields->context), note_length = htole32(fields->note_length);
    uint64_t tag = htole64((uint64_t)fields->tag), length = htole64(fields->length);
    memcpy(head, &context, 4);
    memcpy(head + 4, &tag, 8);
    memcpy(head + 12, &length, 8);
    memcpy(head + 20, &note_length, 4);
}

static Fields read_fields(const char *head) {
    uint32_t context, note_length;
    uint64_t tag, length;
    memcpy(&context, head, 4);
    memcpy(&tag, head + 4, 8);
    memcpy(&length, head + 12, 8);
    memcpy(&note_length, head + 20, 4);
    return (Fields){le32toh(context), (int64_t)le64toh(tag), le64toh(length), le32toh(note_length)};
}

static size_t peek_bytes(Wire *self, const Link *link, char *buffer, size_t length) {
    if (is_shared(link))
        return arena_peek(self->arena, link->neighbour, buffer, length);
    if (!is_socket(link))
        return 0;
    ssize_t count = recv(link->socket, buffer, length, MSG_PEEK | MSG_DONTWAIT);
    return count < 0 ? 0 : (size_t)count;
}

bool wire_peek(Wire *self, Link *link, char head[LONGEST_HEAD], Fields *fields) {
    /* A socket is asked as seldom as possible, and shared memory for as few lines as possible. */
    size_t count = peek_bytes(self, link, head, is_shared(link) ? FIELDS_BYTES : USUAL_HEAD);
    if (count < FIELDS_BYTES)
        return false;
    *fields = read_fields(head);
    if (fields->note_length > LONGEST_NOTE) { /* No rank sends that, so the rest is rubbish too. */
        wire_shut(link);
        return false;
    }
    size_t length = FIELDS_BYTES + fields->note_length;
    return count >= length || peek_bytes(self, link, head, length) == length;
}

bool wire_has_room(Wire *self, const Link *link, size_t bytes) {
    return is_shared(link) && arena_has_room(self->arena, link->neighbour, bytes);
}

static size_t bytes_left(const Flow *flow) {
    return flow->parts[0].iov_len + flow->parts[1].iov_len;
}

/* Move what can be moved now. Return FLOW_BROKEN only if the system refuses memory. */
static Progress advance(Wire *self, Link *link, Flow *flow, size_t total) {
    if (is_shared(link))
        return arena_advance(self->arena, link->neighbour, flow, total - bytes_left(flow));
    Progress progress = FLOW_BROKEN;
    flow->socket = link->socket;
    if (is_socket(link))
        progress = flow_advance(flow);
    if (progress != FLOW_BROKEN)
        return progress;
    link->has_hung_up = true;
    flow->socket = -1; /* A wait then takes a whole tick, in which the store may tell why. */
    return FLOW_BLOCKED;
}

static bool await_flow(Wire *self, const Link *link, const Flow *flow) {
    if (is_shared(link))
        return arena_spin(self->arena, &link->neighbour, 1, link->sending) ||
               arena_await(self->arena, &link->neighbour, 1, link->sending);
    struct pollfd event = flow_event(flow);
    return await_sockets(&event, 1);
}

bool wire_move(Wire *self, Link *link, Flow *flow, size_t *done, bool may_wait) {
    size_t total = *done + bytes_left(flow);
    Progress progress = FLOW_BLOCKED;
    if (!may_wait || bytes_left(flow) <= QUICK_BYTES)
        progress = advance(self, link, flow, total);
    int error = errno;
    if (may_wait && progress == FLOW_BLOCKED) {
        PyThreadState *thread = leave_python(self);
        int64_t until = now_ns() + TICK_NS;
        do
            progress = advance(self, link, flow, total);
        while (progress == FLOW_BLOCKED && now_ns() < until && await_flow(self, link, flow));
        error = errno;
        enter_python(self, thread);
    }
    *done = total - bytes_left(flow);
    if (progress != FLOW_BROKEN)
        return true;
    errno = error;
    raise_no_memory();
    return false;
}

/* No system call waits for both sockets and a futex, so this polls for a millisecond a time. */
static void await_both(Arena *arena, const int *ranks, int count, struct pollfd *events,
                       int links) {
    for (int64_t began = now_ns(); !arena_is_ready(arena, ranks, count, false); sched_yield()) {
        int64_t waited = now_ns() - began;
        if (waited > TICK_NS || poll(events, (nfds_t)links, waited > YIELD_NS))
            return;
    }
}

static void wait_with(Wire *self, Link *const *links, int count, int *ranks,
                      struct pollfd *events) {
    int shared = 0, sockets = 0;
    for (int i = 0; i < count; i++) {
        events[i] = (struct pollfd){-1, POLLIN | POLLRDHUP, 0};
        if (is_shared(links[i])) {
            ranks[shared++] = links[i]->neighbour;
        } else if (is_socket(links[i]) && !links[i]->has_hung_up) {
            events[i].fd = links[i]->socket;
            sockets++;
        }
    }
    if (shared && arena_spin(self->arena, ranks, shared, false))
        return;
    PyThreadState *thread = leave_python(self);
    if (shared && sockets)
        await_both(self->arena, ranks, shared, events, count);
    else if (shared)
        arena_await(self->arena, ranks, shared, false);
    else
        await_sockets(events, (size_t)count);
    enter_python(self, thread);
    for (int i = 0; i < count; i++)
        if (events[i].revents & (POLLRDHUP | POLLHUP | POLLERR))
            links[i]->has_hung_up = true;
}

bool wire_wait(Wire *self, Link *const *links, int count) {
    if (count <= FEW_LINKS) {
        int ranks[FEW_LINKS];
        struct pollfd events[FEW_LINKS];
        wait_with(self, links, count, ranks, events);
        return true;
    }
    int *ranks = PyMem_New(int, count);
    struct pollfd *events = PyMem_New(struct pollfd, count);
    if (ranks && events)
        wait_with(self, links, count, ranks, events);
    else
        PyErr_NoMemory();
    PyMem_Free(ranks);
    PyMem_Free(events);
    return !PyErr_Occurred();
}

void wire_shut(Link *link) {
    if (is_socket(link)) /* A forked child may hold the socket too, so closing would tell nobody. */
        shutdown(link->socket, SHUT_RDWR);
    link->is_shut = true;
}

/* The methods. */

static Link *find_link(Wire *self, long rank, bool sending) {
    if (rank >= 0 && rank < self->size)
        return link_of(self, rank, sending);
    if (!PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "this wire has no rank %ld", rank);
    return NULL;
}

/* Find a link, and get its memory ready if it has any. */
static Link *open_link(Wire *self, long rank, bool sending) {
    Link *link = find_link(self, rank, sending);
    if (!link || !is_shared(link))
        return link;
    if (arena_open(self->arena) && (!sending || arena_reserve(self->arena)))
        return link;
    raise_no_memory();
    return NULL;
}

static PyObject *share(Wire *self, PyObject *args) {
    int descriptor, rank, crowded;
    Py_ssize_t offset;
    PyObject *ranks;
    if (!PyArg_ParseTuple(args, "inO!ip", &descriptor, &offset, &PyTuple_Type, &ranks, &rank,
                          &crowded))
        return NULL;
    int size = (int)PyTuple_GET_SIZE(ranks);
    if (self->arena || self->is_closed || rank < 0 || rank >= size)
        return PyErr_Format(PyExc_ValueError,
                            "the wire has an arena already, or is not among these ranks");
    if (!(self->arena = arena_new(descriptor, (size_t)offset, rank, size, crowded)))
        return PyErr_SetFromErrno(PyExc_OSError);
    for (int neighbour = 0; neighbour < size; neighbour++) {
        Link *links = find_link(self, PyLong_AsLong(PyTuple_GET_ITEM(ranks, neighbour)), false);
        if (!links)
            return NULL;
        links[0].neighbour = links[1].neighbour = neighbour;
    }
    Py_RETURN_NONE;
}

static PyObject *attach(Wire *self, PyObject *args) {
    int rank, sending;
    PyObject *connection;
    if (!PyArg_ParseTuple(args, "ipO", &rank, &sending, &connection))
        return NULL;
    int socket = PyObject_AsFileDescriptor(connection);
    Link *link = socket < 0 ? NULL : find_link(self, rank, sending);
    if (!link)
        return NULL;
    if (!link->is_shut && !link->connection) {
        link->connection = Py_NewRef(connection);
        link->socket = socket;
    }
    Py_RETURN_NONE;
}

static PyObject *peek(Wire *self, PyObject *rank) {
    char head[LONGEST_HEAD];
    Fields fields;
    Link *link = open_link(self, PyLong_AsLong(rank), false);
    if (!link)
        return NULL;
    if (!wire_peek(self, link, head, &fields))
        Py_RETURN_NONE;
    return Py_BuildValue("ILKy#", fields.context, (long long)fields.tag,
                         (unsigned long long)fields.length, head + FIELDS_BYTES,
                         (Py_ssize_t)fields.note_length);
}

static PyObject *move(Wire *self, PyObject *args) {
    int rank, sending;
    Py_buffer head, data;
    Py_ssize_t start;
    if (!PyArg_ParseTuple(args, "ipy*y*n", &rank, &sending, &head, &data, &start))
        return NULL;
    Link *link = open_link(self, rank, sending);
    size_t done = (size_t)start;
    size_t of_head = smaller(done, (size_t)head.len), of_data = done - of_head;
    if (link && (of_data > (size_t)data.len || (!sending && (head.readonly || data.readonly))))
        PyErr_SetString(PyExc_ValueError, "the buffers are too short, or cannot be filled");
    if (!PyErr_Occurred()) {
        Flow flow = {.sending = sending};
        flow.parts[0] = (struct iovec){(char *)head.buf + of_head, (size_t)head.len - of_head};
        flow.parts[1] = (struct iovec){(char *)data.buf + of_data, (size_t)data.len - of_data};
        wire_move(self, link, &flow, &done, true);
    }
    PyBuffer_Release(&head);
    PyBuffer_Release(&data);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(done);
}

static PyObject *wait_for_ranks(Wire *self, PyObject *sequence) {
    PyObject *ranks = PySequence_Tuple(sequence);
    if (!ranks)
        return NULL;
    int count = (int)PyTuple_GET_SIZE(ranks), found = 0;
    Link **links = PyMem_New(Link *, count);
    if (!links)
        PyErr_NoMemory();
    while (links && found < count &&
           (links[found] = open_link(self, PyLong_AsLong(PyTuple_GET_ITEM(ranks, found)), false)))
        found++;
    bool has_waited = links && found == count && wire_wait(self, links, count);
    PyMem_Free(links);
    Py_DECREF(ranks);
    return has_waited ? Py_NewRef(Py_None) : NULL;
}

static PyObject *allow_direct(Wire *self, PyObject *args) {
    int rank, sending;
    long long until;
    PyObject *lock;
    Link *link;
    if (!PyArg_ParseTuple(args, "ipLO", &rank, &sending, &until, &lock) ||
        !(link = open_link(self, rank, sending)))
        return NULL;
    if (!link->lock)
        link->lock = Py_NewRef(lock);
    link->direct_until = until;
    Py_RETURN_NONE;
}

static Link *parse_link(Wire *self, PyObject *args) {
    int rank, sending;
    return PyArg_ParseTuple(args, "ip", &rank, &sending) ? find_link(self, rank, sending) : NULL;
}

static PyObject *is_attached(Wire *self, PyObject *args) {
    Link *link = parse_link(self, args);
    return link ? PyBool_FromLong(link->neighbour >= 0 || link->connection) : NULL;
}

static PyObject *is_closed(Wire *self, PyObject *args) {
    Link *link = parse_link(self, args);
    if (!link)
        return NULL;
    if (is_shared(link))
        return PyBool_FromLong(arena_is_closed(self->arena, link->neighbour));
    return PyBool_FromLong(link->is_shut || link->has_hung_up);
}

static PyObject *shut(Wire *self, PyObject *args) {
    Link *link = parse_link(self, args);
    if (!link)
        return NULL;
    wire_shut(link);
    Py_RETURN_NONE;
}

static PyObject *wire_close(Wire *self, PyObject *Py_UNUSED(unused)) {
    for (int i = 0; i < 2 * self->size && self->forks == port_forks(); i++)
        wire_shut(&self->links[i]);
    self->is_closed = true;
    if (!self->users)
        release(self);
    Py_RETURN_NONE;
}

static void wire_dealloc(Wire *self) {
    release(self);
    for (int i = 0; self->links && i < 2 * self->size; i++)
        Py_XDECREF(self->links[i].lock);
    PyMem_Free(self->links);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *wire_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int size;
    if (!PyArg_ParseTuple(args, "i", &size))
        return NULL;
    if (size < 1 || size > INT_MAX / 2)
        return PyErr_Format(PyExc_ValueError, "a wire cannot connect %d ranks", size);
    Wire *self = (Wire *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->size = size;
    self->forks = port_forks();
    if (!(self->links = PyMem_New(Link, 2 * (size_t)size))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    for (int i = 0; i < 2 * size; i++)
        self->links[i] = (Link){.neighbour = -1, .socket = -1, .sending = i & 1};
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    METHOD("share", share, METH_VARARGS, NULL),
    METHOD("attach", attach, METH_VARARGS, NULL),
    METHOD("is_attached", is_attached, METH_VARARGS, NULL),
    METHOD("peek", peek, METH_O, NULL),
    METHOD("move", move, METH_VARARGS, NULL),
    METHOD("wait", wait_for_ranks, METH_O, NULL),
    METHOD("allow_direct", allow_direct, METH_VARARGS, NULL),
    METHOD("is_closed", is_closed, METH_VARARGS, NULL),
    METHOD("shut", shut, METH_VARARGS, NULL),
    METHOD("close", wire_close, METH_NOARGS, NULL),
    {NULL, NULL, 0, NULL},
};

PyTypeObject WireType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "oarlock.kernels.backends._native.Wire",
    .tp_basicsize = sizeof(Wire),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = wire_new,
    .tp_dealloc = (destructor)wire_dealloc,
    .tp_methods = methods,
};
