"""A tensor as the bytes that a delta compares, patches and checksums.

Those are its elements in C order and little-endian. A string or a variant is its length, then its bytes.
"""

import math
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from formats.checkpoint import Checkpoint
from formats.checksums import CRC32C
from formats.dtypes import OBJECT, Array, byte_view
from formats.errors import CorruptCheckpointError
from formats.layout.decoding import corrupt
from formats.layout.index import Piece
from formats.layout.reading import checksum_error
from formats.protos.wire import decode_varint, encode_varint
from formats.storage import File, ReadSizes, read_bytes


class TensorExtent(NamedTuple):
    """Where a tensor's bytes can be read."""

    file: File
    offset: int


def bytes_of(array: Array) -> Array:
    if array.dtype != OBJECT:
        return byte_view(np.ascontiguousarray(array))
    return np.frombuffer(b"".join([encode_varint(len(item)) + item for item in array.flat]), np.uint8)


def decode_objects(advice: str, piece: Piece, verify: bool) -> Iterator[Array]:
    data = read_bytes(piece.file, piece.offset, piece.length)
    if (found := CRC32C.update(data, 0)) != piece.checksum:
        raise checksum_error(piece, found, advice)
    items, end = [], 0
    for _ in range(math.prod(piece.shape)):
        length, start = decode_varint(data, end)
        end = start + length
        items.append(data[start:end])
    if end != len(data):
        raise corrupt("the lengths of its strings do not add up to their size")
    yield np.array(items, OBJECT)


class ArrayFile:
    """A tensor's bytes in memory."""

    def __init__(self, data: Array, path: str, read_sizes: ReadSizes) -> None:
        self._data, self.path, self.read_sizes = data, path, read_sizes
        self.size, self.version = len(data), ""

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if offset + len(buffer) > self.size:
            raise CorruptCheckpointError(
                "it is shorter than when a delta was written over it. Put the right base back.",
                path=self.path,
            )
        # Unlike a memoryview, NumPy copies without the GIL.
        np.frombuffer(buffer, np.uint8)[:] = self._data[offset : offset + len(buffer)]

    def close(self) -> None:
        pass


class DecodedFile:
    """The first `size` bytes of a tensor that is not stored as they are, such as a compressed one.

    It is decoded whole for the first read, and dropped once all of it has been read.
    """

    def __init__(self, checkpoint: Checkpoint, name: str, size: int, read_sizes: ReadSizes) -> None:
        self._checkpoint, self._name = checkpoint, name
        self.path, self.size, self.read_sizes, self.version = checkpoint.path, size, read_sizes, ""
        self._lock = threading.Lock()
        self._decoded: ArrayFile | None = None
        self._unread = 0

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self._lock:
            if (decoded := self._decoded) is None:
                array = self._checkpoint.read_stored(self._name, verify=False)  # the result is checked
                decoded, self._unread = ArrayFile(bytes_of(array), self.path, self.read_sizes), self.size
            self._unread -= len(buffer)
            self._decoded = decoded if self._unread > 0 else None
        decoded.read_into(buffer, offset)

    def close(self) -> None:
        self._decoded = None
