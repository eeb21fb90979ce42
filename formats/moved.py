"""Keeps the first release's pickles loadable. They name their classes by modules that have since moved."""

import importlib
import sys
from types import ModuleType
from typing import Any


def forward(old: str, new: str) -> None:
    """Let `old` be imported, and find its names in `new` when they are asked for."""

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(new), name)

    sys.modules[old] = module = ModuleType(old)
    vars(module)["__getattr__"] = find


forward("formats.index", "formats.layout.index")
