/* The native core, as the extension modules of the packages above `formats` call it.
 *
 * They share this one copy of the kernels, and so its choice of instruction set, through a capsule.
 */
#pragma once
#include "dispatch.h"
#include "patches.h"

#define CORE_CAPSULE "formats.native._native.core"

typedef struct {
    __typeof__(kernels_in_use) *kernels_in_use;
    __typeof__(checksum_update) *checksum_update;
    __typeof__(checksum_copy) *checksum_copy;
    __typeof__(cast_elements) *cast_elements;
    __typeof__(count_non_finite) *count_non_finite;
    __typeof__(patch_chain_of) *patch_chain_of;
    __typeof__(rebuild) *rebuild;
    __typeof__(end_rebuilding) *end_rebuilding;
} Core;

/* Each module that calls the core defines this, and sets it with `import_core`. */
extern const Core *core;

static inline int import_core(PyObject *module) {
    core = PyCapsule_Import(CORE_CAPSULE, 0);
    return core ? 0 : -1;
}

#ifdef Py_MOD_GIL_NOT_USED
#define LAST_SLOTS {Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0, NULL}
#else
#define LAST_SLOTS {0, NULL}
#endif
