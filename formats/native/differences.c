/* Finds the elements in which two buffers differ, for formats/codecs/delta/comparing.py. */
#include "module.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "crc.h"
#include "kernels.h"

#define GROUP 128              /* elements that are skipped together if none differs */
#define BLOCK_BYTES (64 << 10) /* of each buffer: stays in cache from its checksum to its comparison */

#define FLAG_EACH(type)                             \
    for (size_t i = 0; i < count; i++) {            \
        type a, b;                                  \
        memcpy(&a, new + i * sizeof a, sizeof a);   \
        memcpy(&b, old + i * sizeof b, sizeof b);   \
        flags[i] = a != b;                          \
    }

/* Sets a bit for each of at most GROUP elements that differs, the first lowest. Returns how many do. */
static size_t mark_group(uint8_t *marks, const uint8_t *new, const uint8_t *old, size_t count, size_t size) {
    uint8_t flags[GROUP] = {0};
    if (size == 1) FLAG_EACH(uint8_t)
    else if (size == 2) FLAG_EACH(uint16_t)
    else if (size == 4) FLAG_EACH(uint32_t)
    else FLAG_EACH(uint64_t)
    uint64_t sums = 0;
    for (size_t i = 0; i < count; i += 8) {
        uint64_t eight = load_little_endian((const char *)flags + i);
        marks[i / 8] = (uint8_t)(eight * 0x0102040810204080 >> 56); /* gathers each byte's lowest bit */
        sums += eight;
    }
    return sums * 0x0101010101010101 >> 56; /* adds its bytes */
}

PyObject *mark_differences(PyObject *module, PyObject *args) {
    Py_buffer marks, new, old;
    int size;
    if (!PyArg_ParseTuple(args, "w*y*y*i", &marks, &new, &old, &size)) return NULL;
    bool is_valid = (size == 1 || size == 2 || size == 4 || size == 8) && new.len == old.len &&
                    new.len % size == 0 && marks.len >= (new.len / size + 7) / 8;
    size_t count = 0, step = GROUP * (size_t)size, length = is_valid ? (size_t)new.len : 0;
    uint32_t new_sum = 0, old_sum = 0;
    PyThreadState *state = PyEval_SaveThread();
    for (size_t at = 0; at < length; at += step) {
        const uint8_t *a = (const uint8_t *)new.buf + at, *b = (const uint8_t *)old.buf + at;
        size_t left = length - at, block = left < BLOCK_BYTES ? left : BLOCK_BYTES, group = left < step ? left : step;
        if (at % BLOCK_BYTES == 0) {
            new_sum = checksum_update(CHECKSUM_CRC32C, new_sum, a, block);
            old_sum = checksum_update(CHECKSUM_CRC32C, old_sum, b, block);
        }
        if (memcmp(a, b, group))
            count += mark_group((uint8_t *)marks.buf + at / (size_t)size / 8, a, b, group / (size_t)size, (size_t)size);
    }
    PyEval_RestoreThread(state);
    PyBuffer_Release(&marks);
    PyBuffer_Release(&new);
    PyBuffer_Release(&old);
    if (!is_valid) return PyErr_Format(PyExc_ValueError, "the buffers do not fit one another");
    return Py_BuildValue("nII", (Py_ssize_t)count, new_sum, old_sum);
}
