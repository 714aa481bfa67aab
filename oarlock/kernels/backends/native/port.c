/* The Port type. It admits one call at a time, releases the GIL, and reports to its owner. */
#include "port.h"

#include <pthread.h>
#include <structmember.h>
#include <sys/mman.h>

/* This counts the forks between the first process and this one. It is cheaper than getpid. */
static unsigned long forks;
static void count_fork(void) { forks++; }
void port_watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }
unsigned long port_forks(void) { return forks; }

static Port *port_of(Channel *channel) {
    return (Port *)((char *)channel - offsetof(Port, channel));
}

static void release_gil(Channel *channel) {
    Port *self = port_of(channel);
    if (!self->released)
        self->released = PyEval_SaveThread();
}

void port_take_gil(Port *self) {
    if (self->released)
        PyEval_RestoreThread(self->released);
    self->released = NULL;
}

/* Call a method of the owner with a description of the call, and say whether it raised nothing. */
static bool tell_owner(Port *self, const char *method, const Request *request) {
    return succeeded(PyObject_CallMethod(self->owner, method, "sOii", KIND_NAMES[request->kind],
                                         request->subject, request->op, request->root));
}

bool port_tell_owner(Port *self, const char *method) {
    return tell_owner(self, method, self->request);
}

static bool tick(Channel *channel) {
    Port *self = port_of(channel);
    port_take_gil(self);
    self->ticked = true;
    bool keep_waiting = PyErr_CheckSignals() == 0 && tell_owner(self, "on_tick", self->request);
    release_gil(channel);
    return keep_waiting;
}

/* Refuse all further calls on this rank, and have the other ranks refuse those that they start. */
static void mark_abandoned(Port *self) {
    uint32_t nobody = 0;
    self->closed = true;
    if (self->channel.mailboxes && self->forks == forks)
        atomic_compare_exchange_strong(self->channel.abandoned_by, &nobody,
                                       self->channel.rank + 1u);
}

static void unmap(Port *self) {
    if (self->channel.mailboxes)
        munmap(self->channel.mailboxes, segment_bytes(self->channel.size));
    self->channel.mailboxes = NULL;
}

void report_exception(PyObject *(*tell)(void *subject, PyObject *error), void *subject) {
    for (int tries = 3; tries; tries--) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        PyErr_NormalizeException(&type, &error, &traceback);
        if (succeeded(tell(subject, error))) {
            PyErr_Restore(type, error, traceback);
            return;
        }
        Py_XDECREF(type);
        Py_XDECREF(error);
        Py_XDECREF(traceback);
    }
}

static PyObject *tell_of_abandonment(void *port, PyObject *error) {
    return PyObject_CallMethod(((Port *)port)->owner, "on_abandoned", "(O)", error);
}

/* Return the reason why no call can start on this rank, or NULL. */
static const char *find_obstacle(const Port *self) {
    if (self->forks != forks)
        return "forked";
    if (self->closed)
        return "closed";
    if (self->busy)
        return "busy";
    return NULL;
}

static Result run_on_channel(Port *self, const Collective *call) {
    if (!atomic_load_explicit(self->channel.abandoned_by, memory_order_acquire))
        return run_collective(&self->channel, call);
    port_tell_owner(self, "on_start"); /* The owner raises the error. */
    return ABANDONED;
}

Outcome port_run(Port *self, const Request *request, const Collective *call) {
    const char *obstacle = find_obstacle(self);
    if (obstacle) { /* The owner raises the error. */
        succeeded(PyObject_CallMethod(self->owner, "on_unusable", "s", obstacle));
        return FAILED;
    }
    self->busy = true;
    self->ticked = false;
    self->request = request;
    Result result = self->run(self, call);
    port_take_gil(self);

    bool has_failed = result == ABANDONED;
    if (!has_failed && self->ticked)
        has_failed = !succeeded(PyObject_CallMethod(self->owner, "on_wait_over", NULL));
    if (has_failed) {
        mark_abandoned(self);
        report_exception(tell_of_abandonment, self);
    }
    self->busy = false;
    if (self->must_release)
        self->release(self);

    if (has_failed)
        return FAILED;
    if (result == DONE)
        return FINISHED;
    if (!request->checked && !tell_owner(self, "on_disagreement", request))
        return FAILED;
    return DISPUTED;
}

/* Return a list of the ranks that have not posted the channel's latest step. */
PyObject *list_absent(const Channel *channel) {
    PyObject *list = PyList_New(0);
    for (int rank = 0; list && channel->mailboxes && rank < channel->size; rank++) {
        if (channel_has_posted(channel, rank))
            continue;
        PyObject *number = PyLong_FromLong(rank);
        if (!number || PyList_Append(list, number) < 0)
            Py_CLEAR(list);
        Py_XDECREF(number);
    }
    return list;
}

static PyObject *absent(Port *self, PyObject *Py_UNUSED(unused)) {
    return list_absent(&self->channel);
}

static PyObject *port_abandoned_by(Port *self, PyObject *Py_UNUSED(unused)) {
    if (!self->channel.mailboxes || !atomic_load(self->channel.abandoned_by))
        Py_RETURN_NONE;
    return PyLong_FromUnsignedLong(atomic_load(self->channel.abandoned_by) - 1);
}

static PyObject *port_abandon(Port *self, PyObject *Py_UNUSED(unused)) {
    mark_abandoned(self);
    Py_RETURN_NONE;
}

static PyObject *port_close(Port *self, PyObject *Py_UNUSED(unused)) {
    mark_abandoned(self);
    self->must_release = true;
    if (!self->busy)
        self->release(self);
    return PyBool_FromLong(self->busy);
}

static PyObject *set_fallbacks(Port *self, PyObject *methods) {
    PyObject *copy = PyDict_Copy(methods);
    if (!copy)
        return NULL;
    Py_XSETREF(self->fallbacks, copy);
    Py_RETURN_NONE;
}

/* Return a port that has yet to be given its `run` and `release`, or NULL. */
Port *port_allocate(PyTypeObject *type, int rank, int size, PyObject *owner) {
    Port *self = (Port *)type->tp_alloc(type, 0);
    if (self) {
        self->owner = Py_NewRef(owner);
        self->forks = forks;
        self->channel =
            (Channel){.rank = rank, .size = size, .on_slow = release_gil, .on_tick = tick};
    }
    return self;
}

static PyObject *port_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int descriptor, rank, size, crowded;
    PyObject *owner;
    if (!PyArg_ParseTuple(args, "iiipO", &descriptor, &rank, &size, &crowded, &owner))
        return NULL;
    if (rank < 0 || rank >= size || size < 2 || size > MAX_RANKS)
        return PyErr_Format(PyExc_ValueError, "shared memory connects 2 to %d ranks", MAX_RANKS);
    Port *self = port_allocate(type, rank, size, owner);
    if (!self)
        return NULL;
    self->run = run_on_channel;
    self->release = unmap;
    self->channel.crowded = crowded;
    self->channel.inputs = PyMem_Calloc((size_t)size, sizeof(void *));
    void *segment = MAP_FAILED;
    if (self->channel.inputs)
        segment =
            mmap(NULL, segment_bytes(size), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (segment == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_DECREF(self);
        return NULL;
    }
    channel_attach(&self->channel, segment, rank, size);
    return (PyObject *)self;
}

/* A port needs no tp_clear, because every cycle through it also runs through a dict. */
static int port_traverse(Port *self, visitproc visit, void *arg) {
    Py_VISIT(self->owner);
    Py_VISIT(self->fallbacks);
    return 0;
}

static void port_dealloc(Port *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->owner);
    Py_XDECREF(self->fallbacks);
    self->release(self);
    PyMem_Free(self->channel.inputs);
    Py_TYPE(self)->tp_free(self);
}

#define DIRECT_METHODS(EACH)                                                                   \
    EACH(all_reduce, ALL_REDUCE, "x, op='sum', *")                                             \
    EACH(reduce, REDUCE, "x, dst=0, op='sum', *")                                              \
    EACH(broadcast, BROADCAST, "x, src=0, *")                                                  \
    EACH(all_gather, ALL_GATHER, "x, *, out=None")                                             \
    EACH(gather, GATHER, "x, dst=0, *, out=None")                                              \
    EACH(reduce_scatter, REDUCE_SCATTER, "x, op='sum', *, out=None")                           \
    EACH(all_to_all, ALL_TO_ALL, "x, *, out=None")                                             \
    EACH(barrier, BARRIER, "*")

#define DEFINE(name, kind, parameters)                                                         \
    static PyObject *name(Port *self, PyObject *const *args, Py_ssize_t count, PyObject *names) { \
        return call_direct(self, kind, args, count, names);                                    \
    }
DIRECT_METHODS(DEFINE)

#define LIST(name, kind, parameters)                                                           \
    METHOD(#name, name, METH_FASTCALL | METH_KEYWORDS,                                         \
           #name "($self, " parameters ", wait=True)\n--\n\nSee oarlock.Group." #name "."),

static PyMethodDef methods[] = {
    DIRECT_METHODS(LIST)
    METHOD("run", call_checked, METH_VARARGS, NULL),
    METHOD("map", map_region, METH_VARARGS, NULL),
    METHOD("absent", absent, METH_NOARGS, NULL),
    METHOD("abandoned_by", port_abandoned_by, METH_NOARGS, NULL),
    METHOD("abandon", port_abandon, METH_NOARGS, NULL),
    METHOD("close", port_close, METH_NOARGS, NULL),
    METHOD("set_fallbacks", set_fallbacks, METH_O, NULL),
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"diverted", T_BOOL, offsetof(Port, diverted), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject PortType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "oarlock.kernels.backends._native.Port",
    .tp_basicsize = sizeof(Port),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = port_new,
    .tp_dealloc = (destructor)port_dealloc,
    .tp_traverse = (traverseproc)port_traverse,
    .tp_methods = methods,
    .tp_members = members,
};
