/* Codes and decodes the steps of changed elements. */
#include "module.h"

#include "coding.h"
#include "crc.h"

enum { HEADER_BYTES = 4, COUNT_BITS = 20, MOST_LOW_BITS = 18, MOST_STEP_BITS = 32 };

/* Calls an inlined function with a constant for its last argument, `size`. */
#define BY_SIZE(function, ...) \
    (size == 1 ? function(__VA_ARGS__, 1) : size == 2 ? function(__VA_ARGS__, 2) : function(__VA_ARGS__, 4))

INLINE uint32_t load_element(const uint8_t *at, int size) {
    uint32_t value = 0;
    memcpy(&value, at, (size_t)size);
    return __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? __builtin_bswap32(value) : value;
}

INLINE void store_little_endian(uint8_t *at, uint64_t value, int size) {
    if (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__) value = __builtin_bswap64(value);
    memcpy(at, &value, (size_t)size);
}

INLINE uint64_t ones(int bits) { return ((uint64_t)1 << bits) - 1; }
INLINE int bit_length(uint32_t value) { return 63 - __builtin_clzll((uint64_t)value << 1 | 1); }

/* Where a segment's steps go: `count` elements, from its `skipped`th on. */
typedef struct {
    uint8_t *elements;
    uint32_t count, skipped;
} Target;

typedef struct {
    const uint8_t *fields, *unary, *end; /* `end` is the segment's */
    uint32_t count;
    int low_bits, step_bits;
} Group;

INLINE void add_step(Target target, uint32_t position, uint32_t step, int size) {
    if (__builtin_expect(position >= target.count, 0)) return;
    uint8_t *element = target.elements + (size_t)position * (size_t)size;
    store_little_endian(element, load_element(element, size) + step, size);
}

/* Returns where the group ends, or NULL.
 *
 * Each unary bit before an element's own moves it on by 2^low_bits. The ones among them should not, so `origin` takes
 * that back as it adds each gap's low bits. */
INLINE const uint8_t *add_group(Target target, Group group, int size) {
    uint32_t low_mask = (uint32_t)ones(group.low_bits), step_mask = (uint32_t)ones(group.step_bits);
    uint32_t origin = low_mask - target.skipped, at = 0;
    for (const uint8_t *unary = group.unary; unary < group.end; unary += 8, origin += 64u << group.low_bits)
        for (uint64_t word = load_little_endian((const char *)unary); word; word &= word - 1) {
            uint64_t field = load_little_endian((const char *)group.fields + at / 8) >> at % 8;
            uint32_t bit = (uint32_t)__builtin_ctzll(word), step = field & step_mask;
            origin -= ~(field >> group.step_bits) & low_mask;
            step -= step_mask & ((step >> (group.step_bits - 1)) - 1);
            add_step(target, origin + (bit << group.low_bits), step, size);
            at += (uint32_t)(group.low_bits + group.step_bits);
            if (!--group.count) return unary + bit / 8 + 1;
        }
    return NULL;
}

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2,popcnt")))
#define WIDE(name) name##8
typedef uint32_t Lanes8 __attribute__((vector_size(32), aligned(1), may_alias));
static uint32_t bits_of_byte[256][8] __attribute__((aligned(32)));

__attribute__((constructor)) static void fill_bits_of_byte(void) {
    for (int byte = 0; byte < 256; byte++)
        for (int bit = 0, count = 0; bit < 8; bit++)
            if (byte >> bit & 1) bits_of_byte[byte][count++] = (uint32_t)bit;
}

TARGET INLINE Lanes8 set_bits8(uint32_t mask) { return *(Lanes8 *)bits_of_byte[mask]; }
TARGET INLINE Lanes8 pick8(Lanes8 lanes, Lanes8 which) {
    return (Lanes8)_mm256_permutevar8x32_epi32((__m256i)lanes, (__m256i)which);
}
TARGET INLINE Lanes8 running_sums8(Lanes8 lanes) {
    lanes += (Lanes8)_mm256_slli_si256((__m256i)lanes, 4);
    lanes += (Lanes8)_mm256_slli_si256((__m256i)lanes, 8);
    return lanes + (pick8(lanes, (Lanes8){0} + 3) & (Lanes8){0, 0, 0, 0, ~0u, ~0u, ~0u, ~0u});
}
#include "coding_lanes.h"

#define LANES 16
#define TARGET __attribute__((target("avx512f,popcnt")))
#define WIDE(name) name##16
#define MOVED_UP(lanes, by) (Lanes16) _mm512_alignr_epi32((__m512i)lanes, _mm512_setzero_si512(), 16 - by)
typedef uint32_t Lanes16 __attribute__((vector_size(64), aligned(1), may_alias));

TARGET INLINE Lanes16 set_bits16(uint32_t mask) {
    __m512i numbers = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    return (Lanes16)_mm512_mask_compress_epi32(numbers, (__mmask16)mask, numbers);
}
TARGET INLINE Lanes16 pick16(Lanes16 lanes, Lanes16 which) {
    return (Lanes16)_mm512_permutexvar_epi32((__m512i)which, (__m512i)lanes);
}
TARGET INLINE Lanes16 running_sums16(Lanes16 lanes) {
    lanes += MOVED_UP(lanes, 1), lanes += MOVED_UP(lanes, 2), lanes += MOVED_UP(lanes, 4);
    return lanes + MOVED_UP(lanes, 8);
}
#include "coding_lanes.h"
#endif

static const uint8_t *add_any_group(Target target, Group group, int size) {
#ifdef __x86_64__
    const char *kernels = kernels_in_use(); /* "AVX-512", "AVX2..." or another */
    if (group.low_bits + group.step_bits < 32 && !memcmp(kernels, "AVX", 3))
        return kernels[3] == '2' ? add_group8(target, group, size) : add_group16(target, group, size);
#endif
    return BY_SIZE(add_group, target, group);
}

bool add_steps(uint8_t *out, int64_t count, int64_t origin, const uint8_t *code, int64_t code_bytes, int size) {
    int64_t first = Py_MAX(origin, 0);
    Target target = {out + first * size, (uint32_t)Py_MIN(count - first, 1 << MOST_LOW_BITS), (uint32_t)(first - origin)};
    const uint8_t *end = code + code_bytes;
    if (first > count || (size != 1 && size != 2 && size != 4)) return false;
    while (code && end - code > HEADER_BYTES) {
        uint32_t header = load_element(code, HEADER_BYTES);
        Group group = {code + HEADER_BYTES, NULL, end, header & ones(COUNT_BITS), header >> COUNT_BITS & 63,
                       header >> (COUNT_BITS + 6)};
        int64_t field_bytes = ((int64_t)group.count * (group.low_bits + group.step_bits) + 7) / 8;
        if (!group.count || group.low_bits > MOST_LOW_BITS || !group.step_bits || group.step_bits > 8 * size ||
            field_bytes >= end - group.fields)
            return false;
        group.unary = group.fields + field_bytes;
        code = add_any_group(target, group, size);
    }
    return code == end;
}

typedef struct {
    uint32_t position, step;
} Change;

/* `out` is zeros. Returns where the group ends. */
static uint8_t *code_group(uint8_t *out, const Change *changes, uint32_t count, int step_bits) {
    uint32_t mean_gap = (changes[count - 1].position + 1 - count) / count, next = 0;
    int low_bits = bit_length(mean_gap >> 1), width = low_bits + step_bits;
    store_little_endian(out, count | (uint32_t)(low_bits | step_bits << 6) << COUNT_BITS, HEADER_BYTES);
    uint8_t *field = out + HEADER_BYTES, *unary = field + ((size_t)count * (size_t)width + 7) / 8;
    uint64_t pending = 0, filled = 0, bit = 0;
    for (uint32_t i = 0; i < count; next = changes[i++].position + 1) {
        uint64_t low = (changes[i].position - next) & ones(low_bits);
        pending |= (low << step_bits | (changes[i].step & ones(step_bits))) << filled;
        store_little_endian(field, pending, 8);
        filled += (uint64_t)width;
        field += filled / 8, pending >>= filled & ~7u, filled %= 8;
    }
    for (uint32_t i = next = 0; i < count; next = changes[i++].position + 1, bit++) {
        bit += (changes[i].position - next) >> low_bits;
        unary[bit / 8] |= (uint8_t)(1 << bit % 8);
    }
    return unary + (bit + 7) / 8;
}

/* A step's bit length, and its field: itself, or one less if it is negative. */
INLINE int step_bits_of(int32_t step) { return bit_length(step < 0 ? -(uint32_t)step : (uint32_t)step); }
INLINE uint32_t field_of(int32_t step) { return (uint32_t)step - (step < 0); }

/* Lists the marked elements from `start` to `end`. The positions come first, so that the loads overlap. */
INLINE uint32_t list_changes(Change *changes, const Py_buffer *marks, const uint8_t *new, const uint8_t *old,
                             size_t start, size_t end, int size) {
    uint32_t count = 0;
    for (size_t at = start; at < end; at += 64) {
        char last[8] = {0};
        const char *bits = (const char *)marks->buf + at / 8;
        uint64_t word = end - at >= 64 ? load_little_endian(bits)
                                       : load_little_endian(memcpy(last, bits, (end - at + 7) / 8)) & ones(end - at);
        do { /* Most words have two marks or fewer, which this takes without a branch. */
            for (int i = 0; i < 2; i++, word &= word - 1) {
                changes[count].position = (uint32_t)(at - start) + __builtin_ctzll(word | (uint64_t)1 << 63);
                count += word != 0;
            }
        } while (word);
    }
    for (Change *each = changes; each < changes + count; each++) {
        size_t at = (start + each->position) * (size_t)size;
        uint32_t step = load_element(new + at, size) - load_element(old + at, size);
        each->step = (uint32_t)((int32_t)(step << (32 - 8 * size)) >> (32 - 8 * size));
    }
    return count;
}

/* At most: a step, a gap's low bits and three unary bits for each, and a header and padding for each group. */
static size_t most_code_bytes(size_t count, int size) {
    return count * (size_t)(size + 3) + MOST_STEP_BITS * (HEADER_BYTES + 2) + 8;
}

static uint8_t *code_segment(uint8_t *out, const Change *changes, uint32_t count, Change *sorted) {
    uint32_t ends[MOST_STEP_BITS + 2] = {0};
    for (uint32_t i = 0; i < count; i++) ends[step_bits_of((int32_t)changes[i].step) + 1]++;
    for (int bits = 1; bits <= MOST_STEP_BITS; bits++) ends[bits] += ends[bits - 1];
    for (uint32_t i = 0; i < count; i++) {
        int32_t step = (int32_t)changes[i].step;
        sorted[ends[step_bits_of(step)]++] = (Change){changes[i].position, field_of(step)};
    }
    for (int bits = 1; bits <= MOST_STEP_BITS; bits++)
        if (ends[bits] > ends[bits - 1]) out = code_group(out, sorted + ends[bits - 1], ends[bits] - ends[bits - 1], bits);
    return out;
}

PyObject *code_changes(PyObject *module, PyObject *args) {
    Py_buffer marks, new, old;
    int size, per_segment;
    if (!PyArg_ParseTuple(args, "y*y*y*ii", &marks, &new, &old, &size, &per_segment)) return NULL;
    bool is_valid = (size == 1 || size == 2 || size == 4) && new.len == old.len && marks.len >= (new.len / size + 7) / 8 &&
                    per_segment > 0 && per_segment % 8 == 0 && per_segment <= 1 << MOST_LOW_BITS;
    size_t total = is_valid ? (size_t)(new.len / size) : 0, step = is_valid ? (size_t)per_segment : 1;
    size_t segments = (total + step - 1) / step, room = Py_MIN(total, step) + 2, used = 0;
    PyThreadState *state = PyEval_SaveThread();
    Change *changes = PyMem_RawMalloc(2 * room * sizeof *changes);
    size_t *bounds = PyMem_RawCalloc(segments + 1, sizeof *bounds), done = 0;
    uint8_t *code = NULL;
    for (size_t capacity = 0; changes && bounds && done < segments; bounds[++done] = used) {
        size_t start = done * step, end = Py_MIN(start + step, total);
        uint32_t count = BY_SIZE(list_changes, changes, &marks, new.buf, old.buf, start, end);
        size_t most = most_code_bytes(count, size);
        if (used + most > capacity) {
            uint8_t *larger = PyMem_RawRealloc(code, capacity = 2 * (used + most));
            if (!larger) break;
            code = larger;
        }
        used = (size_t)(code_segment(memset(code + used, 0, most), changes, count, changes + room) - code);
    }
    PyEval_RestoreThread(state);
    PyObject *list = !is_valid         ? PyErr_Format(PyExc_ValueError, "the buffers do not fit one another")
                     : done < segments ? PyErr_NoMemory()
                                       : PyList_New((Py_ssize_t)segments);
    for (size_t i = 0; list && i < segments; i++) {
        PyObject *bytes = PyBytes_FromStringAndSize((char *)code + bounds[i], (Py_ssize_t)(bounds[i + 1] - bounds[i]));
        if (bytes) PyList_SET_ITEM(list, (Py_ssize_t)i, bytes);
        else Py_CLEAR(list);
    }
    PyMem_RawFree(code), PyMem_RawFree(bounds), PyMem_RawFree(changes);
    PyBuffer_Release(&marks), PyBuffer_Release(&new), PyBuffer_Release(&old);
    return list;
}
