#include "port.h"

static PyObject *segment_size(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    if (!PyArg_ParseTuple(args, "i", &size))
        return NULL;
    return PyLong_FromSize_t(size > 0 ? segment_bytes(size) : 0);
}

static PyMethodDef functions[] = {
    METHOD("segment_size", segment_size, METH_VARARGS, NULL),
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) {
    const char *limit = getenv("OARLOCK_SIMD"), *instructions = choose_instructions(limit);
    if (!instructions)
        return PyErr_Format(PyExc_ValueError, "OARLOCK_SIMD is '%s'; use portable, avx2 or avx512",
                            limit);
    PyObject *module = intern_words() ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddType(module, &PortType) < 0 ||
                   PyModule_AddType(module, &MappingType) < 0 ||
                   PyModule_AddStringConstant(module, "INSTRUCTIONS", instructions) < 0))
        Py_CLEAR(module);
    port_watch_forks();
    return module;
}
