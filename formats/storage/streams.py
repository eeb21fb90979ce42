"""Views of an open file, for parsers that make many small reads and for files inside archives."""

import functools
import io
import os
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from formats.errors import CheckpointError
from formats.storage.ranges import check_range, read_bytes
from formats.storage.seam import File
from formats.storage.threads import Background, map_concurrently

_LOCAL_BLOCK_BYTES = 4 << 10
_REMOTE_BLOCK_BYTES = 256 << 10
_SPARSE_BLOCK_BYTES = 8 << 10
_HEADER_BYTES = 1 << 10
_CACHE_BYTES = 32 << 20
_CHUNKS_AHEAD = 16  # shared by all the files that are being read in order


class Window:
    """A range of a file, as a file."""

    def __init__(self, file: File, offset: int, size: int) -> None:
        check_range(file, offset, size)
        self.path, self.version, self.read_sizes, self.size = file.path, file.version, file.read_sizes, size
        self._file, self._offset = file, offset

    def read_into(self, buffer: memoryview, offset: int) -> None:
        check_range(self, offset, len(buffer))
        self._file.read_into(buffer, self._offset + offset)

    def close(self) -> None:
        pass


class ReadAhead:
    """A remote file that one thread at a time reads in order, while the chunks after that are fetched."""

    _reading: ClassVar["weakref.WeakSet[ReadAhead]"] = weakref.WeakSet()

    def __init__(self, file: File) -> None:
        self.path, self.version, self.read_sizes, self.size = (
            file.path,
            file.version,
            file.read_sizes,
            file.size,
        )
        self._file = file
        self._chunks: dict[int, Background[memoryview]] = {}  # by offset

    def _fetch(self, offset: int) -> memoryview:
        chunk = np.empty(min(self.read_sizes.chunk_bytes, self.size - offset), np.uint8).data
        self._file.read_into(chunk, offset)
        return chunk

    def read_into(self, buffer: memoryview, offset: int) -> None:
        step = self.read_sizes.chunk_bytes
        self._reading.add(self)
        while len(buffer):
            start, depth = offset - offset % step, max(2, _CHUNKS_AHEAD // len(self._reading))
            for each in range(start, self.size, step)[:depth]:
                if each not in self._chunks:
                    self._chunks[each] = Background(functools.partial(self._fetch, each))
            fetching = self._chunks.pop(start)  # so one that failed is fetched anew
            part = fetching.result()[offset - start :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)
            if offset < min(start + step, self.size):
                self._chunks[start] = fetching
        if offset == self.size:
            self._reading.discard(self)

    def close(self) -> None:
        pass


class FileStream(io.RawIOBase):
    """A seekable file object for one thread. It caches blocks, because a read may be a round trip."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.fault: CheckpointError | None = None  # kept, because libraries reword or swallow exceptions
        self._block_bytes = _REMOTE_BLOCK_BYTES if file.read_sizes.remote else _LOCAL_BLOCK_BYTES
        self._blocks: dict[int, bytes] = {}
        self._position = 0

    def read_at(self, offset: int, length: int) -> bytes:
        """Exactly these bytes."""
        check_range(self.file, offset, length)
        number, start = divmod(offset, self._block_bytes)
        if start + length <= self._block_bytes:
            return self._block(number)[start : start + length]
        if length > self._block_bytes:
            return self._fetch(offset, length)
        return self._block(number)[start:] + self._block(number + 1)[: start + length - self._block_bytes]

    def expect_headers(self, offsets: Sequence[int]) -> None:
        """In a bucket, fetch the start of each of these at once, and not a round trip after another."""
        if not self.file.read_sizes.remote:
            return
        if self.file.size > len(offsets) * _REMOTE_BLOCK_BYTES:
            self._block_bytes, self._blocks = _SPARSE_BLOCK_BYTES, {}
        size = self._block_bytes
        edges = (edge for offset in offsets for edge in (offset, offset + _HEADER_BYTES))
        numbers = {edge // size for edge in edges if 0 <= edge < self.file.size} - self._blocks.keys()
        wanted = sorted(numbers)[: _CACHE_BYTES // size - len(self._blocks)]
        blocks = map_concurrently(
            lambda at: self._fetch(at * size, min(size, self.file.size - at * size)), wanted
        )
        self._blocks.update(zip(wanted, blocks, strict=True))

    def _block(self, number: int) -> bytes:
        block = self._blocks.pop(number, None)
        if block is None:
            if len(self._blocks) * self._block_bytes >= _CACHE_BYTES:
                del self._blocks[next(iter(self._blocks))]
            offset = number * self._block_bytes
            block = self._fetch(offset, min(self._block_bytes, self.file.size - offset))
        self._blocks[number] = block
        return block

    def _fetch(self, offset: int, length: int) -> bytes:
        try:
            return read_bytes(self.file, offset, length)
        except CheckpointError as error:
            self.fault = error
            raise

    def read(self, size: int | None = -1, /) -> bytes:
        left = self.file.size - self._position
        if left <= 0:
            return b""
        data = self.read_at(self._position, left if size is None or size < 0 else min(size, left))
        self._position += len(data)
        return data

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        if len(data) < len(view):  # HDF5 ignores the count
            view[len(data) :] = bytes(len(view) - len(data))
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self.file.size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
