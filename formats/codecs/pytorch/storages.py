"""A storage is a range of bytes with one checksum. Any number of tensors may be views of it."""

import functools
import math
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from formats.codecs import zips
from formats.codecs.pytorch.tensors import PACKED_FLOAT4, View
from formats.dtypes import Array, Shape, StoredType
from formats.errors import located
from formats.layout import boxes
from formats.layout.buffers import scratch
from formats.layout.checksums import CRC32
from formats.layout.decoding import check_expansion, corrupt, read_chunks, unpack_bits
from formats.layout.index import Index, Piece
from formats.layout.reading import checksum_error
from formats.storage import File

_PIECE_BYTES = 2 << 20
_MOST_HALVINGS = 10


class Storage:
    def __init__(self, file: File, member: zips.Member, *, swapped: bool = False) -> None:
        self.file, self.member, self.swapped = file, member, swapped
        self.checksum = member.checksum or None  # PyTorch writes 0 when it is told to compute none
        self._segment_checksums: dict[int, int] = {}
        self._locks: dict[tuple[int, int], threading.Lock] = {}
        self._found: int | None = None

    def read(self, start: int, length: int, verify: bool) -> Array:
        """Some of its bytes. To verify them is to verify the whole storage, which is done once."""
        file, member = self.file, self.member
        verify = verify and self.checksum is not None
        data = np.empty(length, np.uint8)
        if member.deflated:
            position = -start
            with located(file.path):
                chunks = read_chunks(file, member.offset, member.length)
                for run in zips.inflate(file, member, chunks, verify=verify):
                    wanted = np.frombuffer(run, np.uint8)[max(0, -position) : max(0, length - position)]
                    data[max(0, position) :][: len(wanted)] = wanted
                    position += len(run)
            return data
        file.read_into(data.data, member.offset + start)
        if verify:
            found = CRC32.update(data.data, 0) if length == member.size else self._compute_checksum()
            if found != self.checksum:
                whole = Piece(file, member.offset, member.length, (), self.checksum)
                raise checksum_error(whole, found, Index.damage_advice)
        return data

    def _compute_checksum(self) -> int:
        """Workers that arrive together share the segments, and then wait for one another's."""
        if self._found is None:
            size, step = self.member.size, self.file.read_sizes.chunk_bytes
            segments = [(start, min(step, size - start)) for start in range(0, size, step)]
            for wait in (False, True):
                for start, length in segments:
                    self._checksum_segment(start, length, wait)
            found = 0
            for start, length in segments:
                found = CRC32.combine(found, self._segment_checksums[start], length)
            self._found = found
        return self._found

    def _checksum_segment(self, start: int, length: int, wait: bool) -> None:
        # By process, since a forked child may have inherited a lock that is held.
        lock = self._locks.setdefault((os.getpid(), start), threading.Lock())
        if lock.acquire(blocking=wait):
            try:
                if start not in self._segment_checksums:
                    buffer = scratch(length).data
                    self.file.read_into(buffer, self.member.offset + start)
                    self._segment_checksums[start] = CRC32.update(buffer, 0)
            finally:
                lock.release()


class Saved(NamedTuple):
    """What one `torch.save` wrote."""

    value: Any
    storages: dict[str, Storage]

    def storage_of(self, view: View) -> Storage:
        if view.storage not in self.storages:
            raise corrupt(f"its storage {view.storage[:100]!r} is missing")
        return self.storages[view.storage]


def logical_shape(view: View, shape: Shape) -> Shape:
    """Packed float4 is listed with an element for each value, as safetensors lists it."""
    return (*shape[:-1], 2 * math.prod(shape[-1:])) if view.type_name == PACKED_FLOAT4 else shape


def view_pieces(storage: Storage, view: View, stored: StoredType, *, whole: bool = False) -> list[Piece]:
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
    if not halvings or max(_span(view), math.prod(view.shape)) <= most:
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


def _decoded_piece(storage: Storage, view: View, stored: StoredType, corner: Shape) -> Piece:
    member = storage.member
    offset, length = member.offset + view.offset * stored.itemsize, _span(view) * stored.itemsize
    if member.deflated:
        offset, length = member.offset, member.length
    decoder = functools.partial(_decode, storage, view, stored)
    shape = logical_shape(view, view.shape)
    return Piece(storage.file, offset, length, shape, storage.checksum, corner or None, decoder=decoder)


def _decode(storage: Storage, view: View, stored: StoredType, piece: Piece, verify: bool) -> Iterator[Array]:
    dtype, itemsize = stored.dtype, stored.itemsize
    data = storage.read(view.offset * itemsize, _span(view) * itemsize, verify)
    if storage.swapped:
        data.view(f"u{itemsize // 2 if dtype.kind == 'c' else itemsize}").byteswap(inplace=True)
    strides = [stride * itemsize * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]
    values = np.ndarray(view.shape, dtype, data, 0, strides).ravel()
    if view.type_name == PACKED_FLOAT4:
        values = unpack_bits(values.tobytes(), dtype, 4)
    if "conj" in view.flags and dtype.kind == "c":
        values = np.conjugate(values)
    yield np.negative(values) if "neg" in view.flags and dtype.kind != "b" else values
