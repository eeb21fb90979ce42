"""Lets a restore of a delta draw on arrays that are already in memory, in place of the base's files.

An array counts only if it has the size and the checksum that the delta records. So one that has been written
since, or is of another version, is passed over, and that tensor is rebuilt from the files.
"""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

from formats.checkpoint import Checkpoint
from formats.codecs.delta.contents import bytes_of
from formats.codecs.delta.reader import DeltaIndex, LiveValue, resolve
from formats.dtypes import Array
from formats.layout.checksums import CRC32C
from formats.layout.index import NO_CHECKSUM, Index
from formats.storage.threads import map_concurrently
from restore.request.items import Recipe, Request
from restore.runtime.future import TensorFuture
from restore.runtime.pool import LOCAL_POOL
from restore.runtime.tensors import Columns


class Reuse(NamedTuple):
    """A request, divided into what is there already and what is left to read."""

    checkpoint: Checkpoint  # reads through the original's files, and through the live arrays
    unread: Request
    kept: dict[str, Array]  # by result name, the live arrays that are the result

    def with_kept(self, request: Request, read: Columns) -> Columns:
        """The futures of the whole request, given those of `unread`."""
        if not self.kept:
            return read
        places = dict(zip(read.names, zip(read.promises, read.positions, strict=True), strict=True))
        # A promise each, so that none keeps another's array alive.
        places |= {name: (TensorFuture.ready(name, array)._promise, 0) for name, array in self.kept.items()}
        promises, positions = zip(*map(places.__getitem__, request.names), strict=True)
        return Columns(request.names, request.recipes, list(promises), list(positions))


def find_reuse(
    checkpoint: Checkpoint, request: Request, live: Mapping[str, Array], known: Mapping[str, int] = {}
) -> Reuse:
    """`live` has arrays by result name, which must not change until the restore has ended.

    This blocks: it checksums those whose CRC-32C is not `known`, and opens the bases that are still needed.
    """
    index = checkpoint.index
    if not isinstance(index, DeltaIndex):
        return Reuse(checkpoint, request, {})
    rows, recipes = request.rows.tolist(), request.recipes
    offered = [
        name
        for name, row, recipe in zip(request.names, rows, recipes, strict=True)
        if name in live
        and _is_as_stored(recipe)
        and live[name].dtype == recipe.dtype
        and index.pieces(row)[0].file is not index.delta.file
    ]

    def prove(name: str) -> LiveValue:
        data = bytes_of(live[name])
        return LiveValue(data, known[name] if name in known else CRC32C.update(data.data, 0))

    values = dict(zip(offered, map_concurrently(prove, offered, LOCAL_POOL.default_size), strict=True))
    kept, slots, origins = {}, [], {}
    for slot, (name, row) in enumerate(zip(request.names, rows, strict=True)):
        value, [piece] = values.get(name), index.pieces(row)
        is_result = value and value.matches(piece.length, piece.checksum) and live[name].shape == piece.shape
        if is_result and name not in request.targets:
            kept[name] = live[name]
        else:
            slots.append(slot)
            origins[row] = value
    return Reuse(Checkpoint(resolve(index, origins), ExitStack()), _take(request, slots), kept)


def result_checksums(index: Index, request: Request) -> dict[str, int]:
    """By result name, the CRC-32Cs that a verified restore proves without further work."""
    checksums = index.checksums[request.rows].tolist()
    return {
        name: checksum
        for name, recipe, checksum in zip(request.names, request.recipes, checksums, strict=True)
        if index.algorithm is CRC32C and checksum != NO_CHECKSUM and _is_as_stored(recipe)
        if not recipe.source.is_object
    }


def _is_as_stored(recipe: Recipe) -> bool:
    return recipe.box is None and not (recipe.is_cast or recipe.dequantize)


def _take(request: Request, slots: list[int]) -> Request:
    return dataclasses.replace(
        request,
        names=[request.names[slot] for slot in slots],
        rows=request.rows[slots],
        recipe_ids=request.recipe_ids[slots],
        lazy={new for new, slot in enumerate(slots) if slot in request.lazy},
    )
