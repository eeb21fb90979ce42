/* The part of vectors.h that is the same for every width of x86 vector. */
#pragma once
#include <immintrin.h>

#define HAS_CRC(algorithm) ((algorithm) == CHECKSUM_CRC32C)
#include "vectors.h"

TARGET INLINE uint32_t add_word(int algorithm, uint32_t remainder, uint64_t word) {
    return HAS_CRC(algorithm) ? (uint32_t)_mm_crc32_u64(remainder, word)
                              : add_word_by_table(algorithm, remainder, word);
}

TARGET INLINE Block multiply_block(Block block, Block factors) {
    __m128i a = (__m128i)block, b = (__m128i)factors;
    return (Block)(_mm_clmulepi64_si128(a, b, 0x00) ^ _mm_clmulepi64_si128(a, b, 0x11));
}

TARGET INLINE void finish_streaming(void) { _mm_sfence(); }
