"""Writes to a sink, checksumming arrays while they are in cache.

Writes are queued and go out in batches. Beside a thread that runs Python, every call that releases the GIL
waits milliseconds to get it back, so the C extension writes a whole batch in one call.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from types import TracebackType
from typing import BinaryIO, Self, TypeAlias

import numpy as np

from formats.checksums import CRC32C
from formats.devices.pytorch import DeviceArray
from formats.dtypes import Array, byte_view
from formats.native import native
from formats.storage.local import Descriptor
from formats.storage.threads import map_concurrently

_Piece: TypeAlias = tuple[int, bytes | memoryview]  # an offset in the file, and what goes there
_OnWritten: TypeAlias = Callable[[int], object]  # takes the piece's CRC-32C

_LARGEST_COPY = 256 << 10
_MOST_COPIED_BYTES = 4 << 20
_MOST_PIECES = 4096
_CHUNK_BYTES = 1 << 20
_WRITEBACK_BYTES = 16 << 20
_LEAST_DIRECT_BYTES = 128 << 20
_DIRECT_CHUNK_BYTES = 4 << 20  # as in output.c
_MOST_STRIPE_BYTES = 256 << 20
_DIRECT_THREADS = 4


class Output:
    """With `keep_arrays`, the caller promises that its arrays stay in memory, unchanged, until the `with`
    block ends, so they can wait in the queue. Otherwise nothing refers to an array once a call has returned.
    """

    def __init__(self, sink: BinaryIO | None, *, keep_arrays: bool = False) -> None:
        """Without a sink it only sums. One that is not seekable must be written in order."""
        self._sink, self._is_file = sink, sink is not None and sink.seekable()
        self._keep_arrays = keep_arrays
        self._queue: list[tuple[_Piece, _OnWritten | None]] = []
        self._copied_bytes = 0
        self.position = 0  # where the next bytes go; the caller may move it

    def write(self, data: bytes | memoryview) -> None:
        if view := memoryview(data):
            self._enqueue(view, None, is_kept=False)

    def write_array(self, array: Array) -> int:
        """Append a numeric array in C order, and return the CRC-32C of its bytes."""
        checksums: list[int] = []
        self.queue_array(array, checksums.append)
        self.flush()
        return checksums[0]

    def queue_array(self, array: Array | DeviceArray, on_written: _OnWritten, block_bytes: int = 0) -> None:
        """`write_array` in a batch. The checksums are handed over in order, at the latest by `flush`.

        With `block_bytes`, there is one for each block of that size.
        """
        if isinstance(array, DeviceArray):
            self._write_parts(array.parts(), on_written, block_bytes or array.nbytes)
            return
        data = byte_view(np.ascontiguousarray(array)).data
        is_kept = self._keep_arrays and array.flags.c_contiguous
        if not 0 < block_bytes < len(data):
            self._enqueue(data, on_written, is_kept=is_kept)
            return
        for start in range(0, len(data), block_bytes):
            self._enqueue(data[start : start + block_bytes], on_written, is_kept=True)
        if not is_kept:
            self.flush()

    def _write_parts(self, parts: Iterable[Array], on_written: _OnWritten, block_bytes: int) -> None:
        """Write an array that comes in runs of bytes, each of which lasts only until the next."""
        self.flush()
        checksum = filled = 0
        for part in parts:
            while len(part):
                if filled == block_bytes:
                    on_written(checksum)
                    checksum = filled = 0
                head, part = part[: block_bytes - filled], part[block_bytes - filled :]
                checksum = CRC32C.combine(checksum, self.write_array(head), len(head))
                filled += len(head)
        on_written(checksum)

    def align(self, multiple: int) -> None:
        self.write(bytes(-self.position % multiple))

    def overwrite(self, offset: int, data: bytes) -> None:
        """Fill in a header whose contents are known only at the end."""
        self._queue.append(((offset, data), None))

    def flush(self) -> None:
        if not self._queue:
            return
        queue, self._queue, self._copied_bytes = self._queue, [], 0
        checksums = _write_batch(self._sink if self._is_file else None, tuple(piece for piece, _ in queue))
        if self._sink and not self._is_file:
            self._sink.writelines(data for (_, data), _ in queue)
        for (_, on_written), checksum in zip(queue, checksums, strict=True):
            if on_written:
                on_written(checksum)

    def _enqueue(self, data: memoryview, on_written: _OnWritten | None, *, is_kept: bool) -> None:
        is_copied = not is_kept and data.nbytes <= _LARGEST_COPY
        self._queue.append(((self.position, bytes(data) if is_copied else data.cast("B")), on_written))
        self.position += data.nbytes
        self._copied_bytes += data.nbytes if is_copied else 0
        is_full = len(self._queue) >= _MOST_PIECES or self._copied_bytes >= _MOST_COPIED_BYTES
        if is_full or not (is_kept or is_copied):
            self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.flush()
        self._queue.clear()


def _write_batch(file: BinaryIO | None, pieces: tuple[_Piece, ...]) -> list[int]:
    if native is None:
        return _write_pieces(file, pieces)
    if (
        file
        and sum(len(data) for _, data in pieces) >= _LEAST_DIRECT_BYTES
        and (direct := _open_direct(file))
    ):
        with contextlib.suppress(OSError):  # with its blocks reserved, a file takes several writes at once
            start, end = min(at for at, _ in pieces), max(at + len(data) for at, data in pieces)
            os.posix_fallocate(direct.number, start, end - start)
        # After Ctrl-C a thread may outlast the file, so the threads own their descriptors.
        write, held = native.write_pieces, [Descriptor(os.dup(file.fileno())), direct]
        try:
            return _write_in_stripes(lambda stripe: write(held[0].number, stripe, held[1].number), pieces)
        except OSError:  # The threads have ended. The error must not keep the file open, and the disk full.
            del direct, held[:]
            raise
    return list(native.write_pieces(file, pieces))


def _open_direct(file: BinaryIO) -> Descriptor | None:
    """The same file past the page cache, which costs more to fill than a disk does. None unless on a disk."""
    is_on_disk = isinstance(file.name, str) and os.major(
        os.fstat(file.fileno()).st_dev
    )  # NFS and FUSE have 0
    with contextlib.suppress(OSError):
        if is_on_disk and hasattr(os, "O_DIRECT"):
            return Descriptor(os.open(file.name, os.O_WRONLY | os.O_DIRECT))
    return None


def _write_in_stripes(
    write: Callable[[tuple[_Piece, ...]], list[int]], pieces: Sequence[_Piece]
) -> list[int]:
    """A direct write waits for the disk, so several threads each take a stripe of the file at a time."""
    share = -(-sum(len(data) for _, data in pieces) // _DIRECT_THREADS)
    size = min(share + -share % _DIRECT_CHUNK_BYTES, _MOST_STRIPE_BYTES)
    stripes: dict[int, list[tuple[int, _Piece]]] = {}
    for number, (offset, data) in enumerate(pieces):
        while data:
            room = size - offset % size
            stripes.setdefault(offset // size, []).append((number, (offset, data[:room])))
            offset, data = offset + room, data[room:]
    in_order = [stripes[key] for key in sorted(stripes)]
    found = map_concurrently(lambda stripe: write(tuple(cut for _, cut in stripe)), in_order, _DIRECT_THREADS)
    checksums = [0] * len(pieces)
    for (number, (_, data)), checksum in zip(chain(*in_order), chain(*found), strict=True):
        before = checksums[number]
        checksums[number] = CRC32C.combine(before, checksum, len(data)) if before else checksum
    return checksums


def _write_pieces(file: BinaryIO | None, pieces: tuple[_Piece, ...], /) -> list[int]:
    """Write each piece at its offset, if there is a file, and return each one's CRC-32C."""
    if file is None:
        return [CRC32C.update(data, 0) for _, data in pieces]
    checksums, position = [], None
    for offset, data in pieces:
        if offset != position:
            position = file.seek(offset)
        checksum = 0
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            checksum = CRC32C.update(chunk, checksum)
            position += file.write(chunk)
            _start_writeback(file, position - len(chunk), position)
        checksums.append(checksum)
    return checksums


def _start_writeback(file: BinaryIO, start: int, end: int) -> None:
    # On Linux this advice sends dirty pages to the disk, which leaves the final fsync little to do.
    start, end = start - start % _WRITEBACK_BYTES, end - end % _WRITEBACK_BYTES
    if start < end and hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)
