/* The core's extension module, and Python's view of kernels.h. _native.pyi documents each function. */
#include "module.h"

#include "core.h"

/* Getting the GIL back can cost more than a short call does. */
#define LEAST_BYTES_WITHOUT_GIL (64 << 10)

static PyThreadState *release_gil_for(Py_ssize_t size) {
    return size >= LEAST_BYTES_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
}

static void take_gil_back(PyThreadState *state) {
    if (state) PyEval_RestoreThread(state);
}

static bool require(bool condition, const char *problem) {
    if (!condition) PyErr_SetString(PyExc_ValueError, problem);
    return condition;
}

static bool is_algorithm(int algorithm) {
    return require(algorithm >= CHECKSUM_NONE && algorithm <= CHECKSUM_CRC32, "no such checksum");
}

static PyObject *py_checksum_update(PyObject *module, PyObject *args) {
    int algorithm;
    Py_buffer data;
    unsigned int sum = 0;
    if (!PyArg_ParseTuple(args, "iy*|I", &algorithm, &data, &sum)) return NULL;
    bool is_valid = is_algorithm(algorithm);
    if (is_valid) {
        PyThreadState *state = release_gil_for(data.len);
        sum = checksum_update(algorithm, sum, data.buf, (size_t)data.len);
        take_gil_back(state);
    }
    PyBuffer_Release(&data);
    return is_valid ? PyLong_FromUnsignedLong(sum) : NULL;
}

static PyObject *py_checksum_parts(PyObject *module, PyObject *args) {
    int algorithm;
    Py_buffer data, ends, out;
    unsigned int sum;
    if (!PyArg_ParseTuple(args, "iy*y*w*I", &algorithm, &data, &ends, &out, &sum)) return NULL;
    const int64_t *end = ends.buf;
    Py_ssize_t count = ends.len / (Py_ssize_t)sizeof *end;
    bool is_valid = is_algorithm(algorithm) && require(out.len * 2 == ends.len, "each part needs a checksum");
    for (Py_ssize_t n = 0; is_valid && n < count; n++)
        is_valid = require((n ? end[n - 1] : 0) <= end[n] && end[n] <= data.len, "the parts are out of order");
    if (is_valid) {
        PyThreadState *state = release_gil_for(data.len);
        int64_t start = 0;
        for (Py_ssize_t n = 0; n < count; start = end[n++], sum = 0)
            ((uint32_t *)out.buf)[n] = checksum_update(algorithm, sum, (char *)data.buf + start, (size_t)(end[n] - start));
        sum = checksum_update(algorithm, sum, (char *)data.buf + start, (size_t)(data.len - start));
        take_gil_back(state);
    }
    PyBuffer_Release(&data), PyBuffer_Release(&ends), PyBuffer_Release(&out);
    return is_valid ? PyLong_FromUnsignedLong(sum) : NULL;
}

static PyObject *py_checksum_combine(PyObject *module, PyObject *args) {
    int algorithm;
    unsigned int first, second;
    unsigned long long second_size;
    if (!PyArg_ParseTuple(args, "iIIK", &algorithm, &first, &second, &second_size) || !is_algorithm(algorithm))
        return NULL;
    return PyLong_FromUnsignedLong(checksum_combine(algorithm, first, second, second_size));
}

static PyObject *py_checksum_copy(PyObject *module, PyObject *args) {
    int algorithm;
    Py_buffer out, data;
    unsigned int sum;
    if (!PyArg_ParseTuple(args, "iw*y*I", &algorithm, &out, &data, &sum)) return NULL;
    bool is_valid = is_algorithm(algorithm) && require(out.len == data.len, "the buffers differ in length");
    if (is_valid) {
        PyThreadState *state = release_gil_for(data.len);
        sum = checksum_copy(algorithm, sum, out.buf, data.buf, (size_t)data.len);
        take_gil_back(state);
    }
    PyBuffer_Release(&out);
    PyBuffer_Release(&data);
    return is_valid ? PyLong_FromUnsignedLong(sum) : NULL;
}

static PyObject *py_cast_elements(PyObject *module, PyObject *args) {
    int cast;
    Py_buffer out, values;
    if (!PyArg_ParseTuple(args, "iw*y*", &cast, &out, &values)) return NULL;
    size_t count = (size_t)values.len / cast_source_size(cast), overflows = 0;
    bool is_valid = require(cast > CAST_NONE && cast <= CAST_F16_F32, "no such cast") &&
                    require((size_t)values.len == count * cast_source_size(cast) &&
                                (size_t)out.len == count * cast_target_size(cast),
                            "the buffers differ in length");
    if (is_valid) {
        PyThreadState *state = release_gil_for(values.len);
        overflows = cast_elements(cast, out.buf, values.buf, count);
        take_gil_back(state);
    }
    PyBuffer_Release(&out);
    PyBuffer_Release(&values);
    return is_valid ? PyLong_FromSize_t(overflows) : NULL;
}

static PyObject *py_count_non_finite(PyObject *module, PyObject *args) {
    int type;
    Py_buffer values;
    uint64_t nans = 0, infinities = 0;
    if (!PyArg_ParseTuple(args, "iy*", &type, &values)) return NULL;
    bool is_valid = require(type > FLOAT_NONE && type <= FLOAT_F64, "no such float type") &&
                    require((size_t)values.len % float_size(type) == 0, "the buffer ends within a value");
    if (is_valid) {
        PyThreadState *state = release_gil_for(values.len);
        count_non_finite(type, values.buf, (size_t)values.len / float_size(type), &nans, &infinities);
        take_gil_back(state);
    }
    PyBuffer_Release(&values);
    return is_valid ? Py_BuildValue("KK", (unsigned long long)nans, (unsigned long long)infinities) : NULL;
}

static PyObject *py_kernels_in_use(PyObject *module, PyObject *unused) {
    return PyUnicode_FromString(kernels_in_use());
}

static PyObject *py_use_kernels(PyObject *module, PyObject *args) {
    const char *name;
    return PyArg_ParseTuple(args, "s", &name) ? PyBool_FromLong(use_kernels(name)) : NULL;
}

static PyMethodDef methods[] = {
    {"checksum_update", py_checksum_update, METH_VARARGS, NULL},
    {"checksum_parts", py_checksum_parts, METH_VARARGS, NULL},
    {"checksum_combine", py_checksum_combine, METH_VARARGS, NULL},
    {"checksum_copy", py_checksum_copy, METH_VARARGS, NULL},
    {"cast_elements", py_cast_elements, METH_VARARGS, NULL},
    {"count_non_finite", py_count_non_finite, METH_VARARGS, NULL},
    {"kernels_in_use", py_kernels_in_use, METH_NOARGS, NULL},
    {"use_kernels", py_use_kernels, METH_VARARGS, NULL},
    {"scan_entries", scan_entries, METH_VARARGS, NULL},
    {"write_pieces", write_pieces, METH_VARARGS, NULL},
    {"apply_changes", apply_changes, METH_VARARGS, NULL},
    {"mark_differences", mark_differences, METH_VARARGS, NULL},
    {"code_changes", code_changes, METH_VARARGS, NULL},
    {"link_patches", link_patches, METH_VARARGS, NULL},
    {"read_patched", read_patched, METH_VARARGS, NULL},
    {NULL},
};

static int export_core(PyObject *module) {
    static Core functions = {kernels_in_use,   checksum_update, checksum_copy, cast_elements,
                             count_non_finite, patch_chain_of,  rebuild,       end_rebuilding};
    PyObject *capsule = PyCapsule_New(&functions, CORE_CAPSULE, NULL);
    int status = PyModule_AddObjectRef(module, "core", capsule);
    Py_XDECREF(capsule);
    return status;
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, export_core}, LAST_SLOTS};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "formats.native._native", .m_methods = methods,
                                 .m_slots = slots};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
