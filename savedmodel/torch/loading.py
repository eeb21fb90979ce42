"""`load`."""

import functools
from typing import Any, Unpack

import torch

from formats.dtypes import as_stored_type
from formats.errors import UnsupportedError
from restore import RestoreCancelledError, TensorFuture, Tensors
from restore.errors import detached
from restore.frameworks import find_device, framework_call
from restore.interface import Rename, Restore, RestoreOptions, Source, derive, open_catalogue
from savedmodel.torch import pending
from savedmodel.torch.calls import is_held
from savedmodel.torch.huggingface import generation_config_update
from savedmodel.torch.leaves import LeafSettings, Weight
from savedmodel.torch.names import uncompiled, unwrapped
from savedmodel.torch.pending import Arrival
from savedmodel.torch.reading import WeightReads, read_options, read_policy, values_for
from savedmodel.torch.sharing import are_identical
from savedmodel.torch.swapping import cancel_swaps


def load(
    model: torch.nn.Module,
    source: Source,
    dtype: Any = None,
    device: Any = None,
    subtree: str | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    *,
    narrow: bool = False,
    truncate: bool = False,
    **options: Unpack[RestoreOptions],
) -> Tensors:
    """Check the source against the model, and return a future for each parameter and buffer at once.

    The model may be used at once too: each use of a parameter waits until that one is read and verified.
    Nothing could make a view of a weight or a module's own loading code wait, so this call waits for those.
    With no `dtype` or `device`, each keeps its own, and one on the meta device goes to the CPU.
    If the source does not fit, this raises, and the model is unchanged.
    """
    if is_held(uncompiled(model)):
        raise RuntimeError("a request holds this model, and load would change its weights at once. Use swap")
    policy, engine = read_policy(strict, narrow, truncate), read_options(options)
    settings = LeafSettings(
        _floating_dtype(dtype),
        None if device is None else find_device(device),
        follows_ties=True,
        updates_outside_views=True,
    )
    # In inference mode, the parameters could never be trained.
    with (
        torch.inference_mode(False),
        open_catalogue(source, engine, subtree=subtree, rename=rename) as catalogue,
    ):
        reads = WeightReads(model, catalogue, settings, policy, engine)
        update_generation = generation_config_update(unwrapped(model), catalogue, verify=engine.verify)
        values = _read_to_host(reads)
        loading = _start(reads, reads.plan(reads.replaced, frees_old=True), values)
    update_generation()
    return loading


def _floating_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None:
        return None
    stored = as_stored_type(dtype)
    if not (stored.is_floating and hasattr(torch, stored.name)):
        raise UnsupportedError(f"dtype must be one of PyTorch's floating types, not {stored.name}.")
    return getattr(torch, stored.name)


def _read_to_host(reads: WeightReads) -> dict[str, Any]:
    if not reads.on_host:
        return {}
    with reads.plan(reads.on_host).start() as tensors:
        values = {name: reads.values_of(name, result) for name, result in tensors.result().items()}
    reads.installation.check(values)
    return values


def _start(reads: WeightReads, restore: Restore, values: dict[str, Any]) -> Tensors:
    leaves, installation, futures = reads.leaves, reads.installation, dict[str, TensorFuture]()
    try:
        futures = reads.futures()
        cancel_swaps(reads)
        with installation.undo_on_error(frees_devices=True):
            if not reads.needs_room:
                restore.start()
            installation.prepare()
            installation.write(values)
            for name, weight in leaves.weights.items():
                if weight.is_overwritten:
                    futures[name].set_result(weight.tensors[0])
                else:
                    _defer(reads, weight, restore.tensors[name], futures)
            if reads.needs_room:  # which the old values have just made
                restore.start()
            if leaves.runs_own_code:
                Tensors({name: futures[name] for name in reads.replaced}).result()
            installation.finish(values)
        reads.resolve(futures, leaves.own_weights)
    except BaseException as error:
        is_interrupt = not isinstance(error, Exception)
        reason = RestoreCancelledError("the load was interrupted.") if is_interrupt else detached(error)
        TensorFuture.fail_all(list(futures.values()), reason)
        Tensors(futures).exception()  # the caller gets the error, so it is not to be logged
        restore.abandon()
        raise
    return Tensors(reads.by_state_names(futures), restore.control().cancel)


def _defer(reads: WeightReads, weight: Weight, read: TensorFuture, futures: dict[str, TensorFuture]) -> None:
    """Make a weight pending until its future has filled it, unless its values are there already."""
    name = weight.names[0]
    if read.has_result() and name not in reads.leaves.untied:
        reads.installation.replace(weight, values_for(weight, read.result()))
        futures[name].set_result(weight.tensors[0])
        return
    arrival = Arrival(futures[name], weight.outline, weight.device)
    for tensor in weight.tensors:
        pending.defer(tensor, arrival)
    if origin := reads.leaves.untied.get(name):
        derive(
            futures[name], [futures[origin], read], functools.partial(_fill_untied, reads, weight, arrival)
        )
    else:
        copies_nothing = weight.device.type == "cpu" and weight.is_contiguous
        derive(futures[name], [read], functools.partial(_fill, weight, arrival), is_quick=copies_nothing)


def _fill(weight: Weight, arrival: Arrival, result: Any) -> torch.Tensor:
    with framework_call(), torch.inference_mode(False):  # a hook may run on any thread
        values = values_for(weight, result)
        for tensor in weight.tensors:
            pending.fill(tensor, values, arrival)
    return weight.tensors[0]


def _fill_untied(
    reads: WeightReads, weight: Weight, arrival: Arrival, origin: torch.Tensor, result: Any
) -> torch.Tensor:
    """Tie it again if its values turn out to be its origin's, as `from_pretrained` does."""
    name, tensor = weight.names[0], weight.tensors[0]
    with framework_call(), torch.inference_mode(False):
        values = values_for(weight, result)
        is_superseded = pending.arrival_of(tensor) is not arrival or pending.arrival_of(origin)
        if is_superseded or not are_identical(origin, values):
            pending.fill(tensor, values, arrival)
            return tensor
        reads.installation.put(name, origin)
        reads.leaves.conventions(name).record_tie(name, reads.leaves.untied[name])
        pending.fill(tensor, origin.detach(), arrival)  # for a call that has taken it already
    return origin
