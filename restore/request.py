"""What a restore is asked for, checked whole against the index before anything is read."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from formats.checkpoint import opaque_problem
from formats.dtypes import OBJECT, Array, DType, Shape, dtype_name, is_floating
from formats.errors import (
    CheckpointError,
    MismatchError,
    TensorNotFoundError,
    UnsupportedError,
    bulleted,
    describe_unknown,
)
from formats.layout import boxes
from formats.layout.boxes import Box
from formats.layout.index import OPAQUE_TYPES, Column, Index
from restore.engine.casts import converter
from restore.errors import UnknownAndMismatchedError
from restore.futures import Spec

_NUMBER = r"\+?[0-9]{1,19}"
_EXTENT = re.compile(rf",*({_NUMBER}),+({_NUMBER}),*")


class Item(NamedTuple):
    """One tensor of a request."""

    name: str  # in the result
    key: str  # in the checkpoint
    dtype: DType | None = None  # of the result; None is as stored
    truncate: bool = False
    shape_and_slice: str = ""  # TensorFlow's form of a slice
    index: Any = None  # NumPy's form of one
    stored_dtype: DType | None = None  # what the caller expects to find
    shape: Shape | None = None  # what the caller expects of the result
    target: Any = None
    lazy: bool = False  # read on the first wait


class Recipe(NamedTuple):
    """How a result is made from a stored tensor. Tensors of one kind can share it."""

    spec: Spec
    source: DType
    truncate: bool
    box: Box | None  # None is the whole tensor
    dequantize: bool
    result_bytes: int

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        return self.spec.shape


@dataclass
class Request:
    """Columns with a slot per result."""

    names: list[str]
    rows: Column
    recipes: list[Recipe]
    targets: dict[int, Array] = field(default_factory=dict)
    lazy: set[int] = field(default_factory=set)


class Problems:
    """Collects all that is wrong with a request, for one error."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.unknown: list[str] = []
        self._errors: list[CheckpointError] = []

    def add(self, error: CheckpointError, tensor: str | None = None) -> None:
        self._errors.append(type(error)(error.message, path=self._index.path, tensor=tensor))

    def add_collisions(self, names: Sequence[str]) -> None:
        if len(set(names)) < len(names):
            for name, count in Counter(names).items():
                if count > 1:
                    self.add(MismatchError(f"{count} tensors would get the one name {name!r}."))

    def raise_any(self) -> None:
        unknown = list(dict.fromkeys(self.unknown))
        if not unknown and len(self._errors) == 1:
            raise self._errors[0]
        lines = describe_unknown(unknown, self._index.names)
        lines += [
            f"tensor {each.tensor!r}: {each.message}" if each.tensor else each.message
            for each in self._errors
        ]
        if not lines:
            return
        kinds = {type(error) for error in self._errors}
        kind: type[CheckpointError] = kinds.pop() if len(kinds) == 1 else MismatchError
        if unknown:
            kind = UnknownAndMismatchedError if self._errors else TensorNotFoundError
        error = kind(
            f"the request does not fit the checkpoint:{bulleted(lines, most=None)}", path=self._index.path
        )
        error.tensor = unknown[0] if len(lines) == 1 else None
        raise error


def from_items(index: Index, items: Sequence[Item]) -> Request:
    problems = Problems(index)
    problems.add_collisions([item.name for item in items])
    problems.unknown += [item.key for item in items if item.key not in index.rows]
    items = [item for item in items if item.key in index.rows]
    rows = np.array([index.rows[item.key] for item in items], np.int64)
    request = Request([item.name for item in items], rows, [UNSET] * len(items))
    for slot, item in enumerate(items):
        fill_slot(request, slot, item, index, problems)
    problems.raise_any()
    return request


UNSET = Recipe(Spec(OBJECT, (), 0), OBJECT, False, None, False, 0)


def fill_slot(request: Request, slot: int, item: Item, index: Index, problems: Problems) -> None:
    row = index.rows[item.key]
    stored = index.kind(row).stored
    faults: list[CheckpointError] = []
    if item.stored_dtype is not None and item.stored_dtype != stored.dtype:
        faults.append(
            MismatchError(f"it is stored as {stored.name}, not as {dtype_name(item.stored_dtype)}.")
        )
    try:
        request.recipes[slot] = recipe = make_recipe(index, row, item)
        if item.shape is not None and item.shape != recipe.spec.shape:
            found = "its shape is" if recipe.box is None else "the slice has shape"
            faults.append(
                MismatchError(f"{found} {recipe.spec.shape}, but {item.name!r} has shape {item.shape}.")
            )
        if item.target is not None:
            request.targets[slot] = _checked_target(item.target, recipe.spec)
    except CheckpointError as error:
        faults.append(error)
    for fault in faults:
        problems.add(fault, item.key)
    if item.lazy:
        request.lazy.add(slot)


def make_recipe(index: Index, row: int, item: Item) -> Recipe:
    stored, shape, nbytes = index.kind(row)
    if stored.name in OPAQUE_TYPES:
        raise UnsupportedError(opaque_problem(stored.name))
    dtype = stored.dtype if item.dtype is None else item.dtype
    converter(stored.dtype, dtype, item.truncate)  # raises if there is no such cast
    if stored.dtype == OBJECT:
        nbytes = index.info(row).nbytes
    box, whole_count = None, math.prod(shape)
    if item.shape_and_slice:
        box = parse_shape_and_slice(item.shape_and_slice, shape)
        shape = boxes.box_shape(box)
    elif item.index is not None:
        box, shape = boxes.select(shape, item.index)
    count = math.prod(shape)
    nbytes = nbytes * count // whole_count if whole_count else 0
    dequantize = row in index.quantization and is_floating(dtype) and not is_floating(stored.dtype)
    result_bytes = count * dtype.itemsize + (nbytes if dtype == OBJECT else 0)
    return Recipe(Spec(dtype, shape, nbytes), stored.dtype, item.truncate, box, dequantize, result_bytes)


def _checked_target(target: Any, spec: Spec) -> Array:
    from restore.targets import as_target

    array = as_target(target)
    if (array.dtype, array.shape) != (spec.dtype, spec.shape):
        hint = " Pass dtype= to cast it." if array.shape == spec.shape else ""
        raise MismatchError(
            f"the result is {dtype_name(spec.dtype)} of shape {spec.shape}, "
            f"but its target is {array.dtype} of shape {array.shape}.{hint}"
        )
    return array


def parse_shape_and_slice(text: str, shape: Shape) -> Box:
    """TensorFlow's form: the full dimensions, then `-` or `start,length` for each, joined by colons."""
    *dims, last = text.split(" ")
    extents = [extent for extent in last.split(":") if extent]
    matches = [_EXTENT.fullmatch(extent) for extent in extents]
    is_valid = all(match or extent.strip(",") == "-" for extent, match in zip(extents, matches, strict=True))
    if not (dims and is_valid and all(re.fullmatch(_NUMBER, dim) for dim in dims)):
        raise MismatchError(f"cannot parse the slice {text!r}. Write it like '200 2 69,2:-'.")
    if tuple(map(int, dims)) != shape:
        raise MismatchError(f"the slice {text!r} is of shape {tuple(map(int, dims))}, but {shape} is stored.")
    if len(extents) != len(shape):
        raise MismatchError(f"the slice {text!r} needs an extent for each of its {len(shape)} dimensions.")
    box = []
    for match, size in zip(matches, shape, strict=True):
        start, length = (int(match[1]), int(match[2])) if match else (0, size)
        if start + length > size or (match and not length):
            raise MismatchError(f"the slice {text!r} is empty or out of bounds. An extent is 'start,length'.")
        box.append(range(start, start + length))
    return tuple(box)
