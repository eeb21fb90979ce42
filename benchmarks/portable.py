"""Our loader as it is when installed without a compiler. This module must not import the product."""

import sys
from pathlib import Path
from typing import Any

_KERNELS = ("formats._crc32c", "formats._native", "restore._native")


def ours_without_kernels(directory: Path) -> Any:
    if "formats" in sys.modules:
        raise AssertionError("the kernels are in use already")
    sys.modules.update(dict.fromkeys(_KERNELS))
    from benchmarks import loaders

    return loaders.ours(directory)
