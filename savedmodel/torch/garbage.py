"""Tells the tensors that `Module.to_empty` left uninitialized, and that nothing has written since.

PyTorch keeps no trace of that call, and no checkpoint holds a non-persistent buffer. So importing this wraps
`to_empty`, which then marks the first element of each tensor: with NaN, as PyTorch's deterministic mode does,
or else with a byte pattern. Any write clears the mark, also one through `.data`, and a cast keeps it.
"""

import functools
import weakref
from typing import Any

import torch

from savedmodel.torch.dtensors import local_part
from savedmodel.torch.sharing import has_memory

_MARK = 0xA5
_emptied: "weakref.WeakValueDictionary[int, torch.nn.Module]" = weakref.WeakValueDictionary()  # by id
_to_empty = torch.nn.Module.to_empty


@functools.wraps(_to_empty)
def _marking_to_empty(self: torch.nn.Module, *, device: Any, recurse: bool = True) -> Any:
    result = _to_empty(self, device=device, recurse=recurse)
    for module in self.modules() if recurse else [self]:
        _emptied[id(module)] = module
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if (first := _first_element(tensor)) is not None:
                first.fill_(torch.nan if first.is_floating_point() else _MARK)
    return result


torch.nn.Module.to_empty = _marking_to_empty


def _first_element(tensor: Any) -> torch.Tensor | None:
    """As bytes, unless it is of a usual floating type. None for a tensor with no values."""
    if not has_memory(tensor := local_part(tensor)) or tensor.is_meta:
        return None
    first = tensor.data.as_strided([1], [1])
    return first if first.is_floating_point() and first.itemsize > 1 else first.view(torch.uint8)


def was_emptied(module: torch.nn.Module) -> bool:
    """Whether `to_empty` has marked its tensors."""
    return id(module) in _emptied


def is_garbage(owner: torch.nn.Module, tensor: torch.Tensor) -> bool:
    """`tensor` is one of the owner's own parameters or buffers."""
    if not was_emptied(owner) or (first := _first_element(tensor)) is None:
        return False
    return bool((first.isnan() if first.is_floating_point() else first == _MARK).all())
