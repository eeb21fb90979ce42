/* FarmHash's fingerprint for strings of up to 32 bytes, such as words. text/fingerprint.py has the whole hash. */
#include "op_kernels.h"

static const uint64_t K0 = 0xC3A5C85C97CB3127, K1 = 0xB492B66FBE98F273, K2 = 0x9AE16A3B2F90404F;

INLINE uint64_t word(const uint8_t *data, int size) {
    uint64_t value = 0;
    memcpy(&value, data, size);
    return value;
}

INLINE uint64_t rotate(uint64_t value, int bits) { return value >> bits | value << (64 - bits); }
INLINE uint64_t fold(uint64_t value) { return value ^ value >> 47; }
INLINE uint64_t mix(uint64_t first, uint64_t second, uint64_t factor) { return fold((second ^ fold((first ^ second) * factor)) * factor) * factor; }

/* 0 for a longer string. */
static uint64_t fingerprint(const uint8_t *data, uint64_t size) {
    uint64_t factor = K2 + 2 * size;
    if (size == 0) return K2;
    if (size > 32) return 0;
    if (size < 4) return fold((data[0] + (data[size / 2] << 8)) * K2 ^ (size + (data[size - 1] << 2)) * K0) * K2;
    if (size < 8) return mix(size + (word(data, 4) << 3), word(data + size - 4, 4), factor);
    uint64_t head = word(data, 8), tail = word(data + size - 8, 8);
    if (size <= 16) return mix(rotate(tail, 37) * factor + head + K2, (rotate(head + K2, 25) + tail) * factor, factor);
    uint64_t a = head * K1, b = word(data + 8, 8), c = tail * factor, d = word(data + size - 16, 8) * K2;
    return mix(rotate(a + b, 43) + rotate(c, 30) + d, a + rotate(b + K2, 18) + c, factor);
}

PyObject *fingerprint_words(PyObject *module, PyObject *args) {
    Py_buffer out;
    PyObject *texts;
    if (!PyArg_ParseTuple(args, "w*O!", &out, &PyList_Type, &texts)) return NULL;
    for (Py_ssize_t n = 0; n < Py_MIN(PyList_GET_SIZE(texts), out.len / 8); n++) {
        PyObject *text = PyList_GET_ITEM(texts, n);
        uint64_t value = PyBytes_Check(text) ? fingerprint((const uint8_t *)PyBytes_AS_STRING(text), PyBytes_GET_SIZE(text)) : 0;
        memcpy((char *)out.buf + 8 * n, &value, 8);
    }
    PyBuffer_Release(&out);
    Py_RETURN_NONE;
}
