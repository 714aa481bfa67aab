/* The Port type: one call at a time, the GIL, and what the owner is told. */
#include "port.h"

#include <pthread.h>
#include <structmember.h>
#include <sys/mman.h>

static unsigned long forks; /* how many lie between the first process and this one */
static void count_fork(void) { forks++; }
void port_watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

static Port *port_of(Channel *channel) {
    return (Port *)((char *)channel - offsetof(Port, channel));
}

static void release_gil(Channel *channel) {
    Port *self = port_of(channel);
    if (!self->released)
        self->released = PyEval_SaveThread();
}

static void take_gil(Port *self) {
    if (self->released)
        PyEval_RestoreThread(self->released);
    self->released = NULL;
}

static bool succeeded(PyObject *answer) {
    Py_XDECREF(answer);
    return answer != NULL;
}

static bool tell_owner(Port *self, const char *method, const Request *request) {
    return succeeded(PyObject_CallMethod(self->owner, method, "sOii", KIND_NAMES[request->kind],
                                         request->subject, request->op, request->root));
}

static bool tick(Channel *channel) {
    Port *self = port_of(channel);
    take_gil(self);
    self->ticked = true;
    bool going = PyErr_CheckSignals() == 0 && tell_owner(self, "on_tick", self->request);
    release_gil(channel);
    return going;
}

/* This rank is out of step for good. The exception that is set stays so. */
static void abandon(Port *self) {
    PyObject *type, *error, *traceback;
    self->closed = true;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    succeeded(PyObject_CallMethod(self->owner, "on_abandoned", "(O)", error));
    PyErr_Restore(type, error, traceback);
}

Outcome port_run(Port *self, const Request *request, const Collective *call) {
    const char *obstacle = self->forks != forks ? "forked"
                           : self->busy         ? "busy"
                           : self->closed       ? "closed"
                                                : NULL;
    if (obstacle) { /* the owner raises the error */
        succeeded(PyObject_CallMethod(self->owner, "on_unusable", "s", obstacle));
        return FAILED;
    }
    self->busy = true;
    self->ticked = false;
    self->request = request;
    Result result = run_collective(&self->channel, call);
    take_gil(self);
    if (result == ABANDONED)
        abandon(self);
    bool fine = result != ABANDONED &&
                (!self->ticked || succeeded(PyObject_CallMethod(self->owner, "on_wait_over", NULL)));
    self->busy = false;
    if (fine && result != DONE && !request->checked)
        fine = tell_owner(self, "on_disagreement", request);
    return !fine ? FAILED : result == DONE ? FINISHED : DISPUTED;
}

static PyObject *absent(Port *self, PyObject *Py_UNUSED(unused)) {
    PyObject *list = PyList_New(0);
    for (int rank = 0; list && rank < self->channel.size; rank++) {
        if (channel_has_posted(&self->channel, rank))
            continue;
        PyObject *number = PyLong_FromLong(rank);
        if (!number || PyList_Append(list, number) < 0)
            Py_CLEAR(list);
        Py_XDECREF(number);
    }
    return list;
}

static PyObject *set_fallbacks(Port *self, PyObject *methods) {
    PyObject *copy = PyDict_Copy(methods);
    if (!copy)
        return NULL;
    Py_XSETREF(self->fallbacks, copy);
    Py_RETURN_NONE;
}

static PyObject *port_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int descriptor, rank, size, crowded;
    PyObject *owner;
    if (!PyArg_ParseTuple(args, "iiipO", &descriptor, &rank, &size, &crowded, &owner))
        return NULL;
    if (rank < 0 || rank >= size || size < 2 || size > MAX_RANKS)
        return PyErr_Format(PyExc_ValueError, "shared memory connects 2 to %d ranks", MAX_RANKS);
    Port *self = (Port *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->owner = Py_NewRef(owner);
    self->forks = forks;
    self->channel = (Channel){
        .crowded = crowded,
        .inputs = PyMem_Calloc((size_t)size, sizeof(void *)),
        .on_slow = release_gil,
        .on_tick = tick,
    };
    void *segment = self->channel.inputs ? mmap(NULL, segment_bytes(size), PROT_READ | PROT_WRITE,
                                                MAP_SHARED, descriptor, 0)
                                         : MAP_FAILED;
    if (segment == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_DECREF(self);
        return NULL;
    }
    channel_attach(&self->channel, segment, rank, size);
    return (PyObject *)self;
}

/* There is no tp_clear: every cycle through a port also runs through a dict. */
static int port_traverse(Port *self, visitproc visit, void *arg) {
    Py_VISIT(self->owner);
    Py_VISIT(self->fallbacks);
    return 0;
}

static void port_dealloc(Port *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->owner);
    Py_XDECREF(self->fallbacks);
    if (self->channel.mailboxes)
        munmap(self->channel.mailboxes, segment_bytes(self->channel.size));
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
    METHOD("set_fallbacks", set_fallbacks, METH_O, NULL),
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"diverted", T_BOOL, offsetof(Port, diverted), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject PortType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "oarlock.kernels.backends.shm._native.Port",
    .tp_basicsize = sizeof(Port),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = port_new,
    .tp_dealloc = (destructor)port_dealloc,
    .tp_traverse = (traverseproc)port_traverse,
    .tp_methods = methods,
    .tp_members = members,
};
