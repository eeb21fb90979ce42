"""The destination of tensors on a device, which workers fill through its ring of pinned buffers."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from formats.devices import ring
from formats.devices.ring import Device, Ring, Wait
from formats.dtypes import Array
from formats.errors import ExitingError, LimitError, located, size_text
from formats.layout.index import Index
from restore.engine.destinations import Destination, ResultMemory
from restore.frameworks.exiting import framework_call
from restore.request.items import Recipe, Request


class _Upload:
    """The `Stream` of one tensor."""

    def __init__(self, buffers: Ring, tensor: Any) -> None:
        """`tensor` is None until it is allocated."""
        self._ring, self.tensor = buffers, tensor
        self._copies: list[Wait] = []

    def window(self, start: int, nbytes: int) -> contextlib.AbstractContextManager[Array]:
        if nbytes > ring.BUFFER_BYTES:
            return self._wide_window(start, nbytes)
        return self._ring.upload(self.tensor, start, nbytes, self._copies)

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
        return self.tensor


class Staged(Destination):
    """Tensors on devices. A future resolves after its checksum has passed and its last copy has ended."""

    is_borrowed = True

    def __init__(self, device_of: Callable[[str], Device | None], released: Mapping[Any, int] = {}) -> None:
        """`device_of` takes a result's name, and gives None for one that stays on the host.

        `released` has, by device, the bytes that the caller frees after the plan and before the start.
        """
        self._device_of, self._released = device_of, released
        self._unallocated: list[tuple[_Upload, Device, Recipe, str, str]] = []
        self._rings: dict[Device, Ring] = {}

    def outputs(self, index: Index, request: Request) -> Mapping[int, ResultMemory]:
        outputs: dict[int, ResultMemory] = {}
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
            _check_room(device, nbytes, self._released.get(device, 0), index.path)
            self._rings[device] = Ring(device, framework_call)
        for slot, device in staged.items():
            target = request.targets.get(name := request.names[slot])
            outputs[slot] = upload = _Upload(self._rings[device], target and target.tensor)
            if not target:
                self._unallocated.append((upload, device, request.recipe(slot), index.path, name))
        return outputs

    def prepare(self) -> None:
        unallocated, self._unallocated = self._unallocated, []
        for upload, device, recipe, path, name in unallocated:
            with located(path, name):
                upload.tensor = device.empty(recipe.type, recipe.shape)
        for device in self._rings:
            device.follow_caller()

    def drain(self) -> None:
        with contextlib.suppress(ExitingError):  # nobody will see those tensors
            for buffers in self._rings.values():
                buffers.drain()


def _check_room(device: Device, needed: int, released: int, path: str) -> None:
    if needed > (free := device.free_bytes() + released):
        raise LimitError(
            f"the tensors need {needed:,} bytes ({size_text(needed)}), but {device} has {free:,} bytes "
            f"({size_text(free)}) free. Restore fewer tensors, slices, or a narrower dtype.",
            path=path,
        )
