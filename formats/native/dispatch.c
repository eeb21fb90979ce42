/* Chooses the kernels when the library is loaded, and sends each call of kernels.h to them. */
#include "dispatch.h"

#include <string.h>

#include "crc.h"

#if defined(__aarch64__) && defined(__AARCH64EL__) && defined(__linux__)
#include <sys/auxv.h>
#endif

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    UpdateKernel *update;
    CopyKernel *copy;
    CastKernel *cast;
    CountKernel *count;
} Kernels;

static bool always(void) { return true; }

#if defined(__x86_64__)
#include <cpuid.h>
#define HAS __builtin_cpu_supports

static bool has_sse42(void) {
    __builtin_cpu_init();
    return HAS("sse4.2") && HAS("pclmul");
}

static bool has_avx2(void) {
    unsigned a, b, features, d; /* Older Clangs cannot ask for F16C by name. */
    return has_sse42() && HAS("avx2") && __get_cpuid(1, &a, &b, &features, &d) && features & bit_F16C;
}

static bool has_vpclmulqdq(void) { return has_avx2() && HAS("vpclmulqdq"); }
static bool has_avx512(void) { return has_vpclmulqdq() && HAS("avx512f") && HAS("avx512bw"); }
#elif defined(HWCAP_PMULL)
static bool has_armv8(void) { return getauxval(AT_HWCAP) & HWCAP_CRC32 && getauxval(AT_HWCAP) & HWCAP_PMULL; }
#endif

static const Kernels FASTEST_FIRST[] = {
#if defined(__x86_64__)
    {"AVX-512", has_avx512, avx512_update, avx512_copy, avx512_cast, avx512_count},
    {"AVX2+VPCLMULQDQ", has_vpclmulqdq, avx2_update, avx2_copy, avx2_cast, avx2_count},
    {"AVX2", has_avx2, sse42_update, sse42_copy, avx2_cast, avx2_count},
    {"SSE4.2", has_sse42, sse42_update, sse42_copy, sse42_cast, sse42_count},
#elif defined(HWCAP_PMULL)
    {"ARMv8", has_armv8, armv8_update, armv8_copy, armv8_cast, armv8_count},
#endif
    {"plain C", always, plain_update, plain_copy, plain_cast, plain_count},
};
enum { CHOICES = sizeof FASTEST_FIRST / sizeof *FASTEST_FIRST };

static const Kernels *_Atomic chosen = &FASTEST_FIRST[CHOICES - 1];

/* The self-check: an emulator, a compiler or a CPU with a fault must cost speed, and never a wrong tensor. */
static bool agrees_with_plain_c(const Kernels *kernels) {
    enum { SIZE = 4001, COUNT = SIZE / 4 };
    char data[SIZE], out[SIZE], expected[SIZE];
    uint32_t random = 1;
    for (int i = 0; i < SIZE; i++) {
        random = random * 1664525 + 1013904223;
        /* The first half holds only small floats, since vector casts leave the others to scalar code. */
        data[i] = (char)(random >> 24 & (i < SIZE / 2 && i % 2 ? 0xBF : 0xFF));
    }
    for (int algorithm = CHECKSUM_CRC32C; algorithm <= CHECKSUM_CRC32; algorithm++) {
        uint32_t remainder = plain_update(algorithm, 1, data, SIZE);
        memset(out, 0, SIZE);
        if (kernels->update(algorithm, 1, data, SIZE) != remainder) return false;
        if (kernels->copy(algorithm, 1, out, data, SIZE) != remainder || memcmp(out, data, SIZE)) return false;
    }
    for (int cast = CAST_F32_BF16; cast <= CAST_F16_F32; cast++) {
        if (kernels->cast(cast, out, data, COUNT) != plain_cast(cast, expected, data, COUNT)) return false;
        if (memcmp(out, expected, COUNT * cast_target_size(cast))) return false;
    }
    return true;
}

static bool choose(const Kernels *kernels) {
    if (!kernels->is_supported() || !agrees_with_plain_c(kernels)) return false;
    chosen = kernels;
    return true;
}

__attribute__((constructor)) static void choose_fastest(void) {
    fill_crc_tables();
    for (int i = 0; i < CHOICES && !choose(&FASTEST_FIRST[i]); i++) continue;
}

bool use_kernels(const char *name) {
    for (int i = 0; i < CHOICES; i++)
        if (!strcmp(name, FASTEST_FIRST[i].name)) return choose(&FASTEST_FIRST[i]);
    return false;
}

const char *kernels_in_use(void) { return chosen->name; }

uint32_t checksum_update(int algorithm, uint32_t sum, const void *data, size_t size) {
    return algorithm == CHECKSUM_NONE || !size ? sum : ~chosen->update(algorithm, ~sum, data, size);
}

uint32_t checksum_copy(int algorithm, uint32_t sum, void *out, const void *data, size_t size) {
    return size ? ~chosen->copy(algorithm, ~sum, out, data, size) : sum;
}

size_t cast_elements(int cast, void *out, const void *values, size_t count) {
    return cast == CAST_NONE || !count ? 0 : chosen->cast(cast, out, values, count);
}

void count_non_finite(int type, const void *values, size_t count, uint64_t *nans, uint64_t *infinities) {
    if (type != FLOAT_NONE && count) chosen->count(type, values, count, nans, infinities);
}
