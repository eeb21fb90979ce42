/* The checksum kernels, for any width of vector. See vectors.h for how an instruction set includes this.
 *
 * They work by folding: multiplied by the right power of x, a block has the same effect on the CRC as it would
 * have further on, and so can be added to the block that is there. That reduces any input to a few vectors.
 */
#pragma once
#include "vectors.h"

enum { VECTORS = 4, FOLDED_BYTES = VECTORS * VECTOR_BYTES, CRC_LANES = 3 };

TARGET INLINE Block load_block(const void *at) {
    Block block;
    memcpy(&block, at, sizeof block);
    return block;
}

/* The factors that move a block forward by `distance` bytes, which is a power of two. */
TARGET INLINE Block fold_factors(int algorithm, unsigned distance) {
    return load_block(crc_tables[algorithm].folds[__builtin_ctz(distance)]);
}

TARGET INLINE uint32_t update_serially(int algorithm, uint32_t remainder, const char *data, size_t size) {
    if (!HAS_CRC(algorithm) && size >= 32) {
        Block folded = load_block(data) ^ (Block){remainder, 0}, factors = fold_factors(algorithm, 16);
        for (data += 16, size -= 16; size >= 16; data += 16, size -= 16)
            folded = multiply_block(folded, factors) ^ load_block(data);
        remainder = add_word(algorithm, add_word(algorithm, 0, folded[0]), folded[1]);
    }
    for (; size >= 8; data += 8, size -= 8) remainder = add_word(algorithm, remainder, load_little_endian(data));
    while (size--) remainder = add_byte_by_table(algorithm, remainder, (uint8_t)*data++);
    return remainder;
}

TARGET INLINE void begin_folding(Vector *folded, uint32_t remainder, const char *data) {
    for (int v = 0; v < VECTORS; v++) folded[v] = load(data + v * VECTOR_BYTES);
    folded[0] ^= (Vector){remainder};
}

TARGET INLINE void fold(Vector *folded, Block factors, const char *data) {
    for (int v = 0; v < VECTORS; v++) folded[v] = multiply_blocks(folded[v], factors) ^ load(data + v * VECTOR_BYTES);
}

TARGET INLINE uint32_t end_folding(int algorithm, const Vector *folded) {
    Vector last = folded[0];
    for (int v = 1; v < VECTORS; v++) last = multiply_blocks(last, fold_factors(algorithm, VECTOR_BYTES)) ^ folded[v];
    return update_serially(algorithm, 0, (const char *)&last, sizeof last);
}

TARGET INLINE uint32_t multiply_remainders(int algorithm, uint32_t a, uint32_t b) {
    uint64_t product = multiply_block((Block){a, 0}, (Block){b, 0})[0] << 1;
    return add_word(algorithm, 0, product << 32) ^ (uint32_t)(product >> 32);
}

/* The factor that moves a remainder past `size` bytes. */
TARGET INLINE uint32_t shift_factor(int algorithm, size_t size) {
    uint32_t factor = X_TO_THE_0;
    for (; size; size &= size - 1)
        factor = multiply_remainders(algorithm, factor, crc_tables[algorithm].shifts[__builtin_ctzll(size)]);
    return factor;
}

/* The multiplier and the CRC instruction are separate units, so where both exist each takes a share at once: the
 * first part of the data is folded, and the rest is cut into lanes, which hide the instruction's latency. */
TARGET INLINE uint32_t update(int algorithm, uint32_t remainder, const char *data, size_t size) {
    size_t lane_step = HAS_CRC(algorithm) ? CRC_LANE_BYTES : 0, round_bytes = FOLDED_BYTES + CRC_LANES * lane_step;
    if (size < FOLDED_BYTES + round_bytes) return update_serially(algorithm, remainder, data, size);
    size_t rounds = (size - FOLDED_BYTES) / round_bytes, lane_size = rounds * lane_step;
    const char *lane = data + (rounds + 1) * FOLDED_BYTES, *rest = lane + CRC_LANES * lane_size, *end = data + size;
    Block factors = fold_factors(algorithm, FOLDED_BYTES);
    Vector folded[VECTORS];
    uint32_t lanes[CRC_LANES] = {0};
    begin_folding(folded, remainder, data);
    while (rounds--) {
        fold(folded, factors, data += FOLDED_BYTES);
        for (size_t word = 0; word < lane_step / 8; word++, lane += 8)
            for (int n = 0; n < CRC_LANES; n++)
                lanes[n] = add_word(algorithm, lanes[n], load_little_endian(lane + n * lane_size));
    }
    remainder = end_folding(algorithm, folded);
    if (lane_size) {
        uint32_t past_lane = shift_factor(algorithm, lane_size);
        for (int n = 0; n < CRC_LANES; n++) remainder = multiply_remainders(algorithm, remainder, past_lane) ^ lanes[n];
    }
    return update_serially(algorithm, remainder, rest, (size_t)(end - rest));
}

TARGET uint32_t KERNEL(update)(int algorithm, uint32_t remainder, const char *data, size_t size) {
    return algorithm == CHECKSUM_CRC32C ? update(CHECKSUM_CRC32C, remainder, data, size)
                                        : update(CHECKSUM_CRC32, remainder, data, size);
}

TARGET static uint32_t copy_through_cache(int algorithm, uint32_t remainder, char *out, const char *data, size_t size) {
    memcpy(out, data, size);
    return algorithm == CHECKSUM_NONE ? remainder : KERNEL(update)(algorithm, remainder, out, size);
}

/* An ordinary store first fetches the line that it overwrites. Streaming stores do not, and the folding is done
 * while they wait for memory. Each byte is read once, so the sum is of what was copied even if `data` changes. */
TARGET INLINE uint32_t copy(int algorithm, uint32_t remainder, char *out, const char *data, size_t size) {
    size_t done = -(uintptr_t)out % CACHE_LINE;
    if (size < done + 2 * FOLDED_BYTES) return copy_through_cache(algorithm, remainder, out, data, size);
    remainder = copy_through_cache(algorithm, remainder, out, data, done);
    Block factors = fold_factors(algorithm, FOLDED_BYTES);
    Vector folded[VECTORS];
    for (int v = 0; v < VECTORS; v++, done += VECTOR_BYTES) stream(out + done, folded[v] = load(data + done));
    folded[0] ^= (Vector){remainder};
    while (size - done >= FOLDED_BYTES)
        for (int v = 0; v < VECTORS; v++, done += VECTOR_BYTES) {
            Vector next = load(data + done);
            stream(out + done, next);
            folded[v] = multiply_blocks(folded[v], factors) ^ next;
        }
    finish_streaming();
    if (algorithm != CHECKSUM_NONE) remainder = end_folding(algorithm, folded);
    return copy_through_cache(algorithm, remainder, out + done, data + done, size - done);
}

TARGET uint32_t KERNEL(copy)(int algorithm, uint32_t remainder, char *out, const char *data, size_t size) {
    switch (algorithm) {
    case CHECKSUM_CRC32C: return copy(CHECKSUM_CRC32C, remainder, out, data, size);
    case CHECKSUM_CRC32: return copy(CHECKSUM_CRC32, remainder, out, data, size);
    default: return copy(CHECKSUM_NONE, remainder, out, data, size);
    }
}
