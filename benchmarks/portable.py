"""Our loader as it is when installed without a compiler. This module must not import the product."""

import os
import sys
from pathlib import Path
from typing import Any


def ours_without_kernels(directory: Path) -> Any:
    if "formats" in sys.modules:
        raise AssertionError("the kernels are in use already")
    os.environ["SAVEDMODEL_NATIVE"] = "0"
    from benchmarks import loaders

    return loaders.ours(directory)
