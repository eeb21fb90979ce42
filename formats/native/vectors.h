/* The vector types that the kernels are written in, and what each instruction set must supply for them.
 *
 * The file of an instruction set defines these macros, includes this header, defines the functions that it
 * declares, and then includes vector_checksums.h and vector_floats.h, which hold the algorithms.
 *
 *   KERNEL(name)          the exported name of a kernel
 *   TARGET                the attribute that allows the instructions
 *   VECTOR_BYTES          16, 32 or 64
 *   CRC_LANE_BYTES        how much each CRC instruction lane takes while four vectors are folded
 *   HAS_CRC(algorithm)    whether an instruction computes this CRC
 *   HAS_FLOAT16           whether instructions convert float16
 */
#pragma once
#include "crc.h"

enum { CACHE_LINE = 64 };

typedef uint32_t Vector __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t Halves __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t Block __attribute__((vector_size(16))); /* the unit of carry-less multiplication */

/* Extends a remainder by 8 bytes. */
TARGET INLINE uint32_t add_word(int algorithm, uint32_t remainder, uint64_t word);
/* The carry-less product of the low halves, plus that of the high halves. */
TARGET INLINE Block multiply_block(Block block, Block factors);
/* The same for each block of a vector. */
TARGET INLINE Vector multiply_blocks(Vector blocks, Block factors);
/* A store to an aligned address that bypasses the cache, and what makes such stores visible to other threads. */
TARGET INLINE void stream(char *out, Vector vector);
TARGET INLINE void finish_streaming(void);
/* The high 16 bits of each element, in order. */
TARGET INLINE Halves top_halves(Vector first, Vector second);
TARGET INLINE bool has_any_top_bit(Halves halves);
/* Reads half a vector of 16-bit elements, and extends each with zeros. */
TARGET INLINE Vector load_halves(const char *at);
#if HAS_FLOAT16
/* Rounds to nearest even. */
TARGET INLINE Halves round_to_float16(Vector first, Vector second);
/* Reads half a vector. */
TARGET INLINE Vector load_float16(const char *at);
#endif

TARGET INLINE Vector load(const char *at) {
    Vector vector;
    memcpy(&vector, at, sizeof vector);
    return vector;
}
