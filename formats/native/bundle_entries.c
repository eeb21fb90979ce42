/* The optional fast path for bundle/entries.py, whose `scan_entries` defines the behaviour.
 *
 * It handles only entries as writers really encode them, and returns None for a block with anything else.
 */
#include "module.h"

#include <stdint.h>
#include <string.h>

enum { KIND, SHARD, OFFSET, SIZE, CHECKSUM, COLUMNS };
enum { DECLINED = -2, FAILED = -1, DONE = 0 };

typedef struct {
    const uint8_t *at, *end;
} Span;

typedef struct {
    uint64_t dtype;
    Span shape;
    int64_t row[COLUMNS];
    int has_slices;
} Entry;

static size_t span_size(Span span) { return (size_t)(span.end - span.at); }

/* At most 9 bytes, so the value is never negative as an int64. */
static int take_varint(Span *span, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 63 && span->at < span->end; shift += 7) {
        uint8_t byte = *span->at++;
        *value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) return 1;
    }
    return 0;
}

static int take_bytes(Span *span, uint64_t count, Span *taken) {
    if (count > span_size(*span)) return 0;
    taken->at = span->at;
    taken->end = span->at += count;
    return 1;
}

static int parse_entry(Span span, Entry *entry) {
    *entry = (Entry){.shape = {span.at, span.at}};
    while (span.at < span.end) {
        uint8_t tag = *span.at++;
        uint64_t number;
        Span field;
        if (tag == 0x35) {
            if (!take_bytes(&span, 4, &field)) return 0;
            const uint8_t *b = field.at;
            entry->row[CHECKSUM] = b[0] | b[1] << 8 | b[2] << 16 | (int64_t)b[3] << 24;
            continue;
        }
        if (!take_varint(&span, &number)) return 0;
        if (tag == 0x08 && number <= INT32_MAX) entry->dtype = number;
        else if (tag == 0x18 && number <= INT32_MAX) entry->row[SHARD] = (int64_t)number;
        else if (tag == 0x20) entry->row[OFFSET] = (int64_t)number;
        else if (tag == 0x28) entry->row[SIZE] = (int64_t)number;
        else if (tag == 0x12 && take_bytes(&span, number, &field)) entry->shape = field;
        else if (tag == 0x3A && take_bytes(&span, number, &field)) entry->has_slices = 1;
        else return 0;
    }
    return 1;
}

static int same_kind(const Entry *a, const Entry *b) {
    size_t size = span_size(a->shape);
    return a->dtype == b->dtype && size == span_size(b->shape) && !memcmp(a->shape.at, b->shape.at, size);
}

static int64_t intern_kind(PyObject *kinds, const Entry *entry) {
    PyObject *key = Py_BuildValue("Ky#", (unsigned long long)entry->dtype, entry->shape.at,
                                  (Py_ssize_t)span_size(entry->shape));
    PyObject *next = PyLong_FromSsize_t(PyDict_Size(kinds));
    PyObject *found = key && next ? PyDict_SetDefault(kinds, key, next) : NULL;
    int64_t kind = found ? PyLong_AsLongLong(found) : -1;
    Py_XDECREF(key);
    Py_XDECREF(next);
    return kind;
}

static int keep_value(PyObject *unusual, PyObject *name, Span value) {
    PyObject *bytes = PyBytes_FromStringAndSize((const char *)value.at, (Py_ssize_t)span_size(value));
    int status = bytes ? PyDict_SetItem(unusual, name, bytes) : FAILED;
    Py_XDECREF(bytes);
    return status;
}

static int append_row(PyObject *rows, const Entry *entry) {
    Py_ssize_t used = PyByteArray_GET_SIZE(rows);
    if (PyByteArray_Resize(rows, used + (Py_ssize_t)sizeof entry->row) < 0) return FAILED;
    memcpy(PyByteArray_AS_STRING(rows) + used, entry->row, sizeof entry->row);
    return DONE;
}

/* `key` has room for the whole block, which no key can outgrow. */
static int scan(Span block, char *key, Py_ssize_t key_budget, PyObject *kinds, PyObject *names, PyObject *rows,
                PyObject *unusual) {
    uint64_t key_size = 0, shared, unshared, value_size;
    Entry entry, previous = {.row[KIND] = -1};
    while (block.at < block.end) {
        Span suffix, value;
        if (!take_varint(&block, &shared) || !take_varint(&block, &unshared) ||
            !take_varint(&block, &value_size) || shared > key_size || !take_bytes(&block, unshared, &suffix) ||
            !take_bytes(&block, value_size, &value) || (key_budget -= (Py_ssize_t)shared) < 0)
            return DECLINED;
        memcpy(key + shared, suffix.at, unshared);
        key_size = shared + unshared;
        if (key_size) {
            if (!parse_entry(value, &entry)) return DECLINED;
            int repeats = previous.row[KIND] >= 0 && same_kind(&entry, &previous);
            entry.row[KIND] = repeats ? previous.row[KIND] : intern_kind(kinds, &entry);
            if (entry.row[KIND] < 0 || append_row(rows, &entry) < 0) return FAILED;
            previous = entry;
        }
        PyObject *name = PyUnicode_DecodeUTF8(key, (Py_ssize_t)key_size, "surrogateescape");
        int failed = !name || (key_size && PyList_Append(names, name) < 0) ||
                     ((!key_size || entry.has_slices) && keep_value(unusual, name, value) < 0);
        Py_XDECREF(name);
        if (failed) return FAILED;
    }
    return DONE;
}

PyObject *scan_entries(PyObject *module, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size, key_budget;
    PyObject *kinds, *result = NULL;
    if (!PyArg_ParseTuple(args, "y#O!n", &data, &size, &PyDict_Type, &kinds, &key_budget)) return NULL;
    PyObject *key = PyByteArray_FromStringAndSize(NULL, size + 1), *names = PyList_New(0);
    PyObject *rows = PyByteArray_FromStringAndSize(NULL, 0), *unusual = PyDict_New();
    if (key && names && rows && unusual) {
        Span block = {data, data + size};
        int status = scan(block, PyByteArray_AS_STRING(key), key_budget, kinds, names, rows, unusual);
        if (status == DONE) result = PyTuple_Pack(3, names, rows, unusual);
        if (status == DECLINED) result = Py_NewRef(Py_None);
    }
    Py_XDECREF(key);
    Py_XDECREF(names);
    Py_XDECREF(rows);
    Py_XDECREF(unusual);
    return result;
}
