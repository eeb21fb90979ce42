/* The kernels for SSE4.2 with PCLMULQDQ. */
#ifdef __x86_64__
#define KERNEL(name) sse42_##name
#define TARGET __attribute__((target("sse4.2,pclmul")))
#define VECTOR_BYTES 16
#define CRC_LANE_BYTES 32
#define HAS_FLOAT16 0
#include "x86.h"

TARGET INLINE Vector multiply_blocks(Vector blocks, Block factors) {
    return (Vector)multiply_block((Block)blocks, factors);
}

TARGET INLINE void stream(char *out, Vector vector) { _mm_stream_si128((__m128i *)out, (__m128i)vector); }

TARGET INLINE Halves top_halves(Vector first, Vector second) {
    return (Halves)_mm_packus_epi32((__m128i)(first >> 16), (__m128i)(second >> 16));
}

TARGET INLINE Vector load_halves(const char *at) {
    return (Vector)_mm_cvtepu16_epi32(_mm_loadu_si64(at));
}

TARGET INLINE bool has_any_top_bit(Halves halves) { return _mm_movemask_epi8((__m128i)halves) & 0xAAAA; }

#include "vector_checksums.h"
#include "vector_floats.h"
#endif
