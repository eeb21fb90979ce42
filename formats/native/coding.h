/* The coding of one segment's changed elements. formats/codecs/delta/coding.py describes it. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define OVERREAD_BYTES 64 /* that must be readable after a segment's code */

/* Adds the steps that `code` holds to `out`, which has `count` elements of `size` bytes. The segment starts at
 * element `origin` of it, which may be negative, and what falls outside is left out. False if it is malformed. */
bool add_steps(uint8_t *out, int64_t count, int64_t origin, const uint8_t *code, int64_t code_bytes, int size);
