"""Reads the values of a model's weights. Loading and swapping differ only in when they put them in."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from formats import dlpack
from formats.dtypes import Array, as_stored_type
from formats.errors import MismatchError
from restore import TensorFuture
from restore.interface import Item, Options, Rename, RestoreOptions, Staged, TorchDevices, to_torch
from savedmodel.checkpoints import sources
from savedmodel.checkpoints.sources import Source, Stored
from savedmodel.torch import pending
from savedmodel.torch.matching import Match, Settings, Weight, match


class WeightReads:
    """Making one checks the source against the model, and starts to read. The model does not change."""

    match: Match

    def __init__(
        self,
        model: torch.nn.Module,
        source: Source,
        settings: Settings,
        subtree: str | None,
        rename: Rename | None,
        options: RestoreOptions,
        *,
        is_swap: bool = False,
    ) -> None:
        self._live: dict[str, tuple[Array, torch.Tensor]] = {}
        devices, staged = TorchDevices(), dict[str, Any]()

        def choose(stored: Mapping[str, Stored]) -> list[Item]:
            self.match, items = match(model, stored, settings), []
            for weight in self.match.weights:
                items += [Item(key, key, as_stored_type(weight.outline.dtype)) for key in weight.keys]
                staged.update(dict.fromkeys(weight.keys, devices.staged(weight.device)))
            return items

        places = [settings.device] if settings.device else _devices_in_use(model)
        destination = Staged(staged.get) if any(map(devices.staged, places)) else None
        self.tensors, self.cancel = sources.read(
            source,
            choose,
            Options(writable=True, as_bits=True, **options),
            destination,
            subtree=subtree,
            rename=rename,
            live=self._live_arrays if is_swap else None,
        )

    def _live_arrays(self) -> dict[str, Array]:
        """The weights in host memory. A forward call may update a buffer, so those are copies."""
        for weight in self.match.weights:
            tensor = weight.tensors[0]
            if tensor.is_cpu and not pending.arrival_of(tensor):
                values = (
                    tensor.detach() if isinstance(tensor, torch.nn.Parameter) else tensor.detach().clone()
                )
                self._live |= {key: (dlpack.to_host(values), values) for key in weight.keys}
        return {key: array for key, (array, _) in self._live.items()}

    def results(self, weight: Weight) -> list[Any]:
        """Waits for its futures. What a delta leaves unchanged is the model's own memory."""
        found = []
        for key in weight.keys:
            result, (array, values) = self.tensors[key].result(), self._live.pop(key, (None, None))
            found.append(values if result is array else result)
        return found

    def futures(self, weight: Weight) -> list[TensorFuture]:
        return [self.tensors[key] for key in weight.keys]


def _devices_in_use(model: torch.nn.Module) -> list[torch.device]:
    """Walking the model takes time, which a process that has never used a GPU is spared."""
    return [each.device for each in model.parameters()] if torch.cuda.is_initialized() else []


def values_of(weight: Weight, results: Sequence[Any]) -> torch.Tensor:
    """The weight's values, from the results of its futures. Usually this copies nothing."""
    values, *copies = (to_torch(each, weight.device).view(weight.outline.dtype) for each in results)
    if not all(are_identical(values, each) for each in copies):
        names = " and ".join(map(repr, weight.keys))
        raise MismatchError(f"{names} are tied in the model, but the checkpoint holds different values.")
    if not weight.outline.is_contiguous():  # such as channels_last
        return torch.empty_like(weight.outline, device=weight.device).copy_(values)
    return values


def are_identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Bit for bit, so that NaNs are equal too."""
    bits = (each.detach().reshape(-1).view(torch.uint8) for each in (first, second))
    return (first.dtype, first.device) == (second.dtype, second.device) and bool(torch.equal(*bits))
