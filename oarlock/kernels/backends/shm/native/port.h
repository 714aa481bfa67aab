/* The Python face of a channel. _native.pyi describes its methods. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "collectives.h"

/* A call as Python made it. */
typedef struct {
    Kind kind;
    int op, root;  /* 0 where the kind has none */
    uint64_t tag;  /* whatever else the ranks must agree on */
    bool bfloat16; /* which has no format, and so comes as uint16 */
    bool checked;  /* Group has been through it */
    PyObject *subject; /* for messages: the Call if it is checked, else the array */
} Request;

/* FAILED comes with an exception. UNFIT means that nothing was tried. */
typedef enum { FAILED, UNFIT, FINISHED, DISPUTED } Outcome;

typedef struct Mapping Mapping;

typedef struct {
    PyObject_HEAD
    Channel channel;
    PyObject *owner;     /* hears of long waits and of errors */
    PyObject *fallbacks; /* by Kind: the general methods, for what the direct ones do not take */
    Mapping *mappings;
    unsigned long forks;
    char diverted; /* earlier calls are queued, so none may go direct */
    bool busy, closed;
    /* These belong to the call in progress. */
    const Request *request;
    PyThreadState *released;
    bool ticked;
} Port;

extern PyTypeObject PortType, MappingType;
extern const char *const KIND_NAMES[KIND_COUNT];

#define METHOD(name, function, flags, doc) {name, (PyCFunction)(void (*)(void))function, flags, doc}

/* port.c */
void port_watch_forks(void);
Outcome port_run(Port *self, const Request *request, const Collective *call);

/* requests.c */
bool intern_words(void);
PyObject *call_direct(Port *self, Kind kind, PyObject *const *args, Py_ssize_t count,
                      PyObject *names);
PyObject *call_checked(Port *self, PyObject *args);

/* mapping.c */
PyObject *map_region(Port *self, PyObject *args);
const Region *find_region(const Port *self, const char *start, size_t bytes);
