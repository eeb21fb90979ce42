"""A request: the tensors that a restore is asked for, each with the recipe for its result."""

import math
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from formats.checkpoint import opaque_problem
from formats.dtypes import BY_NAME, DType, Shape, StoredType, dtype_name, find_stored_type
from formats.errors import (
    CheckpointError,
    MismatchError,
    UnsupportedError,
)
from formats.layout import boxes
from formats.layout.boxes import Box
from formats.layout.index import OPAQUE_TYPES, Column, Index
from restore.errors import CastError
from restore.request.renaming import collisions
from restore.request.report import Report
from restore.request.slice_specs import parse_shape_and_slice
from restore.request.targets import as_target


class Item(NamedTuple):
    """One tensor of a request."""

    name: str  # in the result
    key: str  # in the checkpoint
    dtype: DType | StoredType | None = None  # of the result; None is as stored
    truncate: bool = False
    shape_and_slice: str = ""  # TensorFlow's form of a slice
    index: Any = None  # NumPy's form of one
    stored_dtype: DType | None = None  # what the caller expects to find
    shape: Shape | None = None  # what the caller expects of the result
    target: Any = None
    lazy: bool = False  # read on the first wait
    blocks: tuple[Box, ...] | None = None  # of the result, which is then a dict of arrays by block


class Recipe(NamedTuple):
    """How a result is made from a stored tensor. Tensors of one type and shape share one.

    It names types and not dtypes, so that reading can start before `ml_dtypes` has been imported.
    """

    source: StoredType
    type: StoredType
    shape: Shape
    nbytes: int  # as stored
    result_bytes: int
    truncate: bool = False
    box: Box | None = None  # None is the whole tensor
    dequantize: bool = False  # then `source` is the type of the real values

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def is_cast(self) -> bool:
        return self.source.dtype_name != self.type.dtype_name


@dataclass
class Request:
    """Columns with a slot per result."""

    names: list[str]
    rows: Column  # in the index
    recipe_ids: Column
    distinct_recipes: list[Recipe] = field(default_factory=list)
    targets: dict[str, Any] = field(default_factory=dict)  # arrays, or else `DeviceTarget`s
    lazy: set[int] = field(default_factory=set)
    blocks: dict[str, tuple[Box, ...]] = field(default_factory=dict)
    _numbers: dict[Hashable, int] = field(default_factory=dict)  # of recipes, by what they are made from

    @property
    def recipes(self) -> list[Recipe]:
        return list(np.fromiter(self.distinct_recipes, object)[self.recipe_ids].tolist())

    def recipe(self, slot: int) -> Recipe:
        return self.distinct_recipes[self.recipe_ids.item(slot)]

    def add_recipe(self, recipe: Recipe) -> int:
        self.distinct_recipes.append(recipe)
        return len(self.distinct_recipes) - 1

    def recipe_for(self, index: Index, row: int, item: Item) -> int:
        """The number of an item's recipe. Equal slices of tensors of one kind share one."""
        kind = index.kind_ids.item(row)
        own_row = row if index.kinds[kind].stored.is_object or index.is_quantized(row) else None
        form = own_row, kind, item.dtype, item.truncate, item.shape_and_slice, repr(item.index)
        if form not in self._numbers:
            self._numbers[form] = self.add_recipe(make_recipe(index, row, item))
        return self._numbers[form]

    def without(self, names: Container[str]) -> "Request":
        return self.take(np.flatnonzero([name not in names for name in self.names]))

    def take(self, slots: Column) -> "Request":
        """A request for these slots alone. None of them is lazy."""
        names = [self.names[slot] for slot in slots.tolist()]
        used, recipe_ids = np.unique(self.recipe_ids[slots], return_inverse=True)
        recipes = [self.distinct_recipes[each] for each in used.tolist()]
        targets = {name: self.targets[name] for name in names if name in self.targets}
        return Request(names, self.rows[slots], recipe_ids, recipes, targets, blocks=self.blocks)


def from_items(index: Index, items: Sequence[Item]) -> Request:
    report = Report(index.path, index.names)
    report.add_lines(collisions([item.name for item in items]))
    report.missing += [item.key for item in items if item.key not in index.rows]
    items = [item for item in items if item.key in index.rows]
    rows = np.array([index.rows[item.key] for item in items], np.int64)
    request = Request([item.name for item in items], rows, np.zeros_like(rows))
    unusual = {*index.irregular, *index.quantized_rows}
    shared: dict[Hashable, int] = {}  # whole tensors of one kind and dtype have one recipe
    for slot, (item, row, kind) in enumerate(
        zip(items, rows.tolist(), index.kind_ids[rows].tolist(), strict=True)
    ):
        is_part = item.shape_and_slice or item.index is not None or item.blocks
        is_usual = not (is_part or item.target is not None or row in unusual)
        form = (kind, item.dtype, item.truncate, item.stored_dtype, item.shape) if is_usual else None
        if (recipe_id := shared.get(form)) is not None:
            request.recipe_ids[slot] = recipe_id
        else:
            fill_slot(request, slot, item, index, report)
            if is_usual and not report.errors:
                shared[form] = request.recipe_ids.item(slot)
        if item.lazy:
            request.lazy.add(slot)
    report.raise_for_request()
    return request


def fill_slot(request: Request, slot: int, item: Item, index: Index, report: Report) -> None:
    row = index.rows[item.key]
    stored = index.kind(row).stored
    faults: list[CheckpointError] = []
    if item.stored_dtype is not None and item.stored_dtype != stored.dtype:
        faults.append(
            MismatchError(f"it is stored as {stored.name}, not as {dtype_name(item.stored_dtype)}.")
        )
    try:
        request.recipe_ids[slot] = request.recipe_for(index, row, item)
        recipe = request.recipe(slot)
        if item.shape is not None and item.shape != recipe.shape:
            found = "its shape is" if recipe.box is None else "the slice has shape"
            faults.append(MismatchError(f"{found} {recipe.shape}, but {item.name!r} has shape {item.shape}."))
        if item.target is not None:
            request.targets[item.name] = _checked_target(item.target, recipe)
    except CheckpointError as error:
        faults.append(error)
    for fault in faults:
        report.add(fault, item.key)
    if item.blocks:
        request.blocks[item.name] = item.blocks


def make_recipe(index: Index, row: int, item: Item) -> Recipe:
    source, shape, nbytes = index.kind(row)
    if source.name in OPAQUE_TYPES:
        raise UnsupportedError(opaque_problem(source.name))
    result = _result_type(source, item.dtype)
    dequantize = index.is_quantized(row) and result.is_floating and not source.is_floating
    if dequantize:
        source = BY_NAME["float64" if result.name == "float64" else "float32"]
        shape = index.dequantizers[row].shape
    if source.is_object:
        nbytes = index.info(row).nbytes
    box, whole_count = None, math.prod(shape)
    if item.shape_and_slice:
        box = parse_shape_and_slice(item.shape_and_slice, shape)
        shape = boxes.box_shape(box)
    elif item.index is not None:
        box, shape = boxes.select(shape, item.index)
    count = math.prod(shape)
    nbytes = nbytes * count // whole_count if whole_count else 0
    result_bytes = count * result.itemsize + (nbytes if result.is_object else 0)
    return Recipe(source, result, shape, nbytes, result_bytes, item.truncate, box, dequantize)


def _result_type(source: StoredType, wanted: DType | StoredType | None) -> StoredType:
    if wanted is None:
        return source
    result = wanted if isinstance(wanted, StoredType) else find_stored_type(wanted)
    if result is None or (source.is_object) != (result.is_object):
        name = wanted.name if isinstance(wanted, StoredType) else dtype_name(wanted)
        raise CastError(f"there is no cast from {dtype_name(source.dtype)} to {name}.")
    return result


def _checked_target(target: Any, recipe: Recipe) -> Any:
    array = as_target(target)
    if (array.dtype, array.shape) != (recipe.dtype, recipe.shape):
        hint = " Pass dtype= to cast it." if array.shape == recipe.shape else ""
        raise MismatchError(
            f"the result is {dtype_name(recipe.dtype)} of shape {recipe.shape}, "
            f"but its target is {array.dtype} of shape {array.shape}.{hint}"
        )
    return array
