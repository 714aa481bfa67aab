/* The Port type, through which Python uses a channel. _native.pyi describes its methods.
 * socket_port.c has a subtype, which uses sockets instead of the channel's segment. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "collectives.h"

/* A request is a call as Python made it. */
typedef struct {
    Kind kind;
    int op, root;      /* Each is 0 if the kind has none. */
    uint64_t extra;    /* whatever else the ranks must agree on */
    bool bfloat16;     /* The buffer protocol has no format for it, so it comes as uint16. */
    bool checked;      /* Group has checked the arguments. Otherwise this is a direct call. */
    PyObject *subject; /* Error messages describe this: the Call if checked, or else the array. */
} Request;

typedef enum {
    FAILED,   /* An exception is set. */
    UNFIT,    /* The arguments do not suit the kernel, and nothing was tried. */
    FINISHED,
    DISPUTED, /* The ranks disagree on the call. */
} Outcome;

typedef struct Mapping Mapping;

typedef struct Port Port;
struct Port {
    PyObject_HEAD
    Channel channel;
    Result (*run)(Port *, const Collective *); /* It may return without the GIL. */
    void (*release)(Port *);                   /* It may be called more than once. */
    PyObject *owner;     /* It is told of long waits and of errors. */
    PyObject *fallbacks; /* a dict of Group's general methods, by name */
    Mapping *mappings;   /* a linked list of the memory from Group.empty */
    unsigned long forks; /* If the process's own count differs, this is a forked child. */
    char diverted;       /* Earlier calls are queued, so no call may take the direct way. */
    bool busy;
    bool closed;         /* This rank is out of step for good. */
    bool must_release;   /* The port is to be released as soon as it is not busy. */
    /* The rest belongs to the call in progress. */
    const Request *request;
    PyThreadState *released; /* This is set while the GIL is released. */
    bool ticked;
};

extern PyTypeObject PortType, SocketPortType, MappingType;
extern const char *const KIND_NAMES[KIND_COUNT];

#define METHOD(name, function, flags, doc) {name, (PyCFunction)(void (*)(void))function, flags, doc}

/* Take the result of a call into Python, and say whether the call raised no exception. */
static inline bool succeeded(PyObject *answer) {
    Py_XDECREF(answer);
    return answer != NULL;
}

/* port.c */

/* Have `tell` pass the exception that is set to Python. It stays set, unless an interrupt comes
 * meanwhile. That takes its place, and is passed on in turn. */
void report_exception(PyObject *(*tell)(void *subject, PyObject *error), void *subject);

void port_watch_forks(void);
unsigned long port_forks(void);
Port *port_allocate(PyTypeObject *type, int rank, int size, PyObject *owner);
PyObject *list_absent(const Channel *channel);
void port_take_gil(Port *self);
bool port_tell_owner(Port *self, const char *method);
Outcome port_run(Port *self, const Request *request, const Collective *call);

/* requests.c */
bool intern_words(void);
PyObject *call_direct(Port *self, Kind kind, PyObject *const *args, Py_ssize_t count,
                      PyObject *names);
PyObject *call_checked(Port *self, PyObject *args);

/* mapping.c */
PyObject *map_region(Port *self, PyObject *args);
const Region *find_region(const Port *self, const char *start, size_t bytes);
