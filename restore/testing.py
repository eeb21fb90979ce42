"""Test serving code against slow, failing and corrupt restores, with the real engine and no sleeps."""

import contextlib
import dataclasses
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import formats
from formats.checkpoint import Checkpoint
from formats.dtypes import OBJECT, Array, DType, byte_view
from formats.errors import CheckpointError, ChecksumError, StorageError
from formats.layout.decoding import read_chunks
from formats.layout.index import NO_CHECKSUM, Decoder, Dequantizer, Index, Piece
from formats.opening import SelfOpening
from formats.storage import File, PathLike
from restore.engine.files import DelayedFile
from restore.runtime.future import Future
from restore.runtime.promise import Interest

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


class _Hold:
    """One tensor's state, for every restore that reads it."""

    def __init__(self, clock: Iterator[int]) -> None:
        self._clock = clock
        self.released: Future[None] = Future(self._note_interest)
        self.awaited: Future[None] = Future()
        self.overtook_at: int | None = None
        self.fault: BaseException | None = None
        self.is_corrupt = False

    def _note_interest(self, interest: Interest) -> None:
        if interest == Interest.FIRST and self.overtook_at is None:
            self.overtook_at = next(self._clock)
        if interest >= Interest.WAIT:
            self.awaited.set_result(None)


class HeldSource(SelfOpening):
    """Names are those stored in the checkpoint. No file is ever changed.

    It stands behind the storage seam: each tensor gets a file of its own, which delays and harms its reads.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        with formats.open(path) as checkpoint:
            self._index = index = checkpoint.index
        clock = itertools.count()
        self._holds = {index.names[row]: _Hold(clock) for row in _in_file_order(index)}
        self._reads: dict[tuple[object, str], None] = {}

    def __fspath__(self) -> str:
        return self._path

    @property
    def reads(self) -> list[str]:
        """The names read so far, in order: once for each time that the source was opened and read."""
        return [name for _, name in self._reads.copy()]

    def _hold(self, name: str) -> _Hold:
        self._index.row(name)
        return self._holds[name]

    def release(self, *names: str) -> None:
        """Let these tensors be read; with no names, all that are still held."""
        chosen = set(map(self._hold, names))
        holds = [hold for hold in self._holds.values() if hold in chosen or not names]
        for hold in sorted(holds, key=lambda hold: (hold.overtook_at is None, hold.overtook_at)):
            hold.released.set_result(None)

    def fail(self, name: str, error: BaseException | None = None) -> None:
        """Release a tensor, whose read then fails with a `StorageError` that `error` caused."""
        self._hold(name).fault = error or OSError("injected fault")
        self.release(name)

    def corrupt(self, name: str) -> None:
        """Release a tensor with one bit flipped. As in life, only a checksum can notice."""
        if not any(piece.length for piece in self._index.pieces(self._index.row(name))):
            raise ValueError(f"tensor {name!r} has no stored bit to flip")
        self._hold(name).is_corrupt = True
        self.release(name)

    async def waiting(self, name: str) -> None:
        """Return once a reader waits for this tensor."""
        await self._hold(name).awaited

    def wait_for(self, name: str, timeout: float | None = None) -> None:
        """Block until a reader waits for this tensor."""
        try:
            self._hold(name).awaited.result(timeout)
        except TimeoutError:
            raise TimeoutError(f"no reader waited for {name!r} within {timeout} s") from None

    def open_checkpoint(self) -> Checkpoint:
        resources, opening = contextlib.ExitStack(), object()
        index = resources.enter_context(formats.open(self._path)).index
        table, files = index.table.copy(), list[File]()
        irregular, dequantizers = dict[int, Sequence[Piece]](), dict[int, Dequantizer]()
        for row in _in_file_order(index):
            name = index.names[row]
            note_read = functools.partial(self._reads.setdefault, (opening, name))
            watch = functools.partial(_watched, index, self._hold(name), note_read)
            pieces = tuple(map(watch, index.pieces(row)))
            if row in index.irregular:
                irregular[row] = pieces
            else:
                table[row, 1] = len(files)
                table[row, 4] = NO_CHECKSUM if pieces[0].checksum is None else pieces[0].checksum
            files += [piece.file for piece in pieces]
            if real := index.dequantizers.get(row):
                dequantizers[row] = real._replace(pieces=functools.partial(_watched_values, watch, real))
        held = dataclasses.replace(
            index, table=table, files=files, irregular=irregular, dequantizers=dequantizers
        )
        return Checkpoint(held, resources)


def _in_file_order(index: Index) -> list[int]:
    def place(row: int) -> list[tuple[str, int]]:
        return [(piece.file.path, piece.offset) for piece in index.pieces(row)[:1]]

    return sorted(range(len(index.names)), key=place)


def _watched(index: Index, hold: _Hold, note_read: Callable[[], object], piece: Piece) -> Piece:
    file = _HeldFile(hold, note_read, piece)
    if piece.decoder:
        is_checked = piece.checksum is not None or bool(index.guards or index.vouched)
        return piece._replace(
            file=file, decoder=functools.partial(file.decode, piece.decoder, piece, is_checked)
        )
    if (index.guards or index.vouched) and piece.checksum is None:
        # The file's one checksum is checked before any release, and so would miss a flipped bit.
        checksum = 0
        for chunk in read_chunks(piece.file, piece.offset, piece.length):
            checksum = index.algorithm.update(chunk, checksum)
        piece = piece._replace(checksum=checksum)
    return piece._replace(file=file)


def _watched_values(watch: Callable[[Piece], Piece], real: Dequantizer, dtype: DType) -> Sequence[Piece]:
    return list(map(watch, real.pieces(dtype)))


class _HeldFile(DelayedFile):
    def __init__(self, hold: _Hold, note_read: Callable[[], object], piece: Piece) -> None:
        self._hold, self._note_read, self._file = hold, note_read, piece.file
        self._last_byte = piece.offset + piece.length - 1
        self.available = hold.released
        self.path, self.size = piece.file.path, piece.file.size
        self.version, self.read_sizes = piece.file.version, piece.file.read_sizes

    def _begin_read(self) -> None:
        self.available.result()  # only `Checkpoint.read` ever waits here: the engine asks first
        self._note_read()
        if isinstance(fault := self._hold.fault, CheckpointError):
            raise fault
        if fault:
            raise StorageError(f"cannot read: {fault}.", path=self.path) from fault

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._begin_read()
        self._file.read_into(buffer, offset)
        if self._hold.is_corrupt and 0 <= self._last_byte - offset < len(buffer):
            buffer[self._last_byte - offset] ^= 1

    def decode(
        self, decoder: Decoder, real: Piece, is_checked: bool, _: Piece, verify: bool
    ) -> Iterator[Array]:
        """A decoder may read any bytes, or have them cached, so here the bit flips in what it gives."""
        self._begin_read()
        runs = decoder(real, verify)
        if self._hold.is_corrupt:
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
