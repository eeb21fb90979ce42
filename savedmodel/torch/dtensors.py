"""Fills this rank's part of a `DTensor`. Nothing here communicates.

A DTensor's leaf has the boxes that this rank holds, and its values go into the local tensor where that is.
FSDP keeps its own view of that memory, so only a DTensor on the meta device gets other memory.
"""

import dataclasses
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from formats.dtypes import DType, Shape
from formats.interface import Box, as_slices
from restore.frameworks import is_dtensor, local_boxes, overwrite, to_torch

_FSDP = "torch.distributed.fsdp._fully_shard."


def local_part(tensor: Any) -> Any:
    """Any other tensor is its own."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def writes(tensor: Any, result: Any) -> list[tuple[Any, Any]]:
    """For `overwrite`. A leaf with its `local_boxes` has read one box's values, or a dict by box."""
    places, local = local_boxes(tensor), tensor._local_tensor
    parts: dict[Box, Any] = result if isinstance(result, dict) else dict.fromkeys(places, result)
    return [
        (local.detach()[as_slices(place)], to_torch(parts[box]).view(tensor.dtype))
        for box, place in places.items()
        if parts[box] is not local
    ]


def like(tensor: Any, whole: torch.Tensor) -> Any:
    """A new DTensor with its placements, and this rank's part of values that every rank has."""
    made = around(torch.empty_like(tensor._local_tensor, requires_grad=False), tensor)
    overwrite(writes(made, {box: whole[as_slices(box)] for box in local_boxes(tensor)}))
    return made


def as_local(tensor: Any, result: Any, dtype: DType) -> Any:
    """What a leaf with its `local_boxes` has read, as a new local tensor."""
    if not isinstance(result, dict):
        return to_torch(result)
    local = np.empty(tensor._local_tensor.shape, dtype)
    for box, place in local_boxes(tensor).items():
        local[as_slices(place)] = result[box]
    return to_torch(local)


def state_like(parameter: Any, shape: Shape, *, is_cut: bool) -> Any:
    """The layout of an optimizer's tensor: its parameter's, or for another shape a replica on each rank.

    One that `is_cut`, such as a sum for each row, is split along the axes that it shares with its parameter.
    """
    if shape == parameter.shape:
        return parameter
    from torch.distributed.tensor import Replicate, empty

    shared = {
        axis for axis, (own, other) in enumerate(zip(shape, parameter.shape, strict=False)) if own == other
    }
    placements = [
        each if is_cut and getattr(each, "dim", None) in shared else Replicate()
        for each in parameter.placements
    ]
    made = empty(shape, dtype=parameter.dtype, device_mesh=parameter.device_mesh, placements=placements)
    return around(made._local_tensor.to(parameter._local_tensor.device), made)


def give_memory(tied: Sequence[Any], dtype: torch.dtype, device: torch.device, result: Any = None) -> None:
    """To those on the meta device. Each stays the same object, which FSDP and any optimizer hold.

    The `result` that is to fill them becomes that memory if it can, so that the host never holds it twice.
    """
    shape = tied[0]._local_tensor.shape
    fits = isinstance(result, torch.Tensor) and (result.shape, result.device) == (shape, device)
    local = result if fits else torch.empty(shape, dtype=dtype, device=device)
    for tensor in tied:
        made = around(local, tensor)
        tensor._local_tensor, tensor._spec = made._local_tensor, made._spec
        torch._C._swap_tensor_impl(tensor, made.requires_grad_(tensor.requires_grad))


def around(local: torch.Tensor, tensor: Any) -> Any:
    """A DTensor in the layout of `tensor`.

    `from_local` would move it to the mesh's device, which a model that is offloaded does not want.
    """
    spec = tensor._spec
    if local.dtype != tensor.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    return type(tensor)(local, spec, requires_grad=False)


def is_fsdp_hook(code: Any) -> bool:
    """Those only put a module's shards in place, and note where they are."""
    return (getattr(code, "__module__", None) or "").startswith(_FSDP)


def fsdp1_wrappers(model: torch.nn.Module) -> list[Any]:
    """The `FullyShardedDataParallel` modules in it, whose weights are views of flat parameters."""
    library = sys.modules.get("torch.distributed.fsdp")
    return [x for x in model.modules() if isinstance(x, library.FullyShardedDataParallel)] if library else []


def tell_fsdp(modules: Iterable[torch.nn.Module]) -> None:
    """Have it find the local tensors again, as `load_state_dict` does."""
    for module in modules:
        for hook in filter(is_fsdp_hook, module._load_state_dict_post_hooks.values()):
            hook(module, None)
