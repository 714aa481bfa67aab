/* A ring buffer in shared memory, with one sender and one receiver.
 *
 * Each end counts the bytes that it has moved, and only reads the other end's count. The counts
 * wrap around, which is harmless because the capacity is a power of two.
 */
#include "ring.h"

#include <sched.h>
#include <sys/mman.h>

enum {
    PIECE_BYTES = 32 << 10, /* An end publishes its count this often, so both can copy at once. */
    MOST_BYTES = 16 << 20,  /* `move` returns after this many, so that Python can handle signals. */
    MAX_CAPACITY = 1 << 30,
};

typedef struct {
    alignas(APART) _Atomic uint32_t count;
    alignas(APART) _Atomic uint32_t is_awaited; /* The other end is asleep on `count`. */
} End;

typedef struct {
    End sender, receiver;
    alignas(APART) _Atomic uint32_t closed;
    alignas(APART) char data[];
} Shared;

typedef struct {
    PyObject_HEAD
    Shared *shared; /* This is NULL once this end has closed. */
    End *mine, *theirs;
    uint32_t capacity;
    bool sending, crowded, busy;
    pid_t pid;
    PyThreadState *released; /* This is set while the GIL is released. */
} Ring;

size_t ring_bytes(size_t capacity) { return sizeof(Shared) + capacity; }

static void release_gil(Ring *self) {
    if (!self->released)
        self->released = PyEval_SaveThread();
}

static void take_gil(Ring *self) {
    if (self->released)
        PyEval_RestoreThread(self->released);
    self->released = NULL;
}

/* Return how many bytes this end can move now. */
static size_t available(const Ring *self) {
    uint32_t mine = atomic_load_explicit(&self->mine->count, memory_order_relaxed);
    uint32_t theirs = atomic_load(&self->theirs->count);
    if (!self->sending)
        return (uint32_t)(theirs - mine);
    if (atomic_load(&self->shared->closed))
        return 0;
    return (uint32_t)(self->capacity - (mine - theirs));
}

/* Wait for a fraction of a millisecond without sleeping, and say whether a byte can be moved. */
static bool await_briefly(Ring *self) {
    for (int spins = spin_limit(self->crowded); spins; spins--) {
        if (available(self))
            return true;
        relax();
    }
    release_gil(self);
    for (int64_t until = now_ns() + YIELD_NS; now_ns() < until; sched_yield())
        if (available(self))
            return true;
    return false;
}

static void sleep_for_a_tick(Ring *self) {
    /* The flag and the count are written and read in opposite orders by the two ends, and all four
     * accesses are sequentially consistent. So one end always sees what the other has done. */
    atomic_store(&self->theirs->is_awaited, 1);
    uint32_t seen = atomic_load(&self->theirs->count);
    if (!available(self))
        sleep_on(&self->theirs->count, seen, TICK_NS);
    atomic_store(&self->theirs->is_awaited, 0);
}

/* Copy one piece of at most `length` bytes, and return its length. Some must be available. */
static size_t move_piece(Ring *self, char *buffer, size_t length) {
    uint32_t count = atomic_load_explicit(&self->mine->count, memory_order_relaxed);
    size_t offset = count & (self->capacity - 1);
    length = smaller(length, PIECE_BYTES);
    length = smaller(length, smaller(available(self), self->capacity - offset));
    if (self->sending)
        memcpy(self->shared->data + offset, buffer, length);
    else
        memcpy(buffer, self->shared->data + offset, length);
    atomic_store(&self->mine->count, count + (uint32_t)length);
    if (atomic_load(&self->mine->is_awaited))
        wake_all(&self->mine->count);
    return length;
}

static bool check_usable(const Ring *self) {
    if (self->shared && !self->busy)
        return true;
    PyErr_SetString(PyExc_ValueError, "the ring is closed, or in use by another thread");
    return false;
}

static PyObject *ring_move(Ring *self, PyObject *args) {
    Py_buffer view;
    Py_ssize_t start;
    const char *format = "w*n";
    if (self->sending)
        format = "y*n";
    if (!PyArg_ParseTuple(args, format, &view, &start))
        return NULL;
    if (start < 0 || start > view.len)
        PyErr_SetString(PyExc_ValueError, "the start is outside the buffer");
    if (PyErr_Occurred() || !check_usable(self)) {
        PyBuffer_Release(&view);
        return NULL;
    }
    size_t length = smaller((size_t)(view.len - start), MOST_BYTES), done = 0;
    self->busy = true;
    if (length > PIECE_BYTES)
        release_gil(self);
    while (done < length && await_briefly(self))
        done += move_piece(self, (char *)view.buf + start + done, length - done);
    take_gil(self);
    self->busy = false;
    PyBuffer_Release(&view);
    return PyLong_FromSize_t(done);
}

static PyObject *ring_wait(Ring *self, PyObject *Py_UNUSED(unused)) {
    if (!check_usable(self))
        return NULL;
    self->busy = true;
    if (!await_briefly(self))
        sleep_for_a_tick(self);
    take_gil(self);
    self->busy = false;
    return PyBool_FromLong(available(self) > 0);
}

static PyObject *ring_is_ready(Ring *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(self->shared && available(self) > 0);
}

static PyObject *ring_is_closed(Ring *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(!self->shared || atomic_load(&self->shared->closed));
}

static void close_end(Ring *self) {
    if (!self->shared)
        return;
    if (self->pid == getpid()) /* A forked child must not close its parent's ring. */
        atomic_store(&self->shared->closed, 1);
    if (!self->busy) { /* Otherwise another thread is using the memory, and `dealloc` unmaps it. */
        munmap(self->shared, ring_bytes(self->capacity));
        self->shared = NULL;
    }
}

static PyObject *ring_close(Ring *self, PyObject *Py_UNUSED(unused)) {
    close_end(self);
    Py_RETURN_NONE;
}

static void ring_dealloc(Ring *self) {
    close_end(self);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *ring_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int descriptor, capacity, sending, crowded;
    if (!PyArg_ParseTuple(args, "iipp", &descriptor, &capacity, &sending, &crowded))
        return NULL;
    if (capacity <= 0 || capacity > MAX_CAPACITY || (capacity & (capacity - 1)))
        return PyErr_Format(PyExc_ValueError, "a ring's capacity must be a power of two");
    size_t bytes = ring_bytes((size_t)capacity);
    Shared *shared = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (shared == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    Ring *self = (Ring *)type->tp_alloc(type, 0);
    if (!self) {
        munmap(shared, bytes);
        return NULL;
    }
    self->shared = shared;
    if (sending) {
        self->mine = &shared->sender;
        self->theirs = &shared->receiver;
    } else {
        self->mine = &shared->receiver;
        self->theirs = &shared->sender;
    }
    self->capacity = (uint32_t)capacity;
    self->sending = sending;
    self->crowded = crowded;
    self->pid = getpid();
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    METHOD("move", ring_move, METH_VARARGS, NULL),
    METHOD("wait", ring_wait, METH_NOARGS, NULL),
    METHOD("is_ready", ring_is_ready, METH_NOARGS, NULL),
    METHOD("is_closed", ring_is_closed, METH_NOARGS, NULL),
    METHOD("close", ring_close, METH_NOARGS, NULL),
    {NULL, NULL, 0, NULL},
};

PyTypeObject RingType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "oarlock.kernels.backends._native.Ring",
    .tp_basicsize = sizeof(Ring),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = ring_new,
    .tp_dealloc = (destructor)ring_dealloc,
    .tp_methods = methods,
};
