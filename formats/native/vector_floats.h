/* The cast and count kernels, for any width of vector. See vectors.h for how an instruction set includes this. */
#pragma once
#include "scalar_floats.h"
#include "vectors.h"

enum { FLOATS_PER_VECTOR = VECTOR_BYTES / 4, FLOATS_PER_GROUP = 128, LEAST_STREAMED_COUNT = 1 << 15 };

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

TARGET INLINE void store(char *out, Vector vector, bool is_streaming) {
    if (is_streaming) stream(out, vector);
    else memcpy(out, &vector, sizeof vector);
}

/* NaNs and overflows are rare in weights, so a group that may hold one is left to the scalar rules. */
TARGET INLINE size_t narrow_group(int cast, char *out, const char *values, bool is_streaming) {
    enum { PAIRS = FLOATS_PER_GROUP / FLOATS_PER_VECTOR / 2 };
    Halves narrowed[PAIRS], doubts = {0};
#pragma GCC unroll 16
    for (int n = 0; n < PAIRS; n++) {
        const char *pair = values + 2 * n * VECTOR_BYTES;
        narrowed[n] = narrow_pair(cast, load(pair), load(pair + VECTOR_BYTES), &doubts);
    }
    if (has_any_top_bit(doubts)) return cast_scalars(cast, out, values, FLOATS_PER_GROUP);
#pragma GCC unroll 16
    for (int n = 0; n < PAIRS; n++) store(out + n * VECTOR_BYTES, (Vector)narrowed[n], is_streaming);
    return 0;
}

TARGET INLINE Vector widen_vector(int cast, const char *values) {
#if HAS_FLOAT16
    if (cast == CAST_F16_F32) return load_float16(values);
#endif
    return load_halves(values) << 16;
}

TARGET INLINE size_t cast_group(int cast, char *out, const char *values, bool is_streaming) {
    if (cast_target_size(cast) == 2) return narrow_group(cast, out, values, is_streaming);
    for (int i = 0; i < FLOATS_PER_GROUP; i += FLOATS_PER_VECTOR)
        store(out + 4 * i, widen_vector(cast, values + 2 * i), is_streaming);
    return 0;
}

/* A long output is streamed, from its first whole cache line on, since an ordinary store would first fetch the
 * line that it overwrites. */
TARGET INLINE size_t cast_vectors(int cast, char *out, const char *values, size_t count) {
    if (!HAS_FLOAT16 && is_from_or_to_float16(cast)) return cast_scalars(cast, out, values, count);
    size_t source_size = cast_source_size(cast), target_size = cast_target_size(cast);
    bool is_streaming = count >= LEAST_STREAMED_COUNT && (uintptr_t)out % target_size == 0;
    size_t done = is_streaming ? -(uintptr_t)out % CACHE_LINE / target_size : 0;
    size_t overflows = cast_scalars(cast, out, values, done);
    for (; count - done >= FLOATS_PER_GROUP; done += FLOATS_PER_GROUP)
        overflows += cast_group(cast, out + done * target_size, values + done * source_size, is_streaming);
    if (is_streaming) finish_streaming();
    return overflows + cast_scalars(cast, out + done * target_size, values + done * source_size, count - done);
}

TARGET DEFINE_CAST_KERNEL(KERNEL(cast), cast_vectors)

TARGET void KERNEL(count)(int type, const char *values, size_t count, uint64_t *nans, uint64_t *infinities) {
    count_scalars(type, values, count, nans, infinities);
}
