/* The module _native. _native.pyi describes what it holds. */
#include "port.h"
#include "copy.h"
#include "wire.h"

static PyObject *segment_size(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    if (!PyArg_ParseTuple(args, "i", &size))
        return NULL;
    if (size <= 0)
        return PyLong_FromLong(0);
    return PyLong_FromSize_t(segment_bytes(size));
}

static PyObject *arenas_size(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned short size;
    if (!PyArg_ParseTuple(args, "H", &size))
        return NULL;
    return PyLong_FromSize_t(arena_file_bytes(size));
}

static PyMethodDef functions[] = {
    METHOD("segment_size", segment_size, METH_VARARGS, NULL),
    METHOD("arenas_size", arenas_size, METH_VARARGS, NULL),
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
    copy_allow_avx2(strcmp(instructions, "portable") != 0);
    if (!intern_words() || !intern_message_words())
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &PortType) < 0 ||
                   PyModule_AddType(module, &SocketPortType) < 0 ||
                   PyModule_AddType(module, &MappingType) < 0 ||
                   PyModule_AddType(module, &WireType) < 0 ||
                   PyModule_AddType(module, &MessengerType) < 0 ||
                   PyModule_AddStringConstant(module, "INSTRUCTIONS", instructions) < 0))
        Py_CLEAR(module);
    port_watch_forks();
    return module;
}
