"""Load, run, declare and export TensorFlow SavedModels, with no TensorFlow.

`__init__.pyi` lists the public names. Each is imported on first use, so that the command line starts fast.
"""

import importlib
import re
from pathlib import Path
from typing import Any

import formats.forking  # noqa: F401 (first, since a fork may fall in the middle of any later import)

_STUB = Path(__file__).with_name("__init__.pyi").read_text("utf-8")
_HOMES = {name: home for home, name in re.findall(r"(?m)^from (\S+) import \(?\s*(\w+)", _STUB)}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'savedmodel' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
