/* The SocketPort type. It gets each call's schedule from its owner once, and keeps it. */
#include "port.h"

#include <structmember.h>

#include "schedule.h"

enum {
    CACHE_BYTES = 4 << 20, /* When the kept schedules have grown to this, all are forgotten. */
    /* The owner is asked this often whether a peer has abandoned a call. peers/monitor.py says why
     * that is enough. */
    REFRESH_NS = 4000000,
};

typedef struct {
    Port port;
    Runner runner;
    Port *inside;        /* It keeps the memory of the runner's channel. */
    PyObject *schedules; /* a dict of what `on_new_call` has returned, by the kernel's signature */
    size_t cached_bytes;
    unsigned long long steps;
    int64_t refresh_at;
} SocketPort;

/* Call a method of the owner with a description of the call and one more number. */
static PyObject *ask_owner(Port *port, const char *method, size_t number) {
    const Request *request = port->request;
    return PyObject_CallMethod(port->owner, method, "sOiin", KIND_NAMES[request->kind],
                               request->subject, request->op, request->root, (Py_ssize_t)number);
}

static bool on_event(Runner *runner, Event event) {
    Port *port = (Port *)((char *)runner - offsetof(SocketPort, runner));
    if (event == STALLED)
        return port->channel.on_tick(&port->channel);
    port_take_gil(port);
    if (event == NEEDS_PEER)
        Py_XDECREF(ask_owner(port, "on_new_peer", (size_t)runner->needed_peer));
    if (event == RESUMED) { /* The next wait gets a timeout of its own. */
        port->ticked = false;
        Py_XDECREF(PyObject_CallMethod(port->owner, "on_wait_over", NULL));
    }
    bool keep_going = !PyErr_Occurred() && PyErr_CheckSignals() == 0;
    port->channel.on_slow(&port->channel);
    return keep_going;
}

/* Fill in the call's schedule, whose steps stay in the dict. Return false with an exception. */
static bool find_schedule(SocketPort *self, const Collective *call, Schedule *schedule) {
    PyObject *key = PyLong_FromUnsignedLongLong(call->signature);
    if (!key)
        return false;
    PyObject *found = PyDict_GetItem(self->schedules, key);
    const bool is_new = !found;
    if (is_new) {
        if (self->cached_bytes >= CACHE_BYTES) {
            PyDict_Clear(self->schedules);
            self->cached_bytes = 0;
        }
        PyObject *made = ask_owner(&self->port, "on_new_call", call->block);
        if (made && PyDict_SetItem(self->schedules, key, made) == 0)
            found = made;
        Py_XDECREF(made);
    }
    Py_DECREF(key);
    unsigned long long signature;
    Py_ssize_t scratch_bytes, length;
    const char *steps;
    if (!found || !PyArg_ParseTuple(found, "Kny#", &signature, &scratch_bytes, &steps, &length))
        return false;
    if (is_new)
        self->cached_bytes += (size_t)length;
    size_t count = (size_t)length / sizeof(Step);
    *schedule = (Schedule){signature, (size_t)scratch_bytes, (const Step *)steps, count};
    return true;
}

static Result run_on_sockets(Port *port, const Collective *call) {
    SocketPort *self = (SocketPort *)port;
    self->steps++;
    int64_t now = now_ns();
    if (now >= self->refresh_at) {
        self->refresh_at = now + REFRESH_NS;
        if (!port_tell_owner(port, "on_start"))
            return ABANDONED;
    }
    Schedule schedule;
    if (!find_schedule(self, call, &schedule))
        return ABANDONED;
    if (!runner_reserve(&self->runner, &schedule)) {
        PyErr_NoMemory();
        return ABANDONED;
    }
    port->channel.on_slow(&port->channel);
    Result result = runner_run(&self->runner, &schedule, call);
    self->runner.transfer_count = 0; /* Those of an abandoned call point into its arrays. */
    return result;
}

static void release(Port *port) {
    SocketPort *self = (SocketPort *)port;
    runner_close(&self->runner);
    Py_CLEAR(self->schedules);
    if (self->inside)
        self->inside->release(self->inside);
    Py_CLEAR(self->inside);
}

static PyObject *attach(SocketPort *self, PyObject *args) {
    int peer, descriptor;
    if (!PyArg_ParseTuple(args, "ii", &peer, &descriptor))
        return NULL;
    if (peer < 0 || peer >= self->runner.size || self->runner.peers[peer].socket >= 0)
        return PyErr_Format(PyExc_ValueError, "this port needs no connection to rank %d", peer);
    self->runner.peers[peer].socket = descriptor;
    Py_RETURN_NONE;
}

static PyObject *absent(SocketPort *self, PyObject *Py_UNUSED(unused)) {
    PyObject *peers = PySet_New(NULL);
    for (size_t i = 0; peers && i < self->runner.transfer_count; i++) {
        PyObject *peer = PyLong_FromLong(peer_of(&self->runner, &self->runner.transfers[i]));
        if (!peer || PySet_Add(peers, peer) < 0)
            Py_CLEAR(peers);
        Py_XDECREF(peer);
    }
    return peers;
}

static PyObject *absent_inside(SocketPort *self, PyObject *Py_UNUSED(unused)) {
    if (!self->runner.is_inside)
        Py_RETURN_NONE;
    return list_absent(&self->runner.inside);
}

static PyObject *socket_port_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(names)) {
    int rank, size;
    PyObject *owner, *inside;
    if (!PyArg_ParseTuple(args, "iiOO", &rank, &size, &owner, &inside))
        return NULL;
    if (inside != Py_None && !Py_IS_TYPE(inside, &PortType))
        return PyErr_Format(PyExc_TypeError, "`inside` must be a Port or None");
    if (rank < 0 || rank >= size || size < 2)
        return PyErr_Format(PyExc_ValueError, "sockets connect 2 or more ranks");
    SocketPort *self = (SocketPort *)port_allocate(type, rank, size, owner);
    if (!self)
        return NULL;
    self->port.run = run_on_sockets;
    self->port.release = release;
    self->runner.on_event = on_event;
    self->schedules = PyDict_New();
    if (!self->schedules || !runner_open(&self->runner, size)) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    if (inside != Py_None) {
        self->inside = (Port *)Py_NewRef(inside);
        runner_use_inside(&self->runner, &self->inside->channel);
    }
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    METHOD("attach", attach, METH_VARARGS, NULL),
    METHOD("absent", absent, METH_NOARGS, NULL),
    METHOD("absent_inside", absent_inside, METH_NOARGS, NULL),
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"steps", T_ULONGLONG, offsetof(SocketPort, steps), READONLY, NULL},
    {"drained_at", T_DOUBLE, offsetof(SocketPort, runner.drained_at), READONLY, NULL},
    {"broken_at", T_DOUBLE, offsetof(SocketPort, runner.broken_at), READONLY, NULL},
    {"broken_peer", T_INT, offsetof(SocketPort, runner.broken_peer), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

/* It inherits its garbage collection from Port, as nothing else that it holds leads back to it. */
PyTypeObject SocketPortType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "oarlock.kernels.backends._native.SocketPort",
    .tp_basicsize = sizeof(SocketPort),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_base = &PortType,
    .tp_new = socket_port_new,
    .tp_methods = methods,
    .tp_members = members,
};
