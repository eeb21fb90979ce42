"""The optional C core: checksums, casts and deltas. Everything that it does also has a slower Python path.

`native` is None after an install without a compiler, or when the environment has SAVEDMODEL_NATIVE=0.
"""

import contextlib
import os

__all__ = ["native"]

native = None
if os.environ.get("SAVEDMODEL_NATIVE") != "0":
    with contextlib.suppress(ImportError):
        import formats.native._native as _extension

        native = _extension
