/* The graph kernels that NumPy cannot match. formats/native/_native.pyi documents each function.
 *
 * They are plain loops that the compiler vectorizes, built once for any CPU and once for AVX2.
 */
#pragma once
#include "module.h"

#include <string.h>

#include "dispatch.h"

PyObject *run_elementwise(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *convolve_depthwise(PyObject *module, PyObject *args);

#ifdef __x86_64__
#define FOR_AVX2 __attribute__((target("avx2,fma")))
static inline bool uses_avx2(void) { return !strncmp(kernels_in_use(), "AVX", 3) && __builtin_cpu_supports("fma"); }
#else
#define FOR_AVX2
static inline bool uses_avx2(void) { return false; }
#endif

/* NumPy gives the format "f" only to aligned floats in this machine's byte order. */
static inline bool holds_floats(const Py_buffer *view) { return !strcmp(view->format, "f"); }

/* Getting the GIL back can cost more than a small tensor does. */
#define LEAST_FLOATS_WITHOUT_GIL (16 << 10)
