/* The kernels for any CPU. The others are checked against these before they are used. */
#include "crc.h"
#include "scalar_floats.h"

uint32_t plain_update(int algorithm, uint32_t remainder, const char *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8)
        remainder = add_word_by_table(algorithm, remainder, load_little_endian(data));
    while (size--) remainder = add_byte_by_table(algorithm, remainder, (uint8_t)*data++);
    return remainder;
}

uint32_t plain_copy(int algorithm, uint32_t remainder, char *out, const char *data, size_t size) {
    memcpy(out, data, size);
    return algorithm == CHECKSUM_NONE ? remainder : plain_update(algorithm, remainder, out, size);
}

DEFINE_CAST_KERNEL(plain_cast, cast_scalars)

void plain_count(int type, const char *values, size_t count, uint64_t *nans, uint64_t *infinities) {
    count_scalars(type, values, count, nans, infinities);
}
