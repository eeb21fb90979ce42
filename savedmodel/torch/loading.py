"""`load`."""

import functools
from typing import Any, Unpack

import torch

from formats.dtypes import as_stored_type
from formats.errors import UnsupportedError
from restore import RestoreCancelledError, TensorFuture, Tensors
from restore.interface import Rename, RestoreOptions, derive, find_device, framework_call
from savedmodel.checkpoints.sources import Source
from savedmodel.torch import pending
from savedmodel.torch.huggingface import record_dtype
from savedmodel.torch.matching import Match, Settings, Weight, uncompiled
from savedmodel.torch.pending import Arrival
from savedmodel.torch.reading import WeightReads, are_identical, values_of
from savedmodel.torch.swapping import cancel_swap


def load(
    model: torch.nn.Module,
    source: Source,
    dtype: Any = None,
    device: Any = None,
    subtree: str | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    **options: Unpack[RestoreOptions],
) -> Tensors:
    """Check the source against the model, and return a future for each parameter and buffer at once.

    The model may be used at once too: each use of a parameter waits until that one is read and verified.
    With no `dtype` or `device`, each keeps its own, and one on the meta device goes to the CPU.
    If this raises, the model is unchanged.
    """
    model = uncompiled(model)
    target = None if device is None else find_device(device)
    settings = Settings(_floating_dtype(dtype), target, strict, may_change_ties=True)
    with torch.inference_mode(False):  # or the parameters could never be trained
        return _start(model, WeightReads(model, source, settings, subtree, rename, options), settings)


def _start(model: torch.nn.Module, reads: WeightReads, settings: Settings) -> Tensors:
    futures: dict[str, TensorFuture] = {}
    try:
        cancel_swap(model)
        _prepare(model, reads.match, settings.device)
        if settings.dtype:
            record_dtype(model, settings.dtype)
        # An untied weight comes after the one that it is compared with.
        for weight in sorted(reads.match.weights, key=lambda each: each.names[0] in reads.match.untied):
            _defer(model, weight, reads, futures)
    except BaseException:
        reads.cancel()
        TensorFuture.fail_all(list(futures.values()), RestoreCancelledError("the load was interrupted."))
        raise
    return Tensors(futures, reads.cancel)


def _floating_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None:
        return None
    stored = as_stored_type(dtype)
    if not (stored.is_floating and hasattr(torch, stored.name)):
        raise UnsupportedError(f"dtype must be one of PyTorch's floating types, not {stored.name}.")
    return getattr(torch, stored.name)


def _prepare(model: torch.nn.Module, match: Match, device: torch.device | None) -> None:
    """Make the changes that need nothing from the source."""
    for name, tensor in match.replacements.items():
        _put(model, name, tensor)
    for name in match.untied:
        del match.ties[name]
    for tensor, dtype in match.unfilled:
        if (dtype, device or tensor.device) != (tensor.dtype, tensor.device):
            pending.fill(tensor, tensor.detach().to(device or tensor.device, dtype))


def _put(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    (owner._parameters if attribute in owner._parameters else owner._buffers)[attribute] = tensor


def _defer(
    model: torch.nn.Module, weight: Weight, reads: WeightReads, futures: dict[str, TensorFuture]
) -> None:
    """Make a weight pending, and add the future that fills it."""
    name, needed = weight.names[0], reads.futures(weight)
    future = TensorFuture(name, needed[0].spec)
    futures.update(dict.fromkeys(weight.names, future))
    arrival = Arrival(future, weight.outline, weight.device)
    for tensor in weight.tensors:
        pending.defer(tensor, arrival)
    if origin := reads.match.untied.get(name):
        retie = functools.partial(_fill_untied, model, reads.match.ties, origin, weight, arrival)
        derive(future, [futures[origin], *needed], retie)
    else:
        copies_nothing = len(needed) == 1 and weight.device.type == "cpu" and weight.outline.is_contiguous()
        derive(future, needed, functools.partial(_fill, weight, arrival), is_quick=copies_nothing)


def _fill(weight: Weight, arrival: Arrival, *results: Any) -> torch.Tensor:
    with framework_call(), torch.inference_mode(False):  # a hook may run on any thread
        values = values_of(weight, results)
        for tensor in weight.tensors:
            pending.fill(tensor, values, arrival)
    return weight.tensors[0]


def _fill_untied(
    model: torch.nn.Module,
    ties: dict[str, str],
    origin_name: str,
    weight: Weight,
    arrival: Arrival,
    origin: torch.Tensor,
    *results: Any,
) -> torch.Tensor:
    """Tie it again if its values turn out to be its origin's, as `from_pretrained` does."""
    with framework_call():
        is_superseded = pending.arrival_of(weight.tensors[0]) is not arrival or pending.arrival_of(origin)
        if is_superseded or not are_identical(origin, values_of(weight, results)):
            return _fill(weight, arrival, *results)
        _put(model, weight.names[0], origin)
        ties[weight.names[0]] = origin_name
        _fill(weight, arrival, origin.detach())  # for a call that has taken it already
    return origin
