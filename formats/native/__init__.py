"""The optional C extension. Everything that it does also has a slower Python path.

`native` is None after an install without a compiler, or when the environment has SAVEDMODEL_NATIVE=0.
"""

import contextlib
import os

__all__ = ["describe", "native"]

native = None
if os.environ.get("SAVEDMODEL_NATIVE") != "0":
    with contextlib.suppress(ImportError):
        import formats.native._native as _extension

        native = _extension


def describe() -> str:
    """What runs a restore, such as "native workers, AVX2 kernels"."""
    return "Python runner" if native is None else f"native workers, {native.kernels_in_use()} kernels"
