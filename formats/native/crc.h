/* The arithmetic that every checksum kernel shares.
 *
 * A CRC is the remainder of the data, read as a polynomial, divided by the algorithm's own polynomial. Remainders
 * are bit-reversed, as the CRC instructions have them: bit 31 is x^0.
 */
#pragma once
#include <string.h>

#include "dispatch.h"

#define X_TO_THE_0 0x80000000u

typedef struct {
    uint32_t byte_remainders[8][256]; /* [n][b]: the remainder of the byte b, followed by n zero bytes */
    uint32_t shifts[64];              /* [n]: x^(8 * 2^n), which moves a remainder past 2^n bytes */
    uint64_t folds[9][2];             /* [n]: what moves the two halves of 16 bytes forward by 2^n bytes */
} CrcTables;

/* Indexed by algorithm. Filled once, before any kernel runs. */
extern CrcTables crc_tables[CHECKSUM_CRC32 + 1];
void fill_crc_tables(void);

INLINE uint64_t load_little_endian(const char *at) {
    uint64_t word;
    memcpy(&word, at, 8);
    return __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? __builtin_bswap64(word) : word;
}

INLINE uint32_t add_byte_by_table(int algorithm, uint32_t remainder, uint8_t byte) {
    return crc_tables[algorithm].byte_remainders[0][(remainder ^ byte) & 0xFF] ^ remainder >> 8;
}

INLINE uint32_t add_word_by_table(int algorithm, uint32_t remainder, uint64_t word) {
    uint32_t result = 0;
    word ^= remainder;
    for (int n = 0; n < 8; n++) result ^= crc_tables[algorithm].byte_remainders[7 - n][word >> 8 * n & 0xFF];
    return result;
}
