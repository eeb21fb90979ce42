/* The system calls that several parts of the extension wrap alike. None needs the GIL. */
#pragma once
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

/* False after an error, or if the file ends first. A length of zero or less reads nothing. */
static inline bool read_all(int descriptor, void *buffer, int64_t length, int64_t offset) {
    for (char *out = buffer; length > 0;) {
        ssize_t count = pread(descriptor, out, (size_t)length, (off_t)offset);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return false;
        out += count, offset += count, length -= count;
    }
    return true;
}

/* In seconds, on the monotonic clock. */
static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}
