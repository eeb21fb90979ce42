"""How far a checkpoint may differ from a model, and the one rule for narrowing."""

import functools
from dataclasses import dataclass

import numpy as np

from formats.dtypes import DType, StoredType, is_integer
from restore.engine.casts import cast


@dataclass(frozen=True)
class Policy:
    allow_missing: bool = False
    allow_extra: bool = False
    narrow: bool = False
    """Allows every cast."""
    truncate: bool = False
    """Allows every cast too, and makes it TensorFlow's truncating one."""
    same_kind: bool = False
    """Allows casts among floats and among integers, where choosing a model's dtype is how one asks."""
    subject: str = "the model"
    lenient_option: str | None = None
    """For advice, the caller's one option that allows both missing and extra tensors, if it has that."""

    def cast_problem(self, source: StoredType, target: StoredType) -> str | None:
        """Why `source` values may not fill a `target` tensor, or None if they may."""
        if source.dtype_name == target.dtype_name:
            return None
        problem = f"is {target.name}, but is stored as {source.name}"
        if source.is_object or target.is_object:
            return problem
        if self.narrow or self.truncate:
            return None
        if _is_inexact(source) != _is_inexact(target):
            return f"{problem}. If those are its real values, and no quantized codes, pass narrow=True"
        is_same_kind = source.is_floating == target.is_floating and target.name != "bool"
        if (self.same_kind and is_same_kind) or _holds(target.dtype, source.dtype):
            return None
        return f"{problem}, whose values it cannot all hold. To cast them, pass narrow=True"


def _is_inexact(stored: StoredType) -> bool:
    return stored.is_floating or "complex" in stored.name


@functools.cache
def _holds(target: DType, source: DType) -> bool:
    """Whether every value survives the cast."""
    if source.itemsize > 2:
        return bool(np.can_cast(source, target)) and is_integer(source) == is_integer(target)
    # Few enough to try, and `can_cast` is unsound for the small floats.
    values = np.arange(2 if source.kind == "b" else 256**source.itemsize, dtype=f"u{source.itemsize}")
    with np.errstate(all="ignore"):
        before = cast(values.view(source), np.float64)
        after = cast(cast(values.view(source), target), np.float64)
    return np.array_equal(before, after, equal_nan=True)
