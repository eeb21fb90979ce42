"""Moves bytes between the host and a device through a small ring of pinned buffers.

A worker takes the buffer that has rested longest, fills it, starts its copy and puts it back. So reads
overlap copies, and the host holds no more than the ring.
"""

import contextlib
import os
import queue
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from formats.dtypes import Array, Shape, StoredType, byte_view
from formats.errors import LimitError, located, size_text
from formats.layout.index import Index
from restore.engine.destinations import Destination, Output
from restore.request.items import Request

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

    def __init__(self, device: Device) -> None:
        self.device, self._process = device, os.getpid()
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
            buffer.wait()
            yield buffer.memory[:nbytes]
            buffer.wait = self.device.upload(buffer.memory[:nbytes], tensor, start)
            started.append(buffer.wait)
        finally:
            self._idle.put(buffer)

    def download(self, tensor: Any, out: Array) -> None:
        """Fill `out` from a contiguous tensor. Nothing else may use the ring meanwhile."""
        data, copies = byte_view(out), deque[tuple[Wait, Array, int]]()

        def finish_oldest() -> None:
            wait, memory, start = copies.popleft()
            wait()
            data[start : start + len(memory)] = memory

        self.device.follow_caller()
        for number, start in enumerate(range(0, len(data), BUFFER_BYTES)):
            if len(copies) == BUFFER_COUNT:
                finish_oldest()
            memory = self._buffers[number % BUFFER_COUNT].memory[: len(data) - start]
            copies.append((self.device.download(memory, tensor, start), memory, start))
        while copies:
            finish_oldest()

    def wait(self, copies: list[Wait]) -> None:
        if os.getpid() == self._process:  # a forked child cannot reach the device
            for wait in copies:
                wait()

    def drain(self) -> None:
        self.wait([buffer.wait for buffer in self._buffers])


class _Upload:
    """The `Stream` of one tensor."""

    def __init__(self, ring: Ring, tensor: Any) -> None:
        self._ring, self._tensor = ring, tensor
        self._copies: list[Wait] = []

    def window(self, start: int, nbytes: int) -> contextlib.AbstractContextManager[Array]:
        if nbytes > BUFFER_BYTES:
            return self._wide_window(start, nbytes)
        return self._ring.upload(self._tensor, start, nbytes, self._copies)

    @contextlib.contextmanager
    def _wide_window(self, start: int, nbytes: int) -> Iterator[Array]:
        """For a bucket's long reads, and for casts that widen."""
        yield (data := np.empty(nbytes, np.uint8))
        for offset in range(0, nbytes, BUFFER_BYTES):
            part = data[offset : offset + BUFFER_BYTES]
            with self.window(start + offset, len(part)) as buffer:
                buffer[:] = part

    def close(self) -> Any:
        self._ring.wait(self._copies)
        return self._tensor


class Staged(Destination):
    """Tensors on devices. A future resolves after its checksum has passed and its last copy has ended."""

    is_borrowed = True

    def __init__(self, device_of: Callable[[str], Device | None]) -> None:
        """`device_of` takes a result's name, and gives None for one that stays on the host."""
        self._device_of = device_of
        self._rings: dict[Device, Ring] = {}

    def outputs(self, index: Index, request: Request) -> Mapping[int, Output]:
        outputs: dict[int, Output] = {}
        staged: dict[int, Device] = {}
        needed = Counter[Device]()
        for slot, (name, recipe) in enumerate(zip(request.names, request.recipes, strict=True)):
            target: Any = request.targets.get(name)
            if isinstance(target, np.ndarray):
                outputs[slot] = target
            elif not recipe.type.is_object and (device := self._device_of(name)):
                staged[slot] = device
                needed[device] += 0 if target else recipe.result_bytes
        for device, nbytes in needed.items():
            _check_room(device, nbytes, index.path)
            self._rings[device] = Ring(device)
        for slot, device in staged.items():
            name, recipe = request.names[slot], request.recipe(slot)
            target = request.targets.get(name)
            with located(index.path, name):
                tensor = target.tensor if target else device.empty(recipe.type, recipe.shape)
            outputs[slot] = _Upload(self._rings[device], tensor)
        for device in self._rings:
            device.follow_caller()
        return outputs

    def drain(self) -> None:
        for ring in self._rings.values():
            ring.drain()


def _check_room(device: Device, needed: int, path: str) -> None:
    if needed > (free := device.free_bytes()):
        raise LimitError(
            f"the tensors need {needed:,} bytes ({size_text(needed)}), but {device} has {free:,} bytes "
            f"({size_text(free)}) free. Restore fewer tensors, slices, or a narrower dtype.",
            path=path,
        )
