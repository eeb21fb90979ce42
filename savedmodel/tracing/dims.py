"""What is known of shapes while tracing."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

from savedmodel.core.tracer import refusal
from savedmodel.values.specs import PartialShape


class Unknown:
    """A size that only a call can tell. Dimensions that share one instance are equal."""

    def __repr__(self) -> str:
        return "None"


Dim: TypeAlias = int | Unknown
Dims: TypeAlias = tuple[Dim, ...]


def from_partial(shape: PartialShape) -> Dims | None:
    return None if shape is None else tuple(Unknown() if size is None else size for size in shape)


def to_partial(dims: Dims | None) -> PartialShape:
    return None if dims is None else tuple(size if isinstance(size, int) else None for size in dims)


def differ(first: Dim, second: Dim) -> bool:
    """Whether two sizes are known to be unequal."""
    return isinstance(first, int) and isinstance(second, int) and first != second


def can_equal(first: Dims | None, second: Dims | None) -> bool:
    return (
        first is None or second is None or (len(first) == len(second) and not any(map(differ, first, second)))
    )


def best_known(sizes: Iterable[Dim]) -> Dim:
    """Of sizes that must be equal."""
    return max(sizes, key=lambda size: isinstance(size, int))


def either(first: Dims | None, second: Dims | None) -> Dims | None:
    """The shape of a tensor that has one of these two."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else Unknown() for a, b in zip(first, second, strict=True))


def broadcast(*shapes: Dims) -> Dims:
    result: list[Dim] = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes = set(column) - {1}
        known = [size for size in sizes if isinstance(size, int)]
        if len(known) > 1:
            raise refusal(f"shapes {' and '.join(map(str, shapes))} cannot be broadcast together.")
        result.append(known[0] if known else Unknown() if len(sizes) > 1 else next(iter(sizes), 1))
    return tuple(reversed(result))


def product(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        if isinstance(total, int) and isinstance(size, int):
            total *= size
        elif size != 1:
            total = size if total == 1 else Unknown()
    return total


def axis_index(axis: Any, rank: int) -> int:
    index = operator.index(axis)
    if not -rank <= index < rank:
        raise refusal(f"axis {index} is out of bounds for a tensor of {rank} dimensions.")
    return index % rank


def axis_indices(axes: Any, rank: int) -> list[int]:
    """An axis, several, or None for all."""
    if axes is None:
        return list(range(rank))
    indices = [axis_index(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])]
    if len(set(indices)) < len(indices):
        raise refusal(f"the axes {axes} repeat one.")
    return indices
