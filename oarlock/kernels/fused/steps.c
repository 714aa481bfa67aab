/* The optimizer steps as loops. They wait for memory, so wider vectors would gain little. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdbool.h>

#include "formulas.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
/* The moments of a unit that gets no gradient decay into subnormals, which are very slow. */
static unsigned flush_subnormals(void) {
    unsigned before = _mm_getcsr();
    _mm_setcsr(before | 0x8040);
    return before;
}
#define restore(before) _mm_setcsr(before)
#else
#define flush_subnormals() 0
#define restore(before) (void)(before)
#endif

enum { SCALARS = 6, ARRAYS = 4, RELEASE_GIL_FROM = 64 << 10 };

typedef void Loop(void *const *arrays, size_t bytes, const double *scalars);

#define LOOP(name, T, FORMULA, root, states)                                                   \
    static void name(void *const *arrays, size_t bytes, const double *s) {                     \
        const T rate = s[0], decay = s[1], keep = s[2];                                        \
        const T first = s[3], second = s[4], epsilon = s[5];                                   \
        T *restrict ws = arrays[0], *restrict gs = arrays[1];                                  \
        T *restrict ms = arrays[2], *restrict vs = arrays[3];                                  \
        (void)first, (void)second, (void)epsilon;                                              \
        for (size_t i = 0; i < bytes / sizeof(T); i++) {                                       \
            T w = ws[i], gradient = gs[i];                                                     \
            T m = states > 0 ? ms[i] : 0, v = states > 1 ? vs[i] : 0;                          \
            FORMULA(T, root);                                                                  \
            ws[i] = w;                                                                         \
            if (states > 0)                                                                    \
                ms[i] = m;                                                                     \
            if (states > 1)                                                                    \
                vs[i] = v;                                                                     \
        }                                                                                      \
    }

#define KINDS(EACH)                                                                            \
    EACH(sgd, SGD, 0) EACH(momentum, MOMENTUM, 1) EACH(nesterov, NESTEROV, 1) EACH(adam, ADAM, 2)
#define DEFINE(name, FORMULA, states)                                                          \
    LOOP(name##_single, float, FORMULA, sqrtf, states)                                         \
    LOOP(name##_double, double, FORMULA, sqrt, states)
#define ROW(name, FORMULA, states) {#name, 2 + states, name##_single, name##_double},

KINDS(DEFINE)
static const struct {
    const char *name;
    int arrays;
    Loop *singles, *doubles;
} STEPS[] = {KINDS(ROW)};

/* step(kind, scalars, weights, gradients, *states) */
static PyObject *step(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *kind;
    double s[SCALARS];
    PyObject *given[ARRAYS] = {NULL};
    if (!PyArg_ParseTuple(args, "s(dddddd)OO|OO", &kind, s, s + 1, s + 2, s + 3, s + 4, s + 5,
                          given, given + 1, given + 2, given + 3))
        return NULL;
    Py_buffer views[ARRAYS] = {{0}};
    void *arrays[ARRAYS] = {NULL};
    int count = 0;
    bool alike = true;
    for (; count < ARRAYS && given[count]; count++) {
        int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (count == 1 ? 0 : PyBUF_WRITABLE);
        if (PyObject_GetBuffer(given[count], &views[count], flags) < 0)
            break;
        arrays[count] = views[count].buf;
        alike &= views[count].len == views[0].len && !strcmp(views[count].format, views[0].format);
    }
    Loop *loop = NULL;
    for (size_t i = 0; !PyErr_Occurred() && alike && i < sizeof STEPS / sizeof *STEPS; i++)
        if (!strcmp(kind, STEPS[i].name) && count == STEPS[i].arrays)
            loop = !strcmp(views[0].format, "f")   ? STEPS[i].singles
                   : !strcmp(views[0].format, "d") ? STEPS[i].doubles
                                                   : NULL;
    if (loop) {
        PyThreadState *released = views[0].len >= RELEASE_GIL_FROM ? PyEval_SaveThread() : NULL;
        unsigned before = flush_subnormals();
        loop(arrays, (size_t)views[0].len, s);
        restore(before);
        if (released)
            PyEval_RestoreThread(released);
    } else if (!PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "there is no %s step for these arrays", kind);
    while (count--)
        PyBuffer_Release(&views[count]);
    return loop ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {{"step", step, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_steps", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__steps(void) { return PyModule_Create(&definition); }
