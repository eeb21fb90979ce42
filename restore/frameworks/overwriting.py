"""Copies verified values into PyTorch tensors that must keep their memory.

Others may hold its address. Besides, freeing small pages that have been written costs more than the copy.
"""

import os
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from formats import dlpack
from formats.cgroups import usable_cores
from formats.checksums import copy_past_cache
from formats.devices.pytorch import is_dense
from formats.dtypes import Array
from formats.storage.threads import map_concurrently
from restore.engine.memory import ask_for_huge_pages
from restore.runtime.pool import LOCAL_POOL

_LEAST_BYTES, _PART_BYTES = 1 << 20, 4 << 20


def overwrite(writes: Iterable[tuple[Any, Any]]) -> None:
    """`tensor.copy_(values)` for each pair, in any order and outside autograd.

    Large ones are copied on our own threads, because `torchrun` leaves PyTorch only one.
    """
    torch, parts = sys.modules["torch"], list[tuple[Array, Array]]()
    with torch.inference_mode():  # in which tensors of either mode may be written
        for tensor, values in writes:
            if not (found := _as_bytes(tensor, values)):
                tensor.copy_(values)
                continue
            out, data = found
            ask_for_huge_pages(out)  # after `to_empty`, faults would take longer than all the rest
            starts = range(0, len(out), _PART_BYTES)
            parts += [(out[at : at + _PART_BYTES], data[at : at + _PART_BYTES]) for at in starts]
            torch.autograd.graph.increment_version(tensor)
    map_concurrently(lambda part: copy_past_cache(*part), parts, _own_cores() if parts else 1)


def _own_cores() -> int:
    """The ranks on a host all copy at once, and more threads than cores would slow them."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return min(usable_cores() // max(int(ranks) if ranks.isdecimal() else 1, 1), LOCAL_POOL.default_size)


def _as_bytes(tensor: Any, values: Any) -> tuple[Array, Array] | None:
    """The memory of each, if to copy that is to copy the values."""
    if not (_is_long_run(tensor) and _is_long_run(values)):
        return None
    # Through DLPack, since after `numpy()` a storage can never be resized.
    out, data = (dlpack.view(x.detach().view(-1).view(sys.modules["torch"].uint8)) for x in (tensor, values))
    are_alike = (tensor.dtype, tensor.shape) == (values.dtype, values.shape)
    return (out, data) if are_alike and not np.may_share_memory(out, data) else None


def _is_long_run(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and is_dense(tensor)
        and tensor.nbytes >= _LEAST_BYTES
        and tensor.is_contiguous()
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )
