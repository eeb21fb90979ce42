/* Rebuilds a range of a tensor from a delta's patches. formats/codecs/delta/patches.py describes them. */
#include "patches.h"

#include <string.h>

#include "coding.h"
#include "system_calls.h"

#define POSITION_BYTES 2
#define CHUNK_BYTES (256 << 10) /* stays in cache from its read to its last patch */
#define WINDOW_BYTES (4 << 20)  /* whose records are read together */
/* These keep the arithmetic far from overflow. */
#define MOST_BYTES ((int64_t)1 << 24) /* of a segment */
#define MOST_RECORDS ((int64_t)1 << 38)
#define MOST_CODE_BYTES (1 << 20) /* of a segment */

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

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* A patch, and its records for the range that is being rebuilt. */
struct Patch {
    Py_buffer bounds;
    long long offset, kept, nbytes;
    int descriptor, unit, segment_units;
    int is_coded;           /* then each byte of its code counts as a record */
    const uint8_t *records; /* from the segment `first_segment` on */
    int64_t first_segment;
};

/* Where the oldest bytes lie, and the patches from the oldest on. */
struct PatchChain {
    int descriptor;
    long long offset, kept;
    Py_ssize_t count;
    Patch patches[];
};

static int64_t bound(const Patch *patch, int64_t segment) { return ((const int64_t *)patch->bounds.buf)[segment]; }
static int64_t segment_count(const Patch *patch) { return patch->bounds.len / (int64_t)sizeof(int64_t) - 1; }
static int64_t segment_bytes(const Patch *patch) { return (int64_t)patch->unit * patch->segment_units; }
static int64_t record_bytes(const Patch *patch) { return patch->is_coded ? 1 : (int64_t)POSITION_BYTES + patch->unit; }

/* The first segment that starts at or after this byte. */
static int64_t segment_from(const Patch *patch, int64_t position) {
    return least(segment_count(patch), (position + segment_bytes(patch) - 1) / segment_bytes(patch));
}

static bool is_count(int64_t records) { return records >= 0 && records < MOST_RECORDS; }

/* Checks the segments that meet bytes `start` to `end`, and returns the size of their records, or -1. */
static int64_t select_segments(Patch *patch, int64_t start, int64_t end) {
    if (start < 0 || patch->unit <= 0 || segment_bytes(patch) <= 0 || segment_bytes(patch) > MOST_BYTES ||
        segment_count(patch) < 0)
        return -1;
    int64_t first = least(segment_count(patch), start / segment_bytes(patch)), stop = segment_from(patch, end);
    for (int64_t i = first; i < stop; i++)
        if (!is_count(bound(patch, i)) || bound(patch, i) > bound(patch, i + 1) ||
            bound(patch, i + 1) - bound(patch, i) > (patch->is_coded ? MOST_CODE_BYTES : patch->segment_units))
            return -1;
    if (!is_count(bound(patch, first)) || !is_count(bound(patch, segment_count(patch)))) return -1;
    patch->first_segment = first;
    return (bound(patch, stop) - bound(patch, first)) * record_bytes(patch);
}

/* `out` has the tensor's bytes from `start` on, and lies within the selected segments. */
static bool apply_patch(const Patch *patch, uint8_t *out, int64_t start, int64_t size) {
    int unit = patch->unit;
    if (patch->is_coded && (start % unit || size % unit)) return false;
    for (int64_t i = start / segment_bytes(patch), stop = segment_from(patch, start + size); i < stop; i++) {
        int64_t origin = i * segment_bytes(patch) - start, count = bound(patch, i + 1) - bound(patch, i);
        const uint8_t *first =
            patch->records + (bound(patch, i) - bound(patch, patch->first_segment)) * record_bytes(patch);
        if (patch->is_coded) {
            if (!add_steps(out, size / unit, origin / unit, first, count, unit)) return false;
        } else if (unit == 2) apply_segment(out, size, origin, first, count, 2);
        else if (unit == 4) apply_segment(out, size, origin, first, count, 4);
        else apply_segment(out, size, origin, first, count, unit);
    }
    return true;
}

PyObject *apply_changes(PyObject *module, PyObject *args) {
    Py_buffer out, records;
    Patch patch;
    int skipped;
    if (!PyArg_ParseTuple(args, "w*y*y*iipi", &out, &records, &patch.bounds, &patch.unit, &patch.segment_units,
                          &patch.is_coded, &skipped))
        return NULL;
    int64_t needed = select_segments(&patch, skipped, skipped + out.len);
    bool is_valid = needed >= 0 && needed + OVERREAD_BYTES <= records.len;
    if (is_valid) {
        PyThreadState *state = PyEval_SaveThread();
        patch.records = records.buf;
        is_valid = apply_patch(&patch, out.buf, skipped, out.len);
        PyEval_RestoreThread(state);
    }
    if (!is_valid) PyErr_SetString(PyExc_ValueError, "the records are malformed");
    PyBuffer_Release(&out);
    PyBuffer_Release(&records);
    PyBuffer_Release(&patch.bounds);
    return is_valid ? Py_NewRef(Py_None) : NULL;
}

/* Room for one window's records. Taking it from the heap each time would fault all its pages in again. */
static _Thread_local uint8_t usual_room[2 << 20];

/* Reads every patch's records for a range. They lie in `usual_room`, or else in `*allocated`. */
static bool read_records(Patch *patches, Py_ssize_t count, int64_t start, int64_t end, uint8_t **allocated) {
    int64_t total = OVERREAD_BYTES;
    PyMem_RawFree(*allocated);
    *allocated = NULL;
    for (Patch *patch = patches; patch < patches + count; patch++) {
        int64_t size = select_segments(patch, start, end);
        if (size < 0) return false;
        total += size;
    }
    uint8_t *room = total <= (int64_t)sizeof usual_room ? usual_room : (*allocated = PyMem_RawMalloc((size_t)total));
    if (!room) return false;
    for (Patch *patch = patches; patch < patches + count; patch++) {
        int64_t size = select_segments(patch, start, end);
        int64_t offset = patch->offset + bound(patch, patch->first_segment) * record_bytes(patch);
        if (!read_all(patch->descriptor, room, size, offset)) return false;
        patch->records = room;
        room += size;
    }
    return true;
}

/* The bytes that follow those kept from the base lie after the records. */
static bool read_tail(const Patch *patch, uint8_t *out, int64_t start, int64_t size) {
    int64_t low = start > patch->kept ? start : patch->kept, high = least(start + size, patch->nbytes);
    int64_t tail = patch->offset + bound(patch, segment_count(patch)) * record_bytes(patch);
    return low >= high || read_all(patch->descriptor, out + (low - start), high - low, tail + low - patch->kept);
}

static bool move_window(Rebuilding *state, const PatchChain *chain, int64_t start, int64_t end) {
    if (state->chain != chain) {
        size_t size = (size_t)chain->count * sizeof(Patch);
        end_rebuilding(state);
        if (!(state->patches = PyMem_RawMalloc(size))) return false;
        memcpy(state->patches, chain->patches, size);
    }
    bool is_read = read_records(state->patches, chain->count, start, end, &state->allocated);
    state->chain = chain, state->start = start, state->end = is_read ? end : start;
    return is_read;
}

bool rebuild(Rebuilding *state, const PatchChain *chain, char *out, int64_t size, int64_t start, int64_t until) {
    for (int64_t at = start, length; at < start + size; at += length) {
        uint8_t *chunk = (uint8_t *)out + (at - start);
        length = least(CHUNK_BYTES, start + size - at);
        bool has_records = state->chain == chain && state->start <= at && at + length <= state->end;
        if (!has_records && !move_window(state, chain, at, least(at + WINDOW_BYTES, until))) return false;
        if (!read_all(chain->descriptor, chunk, least(length, chain->kept - at), chain->offset + at)) return false;
        for (const Patch *patch = state->patches; patch < state->patches + chain->count; patch++)
            if (!apply_patch(patch, chunk, at, length) || !read_tail(patch, chunk, at, length)) return false;
    }
    return true;
}

void end_rebuilding(Rebuilding *state) {
    PyMem_RawFree(state->patches);
    PyMem_RawFree(state->allocated);
    *state = (Rebuilding){0};
}

static const char CAPSULE_NAME[] = "formats.native._native.PatchChain";

const PatchChain *patch_chain_of(PyObject *capsule) { return PyCapsule_GetPointer(capsule, CAPSULE_NAME); }

static void free_chain(PatchChain *chain) {
    while (chain->count--) PyBuffer_Release(&chain->patches[chain->count].bounds);
    PyMem_Free(chain);
}

static void free_capsule(PyObject *capsule) { free_chain(PyCapsule_GetPointer(capsule, CAPSULE_NAME)); }

PyObject *link_patches(PyObject *module, PyObject *args) {
    PyObject *list;
    long long offset, kept;
    int descriptor;
    if (!PyArg_ParseTuple(args, "iLLO!", &descriptor, &offset, &kept, &PyTuple_Type, &list)) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(list);
    PatchChain *chain = PyMem_Calloc(1, sizeof *chain + (size_t)count * sizeof(Patch));
    if (!chain) return PyErr_NoMemory();
    chain->descriptor = descriptor, chain->offset = offset, chain->kept = kept;
    for (Patch *p = chain->patches; chain->count < count; p++, chain->count++)
        if (!PyArg_Parse(PyTuple_GET_ITEM(list, chain->count), "(iLLLiipy*)", &p->descriptor, &p->offset, &p->kept,
                         &p->nbytes, &p->unit, &p->segment_units, &p->is_coded, &p->bounds))
            break;
    PyObject *capsule = chain->count == count ? PyCapsule_New(chain, CAPSULE_NAME, free_capsule) : NULL;
    if (!capsule) free_chain(chain);
    return capsule;
}

PyObject *read_patched(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Py_buffer out;
    long long start;
    if (!PyArg_ParseTuple(args, "Ow*L", &capsule, &out, &start)) return NULL;
    const PatchChain *chain = patch_chain_of(capsule);
    Rebuilding state = {0};
    PyThreadState *thread = PyEval_SaveThread();
    bool is_read = chain && rebuild(&state, chain, out.buf, out.len, start, start + out.len);
    PyEval_RestoreThread(thread);
    end_rebuilding(&state);
    PyBuffer_Release(&out);
    return chain ? PyBool_FromLong(is_read) : NULL;
}
