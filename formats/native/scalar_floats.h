/* The rules of the casts, and the count of NaNs and infinities, one value at a time.
 *
 * The loops have no branches and are inlined, so that the compiler vectorizes them for each instruction set.
 */
#pragma once
#include <string.h>

#include "dispatch.h"

#define F32_MAGNITUDE 0x7FFFFFFF
#define F32_INFINITY 0x7F800000
#define F16_INFINITY 0x7C00
#define BF16_INFINITY 0x7F80
#define F16_DROPPED_BITS 0x1FFF          /* the part of a float32's mantissa that a float16 has no room for */
#define F16_REBIAS ((127 - 15) << 23)    /* the difference between the two exponent biases */
#define F16_LEAST_NORMAL 0x38800000      /* as a float32 */
#define F16_LEAST_OVERFLOW 0x477FF000    /* the least float32 that rounds to infinity */
#define SCALAR_BATCH ((size_t)1 << 15)   /* so that a count fits the narrowest vector lane */

typedef union {
    uint32_t bits;
    float value;
} Float32;

INLINE uint32_t pick(bool condition, uint32_t if_true, uint32_t if_false) {
    return (if_true & -(uint32_t)condition) | (if_false & ~-(uint32_t)condition);
}

/* A NaN keeps its sign and loses its payload. */
INLINE uint16_t to_bfloat16(uint32_t bits, bool truncate) {
    uint32_t rounded = truncate ? bits : bits + 0x7FFF + (bits >> 16 & 1);
    return pick((int32_t)(bits & F32_MAGNITUDE) > F32_INFINITY, (bits & 0x80000000) | 0x7FC00000, rounded) >> 16;
}

/* Truncating clears the dropped bits and then rounds as usual. A NaN turns quiet and keeps its high payload. */
INLINE uint16_t to_float16(uint32_t bits, bool truncate) {
    int32_t magnitude = bits & F32_MAGNITUDE, kept = truncate ? magnitude & ~F16_DROPPED_BITS : magnitude;
    uint32_t normal = ((uint32_t)kept - F16_REBIAS + 0xFFF + (kept >> 13 & 1)) >> 13;
    /* Adding 0.5 rounds to a multiple of 2^-24, which is the step between subnormals. */
    uint32_t subnormal = (Float32){.value = (Float32){kept}.value + 0.5f}.bits & 0x7FF;
    uint32_t half = pick(kept < F16_LEAST_NORMAL, subnormal, pick(kept < F16_LEAST_OVERFLOW, normal, F16_INFINITY));
    return pick(magnitude > F32_INFINITY, 0x7E00 | (magnitude >> 13 & 0x3FF), half) | (bits >> 16 & 0x8000);
}

INLINE uint32_t from_float16(uint16_t half) {
    int32_t magnitude = half & 0x7FFF;
    uint32_t subnormal = (Float32){.value = (float)magnitude * 0x1p-24f}.bits;
    uint32_t non_finite = magnitude << 13 | pick(magnitude > F16_INFINITY, 0x7FC00000, F32_INFINITY);
    uint32_t bits = pick(magnitude < F16_INFINITY, (magnitude << 13) + F16_REBIAS, non_finite);
    return pick(magnitude < 0x400, subnormal, bits) | (uint32_t)(half & 0x8000) << 16;
}

INLINE bool is_from_or_to_float16(int cast) {
    return cast == CAST_F32_F16 || cast == CAST_F32_F16_TRUNCATE || cast == CAST_F16_F32;
}

INLINE size_t narrow_scalars(int cast, char *restrict out, const char *restrict values, size_t count) {
    bool is_float16 = is_from_or_to_float16(cast);
    bool truncate = cast == CAST_F32_BF16_TRUNCATE || cast == CAST_F32_F16_TRUNCATE;
    size_t overflows = 0;
    for (size_t first = 0; first < count; first += SCALAR_BATCH) {
        size_t end = count - first < SCALAR_BATCH ? count : first + SCALAR_BATCH;
        uint16_t in_batch = 0;
        for (size_t i = first; i < end; i++) {
            uint32_t bits;
            memcpy(&bits, values + 4 * i, 4);
            uint16_t half = is_float16 ? to_float16(bits, truncate) : to_bfloat16(bits, truncate);
            memcpy(out + 2 * i, &half, 2);
            in_batch += ((half & 0x7FFF) == (is_float16 ? F16_INFINITY : BF16_INFINITY)) &
                        ((bits & F32_MAGNITUDE) != F32_INFINITY);
        }
        overflows += in_batch;
    }
    return overflows;
}

INLINE void widen_scalars(int cast, char *restrict out, const char *restrict values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint16_t half;
        memcpy(&half, values + 2 * i, 2);
        uint32_t bits = cast == CAST_F16_F32 ? from_float16(half) : (uint32_t)half << 16;
        memcpy(out + 4 * i, &bits, 4);
    }
}

INLINE size_t cast_scalars(int cast, char *out, const char *values, size_t count) {
    if (cast_target_size(cast) == 2) return narrow_scalars(cast, out, values, count);
    widen_scalars(cast, out, values, count);
    return 0;
}

/* Defines a `CastKernel` in which each cast is a constant, and so gets a loop of its own. */
#define DEFINE_CAST_KERNEL(name, loop)                                                        \
    size_t name(int cast, char *out, const char *values, size_t count) {                      \
        switch (cast) {                                                                       \
        case CAST_F32_BF16: return loop(CAST_F32_BF16, out, values, count);                   \
        case CAST_F32_BF16_TRUNCATE: return loop(CAST_F32_BF16_TRUNCATE, out, values, count); \
        case CAST_F32_F16: return loop(CAST_F32_F16, out, values, count);                     \
        case CAST_F32_F16_TRUNCATE: return loop(CAST_F32_F16_TRUNCATE, out, values, count);   \
        case CAST_BF16_F32: return loop(CAST_BF16_F32, out, values, count);                   \
        default: return loop(CAST_F16_F32, out, values, count);                               \
        }                                                                                     \
    }

/* `Bits` is the signed integer of the float's size, and `greatest` is its maximum: all bits but the sign. */
#define COUNT_NON_FINITE(Bits, greatest, infinity)                                \
    for (size_t first = 0; first < count; first += SCALAR_BATCH) {                \
        size_t end = count - first < SCALAR_BATCH ? count : first + SCALAR_BATCH; \
        u##Bits batch_nans = 0, batch_infinities = 0;                             \
        for (size_t i = first; i < end; i++) {                                    \
            Bits bits;                                                            \
            memcpy(&bits, values + sizeof bits * i, sizeof bits);                 \
            batch_nans += (Bits)(bits & greatest) > infinity;                     \
            batch_infinities += (Bits)(bits & greatest) == infinity;              \
        }                                                                         \
        *nans += batch_nans;                                                      \
        *infinities += batch_infinities;                                          \
    }

INLINE void count_scalars(int type, const char *values, size_t count, uint64_t *nans, uint64_t *infinities) {
    if (type == FLOAT_F16) COUNT_NON_FINITE(int16_t, INT16_MAX, F16_INFINITY)
    if (type == FLOAT_BF16) COUNT_NON_FINITE(int16_t, INT16_MAX, BF16_INFINITY)
    if (type == FLOAT_F32) COUNT_NON_FINITE(int32_t, INT32_MAX, F32_INFINITY)
    if (type == FLOAT_F64) COUNT_NON_FINITE(int64_t, INT64_MAX, 0x7FF0000000000000)
}
