"""Puts a model back as it was, after its own loading code has failed halfway."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from formats.devices import pytorch as copying
from savedmodel.torch import pending, sharing


@contextlib.contextmanager
def undo_on_error(
    modules: Iterable[torch.nn.Module],
    overwritten: Iterable[torch.Tensor],
    replaced: Iterable[torch.Tensor],
    *,
    frees_devices: bool,
) -> Iterator[None]:
    """On an error, restore the modules' attributes and the tensors.

    The block may write into the memory of the `overwritten` tensors, and give the `replaced` ones other
    memory. With `frees_devices`, those of a device wait on the host meanwhile.
    """
    with contextlib.ExitStack() as undo:
        for module in modules:
            containers = [each for each in vars(module).values() if isinstance(each, dict | list | set)]
            for container in vars(module), *containers:
                undo.callback(_refill, container, copy.copy(container))
        for tensor in map(_arrived, overwritten):
            memory = pending.memory_of(tensor)
            if sharing.is_freed(memory):
                continue
            values = None if memory.is_meta else memory.to("cpu", copy=True)
            undo.callback(_put_back, tensor, type(tensor), memory, memory.device, values)
        for tensor in map(_arrived, replaced):
            memory = tensor.data.cpu() if frees_devices and copying.is_staged(tensor.device) else tensor.data
            undo.callback(_put_back, tensor, type(tensor), memory, tensor.device, None)
        yield
        undo.pop_all()


def _arrived(tensor: torch.Tensor) -> torch.Tensor:
    """One that an earlier load has failed to fill becomes empty."""
    if (arrival := pending.arrival_of(tensor)) and arrival.future.exception():
        pending.fill(tensor, arrival.outline, arrival)
    return tensor


def _refill(container: Any, contents: Any) -> None:
    """Without a moment at which a dict lacks a key that stays, since another thread may read the module."""
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, set):
        container.intersection_update(contents)
        container.update(contents)
    else:
        for key in container.keys() - contents.keys():
            del container[key]
        container.update(contents)


def _put_back(
    tensor: torch.Tensor, kind: type, memory: torch.Tensor, device: torch.device, values: torch.Tensor | None
) -> None:
    if values is not None:
        with torch.inference_mode():
            memory.copy_(values)
    pending.fill(tensor, memory.to(device))
    tensor.__class__ = kind  # a lazy parameter changes its class as it is filled
