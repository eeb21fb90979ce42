"""A storage is a range of bytes with one checksum. Any number of tensors may be views of it."""

import functools
import itertools
import math
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from formats.checksums import CRC32
from formats.codecs import zips
from formats.codecs.pytorch.tensors import PACKED_FLOAT4, View
from formats.dtypes import Array, Shape, StoredType
from formats.errors import LimitError, located, size_text
from formats.layout import boxes
from formats.layout.blocks import BlockRange
from formats.layout.buffers import scratch
from formats.layout.decoding import check_expansion, corrupt, read_chunks, unpack_bits
from formats.layout.index import Index, Piece
from formats.layout.reading import checksum_error
from formats.storage import File

_PIECE_BYTES = 2 << 20
_MOST_HALVINGS = 10
_FEW = 128  # a piece with this many times fewer values than its share is not worth halving
_BLOCK_BYTES = 256 << 10
_MOST_KEPT_BYTES = 256 << 20
_LEAST_KEPT_STORAGES = 2  # workers may be at the end of one storage and the start of the next

_kept: dict[
    weakref.ref["TorchStorage"], int
] = {}  # the sizes of those whose bytes are in memory, oldest first


class _Pass:
    """One read of a whole storage. Workers that arrive together share its parts."""

    def __init__(self, file: File, member: zips.Member, *, keeps: bool) -> None:
        self._file, self._member = file, member
        self.data = np.empty(member.size, np.uint8) if keeps else None
        self.blocks = BlockRange(
            0, member.size, _BLOCK_BYTES, np.zeros(-(-member.size // _BLOCK_BYTES), np.int64)
        )
        self.checksum: int | None = None
        self._step = (
            member.size if member.deflated else -(-file.read_sizes.chunk_bytes // _BLOCK_BYTES) * _BLOCK_BYTES
        )
        self._locks: dict[int, threading.Lock] = {}
        self._done: set[int] = set()

    def finish(self) -> None:
        if self.checksum is not None:
            return
        for wait, start in itertools.product((False, True), range(0, self._member.size, self._step)):
            if (lock := self._locks.setdefault(start, threading.Lock())).acquire(blocking=wait):
                try:
                    if start not in self._done:
                        self._read(start, min(self._step, self._member.size - start))
                        self._done.add(start)
                finally:
                    lock.release()
        self.checksum = self.blocks.join(0, len(self.blocks.checksums), CRC32)

    def _read(self, start: int, length: int) -> None:
        file, member = self._file, self._member
        out = (scratch(length) if self.data is None else self.data[start : start + length]).data
        if member.deflated:
            position = 0
            for run in zips.inflate(
                file, member, read_chunks(file, member.offset, member.length), verify=False
            ):
                out[position : position + len(run)] = run
                position += len(run)
        else:
            file.read_into(out, member.offset + start)
        for at in range(0, length, _BLOCK_BYTES):
            self.blocks.checksums[(start + at) // _BLOCK_BYTES] = CRC32.update(out[at : at + _BLOCK_BYTES], 0)


class TorchStorage:
    """Its checksum covers all of it, so its views are cut from one pass, whose bytes it keeps until each has
    had its turn. Where they are too many to keep, a view reads its blocks again, and checks them against
    what the pass found.
    """

    def __init__(self, file: File, member: zips.Member, *, swapped: bool = False) -> None:
        self.file, self.member, self.swapped = file, member, swapped
        self.checksum = member.checksum or None  # PyTorch writes 0 when it is told to compute none
        self._expected_reads = self._expected_bytes = self._reads = 0
        self._passes: dict[int, _Pass] = {}  # by process, since a forked child may inherit a held lock

    def expect(self, length: int) -> None:
        """Note a read that restoring the whole file will make."""
        self._expected_reads += 1
        self._expected_bytes += length

    @property
    def _must_keep(self) -> bool:
        """Whether reading for each view would take many times as long, as it does for columns."""
        return self.member.deflated or self._expected_bytes > 4 * self.member.size

    def read(self, start: int, length: int, verify: bool) -> Array:
        """Some of its bytes, which the caller must not change."""
        verify = verify and self.checksum is not None
        if not (verify or self._must_keep):
            return self._fetch(start, length)
        if not (whole := self._passes.get(os.getpid())):
            keeps = self._must_keep or self.member.size <= _MOST_KEPT_BYTES
            whole = self._passes.setdefault(os.getpid(), self._start_pass(keeps))
        with located(self.file.path):
            whole.finish()
        if verify:
            self._compare(0, self.member.length, self.checksum, whole.checksum)
        if whole.data is not None:
            self._reads += 1
            if self._reads >= self._expected_reads:
                self.release()
            return whole.data[start : start + length]
        offset, size, expected = whole.blocks.around(start, start + length, CRC32)
        data = self._fetch(offset, size)
        self._compare(offset, size, expected, CRC32.update(data.data, 0))
        return data[start - offset :][:length]

    def _start_pass(self, keeps: bool) -> _Pass:
        if keeps:
            _kept[weakref.ref(self)] = self.member.size
            kept = _kept.copy()
            excess = sum(kept.values()) - _MOST_KEPT_BYTES
            for reference, size in list(kept.items())[:-_LEAST_KEPT_STORAGES]:
                if (older := reference()) is None:
                    _kept.pop(reference, None)
                elif excess > 0:
                    older.release()
                excess -= size
        try:
            return _Pass(self.file, self.member, keeps=keeps)
        except MemoryError:
            raise LimitError(
                f"its storage of {size_text(self.member.size)} does not fit in memory."
            ) from None

    def release(self) -> None:
        """Give up the bytes that it keeps."""
        self._passes, self._reads = {}, 0
        _kept.pop(weakref.ref(self), None)

    def _fetch(self, start: int, length: int) -> Array:
        data = np.empty(length, np.uint8)
        self.file.read_into(data.data, self.member.offset + start)
        return data

    def _compare(self, start: int, length: int, expected: int | None, found: int | None) -> None:
        if found != expected:
            checked = Piece(self.file, self.member.offset + start, length, (), expected)
            raise checksum_error(checked, found or 0, Index.damage_advice)


class Saved(NamedTuple):
    """What one `torch.save` wrote."""

    value: Any
    storages: dict[str, TorchStorage]
    checksum: int | None = None  # of the pickle, which has passed it

    def release(self) -> None:
        for storage in self.storages.values():
            storage.release()

    def storage_of(self, view: View) -> TorchStorage:
        if view.storage not in self.storages:
            raise corrupt(f"its storage {view.storage[:100]!r} is missing")
        return self.storages[view.storage]


def logical_shape(view: View, shape: Shape) -> Shape:
    """Packed float4 is listed with an element for each value, as safetensors lists it."""
    return (*shape[:-1], 2 * math.prod(shape[-1:])) if view.type_name == PACKED_FLOAT4 else shape


def view_pieces(storage: TorchStorage, view: View, stored: StoredType, *, whole: bool = False) -> list[Piece]:
    """A plain piece if one can be verified, or else pieces with decoders. `whole` asks for one decoder."""
    member, nbytes = storage.member, math.prod(view.shape) * stored.itemsize
    if not nbytes:
        return [Piece(storage.file, member.offset, 0, logical_shape(view, view.shape), 0)]
    start, span = view.offset * stored.itemsize, _span(view) * stored.itemsize
    if start + span > member.size:
        raise corrupt(f"it ends at byte {start + span:,} of a storage that has {member.size:,}")
    check_expansion(nbytes, member.size)
    axes = zip(view.shape, view.strides, boxes.strides(view.shape), strict=True)
    is_contiguous = all(size == 1 or stride == dense for size, stride, dense in axes)
    whole = whole or member.deflated or view.type_name == PACKED_FLOAT4
    if is_contiguous and not (whole or view.flags) and (storage.checksum is None or nbytes == member.size):
        offset = member.offset + start
        return [Piece(storage.file, offset, nbytes, view.shape, storage.checksum, swapped=storage.swapped)]
    halvings = 0 if whole else _MOST_HALVINGS
    return [
        _decoded_piece(storage, part, stored, corner)
        for corner, part in _halve(view, (0,) * len(view.shape), _PIECE_BYTES // stored.itemsize, halvings)
    ]


def _span(view: View) -> int:
    """The elements from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))


def _halve(view: View, corner: Shape, most: int, halvings: int) -> Iterator[tuple[Shape, View]]:
    """Cut a view along its widest strides, into boxes that each lie close together in the storage."""
    span, count = _span(view), math.prod(view.shape)
    if not halvings or max(span, count) <= most or (count <= most // _FEW and span <= most * _FEW):
        yield corner, view
        return
    axis = max((axis for axis, size in enumerate(view.shape) if size > 1), key=view.strides.__getitem__)
    size = view.shape[axis]
    for first, end in ((0, size // 2), (size // 2, size)):
        half = view._replace(
            offset=view.offset + first * view.strides[axis],
            shape=(*view.shape[:axis], end - first, *view.shape[axis + 1 :]),
        )
        yield from _halve(
            half, (*corner[:axis], corner[axis] + first, *corner[axis + 1 :]), most, halvings - 1
        )


def _decoded_piece(storage: TorchStorage, view: View, stored: StoredType, corner: Shape) -> Piece:
    member = storage.member
    offset, length = member.offset + view.offset * stored.itemsize, _span(view) * stored.itemsize
    storage.expect(length)
    if member.deflated:
        offset, length = member.offset, member.length
    decoder = functools.partial(_decode, storage, view, stored)
    shape = logical_shape(view, view.shape)
    return Piece(storage.file, offset, length, shape, storage.checksum, corner or None, decoder=decoder)


def _decode(
    storage: TorchStorage, view: View, stored: StoredType, piece: Piece, verify: bool
) -> Iterator[Array]:
    dtype, itemsize = stored.dtype, stored.itemsize
    data = storage.read(view.offset * itemsize, _span(view) * itemsize, verify)
    strides = [stride * itemsize * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]
    values = np.ndarray(view.shape, dtype, data, 0, strides).ravel()
    if storage.swapped:
        values = values.view(f"u{itemsize // 2 if dtype.kind == 'c' else itemsize}").byteswap().view(dtype)
    if view.type_name == PACKED_FLOAT4:
        values = unpack_bits(values.tobytes(), dtype, 4)
    if "conj" in view.flags and dtype.kind == "c":
        values = np.conjugate(values)
    yield np.negative(values) if "neg" in view.flags and dtype.kind != "b" else values
