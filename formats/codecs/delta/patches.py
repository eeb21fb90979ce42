"""Patches, and the file that a tensor's base and patches add up to.

A patch changes some of a tensor's units, which are its elements or its rows. The units are grouped into
segments, so any range of a tensor needs one range of records. A record holds a unit's position in its segment
and then its new bytes. A coded patch has each segment's code instead, and counts each byte of it as a record.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from formats.codecs.delta.coding import OVERREAD_BYTES, add_steps
from formats.dtypes import Array, DType
from formats.errors import CorruptCheckpointError
from formats.native import native
from formats.storage import File
from formats.storage.local import NativeRead, natively
from formats.storage.threads import map_concurrently

POSITION_BYTES = 2
MOST_UNIT_BYTES = 1 << 20
SEGMENT_BYTES = 256 << 10
_MOST_CODE_BYTES = 1 << 20  # of a segment


def segment_units(unit: int, is_coded: bool = False) -> int:
    units = max(1, SEGMENT_BYTES // unit)
    return units if is_coded else min(1 << 8 * POSITION_BYTES, units)


def record_bytes(unit: int, is_coded: bool = False) -> int:
    return 1 if is_coded else POSITION_BYTES + unit


def record_type(unit: int) -> DType:
    return np.dtype([("position", f"<u{POSITION_BYTES}"), ("value", f"V{unit}")])


class Changes(NamedTuple):
    """The records of a run of segments, for a buffer that starts `skipped` bytes into the first of them."""

    records: Array  # and OVERREAD_BYTES more
    bounds: Sequence[int]  # int64s: the number of each segment's first record in the patch, then the end
    unit: int
    segment_units: int
    is_coded: bool
    skipped: int


def apply_changes(out: memoryview, changes: Changes) -> None:
    """What falls outside `out` is left out. Raises ValueError for a malformed code."""
    if native:
        native.apply_changes(out, *changes)
        return
    data, bounds, unit, per_segment, is_coded, skipped = changes
    if is_coded:
        elements = np.frombuffer(out, f"<u{unit}")
        for number, (start, end) in enumerate(itertools.pairwise(bounds)):
            add_steps(
                elements, number * per_segment - skipped // unit, data, start - bounds[0], end - bounds[0]
            )
        return
    records = data[:-OVERREAD_BYTES].view(record_type(unit))
    positions = np.repeat(np.arange(len(bounds) - 1) * per_segment, np.diff(bounds)) + records["position"]
    units = np.empty(-(-(skipped + len(out)) // unit), records.dtype["value"])
    window, is_inside = units.view(np.uint8)[skipped : skipped + len(out)], positions < len(units)
    window[:] = out
    units[positions[is_inside]] = records["value"][is_inside]
    out[:] = window.data


class StoredPatch(NamedTuple):
    """What one delta stores for a tensor: records for its first `kept` bytes, and the others as they are.

    `native.link_patches` takes these fields in this order, with a descriptor for the file.
    """

    file: File
    offset: int
    kept: int
    nbytes: int
    unit: int
    segment_units: int
    is_coded: bool
    bounds: Sequence[int]  # an array of int64

    def read_changes(self, start: int, end: int) -> Changes | None:
        end = min(end, self.kept)
        if start >= end or len(self.bounds) == 1:
            return None
        size, each = self.segment_units * self.unit, record_bytes(self.unit, self.is_coded)
        bounds = self.bounds[start // size : -(-end // size) + 1]
        first, stop = bounds[0], bounds[-1]
        most = _MOST_CODE_BYTES if self.is_coded else self.segment_units
        if first < 0 or np.diff(bounds).min() < 0 or np.diff(bounds).max() > most:
            raise self._damaged()
        if first == stop:
            return None
        records = np.empty((stop - first) * each + OVERREAD_BYTES, np.uint8)
        self.file.read_into(records[:-OVERREAD_BYTES].data, self.offset + first * each)
        return Changes(records, bounds, self.unit, self.segment_units, self.is_coded, start % size)

    def apply(self, buffer: memoryview, changes: Changes) -> None:
        try:
            apply_changes(buffer, changes)
        except ValueError:
            raise self._damaged() from None

    def _damaged(self) -> CorruptCheckpointError:
        return CorruptCheckpointError("its changes cannot be decoded. It is damaged.", path=self.file.path)

    def read_tail(self, buffer: memoryview, start: int) -> None:
        low, high = max(start, self.kept), min(start + len(buffer), self.nbytes)
        if low < high:
            tail = self.offset + self.bounds[-1] * record_bytes(self.unit, self.is_coded)
            self.file.read_into(buffer[low - start : high - start], tail + low - self.kept)


class PatchedFile:
    """A tensor's rebuilt bytes, as a file, so that it is sliced, cast and checked like any plain tensor.

    A chain is flat here: a read fetches the oldest bytes once, and applies each patch to them in place.
    """

    def __init__(self, origin: File, offset: int, patches: tuple[StoredPatch, ...]) -> None:
        """The oldest patch comes first."""
        self._origin, self._offset, self._patches = origin, offset, patches
        self._kept = min([patch.kept for patch in patches])
        self._grain = max([patch.unit if patch.is_coded else 1 for patch in patches])
        file, self.size = patches[-1].file, patches[-1].nbytes
        self.path, self.read_sizes, self.version = file.path, file.read_sizes, file.version

    def natively(self) -> NativeRead | None:
        """None unless the C extension can read the origin and every patch."""
        reads = map(natively, [self._origin, *[patch.file for patch in self._patches]])
        held = [each.descriptors[0] for each in reads if each and not each.patches]
        if not native or len(held) <= len(self._patches):
            return None
        patches = tuple([(x.number, *patch[1:]) for x, patch in zip(held[1:], self._patches, strict=True)])
        return NativeRead(held, native.link_patches(held[0].number, self._offset, self._kept, patches))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        before, after = offset % self._grain, -(offset + len(buffer)) % self._grain
        if before or after:  # a step can be added only to a whole element
            wider = np.empty(before + len(buffer) + after, np.uint8)
            self.read_into(wider.data, offset - before)
            buffer[:] = wider[before : len(wider) - after].data
            return
        read = self.natively()
        # After a fault, Python meets it again, and explains it.
        if not (native and read and native.read_patched(read.patches, buffer, offset)):
            self._read_in_python(buffer, offset)

    def _read_in_python(self, buffer: memoryview, offset: int) -> None:
        def read_origin() -> None:
            if offset < self._kept:
                self._origin.read_into(buffer[: self._kept - offset], self._offset + offset)

        reads: list[Callable[[], Changes | None]] = [
            functools.partial(patch.read_changes, offset, offset + len(buffer)) for patch in self._patches
        ]
        found = map_concurrently(
            lambda read: read(), [*reads, read_origin], 16 if self.read_sizes.remote else 1
        )
        for patch, changes in zip(self._patches, found, strict=False):
            if changes:
                patch.apply(buffer, changes)
            patch.read_tail(buffer, offset)

    def close(self) -> None:
        pass
