"""Reads the values of a model's weights. Loading and swapping differ only in when they put them in."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from formats import dlpack
from formats.devices import pytorch as copying
from formats.dtypes import Array, DType, Shape, StoredType, as_stored_type
from restore import TensorFuture
from restore.frameworks import Staged, TorchDevices, to_torch
from restore.interface import (
    Catalogue,
    Leaf,
    Options,
    Policy,
    Restore,
    RestoreOptions,
    composing,
    match,
    plan,
)
from savedmodel.torch import pending, sharing
from savedmodel.torch.installing import Installation
from savedmodel.torch.leaves import LeafSettings, ModuleLeaves, Weight
from savedmodel.torch.names import own_name, uncompiled


def read_options(given: RestoreOptions) -> Options:
    return Options.of(given, writable=True, as_bits=True)


def read_policy(strict: bool, narrow: bool, truncate: bool) -> Policy:
    lenient = not strict
    return Policy(
        allow_missing=lenient,
        allow_extra=lenient,
        narrow=narrow,
        truncate=truncate,
        same_kind=True,
        lenient_option="strict=False",
    )


class WeightReads:
    """Making one checks the source against the model, which does not change. Names are those of leaves."""

    def __init__(
        self,
        model: torch.nn.Module,
        catalogue: Catalogue,
        settings: LeafSettings,
        policy: Policy,
        options: Options,
    ) -> None:
        self._model = uncompiled(model)
        settings = settings._replace(catalogue=catalogue, verify=options.verify)
        self.leaves = leaves = ModuleLeaves(model, catalogue, settings)
        self.installation = Installation(leaves, policy, options)
        wanted = [_dequantized(leaf, catalogue) for leaf in leaves.wanted]
        found = match(
            catalogue, wanted, policy, ignored=leaves.ignored, problems=leaves.problems, advice=leaves.advice
        )
        self._match, self._options = found, options
        self._live: dict[str, tuple[Array, torch.Tensor]] = {}
        self.replaced = {name: each for name, each in leaves.weights.items() if not each.is_overwritten}
        self.on_host = [name for name in found.fills if name not in self.replaced]
        """Those to overwrite with, and those for own code."""
        self.needs_room = any(map(copying.is_staged, {weight.device for weight in self.replaced.values()}))
        """Whether a restore allocates on a device as it starts."""

    @property
    def filled_tensors(self) -> list[torch.Tensor]:
        weights = (*self.leaves.weights.values(), *self.leaves.own_weights)
        return [tensor for weight in weights for tensor in weight.tensors]

    def plan(self, names: Iterable[str], *, frees_old: bool = False, reuses_old: bool = False) -> Restore:
        """With `frees_old`, the caller frees the replaced weights before it starts the restore."""
        found = self._match._replace(fills={name: self._match.fills[name] for name in names})
        devices, staged, released = TorchDevices(), {}, Counter[Any]()
        for name, weight in self.replaced.items():
            if self.needs_room and name in found.fills and (device := devices.staged(weight.device)):
                staged[name], old = device, weight.tensors[0]
                if frees_old and old.device == weight.device and not pending.arrival_of(old):
                    released[device] += old.nbytes
        live = self._live_arrays() if reuses_old and found.catalogue.can_reuse else None
        return plan(found, self._options, Staged(staged.get, released) if staged else None, live)

    def _live_arrays(self) -> dict[str, Array]:
        """The weights in host memory. A forward call or own code may write to some, so those are copies."""
        leaves = self.leaves
        tensors = {name: weight.tensors[0] for name, weight in leaves.weights.items()}
        tensors |= {name: leaves.state.get(names[0]) for name, names in leaves.own_inputs.items()}
        for name, tensor in tensors.items():
            if sharing.has_memory(tensor) and tensor.is_cpu:
                is_steady = name in self.replaced and isinstance(tensor, torch.nn.Parameter)
                values = tensor.detach() if is_steady else tensor.detach().clone()
                self._live[name] = dlpack.to_host(values), values
        return {name: array for name, (array, _) in self._live.items()}

    def values_of(self, name: str, result: Any) -> Any:
        """A leaf's tensor, from the result of its future."""
        array, unchanged = self._live.pop(name, (None, None))
        if result is array:  # what a delta leaves unchanged is the model's own memory
            return unchanged
        if weight := self.replaced.get(name):
            return values_for(weight, result)
        kind = self._match.fills[name].type
        if kind.is_object or isinstance(result, dict):  # a DTensor's boxes
            return result
        return to_torch(result).view(copying.torch_dtype(kind.dtype_name))

    def futures(self) -> dict[str, TensorFuture]:
        """A new one for each weight that may be filled, under each of its names."""
        futures: dict[str, TensorFuture] = {}
        for weight in (*self.leaves.weights.values(), *self.leaves.own_weights):
            tensor = weight.tensors[0]
            shape = () if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
            future = TensorFuture(weight.names[0], _Spec(weight.stored_type, shape))
            futures.update(dict.fromkeys(weight.names, future))
        # Own code may take tensors though it has no weight, and then too there is something to wait for.
        inputs = self._match.fills.items()
        return futures or {name: TensorFuture(name, _Spec(fill.type, fill.shape)) for name, fill in inputs}

    def resolve(self, futures: Mapping[str, TensorFuture], weights: Iterable[Weight]) -> None:
        """Once these weights are in, and own code has run."""
        for weight in weights:
            futures[weight.names[0]].set_result(weight.tensors[0])
        if not (self.leaves.weights or self.leaves.own_weights):
            for future in futures.values():
                future.set_result(None)  # type: ignore[arg-type]

    def by_state_names(self, futures: dict[str, TensorFuture]) -> dict[str, TensorFuture]:
        """As the state dict of the caller's model names them."""
        if not self.leaves.has_wrappers and self._model is self.leaves.model:
            return futures
        return {own_name(self._model, name): future for name, future in futures.items()}


class _Spec(NamedTuple):
    """Describes a future's tensor. Only `dtype` may import `ml_dtypes`, which takes longer than a load."""

    type: StoredType
    shape: Shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.type.itemsize


def values_for(weight: Weight, result: Any) -> torch.Tensor:
    """What replaces the weight's memory. It uses up the result of its future, and usually copies nothing."""
    values = to_torch(result, weight.device).view(weight.dtype)
    if isinstance(result, torch.Tensor):  # of a device, whose memory the restore must not keep from a reload
        result.data = result.new_empty(0)
    if not weight.is_contiguous:  # such as channels_last
        values = torch.empty_like(weight.outline, device=weight.device).copy_(values)
        copying.wait_for_devices([weight.device])
    return values


def _dequantized(leaf: Leaf, catalogue: Catalogue) -> Leaf:
    """Own code takes tensors as stored, but codes would then lack the scales that their format holds."""
    if (
        leaf.dtype is None
        and leaf.made_from
        and composing.describe(leaf.made_from[0], catalogue).is_quantized
    ):
        return leaf._replace(dtype=as_stored_type("float32"))
    return leaf
