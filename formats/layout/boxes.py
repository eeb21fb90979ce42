"""The geometry of slices. A box has a range of indices for each axis of a tensor."""

import math
import operator
import random
from collections.abc import Iterable, Iterator
from types import EllipsisType
from typing import Any, TypeAlias

from formats.dtypes import Shape
from formats.errors import MismatchError
from formats.limits import MAX_RANK

Box: TypeAlias = tuple[range, ...]
Slices: TypeAlias = tuple[slice | EllipsisType, ...]

_PRIME = (1 << 127) - 1
_BASES = [random.Random(axis).getrandbits(126) for axis in range(MAX_RANK)]


def box_at(start: Shape | None, shape: Shape) -> Box:
    origin = start or (0,) * len(shape)
    return tuple(range(first, first + size) for first, size in zip(origin, shape, strict=True))


def box_shape(box: Box) -> Shape:
    return tuple(map(len, box))


def as_slices(box: Box) -> Slices:
    """The trailing ellipsis makes indexing give an array at rank 0 too."""
    return (*(slice(axis.start, axis.stop, axis.step) for axis in box), ...)


def select(shape: Shape, index: Any) -> tuple[Box, Shape]:
    """The box that a NumPy-style index picks, and the result's shape, where an integer drops its axis."""
    if index is None:
        return tuple(map(range, shape)), tuple(shape)
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [position for position, part in enumerate(parts) if part is Ellipsis]
    position = ellipses[0] if ellipses else len(parts)
    del parts[position : position + 1]
    if len(parts) > len(shape):
        raise MismatchError(f"the slice has {len(parts)} axes, but the shape is {shape}.")
    parts[position:position] = [slice(None)] * (len(shape) - len(parts))
    box = tuple(_select_axis(part, size, shape) for part, size in zip(parts, shape, strict=True))
    return box, tuple(len(axis) for axis, part in zip(box, parts, strict=True) if isinstance(part, slice))


def _select_axis(part: Any, size: int, shape: Shape) -> range:
    try:
        if isinstance(part, slice):
            if (axis := range(size)[part]).step > 0:
                return axis if len(axis) > 1 else range(axis.start, axis.start + len(axis))
        elif not isinstance(part, bool):
            first = range(size)[operator.index(part)]
            return range(first, first + 1)
    except IndexError:
        raise MismatchError(f"index {part} is out of bounds for shape {shape}.") from None
    except (TypeError, ValueError):
        pass
    raise MismatchError(f"cannot slice by {part!r}. Use integers, slices with a positive step, and '...'.")


def meet(box: Box, block: Box) -> tuple[Box, Box] | None:
    """What `box` shares with a `block` that has no steps: counted within the block, and within the box."""
    in_block, in_box = [], []
    for wanted, held in zip(box, block, strict=True):
        first = max(0, -((wanted.start - held.start) // wanted.step))
        end = min(len(wanted), -((wanted.start - held.stop) // wanted.step))
        if first >= end:
            return None
        in_block.append(range(wanted[first] - held.start, wanted[end - 1] - held.start + 1, wanted.step))
        in_box.append(range(first, end))
    return tuple(in_block), tuple(in_box)


def strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def flat_span(box: Box, shape: Shape) -> range:
    """From the first element of a box that is not empty to its last, in C order."""
    first = last = 0
    for axis, size in zip(box, shape, strict=True):
        first, last = first * size + axis[0], last * size + axis[-1]
    return range(first, last + 1)


def flat_blocks(first: int, end: int, shape: Shape) -> Iterator[Box]:
    """Cut a run of elements in C order into a few blocks, each of them contiguous."""
    if not shape:
        yield ()
        return
    steps = strides(shape)
    while first < end:
        axis = next(axis for axis, step in enumerate(steps) if first % step == 0 and first + step <= end)
        corner = tuple(first // step % size for step, size in zip(steps, shape, strict=True))
        count = min((end - first) // steps[axis], shape[axis] - corner[axis])
        yield box_at(corner, (*[1] * axis, count, *shape[axis + 1 :]))
        first += count * steps[axis]


def tiles(blocks: Iterable[Box], shape: Shape) -> bool:
    """Whether the blocks cover every element exactly once.

    Comparing them in pairs would take quadratic time. Each element is instead a monomial with a variable
    per axis, so that a block's sum factors, and the two polynomials are compared at a random point.
    """

    def weight(block: Box) -> int:
        factors = (
            pow(base, axis.stop, _PRIME) - pow(base, axis.start, _PRIME)
            for base, axis in zip(_BASES, block, strict=False)
        )
        return math.prod(factors)

    return (sum(map(weight, blocks)) - weight(box_at(None, shape))) % _PRIME == 0
