"""Moves bytes between the host and a device through a small ring of pinned buffers.

A worker takes the buffer that has rested longest, fills it, starts its copy and puts it back. So reads
overlap copies, and the host holds no more than the ring. A save does the same in the other direction.
"""

import contextlib
import os
import queue
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias

from formats.dtypes import Array, Shape, StoredType

BUFFER_BYTES = 4 << 20
BUFFER_COUNT = 8

Wait: TypeAlias = Callable[[], object]
"""Blocks until one copy, and so every earlier one, has ended."""


class Device(Protocol):
    """Memory that the host cannot address. Its copies run in the background, in the order of their start."""

    def free_bytes(self) -> int: ...

    def empty(self, stored: StoredType, shape: Shape) -> Any:
        """A new, contiguous tensor."""

    def pinned(self, nbytes: int) -> Array:
        """Host bytes that a copy can use while the host goes on."""

    def follow_caller(self) -> None:
        """Order later copies after the work that the caller has queued, which may use the same memory."""

    def upload(self, buffer: Array, tensor: Any, start: int) -> Wait:
        """Start to copy a pinned buffer to the tensor's bytes from `start` on."""

    def download(self, buffer: Array, tensor: Any, start: int) -> Wait:
        """Start to fill a pinned buffer with the tensor's bytes from `start` on."""


class _Buffer:
    def __init__(self, memory: Array) -> None:
        self.memory = memory
        self.wait: Wait = lambda: None  # for its last copy


class Ring:
    """One device's buffers. Any number of threads may upload at once."""

    def __init__(self, device: Device, guard: Callable[[], Any] = contextlib.nullcontext) -> None:
        """`guard` gives a context manager to put around a worker's calls into the device's library."""
        self.device, self._guard, self._process = device, guard, os.getpid()
        memory = device.pinned(BUFFER_COUNT * BUFFER_BYTES)
        self._buffers = [_Buffer(part) for part in memory.reshape(BUFFER_COUNT, BUFFER_BYTES)]
        self._idle: queue.SimpleQueue[_Buffer] = queue.SimpleQueue()
        for buffer in self._buffers:
            self._idle.put(buffer)

    @contextlib.contextmanager
    def upload(self, tensor: Any, start: int, nbytes: int, started: list[Wait]) -> Iterator[Array]:
        """A buffer to fill, whose copy starts when the block ends, and is added to `started`."""
        buffer = self._idle.get()
        try:
            self.wait([buffer.wait])
            yield buffer.memory[:nbytes]
            with self._guard():
                buffer.wait = self.device.upload(buffer.memory[:nbytes], tensor, start)
            started.append(buffer.wait)
        finally:
            self._idle.put(buffer)

    def download(self, tensor: Any, nbytes: int) -> Iterator[Array]:
        """A contiguous tensor's bytes, in parts that last until the next. It needs the ring to itself."""
        copies = deque[tuple[Wait, Array]]()

        def oldest() -> Array:
            wait, memory = copies.popleft()
            wait()
            return memory

        self.device.follow_caller()
        try:
            for number, start in enumerate(range(0, nbytes, BUFFER_BYTES)):
                if len(copies) == BUFFER_COUNT:
                    yield oldest()
                memory = self._buffers[number % BUFFER_COUNT].memory[: nbytes - start]
                copies.append((self.device.download(memory, tensor, start), memory))
            while copies:
                yield oldest()
        finally:
            self.wait([wait for wait, _ in copies])  # a save that fails must not free what a copy still uses

    def wait(self, copies: list[Wait]) -> None:
        if os.getpid() == self._process:  # a forked child cannot reach the device
            for wait in copies:
                with self._guard():
                    wait()

    def drain(self) -> None:
        self.wait([buffer.wait for buffer in self._buffers])
