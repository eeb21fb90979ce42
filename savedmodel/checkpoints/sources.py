"""Reads chosen tensors by dotted name, alike from a checkpoint and from futures such as the service's."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from formats import Checkpoint
from formats.dtypes import Array, Shape
from formats.errors import located
from formats.layout.index import Index
from formats.storage import PathLike
from restore import Tensors
from restore.interface import (
    Destination,
    Item,
    Options,
    Rename,
    from_items,
    open_catalogue,
    plan_request,
)

Source: TypeAlias = PathLike | Checkpoint | Tensors


class Stored(NamedTuple):
    key: str  # for an `Item`
    shape: Shape
    fingerprint: Hashable
    """Equal for two tensors that are known to hold the same values."""


class Reading(NamedTuple):
    tensors: Tensors
    cancel: Callable[[], object]
    """Unlike `tensors.cancel`, it keeps no result alive."""


Choose: TypeAlias = Callable[[Mapping[str, Stored]], Sequence[Item]]


def read(
    source: Source,
    choose: Choose,
    options: Options,
    destination: Destination | None = None,
    *,
    subtree: str | None,
    rename: Rename | None,
    live: Callable[[], Mapping[str, Array]] | None = None,
) -> Reading:
    """`choose` gets what the source has, by name after `subtree` and `rename`, and says what to read.

    Results are writable. Those of futures are host arrays, whatever the `destination`.
    A delta draws on the `live` arrays, by key, and gives those very arrays for what it leaves unchanged.
    """
    with (
        open_catalogue(source, options, subtree=subtree, rename=rename, is_swap=bool(live)) as catalogue,
        located(catalogue.path),
    ):
        index = catalogue.index
        items = choose({name: _describe(index, index.names[row]) for name, row in catalogue.rows.items()})
        arrays = live() if live and catalogue.can_reuse else None
        restore = plan_request(catalogue, from_items(index, items), options, destination, arrays)
    return Reading(restore.start(), restore.control().cancel)


def _describe(index: Index, key: str) -> Stored:
    row = index.rows[key]
    if index.is_quantized(row):
        return Stored(key, index.dequantizers[row].shape, key)
    kind, pieces = index.kind(row), index.pieces(row)
    # Where there is a checksum, it stands for the bytes wherever they lie.
    contents = (each if each.checksum is None else each[2:] for each in pieces)
    return Stored(key, kind.shape, (kind, *contents))
