"""Finds what differs between a tensor and the base's, by their bytes, and the least way to store that."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from formats.cgroups import usable_cores
from formats.checkpoint import Checkpoint
from formats.checksums import CRC32C
from formats.codecs.delta import patches
from formats.codecs.delta.coding import CODED_SIZES, code_changes
from formats.codecs.delta.contents import ArrayFile, TensorExtent, bytes_of
from formats.codecs.delta.patches import MOST_UNIT_BYTES, record_bytes, record_type, segment_units
from formats.dtypes import OBJECT, Array
from formats.errors import StorageError
from formats.layout.buffers import scratch
from formats.layout.index import Piece, TensorInfo
from formats.layout.reading import checksum_error
from formats.native import native
from formats.storage.local import LOCAL_READ_SIZES
from formats.storage.threads import map_concurrently

_LOCAL_BAND_BYTES = 4 << 20  # compared while it is in cache
LOCAL_THREADS, REMOTE_THREADS = min(4, usable_cores()), 16
_RUN_ELEMENTS = 1024  # the most in a "row" of a tensor whose own rows are too long


class _Band(NamedTuple):
    """What a comparison has found in one range of bytes."""

    start: int
    base_bytes: int
    base_checksum: int
    kept: int
    checksum: int
    counts: dict[int, int]  # of changed units, by the unit's size; empty if nothing has changed
    marks: dict[int, Array]  # likewise, a bit for each unit that it meets; a row may span two bands
    codes: list[bytes] | None  # by segment; None if it seemed that they would not be wanted


class Comparison:
    """Reads and verifies the base's tensor of the same name and type, and compares it with `data`."""

    def __init__(self, base: Checkpoint, info: TensorInfo, data: Array, share: float) -> None:
        """`share` is its part of the bytes that are being compared at once, and so of the CPUs."""
        self._data, self._units = data, _unit_sizes(info)
        piece = _read_base(base, info.name)
        self.base_bytes = piece.length
        self.kept = min(len(data), piece.length) // self._units[-1] * self._units[-1]
        read_sizes = piece.file.read_sizes
        step = read_sizes.chunk_bytes if read_sizes.remote else _LOCAL_BAND_BYTES
        step += -step % patches.SEGMENT_BYTES
        span = TensorExtent(piece.file, piece.offset)
        threads = REMOTE_THREADS if read_sizes.remote else math.ceil(share * LOCAL_THREADS)
        compare = functools.partial(self._compare, span, step)
        self._bands = map_concurrently(compare, range(0, piece.length, step), threads)
        self.base_checksum = checksum = 0
        for band in self._bands:
            self.base_checksum = CRC32C.combine(self.base_checksum, band.base_checksum, band.base_bytes)
            checksum = CRC32C.combine(checksum, band.checksum, band.kept)
        if piece.checksum not in (None, self.base_checksum):
            raise checksum_error(piece, self.base_checksum, base.index.damage_advice)
        self.checksum = CRC32C.update(data[self.kept :].data, checksum)
        counts = {unit: sum(band.counts.get(unit, 0) for band in self._bands) for unit in self._units}
        self.unit, self.patch_bytes = _least(counts)
        self.codes: list[bytes] = []  # by segment, if the patch is coded
        if self._wants_codes(counts, self.kept):
            missing = [band for band in self._bands if band.codes is None]
            late = iter(map_concurrently(functools.partial(self._code_late, span), missing, threads))
            for band in self._bands:
                self.codes += next(late) if band.codes is None else band.codes

    def _wants_codes(self, counts: dict[int, int], kept: int) -> bool:
        """Judged by the size of plain records: where rows or the whole beat that, they restore faster."""
        unit, patch_bytes = _least(counts)
        return unit == self._units[0] and unit in CODED_SIZES and 0 < patch_bytes < kept

    def _code(self, marks: Array, start: int, old: Array) -> list[bytes]:
        size = self._units[0]
        return code_changes(marks, self._data[start : start + len(old)], old, size, segment_units(size, True))

    def _code_late(self, base: TensorExtent, band: _Band) -> list[bytes]:
        """For a band that is unlike the rest of its tensor. The steps need the base's bytes again."""
        old = scratch(band.base_bytes)
        base.file.read_into(old.data, base.offset + band.start)
        if CRC32C.update(old.data, 0) != band.base_checksum:
            raise StorageError("it changed while a delta was written over it.", path=base.file.path)
        return self._code(band.marks[self._units[0]], band.start, old[: band.kept])

    def _compare(self, base: TensorExtent, step: int, start: int) -> _Band:
        old = scratch(min(step, self.base_bytes - start))
        base.file.read_into(old.data, base.offset + start)
        new = self._data[start : min(start + step, self.kept)]
        size = min(self._units[0], 8)
        bits, count, checksum, base_checksum = _mark_differences(new, old[: len(new)], size)
        base_checksum = CRC32C.update(old[len(new) :].data, base_checksum)
        counts, marks = {}, {}
        for unit in self._units if count else ():
            if (width := unit // size) > 1:
                bits = _mark_rows(bits, _units_met(start, len(new), size), width)
                count = int(np.bitwise_count(bits).sum())
            counts[unit], marks[unit], size = count, bits, unit
        codes = None if count else [b""] * -(-len(new) // patches.SEGMENT_BYTES)
        if count and self._wants_codes(counts, len(new)):
            codes = self._code(marks[self._units[0]], start, old[: len(new)])
        return _Band(start, len(old), base_checksum, len(new), checksum, counts, marks, codes)

    def records(self) -> Iterator[tuple[Array, Array]]:
        """The patch in parts: some records, and the segment of each."""
        unit, per_segment = self.unit, segment_units(self.unit)
        dtype = record_type(unit)
        values = self._data[: self.kept].view(dtype["value"])
        done = 0
        for band in self._bands:
            if not band.marks:
                continue
            met = _units_met(band.start, band.kept, unit)
            changed = np.flatnonzero(_unpack(band.marks[unit], len(met))) + met.start
            if len(changed := changed[np.searchsorted(changed, done) :]):
                records, segments = np.empty(len(changed), dtype), changed // per_segment
                records["position"], records["value"] = changed - segments * per_segment, values.take(changed)
                done = changed[-1] + 1
                yield records, segments


def _least(counts: dict[int, int]) -> tuple[int, int]:
    """The unit whose records take the fewest bytes, and how many they take."""
    nbytes, unit = min((record_bytes(unit) * count, unit) for unit, count in counts.items())
    return unit, nbytes


def _units_met(start: int, nbytes: int, unit: int) -> range:
    return range(start // unit, -(-(start + nbytes) // unit))


def _mark_rows(bits: Array, marked: range, width: int) -> Array:
    """From a bit for each unit of `marked`, a bit for each row of `width` units that meets them."""
    before = marked.start % width
    if width % 8 or before % 8:
        bits = _unpack(bits, len(marked))
    else:
        before, width = before // 8, width // 8
    rows = np.zeros((-(-(before + len(bits)) // width), width), bits.dtype)
    rows.reshape(-1)[before : before + len(bits)] = bits
    return np.packbits(rows.max(axis=1), bitorder="little")


def _mark_differences(new: Array, old: Array, size: int) -> tuple[Array, int, int, int]:
    """A bit for each element of `size` bytes, how many are set, and the CRC-32Cs of `new` and `old`."""
    if native:
        bits = np.zeros(-(-len(new) // size // 8), np.uint8)
        count, new_checksum, old_checksum = native.mark_differences(bits.data, new.data, old.data, size)
        return bits, count, new_checksum, old_checksum
    changed = new.view(f"u{size}") != old.view(f"u{size}")
    bits, count = np.packbits(changed, bitorder="little"), int(np.count_nonzero(changed))
    return bits, count, CRC32C.update(new.data, 0), CRC32C.update(old.data, 0)


def _unpack(bits: Array, count: int) -> Array:
    return np.unpackbits(bits, count=count, bitorder="little").view(bool)


def _unit_sizes(info: TensorInfo) -> list[int]:
    """In bytes: an element, and then a row along the last axis, the last two, and so on."""
    if info.dtype == OBJECT:
        return [1]
    itemsize = info.dtype.itemsize
    rows = itertools.accumulate(reversed(info.shape[1:]), lambda size, axis: size * axis, initial=itemsize)
    sizes = sorted({size for size in rows if 0 < size <= MOST_UNIT_BYTES})
    if len(sizes) == 1 and (run := math.gcd(math.prod(info.shape), _RUN_ELEMENTS)) > 1:
        sizes.append(run * itemsize)
    return sizes


def _read_base(base: Checkpoint, name: str) -> Piece:
    """The tensor's bytes as a plain piece, whose checksum, if it has one, is a CRC-32C yet to be checked."""
    index, row = base.index, base.index.rows[name]
    if row not in index.irregular and not index.guards:
        [piece] = index.pieces(row)
        if index.algorithm is CRC32C or piece.checksum is None:
            return piece
    data = bytes_of(base.read_stored(name))
    return Piece(ArrayFile(data, base.path, LOCAL_READ_SIZES), 0, len(data), data.shape)
