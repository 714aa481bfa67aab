/* The Messenger type, whose `send` and `recv` stand in front of Group's.
 *
 * They serve the most common message: a contiguous NumPy array of numbers, to or from one named
 * rank, that is to be waited for, while the group has no other message on its hands. They pass any
 * other call on to Group's general method, and also a recv whose message is late or does not fit.
 * That method may come back through `attempt`, which also takes other contexts, and a send that is
 * not to be waited for if it fits the buffer.
 *
 * A message that has begun and takes long is finished by the owner, which can watch over the wait.
 */
#include "wire.h"

#include <endian.h>
#include <frameobject.h>

enum {
    MOST_AXES = 64,
    LONGEST_NAME = 32,
    LONGEST_REMARK = 1100,
    SITES = 32,
};

typedef enum { X, PEER, TAG, WAIT, PARAMETER_COUNT } Parameter;

/* These are the names of the parameters of recv and of send, and then some other words. */
static PyObject *parameter_words[2][PARAMETER_COUNT], *kind_words[2];
static PyObject *dtype_word, *acquire_word, *release_word;

/* A site is a call in the user's code, and the end of the notes of the messages that it sends. */
typedef struct {
    PyObject *code, *remark;
    int instruction;
} Site;

typedef struct {
    PyObject_HEAD
    Wire *wire;
    int rank;
    PyObject *held; /* a tuple of the arguments, which the pointers here borrow from */
    PyObject *owner, *array_type, *dtype_names;
    PyObject *general[2]; /* Group's recv and send */
    PyObject *in_progress, *sends, *recvs, *stored, *readers; /* See p2p_shortcuts.InHand. */
    PyObject *directions[2]; /* those of the last recv and send, and their threads */
    unsigned long threads[2];
    Site sites[SITES];
} Messenger;

/* A message is a direct call whose arguments have been read. */
typedef struct {
    PyObject *owner, *array;
    Py_buffer view;
    long rank;
    long long tag;
    uint32_t context;
    bool any_shape, may_wait;
    Link *link;
    size_t layout_length;
    char layout[LONGEST_NAME + 2 + 8 * MOST_AXES]; /* message_notes.py describes it. */
} Message;

bool intern_message_words(void) {
    const char *names[2][PARAMETER_COUNT] = {{"x", "src", "tag", "wait"},
                                             {"x", "dst", "tag", "wait"}};
    for (int sending = 0; sending < 2; sending++)
        for (int i = 0; i < PARAMETER_COUNT; i++)
            if (!(parameter_words[sending][i] = PyUnicode_InternFromString(names[sending][i])))
                return false;
    return (kind_words[false] = PyUnicode_InternFromString("recv")) &&
           (kind_words[true] = PyUnicode_InternFromString("send")) &&
           (dtype_word = PyUnicode_InternFromString("dtype")) &&
           (acquire_word = PyUnicode_InternFromString("acquire")) &&
           (release_word = PyUnicode_InternFromString("release"));
}

/* Sort the arguments into `given`, by parameter. Return false if that is not plainly possible. */
static bool bind_arguments(bool sending, PyObject *const *args, Py_ssize_t count, PyObject *names,
                           PyObject **given) {
    if (count > WAIT)
        return false;
    for (Py_ssize_t i = 0; i < count; i++)
        given[i] = args[i];
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); i++) {
        int parameter = (int)count;
        while (parameter < PARAMETER_COUNT &&
               parameter_words[sending][parameter] != PyTuple_GET_ITEM(names, i))
            parameter++;
        if (parameter == PARAMETER_COUNT)
            return false;
        given[parameter] = args[count + i];
    }
    return given[X] && given[PEER] && (!given[WAIT] || given[WAIT] == Py_True);
}

static bool read_address(Messenger *self, PyObject *const *given, Message *message) {
    int overflow = 0;
    if (!PyLong_CheckExact(given[PEER]) || (given[TAG] && !PyLong_CheckExact(given[TAG])))
        return false;
    message->tag = given[TAG] ? PyLong_AsLongLongAndOverflow(given[TAG], &overflow) : 0;
    if (overflow)
        return false;
    message->rank = PyLong_AsLongAndOverflow(given[PEER], &overflow);
    return message->rank >= 0 && message->rank < self->wire->size && message->rank != self->rank;
}

/* Get the array's buffer, and write its layout. On failure an exception may be set. */
static bool read_array(Messenger *self, PyObject *array, bool sending, Message *message) {
    if ((PyObject *)Py_TYPE(array) != self->array_type)
        return false;
    PyObject *dtype = PyObject_GetAttr(array, dtype_word);
    PyObject *name = dtype ? PyDict_GetItemWithError(self->dtype_names, dtype) : NULL;
    Py_XDECREF(dtype);
    if (!name || !PyBytes_Check(name) || PyBytes_GET_SIZE(name) > LONGEST_NAME)
        return false;
    Py_buffer *view = &message->view;
    if (PyObject_GetBuffer(array, view, sending ? PyBUF_CONTIG_RO : PyBUF_CONTIG) < 0)
        return false;
    Py_ssize_t elements = view->len / view->itemsize;
    const Py_ssize_t *shape = message->any_shape ? &elements : view->shape;
    int axes = message->any_shape ? 1 : view->ndim;
    if (axes > MOST_AXES) {
        PyBuffer_Release(view);
        return false;
    }
    size_t length = (size_t)PyBytes_GET_SIZE(name) + 1;
    memcpy(message->layout, PyBytes_AS_STRING(name), length);
    message->layout[length++] = (char)axes;
    for (int axis = 0; axis < axes; axis++, length += 8) {
        uint64_t extent = htole64((uint64_t)shape[axis]);
        memcpy(message->layout + length, &extent, 8);
    }
    message->layout_length = length;
    message->owner = self->owner;
    message->array = array;
    return true;
}

/* Return the end of the note for the user's line, None if the thread runs no Python code, or NULL.
 * It is remembered if that line is the caller itself, and not further up the stack. */
static PyObject *find_remark(Messenger *self) {
    PyFrameObject *frame = PyEval_GetFrame();
    if (!frame)
        return Py_NewRef(Py_None);
#if PY_VERSION_HEX >= 0x030B0000
    int instruction = PyFrame_GetLasti(frame);
#else
    int instruction = frame->f_lasti;
#endif
    PyObject *code = (PyObject *)PyFrame_GetCode(frame);
    Py_DECREF(code); /* The frame holds it. */
    Site *site = &self->sites[((uintptr_t)code / 16 + (unsigned)instruction / 2) % SITES];
    if (site->code == code && site->instruction == instruction)
        return Py_NewRef(site->remark);
    PyObject *answer = PyObject_CallMethod(self->owner, "remark_for", "O", frame), *remark = NULL;
    int is_the_caller;
    if (!answer || !PyArg_ParseTuple(answer, "Sp", &remark, &is_the_caller)) {
        Py_XDECREF(answer);
        return NULL;
    }
    Py_INCREF(remark);
    Py_DECREF(answer);
    if (is_the_caller) {
        Site old = *site;
        *site = (Site){Py_NewRef(code), Py_NewRef(remark), instruction};
        Py_XDECREF(old.code);
        Py_XDECREF(old.remark);
    }
    return remark;
}

static PyObject *tell_of_break(void *subject, PyObject *error) {
    const Message *message = subject;
    return PyObject_CallMethod(message->owner, "break_off", "liO", message->rank,
                               (int)message->link->sending, error);
}

/* Show other threads and signal handlers that the link is in use, as Python's messages do. Python
 * has none in hand in this direction, so nobody has the lock. */
static bool claim(Messenger *self, const Link *link, PyObject *direction) {
    if (PySet_Add(self->in_progress, direction) < 0)
        return false;
    if (!link->sending)
        return PyDict_SetItem(self->readers, PyTuple_GET_ITEM(direction, 2), Py_None) == 0;
    return PyDict_SetItem(self->sends, direction, Py_None) == 0 &&
           succeeded(PyObject_CallMethodNoArgs(link->lock, acquire_word));
}

/* Undo as much of `claim` as was done. Any exception stays set. */
static void end_claim(Messenger *self, const Link *link, PyObject *direction) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PySet_Discard(self->in_progress, direction);
    if (!link->sending)
        PyDict_DelItem(self->readers, PyTuple_GET_ITEM(direction, 2));
    else if (PyDict_DelItem(self->sends, direction) == 0)
        succeeded(PyObject_CallMethodNoArgs(link->lock, release_word));
    PyErr_Restore(type, error, traceback);
}

/* Write or read the whole message. If the system refuses memory for it here, it also refuses the
 * owner, which then deals with that. */
static Outcome move(Messenger *self, Message *message, PyObject *direction, char *head,
                    size_t head_length) {
    Link *link = message->link;
    size_t done = 0, total = head_length + (size_t)message->view.len;
    struct iovec data = {message->view.buf, (size_t)message->view.len};
    Flow flow = {-1, link->sending, {{head, head_length}, data}};
    /* A send that may not wait keeps the GIL, so that no other thread can take its room. */
    bool keeps_gil = total <= QUICK_BYTES || !message->may_wait;
    if (keeps_gil && !wire_move(self->wire, link, &flow, &done, false))
        PyErr_Clear();
    if (done == total)
        return FINISHED;
    bool is_well = claim(self, link, direction);
    if (is_well && !wire_move(self->wire, link, &flow, &done, true))
        PyErr_Clear();
    if (is_well && done < total)
        is_well = succeeded(PyObject_CallMethod(self->owner, "finish", "liOLy#n", message->rank,
                                                (int)link->sending, message->array, message->tag,
                                                head, (Py_ssize_t)head_length, (Py_ssize_t)done));
    if (!is_well) {
        wire_shut(link);
        report_exception(tell_of_break, message);
    }
    end_claim(self, link, direction);
    return is_well ? FINISHED : FAILED;
}

/* This clock lags by a few milliseconds, and is much quicker to read. */
static int64_t coarse_now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static bool is_free(const Messenger *self, const Link *link) {
    if (link->is_shut || !link->direct_until)
        return false;
    if (link->sending)
        return !PyDict_GET_SIZE(self->sends);
    return !PyDict_GET_SIZE(self->recvs) && !PyDict_GET_SIZE(self->stored) &&
           !PyDict_GET_SIZE(self->readers);
}

/* Have the owner check now and then that the receiver is not lost. If it is, close the shortcut. */
static bool check_receiver(Messenger *self, const Message *message) {
    Link *link = message->link;
    if (coarse_now_ns() < link->direct_until)
        return true;
    PyObject *answer = PyObject_CallMethod(self->owner, "check_receiver", "l", message->rank);
    long long until = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    if (until >= 0 && link->direct_until)
        link->direct_until = until;
    return until >= 0;
}

static Outcome send_directly(Messenger *self, Message *message, PyObject *direction) {
    Link *link = message->link;
    PyObject *remark = check_receiver(self, message) ? find_remark(self) : NULL;
    if (!remark)
        return FAILED;
    char head[FIELDS_BYTES + sizeof(message->layout) + LONGEST_REMARK];
    size_t note_length = message->layout_length, length = (size_t)message->view.len;
    bool fits = remark != Py_None && PyBytes_GET_SIZE(remark) <= LONGEST_REMARK;
    if (fits) {
        memcpy(head + FIELDS_BYTES, message->layout, note_length);
        memcpy(head + FIELDS_BYTES + note_length, PyBytes_AS_STRING(remark),
               (size_t)PyBytes_GET_SIZE(remark));
        note_length += (size_t)PyBytes_GET_SIZE(remark);
    }
    Py_DECREF(remark);
    if (!fits || !is_free(self, link)) /* Other threads may have run while the owner did. */
        return UNFIT;
    if (!message->may_wait && !wire_has_room(self->wire, link, FIELDS_BYTES + note_length + length))
        return UNFIT;
    write_fields(head, &(Fields){message->context, message->tag, length, note_length});
    return move(self, message, direction, head, FIELDS_BYTES + note_length);
}

static Outcome recv_directly(Messenger *self, Message *message, PyObject *direction) {
    Link *link = message->link;
    char head[LONGEST_HEAD];
    Fields fields;
    if (!wire_wait(self->wire, &link, 1))
        return UNFIT;
    /* Other threads may have run. If one has dropped the group, the general method may already
     * belong to the next generation, which this call must not join. */
    if (self->wire->is_closed && !succeeded(PyObject_CallMethod(self->owner, "check_open", NULL)))
        return FAILED;
    if (!is_free(self, link) || !wire_peek(self->wire, link, head, &fields))
        return UNFIT;
    if (fields.context != message->context || fields.tag != message->tag ||
        fields.length != (uint64_t)message->view.len ||
        fields.note_length < message->layout_length ||
        memcmp(head + FIELDS_BYTES, message->layout, message->layout_length))
        return UNFIT;
    return move(self, message, direction, head, FIELDS_BYTES + fields.note_length);
}

/* Return the message's direction as p2p.py names it, or NULL. Making a tuple may start the garbage
 * collector, and with it any Python code, so this comes before the last checks. */
static PyObject *name_direction(Messenger *self, bool sending, PyObject *rank) {
    PyObject **last = &self->directions[sending];
    unsigned long thread = PyThread_get_thread_ident();
    if (!*last || PyTuple_GET_ITEM(*last, 2) != rank || self->threads[sending] != thread) {
        PyObject *direction = Py_BuildValue("kOO", thread, kind_words[sending], rank);
        Py_XSETREF(*last, direction);
        self->threads[sending] = thread;
    }
    return Py_XNewRef(*last);
}

/* Try to do a call. An exception is set only if the outcome is FAILED. */
static Outcome try_call(Messenger *self, bool sending, PyObject *const *given, Message *message) {
    if (self->wire->forks != port_forks() || !read_address(self, given, message))
        return UNFIT;
    Link *link = message->link = link_of(self->wire, message->rank, sending);
    if (!is_free(self, link))
        return UNFIT;
    if (sending && link->neighbour >= 0)
        arena_expect_send(self->wire->arena, link->neighbour);
    Outcome outcome = UNFIT;
    if (read_array(self, given[X], sending, message)) {
        PyObject *direction = name_direction(self, sending, given[PEER]);
        if (direction)
            outcome = (sending ? send_directly : recv_directly)(self, message, direction);
        Py_XDECREF(direction);
        PyBuffer_Release(&message->view);
    }
    if (outcome == UNFIT)
        PyErr_Clear(); /* The general method says better what is wrong. */
    return outcome;
}

static PyObject *call(Messenger *self, bool sending, PyObject *const *args, Py_ssize_t count,
                      PyObject *names) {
    PyObject *given[PARAMETER_COUNT] = {NULL};
    Message message;
    message.context = 0;
    message.any_shape = false;
    message.may_wait = true;
    Outcome outcome = UNFIT;
    if (bind_arguments(sending, args, count, names, given))
        outcome = try_call(self, sending, given, &message);
    if (outcome == FINISHED)
        return Py_NewRef(sending ? Py_None : message.array);
    if (outcome == FAILED)
        return NULL;
    return PyObject_Vectorcall(self->general[sending], args, (size_t)count, names);
}

static PyObject *attempt(Messenger *self, PyObject *args) {
    PyObject *given[PARAMETER_COUNT] = {NULL};
    Message message;
    int sending, any_shape, may_wait;
    if (!PyArg_ParseTuple(args, "pOOOIpp", &sending, &given[X], &given[PEER], &given[TAG],
                          &message.context, &any_shape, &may_wait))
        return NULL;
    message.any_shape = any_shape;
    message.may_wait = may_wait;
    Outcome outcome = sending || may_wait ? try_call(self, sending, given, &message) : UNFIT;
    return outcome == FAILED ? NULL : PyBool_FromLong(outcome == FINISHED);
}

static PyObject *send_array(Messenger *self, PyObject *const *args, Py_ssize_t count,
                            PyObject *names) {
    return call(self, true, args, count, names);
}

static PyObject *recv_array(Messenger *self, PyObject *const *args, Py_ssize_t count,
                            PyObject *names) {
    return call(self, false, args, count, names);
}

static PyObject *messenger_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Messenger *self = (Messenger *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->held = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "O!iOOO!OOO!O!O!O!O!", &WireType, &self->wire, &self->rank,
                          &self->owner, &self->array_type, &PyDict_Type, &self->dtype_names,
                          &self->general[true], &self->general[false], &PySet_Type,
                          &self->in_progress, &PyDict_Type, &self->sends, &PyDict_Type,
                          &self->recvs, &PyDict_Type, &self->stored, &PyDict_Type, &self->readers))
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* A messenger needs no tp_clear, because every cycle through it also runs through a dict. */
static int messenger_traverse(Messenger *self, visitproc visit, void *arg) {
    Py_VISIT(self->held);
    return 0;
}

static void messenger_dealloc(Messenger *self) {
    PyObject_GC_UnTrack(self);
    for (Site *site = self->sites; site < self->sites + SITES; site++) {
        Py_XDECREF(site->code);
        Py_XDECREF(site->remark);
    }
    Py_XDECREF(self->directions[false]);
    Py_XDECREF(self->directions[true]);
    Py_XDECREF(self->held);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    METHOD("send", send_array, METH_FASTCALL | METH_KEYWORDS,
           "send($self, x, dst, tag=0, *, wait=True)\n--\n\nSee oarlock.Group.send."),
    METHOD("recv", recv_array, METH_FASTCALL | METH_KEYWORDS,
           "recv($self, x=None, src=None, tag=0, *, wait=True)\n--\n\nSee oarlock.Group.recv."),
    METHOD("attempt", attempt, METH_VARARGS, NULL),
    {NULL, NULL, 0, NULL},
};

PyTypeObject MessengerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "oarlock.kernels.backends._native.Messenger",
    .tp_basicsize = sizeof(Messenger),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = messenger_new,
    .tp_dealloc = (destructor)messenger_dealloc,
    .tp_traverse = (traverseproc)messenger_traverse,
    .tp_methods = methods,
};
