/* The graph kernels that NumPy cannot match. _kernels.pyi documents those that Python calls.
 *
 * Each is written once, and compiled for every instruction set that it runs on.
 */
#pragma once
#include "module.h"

#include <string.h>

#include "core.h"

PyObject *run_elementwise(PyObject *module, PyObject *const *args, Py_ssize_t count); /* fused.c */
PyObject *convolve_depthwise(PyObject *module, PyObject *args);                       /* depthwise.c */
PyObject *multiply_matrices(PyObject *module, PyObject *args);                        /* products.c */
PyObject *resize_bilinear(PyObject *module, PyObject *args);                          /* bilinear.c */
PyObject *fingerprint_words(PyObject *module, PyObject *args);                        /* fingerprints.c */

/* tasks.c: runs task(context, 0) to task(context, count - 1) on at most `threads` threads. Call it with the GIL. */
typedef void Task(const void *context, Py_ssize_t index);
void run_tasks(Task *task, const void *context, Py_ssize_t count, int threads);
/* For a forked child, which has none of its parent's threads. */
void forget_helpers(void);

/* Gets the buffers of `arrays`, of which the first is a contiguous output. False, holding none, on an error. */
bool hold_buffers(PyObject *const *arrays, Py_buffer *views, int count);
void release_buffers(Py_buffer *views, int count);
/* Whether all hold aligned floats in this machine's byte order, and none is empty. */
bool hold_floats(const Py_buffer *views, int count);

#ifdef __x86_64__
#define FOR_AVX2 __attribute__((target("avx2,fma")))
static inline bool uses_avx2(void) {
    return !strncmp(core->kernels_in_use(), "AVX", 3) && __builtin_cpu_supports("fma");
}
#else
#define FOR_AVX2
static inline bool uses_avx2(void) { return false; }
#endif

static inline Py_ssize_t divide_up(Py_ssize_t total, Py_ssize_t part) { return (total + part - 1) / part; }
