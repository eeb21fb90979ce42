/* Applies a delta's records to a buffer. formats/codecs/delta/patches.py describes them. */
#include "module.h"

#include <stdint.h>
#include <string.h>

#define POSITION_BYTES 2
#define MOST_BYTES ((int64_t)1 << 24) /* of a segment; it keeps the arithmetic far from overflow */

/* `origin` is where the segment starts in `out`, and may lie before it. Inlined, so that a constant `unit`
 * makes each copy one store. */
static inline __attribute__((always_inline)) void apply_segment(uint8_t *out, int64_t size, int64_t origin,
                                                                const uint8_t *record, int64_t count,
                                                                int64_t unit) {
    for (; count; count--, record += POSITION_BYTES + unit) {
        int64_t start = origin + (record[0] | record[1] << 8) * unit, end = start + unit;
        if (start >= 0 && end <= size) {
            memcpy(out + start, record + POSITION_BYTES, (size_t)unit);
        } else if (end > 0 && start < size) {
            int64_t low = start < 0 ? 0 : start, high = end < size ? end : size;
            memcpy(out + low, record + POSITION_BYTES + (low - start), (size_t)(high - low));
        }
    }
}

PyObject *apply_changes(PyObject *module, PyObject *args) {
    Py_buffer out, records, bounds;
    int unit, segment_units, skipped;
    if (!PyArg_ParseTuple(args, "w*y*y*iii", &out, &records, &bounds, &unit, &segment_units, &skipped))
        return NULL;
    const int64_t *bound = bounds.buf, segments = bounds.len / (int64_t)sizeof *bound - 1;
    int64_t segment_bytes = (int64_t)unit * segment_units, record_bytes = (int64_t)POSITION_BYTES + unit;
    int is_valid = unit > 0 && segment_bytes > 0 && segment_bytes <= MOST_BYTES && segments >= 0 && bound[0] >= 0;
    for (int64_t i = 0; is_valid && i < segments; i++) is_valid = bound[i] <= bound[i + 1];
    is_valid = is_valid && bound[segments] - bound[0] <= records.len / record_bytes;
    if (is_valid) {
        PyThreadState *state = PyEval_SaveThread();
        for (int64_t i = 0; i < segments; i++) {
            const uint8_t *first = (const uint8_t *)records.buf + (bound[i] - bound[0]) * record_bytes;
            int64_t origin = i * segment_bytes - skipped, count = bound[i + 1] - bound[i];
            if (unit == 2) apply_segment(out.buf, out.len, origin, first, count, 2);
            else if (unit == 4) apply_segment(out.buf, out.len, origin, first, count, 4);
            else apply_segment(out.buf, out.len, origin, first, count, unit);
        }
        PyEval_RestoreThread(state);
    } else {
        PyErr_SetString(PyExc_ValueError, "the bounds do not fit the records");
    }
    PyBuffer_Release(&out);
    PyBuffer_Release(&records);
    PyBuffer_Release(&bounds);
    return is_valid ? Py_NewRef(Py_None) : NULL;
}
