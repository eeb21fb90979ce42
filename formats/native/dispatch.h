/* The kernels of each instruction set, and the choice among them. */
#pragma once
#include <stdbool.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))

/* These are the functions of kernels.h, with two differences: the `_NONE` cases never reach them (except the
 * plain copy), and a checksum is the CRC's `remainder`, which is the finished sum with its bits inverted. */
typedef uint32_t UpdateKernel(int algorithm, uint32_t remainder, const char *data, size_t size);
typedef uint32_t CopyKernel(int algorithm, uint32_t remainder, char *out, const char *data, size_t size);
typedef size_t CastKernel(int cast, char *out, const char *values, size_t count);
typedef void CountKernel(int type, const char *values, size_t count, uint64_t *nans, uint64_t *infinities);

UpdateKernel plain_update, sse42_update, avx2_update, avx512_update, armv8_update;
CopyKernel plain_copy, sse42_copy, avx2_copy, avx512_copy, armv8_copy;
CastKernel plain_cast, sse42_cast, avx2_cast, avx512_cast, armv8_cast;
CountKernel plain_count, sse42_count, avx2_count, avx512_count, armv8_count;

/* The name of the kernels in use, such as "AVX2". */
const char *kernels_in_use(void);
/* Switches every thread to the named kernels. False if this CPU lacks them, or if they fail their self-check. */
bool use_kernels(const char *name);

static inline size_t cast_source_size(int cast) { return cast >= CAST_BF16_F32 ? 2 : 4; }
static inline size_t cast_target_size(int cast) { return cast >= CAST_BF16_F32 ? 4 : 2; }
static inline size_t float_size(int type) { return type == FLOAT_F64 ? 8 : type == FLOAT_F32 ? 4 : 2; }
