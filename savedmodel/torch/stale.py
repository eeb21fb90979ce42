"""Whatever could go on computing with the old weights, or mix them with the new, after a load or a swap."""

import gc
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_references_when_unused: list[int] = []  # to the classes of activation checkpoints, with no instance alive


def copy_problems(modules: Iterable[tuple[str, torch.nn.Module]]) -> list[str]:
    """The first of the modules whose weights have a second copy, which nothing here can replace."""
    for path, module in modules:
        subject = repr(path) if path else "the model"
        if _is_offloaded(module):
            return [
                f"{subject} is offloaded, so its calls would bring the old weights back. "
                "Load the weights first, and offload the model afterwards"
            ]
        if any(hasattr(each, "_is_frozen_param") for each in module._parameters.values()):
            return [
                f"{subject} was compiled with freezing, which copies its weights into the code. "
                "Load into a new model, or compile without freezing"
            ]
    return []


def _is_offloaded(module: torch.nn.Module) -> bool:
    """By Accelerate, as a `device_map` does, or by Diffusers' group offloading."""
    hook, registry = vars(module).get("_hf_hook"), vars(module).get("_diffusers_hook")
    if hook and any(getattr(each, "offload", False) is True for each in getattr(hook, "hooks", [hook])):
        return True
    return registry is not None and registry.get_hook("group_offloading") is not None


def open_checkpoints() -> list[Any]:
    """The activation checkpoints whose backward pass may yet run, in any model.

    Only a search of all objects finds them. Each refers to its class, so a count tells when there are none.
    """
    if not (library := sys.modules.get("torch.utils.checkpoint")):
        return []
    kinds = (library._CheckpointFrame, library.CheckpointFunction._backward_cls)
    if (references := list(map(sys.getrefcount, kinds))) == _references_when_unused:
        return []
    found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    if not found and references == list(map(sys.getrefcount, kinds)):
        _references_when_unused[:] = references
    return found


def refuse_recomputation(weights: Iterable[torch.Tensor]) -> None:
    """Make the open activation checkpoints raise if they recompute with one of these changed weights."""
    changed = {id(each): each for each in weights}
    for checkpoint in open_checkpoints():
        name = "run_function" if hasattr(checkpoint, "run_function") else "recompute_fn"
        if recompute := getattr(checkpoint, name, None):
            is_guarded = isinstance(recompute, _GuardedRecomputation)
            guard = recompute if is_guarded else _GuardedRecomputation(recompute)
            guard.changed |= changed
            setattr(checkpoint, name, guard)


class _GuardedRecomputation(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, recompute: Callable[..., Any]) -> None:
        super().__init__()
        self._recompute = recompute
        self.changed: dict[int, torch.Tensor] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self._recompute(*args, **kwargs)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(id(each) in self.changed for each in tree_leaves((args, kwargs))):
            raise RuntimeError("this backward pass needs weights that were swapped after its forward pass")
        return function(*args, **kwargs or {})
