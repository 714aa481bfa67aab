/* The parts of a quick exit that Python cannot do, or not fast enough. See ending.py. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static bool stops_at_mark;

#ifdef __GLIBC__
static void reach_mark(int status, void *Py_UNUSED(argument)) {
    if (stops_at_mark) {
        fcloseall(); /* Unlike fflush, this does not wait for a thread that is reading stdin. */
        _exit(status);
    }
}
#endif

static PyObject *mark(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
#ifdef __GLIBC__ /* No other C library tells an exit handler the exit status. */
    on_exit(reach_mark, NULL);
#endif
    Py_RETURN_NONE;
}

static PyObject *stop_at_mark(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    stops_at_mark = true;
    Py_RETURN_NONE;
}

static PyObject *flush_streams(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
#ifdef __GLIBC__
    fcloseall();
#endif
    Py_RETURN_NONE;
}

static PyObject *unfreeze(PyObject *Py_UNUSED(module), PyObject *object) {
    if (PyObject_GC_IsTracked(object)) {
        PyObject_GC_UnTrack(object);
        PyObject_GC_Track(object);
    }
    Py_RETURN_NONE;
}

static PyObject *hide_globals(PyObject *Py_UNUSED(module), PyObject *target) {
    if (PyModule_Check(target)) {
        PyObject *empty = PyDict_New();
        if (!empty)
            return NULL;
        /* The reference to the old dictionary is leaked on purpose. */
        *(PyObject **)((char *)target + PyModule_Type.tp_dictoffset) = empty;
    }
    Py_RETURN_NONE;
}

static PyObject *acts_at_its_end(PyObject *Py_UNUSED(module), PyObject *object) {
    if (Py_TYPE(object)->tp_finalize)
        Py_RETURN_TRUE;
    return PyBool_FromLong(PyWeakref_Check(object) && ((PyWeakReference *)object)->wr_callback);
}

static int append_path(struct dl_phdr_info *library, size_t Py_UNUSED(size), void *paths) {
    PyObject *path = PyUnicode_DecodeFSDefault(library->dlpi_name);
    int result = path ? PyList_Append(paths, path) : -1;
    Py_XDECREF(path);
    return result;
}

static PyObject *libraries(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *paths = PyList_New(0);
    if (paths && dl_iterate_phdr(append_path, paths) < 0)
        Py_CLEAR(paths);
    return paths;
}

static PyMethodDef functions[] = {
    {"mark", mark, METH_NOARGS, NULL},
    {"stop_at_mark", stop_at_mark, METH_NOARGS, NULL},
    {"flush_streams", flush_streams, METH_NOARGS, NULL},
    {"unfreeze", unfreeze, METH_O, NULL},
    {"hide_globals", hide_globals, METH_O, NULL},
    {"acts_at_its_end", acts_at_its_end, METH_O, NULL},
    {"libraries", libraries, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_exit", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__exit(void) { return PyModule_Create(&definition); }
