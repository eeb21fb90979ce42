"""Patches, and the file that a tensor's base and patches add up to.

A patch replaces some of a tensor's units, which are its elements or its rows. The units are grouped into
segments, and each record holds a unit's position in its segment and then its new bytes. So any range of a
tensor needs one range of records.
"""

import array
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from formats.dtypes import Array, DType
from formats.errors import CorruptCheckpointError
from formats.layout.checksums import CRC32C
from formats.native import native
from formats.storage import File
from formats.storage.local import Descriptor, LocalFile
from formats.storage.threads import map_concurrently

POSITION_BYTES = 2
MOST_UNIT_BYTES = 1 << 20
_SEGMENT_BYTES = 256 << 10


def segment_units(unit: int) -> int:
    return min(1 << 8 * POSITION_BYTES, max(1, _SEGMENT_BYTES // unit))


def record_type(unit: int) -> DType:
    return np.dtype([("position", f"<u{POSITION_BYTES}"), ("value", f"V{unit}")])


class Changes(NamedTuple):
    """The records of a run of segments, for a buffer that starts `skipped` bytes into the first of them."""

    records: Array
    bounds: "array.array[int]"  # the number of each segment's first record in the patch, and then the end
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


class Patch:
    """What one delta stores for a tensor: records for its first `kept` bytes, and the others as they are."""

    def __init__(self, file: File, offset: int, kept: int, nbytes: int, unit: int, bounds: Sequence[int]):
        self.file, self.kept, self.nbytes = file, kept, nbytes
        self._offset, self._unit, self._record_bytes = offset, unit or 1, POSITION_BYTES + unit
        self._bounds = array.array("q", bounds or [0])

    def for_native(self, descriptor: Descriptor) -> tuple[Any, ...]:
        sizes = (self.kept, self.nbytes, self._unit, segment_units(self._unit))
        return (descriptor.number, self._offset, *sizes, self._bounds)

    def read_changes(self, start: int, end: int) -> Changes | None:
        end = min(end, self.kept)
        if start >= end or len(self._bounds) == 1:
            return None
        per_segment = segment_units(self._unit)
        size = per_segment * self._unit
        bounds = self._bounds[start // size : -(-end // size) + 1]
        first, stop = bounds[0], bounds[-1]
        if first < 0 or np.diff(bounds).min() < 0 or np.diff(bounds).max() > per_segment:
            raise CorruptCheckpointError(
                "its records are counted wrongly. It is damaged.", path=self.file.path
            )
        if first == stop:
            return None
        records = np.empty((stop - first) * self._record_bytes, np.uint8)
        self.file.read_into(records.data, self._offset + first * self._record_bytes)
        return Changes(records, bounds, self._unit, per_segment, start % size)

    def read_tail(self, buffer: memoryview, start: int) -> None:
        low, high = max(start, self.kept), min(start + len(buffer), self.nbytes)
        if low < high:
            tail = self._offset + self._bounds[-1] * self._record_bytes
            self.file.read_into(buffer[low - start : high - start], tail + low - self.kept)


class PatchedFile:
    """A tensor's rebuilt bytes, as a file, so that it is sliced, cast and checked like any plain tensor.

    A chain is flat here: a read fetches the oldest bytes once, and applies each patch to them in place.
    """

    def __init__(self, origin: File, offset: int, patch: Patch) -> None:
        older = origin if isinstance(origin, PatchedFile) else None
        self._origin: File = older._origin if older else origin
        self._offset: int = older._offset if older else offset
        self._kept: int = min(older._kept, patch.kept) if older else patch.kept
        self._patches: tuple[Patch, ...] = (*older._patches, patch) if older else (patch,)
        self.path, self.read_sizes, self.size = patch.file.path, patch.file.read_sizes, patch.nbytes
        self.version = patch.file.version

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self._read_natively(buffer, offset, 0) is None:
            self._read_in_python(buffer, offset)

    def read_checksummed(self, buffer: memoryview, offset: int, checksum: int) -> int:
        """`read_into` that also continues a CRC-32C, while each chunk is in cache."""
        if (found := self._read_natively(buffer, offset, checksum)) is not None:
            return found
        self._read_in_python(buffer, offset)
        return CRC32C.update(buffer, checksum)

    def _read_natively(self, buffer: memoryview, offset: int, checksum: int) -> int | None:
        """None unless every file is local, and after a fault, which Python then meets again and explains."""
        files = [each for each in (self._origin, *(x.file for x in self._patches)) if type(each) is LocalFile]
        if native and len(files) > len(self._patches):
            with contextlib.suppress(OSError):
                origin, *others = [each.descriptor() for each in files]
                patches = tuple(map(Patch.for_native, self._patches, others))
                found: int | None = native.read_patched(
                    buffer, offset, (origin.number, self._offset, self._kept), patches, checksum
                )
                return found
        return None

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
