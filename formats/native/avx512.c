/* The kernels for AVX-512 (F and BW) with VPCLMULQDQ. */
#ifdef __x86_64__
#define KERNEL(name) avx512_##name
#define TARGET __attribute__((target("sse4.2,pclmul,avx2,f16c,vpclmulqdq,avx512f,avx512bw")))
#define VECTOR_BYTES 64
#define CRC_LANE_BYTES 32
#define HAS_FLOAT16 1
#include "x86.h"

TARGET INLINE Vector multiply_blocks(Vector blocks, Block factors) {
    __m512i a = (__m512i)blocks, b = _mm512_broadcast_i32x4((__m128i)factors);
    return (Vector)(_mm512_clmulepi64_epi128(a, b, 0x00) ^ _mm512_clmulepi64_epi128(a, b, 0x11));
}

TARGET INLINE void stream(char *out, Vector vector) { _mm512_stream_si512((__m512i *)out, (__m512i)vector); }

TARGET INLINE Halves top_halves(Vector first, Vector second) {
    Halves odd = {1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31,
                  33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    return (Halves)_mm512_permutex2var_epi16((__m512i)first, (__m512i)odd, (__m512i)second);
}

TARGET INLINE Vector load_halves(const char *at) {
    return (Vector)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)at));
}

TARGET INLINE bool has_any_top_bit(Halves halves) { return _mm512_movepi16_mask((__m512i)halves); }

TARGET INLINE Halves round_to_float16(Vector first, Vector second) {
    __m256i low = _mm512_cvtps_ph((__m512)first, _MM_FROUND_TO_NEAREST_INT);
    __m256i high = _mm512_cvtps_ph((__m512)second, _MM_FROUND_TO_NEAREST_INT);
    return (Halves)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

TARGET INLINE Vector load_float16(const char *at) {
    return (Vector)_mm512_cvtph_ps(_mm256_loadu_si256((const void *)at));
}

#include "vector_checksums.h"
#include "vector_floats.h"
#endif
