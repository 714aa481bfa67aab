/* The Mapping type, which is the memory behind Group.empty. It maps a whole region, and shows
 * Python this rank's part of it. */
#include "port.h"

#include <sys/mman.h>

struct Mapping {
    PyObject_HEAD
    Region region;
    Port *port;
    /* These are its place in the port's list, which the GIL guards. `link` points at whichever
     * pointer points at this mapping. */
    Mapping *next, **link;
};

static char *own_part(const Mapping *self) {
    return self->region.base + self->region.stride * (size_t)self->port->channel.rank;
}

PyObject *map_region(Port *port, PyObject *args) {
    int descriptor;
    Py_ssize_t stride;
    uint32_t number;
    if (!PyArg_ParseTuple(args, "inI", &descriptor, &stride, &number))
        return NULL;
    size_t bytes = (size_t)stride * (size_t)port->channel.size;
    char *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (base == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    Mapping *self = PyObject_New(Mapping, &MappingType);
    if (!self) {
        munmap(base, bytes);
        return NULL;
    }
    self->region = (Region){base, (size_t)stride, number};
    self->port = (Port *)Py_NewRef(port);
    self->next = port->mappings;
    if (self->next)
        self->next->link = &self->next;
    self->link = &port->mappings;
    port->mappings = self;
    return (PyObject *)self;
}

/* Return the region in whose own part these bytes lie, or NULL. */
const Region *find_region(const Port *port, const char *start, size_t bytes) {
    for (const Mapping *each = port->mappings; each; each = each->next) {
        uintptr_t offset = (uintptr_t)start - (uintptr_t)own_part(each);
        if (offset < each->region.stride && bytes <= each->region.stride - offset)
            return &each->region;
    }
    return NULL;
}

static int get_buffer(Mapping *self, Py_buffer *view, int flags) {
    Py_ssize_t bytes = (Py_ssize_t)self->region.stride;
    return PyBuffer_FillInfo(view, (PyObject *)self, own_part(self), bytes, 0, flags);
}

static void dealloc(Mapping *self) {
    *self->link = self->next;
    if (self->next)
        self->next->link = self->link;
    munmap(self->region.base, self->region.stride * (size_t)self->port->channel.size);
    Py_DECREF(self->port);
    PyObject_Free(self);
}

PyTypeObject MappingType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "oarlock.kernels.backends._native.Mapping",
    .tp_basicsize = sizeof(Mapping),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = (getbufferproc)get_buffer},
};
