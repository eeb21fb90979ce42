"""The reads and buffers behind one promise: a tensor of its own, or small neighbours that share a read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from formats.dtypes import OBJECT, Array
from formats.errors import CheckpointError
from formats.layout import boxes, reading
from formats.layout.buffers import ALIGNMENT, scratch
from formats.layout.index import Column, Index
from formats.layout.sinks import Sink
from restore.engine.casts import converter
from restore.memory import Arena
from restore.request import Recipe
from restore.sinks import CastSink, DequantizeSink


class Step(Protocol):
    @property
    def nbytes(self) -> int: ...

    def run(self) -> None: ...


class Results(NamedTuple):
    arrays: Sequence[Array]
    errors: dict[int, CheckpointError]  # by position, in place of that array
    overflows: dict[int, int]


class Work(Protocol):
    """Making one allocates its buffers, and dropping it frees them."""

    @property
    def steps(self) -> Sequence[Step]:
        """At least one. They may run in any order, at once."""

    def results(self) -> Results:
        """Called after the last step."""


@dataclass(frozen=True)
class Context:
    """What all the work of a restore shares."""

    index: Index
    arena: Arena
    verify: bool
    writable: bool
    split_bytes: int


class NoRead:
    nbytes = 0

    def run(self) -> None:
        pass


class TensorWork:
    def __init__(self, context: Context, row: int, recipe: Recipe, target: Array | None) -> None:
        index, verify, split_bytes = context.index, context.verify, context.split_bytes
        self._writable = context.writable
        if recipe.box is None and not recipe.dequantize and row not in index.irregular:
            self._array = _allocate(context, recipe, target)
            self._sink = _copying_sink(self._array, recipe, is_fresh=target is None)
            self._reads = reading.plan_plain(index, row, self._sink, verify=verify, split_bytes=split_bytes)
        else:
            stored_shape = index.kind(row).shape
            box = boxes.box_at(None, stored_shape) if recipe.box is None else recipe.box
            parts = reading.find_parts(index, row, box)
            self._array = _allocate(context, recipe, target)
            out = self._array.reshape(boxes.box_shape(box))
            if recipe.dequantize:
                self._sink = DequantizeSink(out, index.quantization[row], stored_shape, box, recipe.truncate)
            else:
                self._sink = _copying_sink(out, recipe, is_fresh=target is None)
            self._reads = reading.plan(index, row, parts, self._sink, verify=verify, split_bytes=split_bytes)
        self.steps: Sequence[Step] = self._reads or [NoRead()]

    def results(self) -> Results:
        reading.check_reads(self._reads)
        self._array.setflags(write=self._writable)
        overflows = sum(self._sink.overflows) if isinstance(self._sink, CastSink) else 0
        return Results([self._array], {}, {0: overflows} if overflows else {})


def _allocate(context: Context, recipe: Recipe, target: Array | None) -> Array:
    dtype, shape, _ = recipe.spec
    if target is not None:
        return target.view()
    if dtype == OBJECT:
        return np.empty(shape, OBJECT)
    return np.ndarray(shape, dtype, context.arena.allocate(recipe.result_bytes))


def _copying_sink(out: Array, recipe: Recipe, *, is_fresh: bool) -> Sink:
    if out.dtype == recipe.source:
        return Sink(out, is_fresh=is_fresh)
    return CastSink(out, recipe.source, recipe.truncate)


class NeighboursWork:
    """Whole, plain tensors in file order. Their results are views of one slab."""

    def __init__(
        self, context: Context, rows: Column, recipes: list[Recipe], targets: dict[int, Array]
    ) -> None:
        self._context, self._rows, self._recipes, self._targets = context, rows, recipes, targets
        offsets = context.index.offsets[rows]
        starts = offsets - offsets[0]
        self._starts: list[int] = starts.tolist()
        self.nbytes = span_bytes(context.index, rows)
        self._is_uniform = recipes.count(recipes[0]) == len(recipes)
        is_cast = any(each.source != each.spec.dtype for each in recipes[: 1 if self._is_uniform else None])
        self._in_place = not (targets or is_cast or (starts % ALIGNMENT).any())
        if self._in_place:
            self._places = self._starts
            self._slab = context.arena.allocate(self.nbytes)
        else:
            sizes = (0 if each in targets else recipe.result_bytes for each, recipe in enumerate(recipes))
            *self._places, total = itertools.accumulate(
                (size + -size % ALIGNMENT for size in sizes), initial=0
            )
            self._slab = context.arena.allocate(total)

    @property
    def steps(self) -> Sequence[Step]:
        return (self,)

    def run(self) -> None:
        context, slab = self._context, self._slab
        stored = slab if self._in_place else scratch(self.nbytes)
        errors = reading.read_neighbours(context.index, self._rows, stored, verify=context.verify)
        overflows = {} if self._in_place else self._move(stored)
        slab.setflags(write=context.writable)
        self._results = Results(self._arrays(), errors, overflows)

    def _arrays(self) -> list[Array]:
        (dtype, shape, _), slab, places = self._recipes[0].spec, self._slab, self._places
        stride = places[1]
        is_even = stride and places == list(range(0, stride * len(places), stride))
        if self._is_uniform and is_even and shape and not self._targets:
            # Rows of one array are much quicker to make than separate views.
            inner = np.ndarray(shape, dtype, slab).strides
            return list(np.ndarray((len(places), *shape), dtype, slab, 0, (stride, *inner)))
        arrays: list[Array] = [
            np.ndarray(recipe.spec.shape, recipe.spec.dtype, slab, place)
            if position not in self._targets
            else self._targets[position].view()
            for position, (recipe, place) in enumerate(zip(self._recipes, places, strict=True))
        ]
        for position in self._targets:
            arrays[position].setflags(write=self._context.writable)
        return arrays

    def _move(self, stored: Array) -> dict[int, int]:
        overflows = {}
        source, slab = stored.data, self._slab.data
        moves = zip(self._recipes, self._starts, self._places, strict=True)
        for position, (recipe, start, place) in enumerate(moves):
            dtype, _, length = recipe.spec
            target = self._targets.get(position)
            if target is None and dtype == recipe.source:
                slab[place : place + length] = source[start : start + length]
                continue
            out = (
                self._slab[place : place + recipe.result_bytes].view(dtype)
                if target is None
                else target.reshape(-1)
            )
            values = stored[start : start + length].view(recipe.source)
            if count := converter(recipe.source, dtype, recipe.truncate)(values, out):
                overflows[position] = count
        return overflows

    def results(self) -> Results:
        return self._results


class CheckWork:
    """Reads that keep nothing, and only have to pass."""

    def __init__(self, reads: Sequence[reading.Read]) -> None:
        self._reads = reads
        self.steps: Sequence[Step] = reads or [NoRead()]

    def results(self) -> Results:
        reading.check_reads(self._reads)
        return Results([np.zeros((), np.int64)], {}, {})


def span_bytes(index: Index, rows: Column) -> int:
    """From the start of the first of these neighbours to the end of the last."""
    return int(index.offsets[rows[-1]] + index.lengths[rows[-1]] - index.offsets[rows[0]])
