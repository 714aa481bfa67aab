/* The Python face of a channel. _native.pyi describes its methods. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <pthread.h>
#include <sys/mman.h>

#include "channel.h"

typedef enum { ALL_REDUCE, BROADCAST, BARRIER, KIND_COUNT } Kind;

static const char *const KIND_NAMES[] = {"all_reduce", "broadcast", "barrier"};
static const char *const KEYWORDS[] = {"op", "src", ""};
static const char *const OP_NAMES[] = {"sum", "max", "min", "prod", "avg"};

typedef struct {
    Kind kind;
    PyObject *array; /* as the user gave it, for messages */
    long argument;   /* an Op or a root */
} Call;

typedef struct {
    PyObject_HEAD
    Channel channel;
    PyObject *owner;     /* hears of long waits and of errors */
    PyObject *fallbacks; /* by Kind: the general methods, for what the direct ones do not take */
    unsigned long forks;
    bool busy;
    /* These belong to the call in progress. */
    Call call;
    PyThreadState *released;
    bool ticked;
} Port;

static unsigned long forks; /* how many lie between the first process and this one */
static void count_fork(void) { forks++; }

static Port *port_of(Channel *channel) {
    return (Port *)((char *)channel - offsetof(Port, channel));
}

static _Atomic uint32_t *closed_flag(Port *self, int rank) {
    return &self->channel.mailboxes[rank].closed;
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

static bool tell_owner(Port *self, const char *method) {
    Call call = self->call;
    PyObject *answer = PyObject_CallMethod(self->owner, method, "sOl", KIND_NAMES[call.kind],
                                           call.array, call.argument);
    Py_XDECREF(answer);
    return answer != NULL;
}

static bool tick(Channel *channel) {
    Port *self = port_of(channel);
    take_gil(self);
    self->ticked = true;
    bool going = PyErr_CheckSignals() == 0 && tell_owner(self, "on_tick");
    release_gil(channel);
    return going;
}

static bool enter(Port *self, Call call) {
    const char *obstacle = self->forks != forks                     ? "forked"
                           : self->busy                             ? "busy"
                           : *closed_flag(self, self->channel.rank) ? "closed"
                                                                    : NULL;
    if (obstacle) { /* the owner raises the error */
        Py_XDECREF(PyObject_CallMethod(self->owner, "on_unusable", "s", obstacle));
        return false;
    }
    self->busy = true;
    self->ticked = false;
    self->call = call;
    return true;
}

static bool leave(Port *self, Result result) {
    take_gil(self);
    if (result == ABANDONED) /* this rank is out of step for good */
        atomic_store(closed_flag(self, self->channel.rank), 1);
    bool fine = result != ABANDONED && (!self->ticked || tell_owner(self, "on_wait_over"));
    self->busy = false;
    return fine && (result == DONE || tell_owner(self, "on_disagreement"));
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ (hash >> 32);
}

/* Returns 1 when done, -1 with an exception, and 0 for a buffer that it cannot work on. */
static int run_on_view(Port *self, Call call, const Py_buffer *view, uint64_t tag) {
    Channel *channel = &self->channel;
    size_t itemsize = (size_t)view->itemsize;
    Type type = type_of(view->format ? view->format : "B", itemsize);
    if (type == OPAQUE || !PyBuffer_IsContiguous(view, 'C'))
        return 0;
    Reducer *reduce = NULL;
    if (call.kind == ALL_REDUCE) {
        size_t alignment = type == C64 || type == C128 ? itemsize / 2 : itemsize;
        reduce = find_reducer(type, (Op)call.argument);
        if (!reduce || view->readonly || (view->len && (uintptr_t)view->buf & (alignment - 1)))
            return 0;
    } else if (view->readonly && call.argument != channel->rank) {
        return 0;
    }

    uint64_t signature = mix(mix(mix(call.kind + 1, (uint64_t)call.argument), type), tag);
    signature = mix(signature, (uint64_t)view->ndim);
    for (int axis = 0; axis < view->ndim; axis++)
        signature = mix(signature, (uint64_t)view->shape[axis]);
    signature |= UINT64_C(1) << 63;

    if (!enter(self, call))
        return -1;
    size_t bytes = (size_t)view->len;
    Result result =
        reduce ? channel_all_reduce(channel, signature, view->buf, bytes / itemsize, itemsize, reduce)
               : channel_broadcast(channel, signature, view->buf, bytes, (int)call.argument);
    return leave(self, result) ? 1 : -1;
}

static int run_on(Port *self, Call call, PyObject *data, uint64_t tag) {
    long limit = call.kind == ALL_REDUCE ? OP_COUNT : self->channel.size;
    Py_buffer view;
    if (call.argument < 0 || call.argument >= limit || !PyObject_CheckBuffer(data))
        return 0;
    if (PyObject_GetBuffer(data, &view, PyBUF_RECORDS_RO) < 0) {
        PyErr_Clear();
        return 0;
    }
    int outcome = run_on_view(self, call, &view, tag);
    PyBuffer_Release(&view);
    return outcome;
}

/* An Op or a root; negative if it is not plainly one. */
static long read_argument(Kind kind, PyObject *value) {
    int overflow;
    if (kind == BROADCAST)
        return PyLong_CheckExact(value) ? PyLong_AsLongAndOverflow(value, &overflow) : -1;
    for (Op op = 0; op < OP_COUNT && PyUnicode_CheckExact(value); op++)
        if (PyUnicode_CompareWithASCIIString(value, OP_NAMES[op]) == 0)
            return op;
    return -1;
}

static PyObject *fall_back(Port *self, Kind kind, PyObject *const *args, Py_ssize_t count,
                           PyObject *names) {
    if (!self->fallbacks)
        return PyErr_Format(PyExc_RuntimeError, "set_fallbacks has not been called");
    return PyObject_Vectorcall(PyTuple_GET_ITEM(self->fallbacks, kind), args, (size_t)count, names);
}

static PyObject *direct(Port *self, Kind kind, PyObject *const *args, Py_ssize_t count,
                        PyObject *names) {
    bool plain = names ? count == 1 && PyTuple_GET_SIZE(names) == 1 &&
                             !PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, 0),
                                                               KEYWORDS[kind])
                       : count == 1 || count == 2;
    if (plain) {
        long argument = names || count == 2 ? read_argument(kind, args[1]) : 0;
        int outcome = run_on(self, (Call){kind, args[0], argument}, args[0], 0);
        if (outcome)
            return outcome < 0 ? NULL : Py_NewRef(args[0]);
    }
    return fall_back(self, kind, args, count, names);
}

static PyObject *all_reduce(Port *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    return direct(self, ALL_REDUCE, args, count, names);
}

static PyObject *broadcast(Port *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    return direct(self, BROADCAST, args, count, names);
}

static PyObject *barrier(Port *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    if (count || names)
        return fall_back(self, BARRIER, args, count, names);
    if (!enter(self, (Call){BARRIER, Py_None, 0}) || !leave(self, channel_barrier(&self->channel, 1)))
        return NULL;
    Py_RETURN_NONE;
}

static bool read_kind(const char *name, Kind *kind) {
    for (*kind = 0; *kind < KIND_COUNT; (*kind)++)
        if (!strcmp(name, KIND_NAMES[*kind]))
            return true;
    PyErr_Format(PyExc_ValueError, "there is no collective %s", name);
    return false;
}

static PyObject *run(Port *self, PyObject *args) {
    const char *name;
    Call call;
    PyObject *data;
    unsigned long long tag;
    if (!PyArg_ParseTuple(args, "sOlOK", &name, &call.array, &call.argument, &data, &tag) ||
        !read_kind(name, &call.kind))
        return NULL;
    int outcome = call.kind == BARRIER ? 0 : run_on(self, call, data, tag);
    if (!outcome)
        PyErr_Format(PyExc_ValueError, "the kernel cannot %s this buffer", name);
    return outcome > 0 ? Py_NewRef(Py_None) : NULL;
}

static PyObject *post_note(Port *self, PyObject *args) {
    const char *name, *text;
    Call call = {.array = Py_None};
    int wait;
    if (!PyArg_ParseTuple(args, "syp", &name, &text, &wait) || !read_kind(name, &call.kind) ||
        !enter(self, call))
        return NULL;
    Result result = channel_post_note(&self->channel, text, wait);
    return leave(self, result == ABANDONED ? ABANDONED : DONE) ? Py_NewRef(Py_None) : NULL;
}

/* A list with one item for each rank. */
static PyObject *by_rank(Port *self, PyObject *(*item)(Port *, int)) {
    PyObject *list = PyList_New(self->channel.size);
    for (int rank = 0; list && rank < self->channel.size; rank++) {
        PyObject *value = item(self, rank);
        if (value)
            PyList_SET_ITEM(list, rank, value);
        else
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *note_item(Port *self, int rank) {
    const char *note = channel_note(&self->channel, rank);
    return note ? PyBytes_FromStringAndSize(note, (Py_ssize_t)strnlen(note, NOTE_BYTES))
                : Py_NewRef(Py_None);
}

static PyObject *presence_item(Port *self, int rank) {
    /* In this order: a rank may post and then close. */
    bool closed = atomic_load(closed_flag(self, rank));
    return PyLong_FromLong(channel_has_posted(&self->channel, rank) ? 0 : closed ? 2 : 1);
}

static PyObject *notes(Port *self, PyObject *Py_UNUSED(unused)) { return by_rank(self, note_item); }

static PyObject *presence(Port *self, PyObject *Py_UNUSED(unused)) {
    return by_rank(self, presence_item);
}

static PyObject *port_close(Port *self, PyObject *Py_UNUSED(unused)) {
    if (self->forks == forks)
        atomic_store(closed_flag(self, self->channel.rank), 1);
    Py_RETURN_NONE;
}

static PyObject *set_fallbacks(Port *self, PyObject *args) {
    if (PyTuple_GET_SIZE(args) != KIND_COUNT)
        return PyErr_Format(PyExc_TypeError, "expected %d methods", KIND_COUNT);
    Py_XSETREF(self->fallbacks, Py_NewRef(args));
    Py_RETURN_NONE;
}

static PyObject *port_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int descriptor, rank, size, crowded;
    PyObject *owner;
    if (!PyArg_ParseTuple(args, "iiipO", &descriptor, &rank, &size, &crowded, &owner))
        return NULL;
    if (rank < 0 || rank >= size || size > 4096)
        return PyErr_Format(PyExc_ValueError, "cannot be rank %d of %d", rank, size);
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

/* There is no tp_clear: every cycle through a port also runs through a Python object's dict. */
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

#define METHOD(name, function, flags, doc) {name, (PyCFunction)(void (*)(void))function, flags, doc}
#define DIRECT (METH_FASTCALL | METH_KEYWORDS)

static PyMethodDef port_methods[] = {
    METHOD("all_reduce", all_reduce, DIRECT,
           "all_reduce($self, x, op='sum')\n--\n\nSee oarlock.Group.all_reduce."),
    METHOD("broadcast", broadcast, DIRECT,
           "broadcast($self, x, src=0)\n--\n\nSee oarlock.Group.broadcast."),
    METHOD("barrier", barrier, DIRECT, "barrier($self)\n--\n\nSee oarlock.Group.barrier."),
    METHOD("run", run, METH_VARARGS, NULL),
    METHOD("post_note", post_note, METH_VARARGS, NULL),
    METHOD("notes", notes, METH_NOARGS, NULL),
    METHOD("presence", presence, METH_NOARGS, NULL),
    METHOD("close", port_close, METH_NOARGS, NULL),
    METHOD("set_fallbacks", set_fallbacks, METH_VARARGS, NULL),
    {NULL, NULL, 0, NULL},
};

static PyTypeObject PortType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "oarlock.kernels.shm._native.Port",
    .tp_basicsize = sizeof(Port),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = port_new,
    .tp_dealloc = (destructor)port_dealloc,
    .tp_traverse = (traverseproc)port_traverse,
    .tp_methods = port_methods,
};

static PyObject *segment_size(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    if (!PyArg_ParseTuple(args, "i", &size))
        return NULL;
    return PyLong_FromSize_t(size > 0 ? segment_bytes(size) : 0);
}

static PyMethodDef functions[] = {
    METHOD("segment_size", segment_size, METH_VARARGS, NULL),
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &PortType) < 0)
        Py_CLEAR(module);
    pthread_atfork(NULL, NULL, count_fork);
    return module;
}
