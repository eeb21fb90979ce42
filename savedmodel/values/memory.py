"""Finds the values that share memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from formats.dtypes import Array

_T = TypeVar("_T")


class MemoryRange(NamedTuple):
    """A range of bytes."""

    space: Hashable  # a device; or a storage on the meta device, which has no addresses
    start: int
    end: int


def span_of_array(array: Array, space: Hashable = None) -> MemoryRange | None:
    return MemoryRange(space, *byte_bounds(array)) if array.size else None


def overlapping(members: Iterable[_T], span: Callable[[_T], MemoryRange | None]) -> list[list[_T]]:
    """The groups of two or more members whose spans overlap, directly or through others."""
    spaces: dict[Hashable, list[tuple[MemoryRange, _T]]] = defaultdict(list)
    for member in members:
        if found := span(member):
            spaces[found.space].append((found, member))
    groups: list[list[_T]] = []
    for spans in (each for each in spaces.values() if len(each) > 1):
        reach = 0
        for (_, start, end), member in sorted(spans, key=lambda each: each[0].start):
            if start >= reach:
                groups.append([])
            groups[-1].append(member)
            reach = max(reach, end)
    return [group for group in groups if len(group) > 1]


def sharing_as(arrays: Sequence[Array], values: Sequence[Array]) -> Sequence[Array] | None:
    """The values in new memory that they share as these arrays do theirs. None if they differ there."""
    starts, ends = zip(*map(byte_bounds, arrays), strict=True)
    origin = min(starts)
    memory = np.zeros(max(ends) - origin, np.uint8)
    views = [np.ndarray(x.shape, x.dtype, memory, x.ctypes.data - origin, x.strides) for x in arrays]
    pairs = list(zip(views, values, strict=True))
    for view, each in pairs:
        view[...] = each
    return views if all(view.tobytes() == each.tobytes() for view, each in pairs) else None
