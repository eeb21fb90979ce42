"""The destination of tensors on a device, which workers fill through its ring of pinned buffers."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from formats.devices import ring
from formats.devices.ring import Device, Ring, Wait
from formats.dtypes import Array
from formats.errors import LimitError, located, size_text
from formats.layout.index import Index
from restore.engine.destinations import Destination, Output
from restore.frameworks.exiting import framework_call
from restore.request.items import Request


class _Upload:
    """The `Stream` of one tensor."""

    def __init__(self, buffers: Ring, tensor: Any) -> None:
        self._ring, self._tensor = buffers, tensor
        self._copies: list[Wait] = []

    def window(self, start: int, nbytes: int) -> contextlib.AbstractContextManager[Array]:
        if nbytes > ring.BUFFER_BYTES:
            return self._wide_window(start, nbytes)
        return self._ring.upload(self._tensor, start, nbytes, self._copies)

    @contextlib.contextmanager
    def _wide_window(self, start: int, nbytes: int) -> Iterator[Array]:
        """For a bucket's long reads, and for casts that widen."""
        yield (data := np.empty(nbytes, np.uint8))
        for offset in range(0, nbytes, ring.BUFFER_BYTES):
            part = data[offset : offset + ring.BUFFER_BYTES]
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
            self._rings[device] = Ring(device, framework_call)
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
        for buffers in self._rings.values():
            buffers.drain()


def _check_room(device: Device, needed: int, path: str) -> None:
    if needed > (free := device.free_bytes()):
        raise LimitError(
            f"the tensors need {needed:,} bytes ({size_text(needed)}), but {device} has {free:,} bytes "
            f"({size_text(free)}) free. Restore fewer tensors, slices, or a narrower dtype.",
            path=path,
        )
