"""Patches, and the file that a tensor's base and patches add up to.

A patch replaces some of a tensor's units, which are its elements or its rows. The units are grouped into
segments, and each record holds a unit's position in its segment and then its new bytes. So any range of a
tensor needs one range of records.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from formats.dtypes import Array, DType
from formats.errors import CorruptCheckpointError
from formats.native import native
from formats.storage import File
from formats.storage.local import NativeRead, natively
from formats.storage.threads import map_concurrently

POSITION_BYTES = 2
MOST_UNIT_BYTES = 1 << 20
_SEGMENT_BYTES = 256 << 10


@functools.lru_cache
def segment_units(unit: int) -> int:
    return min(1 << 8 * POSITION_BYTES, max(1, _SEGMENT_BYTES // unit))


def record_type(unit: int) -> DType:
    return np.dtype([("position", f"<u{POSITION_BYTES}"), ("value", f"V{unit}")])


class Changes(NamedTuple):
    """The records of a run of segments, for a buffer that starts `skipped` bytes into the first of them."""

    records: Array
    bounds: Sequence[int]  # int64s: the number of each segment's first record in the patch, then the end
    unit: int
    segment_units: int
    skipped: int


def apply_changes(out: memoryview, changes: Changes) -> None:
    """What falls outside `out` is left out."""
    if native:
        native.apply_changes(out, *changes)
        return
    data, bounds, unit, per_segment, skipped = changes
    records = data.view(record_type(unit))
    positions = np.repeat(np.arange(len(bounds) - 1) * per_segment, np.diff(bounds)) + records["position"]
    units = np.empty(-(-(skipped + len(out)) // unit), records.dtype["value"])
    window, is_inside = units.view(np.uint8)[skipped : skipped + len(out)], positions < len(units)
    window[:] = out
    units[positions[is_inside]] = records["value"][is_inside]
    out[:] = window.data


class Patch(NamedTuple):
    """What one delta stores for a tensor: records for its first `kept` bytes, and the others as they are.

    `native.link_patches` takes these fields in this order, with a descriptor for the file.
    """

    file: File
    offset: int
    kept: int
    nbytes: int
    unit: int
    segment_units: int
    bounds: Sequence[int]  # an array of int64

    def read_changes(self, start: int, end: int) -> Changes | None:
        end = min(end, self.kept)
        if start >= end or len(self.bounds) == 1:
            return None
        size, record_bytes = self.segment_units * self.unit, POSITION_BYTES + self.unit
        bounds = self.bounds[start // size : -(-end // size) + 1]
        first, stop = bounds[0], bounds[-1]
        if first < 0 or np.diff(bounds).min() < 0 or np.diff(bounds).max() > self.segment_units:
            raise CorruptCheckpointError(
                "its records are counted wrongly. It is damaged.", path=self.file.path
            )
        if first == stop:
            return None
        records = np.empty((stop - first) * record_bytes, np.uint8)
        self.file.read_into(records.data, self.offset + first * record_bytes)
        return Changes(records, bounds, self.unit, self.segment_units, start % size)

    def read_tail(self, buffer: memoryview, start: int) -> None:
        low, high = max(start, self.kept), min(start + len(buffer), self.nbytes)
        if low < high:
            tail = self.offset + self.bounds[-1] * (POSITION_BYTES + self.unit)
            self.file.read_into(buffer[low - start : high - start], tail + low - self.kept)


class PatchedFile:
    """A tensor's rebuilt bytes, as a file, so that it is sliced, cast and checked like any plain tensor.

    A chain is flat here: a read fetches the oldest bytes once, and applies each patch to them in place.
    """

    def __init__(self, origin: File, offset: int, patches: tuple[Patch, ...]) -> None:
        """The oldest patch comes first."""
        self._origin, self._offset, self._patches = origin, offset, patches
        self._kept = min([patch.kept for patch in patches])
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
                apply_changes(buffer, changes)
            patch.read_tail(buffer, offset)

    def close(self) -> None:
        pass
