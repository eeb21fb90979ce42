/* Reading a tensor that a delta's chain rebuilds, without the GIL. */
#pragma once
#include "module.h"

#include <stdbool.h>
#include <stdint.h>

typedef struct Patch Patch;
typedef struct PatchChain PatchChain;

/* One thread's place in a chain. It starts as zeros, and `end_rebuilding` frees it. */
typedef struct {
    const PatchChain *chain;
    Patch *patches;     /* a copy of the chain's, with their records */
    int64_t start, end; /* of the bytes that those records are for */
    uint8_t *allocated;
} Rebuilding;

/* What a `link_patches` result holds, or NULL with an exception set. */
const PatchChain *patch_chain_of(PyObject *capsule);
/* Fills `out` with the tensor's bytes from `start` on, and reads records ahead, at most as far as `until`.
 * False if a read fails, a patch is malformed, or the range cuts a coded element. */
bool rebuild(Rebuilding *state, const PatchChain *chain, char *out, int64_t size, int64_t start, int64_t until);
void end_rebuilding(Rebuilding *state);
