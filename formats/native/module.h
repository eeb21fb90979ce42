/* The parts of the core that live outside module.c. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

PyObject *scan_entries(PyObject *module, PyObject *args); /* bundle_entries.c */
PyObject *write_pieces(PyObject *module, PyObject *args); /* output.c */
PyObject *apply_changes(PyObject *module, PyObject *args); /* patches.c */
PyObject *link_patches(PyObject *module, PyObject *args);  /* patches.c */
PyObject *read_patched(PyObject *module, PyObject *args);  /* patches.c */
PyObject *code_changes(PyObject *module, PyObject *args);  /* coding.c */
PyObject *mark_differences(PyObject *module, PyObject *args); /* differences.c */
