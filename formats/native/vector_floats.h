/* The cast and count kernels, for any width of vector. See vectors.h for how an instruction set includes this. */
#pragma once
#include "scalar_floats.h"
#include "vectors.h"

enum { FLOATS_PER_VECTOR = VECTOR_BYTES / 4, FLOATS_PER_GROUP = 128 };

/* Sets the top bit of each element whose magnitude is at least `least`. */
TARGET INLINE Halves mark_from(Halves halves, uint16_t least) { return (halves & 0x7FFF) + (uint16_t)(0x8000 - least); }

/* Casts two vectors as if every value were finite and in range, and marks in `doubts` those that may not be. */
TARGET INLINE Halves narrow_pair(int cast, Vector first, Vector second, Halves *doubts) {
#if HAS_FLOAT16
    if (is_from_or_to_float16(cast)) {
        uint32_t kept = cast == CAST_F32_F16_TRUNCATE ? ~(uint32_t)F16_DROPPED_BITS : ~0u;
        Halves rounded = round_to_float16(first & kept, second & kept);
        *doubts |= mark_from(rounded, F16_INFINITY);
        return rounded;
    }
#endif
    Halves truncated = top_halves(first, second);
    *doubts |= mark_from(truncated, BF16_INFINITY - 1);
    if (cast == CAST_F32_BF16_TRUNCATE) return truncated;
    return top_halves(first + 0x7FFF + (first >> 16 & 1), second + 0x7FFF + (second >> 16 & 1));
}

/* NaNs and overflows are rare in weights, so a group that may hold one is cast again, by the scalar rules. */
TARGET INLINE size_t narrow(int cast, char *out, const char *values, size_t count) {
    if (!HAS_FLOAT16 && is_from_or_to_float16(cast)) return narrow_scalars(cast, out, values, count);
    size_t overflows = 0;
    for (; count >= FLOATS_PER_GROUP; count -= FLOATS_PER_GROUP) {
        Halves doubts = {0};
        for (int i = 0; i < FLOATS_PER_GROUP; i += 2 * FLOATS_PER_VECTOR) {
            Halves halves = narrow_pair(cast, load(values + 4 * i), load(values + 4 * i + VECTOR_BYTES), &doubts);
            memcpy(out + 2 * i, &halves, sizeof halves);
        }
        if (__builtin_expect(has_any_top_bit(doubts), 0)) overflows += narrow_scalars(cast, out, values, FLOATS_PER_GROUP);
        values += 4 * FLOATS_PER_GROUP;
        out += 2 * FLOATS_PER_GROUP;
    }
    return overflows + narrow_scalars(cast, out, values, count);
}

TARGET INLINE size_t widen(int cast, char *out, const char *values, size_t count) {
    size_t done = 0;
#if HAS_FLOAT16
    for (; cast == CAST_F16_F32 && count - done >= FLOATS_PER_VECTOR; done += FLOATS_PER_VECTOR) {
        Vector floats = load_float16(values + 2 * done);
        memcpy(out + 4 * done, &floats, sizeof floats);
    }
#endif
    return widen_scalars(cast, out + 4 * done, values + 2 * done, count - done);
}

TARGET DEFINE_CAST_KERNEL(KERNEL(cast), narrow, widen)

TARGET void KERNEL(count)(int type, const char *values, size_t count, uint64_t *nans, uint64_t *infinities) {
    count_scalars(type, values, count, nans, infinities);
}
