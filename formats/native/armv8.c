/* The kernels for 64-bit ARM: NEON, with the CRC and PMULL instructions. */
#ifdef __AARCH64EL__
#include <arm_neon.h>

#define KERNEL(name) armv8_##name
#ifdef __clang__
#define TARGET __attribute__((target("crc,aes")))
#define __crc32cd __builtin_arm_crc32cd /* Before version 16, its header hides these from a target attribute. */
#define __crc32d __builtin_arm_crc32d
#else
#include <arm_acle.h>
#define TARGET __attribute__((target("+crc+crypto")))
#endif
#define VECTOR_BYTES 16
#define CRC_LANE_BYTES 32
#define HAS_CRC(algorithm) true
#define HAS_FLOAT16 1
#include "vectors.h"

TARGET INLINE uint32_t add_word(int algorithm, uint32_t remainder, uint64_t word) {
    return algorithm == CHECKSUM_CRC32C ? __crc32cd(remainder, word) : __crc32d(remainder, word);
}

TARGET INLINE Block multiply_block(Block block, Block factors) {
    return (Block)vmull_p64(block[0], factors[0]) ^ (Block)vmull_high_p64((poly64x2_t)block, (poly64x2_t)factors);
}

TARGET INLINE Vector multiply_blocks(Vector blocks, Block factors) {
    return (Vector)multiply_block((Block)blocks, factors);
}

/* ARM cores notice runs of whole-line stores, and stream them unasked. */
TARGET INLINE void stream(char *out, Vector vector) { memcpy(out, &vector, sizeof vector); }
TARGET INLINE void finish_streaming(void) {}

TARGET INLINE Halves top_halves(Vector first, Vector second) {
    return (Halves)vuzp2q_u16((uint16x8_t)first, (uint16x8_t)second);
}

TARGET INLINE Vector load_halves(const char *at) {
    return (Vector)vmovl_u16((uint16x4_t)vld1_u8((const uint8_t *)at));
}

TARGET INLINE bool has_any_top_bit(Halves halves) { return vmaxvq_u16((uint16x8_t)halves) >= 0x8000; }

TARGET INLINE Halves round_to_float16(Vector first, Vector second) {
    return (Halves)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)first), (float32x4_t)second);
}

TARGET INLINE Vector load_float16(const char *at) {
    return (Vector)vcvt_f32_f16((float16x4_t)vld1_u8((const uint8_t *)at));
}

#include "vector_checksums.h"
#include "vector_floats.h"
#endif
