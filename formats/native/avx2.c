/* The kernels for AVX2 with F16C. Only the checksums need VPCLMULQDQ, so a CPU without it uses the rest. */
#ifdef __x86_64__
#define KERNEL(name) avx2_##name
#define TARGET __attribute__((target("sse4.2,pclmul,avx2,f16c,vpclmulqdq")))
#define VECTOR_BYTES 32
#define CRC_LANE_BYTES 32
#define HAS_FLOAT16 1
#include "x86.h"

TARGET INLINE Vector multiply_blocks(Vector blocks, Block factors) {
    __m256i a = (__m256i)blocks, b = _mm256_broadcastsi128_si256((__m128i)factors);
    return (Vector)(_mm256_clmulepi64_epi128(a, b, 0x00) ^ _mm256_clmulepi64_epi128(a, b, 0x11));
}

TARGET INLINE void stream(char *out, Vector vector) { _mm256_stream_si256((__m256i *)out, (__m256i)vector); }

TARGET INLINE Halves top_halves(Vector first, Vector second) {
    /* Packing interleaves the two inputs by blocks, and the permutation undoes that. */
    __m256i packed = _mm256_packus_epi32((__m256i)(first >> 16), (__m256i)(second >> 16));
    return (Halves)_mm256_permute4x64_epi64(packed, 0xD8);
}

TARGET INLINE Vector load_halves(const char *at) {
    return (Vector)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)at));
}

TARGET INLINE bool has_any_top_bit(Halves halves) { return _mm256_movemask_epi8((__m256i)halves) & 0xAAAAAAAA; }

TARGET INLINE Halves round_to_float16(Vector first, Vector second) {
    return (Halves)_mm256_set_m128i(_mm256_cvtps_ph((__m256)second, _MM_FROUND_TO_NEAREST_INT),
                                    _mm256_cvtps_ph((__m256)first, _MM_FROUND_TO_NEAREST_INT));
}

TARGET INLINE Vector load_float16(const char *at) { return (Vector)_mm256_cvtph_ps(_mm_loadu_si128((const void *)at)); }

#include "vector_checksums.h"
#include "vector_floats.h"
#endif
