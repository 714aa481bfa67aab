/* Repeats a plain call in place on the GPU, without running any of oarlock's Python.
 *
 * A small NCCL call takes about a microsecond to queue, and even the leanest Python around it costs
 * six times that. So when the general path has made a call and knows that nothing stands in the
 * way of the next, it opens this repeater. A call that the repeater is not sure of goes to the
 * general path, which closes it again. _repeater.pyi describes the methods.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>
#include <stdbool.h>
#include <structmember.h>

enum { MAX_ARGUMENTS = 8, MAX_PLANS = 4096 };
enum { PLAN_CALL, PLAN_SIGNATURE, PLAN_METHOD, PLAN_ARGUMENTS }; /* places in a plan's tuple */

#define NAMES(EACH)                                                                            \
    EACH(_c_contiguous) EACH(append) EACH(data) EACH(device_id) EACH(dtype) EACH(f_lasti)      \
    EACH(is_open) EACH(jobs) EACH(pop) EACH(ptr) EACH(shape)

#define DECLARE(name) PyObject *name;
static struct { NAMES(DECLARE) } names;

/* This has the attributes of watchdog.Launch, which would take too long to make. */
typedef struct {
    PyObject_HEAD
    long long number, waiters;
    PyObject *call, *signature, *stream, *event, *task, *kept; /* NULL reads as None. */
} Launch;

static void launch_dealloc(Launch *self) {
    Py_DECREF(self->call);
    Py_DECREF(self->signature);
    Py_DECREF(self->stream);
    Py_XDECREF(self->event);
    Py_TYPE(self)->tp_free(self);
}

#define MEMBER(name, type, flags) {#name, type, offsetof(Launch, name), flags, NULL}

static PyMemberDef launch_members[] = {
    MEMBER(number, T_LONGLONG, READONLY), MEMBER(waiters, T_LONGLONG, 0),
    MEMBER(call, T_OBJECT, READONLY),     MEMBER(signature, T_OBJECT, READONLY),
    MEMBER(stream, T_OBJECT, READONLY),   MEMBER(event, T_OBJECT, READONLY),
    MEMBER(task, T_OBJECT, READONLY),     MEMBER(kept, T_OBJECT, READONLY),
    {NULL, 0, 0, 0, NULL},
};

static PyTypeObject LaunchType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "oarlock.kernels.backends.nccl._repeater.Launch",
    .tp_basicsize = sizeof(Launch),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)launch_dealloc,
    .tp_members = launch_members,
};

/* These are the constructor's arguments, in its order. */
typedef struct {
    PyObject *general, *learn, *fail, *array_type, *device, *get_device, *get_stream,
        *new_event, *record_event, *spare_events, *acquire, *release, *pending;
} Parts;

enum { PART_COUNT = sizeof(Parts) / sizeof(PyObject *) };

typedef struct {
    PyObject_HEAD
    Parts parts;
    PyObject *plans; /* By a call's key, this has the caller's code and the plan, or None. */
    PyObject *batch; /* This is NULL while the repeater is closed. */
    PyObject *add_job; /* the `append` of the batch's jobs */
    unsigned long thread;
    long long launched, limit;
} Repeater;

/* Each of these takes over the reference to its first argument, which is NULL after an error. */

static PyObject *attribute_of(PyObject *object, PyObject *name) {
    PyObject *value = object ? PyObject_GetAttr(object, name) : NULL;
    Py_XDECREF(object);
    return value;
}

static bool is_equal(PyObject *object, PyObject *expected) {
    bool equal = object && PyObject_RichCompareBool(object, expected, Py_EQ) == 1;
    Py_XDECREF(object);
    return equal;
}

static bool succeeded(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

/* Two calls have the same key if one instruction makes them with the same arguments, except that
 * their arrays need only be laid out alike. `args` is the kind, the array and then the rest. */
static PyObject *key_of(PyObject *frame, PyObject *code, PyObject *const *args, Py_ssize_t count,
                        PyObject *keywords) {
    enum { FIXED = 7 };
    Py_ssize_t others = count - 2 + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    PyObject *key = PyTuple_New(FIXED + others);
    if (!key)
        return NULL;
    PyObject *fixed[FIXED] = {
        Py_NewRef(args[0]),
        PyObject_GetAttr(args[1], names.dtype),
        PyObject_GetAttr(args[1], names.shape),
        PyObject_GetAttr(args[1], names._c_contiguous), /* `flags` would make a new object. */
        PyLong_FromVoidPtr(code), /* Hashing the code itself would be slow. */
        PyObject_GetAttr(frame, names.f_lasti),
        Py_NewRef(keywords ? keywords : Py_None),
    };
    for (Py_ssize_t index = 0; index < FIXED + others; index++)
        PyTuple_SET_ITEM(key, index,
                         index < FIXED ? fixed[index] : Py_NewRef(args[2 + index - FIXED]));
    if (PyErr_Occurred())
        Py_CLEAR(key);
    return key;
}

/* An argument of another type, such as 0.0 or a tensor, could equal one that it does not mean. */
static bool are_constants(PyObject *const *values, Py_ssize_t count) {
    for (Py_ssize_t index = 0; index < count; index++) {
        PyObject *value = values[index];
        if (!PyUnicode_CheckExact(value) && !PyLong_CheckExact(value) && !PyBool_Check(value))
            return false;
    }
    return true;
}

/* This returns a new reference to the plan or to None, or else NULL with an error. */
static PyObject *find_plan(Repeater *self, PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords) {
    PyObject *frame = (PyObject *)PyEval_GetFrame(), *plan = NULL;
    if (!frame || !are_constants(args + 2, count - 2 + (keywords ? PyTuple_GET_SIZE(keywords) : 0)))
        Py_RETURN_NONE;
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
    PyObject *key = key_of(frame, code, args, count, keywords);
    PyObject *entry = key ? PyDict_GetItemWithError(self->plans, key) : NULL;
    if (entry) {
        plan = Py_NewRef(PyTuple_GET_ITEM(entry, 1));
    } else if (!PyErr_Occurred()) {
        plan = PyObject_Vectorcall(self->parts.learn, args, (size_t)count, keywords);
        if (PyDict_GET_SIZE(self->plans) >= MAX_PLANS)
            PyDict_Clear(self->plans);
        /* The entry keeps the code alive, so that no other code can get its address. */
        entry = plan ? PyTuple_Pack(2, code, plan) : NULL;
        if (!entry || PyDict_SetItem(self->plans, key, entry) < 0)
            Py_CLEAR(plan);
        Py_XDECREF(entry);
    }
    Py_XDECREF(key);
    Py_DECREF(code);
    return plan;
}

static bool may_launch(Repeater *self) {
    return self->batch && self->thread == PyThread_get_thread_ident() &&
           self->launched < self->limit && PySet_GET_SIZE(self->parts.pending) == 0 &&
           is_equal(PyObject_GetAttr(self->batch, names.is_open), Py_True);
}

static Launch *new_launch(Repeater *self, PyObject *plan, PyObject *stream) {
    Launch *launch = (Launch *)LaunchType.tp_alloc(&LaunchType, 0);
    if (launch) {
        launch->number = self->launched + 1;
        launch->call = Py_NewRef(PyTuple_GET_ITEM(plan, PLAN_CALL));
        launch->signature = Py_NewRef(PyTuple_GET_ITEM(plan, PLAN_SIGNATURE));
        launch->stream = Py_NewRef(stream);
    }
    return launch;
}

static bool post_check(Repeater *self, Launch *launch) {
    bool posted = succeeded(PyObject_CallOneArg(self->add_job, (PyObject *)launch));
    self->launched += posted;
    return posted;
}

/* The call is method(address, address, *arguments, stream). */
static bool call_nccl(PyObject *plan, PyObject *memory, PyObject *stream) {
    PyObject *address = PyObject_GetAttr(memory, names.ptr);
    if (!address)
        return false;
    PyObject *middle = PyTuple_GET_ITEM(plan, PLAN_ARGUMENTS);
    PyObject *arguments[MAX_ARGUMENTS] = {address, address};
    size_t count = 2;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(middle) && count < MAX_ARGUMENTS - 1;
         index++)
        arguments[count++] = PyTuple_GET_ITEM(middle, index);
    arguments[count++] = stream;
    PyObject *method = PyTuple_GET_ITEM(plan, PLAN_METHOD);
    bool called = succeeded(PyObject_Vectorcall(method, arguments, count, NULL));
    Py_DECREF(address);
    return called;
}

static bool mark_queued(const Parts *parts, Launch *launch) {
    PyObject *event = PyList_GET_SIZE(parts->spare_events)
                          ? PyObject_CallMethodNoArgs(parts->spare_events, names.pop)
                          : PyObject_CallNoArgs(parts->new_event);
    if (event &&
        !succeeded(PyObject_CallFunctionObjArgs(parts->record_event, event, launch->stream, NULL)))
        Py_CLEAR(event);
    launch->event = event;
    return event != NULL;
}

static void release_lock(const Parts *parts) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    succeeded(PyObject_CallNoArgs(parts->release));
    PyErr_Restore(type, error, traceback);
}

/* The error that is set stays so, unless the backend raises a better one. */
static void report_error(const Parts *parts, PyObject *plan) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *call = PyTuple_GET_ITEM(plan, PLAN_CALL);
    if (succeeded(PyObject_CallFunctionObjArgs(parts->fail, error, call, NULL))) {
        PyErr_Restore(type, error, traceback);
        return;
    }
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
}

/* This returns true if it has made the call. After false, an error may be set. */
static bool repeat(Repeater *self, PyObject *plan, PyObject *array) {
    const Parts *parts = &self->parts;
    PyObject *memory = PyObject_GetAttr(array, names.data), *stream = NULL;
    if (memory && is_equal(PyObject_GetAttr(memory, names.device_id), parts->device) &&
        is_equal(PyObject_CallNoArgs(parts->get_device), parts->device))
        stream = attribute_of(PyObject_CallOneArg(parts->get_stream, parts->device), names.ptr);
    Launch *launch = stream ? new_launch(self, plan, stream) : NULL;
    bool made = false;
    if (launch && is_equal(PyObject_CallOneArg(parts->acquire, Py_False), Py_True)) {
        /* The GIL is held across these two, so the batch cannot close before it has the check. */
        bool posted = may_launch(self) && post_check(self, launch);
        made = posted && call_nccl(plan, memory, stream);
        release_lock(parts);
        made = made && mark_queued(parts, launch);
        if (posted && !made)
            report_error(parts, plan);
    }
    Py_XDECREF(launch);
    Py_XDECREF(stream);
    Py_XDECREF(memory);
    return made;
}

static PyObject *repeater_call(Repeater *self, PyObject *const *args, Py_ssize_t count,
                               PyObject *keywords) {
    if (count == 0)
        return PyErr_Format(PyExc_TypeError, "the kind of call is missing");
    if (self->batch && count >= 2 && (PyObject *)Py_TYPE(args[1]) == self->parts.array_type) {
        PyObject *plan = find_plan(self, args, count, keywords);
        bool made = plan && plan != Py_None && repeat(self, plan, args[1]);
        Py_XDECREF(plan);
        if (made)
            return Py_NewRef(args[1]);
        if (PyErr_Occurred())
            return NULL;
    }
    PyObject *general = PyObject_GetItem(self->parts.general, args[0]);
    PyObject *result = NULL;
    if (general)
        result = PyObject_Vectorcall(general, args + 1, (size_t)count - 1, keywords);
    Py_XDECREF(general);
    return result;
}

static PyObject *repeater_open(Repeater *self, PyObject *args) {
    PyObject *batch;
    if (!PyArg_ParseTuple(args, "OLL", &batch, &self->launched, &self->limit))
        return NULL;
    PyObject *add_job = attribute_of(PyObject_GetAttr(batch, names.jobs), names.append);
    if (!add_job)
        return NULL;
    Py_XSETREF(self->add_job, add_job);
    self->thread = PyThread_get_thread_ident();
    Py_XSETREF(self->batch, Py_NewRef(batch));
    Py_RETURN_NONE;
}

static PyObject *repeater_close(Repeater *self, PyObject *Py_UNUSED(unused)) {
    long long launched = self->batch ? self->launched : 0;
    Py_CLEAR(self->batch);
    return PyLong_FromLongLong(launched);
}

static PyObject *repeater_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *parameters[] = {"general", "learn", "fail", "array_type", "device",
                                 "get_device", "get_stream", "new_event", "record_event",
                                 "spare_events", "acquire", "release", "pending", NULL};
    Parts p;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOOOOOOOOO!OOO!", parameters, &p.general,
                                     &p.learn, &p.fail, &p.array_type, &p.device,
                                     &p.get_device, &p.get_stream, &p.new_event, &p.record_event,
                                     &PyList_Type, &p.spare_events, &p.acquire, &p.release,
                                     &PySet_Type, &p.pending))
        return NULL;
    Repeater *self = (Repeater *)type->tp_alloc(type, 0);
    if (!self || !(self->plans = PyDict_New())) {
        Py_XDECREF(self);
        return NULL;
    }
    self->parts = p;
    for (int index = 0; index < PART_COUNT; index++)
        Py_INCREF(((PyObject **)&self->parts)[index]);
    return (PyObject *)self;
}

/* A repeater needs no tp_clear, because every cycle through it also runs through Python objects. */
static int repeater_traverse(Repeater *self, visitproc visit, void *arg) {
    for (int index = 0; index < PART_COUNT; index++)
        Py_VISIT(((PyObject **)&self->parts)[index]);
    Py_VISIT(self->plans);
    Py_VISIT(self->batch);
    Py_VISIT(self->add_job);
    return 0;
}

static void repeater_dealloc(Repeater *self) {
    PyObject_GC_UnTrack(self);
    for (int index = 0; index < PART_COUNT; index++)
        Py_XDECREF(((PyObject **)&self->parts)[index]);
    Py_XDECREF(self->plans);
    Py_XDECREF(self->batch);
    Py_XDECREF(self->add_job);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"call", (PyCFunction)(void (*)(void))repeater_call, METH_FASTCALL | METH_KEYWORDS, NULL},
    {"open", (PyCFunction)repeater_open, METH_VARARGS, NULL},
    {"close", (PyCFunction)repeater_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject RepeaterType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "oarlock.kernels.backends.nccl._repeater.Repeater",
    .tp_basicsize = sizeof(Repeater),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = repeater_new,
    .tp_dealloc = (destructor)repeater_dealloc,
    .tp_traverse = (traverseproc)repeater_traverse,
    .tp_methods = methods,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_repeater", .m_size = -1};

PyMODINIT_FUNC PyInit__repeater(void) {
#define INTERN(name)                                                                           \
    if (!(names.name = PyUnicode_InternFromString(#name)))                                     \
        return NULL;
    NAMES(INTERN)
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyType_Ready(&LaunchType) < 0 || PyModule_AddType(module, &RepeaterType) < 0))
        Py_CLEAR(module);
    return module;
}
