/* Checksums, casts and counts over raw memory, on the best instructions that this CPU has.
 *
 * Any number of threads may call these at once, without the GIL. No buffer need be aligned, but `out` must not
 * overlap the input.
 */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { CHECKSUM_NONE, CHECKSUM_CRC32C, CHECKSUM_CRC32 };

/* Extends `sum` by `data`. Sums start at 0 and are finished after every call, as zlib's are. */
uint32_t checksum_update(int algorithm, uint32_t sum, const void *data, size_t size);
/* The checksum of two parts in a row, from the checksum of each. */
uint32_t checksum_combine(int algorithm, uint32_t first, uint32_t second, uint64_t second_size);
/* `checksum_update` and a copy that bypasses the cache, in one pass. CHECKSUM_NONE only copies. */
uint32_t checksum_copy(int algorithm, uint32_t sum, void *out, const void *data, size_t size);

enum {
    CAST_NONE,
    CAST_F32_BF16,
    CAST_F32_BF16_TRUNCATE,
    CAST_F32_F16,
    CAST_F32_F16_TRUNCATE,
    CAST_BF16_F32,
    CAST_F16_F32
};

/* TensorFlow's `Cast`, bit for bit. Returns how many finite values overflowed. CAST_NONE does nothing.
 * A long output bypasses the cache. */
size_t cast_elements(int cast, void *out, const void *values, size_t count);

enum { FLOAT_NONE, FLOAT_F16, FLOAT_BF16, FLOAT_F32, FLOAT_F64 };

/* Adds to both counts. FLOAT_NONE adds nothing. */
void count_non_finite(int type, const void *values, size_t count, uint64_t *nans, uint64_t *infinities);
