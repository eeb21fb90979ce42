/* The CRCs' tables, and the joining of two checksums. */
#include "crc.h"

static const uint32_t POLYNOMIALS[] = {[CHECKSUM_CRC32C] = 0x82F63B78, [CHECKSUM_CRC32] = 0xEDB88320};

CrcTables crc_tables[CHECKSUM_CRC32 + 1];

static uint32_t times_x_to(int algorithm, uint32_t remainder, int exponent) {
    while (exponent--) remainder = remainder >> 1 ^ (remainder & 1 ? POLYNOMIALS[algorithm] : 0);
    return remainder;
}

static uint32_t multiply(int algorithm, uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = times_x_to(algorithm, b, 1)) product ^= a & X_TO_THE_0 ? b : 0;
    return product;
}

/* The remainder after `size` more zero bytes. */
static uint32_t shift(int algorithm, uint32_t remainder, uint64_t size) {
    for (; size; size &= size - 1)
        remainder = multiply(algorithm, remainder, crc_tables[algorithm].shifts[__builtin_ctzll(size)]);
    return remainder;
}

void fill_crc_tables(void) {
    for (int algorithm = CHECKSUM_CRC32C; algorithm <= CHECKSUM_CRC32; algorithm++) {
        CrcTables *tables = &crc_tables[algorithm];
        for (uint32_t byte = 0; byte < 256; byte++) tables->byte_remainders[0][byte] = times_x_to(algorithm, byte, 8);
        for (int n = 1; n < 8; n++)
            for (int byte = 0; byte < 256; byte++)
                tables->byte_remainders[n][byte] =
                    add_byte_by_table(algorithm, tables->byte_remainders[n - 1][byte], 0);
        tables->shifts[0] = times_x_to(algorithm, X_TO_THE_0, 8);
        for (int n = 1; n < 64; n++)
            tables->shifts[n] = multiply(algorithm, tables->shifts[n - 1], tables->shifts[n - 1]);
        /* A carry-less product lands 33 bits further on than its factors, so the factor is x^(8 * distance - 33).
         * The low half starts 8 bytes before the high half, and has that much further to go. */
        for (int n = 4; n <= 8; n++) {
            uint32_t high = shift(algorithm, times_x_to(algorithm, X_TO_THE_0, 7), (1u << n) - 5);
            tables->folds[n][0] = shift(algorithm, high, 8);
            tables->folds[n][1] = high;
        }
    }
}

uint32_t checksum_combine(int algorithm, uint32_t first, uint32_t second, uint64_t second_size) {
    return algorithm == CHECKSUM_NONE ? first : shift(algorithm, first, second_size) ^ second;
}
