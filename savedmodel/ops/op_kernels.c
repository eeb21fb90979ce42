/* The graph kernels' extension module, which gives them their arrays. */
#include "op_kernels.h"

#include <pthread.h>

bool hold_buffers(PyObject *const *arrays, Py_buffer *views, int count) {
    for (int n = 0; n < count; n++) {
        if (PyObject_GetBuffer(arrays[n], &views[n], n ? PyBUF_RECORDS_RO : PyBUF_CONTIG | PyBUF_FORMAT)) {
            release_buffers(views, n);
            return false;
        }
    }
    return true;
}

void release_buffers(Py_buffer *views, int count) {
    while (count--) PyBuffer_Release(&views[count]);
}

bool hold_floats(const Py_buffer *views, int count) {
    for (int n = 0; n < count; n++)
        if (strcmp(views[n].format, "f") || !views[n].len) return false; /* NumPy calls unaligned ones "=f" */
    return true;
}

static PyMethodDef methods[] = {
    {"run_elementwise", (PyCFunction)(void (*)(void))run_elementwise, METH_FASTCALL, NULL},
    {"convolve_depthwise", convolve_depthwise, METH_VARARGS, NULL},
    {"multiply_matrices", multiply_matrices, METH_VARARGS, NULL},
    {"resize_bilinear", resize_bilinear, METH_VARARGS, NULL},
    {"fingerprint_words", fingerprint_words, METH_VARARGS, NULL},
    {NULL},
};

static int watch_forks(PyObject *module) {
    return pthread_atfork(NULL, NULL, forget_helpers) ? PyErr_NoMemory(), -1 : 0;
}

const Core *core;
static PyModuleDef_Slot slots[] = {{Py_mod_exec, import_core}, {Py_mod_exec, watch_forks}, LAST_SLOTS};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "savedmodel.ops._kernels", .m_methods = methods,
                                 .m_slots = slots};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }
