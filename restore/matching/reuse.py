"""Lets a restore of a delta draw on arrays that are already in memory, in place of the base's files.

An array counts only if it has the size and the checksum that the delta records. So one that has been written
since, or is of another version, is passed over, and that tensor is rebuilt from the files. A widened array is
cast back first. A narrowed or sliced one has lost bytes, so it can only be kept, and only by its provenance.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Literal, NamedTuple

import numpy as np

from formats.checkpoint import Checkpoint
from formats.checksums import CRC32C
from formats.codecs.delta.contents import bytes_of
from formats.codecs.delta.reader import DeltaIndex, LiveValue, resolve
from formats.dtypes import Array
from formats.layout.index import NO_CHECKSUM, Index, Kind
from formats.storage.threads import map_concurrently
from restore.engine.casts import cast
from restore.request.items import Recipe, Request
from restore.runtime.pool import LOCAL_POOL


class Reuse(NamedTuple):
    """A request, divided into what is there already and what is left to read."""

    checkpoint: Checkpoint  # reads through the original's files, and through the live arrays
    unread: Request
    kept: dict[str, Array]  # by result name, the live arrays that are the result


class Provenance(NamedTuple):
    """What a verified result was made from, and how. Results with the same provenance are the same."""

    kind: Kind
    checksum: int  # the stored tensor's CRC-32C
    recipe: Recipe


def provenances(index: Index, request: Request) -> dict[str, Provenance]:
    """By result name, where the files have a CRC-32C."""
    rows, checksums = request.rows.tolist(), index.checksums[request.rows].tolist()
    return {
        name: Provenance(index.kind(row), checksum, recipe)
        for name, row, checksum, recipe in zip(request.names, rows, checksums, request.recipes, strict=True)
        if index.algorithm is CRC32C and checksum != NO_CHECKSUM and not recipe.source.is_object
    }


def find_reuse(
    checkpoint: Checkpoint, request: Request, live: Mapping[str, Array], known: Mapping[str, Provenance] = {}
) -> Reuse:
    """`live` has arrays by result name, which must not change until the restore has ended.

    This blocks: it checksums those that are not `known`, and opens the bases that are still needed.
    """
    index = checkpoint.index
    if not isinstance(index, DeltaIndex):
        return Reuse(checkpoint, request, {})
    names, rows, recipes = request.names, request.rows.tolist(), request.recipes

    def examine(slot: int) -> LiveValue | Literal["keep"] | None:
        name, row, recipe = names[slot], rows[slot], recipes[slot]
        array, [piece], origin = live[name], index.pieces(row), known.get(name)
        can_keep = array.shape == recipe.shape and name not in request.targets and name not in request.blocks
        if can_keep and origin == (index.kind(row), piece.checksum, recipe):
            return "keep"
        if not _is_reversible(recipe) or piece.file is index.delta.file:
            return None
        stored = cast(array, recipe.source.dtype) if recipe.is_cast else array
        data = bytes_of(stored)
        if origin and _is_reversible(origin.recipe) and not (origin.recipe.is_cast or recipe.is_cast):
            value = LiveValue(data, origin.checksum)
        else:
            value = LiveValue(data, CRC32C.update(data.data, 0))
        if not (can_keep and value.matches(piece.length, piece.checksum)):
            return value
        # Casting back may have rounded a small write away.
        is_exact = stored is array or np.array_equal(bytes_of(cast(stored, array.dtype)), bytes_of(array))
        return "keep" if is_exact else value

    offered = [at for at, name in enumerate(names) if name in live and live[name].dtype == recipes[at].dtype]
    found = dict(zip(offered, map_concurrently(examine, offered, LOCAL_POOL.default_size), strict=True))
    kept, origins = {}, dict[int, LiveValue | None]()
    for slot, (name, row) in enumerate(zip(names, rows, strict=True)):
        if (value := found.get(slot)) == "keep":
            kept[name] = live[name]
        else:
            origins[row] = value or origins.get(row)
    return Reuse(Checkpoint(resolve(index, origins), ExitStack()), request.without(kept), kept)


def _is_reversible(recipe: Recipe) -> bool:
    """Whether the stored bytes can be had from the result: it is whole, and at most widened."""
    source, result = recipe.source, recipe.type
    is_widened = source.is_floating and result.is_floating and source.itemsize < result.itemsize
    return recipe.box is None and not recipe.dequantize and (is_widened or not recipe.is_cast)
