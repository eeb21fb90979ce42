"""Fills this rank's part of a `DTensor`. Nothing here communicates.

A DTensor's leaf has the boxes that this rank holds, and its values go into the local tensor where that is.
FSDP keeps its own view of that memory, so only a DTensor on the meta device gets other memory.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from formats.layout.boxes import Box, as_slices
from restore.interface import is_dtensor, local_boxes, to_torch

_FSDP = "torch.distributed.fsdp._fully_shard."


def local_part(tensor: Any) -> Any:
    """Any other tensor is its own."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def fill(tensor: Any, result: Any) -> None:
    """Write what a leaf with its `local_boxes` has read: one box's values, or a dict of them by box."""
    places = local_boxes(tensor)
    parts: dict[Box, Any] = result if isinstance(result, dict) else dict.fromkeys(places, result)
    with torch.inference_mode():  # in which tensors of either mode may be written
        for box, place in places.items():
            if parts[box] is not tensor._local_tensor:
                tensor._local_tensor[as_slices(place)].copy_(to_torch(parts[box]).view(tensor.dtype))


def like(tensor: Any, whole: torch.Tensor) -> Any:
    """A new DTensor with its placements, and this rank's part of values that every rank has."""
    made = _around(torch.empty_like(tensor._local_tensor, requires_grad=False), tensor)
    fill(made, {box: whole[as_slices(box)] for box in local_boxes(tensor)})
    return made


def give_memory(tied: Sequence[Any], dtype: torch.dtype, device: torch.device, result: Any = None) -> None:
    """To those on the meta device. Each stays the same object, which FSDP and any optimizer hold.

    The `result` that is to fill them becomes that memory if it can, so that the host never holds it twice.
    """
    shape = tied[0]._local_tensor.shape
    fits = isinstance(result, torch.Tensor) and (result.shape, result.device) == (shape, device)
    local = result if fits else torch.empty(shape, dtype=dtype, device=device)
    for tensor in tied:
        made = _around(local, tensor)
        tensor._local_tensor, tensor._spec = made._local_tensor, made._spec
        torch._C._swap_tensor_impl(tensor, made.requires_grad_(tensor.requires_grad))


def _around(local: torch.Tensor, tensor: Any) -> Any:
    """`from_local` would move it to the mesh's device, which a model that is offloaded does not want."""
    spec = dataclasses.replace(tensor._spec, tensor_meta=tensor._spec.tensor_meta._replace(dtype=local.dtype))
    return type(tensor)(local, spec, requires_grad=False)


def is_fsdp_hook(code: Any) -> bool:
    """Those only put a module's shards in place, and note where they are."""
    return (getattr(code, "__module__", None) or "").startswith(_FSDP)


def tell_fsdp(modules: Iterable[torch.nn.Module]) -> None:
    """Have it find the local tensors again, as `load_state_dict` does."""
    for module in modules:
        for hook in filter(is_fsdp_hook, module._load_state_dict_post_hooks.values()):
            hook(module, None)
