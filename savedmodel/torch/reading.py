"""Reads the values of a model's weights. Loading and swapping differ only in when they put them in."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from formats.dtypes import as_stored_type
from formats.errors import MismatchError
from restore import TensorFuture
from restore.interface import Item, Options, Rename, RestoreOptions, Staged, TorchDevices, to_torch
from savedmodel.checkpoints import sources
from savedmodel.checkpoints.sources import Source, Stored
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
    ) -> None:
        devices, staged = TorchDevices(), {}

        def choose(stored: Mapping[str, Stored]) -> list[Item]:
            self.match, items = match(model, stored, settings), []
            for weight in self.match.weights:
                items += [Item(key, key, as_stored_type(weight.outline.dtype)) for key in weight.keys]
                staged.update(dict.fromkeys(weight.keys, devices.staged(weight.device)))
            return items

        places = [settings.device] if settings.device else [each.device for each in model.parameters()]
        destination = Staged(staged.get) if any(map(devices.staged, places)) else None
        self.tensors, self.cancel = sources.read(
            source, choose, Options(writable=True, **options), destination, subtree=subtree, rename=rename
        )

    def futures(self, weight: Weight) -> list[TensorFuture]:
        return [self.tensors[key] for key in weight.keys]


def values_of(weight: Weight, results: Sequence[Any]) -> torch.Tensor:
    """The weight's values, from the results of its futures. Usually this copies nothing."""
    values, *copies = (to_torch(each, weight.device) for each in results)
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
