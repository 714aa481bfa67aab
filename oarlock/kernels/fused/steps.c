/* This extension module runs the optimizer steps of formulas.h as loops over whole arrays.
 *
 * The loops are limited by the speed of memory, so they are not compiled for wider vectors too. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdbool.h>

#include "formulas.h"

/* The states of a weight that gets no gradient decay into subnormal numbers, on which x86 is very
 * slow. So during a step the processor treats subnormals as zero. Arm does the same, so that
 * replicas of a model on both kinds of processor do not drift apart. */
#if defined(__x86_64__)
#include <xmmintrin.h>

enum { FLUSH_TO_ZERO = 0x8000, SUBNORMALS_ARE_ZERO = 0x0040 };

/* Returns the previous floating-point mode, for restore_mode. */
static unsigned flush_subnormals(void) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | FLUSH_TO_ZERO | SUBNORMALS_ARE_ZERO);
    return mode;
}

static void restore_mode(unsigned mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
enum { FLUSH_TO_ZERO = 1 << 24 };

static void restore_mode(unsigned mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"((unsigned long)mode) : "memory");
}

static unsigned flush_subnormals(void) {
    unsigned long mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    restore_mode((unsigned)mode | FLUSH_TO_ZERO);
    return (unsigned)mode;
}
#else
static unsigned flush_subnormals(void) { return 0; }

static void restore_mode(unsigned mode) { (void)mode; }
#endif

/* A step gets its arrays in this order. It gets only the states that it uses. */
enum { WEIGHTS, GRADIENTS, FIRST_STATE, SECOND_STATE, MAX_ARRAYS };

enum { SCALAR_COUNT = 7 };

/* For arrays of fewer bytes than this, releasing the GIL would cost more than it gains. */
enum { RELEASE_GIL_FROM = 64 << 10 };

/* A Loop does one kind of step on arrays of one type, each of which is `bytes` long. */
typedef void Loop(void *const *arrays, size_t bytes, const double *scalars);

/* This macro defines the Loop `name`, which applies FORMULA to elements of type T. `states` is a
 * constant, so the compiler removes the tests on it. */
#define LOOP(name, T, FORMULA, root, states)                                                   \
    static void name(void *const *arrays, size_t bytes, const double *scalars) {               \
        const T rate = scalars[0], decay = scalars[1], keep = scalars[2];                      \
        const T first = scalars[3], second = scalars[4], epsilon = scalars[5], l1 = scalars[6]; \
        T *restrict ws = arrays[WEIGHTS], *restrict gs = arrays[GRADIENTS];                    \
        T *restrict ms = arrays[FIRST_STATE], *restrict vs = arrays[SECOND_STATE];             \
        (void)first, (void)second, (void)epsilon; /* Not every formula uses these. */          \
        for (size_t i = 0; i < bytes / sizeof(T); i++) {                                       \
            T w = ws[i], gradient = gs[i], m = 0, v = 0;                                       \
            if (states > 0)                                                                    \
                m = ms[i];                                                                     \
            if (states > 1)                                                                    \
                v = vs[i];                                                                     \
            FORMULA(T, root);                                                                  \
            ws[i] = w;                                                                         \
            if (states > 0)                                                                    \
                ms[i] = m;                                                                     \
            if (states > 1)                                                                    \
                vs[i] = v;                                                                     \
        }                                                                                      \
    }

LOOP(sgd_float, float, SGD, sqrtf, 0)
LOOP(sgd_double, double, SGD, sqrt, 0)
LOOP(momentum_float, float, MOMENTUM, sqrtf, 1)
LOOP(momentum_double, double, MOMENTUM, sqrt, 1)
LOOP(nesterov_float, float, NESTEROV, sqrtf, 1)
LOOP(nesterov_double, double, NESTEROV, sqrt, 1)
LOOP(adagrad_float, float, ADAGRAD, sqrtf, 1)
LOOP(adagrad_double, double, ADAGRAD, sqrt, 1)
LOOP(adam_float, float, ADAM, sqrtf, 2)
LOOP(adam_double, double, ADAM, sqrt, 2)

static const struct {
    const char *kind;
    int states;
    Loop *for_floats, *for_doubles;
} STEPS[] = {
    {"sgd", 0, sgd_float, sgd_double},
    {"momentum", 1, momentum_float, momentum_double},
    {"nesterov", 1, nesterov_float, nesterov_double},
    {"adagrad", 1, adagrad_float, adagrad_double},
    {"adam", 2, adam_float, adam_double},
};

/* Returns the loop for this kind of step on these arrays, or NULL if the arrays do not suit it. */
static Loop *find_loop(const char *kind, const Py_buffer *views, int count) {
    const char *format = views[WEIGHTS].format;
    for (int i = 1; i < count; i++)
        if (views[i].len != views[WEIGHTS].len || strcmp(views[i].format, format) != 0)
            return NULL;
    for (size_t i = 0; i < sizeof STEPS / sizeof *STEPS; i++) {
        if (strcmp(kind, STEPS[i].kind) != 0 || count != FIRST_STATE + STEPS[i].states)
            continue;
        if (strcmp(format, "f") == 0)
            return STEPS[i].for_floats;
        if (strcmp(format, "d") == 0)
            return STEPS[i].for_doubles;
    }
    return NULL;
}

/* Does the step. Returns false, with an exception set, if the arrays do not suit it. */
static bool run_step(const char *kind, const Py_buffer *views, int count, const double *scalars) {
    Loop *loop = find_loop(kind, views, count);
    if (!loop) {
        PyErr_Format(PyExc_ValueError, "there is no %s step for these arrays", kind);
        return false;
    }
    void *arrays[MAX_ARRAYS] = {NULL};
    for (int i = 0; i < count; i++)
        arrays[i] = views[i].buf;

    PyThreadState *thread = NULL;
    if (views[WEIGHTS].len >= RELEASE_GIL_FROM)
        thread = PyEval_SaveThread();
    unsigned mode = flush_subnormals();
    loop(arrays, (size_t)views[WEIGHTS].len, scalars);
    restore_mode(mode);
    if (thread)
        PyEval_RestoreThread(thread);
    return true;
}

/* Python calls this function as step(kind, scalars, weights, gradients, *states). */
static PyObject *step(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *kind;
    double scalars[SCALAR_COUNT];
    PyObject *objects[MAX_ARRAYS] = {NULL};
    if (!PyArg_ParseTuple(args, "s(ddddddd)OO|OO", &kind, &scalars[0], &scalars[1], &scalars[2],
                          &scalars[3], &scalars[4], &scalars[5], &scalars[6], &objects[WEIGHTS],
                          &objects[GRADIENTS], &objects[FIRST_STATE], &objects[SECOND_STATE]))
        return NULL;

    Py_buffer views[MAX_ARRAYS];
    int count = 0;
    bool ok = true;
    while (ok && count < MAX_ARRAYS && objects[count]) {
        int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT;
        if (count != GRADIENTS)
            flags |= PyBUF_WRITABLE;
        ok = PyObject_GetBuffer(objects[count], &views[count], flags) == 0;
        if (ok)
            count++;
    }
    if (ok)
        ok = run_step(kind, views, count, scalars);
    for (int i = 0; i < count; i++)
        PyBuffer_Release(&views[i]);
    if (!ok)
        return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"step", step, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_steps", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__steps(void) { return PyModule_Create(&definition); }
