/* Bilinear resizing, which reads only the pixels that it needs, and interpolates in TensorFlow's order. */
#include "op_kernels.h"

#include <math.h>

#define TASK_ROWS 16

/* The pixels on either side of a position, as offsets in elements, and the weight of the second. */
typedef struct {
    Py_ssize_t low, high;
    float weight;
} Span;

typedef struct {
    const Py_buffer *out, *x;
    const Span *rows, *columns;
} Resizing;

static void find_spans(Span *spans, const Py_buffer *positions, Py_ssize_t size, Py_ssize_t step) {
    for (Py_ssize_t n = 0; n < positions->shape[0]; n++) {
        float at = ((const float *)positions->buf)[n];
        Py_ssize_t low = floorf(at), high = ceilf(at);
        spans[n] = (Span){Py_MAX(Py_MIN(low, size - 1), 0) * step, Py_MAX(Py_MIN(high, size - 1), 0) * step, at - low};
    }
}

/* Four neighbouring channels. */
typedef float Floats __attribute__((vector_size(16)));

INLINE Floats load(const void *x, Py_ssize_t at, int count, bool is_float) {
    Floats values = {0};
    if (is_float) return memcpy(&values, (const float *)x + at, count * sizeof(float)), values;
    int32_t word = 0;
    memcpy(&word, (const uint8_t *)x + at, count);
    typedef int32_t Words __attribute__((vector_size(16)));
    return __builtin_convertvector((Words){word, word, word, word} >> (Words){0, 8, 16, 24} & 255, Floats);
}

/* Writes `count` channels of one pixel. `top` and `bottom` are where they would lie in the rows' first pixels. */
INLINE void blend(float *out, const void *x, Py_ssize_t top, Py_ssize_t bottom, Span across, float down, int count, bool is_float) {
    Floats above = load(x, top + across.low, count, is_float), below = load(x, bottom + across.low, count, is_float);
    above += (load(x, top + across.high, count, is_float) - above) * across.weight;
    below += (load(x, bottom + across.high, count, is_float) - below) * across.weight;
    above += (below - above) * down;
    memcpy(out, &above, count * sizeof(float));
}

INLINE void resize_rows(const Resizing *r, Py_ssize_t task, bool is_float) {
    const Py_ssize_t *shape = r->out->shape, channels = shape[3], length = shape[2] * channels;
    const Py_ssize_t image_size = r->x->shape[1] * r->x->shape[2] * channels, line = r->x->shape[2] * channels;
    const void *x = r->x->buf;
    for (Py_ssize_t row = task * TASK_ROWS; row < Py_MIN((task + 1) * TASK_ROWS, shape[0] * shape[1]); row++) {
        Span down = r->rows[row % shape[1]];
        Py_ssize_t top = row / shape[1] * image_size + down.low, bottom = top - down.low + down.high;
        float *out = (float *)r->out->buf + row * length, *end = out + length;
        for (const Span *across = r->columns; out < end; out += channels, across++) {
            /* Four at a time may run on into the next pixel, which is written later, but not past either row. */
            Py_ssize_t c = 0, room = Py_MIN(end - out, line - across->high);
            for (; c < channels && c + 4 <= room; c += 4) blend(out + c, x, top + c, bottom + c, *across, down.weight, 4, is_float);
            for (; c < channels; c++) blend(out + c, x, top + c, bottom + c, *across, down.weight, 1, is_float);
        }
    }
}

/* Without "fma", which would round differently. */
#ifdef __x86_64__
__attribute__((target("avx2")))
#endif
static void resize_part(const void *context, Py_ssize_t task) {
    const Resizing *r = context;
    r->x->itemsize == 1 ? resize_rows(r, task, false) : resize_rows(r, task, true);
}

static bool resize(const Py_buffer *views, int threads) {
    const Py_buffer *out = &views[0], *rows = &views[1], *columns = &views[2], *x = &views[3];
    if (!uses_avx2() || !hold_floats(views, strcmp(x->format, "B") ? 4 : 3) || !x->len || out->ndim != 4 || x->ndim != 4) return false;
    for (int n = 1; n < 4; n++)
        if (!PyBuffer_IsContiguous(&views[n], 'C') || (n < 3 && (views[n].ndim != 1 || views[n].shape[0] != out->shape[n]))) return false;
    if (out->shape[0] != x->shape[0] || out->shape[3] != x->shape[3]) return false;
    Span *spans = PyMem_New(Span, out->shape[1] + out->shape[2]);
    if (!spans) return false;
    find_spans(spans, rows, x->shape[1], x->shape[2] * x->shape[3]);
    find_spans(spans + out->shape[1], columns, x->shape[2], x->shape[3]);
    run_tasks(resize_part, &(Resizing){out, x, spans, spans + out->shape[1]}, divide_up(out->shape[0] * out->shape[1], TASK_ROWS), threads);
    PyMem_Free(spans);
    return true;
}

PyObject *resize_bilinear(PyObject *module, PyObject *args) {
    PyObject *arrays[4];
    Py_buffer views[4];
    short threads;
    if (!PyArg_ParseTuple(args, "hOOOO", &threads, &arrays[0], &arrays[1], &arrays[2], &arrays[3]) || !hold_buffers(arrays, views, 4)) return NULL;
    bool is_done = resize(views, threads);
    release_buffers(views, 4);
    return PyBool_FromLong(is_done);
}
