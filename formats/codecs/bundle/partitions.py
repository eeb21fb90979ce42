"""Lists boxes in a bundle's index as TensorFlow does: as the slices of a partitioned variable."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from formats.checksums import mask
from formats.codecs.bundle import names
from formats.codecs.bundle.writer import IndexRecord, encode_entry
from formats.dtypes import Shape
from formats.errors import MismatchError
from formats.layout.boxes import Box, box_shape, tiles
from formats.layout.index import TensorInfo

_NO_KEY = b""


class PlacedBox(NamedTuple):
    """A box, and the tensor that it is a box of."""

    name: str
    stored_type: str
    shape: Shape
    box: Box

    @property
    def is_whole(self) -> bool:
        return box_shape(self.box) == self.shape


def place(whole: TensorInfo, box: Box) -> PlacedBox:
    if len(box) != len(whole.shape) or any(
        axis and (axis.step != 1 or axis.start < 0 or axis.stop > size)
        for axis, size in zip(box, whole.shape, strict=True)
    ):
        raise MismatchError(f"{box} is no box of its shape {whole.shape}.", tensor=whole.name)
    return PlacedBox(whole.name, whole.stored_type, whole.shape, box)


def key_of(placed: PlacedBox) -> bytes:
    """The key of a box's own entry. An empty box has none."""
    if placed.is_whole:
        return names.encode_name(placed.name)
    extents = [(axis.start, len(axis)) for axis in placed.box]
    return names.piece_key(placed.name, extents) if all(placed.box) else _NO_KEY


def join(records: Iterable[IndexRecord], boxes: Iterable[PlacedBox]) -> list[IndexRecord]:
    """The records of all the boxes that are not empty, and one for each tensor that is cut into several."""
    by_key = {record[0]: record for record in records}
    by_key.pop(_NO_KEY, None)
    by_name: dict[str, list[PlacedBox]] = {}
    for each in boxes:
        by_name.setdefault(each.name, []).append(each)
    describe = functools.cache(_describe)  # most tensors are cut as others are
    for name, pieces in by_name.items():
        _check_alike(pieces)
        _, stored_type, shape, _ = pieces[0]
        try:
            entry = describe(stored_type, shape, tuple(each.box for each in pieces))
        except MismatchError as error:
            error.tensor = name
            raise
        if entry:
            key = names.encode_name(name)
            by_key[key] = key, entry, b""
    return list(by_key.values())


def _describe(stored_type: str, shape: Shape, boxes: Sequence[Box]) -> bytes | None:
    """The entry that lists a tensor's boxes. None if one of them is all of it."""
    filled = [box for box in boxes if all(box)]
    if not tiles(filled, shape):
        count = sum(math.prod(box_shape(box)) for box in filled)
        raise MismatchError(
            f"its boxes overlap or leave a gap: they hold {count:,} elements, for its shape {shape}. "
            "Exactly one rank must write each element."
        )
    if shape in map(box_shape, boxes):
        return None
    slices = [{"extent": [{"start": axis.start, "length": len(axis)} for axis in box]} for box in filled]
    return encode_entry(stored_type, shape, slices=slices, crc32c=mask(0))


def _check_alike(pieces: Sequence[PlacedBox]) -> None:
    if len(kinds := {(each.stored_type, each.shape) for each in pieces}) > 1:
        listed = " and ".join(f"{stored_type} {shape}" for stored_type, shape in sorted(kinds)[:2])
        raise MismatchError(f"the ranks describe it both as {listed}.", tensor=pieces[0].name)
