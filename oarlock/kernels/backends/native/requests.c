/* Turns Python's arguments into a Collective.
 *
 * A direct call comes straight from the user, through one of the methods that Python calls the
 * backend's shortcuts. Unless its arguments are plainly right and it is to be waited for, it is
 * passed on to Group's general method. That method either says what is wrong, or converts the
 * arguments and comes back here with a checked call.
 */
#include "port.h"

enum {
    MAX_AXES = 64,
    REGION_FROM = 2 << 10, /* Below this many bytes, one step with copies beats two without. */
};

typedef enum { X, OP, SRC, DST, OUT, WAIT, PARAMETER_COUNT, END = PARAMETER_COUNT } Parameter;

static const char *const PARAMETER_NAMES[] = {"x", "op", "src", "dst", "out", "wait"};
static const char *const OP_NAMES[] = {"sum", "max", "min", "prod", "avg"};
const char *const KIND_NAMES[] = {"all_reduce",     "reduce",  "broadcast",  "all_gather", "gather",
                                  "reduce_scatter", "scatter", "all_to_all", "barrier"};

/* These are the parameters that each kind takes by position. */
static const Parameter POSITIONAL[KIND_COUNT][4] = {
    [ALL_REDUCE] = {X, OP, END}, [REDUCE] = {X, DST, OP, END}, [BROADCAST] = {X, SRC, END},
    [ALL_GATHER] = {X, END},     [GATHER] = {X, DST, END},     [REDUCE_SCATTER] = {X, OP, END},
    [ALL_TO_ALL] = {X, END},     [BARRIER] = {END},
};

/* These are the names above as interned strings, which can usually be compared by address. */
static PyObject *parameter_words[PARAMETER_COUNT], *op_words[OP_COUNT], *kind_words[KIND_COUNT];

static bool intern(PyObject **words, const char *const *names, int count) {
    for (int i = 0; i < count; i++)
        if (!(words[i] = PyUnicode_InternFromString(names[i])))
            return false;
    return true;
}

bool intern_words(void) {
    return intern(parameter_words, PARAMETER_NAMES, PARAMETER_COUNT) &&
           intern(op_words, OP_NAMES, OP_COUNT) && intern(kind_words, KIND_NAMES, KIND_COUNT);
}

/* Return the index of a word among `words`, or -1. */
static int find_word(PyObject *const *words, int count, PyObject *word) {
    for (int i = 0; i < count; i++)
        if (words[i] == word)
            return i;
    for (int i = 0; i < count && PyUnicode_CheckExact(word); i++)
        if (!PyUnicode_Compare(words[i], word))
            return i;
    return -1;
}

static bool in_place(Kind kind) {
    return kind == ALL_REDUCE || kind == REDUCE || kind == BROADCAST;
}

static bool gathers(Kind kind) { return kind == ALL_GATHER || kind == GATHER; }

typedef struct {
    int axes;
    Py_ssize_t lengths[MAX_AXES + 1];
} Shape;

/* Work out the result's shape. Return false if the source's first axis cannot be split evenly. */
static bool result_shape(Kind kind, const Py_buffer *source, int size, Shape *shape) {
    int added = gathers(kind);
    shape->axes = source->ndim + added;
    shape->lengths[0] = size;
    for (int axis = 0; axis < source->ndim; axis++)
        shape->lengths[axis + added] = source->shape[axis];
    if (PATTERNS[kind].splits && (!source->ndim || source->shape[0] % size))
        return false;
    if (kind == REDUCE_SCATTER || kind == SCATTER)
        shape->lengths[0] /= size;
    return true;
}

static Type type_in(const Py_buffer *view) {
    if (!view->format) /* The buffer protocol then means plain bytes. */
        return type_of("B", (size_t)view->itemsize);
    return type_of(view->format, (size_t)view->itemsize);
}

/* Say whether the target has the result's type and shape. */
static bool fits(const Py_buffer *target, const Py_buffer *source, const Shape *shape) {
    if (target->ndim != shape->axes || target->itemsize != source->itemsize ||
        type_in(target) != type_in(source))
        return false;
    for (int axis = 0; axis < shape->axes; axis++)
        if (target->shape[axis] != shape->lengths[axis])
            return false;
    return true;
}

/* Say whether writing the target leaves the source as it is. That is so if the two are apart, or if
 * a gather's source already lies in this rank's block of the target. */
static bool spares_source(Kind kind, int rank, const Py_buffer *target, const Py_buffer *source) {
    uintptr_t from = (uintptr_t)source->buf, to = (uintptr_t)target->buf;
    if (gathers(kind) && from == to + (size_t)rank * (size_t)source->len)
        return true;
    return !source->len || from + (size_t)source->len <= to || to + (size_t)target->len <= from;
}

static bool aligned(const Py_buffer *view, Type type) {
    size_t alignment = (size_t)view->itemsize;
    if (type == C64 || type == C128)
        alignment /= 2;
    return !view->len || !((uintptr_t)view->buf & (alignment - 1));
}

/* Get an array's contiguous buffer. On failure `view->obj` is NULL, and no exception is set. */
static bool view_of(PyObject *array, Py_buffer *view) {
    if (!PyObject_CheckBuffer(array) || PyObject_GetBuffer(array, view, PyBUF_RECORDS_RO) < 0) {
        PyErr_Clear();
        view->obj = NULL;
        return false;
    }
    if (view->ndim > MAX_AXES || (view->ndim && !view->shape) || !PyBuffer_IsContiguous(view, 'C'))
        PyBuffer_Release(view);
    return view->obj != NULL;
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ (hash >> 32);
}

/* Check the buffers, and run the call if they suit it. A view is NULL if this rank has no such
 * array. For a call in place, the two views are the same. */
static Outcome run(Port *self, const Request *request, const Py_buffer *source,
                   const Py_buffer *target) {
    const Kind kind = request->kind;
    const int rank = self->channel.rank, size = self->channel.size;
    uint64_t what = (uint64_t)request->root << 16 | (uint64_t)request->op << 8 | (kind + 1u);
    Collective call = {kind, request->root, .signature = mix(mix(0, what), request->extra)};
    if (kind == BARRIER)
        return port_run(self, request, &call);

    const Py_buffer *model = source; /* The signature describes an array that all ranks have. */
    if (kind == SCATTER)
        model = target;
    Shape shape;
    if (!model || (!source && sends(kind, rank, call.root)) ||
        (receives(kind, rank, call.root) && (!target || target->readonly)))
        return UNFIT;
    if (source && !in_place(kind)) {
        if (!result_shape(kind, source, size, &shape))
            return UNFIT;
        if (target && !(fits(target, source, &shape) && spares_source(kind, rank, target, source)))
            return UNFIT;
    }
    Type type = type_in(model);
    if (request->bfloat16 && model->itemsize == 2)
        type = BF16;
    if (type == OPAQUE && !request->checked)
        return UNFIT;
    if (PATTERNS[kind].reduces) {
        call.reduce = find_reducer(type, (Op)request->op);
        if (!call.reduce || !aligned(source, type) || (target && !aligned(target, type)))
            return UNFIT;
    }

    call.signature = mix(call.signature, (uint64_t)model->ndim << 8 | type);
    for (int axis = 0; axis < model->ndim; axis++)
        call.signature = mix(call.signature, (uint64_t)model->shape[axis]);
    if (source)
        call.source = source->buf;
    if (target)
        call.target = target->buf;
    call.block = (size_t)model->len;
    if (PATTERNS[kind].splits && kind != SCATTER)
        call.block /= (size_t)size;
    if (kind == ALL_REDUCE && call.block >= REGION_FROM)
        call.region = find_region(self, call.source, call.block);
    return port_run(self, request, &call);
}

/* Return a new array for the result if the source is exactly an ndarray, or else NULL. No exception
 * is set either way. */
static PyObject *allocate(Port *self, Kind kind, PyObject *array, const Py_buffer *source) {
    Shape shape;
    if (strcmp(Py_TYPE(array)->tp_name, "numpy.ndarray") ||
        !result_shape(kind, source, self->channel.size, &shape))
        return NULL;
    PyObject *lengths = PyTuple_New(shape.axes), *result = NULL;
    for (int axis = 0; lengths && axis < shape.axes; axis++)
        PyTuple_SET_ITEM(lengths, axis, PyLong_FromSsize_t(shape.lengths[axis]));
    PyObject *dtype = NULL;
    if (!PyErr_Occurred())
        dtype = PyObject_GetAttrString(array, "dtype");
    if (dtype)
        result = PyObject_CallFunctionObjArgs((PyObject *)Py_TYPE(array), lengths, dtype, NULL);
    Py_XDECREF(lengths);
    Py_XDECREF(dtype);
    PyErr_Clear();
    return result;
}

/* Sort the arguments into `given`, by parameter. Return false if the method does not take them. */
static bool bind(Kind kind, PyObject *const *args, Py_ssize_t count, PyObject *names,
                 PyObject **given) {
    unsigned keywords = 1u << WAIT; /* with a bit for each parameter that may be given by name */
    if (!in_place(kind) && kind != BARRIER)
        keywords |= 1u << OUT;
    Py_ssize_t position = 0;
    for (const Parameter *next = POSITIONAL[kind]; *next != END; next++)
        if (position < count)
            given[*next] = args[position++];
        else
            keywords |= 1u << *next;
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); i++) {
        int parameter = find_word(parameter_words, PARAMETER_COUNT, PyTuple_GET_ITEM(names, i));
        if (parameter < 0 || !(keywords >> parameter & 1))
            return false;
        given[parameter] = args[count + i];
    }
    return position == count && (given[X] || kind == BARRIER);
}

/* Fill in the request. Return false unless all options are valid and of the plainest types. */
static bool read_options(Port *self, PyObject *const *given, Request *request) {
    PyObject *root = given[SRC];
    if (!root)
        root = given[DST];
    if (root) {
        if (!PyLong_CheckExact(root))
            return false;
        int overflow;
        long number = PyLong_AsLongAndOverflow(root, &overflow);
        if (number < 0 || number >= self->channel.size)
            return false;
        request->root = (int)number;
    }
    if (given[OP])
        request->op = find_word(op_words, OP_COUNT, given[OP]);
    request->subject = Py_None;
    if (given[X])
        request->subject = given[X];
    return request->op >= 0 && (!given[WAIT] || given[WAIT] == Py_True);
}

/* Run a direct call. Whatever the outcome, the caller owns any reference that `result` gets. */
static Outcome run_direct(Port *self, const Request *request, PyObject *out, PyObject **result) {
    Kind kind = request->kind;
    Py_buffer source, target;
    if (kind == BARRIER) {
        *result = Py_NewRef(Py_None);
        return run(self, request, NULL, NULL);
    }
    if (!view_of(request->subject, &source))
        return UNFIT;
    Outcome outcome = UNFIT;
    if (in_place(kind)) {
        *result = Py_NewRef(request->subject);
        outcome = run(self, request, &source, &source);
    } else if (!receives(kind, self->channel.rank, request->root)) {
        *result = Py_NewRef(Py_None);
        outcome = run(self, request, &source, NULL);
    } else {
        if (out && out != Py_None)
            *result = Py_NewRef(out);
        else
            *result = allocate(self, kind, request->subject, &source);
        if (*result && view_of(*result, &target)) {
            outcome = run(self, request, &source, &target);
            PyBuffer_Release(&target);
        }
    }
    PyBuffer_Release(&source);
    return outcome;
}

PyObject *call_direct(Port *self, Kind kind, PyObject *const *args, Py_ssize_t count,
                      PyObject *names) {
    PyObject *given[PARAMETER_COUNT] = {NULL}, *result = NULL;
    Request request = {.kind = kind};
    /* A user may keep a closed port's method. The general method knows the group's new port. */
    if (!self->diverted && !self->closed && bind(kind, args, count, names, given) &&
        read_options(self, given, &request)) {
        Outcome outcome = run_direct(self, &request, given[OUT], &result);
        if (outcome == FINISHED)
            return result;
        Py_XDECREF(result);
        if (outcome == FAILED)
            return NULL;
    }
    PyObject *general = NULL;
    if (self->fallbacks)
        general = PyDict_GetItem(self->fallbacks, kind_words[kind]);
    if (!general)
        return PyErr_Format(PyExc_RuntimeError, "this port has no fallback");
    return PyObject_Vectorcall(general, args, (size_t)count, names);
}

PyObject *call_checked(Port *self, PyObject *args) {
    Request request = {.checked = true};
    PyObject *kind, *op, *from, *to;
    unsigned long long extra;
    int bfloat16;
    if (!PyArg_ParseTuple(args, "OOOOOiKp", &request.subject, &kind, &from, &to, &op, &request.root,
                          &extra, &bfloat16))
        return NULL;
    int number = find_word(kind_words, KIND_COUNT, kind);
    request.kind = (Kind)number;
    request.op = find_word(op_words, OP_COUNT, op);
    request.extra = extra;
    request.bfloat16 = bfloat16;

    Py_buffer source = {0}, target = {0};
    Outcome outcome = UNFIT;
    if (number >= 0 && request.op >= 0 && request.root >= 0 && request.root < self->channel.size &&
        (from == Py_None || view_of(from, &source))) {
        const Py_buffer *given = NULL;
        if (source.obj)
            given = &source;
        if (in_place(request.kind))
            outcome = run(self, &request, given, given);
        else if (to == Py_None)
            outcome = run(self, &request, given, NULL);
        else if (view_of(to, &target))
            outcome = run(self, &request, given, &target);
    }
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    if (outcome == UNFIT)
        return PyErr_Format(PyExc_ValueError, "the kernel cannot %S these buffers", kind);
    if (outcome == FAILED)
        return NULL;
    return PyBool_FromLong(outcome == FINISHED);
}
