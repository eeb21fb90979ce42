/* Depthwise convolution of float32 images with their channels last. Padding is skipped, and never stored. */
#include "op_kernels.h"

/* One spatial axis. `before` is the padding in front of the input. */
typedef struct {
    Py_ssize_t stride, dilation, before, size, taps, count;
} Axis;

typedef struct {
    float *out;
    const float *input, *filters;
    Py_ssize_t images, channels;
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

/* Sums one pixel's channels from `channel` on, `width` at a time, and returns the first that is left.
 * `width` is a constant, so the sums stay in registers. */
INLINE Py_ssize_t sum_channels(const Convolution *c, float *out, const float *image, Taps down, Taps across, Py_ssize_t channel, int width) {
    Py_ssize_t channels = c->channels;
    for (; channel + width <= channels; channel += width) {
        float sums[32] = {0};
        for (Py_ssize_t i = 0; i < down.count; i++) {
            Py_ssize_t pixel = ((down.position + i * c->down.dilation) * c->across.size + across.position) * channels + channel;
            Py_ssize_t tap = ((down.first + i) * c->across.taps + across.first) * channels + channel;
            for (Py_ssize_t j = 0; j < across.count; j++, pixel += c->across.dilation * channels, tap += channels)
                for (int k = 0; k < width; k++) sums[k] += image[pixel + k] * c->filters[tap + k];
        }
        for (int k = 0; k < width; k++) out[channel + k] = sums[k];
    }
    return channel;
}

INLINE void convolve(const Convolution *c) {
    float *out = c->out;
    for (Py_ssize_t n = 0; n < c->images; n++) {
        const float *image = c->input + n * c->down.size * c->across.size * c->channels;
        for (Py_ssize_t y = 0; y < c->down.count; y++) {
            Taps down = taps_at(&c->down, y);
            for (Py_ssize_t x = 0; x < c->across.count; x++, out += c->channels) {
                Taps across = taps_at(&c->across, x);
                Py_ssize_t channel = sum_channels(c, out, image, down, across, 0, 32);
                channel = sum_channels(c, out, image, down, across, channel, 8);
                sum_channels(c, out, image, down, across, channel, 1);
            }
        }
    }
}

static void convolve_plain(const Convolution *c) { convolve(c); }
FOR_AVX2 static void convolve_avx2(const Convolution *c) { convolve(c); }

static bool run(Convolution *c, const Py_buffer *out, const Py_buffer *input, const Py_buffer *filters) {
    if (!holds_floats(out) || !holds_floats(input) || !holds_floats(filters) || out->ndim != 4 || input->ndim != 4 || filters->ndim != 3) return false;
    c->images = out->shape[0], c->channels = out->shape[3];
    if (input->shape[0] != c->images || input->shape[3] != c->channels || filters->shape[2] != c->channels) return false;
    for (int n = 0; n < 2; n++) {
        Axis *axis = n ? &c->across : &c->down;
        axis->size = input->shape[n + 1], axis->taps = filters->shape[n], axis->count = out->shape[n + 1];
        if (axis->stride < 1 || axis->dilation < 1 || axis->before < 0) return false;
    }
    c->out = out->buf, c->input = input->buf, c->filters = filters->buf;
    PyThreadState *state = out->len / sizeof(float) >= LEAST_FLOATS_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
    (uses_avx2() ? convolve_avx2 : convolve_plain)(c);
    if (state) PyEval_RestoreThread(state);
    return true;
}

PyObject *convolve_depthwise(PyObject *module, PyObject *args) {
    PyObject *arrays[3];
    int strides[2], dilations[2], before[2]; /* ints, so that no product of two overflows */
    if (!PyArg_ParseTuple(args, "OOO(ii)(ii)(ii)", &arrays[0], &arrays[1], &arrays[2], &strides[0], &strides[1], &dilations[0], &dilations[1], &before[0], &before[1]))
        return NULL;
    Convolution c = {.down = {strides[0], dilations[0], before[0]}, .across = {strides[1], dilations[1], before[1]}};
    Py_buffer views[3];
    int held = 0;
    while (held < 3 && !PyObject_GetBuffer(arrays[held], &views[held], (held ? PyBUF_CONTIG_RO : PyBUF_CONTIG) | PyBUF_FORMAT)) held++;
    PyObject *result = held == 3 ? PyBool_FromLong(run(&c, &views[0], &views[1], &views[2])) : NULL;
    while (held--) PyBuffer_Release(&views[held]);
    return result;
}
