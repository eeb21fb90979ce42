/* The optional fast paths for checksums.py: CRC-32C alone, and in one pass with a copy.
 *
 * A function exists only on a CPU that it suits.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#ifdef __x86_64__
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define VECTORIZED __attribute__((target("sse4.2,pclmul,avx2,vpclmulqdq")))
#define LEAST_WITHOUT_GIL (64 << 10) /* getting it back can cost more than a short run does */
#define LOAD(at) _mm256_loadu_si256((const __m256i *)(at))

/* Polynomials modulo CRC-32C's are bit-reversed, as the `crc32` instruction has them. */
static uint32_t x_to_two_to[64];

VECTORIZED static uint32_t multiply(uint32_t a, uint32_t b) {
    __m128i wide = _mm_clmulepi64_si128(_mm_cvtsi32_si128((int)a), _mm_cvtsi32_si128((int)b), 0);
    uint64_t product = (uint64_t)_mm_cvtsi128_si64(wide) << 1;
    return _mm_crc32_u32(0, (uint32_t)product) ^ (uint32_t)(product >> 32);
}

VECTORIZED static uint32_t x_to(uint64_t exponent) {
    uint32_t power = 1u << 31;
    for (; exponent; exponent &= exponent - 1) power = multiply(power, x_to_two_to[__builtin_ctzll(exponent)]);
    return power;
}

VECTORIZED static inline uint64_t sum_word(uint64_t sum, const char *at) {
    uint64_t word;
    memcpy(&word, at, 8);
    return _mm_crc32_u64(sum, word);
}

VECTORIZED static uint32_t sum_serially(uint32_t sum, const char *at, size_t size) {
    for (; size >= 8; at += 8, size -= 8) sum = (uint32_t)sum_word(sum, at);
    for (; size; size--) sum = _mm_crc32_u8(sum, (uint8_t)*at++);
    return sum;
}

/* Carry-less multiplication folds any number of bytes into `FOLDED` that have the same checksum. */
enum { VECTORS = 4, FOLDED = 32 * VECTORS };
static uint32_t fold_low, fold_high;

VECTORIZED static inline __m256i fold(__m256i so_far, __m256i next) {
    __m256i factors = _mm256_set_epi64x(fold_high, fold_low, fold_high, fold_low);
    return _mm256_clmulepi64_epi128(so_far, factors, 0x00) ^ _mm256_clmulepi64_epi128(so_far, factors, 0x11) ^ next;
}

VECTORIZED static inline void begin_folding(__m256i *folded, uint32_t sum, const char *at) {
    for (int v = 0; v < VECTORS; v++) folded[v] = LOAD(at + 32 * v);
    folded[0] ^= _mm256_set_epi64x(0, 0, 0, sum);
}

VECTORIZED static inline uint32_t end_folding(const __m256i *folded) {
    char bytes[FOLDED];
    for (int v = 0; v < VECTORS; v++) _mm256_storeu_si256((__m256i *)(bytes + 32 * v), folded[v]);
    return sum_serially(0, bytes, FOLDED);
}

/* The multiplier and the `crc32` instruction are separate units, so each takes a share of the bytes at once:
 * the first part is folded, and three lanes after it hide the instruction's latency. */
enum { LANES = 3, LANE = 32, ROUND = FOLDED + LANES * LANE };

VECTORIZED static uint32_t sum_in_parallel(uint32_t sum, const char *at, size_t size) {
    if (size < FOLDED + 2 * ROUND) return sum_serially(sum, at, size);
    size_t rounds = (size - FOLDED) / ROUND, lane_size = rounds * LANE;
    const char *lane = at + (rounds + 1) * FOLDED, *rest = lane + LANES * lane_size, *end = at + size;
    __m256i folded[VECTORS];
    uint64_t sums[LANES] = {0};
    begin_folding(folded, sum, at);
    while (rounds--) {
        at += FOLDED;
        for (int v = 0; v < VECTORS; v++) folded[v] = fold(folded[v], LOAD(at + 32 * v));
        for (int word = 0; word < LANE / 8; word++, lane += 8)
            for (int n = 0; n < LANES; n++) sums[n] = sum_word(sums[n], lane + n * lane_size);
    }
    sum = end_folding(folded);
    uint32_t past_lane = x_to(8 * lane_size);
    for (int n = 0; n < LANES; n++) sum = multiply(sum, past_lane) ^ (uint32_t)sums[n];
    return sum_serially(sum, rest, (size_t)(end - rest));
}

/* An ordinary store first fetches the line that it overwrites. These do not, and the folding is done while
 * they wait for memory. */
VECTORIZED static uint32_t sum_while_streaming(uint32_t sum, const char *at, size_t size, char *out) {
    size_t done = -(uintptr_t)out % 64;
    if (size < done + FOLDED) return sum_serially(sum, memcpy(out, at, size), size);
    __m256i folded[VECTORS];
    begin_folding(folded, sum_serially(sum, at, done), at + done);
    memcpy(out, at, done += FOLDED);
    while (size - done >= FOLDED)
        for (int v = 0; v < VECTORS; v++, done += 32) {
            __m256i next = LOAD(at + done);
            _mm256_stream_si256((__m256i *)(out + done), next);
            folded[v] = fold(folded[v], next);
        }
    _mm_sfence();
    return sum_serially(end_folding(folded), memcpy(out + done, at + done, size - done), size - done);
}

static PyObject *run(Py_buffer *data, uint32_t sum, char *out) {
    size_t size = (size_t)data->len;
    PyThreadState *state = size >= LEAST_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
    sum = ~(out ? sum_while_streaming(~sum, data->buf, size, out) : sum_in_parallel(~sum, data->buf, size));
    if (state) PyEval_RestoreThread(state);
    return PyLong_FromUnsignedLong(sum);
}

static PyObject *crc32c(PyObject *module, PyObject *args) {
    Py_buffer data;
    unsigned int sum = 0;
    if (!PyArg_ParseTuple(args, "y*|I", &data, &sum)) return NULL;
    PyObject *result = run(&data, sum, NULL);
    PyBuffer_Release(&data);
    return result;
}

static PyObject *copy_with_crc32c(PyObject *module, PyObject *args) {
    Py_buffer out, data;
    unsigned int sum;
    if (!PyArg_ParseTuple(args, "w*y*I", &out, &data, &sum)) return NULL;
    PyObject *result =
        out.len == data.len ? run(&data, sum, out.buf) : PyErr_Format(PyExc_ValueError, "the buffers differ in length");
    PyBuffer_Release(&out);
    PyBuffer_Release(&data);
    return result;
}

static int add_kernels(PyObject *module) {
    static PyMethodDef copying[] = {{"copy_with_crc32c", copy_with_crc32c, METH_VARARGS, NULL}, {NULL}};
    static PyMethodDef summing[] = {{"crc32c", crc32c, METH_VARARGS, NULL}, {NULL}};
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("vpclmulqdq")) return 0;
    x_to_two_to[0] = 1u << 30;
    for (int n = 1; n < 64; n++) x_to_two_to[n] = multiply(x_to_two_to[n - 1], x_to_two_to[n - 1]);
    /* A product lies 33 bits further on than its factors, and a low half 64 bits before its high half. */
    fold_low = x_to(8 * FOLDED + 64 - 33);
    fold_high = x_to(8 * FOLDED - 33);
    if (PyModule_AddFunctions(module, copying) < 0) return -1;
    /* For AVX-512, awscrt has a kernel of its own, with vectors twice as wide. */
    return __builtin_cpu_supports("avx512f") ? 0 : PyModule_AddFunctions(module, summing);
}
#else
static int add_kernels(PyObject *module) { return 0; }
#endif

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "formats._crc32c", NULL, -1, NULL};

PyMODINIT_FUNC PyInit__crc32c(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && add_kernels(module) < 0) Py_CLEAR(module);
    return module;
}
