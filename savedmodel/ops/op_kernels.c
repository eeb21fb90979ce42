/* Adds the graph kernels to the extension module. */
#include "op_kernels.h"

static PyMethodDef methods[] = {
    {"run_elementwise", (PyCFunction)(void (*)(void))run_elementwise, METH_FASTCALL, NULL},
    {"convolve_depthwise", convolve_depthwise, METH_VARARGS, NULL},
    {NULL},
};

int add_op_kernels(PyObject *module) { return PyModule_AddFunctions(module, methods); }
