/* Copies the bytes that a slice wants out of a chunk, such as some columns of each row. patterns.py makes the tables. */
#pragma once
#include <string.h>

#include "core.h"

#if defined(__x86_64__)
#include <tmmintrin.h>
#define SHUFFLING __attribute__((target("ssse3")))
#define CAN_SHUFFLE __builtin_cpu_supports("ssse3")
#define SHUFFLE(out, data, picks) \
    _mm_storeu_si128((void *)(out), _mm_shuffle_epi8(_mm_loadu_si128((void *)(data)), _mm_loadu_si128((void *)(picks))))
#else
#define SHUFFLING
#define CAN_SHUFFLE 0
#define SHUFFLE(out, data, picks)
#endif

typedef struct {
    int64_t count, stride, pitch; /* the last two in bytes: as stored, and in the result */
} Axis;

/* The wanted bytes among some 16, which one instruction packs together. */
typedef struct {
    int64_t start, kept;
    uint8_t picks[16];
} Window;

/* Equal runs of bytes, repeated along each axis. Positions count stored bytes from the first run's start. */
typedef struct {
    int64_t rank;
    int64_t sparse_rank, block_bytes; /* so many axes have long gaps, between blocks of this size */
    int64_t width, result_width;      /* of a run */
    /* Short runs are copied by the tile: so many steps of one axis, which keep so many bytes, through these windows. */
    int64_t tiled_level, tile_steps, tile_bytes, window_count;
    Axis axes[]; /* the outermost first, and after them the windows */
} Pattern;

typedef struct {
    const Pattern *pattern;
    int cast;
    const char *data;
    int64_t length;
    /* Runs that are neighbours in the result are packed, and then cast in one call. */
    char *packed, *packed_out, *next_out;
    int64_t packed_bytes;
    size_t overflows;
} Gathering;

/* The start of the first block that ends after a position, or -1. */
static int64_t next_block(const Pattern *pattern, int64_t level, int64_t position) {
    if (level == pattern->sparse_rank) return position < pattern->block_bytes ? 0 : -1;
    Axis axis = pattern->axes[level];
    int64_t n = position / axis.stride, inner = next_block(pattern, level + 1, position % axis.stride);
    n += inner < 0;
    return n < axis.count ? n * axis.stride + Py_MAX(inner, 0) : -1;
}

static inline __attribute__((always_inline)) void copy_each(char *restrict out, const char *restrict data, int64_t width,
                                                            int64_t count, int64_t stride, int64_t pitch) {
    for (int64_t n = 0; n < count; n++) memcpy(out + n * pitch, data + n * stride, (size_t)width);
}

/* With a constant width the compiler needs no call, and with constant strides it uses vectors. */
#define COPY_NARROW(WIDTH)                                                                   \
    case WIDTH:                                                                              \
        if (axis.pitch == WIDTH && axis.stride == 2 * WIDTH)                                 \
            copy_each(out, data, WIDTH, axis.count, 2 * WIDTH, WIDTH);                       \
        else copy_each(out, data, WIDTH, axis.count, axis.stride, axis.pitch);               \
        break

static inline void copy_runs(char *out, const char *data, int64_t width, Axis axis) {
    switch (width) {
        COPY_NARROW(1);
        COPY_NARROW(2);
        COPY_NARROW(4);
        COPY_NARROW(8);
        COPY_NARROW(16);
    default: copy_each(out, data, width, axis.count, axis.stride, axis.pitch);
    }
}

static void cast_packed(Gathering *chunk) {
    if (!chunk->packed_bytes) return;
    size_t count = (size_t)chunk->packed_bytes / cast_source_size(chunk->cast);
    chunk->overflows += core->cast_elements(chunk->cast, chunk->packed_out, chunk->packed, count);
    chunk->packed_bytes = 0;
}

static inline void put_runs(Gathering *chunk, char *out, int64_t at, int64_t width, int64_t result_width, Axis axis) {
    if (!chunk->cast) return copy_runs(out, chunk->data + at, width, axis);
    int64_t together = axis.pitch == result_width ? axis.count : 1;
    for (int64_t n = 0; n < axis.count; n += together, out += axis.pitch, at += axis.stride) {
        if (out != chunk->next_out) cast_packed(chunk), chunk->packed_out = out;
        copy_runs(chunk->packed + chunk->packed_bytes, chunk->data + at, width, (Axis){together, axis.stride, width});
        chunk->packed_bytes += together * width;
        chunk->next_out = out + together * result_width;
    }
}

SHUFFLING static void copy_tiles(char *restrict out, const char *data, const Pattern *pattern, int64_t count) {
    const Window *first = (const Window *)(pattern->axes + pattern->rank), *end = first + pattern->window_count;
    int64_t stride = pattern->tile_steps * pattern->axes[pattern->tiled_level].stride;
    for (; count; count--, data += stride)
        for (const Window *each = first; each < end; out += each->kept, each++) SHUFFLE(out, data + each->start, each->picks);
}

/* Puts in most of `steps` along the tiled axis, and returns how many. A window moves 16 bytes however few it keeps,
 * so the last steps are left to cover what it spills. */
static int64_t put_tiles(Gathering *chunk, char *out, int64_t at, int64_t steps) {
    const Pattern *pattern = chunk->pattern;
    int64_t count = steps / pattern->tile_steps - (15 + pattern->tile_bytes) / pattern->tile_bytes;
    if (count <= 0 || !CAN_SHUFFLE) return 0;
    if (chunk->cast) {
        if (out != chunk->next_out) cast_packed(chunk), chunk->packed_out = out;
        chunk->next_out = out + count * pattern->tile_steps * pattern->axes[pattern->tiled_level].pitch;
        out = chunk->packed + chunk->packed_bytes;
        chunk->packed_bytes += count * pattern->tile_bytes;
    }
    copy_tiles(out, chunk->data + at, pattern, count);
    return count * pattern->tile_steps;
}

static int64_t as_result_bytes(int cast, int64_t bytes) {
    return cast ? bytes / (int64_t)cast_source_size(cast) * (int64_t)cast_target_size(cast) : bytes;
}

/* Puts in what the chunk has of the axes from `level` on. They begin `at` this place in it, which may lie before it. */
static void gather(Gathering *chunk, int64_t level, char *out, int64_t at) {
    const Pattern *pattern = chunk->pattern;
    if (level == pattern->rank) {
        int64_t first = Py_MAX(at, 0), width = Py_MIN(at + pattern->width, chunk->length) - first;
        if (width > 0)
            put_runs(chunk, out + as_result_bytes(chunk->cast, first - at), first, width,
                     as_result_bytes(chunk->cast, width), (Axis){1, 0, 0});
        return;
    }
    Axis axis = pattern->axes[level];
    int64_t n = 0, whole_end = axis.count; /* those before it end within the chunk */
    if (at + axis.count * axis.stride > chunk->length) whole_end = (chunk->length - at) / axis.stride;
    if (at < 0 && (n = -at / axis.stride) < whole_end) gather(chunk, level + 1, out + n * axis.pitch, at + n * axis.stride), n++;
    if (level == pattern->tiled_level && n < whole_end)
        n += put_tiles(chunk, out + n * axis.pitch, at + n * axis.stride, whole_end - n);
    if (level + 1 == pattern->rank && n < whole_end) {
        put_runs(chunk, out + n * axis.pitch, at + n * axis.stride, pattern->width, pattern->result_width,
                 (Axis){whole_end - n, axis.stride, axis.pitch});
        n = whole_end;
    }
    for (; n <= whole_end && n < axis.count; n++) gather(chunk, level + 1, out + n * axis.pitch, at + n * axis.stride);
}
