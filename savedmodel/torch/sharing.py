"""Finds the tensors that a model keeps outside its state dict, and those that share memory.

A weight that is alone in its memory may be given other memory. One that is not must be overwritten in place.
"""

import gc
import types
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from formats.devices.pytorch import is_wrapper
from restore import Tensors
from restore.frameworks import is_dtensor, memory_identity
from restore.interface import Future
from savedmodel.torch import pending
from savedmodel.torch.dtensors import local_part
from savedmodel.values.memory import MemoryRange, overlapping, span_of_array

REPEATS_ELEMENTS = "is expanded, so it cannot be filled in place. Make it contiguous"

_REGISTRIES = frozenset(["_parameters", "_buffers", "_modules"])
_SCALARS = frozenset([type(None), bool, int, float, str, bytes, torch.dtype])
_CONTAINERS = (OrderedDict, dict, set, list, tuple, frozenset, deque)
# These lead to the whole program, or to the very arrays that a load has read.
_NOT_SEARCHED = (type, types.ModuleType, types.FrameType, types.CodeType, Tensors, Future)
_USUAL_CLASSES = (torch.nn.Parameter, torch.Tensor)
_META = torch.device("meta")
_WIDEST_ITEM_BYTES = 16


class Kept(NamedTuple):
    """A tensor or a NumPy array that a module keeps, and that no checkpoint holds."""

    name: str  # of the buffer or attribute that leads to it
    value: Any
    is_buffer: bool
    is_own: bool  # reached through containers only, and not through another object, which may own it


def kept_values(modules: Sequence[tuple[str, torch.nn.Module]], saved_ids: Collection[int]) -> Iterator[Kept]:
    """All that can be reached from the modules, which come with their paths, except the saved tensors."""
    seen = {*saved_ids, *(id(module) for _, module in modules)}
    for path, module in modules:
        prefix, skipped = f"{path}." if path else "", _REGISTRIES | _renewed_attributes(module)
        for name, buffer in module._buffers.items():
            if buffer is not None and id(buffer) not in saved_ids:
                yield Kept(prefix + name, buffer, is_buffer=True, is_own=True)
        attributes = vars(module).copy()  # which a call on another thread may add to
        roots = [(name, root) for name, root in attributes.items() if type(root) not in _CONTAINERS or root]
        for name, parameter in module._parameters.items():
            if parameter is not None and vars(parameter) and not pending.arrival_of(parameter):
                roots.append((name, vars(parameter)))
        for name, root in roots:
            if type(root) not in _SCALARS and name not in skipped:
                for value, is_own in _reachable(root, seen):
                    yield Kept(prefix + name, value, is_buffer=False, is_own=is_own)


def _renewed_attributes(module: torch.nn.Module) -> set[str]:
    """The attributes that PyTorch derives from the parameters again at each call."""
    names = {"_flat_weights"} if isinstance(module, torch.nn.RNNBase) else set()
    for hook in module._forward_pre_hooks.values():
        if type(hook).__module__.startswith("torch.nn.utils."):  # weight and spectral norms, and pruning
            names.add(getattr(hook, "name", None) or getattr(hook, "_tensor_name", ""))
    return names


def _reachable(root: object, seen: set[int]) -> Iterator[tuple[Any, bool]]:
    stack: list[tuple[Any, bool]] = [(root, True)]
    while stack:
        value, is_own = stack.pop()
        if id(value) in seen or issubclass(kind := type(value), _NOT_SEARCHED):
            continue
        seen.add(id(value))
        if issubclass(kind, torch.Tensor | np.ndarray):
            yield value, is_own
            continue
        if kind is torch.UntypedStorage:
            yield torch.empty(0, dtype=torch.uint8, device=value.device).set_(value), False
            continue
        if isinstance(value, types.FunctionType):  # without its globals
            children: Iterable[object] = (value.__closure__, value.__defaults__, value.__kwdefaults__)
        else:
            children = gc.get_referents(value)
        is_own = is_own and issubclass(kind, _CONTAINERS)
        stack += [(child, is_own) for child in children if type(child) not in _SCALARS]


def is_plain(value: Any) -> bool:
    """Whether it is a tensor with one element of its own at each position, now or once it has arrived."""
    if type(value) not in _USUAL_CLASSES:
        if not isinstance(value, torch.Tensor):
            return False
        if pending.arrival_of(value):
            return True
        if torch.nn.parameter.is_lazy(value) or is_wrapper(value):
            return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested)


def has_memory(value: Any) -> bool:
    """Whether it is a plain tensor that has arrived and has elements, if only on the meta device."""
    return is_plain(value) and not pending.arrival_of(value) and value.numel() > 0 and not is_freed(value)


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether it has a shape but no storage, as FSDP1's gathered weights have between calls.

    Reading such a tensor crashes the process.
    """
    return is_plain(tensor) and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def is_in_shared_memory(value: Any) -> bool:
    """Whether other processes may compute with it, as after `share_memory()`."""
    return has_memory(value) and value.is_cpu and value.is_shared()


def has_other_holders(tensors: Sequence[torch.Tensor], owner: torch.nn.Module) -> bool:
    """Whether any tensor has the storage of these tied ones, besides those that their module renews."""
    first = tensors[0]
    if not has_memory(first) or first.is_meta:
        return False
    storage = first.untyped_storage()  # which counts as a holder itself
    renewed: list[Any] = [vars(owner).get(name) for name in _renewed_attributes(owner)]
    known = [*tensors, *(x for x in renewed if has_memory(x) and x.untyped_storage() is storage)]
    holders: int = torch._C._storage_Use_Count(storage._cdata)
    return holders > len(known) + 1 and _is_one_allocation(first)


def repeats_elements(value: Any) -> bool:
    """Whether it has one element at several positions, as after `expand`. PyTorch cannot copy into that."""
    return (
        has_memory(value)
        and 0 in value.stride()
        and any(size > 1 and not stride for size, stride in zip(value.shape, value.stride(), strict=True))
    )


def tie_identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are tied. This never waits."""
    if arrival := pending.arrival_of(tensor):
        return arrival.future
    if is_dtensor(tensor):
        return tie_identity(local_part(tensor)), tensor.shape
    return memory_identity(tensor) if is_plain(tensor) else id(tensor)


def span_of(value: Any) -> MemoryRange | None:
    """From the first byte of a tensor or array to its last. None if it has no memory to share."""
    if isinstance(value, np.ndarray):
        return span_of_array(value, torch.device("cpu"))
    if not has_memory(value):
        return None
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    space, origin = _place_of(value.untyped_storage())
    start = origin + value.storage_offset() * value.itemsize
    return MemoryRange(space, start, start + (last + 1) * value.itemsize)


def allocation_of(value: Any) -> MemoryRange | None:
    """Like `span_of`, but all of a storage that PyTorch allocated, such as an RNN's flat weights.

    Any other storage may be a mapped file, whose tensors are only neighbours.
    """
    if not (has_memory(value) and _is_one_allocation(value)):
        return span_of(value)
    space, origin = _place_of(storage := value.untyped_storage())
    return MemoryRange(space, origin, origin + storage.nbytes())


def _is_one_allocation(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    return bool(storage.resizable() or storage.nbytes() == tensor.nbytes)


def _place_of(storage: torch.UntypedStorage) -> tuple[Hashable, int]:
    device = storage.device
    return (storage._cdata, 0) if device == _META else (device, storage.data_ptr())


def disagreements(writes: Sequence[tuple[str, torch.Tensor, torch.Tensor]]) -> list[list[str]]:
    """The names of tensors that share memory, and are to get different values there.

    Each write is a name, a tensor of the model, and its new values. They are tried on scratch memory.
    """
    found = []
    for group in overlapping(writes, lambda write: span_of(write[1])):
        spans = [span for _, tensor, _ in group if (span := span_of(tensor))]
        origin = spans[0].start - spans[0].start % _WIDEST_ITEM_BYTES
        nbytes = max(span.end for span in spans) - origin
        scratch = torch.empty(nbytes + -nbytes % _WIDEST_ITEM_BYTES, dtype=torch.uint8, device="cpu")
        tried = []
        for (_, tensor, values), span in zip(group, spans, strict=True):
            offset = (span.start - origin) // tensor.itemsize
            view = scratch.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
            tried.append((view, expected := values.detach().to("cpu", tensor.dtype)))
            view.copy_(expected)
        if not all(are_identical(*each) for each in tried):
            found.append([name for name, _, _ in group])
    return found


def are_identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Bit for bit, so that NaNs are equal too."""
    if (first.dtype, first.device, first.shape) != (second.dtype, second.device, second.shape):
        return False
    flat = (each.detach().contiguous().as_strided([each.numel()], [1]) for each in (first, second))
    return bool(torch.equal(*(each.view(torch.uint8) for each in flat)))
