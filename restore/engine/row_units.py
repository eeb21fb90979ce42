"""Units that the plan's rows describe, and the Python runner for those rows.

Native workers run the rows of local files. This runner takes the rest: buckets, rare casts, staged
destinations, a read that failed, and everything in an install without a compiler.
"""

import contextlib
import itertools
import operator
from collections import namedtuple
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from formats.dtypes import Array, DType, Shape, byte_view
from formats.errors import CheckpointError
from formats.layout.buffers import scratch
from formats.layout.index import NO_CHECKSUM, Column, Piece
from formats.layout.sinks import PieceRouter, Sink
from restore.engine.casts import converter
from restore.engine.destinations import FileView, ResultMemory
from restore.engine.memory import Arena
from restore.engine.sinks import CastSink, count_non_finite
from restore.engine.tables import FINDINGS, ROW, Mode, whole_elements
from restore.engine.units import Context, Findings, Turn, Unit
from restore.request.items import Recipe
from restore.runtime.threads import LOCK

_RowRecord: Any = namedtuple("_RowRecord", ROW.names)  # type: ignore


class Slab(NamedTuple):
    """A unit's place in the arena."""

    arena: Arena
    offset: int
    nbytes: int


class RowUnit(Unit):
    """Tensors that are runs of plain bytes. Those in fresh memory are views of one slab, at `places`."""

    def __init__(
        self,
        context: Context,
        slots: Column,
        outputs: Mapping[int, ResultMemory],
        rows: Array,
        first_row: int,
        slab: Slab | Array | None,
        places: Column,
    ) -> None:
        super().__init__(context, slots, outputs)
        self._rows, self._first_row, self._slab, self._places = rows, first_row, slab, places
        self._errors: dict[int, CheckpointError] = {}

    def _memory(self) -> Array:
        """The slab's array is made only now, so that starting a restore costs no time per tensor."""
        with LOCK:
            if isinstance(slab := self._slab, Slab):
                slab = self._slab = slab.arena.block(slab.offset, slab.nbytes)
        assert slab is not None
        return slab

    @property
    def can_run_again(self) -> bool:
        return all(isinstance(each, np.ndarray | FileView) for each in self.outputs.values())

    def fraction(self) -> float:
        total = self._rows["length"].sum()
        return float(self._rows["done"].sum() / total) if total else 0.0

    def reset(self) -> None:
        for column in FINDINGS:
            self._rows[column] = 0
        self._errors.clear()
        if isinstance(self._slab, np.ndarray):  # `findings` may have begun
            self._slab.setflags(write=True)

    def discard(self) -> None:
        super().discard()
        if self._slab is not None:
            self._memory()  # its pages go back when it is dropped

    def run(self, turn: Turn) -> tuple[int, bool]:
        step = turn.step
        rows = self._rows[step["next_row"] - self._first_row : step["end_row"] - self._first_row]
        before = int(rows["done"].sum())
        if len(rows) > 1:
            self._run_neighbours(rows, turn)
        else:
            self._run_row(rows[0], turn)
        done = int(rows["done"].sum())
        return done - before, done == rows["length"].sum()

    def _run_row(self, row: np.void, turn: Turn) -> None:
        file = self.context.files[row["file"]]
        end = min(int(row["length"]), int(row["done"]) + turn.budget)
        is_direct = row["mode"] == Mode.FRESH and not (row["pattern"] or self._recipe(row).is_cast)
        while (length := end - int(row["done"])) > 0:
            offset = int(row["offset"] + row["done"])
            if is_direct:
                with self._window(row, length) as out:
                    file.read_into(out.data, offset)
                    self._account(row, out, out)
            else:
                stored = scratch(min(length, whole_elements(file.read_sizes.chunk_bytes)))
                turn.fetch(file, stored.data, offset)
                self._consume(row, stored)

    def _run_neighbours(self, rows: Array, turn: Turn) -> None:
        file, first = self.context.files[rows["file"][0]], int(rows["offset"][0])
        span = scratch(int(rows["offset"][-1] + rows["length"][-1]) - first)
        is_fetched = True
        try:
            turn.fetch(file, span.data, first)
        except CheckpointError:
            if file.read_sizes.remote:  # it has been retried already
                raise
            is_fetched = False  # one bad sector must not fail the tensors beside it
        if is_fetched and self._copy_plainly(rows, span):
            return
        for row in rows:
            offset = int(row["offset"] + row["done"])
            stored = span[offset - first : row["offset"] + row["length"] - first]
            try:
                if not is_fetched:
                    turn.fetch(file, stored.data, offset)
                self._consume(row, stored)
            except CheckpointError as error:
                self._errors[int(row["position"])], row["done"] = error, row["length"]

    def _copy_plainly(self, rows: Array, span: Array) -> bool:
        """The usual case of many small tensors, without a NumPy call for each. False if it is another."""
        context = self.context
        recipes = map(context.request.distinct_recipes.__getitem__, set(self._recipe_ids().tolist()))
        is_unusual = self.outputs or context.options.count_non_finite or not context.keeps_results
        if (
            is_unusual
            or rows["done"].any()
            or rows["pattern"].any()
            or any(recipe.is_cast for recipe in recipes)
        ):
            return False
        stored, slab, update = span.data, self._memory().data, context.index.algorithm.update
        starts = rows["offset"] - rows["offset"][0]
        parts = [
            stored[at : at + size] for at, size in zip(starts.tolist(), rows["length"].tolist(), strict=True)
        ]
        for place, part in zip(self._places[rows["position"]].tolist(), parts, strict=True):
            slab[place : place + len(part)] = part
        if rows["expected"].max() != NO_CHECKSUM:
            rows["checksum"] = [update(part, 0) for part in parts]
        rows["done"] = rows["length"]
        return True

    def _recipe_ids(self) -> Column:
        return self.context.request.recipe_ids[self.slots]

    def _recipe(self, row: np.void) -> Recipe:
        return self.context.request.recipe(self.slots[row["position"]])

    def _consume(self, row: np.void, stored: Array) -> None:
        if row["mode"] in (Mode.CHECK, Mode.MAPPED):
            self._account(row, stored, stored)
            return
        recipe = self._recipe(row)
        if row["pattern"]:
            self._gather(row, stored.view(recipe.source.dtype), recipe)
            self._account(row, stored, stored)
            return
        with self._window(row, len(stored)) as out:
            if recipe.is_cast:
                convert = converter(recipe.source.dtype, recipe.dtype, recipe.truncate)
                row["overflows"] += convert(stored.view(recipe.source.dtype), out.view(recipe.dtype))
            else:
                out[:] = stored
            self._account(row, stored, out)

    def _gather(self, row: np.void, values: Array, recipe: Recipe) -> None:
        pattern, position = self.context.patterns[int(row["pattern"])], int(row["position"])
        out: Any = self.outputs.get(position)
        if out is None:
            out = np.ndarray(recipe.shape, recipe.dtype, self._memory(), self._places[position])
        out = out.reshape(pattern.result_shape)
        sink = CastSink(out, values.dtype, recipe.truncate) if recipe.is_cast else Sink(out)
        piece = Piece(self.context.files[row["file"]], 0, 0, pattern.piece_shape)
        first = (pattern.first + int(row["skipped"] + row["done"])) // values.itemsize
        PieceRouter(sink, piece, pattern.in_piece, pattern.in_result).put(values, first)
        row["overflows"] += sum(getattr(sink, "overflows", ()))

    def _account(self, row: np.void, stored: Array, result: Array) -> None:
        if row["expected"] != NO_CHECKSUM:
            row["checksum"] = self.context.index.algorithm.update(stored.data, int(row["checksum"]))
        if row["float_type"]:
            nans, infinities = count_non_finite(result.view(self._recipe(row).dtype))
            row["nans"] += nans
            row["infinities"] += infinities
        row["done"] += len(stored)

    def _window(self, row: np.void, stored_bytes: int) -> contextlib.AbstractContextManager[Array]:
        """The result's bytes for the row's next `stored_bytes`."""
        recipe, position = self._recipe(row), int(row["position"])
        done, nbytes = (
            each // recipe.source.itemsize * recipe.type.itemsize for each in (int(row["done"]), stored_bytes)
        )
        start, output = int(row["start"]) + done, self.outputs.get(position)
        if output is None:
            return contextlib.nullcontext(self._memory()[self._places[position] + start :][:nbytes])
        if isinstance(output, np.ndarray):
            return contextlib.nullcontext(byte_view(output)[start : start + nbytes])
        assert not isinstance(output, FileView)
        return output.window(start, nbytes)

    def findings(self) -> Findings:
        rows, findings = self._rows, Findings(self._results(), self._errors)
        if len(self.slots) > 1 and not self.context.options.on_checksum:  # each row is a whole tensor
            is_damaged = (rows["checksum"] != rows["expected"]) & (rows["expected"] != NO_CHECKSUM)
            rows = rows[is_damaged | (rows["overflows"] + rows["nans"] + rows["infinities"] > 0)]
        records = (_RowRecord(*each) for each in rows.tolist())
        for (position, piece), parts in itertools.groupby(records, operator.attrgetter("position", "piece")):
            self._judge_piece(position, piece, list(parts), findings)
        return findings

    def _judge_piece(self, position: int, number: int, rows: list[Any], findings: Findings) -> None:
        index, checksum = self.context.index, rows[0].checksum
        if rows[0].expected != NO_CHECKSUM:
            for row in rows[1:]:
                checksum = index.algorithm.combine(checksum, row.checksum, row.length)
            if checksum != rows[0].expected or self.context.options.on_checksum:
                is_guard = not len(self.slots)
                pieces = (
                    index.guards
                    if is_guard
                    else index.pieces(self.context.request.rows[self.slots[position]])
                )
                checked = pieces[number]._replace(
                    offset=rows[0].offset, length=sum(row.length for row in rows), checksum=rows[0].expected
                )
                self._compare(position, checked, checksum, findings)
        if overflows := sum(row.overflows for row in rows):
            findings.overflows[position] = findings.overflows.get(position, 0) + overflows
        if any(row.nans or row.infinities for row in rows):
            nans, infinities = findings.non_finite.get(position, (0, 0))
            nans, infinities = nans + sum(x.nans for x in rows), infinities + sum(x.infinities for x in rows)
            findings.non_finite[position] = nans, infinities

    def _results(self) -> list[Any]:
        context = self.context
        if not context.keeps_results or not len(self.slots):
            return [None] * max(1, len(self.slots))
        recipes, ids = context.request.distinct_recipes, self._recipe_ids().tolist()
        slab, places, options = None, self._places.tolist(), context.options
        dtypes = {x: recipes[x].type.bits_dtype if options.as_bits else recipes[x].dtype for x in set(ids)}
        if self._slab is not None:
            slab = self._memory()
            slab.setflags(write=options.writable)
            shape, dtype = recipes[ids[0]].shape, dtypes[ids[0]]
            if len(ids) > 1 and ids.count(ids[0]) == len(ids) and shape and not self.outputs:
                # Rows of one array are much quicker to make than separate views.
                inner = np.ndarray(shape, dtype, slab).strides
                return list(np.ndarray((len(ids), *shape), dtype, slab, 0, (places[1], *inner)))
        return [
            _result(self.outputs[position], recipes[number].shape, dtypes[number], options.writable)
            if position in self.outputs
            else np.ndarray(recipes[number].shape, dtypes[number], slab, places[position])
            for position, number in enumerate(ids)
        ]


def _result(output: ResultMemory, shape: Shape, dtype: DType, writable: bool) -> Any:
    if isinstance(output, FileView):
        return np.ndarray(shape, dtype, output.mapping, output.offset)
    if not isinstance(output, np.ndarray):
        return output.close()
    view = output.view()
    view.setflags(write=writable)
    return view
