"""From a match, or a request by name, to a restore that has yet to start."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

import numpy as np

from formats.checkpoint import Checkpoint
from formats.dtypes import OBJECT, Array, byte_view
from formats.errors import MismatchError
from formats.layout import boxes
from formats.layout.boxes import Box
from formats.layout.index import NO_CHECKSUM, NO_FILE, Index
from restore.engine.destinations import Destination
from restore.engine.plan import check_memory
from restore.engine.restore import Restore
from restore.engine.scattering import are_runs, split
from restore.matching.catalogue import Catalogue
from restore.matching.composing import Expression, peel_cuts, with_rows
from restore.matching.futures import FutureFile, host_array
from restore.matching.match import Fill, Match, tie_problem
from restore.matching.reuse import find_reuse
from restore.request.items import Item, Request, from_items
from restore.request.options import Options
from restore.runtime.combinators import derive
from restore.runtime.future import Spec, TensorFuture
from restore.runtime.lending import Borrower

_QUICK_BYTES = 16 << 10  # handing less to a worker would cost more than the work
_Boxes: TypeAlias = Sequence[Box] | None  # that are read as one; None is the whole


def plan(
    found: Match,
    options: Options,
    destination: Destination | None = None,
    live: Mapping[str, Array] | None = None,
) -> Restore:
    """Its tensors have the names of `found.fills`, and no two share memory.

    `live` has the arrays that they are to replace, by the same names. A delta draws on those that are its
    base's, and an unchanged result is that very array.
    """
    catalogue, truncate = found.catalogue, found.policy.truncate
    keys, rows = catalogue.index.names, catalogue.rows
    items: list[Item] = []
    composed: dict[str, Expression] = {}
    groups: dict[str, list[_Boxes]] = {}
    for name, fill in found.fills.items():
        source, leaf = fill.sources[0], fill.leaf
        if len(fill.sources) == 1 and isinstance(source, str) and leaf.boxes is None:  # the usual case
            items.append(Item(name, keys[rows[source]], fill.type, truncate, target=leaf.target))
            continue
        groups[name] = _groups(fill, catalogue, options)
        for number, (source, wanted) in enumerate(itertools.product(fill.sources, groups[name])):
            box, blocks = _extent(fill, wanted)
            whole, where = peel_cuts(source, catalogue, box)
            if isinstance(whole, str):
                key = keys[rows[whole]]
            else:
                composed[key := _spare_name(name, catalogue.index.rows, composed)] = whole
            item = Item(_read_name(name, number), key, fill.type, truncate, index=where, blocks=blocks)
            items.append(item if number else item._replace(target=leaf.target))
    index, kept = catalogue.index, dict[str, Array]()
    if catalogue.can_reuse:
        plain = from_items(index, [item for item in items if item.key not in composed])
        checkpoint, _, kept = find_reuse(Checkpoint(index, ExitStack()), plain, live or {})
        index = checkpoint.index
    if composed:
        index = with_rows(index, catalogue, composed)
    restore = _plan(catalogue, index, from_items(index, items), options, destination, kept)
    results = {
        name: _result(fill, groups[name], restore.tensors)
        for name in groups
        if len((fill := found.fills[name]).sources) > 1 or _gives_dict(fill)
    }
    if results:
        restore.present({name: results.get(name) or restore.tensors[name] for name in found.fills})
    return restore


def plan_request(
    catalogue: Catalogue,
    request: Request,
    options: Options,
    destination: Destination | None = None,
    live: Mapping[str, Array] | None = None,
) -> Restore:
    """`plan`, for a request of `catalogue.index`."""
    checkpoint, _, kept = find_reuse(Checkpoint(catalogue.index, ExitStack()), request, live or {})
    return _plan(catalogue, checkpoint.index, request, options, destination, kept)


def _plan(
    catalogue: Catalogue,
    index: Index,
    request: Request,
    options: Options,
    destination: Destination | None,
    kept: Mapping[str, Array],
) -> Restore:
    unread = {name: TensorFuture.ready(name, array) for name, array in kept.items()}
    if index.format == "tensors" and destination is None:
        unread = _borrow(index, request, options)
    rest = request.without(unread) if unread else request
    restore = Restore(Checkpoint(index, ExitStack()), rest, options, destination, close=catalogue.hold())
    if unread:
        futures = {name: unread.get(name) or restore.tensors[name] for name in request.names}
        restore.present(futures, unread.values())
    return restore


def _borrow(index: Index, request: Request, options: Options) -> dict[str, TensorFuture]:
    """The results that are whole tensors of `Tensors`, uncast. They need no engine, and often no copy."""
    borrower, futures, copied_bytes = Borrower(), {}, 0

    def own(file: FutureFile, value: Any) -> Any:
        array = borrower.writable(host_array(value), file.lender)
        array.setflags(write=options.writable)
        return options.convert(array) if options.convert else array

    files = index.file_ids[request.rows].tolist()
    for name, number, recipe in zip(request.names, files, request.recipes, strict=True):
        is_plain = number != NO_FILE and recipe.box is None and not recipe.is_cast
        if is_plain and name not in request.targets and name not in request.blocks:
            file: Any = index.files[number]
            is_quick = recipe.result_bytes <= _QUICK_BYTES and not options.convert
            make = functools.partial(own, file)
            futures[name] = derive(TensorFuture(name, recipe), [file.available], make, is_quick=is_quick)
            copied_bytes += 0 if file.lender else recipe.result_bytes
    check_memory(copied_bytes, options.memory_limit, index.path)
    return futures


def _read_name(name: str, number: int) -> str:
    """The further sources of a tie, and further boxes, are read under names that no model has."""
    return f"{name}\0{number}" if number else name


def _spare_name(name: str, *taken: Mapping[str, Any]) -> str:
    while any(name in each for each in taken):
        name += "'"
    return name


def _gives_dict(fill: Fill) -> bool:
    return fill.leaf.boxes is not None and len(fill.leaf.boxes) != 1


def _groups(fill: Fill, catalogue: Catalogue, options: Options) -> list[_Boxes]:
    """A leaf's boxes are read as one, unless that would read what lies between them for nothing."""
    wanted, source, index = fill.leaf.boxes, fill.sources[0], catalogue.index
    if wanted is None or len(wanted) == 1:
        return [wanted]
    if not wanted:
        return []
    has_one_checksum = isinstance(source, str) and index.checksums[catalogue.rows[source]] != NO_CHECKSUM
    if not all(map(all, wanted)) or (options.verify and has_one_checksum and not index.blocks):
        return [wanted]
    groups, end = list[list[Box]](), -1
    for box in sorted(wanted, key=lambda box: box[0].start):
        if box[0].start > end:
            groups.append([])
        groups[-1].append(box)
        end = max(end, box[0].stop)
    return list(groups)


def _extent(fill: Fill, wanted: _Boxes) -> tuple[Box | None, tuple[Box, ...] | None]:
    """The box to read, unless that is the whole. Also the blocks to deal it out to, unless views will do."""
    if wanted is None:
        return None, None
    around, blocks = _around(wanted)
    is_whole = boxes.box_shape(around) == fill.shape
    needs_blocks = len(blocks) > 1 and not are_runs(blocks, boxes.box_shape(around), fill.type)
    return None if is_whole else around, blocks if needs_blocks else None


def _around(wanted: Sequence[Box]) -> tuple[Box, tuple[Box, ...]]:
    """The least box that holds them all, and each of them counted from its corner."""
    around = tuple(
        range(min(each.start for each in axis), max(each.stop for each in axis))
        for axis in zip(*wanted, strict=True)
    )
    return around, tuple(
        tuple(range(x.start - y.start, x.stop - y.start) for x, y in zip(box, around, strict=True))
        for box in wanted
    )


def _result(fill: Fill, groups: list[_Boxes], reads: Mapping[str, TensorFuture]) -> TensorFuture:
    name = fill.leaf.names[0]
    needed = [reads[_read_name(name, number)] for number in range(len(fill.sources) * len(groups))]
    future = TensorFuture(name, needed[0].spec if needed else Spec(fill.type.dtype, (0,), 0))
    if not needed:
        future.set_result({})  # type: ignore[arg-type]
        return future
    finish = functools.partial(_finish, fill._replace(leaf=fill.leaf._replace(target=None)), groups)
    return derive(future, needed, finish, is_quick=len(fill.sources) == 1)


def _finish(fill: Fill, groups: list[_Boxes], *results: Any) -> Any:
    """The results are by source, and then by group."""
    for number in range(len(groups), len(results)):
        source, group = divmod(number, len(groups))
        if not _are_identical(results[group], results[number]):
            raise MismatchError(f"{tie_problem(fill.sources[0], fill.sources[source])}.")
    if not _gives_dict(fill):
        return results[0]
    found: dict[Box, Array] = {}
    for wanted, result in zip(groups, results, strict=False):
        assert wanted is not None
        blocks = _around(wanted)[1]
        arrays = result if isinstance(result, dict) else split(result, blocks)
        found |= {box: arrays[block] for box, block in zip(wanted, blocks, strict=True)}
    return {box: found[box] for box in fill.leaf.boxes or ()}


def _are_identical(first: Any, second: Any) -> bool:
    """Bit for bit, so that NaNs are equal too."""
    if isinstance(first, dict):
        return all(_are_identical(first[box], second[box]) for box in first)
    ours, theirs = host_array(first), host_array(second)
    if ours.dtype != OBJECT:
        ours, theirs = (byte_view(np.ascontiguousarray(each)) for each in (ours, theirs))
    return np.array_equal(ours, theirs)
