/* Depthwise convolution of float32 images with their channels last. Padding is skipped, and never stored. */
#include "op_kernels.h"

#define TASK_FLOATS 4096

/* One spatial axis. `before` is the padding in front of the input. */
typedef struct {
    Py_ssize_t stride, dilation, before, size, taps, count;
} Axis;

typedef struct {
    float *out;
    const float *input, *filters;
    Py_ssize_t channels, lines, task_lines; /* `lines` counts those of all the output's images */
    Axis down, across;
} Convolution;

/* The taps of one window that fall inside the input, and the input position of the first of them. */
typedef struct {
    Py_ssize_t first, count, position;
} Taps;

INLINE Taps taps_at(const Axis *axis, Py_ssize_t index) {
    Taps taps = {0, axis->taps, index * axis->stride - axis->before};
    while (taps.count && taps.position < 0) taps = (Taps){taps.first + 1, taps.count - 1, taps.position + axis->dilation};
    while (taps.count && taps.position + (taps.count - 1) * axis->dilation >= axis->size) taps.count--;
    return taps;
}

typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));

/* Defines a function that sums one pixel's channels from `channel` on, and returns the first that it has left.
 * It takes `width` values of `Type` at a time, whose sums stay in registers. */
#define DEFINE_SUM(name, Type, width) \
    INLINE Py_ssize_t name(const Convolution *c, float *out, const float *image, Taps down, Taps across, Py_ssize_t channel) { \
        Py_ssize_t channels = c->channels, step = width * sizeof(Type) / sizeof(float); \
        for (; channel + step <= channels; channel += step) { \
            Type sums[width] = {0}; \
            for (Py_ssize_t i = 0; i < down.count; i++) { \
                Py_ssize_t pixel = ((down.position + i * c->down.dilation) * c->across.size + across.position) * channels + channel; \
                Py_ssize_t tap = ((down.first + i) * c->across.taps + across.first) * channels + channel; \
                for (Py_ssize_t j = 0; j < across.count; j++, pixel += c->across.dilation * channels, tap += channels) \
                    for (int k = 0; k < width; k++) sums[k] += ((const Type *)&image[pixel])[k] * ((const Type *)&c->filters[tap])[k]; \
            } \
            for (int k = 0; k < width; k++) ((Type *)&out[channel])[k] = sums[k]; \
        } \
        return channel; \
    }

DEFINE_SUM(sum_by_64, Floats, 8)
DEFINE_SUM(sum_by_32, Floats, 4)
DEFINE_SUM(sum_by_8, Floats, 1)
DEFINE_SUM(sum_by_1, float, 1)

/* `c` is a copy, so that the compiler knows that no store to the output changes a field. */
INLINE void convolve(Convolution c, Py_ssize_t task) {
    for (Py_ssize_t line = task * c.task_lines; line < Py_MIN((task + 1) * c.task_lines, c.lines); line++) {
        const float *image = c.input + line / c.down.count * c.down.size * c.across.size * c.channels;
        float *out = c.out + line * c.across.count * c.channels;
        Taps down = taps_at(&c.down, line % c.down.count);
        for (Py_ssize_t x = 0; x < c.across.count; x++, out += c.channels) {
            Taps across = taps_at(&c.across, x);
            Py_ssize_t channel = sum_by_64(&c, out, image, down, across, 0);
            channel = sum_by_32(&c, out, image, down, across, channel);
            channel = sum_by_8(&c, out, image, down, across, channel);
            sum_by_1(&c, out, image, down, across, channel);
        }
    }
}

static void convolve_plain(const void *c, Py_ssize_t task) { convolve(*(const Convolution *)c, task); }
FOR_AVX2 static void convolve_avx2(const void *c, Py_ssize_t task) { convolve(*(const Convolution *)c, task); }

static bool run(Convolution *c, const Py_buffer *views, int threads) {
    const Py_buffer *out = &views[0], *input = &views[1], *filters = &views[2];
    if (!hold_floats(views, 3) || !PyBuffer_IsContiguous(input, 'C') || !PyBuffer_IsContiguous(filters, 'C')) return false;
    if (out->ndim != 4 || input->ndim != 4 || filters->ndim != 3 || input->shape[0] != out->shape[0]) return false;
    if (input->shape[3] != out->shape[3] || filters->shape[2] != out->shape[3]) return false;
    for (int n = 0; n < 2; n++) {
        Axis *axis = n ? &c->across : &c->down;
        axis->size = input->shape[n + 1], axis->taps = filters->shape[n], axis->count = out->shape[n + 1];
        if (axis->stride < 1 || axis->dilation < 1 || axis->before < 0) return false;
    }
    c->out = out->buf, c->input = input->buf, c->filters = filters->buf;
    c->channels = out->shape[3], c->lines = out->shape[0] * out->shape[1];
    c->task_lines = divide_up(TASK_FLOATS, c->across.count * c->channels);
    run_tasks(uses_avx2() ? convolve_avx2 : convolve_plain, c, divide_up(c->lines, c->task_lines), threads);
    return true;
}

PyObject *convolve_depthwise(PyObject *module, PyObject *args) {
    PyObject *arrays[3];
    Py_buffer views[3];
    int threads, strides[2], dilations[2], before[2]; /* ints, so that no product of two overflows */
    if (!PyArg_ParseTuple(args, "iOOO(ii)(ii)(ii)", &threads, &arrays[0], &arrays[1], &arrays[2], &strides[0], &strides[1],
                          &dilations[0], &dilations[1], &before[0], &before[1]) || !hold_buffers(arrays, views, 3))
        return NULL;
    Convolution c = {.down = {strides[0], dilations[0], before[0]}, .across = {strides[1], dilations[1], before[1]}};
    bool is_done = run(&c, views, threads);
    release_buffers(views, 3);
    return PyBool_FromLong(is_done);
}
