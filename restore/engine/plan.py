"""Turns a request into a plan: units, the steps of each, and the rows that those run.

A plan is data. It is made with NumPy, with no object for a chunk or a small tensor, and under no lock.
"""

import contextlib
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from formats.dtypes import Array
from formats.errors import CheckpointError, LimitError, size_text
from formats.layout import boxes, reading
from formats.layout.buffers import ALIGNMENT, aligned_empty
from formats.layout.index import NO_CHECKSUM, NO_FILE, Column, Index, Piece
from formats.storage import File, ReadSizes
from formats.storage.local import LOCAL_READ_SIZES, natively
from restore.engine import headroom, native
from restore.engine.casts import native_cast
from restore.engine.destinations import Destination, FileView, ResultMemory
from restore.engine.grouping import group_slots
from restore.engine.memory import LEAST_MAPPED_BYTES, Arena, address_of
from restore.engine.patterns import Pattern, find_pattern
from restore.engine.piece_units import PieceUnit
from restore.engine.row_units import RowUnit, Slab
from restore.engine.tables import FLOAT_TYPES, ROW, STEP, Mode, whole_elements
from restore.engine.units import Context, Unit
from restore.request.items import Recipe, Request
from restore.request.options import Options

RATE_SLICES_PER_SECOND = 50
_MOST_SEATS = 16
_LEAST_SLICED_BYTES = 128 << 10  # a smaller tensor takes less time to read than a unit of its own does
_LEAST_GAP_BYTES = 12 << 10  # reading fewer costs less than one more system call does
_LEAST_CHECKED_BYTES = 256 << 10  # less than a worker's own buffer, and quicker to read than to ask about
_MOST_SMALL_SLABS = 512
_ONLY_IN_PYTHON = -1  # in place of a CAST_ or FLOAT_ constant


@dataclass
class Plan:
    units: list[Unit]
    """In file order, after the guard if there is one."""
    has_guard: bool
    """Whether the first unit checks ranges that vouch for all the tensors at once."""
    rows: Array
    steps: Array
    first_steps: Column  # of each unit, and then the number of steps
    unit_numbers: Column  # by slot
    positions: Column  # by slot, within its unit
    context: Context
    read_sizes: ReadSizes


def make_plan(index: Index, request: Request, options: Options, destination: Destination) -> Plan:
    try:
        return _Planner(index, request, options, destination).plan()
    except MemoryError as error:
        raise LimitError(
            f"{error}. Restore fewer tensors, slices, or a narrower dtype.", path=index.path
        ) from None


def check_memory(needed: int, limit: int | None, path: str) -> None:
    if limit is None and needed < _LEAST_CHECKED_BYTES:
        return
    allowed = headroom.available_bytes() if limit is None else limit
    if needed > allowed:
        bound = "the memory that is free" if limit is None else "memory_limit"
        raise LimitError(
            f"the tensors need {needed:,} bytes ({size_text(needed)}), but {bound} is {allowed:,} bytes "
            f"({size_text(allowed)}). Restore fewer tensors, slices, or a narrower dtype.",
            path=path,
        )


def _kernels(recipe: Recipe, counts_non_finite: bool) -> tuple[int, int]:
    """The CAST_ and FLOAT_ constants for a recipe's rows."""
    source, result = recipe.source.dtype_name, recipe.type.dtype_name
    cast = (native_cast(source, result, recipe.truncate) or _ONLY_IN_PYTHON) if recipe.is_cast else 0
    is_counted = counts_non_finite and (recipe.type.is_floating or "complex" in result)
    return cast, FLOAT_TYPES.get(source, _ONLY_IN_PYTHON) if is_counted else 0


class _Planner:
    """Its arrays are by slot."""

    def __init__(self, index: Index, request: Request, options: Options, destination: Destination) -> None:
        self.index, self.request, self.options = index, request, options
        self.read_sizes = max((file.read_sizes for file in index.files), default=LOCAL_READ_SIZES)
        self.file_ids = {file: number for number, file in enumerate(index.files)}
        read_bytes = whole_elements(self.read_sizes.split_bytes)
        if rate := options.max_bytes_per_second:  # short reads keep the rate even
            read_bytes = whole_elements(min(read_bytes, max(4096, rate / RATE_SLICES_PER_SECOND)))
        self.context = Context(
            index, request, options, destination.keeps_results, list(index.files), read_bytes
        )

        def column(values: list[float] | list[bool] | list[int], dtype: type) -> Array:
            return np.array(values, dtype)[request.recipe_ids]

        recipes = request.distinct_recipes
        self.outputs = destination.outputs(index, request)
        self.modes = np.full(len(request.names), Mode.FRESH if destination.keeps_results else Mode.CHECK)
        self.addresses = np.zeros(len(request.names), np.int64)
        self.is_staged = np.zeros(len(request.names), bool)
        self._note_outputs()
        is_lazy = np.zeros(len(request.names), bool)
        is_lazy[list(request.lazy - self.outputs.keys())] = True
        # Floats, because a damaged index may claim more than 64 bits can count.
        sizes = column([recipe.result_bytes for recipe in recipes], np.float64)
        check_memory(
            int(sizes[(self.modes == Mode.FRESH) & ~is_lazy].sum()), options.memory_limit, index.path
        )
        self.sizes = np.minimum(sizes, 2.0**60).astype(np.int64)
        kernels = [_kernels(recipe, options.count_non_finite) for recipe in recipes]
        self.casts, self.float_types = (column([each[at] for each in kernels], np.int64) for at in (0, 1))

        can_have_rows = column([not x.dequantize and not x.source.is_object for x in recipes], bool)
        can_have_rows &= ~is_lazy
        is_plain = index.file_ids[request.rows] != NO_FILE
        if options.verify and index.blocks:  # only blocks can vouch for a tensor with no checksum of its own
            has_blocks = np.array([file in index.blocks for file in index.files])[
                index.file_ids[request.rows]
            ]
            is_plain &= ~has_blocks | (index.checksums[request.rows] != NO_CHECKSUM)
        # Only the native workers are quick at following a pattern.
        self.can_gather = (self.modes <= Mode.COPY) & ~self.is_staged & bool(native.workers)
        self.can_gather &= (self.casts != _ONLY_IN_PYTHON) & (self.float_types == 0)
        self.picks = np.zeros((len(request.names), 2), np.int64)  # the pattern and `skipped` of a whole row
        if (is_sliced := column([x.box is not None for x in recipes], bool)).any():
            is_eligible = is_sliced & is_plain & can_have_rows & self.can_gather
            is_plain &= ~is_sliced | self._pick_from_wholes(is_eligible)
        self.is_whole = can_have_rows & is_plain
        self.runs = {
            slot: runs
            for slot in np.flatnonzero(can_have_rows & ~is_plain).tolist()
            if (runs := self._find_runs(slot))
        }
        self.has_rows = self.is_whole.copy()
        self.has_rows[list(self.runs)] = True

    def _note_outputs(self) -> None:
        views = {slot: x.address for slot, x in self.outputs.items() if isinstance(x, FileView)}
        arrays = {slot: address_of(x) for slot, x in self.outputs.items() if isinstance(x, np.ndarray)}
        self.modes[list(self.outputs)], self.is_staged[list(self.outputs)] = Mode.COPY, True
        self.modes[list(views)] = Mode.MAPPED
        for addresses in (views, arrays):
            self.addresses[list(addresses)], self.is_staged[list(addresses)] = list(addresses.values()), False

    def _file_id(self, file: File) -> int:
        if file not in self.file_ids:
            self.file_ids[file] = len(self.context.files)
            self.context.files.append(file)
        return self.file_ids[file]

    def _address_of(self, pattern: Pattern) -> int:
        self.context.patterns[address := address_of(pattern.table)] = pattern
        return address

    def _pick_from_wholes(self, is_eligible: Array) -> Array:
        """Which slices are picked out of a read of their whole tensor, which small neighbours can share."""
        index, request = self.index, self.request
        slots = np.flatnonzero(is_eligible)
        files = index.file_ids[request.rows[slots]]
        is_native = np.zeros(len(index.files), bool)
        for file in set(files.tolist()):  # asking a file may open it
            is_native[file] = bool(natively(index.files[file]))
        slots = slots[is_native[files]]
        picks = np.zeros((len(request.distinct_recipes), 2), np.int64)
        numbers, firsts = np.unique(request.recipe_ids[slots], return_index=True)
        for number, row in zip(numbers.tolist(), request.rows[slots[firsts]].tolist(), strict=True):
            recipe, kind = request.distinct_recipes[number], index.kind(row)
            if recipe.box and recipe.result_bytes:
                shape, sizes = boxes.box_shape(recipe.box), (recipe.source.itemsize, recipe.type.itemsize)
                all_of, is_small = boxes.box_at(None, shape), kind.nbytes < _LEAST_SLICED_BYTES
                gap = _LEAST_SLICED_BYTES if is_small else _LEAST_GAP_BYTES
                pattern = find_pattern(kind.shape, recipe.box, shape, all_of, sizes, gap)
                spans_most = kind.nbytes - (pattern.end - pattern.first) < kind.nbytes // 16
                if is_small or (spans_most and not pattern.is_sparse and not pattern.is_run):
                    picks[number] = self._address_of(pattern), -pattern.first
        self.picks[slots] = picks[request.recipe_ids[slots]]
        is_picked: Array = self.picks[:, 0] != 0
        return is_picked

    def _find_runs(self, slot: int) -> list[tuple[int, ...]]:
        """The rows of a slice or of a tensor in pieces. None if it needs a `PieceUnit`."""
        row, recipe = self.request.rows.item(slot), self.request.recipe(slot)
        if not recipe.result_bytes:
            return []
        box = boxes.box_at(None, self.index.kind(row).shape) if recipe.box is None else recipe.box
        shape, itemsizes = boxes.box_shape(box), (recipe.source.itemsize, recipe.type.itemsize)
        runs: list[tuple[int, ...]] = []
        with contextlib.suppress(CheckpointError):  # a PieceUnit meets that error again, and fails alone
            for piece, in_piece, in_result, number in reading.find_parts(self.index, row, box):
                if piece.decoder or piece.swapped or piece.transposed:
                    return []
                gap = max(piece.file.read_sizes.gap_bytes, _LEAST_GAP_BYTES)
                pattern = find_pattern(piece.shape, in_piece, shape, in_result, itemsizes, gap)
                if not pattern.is_run and not (self.can_gather[slot] and natively(piece.file)):
                    return []
                runs += self._cut(piece, number, pattern)
        return runs

    def _cut(self, piece: Piece, number: int, pattern: Pattern) -> Iterator[tuple[int, ...]]:
        """File, offset, length, checksum, piece, start, pattern and whether it is kept, for a piece's rows.

        Verifying also reads the rest of the checksummed range that holds the wanted bytes.
        """
        first, end, file = pattern.first, pattern.end, self._file_id(piece.file)
        table = 0 if pattern.is_run else self._address_of(pattern)
        checked = self.index.checked_range(piece, first, end) if self.options.verify else None
        expected = (checked.checksum or 0) if checked else NO_CHECKSUM
        before = checked.offset - piece.offset if checked else first
        after = before + checked.length if checked else end
        for low, high, is_kept in ((before, first, False), (first, end, True), (end, after, False)):
            if low < high:
                yield (
                    file,
                    piece.offset + low,
                    high - low,
                    expected,
                    number,
                    pattern.start,
                    table * is_kept,
                    is_kept,
                )

    def plan(self) -> Plan:
        request, count = self.request, len(self.request.names)
        classes = np.where(self.is_whole & ~self.is_staged, self.modes == Mode.MAPPED, -1)
        order, opens = group_slots(
            self.index, request.rows, self.sizes, classes, self.read_sizes, self.context.read_bytes
        )
        has_guard = bool(self.options.verify and self.index.guards and count)
        firsts = np.concatenate([[0] * has_guard, np.flatnonzero(opens), [count]]).astype(np.int64)
        self.numbers, self.positions = np.empty(count, np.int64), np.empty(count, np.int64)
        self.numbers[order] = np.cumsum(opens) - 1 + has_guard
        self.positions[order] = np.arange(count) - firsts[self.numbers[order]]
        slabs, places = self._allocate(order, firsts)
        rows, row_units = self._split(*self._make_rows(order, has_guard))
        first_rows = np.searchsorted(row_units, np.arange(len(firsts)))

        outputs: dict[int, dict[int, ResultMemory]] = {}
        for slot, output in self.outputs.items():
            outputs.setdefault(self.numbers.item(slot), {})[self.positions.item(slot)] = output
        units: list[Unit] = []
        bounds = zip(
            firsts.tolist(), firsts[1:].tolist(), first_rows.tolist(), first_rows[1:].tolist(), strict=False
        )
        for number, (first, end, first_row, end_row) in enumerate(bounds):
            own: Mapping[int, ResultMemory] = outputs.get(number, {})
            if first_row == end_row:
                units.append(PieceUnit(self.context, order[first:end], own))
            else:
                slots, its_rows = order[first:end], rows[first_row:end_row]
                units.append(
                    RowUnit(self.context, slots, own, its_rows, first_row, slabs[number], places[first:end])
                )
        steps, first_steps = self._make_steps(units, firsts, first_rows, rows, row_units)
        return Plan(
            units,
            has_guard,
            rows,
            steps,
            first_steps,
            self.numbers,
            self.positions,
            self.context,
            self.read_sizes,
        )

    def _allocate(self, order: Column, firsts: Column) -> tuple[list[Slab | Array | None], Column]:
        """Each unit's slab of fresh memory, and each result's place in its slab, in file order."""
        is_fresh = (self.has_rows & (self.modes == Mode.FRESH))[order]
        sizes = np.where(is_fresh, self.sizes[order] + -self.sizes[order] % ALIGNMENT, 0)
        ends = np.concatenate([[0], np.cumsum(sizes)])
        slab_bytes, fresh_counts = (
            np.diff(ends[firsts]),
            np.diff(np.concatenate([[0], np.cumsum(is_fresh)])[firsts]),
        )
        # A small slab is quicker to place in the arena too, but very many would waste much of their pages.
        is_mapped = slab_bytes >= LEAST_MAPPED_BYTES
        is_mapped |= is_mapped.any() and np.count_nonzero(~is_mapped) <= _MOST_SMALL_SLABS
        mapped_bytes = np.where(is_mapped, slab_bytes + -slab_bytes % mmap.PAGESIZE, 0)
        bases = np.cumsum(mapped_bytes) - mapped_bytes
        slabs: list[Slab | Array | None] = [None] * len(slab_bytes)
        if (mapped := np.flatnonzero(mapped_bytes)).size:
            arena = Arena.reserve(int(mapped_bytes.sum()))
            for number, offset, nbytes in zip(
                *(x.tolist() for x in (mapped, bases[mapped], slab_bytes[mapped])), strict=True
            ):
                slabs[number] = Slab(arena, offset, nbytes)
            bases += arena.address
        for number in np.flatnonzero((fresh_counts > 0) & (mapped_bytes == 0)).tolist():
            slabs[number] = slab = aligned_empty(slab_bytes.item(number))
            bases[number] = address_of(slab)
        numbers = self.numbers[order]
        places = ends[:-1] - ends[firsts[numbers]]
        self.addresses[order[is_fresh]] = (bases[numbers] + places)[is_fresh]
        return slabs, places

    def _make_rows(self, order: Column, has_guard: bool) -> tuple[Array, Column]:
        """A row for each run of bytes, however long, in order of unit; and each row's unit."""
        slots = order[self.is_whole[order]]
        rows = np.zeros(len(slots), ROW)
        index, stored = self.index, self.request.rows[slots]
        rows["file"] = index.file_ids[stored]
        rows["offset"], rows["length"] = index.offsets[stored], index.lengths[stored]
        rows["expected"] = index.checksums[stored] if self.options.verify else NO_CHECKSUM
        if self.context.patterns:
            rows["pattern"], rows["skipped"] = self.picks[slots].T
        self._direct(rows, slots)
        parts = [(rows, self.numbers[slots])]
        if self.runs:
            slots = np.repeat(list(self.runs), list(map(len, self.runs.values())))
            rows, is_kept = _table_of([run for runs in self.runs.values() for run in runs])
            self._direct(rows, slots)
            rows["mode"][~is_kept], rows["cast"][~is_kept], rows["float_type"][~is_kept] = Mode.CHECK, 0, 0
            parts.append((rows, self.numbers[slots]))
        if has_guard:
            rows, _ = _table_of(
                [
                    (
                        self._file_id(each.file),
                        each.offset,
                        each.length,
                        each.checksum or 0,
                        number,
                        0,
                        0,
                        False,
                    )
                    for number, each in enumerate(self.index.guards)
                ]
            )
            rows["mode"] = Mode.CHECK
            parts.append((rows, np.zeros(len(rows), np.int64)))
        if len(parts) == 1:
            return parts[0]
        rows, units = (np.concatenate(each) for each in zip(*parts, strict=True))
        by_unit = np.argsort(units, kind="stable")
        return rows[by_unit], units[by_unit]

    def _direct(self, rows: Array, slots: Column) -> None:
        """Tell each row where its slot's result lies, and how it is made."""
        rows["address"], rows["mode"] = self.addresses[slots] + rows["start"], self.modes[slots]
        rows["cast"], rows["float_type"] = self.casts[slots], self.float_types[slots]
        rows["position"] = self.positions[slots]

    def _split(self, rows: Array, units: Column) -> tuple[Array, Column]:
        """Cut the long rows, so that several workers can share a tensor."""
        size = whole_elements(self.read_sizes.split_bytes)
        counts = np.maximum(1, -(-rows["length"] // size))
        if counts.sum() == len(rows):
            return rows, units
        examples = np.zeros(len(self.numbers) + 1, np.int64)  # a long row's unit has one slot
        examples[self.numbers] = self.request.recipe_ids
        itemsizes = np.array([(x.source.itemsize, x.type.itemsize) for x in self.request.distinct_recipes])
        skipped = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * size
        rows, units = np.repeat(rows, counts), np.repeat(units, counts)
        source_size, result_size = itemsizes[examples[units]].T
        rows["offset"] += skipped
        rows["length"] = np.minimum(rows["length"] - skipped, size)
        rows["skipped"] += skipped
        for column in ("address", "start"):
            rows[column] += np.where(rows["pattern"], 0, skipped // source_size * result_size)
        return rows, units

    def _make_steps(
        self, units: list[Unit], firsts: Column, first_rows: Column, rows: Array, row_units: Column
    ) -> tuple[Array, Column]:
        """One step for a group of neighbours, and one for each row of any other unit."""
        row_counts = np.diff(first_rows)
        is_group = np.diff(firsts) > 1
        counts = np.where(is_group, 1, row_counts)
        for number in np.flatnonzero(row_counts == 0).tolist():
            pieces = self.index.pieces(self.request.rows.item(units[number].slots[0]))[:_MOST_SEATS]
            stored_bytes = sum(piece.length for piece in pieces)
            counts[number] = min(
                _MOST_SEATS, max(1, len(pieces), -(-stored_bytes // self.read_sizes.split_bytes))
            )
        first_steps = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        owners = np.repeat(np.arange(len(units)), counts)
        steps = np.zeros(len(owners), STEP)
        is_seat = row_counts[owners] == 0
        steps["next_row"] = np.where(
            is_seat, 0, first_rows[owners] + np.arange(len(owners)) - first_steps[owners]
        )
        steps["end_row"] = np.where(is_group[owners], first_rows[owners + 1], steps["next_row"] + ~is_seat)
        needs_python = row_counts == 0
        needs_python[row_units[np.minimum(rows["cast"], rows["float_type"]) == _ONLY_IN_PYTHON]] = True
        needs_python[self.numbers[self.is_staged]] = True
        steps["needs_python"] = needs_python[owners]
        return steps, first_steps


def _table_of(runs: list[tuple[int, ...]]) -> tuple[Array, Array]:
    rows = np.zeros(len(runs), ROW)
    *columns, is_kept = np.array(runs, np.int64).T
    for name, column in zip(
        ("file", "offset", "length", "expected", "piece", "start", "pattern"), columns, strict=True
    ):
        rows[name] = column
    return rows, is_kept.astype(bool)
