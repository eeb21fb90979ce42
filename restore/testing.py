"""Test serving code against slow, failing and corrupt restores, with the real engine and no sleeps."""

import contextlib
import dataclasses
import functools
import itertools
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import formats
from formats.checkpoint import Checkpoint
from formats.dtypes import OBJECT, Array, byte_view
from formats.errors import CheckpointError, ChecksumError, StorageError
from formats.layout.decoding import read_chunks
from formats.layout.index import NO_FILE, Decoder, Index, Piece
from formats.opening import Source
from formats.storage import PathLike
from restore.futures import Interest, Promise, block, suspend
from restore.gates import GatedCheckpoint
from restore.pool import LOCK, Task

__all__ = ["HeldSource", "held"]


@contextlib.contextmanager
def held(source: PathLike | Mapping[str, Any]) -> Iterator["HeldSource"]:
    """A stand-in for a path, or for a mapping of arrays, whose tensors are all held until released.

    Leaving the block releases the rest.
    """
    with contextlib.ExitStack() as cleanup:
        if isinstance(source, Mapping):
            path = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "held")
            formats.write(path, source)
        else:
            path = os.fsdecode(source)
        stand_in = HeldSource(path)
        cleanup.callback(stand_in.release)
        yield stand_in


class HeldSource(Source):
    """Names are those stored in the checkpoint. No file is ever changed."""

    def __init__(self, path: str) -> None:
        self._path = path
        with formats.open(path) as checkpoint:
            self._index = checkpoint.index
        self._held = set(self._index.names)
        self._faults: dict[str, BaseException] = {}
        self._corrupt: set[str] = set()
        self._reads: dict[tuple[object, str], None] = {}
        self._waited: dict[str, Promise] = {}
        self._resumes: dict[str, list[Task]] = {}
        self._turns: dict[str, int] = {}  # the order in which released tensors join the queue
        self._clock = itertools.count()
        self._released = threading.Condition(LOCK)

    def __fspath__(self) -> str:
        return self._path

    @property
    def reads(self) -> list[str]:
        """The names read so far, in order: once for each time that the source was opened and read."""
        with LOCK:
            return [name for _, name in self._reads]

    def release(self, *names: str) -> None:
        """Let these tensors be read; with no names, all that are still held."""
        for name in names:
            self._index.row(name)
        with LOCK:
            released = self._held.intersection(names) if names else set(self._held)
            self._held -= released
            for name in sorted(released & self._resumes.keys(), key=self._turns.__getitem__):
                for resume in self._resumes.pop(name):
                    resume()
            self._released.notify_all()

    def fail(self, name: str, error: BaseException | None = None) -> None:
        """Release a tensor, whose read then fails with a `StorageError` that `error` caused."""
        self._index.row(name)
        self._faults[name] = error or OSError("injected fault")
        self.release(name)

    def corrupt(self, name: str) -> None:
        """Release a tensor with one bit flipped. As in life, only a checksum can notice."""
        if not any(piece.length for piece in self._index.pieces(self._index.row(name))):
            raise ValueError(f"tensor {name!r} has no stored bit to flip")
        self._corrupt.add(name)
        self.release(name)

    async def waiting(self, name: str) -> None:
        """Return once a reader waits for this tensor."""
        await suspend([self._waiter_arrival(name)], Interest.WAIT)

    def wait_for(self, name: str, timeout: float | None = None) -> None:
        """Block until a reader waits for this tensor."""
        if not block([self._waiter_arrival(name)], Interest.WAIT, timeout):
            raise TimeoutError(f"no reader waited for {name!r} within {timeout} s")

    def _waiter_arrival(self, name: str) -> Promise:
        self._index.row(name)
        return self._waited.setdefault(name, Promise())

    def _admit(self, opening: object, name: str, path: str) -> None:
        """Called before each read. Only `Checkpoint.read` ever waits here: the engine asks first."""
        with LOCK:
            if name in self._held:
                self._waiter_arrival(name).settle(())
                self._released.wait_for(lambda: name not in self._held)
            self._reads[opening, name] = None
        if fault := self._faults.get(name):
            if isinstance(fault, CheckpointError):
                raise fault
            raise StorageError(f"cannot read: {fault}.", path=path) from fault

    def open_checkpoint(self) -> Checkpoint:
        resources = contextlib.ExitStack()
        real = resources.enter_context(formats.open(self._path))
        return _HeldCheckpoint(self, real.index, resources)


class _HeldCheckpoint(GatedCheckpoint):
    """Gives each tensor a file of its own, through which its reads are watched and harmed."""

    def __init__(self, source: HeldSource, index: Index, resources: contextlib.ExitStack) -> None:
        self._source, self._opening = source, object()
        watched = {
            row: tuple(self._watched(index, name, piece) for piece in index.pieces(row))
            for row, name in enumerate(index.names)
        }
        table = index.table.copy()
        table[:, 1] = NO_FILE
        super().__init__(dataclasses.replace(index, table=table, irregular=watched), resources)

    def _watched(self, index: Index, name: str, piece: Piece) -> Piece:
        file = _WatchedFile(self._source, self._opening, name, piece)
        if piece.decoder:
            is_checked = piece.checksum is not None or bool(index.guards)
            decoder = functools.partial(file.decode, piece.decoder, piece, is_checked)
            return piece._replace(file=file, decoder=decoder)
        if index.guards and piece.checksum is None:
            # The file's one checksum is checked before any release, and so would miss a flipped bit.
            checksum = 0
            for chunk in read_chunks(piece.file, piece.offset, piece.length):
                checksum = index.algorithm.update(chunk, checksum)
            piece = piece._replace(checksum=checksum)
        return piece._replace(file=file)

    def is_held(self, key: str) -> bool:
        return key in self._source._held

    def note_waiter(self, key: str, *, overtakes: bool) -> None:
        if overtakes:
            self._source._turns[key] = next(self._source._clock)
        self._source._waiter_arrival(key).settle(())

    def on_release(self, key: str, resume: Task) -> None:
        self._source._turns.setdefault(key, next(self._source._clock))
        self._source._resumes.setdefault(key, []).append(resume)


class _WatchedFile:
    def __init__(self, source: HeldSource, opening: object, name: str, piece: Piece) -> None:
        self._source, self._opening, self._name, self._file = source, opening, name, piece.file
        self._last_byte = piece.offset + piece.length - 1
        self.path, self.size = piece.file.path, piece.file.size
        self.version, self.pace = piece.file.version, piece.file.pace

    def admit(self) -> None:
        self._source._admit(self._opening, self._name, self.path)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.admit()
        self._file.read_into(buffer, offset)
        if self._name in self._source._corrupt and 0 <= self._last_byte - offset < len(buffer):
            buffer[self._last_byte - offset] ^= 1

    def decode(
        self, decoder: Decoder, real: Piece, is_checked: bool, _: Piece, verify: bool
    ) -> Iterator[Array]:
        """A decoder may read any bytes, or have them cached, so here the bit flips in what it gives."""
        self.admit()
        runs = decoder(real, verify)
        if self._name in self._source._corrupt:
            if verify and is_checked:
                raise ChecksumError(
                    f"checksum mismatch in the {real.length:,} bytes at offset {real.offset:,}.",
                    path=self.path,
                )
            yield from map(_with_flipped_bit, itertools.islice(filter(len, runs), 1))
        yield from runs

    def close(self) -> None:
        pass


def _with_flipped_bit(values: Array) -> Array:
    flipped = np.array(values)
    if flipped.dtype == OBJECT:
        text = flipped[-1] or b"\0"
        flipped[-1] = text[:-1] + bytes([text[-1] ^ 1])
    else:
        byte_view(flipped)[-1] ^= 1
    return flipped
