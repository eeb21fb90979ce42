"""A restore in bounded memory: a request is cut into batches, and only the next few are being read."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from formats.checkpoint import Checkpoint
from formats.errors import CheckpointError
from formats.layout.index import Column
from restore.engine.destinations import Destination
from restore.engine.grouping import locate
from restore.engine.restore import Restore
from restore.errors import RestoreCancelledError
from restore.matching.catalogue import Source, open_catalogue
from restore.request.items import Request
from restore.request.options import Options
from restore.request.selection import Selection
from restore.runtime.combinators import off_loop
from restore.runtime.tensors import Tensors

READ_AHEAD = 64 << 20
_MOST_BATCH_BYTES = 16 << 20  # small tensors are restored together, so that they share reads
_TENSOR_OVERHEAD_BYTES = 1024


class _Batch(NamedTuple):
    slots: Column
    nbytes: int


class BatchReader:
    """Making one opens the source and checks the whole request, and so blocks. It reads from `start_more` on.

    A batch is waiting, then started, and then held: the caller is taken to have it until it gets the next.
    Started and held batches together take at most `read_ahead` plus the largest tensor.
    """

    def __init__(
        self,
        source: Source,
        selection: Selection,
        options: Options,
        new_destination: Callable[[], Destination | None] = lambda: None,
        *,
        subtree: str | None = None,
        read_ahead: int = READ_AHEAD,
        in_file_order: bool = True,
    ) -> None:
        """Unless `in_file_order`, the tensors come in the order of the selection's names."""
        self._options, self._new_destination = options, new_destination
        with contextlib.ExitStack() as files:
            catalogue = files.enter_context(open_catalogue(source, options, subtree=subtree, by_key=True))
            self._checkpoint = Checkpoint(catalogue.index, contextlib.ExitStack())
            self._request = request = selection.request(self._checkpoint.index)
            slots = np.arange(len(request.names))
            if in_file_order:
                slots = np.lexsort(locate(self._checkpoint.index, request.rows)[::-1])
            sizes = [recipe.result_bytes + _TENSOR_OVERHEAD_BYTES for recipe in request.recipes]
            self._waiting = deque(_batches(slots, sizes, min(_MOST_BATCH_BYTES, read_ahead // 4)))
            self._started: deque[tuple[Tensors, int]] = deque()
            self._room, self._held = read_ahead + max(sizes, default=0), 0
            self._files = files.pop_all()

    def start_more(self) -> Tensors | None:
        """Start the batches that fit, and return the oldest. None at the end."""
        # These limits hold for one restore, so under them batches take turns.
        takes_turns = self._options.workers or self._options.max_bytes_per_second
        while self._waiting and not (self._started and (takes_turns or self._waiting[0].nbytes > self._room)):
            slots, nbytes = self._waiting.popleft()
            self._started.append((self._start(self._request.take(slots)), nbytes))
            self._room -= nbytes
        return self._started[0][0] if self._started else None

    def _start(self, request: Request) -> Tensors:
        checkpoint = self._checkpoint
        if checkpoint.index.guards:  # the first batch checks them for all: its failure ends the stream
            unguarded = dataclasses.replace(checkpoint.index, guards=())
            self._checkpoint = Checkpoint(unguarded, contextlib.ExitStack())
        return Restore(checkpoint, request, self._options, self._new_destination()).start()

    def hand_over(self) -> None:
        """The oldest batch has settled, and is now the caller's."""
        self._room += self._held
        self._held = self._started.popleft()[1]
        if self._started or (self._waiting and self._waiting[0].nbytes <= self._room):
            self.start_more()

    def close(self) -> None:
        self._waiting.clear()
        while self._started:
            tensors, _ = self._started.pop()
            tensors.cancel()
            tensors.exception()  # or an unseen failure would be logged
        self._files.close()


def _batches(slots: Column, sizes: list[int], most_bytes: int) -> Iterator[_Batch]:
    first = total = 0
    for end, slot in enumerate(slots.tolist()):
        if total and total + sizes[slot] > most_bytes:
            yield _Batch(slots[first:end], total)
            first, total = end, 0
        total += sizes[slot]
    if total:
        yield _Batch(slots[first:], total)


class TensorStream:
    """`(name, tensor)` pairs for one `for` or `async for` loop. The first step opens the source.

    It closes at its end, at the first tensor that fails, when the loop is left, and when it is dropped.
    """

    def __init__(self, open_reader: Callable[[], BatchReader]) -> None:
        self._open_reader = open_reader
        self._reader: BatchReader | None = None
        self._ready: deque[tuple[str, Any]] = deque()
        self._failure: CheckpointError | None = None  # of the tensor that follows the ready ones
        self._is_closed = self._is_finished = False

    def __next__(self) -> tuple[str, Any]:
        try:
            while self._needs_batch(StopIteration):
                self._reader = self._reader or self._open_reader()
                self._accept(self._reader, self._reader.start_more())
        except BaseException:
            self.close()
            raise
        return self._ready.popleft()

    async def __anext__(self) -> tuple[str, Any]:
        try:
            while self._needs_batch(StopAsyncIteration):
                self._reader = self._reader or await off_loop(self._open_reader, discard=BatchReader.close)
                if (batch := self._reader.start_more()) is not None:
                    with contextlib.suppress(CheckpointError):  # it is raised in its turn
                        await batch
                self._accept(self._reader, batch)
        except BaseException:
            self.close()
            raise
        return self._ready.popleft()

    def _needs_batch(self, end: type[Exception]) -> bool:
        if self._ready:
            return False
        if self._is_finished:
            raise end
        if self._is_closed:
            raise RestoreCancelledError("this stream was closed before its end. Start another.")
        if self._failure:
            raise self._failure
        return True

    def _accept(self, reader: BatchReader, batch: Tensors | None) -> None:
        if batch is None:
            self._is_finished = True
        elif batch.exception() is None:
            self._ready.extend(batch.result().items())
            reader.hand_over()
        else:
            for name, future in batch.items():
                if failure := future.exception():
                    self._failure = failure
                    break
                self._ready.append((name, future.result()))

    def close(self) -> None:
        """Cancel the reads and close the files. Once this returns, nothing writes to an `into=` target."""
        reader, self._reader, self._failure, self._is_closed = self._reader, None, None, True
        self._ready.clear()
        if reader:
            reader.close()

    __del__ = close

    def __iter__(self) -> "_Loop":
        return _Loop(self)

    __aiter__ = __iter__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Loop:
    """What a loop holds. Leaving the loop drops it, and so closes a stream that a variable still names."""

    def __init__(self, stream: TensorStream) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> tuple[str, Any]:
        return next(self._stream)

    async def __anext__(self) -> tuple[str, Any]:
        return await anext(self._stream)

    def __del__(self) -> None:
        self._stream.close()
