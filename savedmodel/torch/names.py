"""Plain names: those of a state dict, without the levels that wrappers add.

`torch.compile` adds `_orig_mod.`, and `DistributedDataParallel` and `DataParallel` add `module.`, at the root
or around any part. A layer may also have a real child that is called `module`, so only the model can tell.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch

_COMPILED, _PARALLEL, _CHECKPOINTED = "_orig_mod", "module", "_checkpoint_wrapped_module"
_PARALLEL_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def uncompiled(model: Any) -> torch.nn.Module:
    """The module itself, of one that `torch.compile` has wrapped."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    return getattr(model, _COMPILED, model)


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside any number of wrappers."""
    while level := level_of(module):
        module = module._modules[level]
    return module


def level_of(module: Any) -> str | None:
    """The level that a wrapper adds to names. None for any other module."""
    if isinstance(module, _PARALLEL_WRAPPERS):
        return _PARALLEL
    return next((level for level in (_COMPILED, _CHECKPOINTED) if level in module._modules), None)


def _may_have_level(name: str) -> bool:
    return _PARALLEL in name or _COMPILED in name


def plain_names(model: torch.nn.Module, own_names: Iterable[str]) -> list[str]:
    """The plain form of each of the model's own names: its state dict's keys, or its modules' paths."""
    return [_plain_name(model, name) if _may_have_level(name) else name for name in own_names]


def _plain_name(module: Any, name: str) -> str:
    kept = []
    for part in name.split("."):
        # Activation checkpointing leaves its level out of the state dict.
        while module is not None and (level := level_of(module)) and level != part:
            module = module._modules[level]
        if module is None or not level_of(module):
            kept.append(part)
        module = _child(module, part)
    return ".".join(kept)


def _child(module: Any, name: str) -> Any:
    return module._modules[name] if module is not None and name in module._modules else None


def own_name(module: Any, plain: str) -> str:
    """The key in the model's state dict for a plain name."""
    parts = []
    for part in plain.split("."):
        while module is not None and (level := level_of(module)):
            parts += [] if level == _CHECKPOINTED else [level]
            module = module._modules[level]
        parts.append(part)
        module = _child(module, part)
    return ".".join(parts)


def plain_stored_names(model: torch.nn.Module, stored: Collection[str], known: Collection[str]) -> list[str]:
    """The plain form of each name in a checkpoint, which may be of the model in other wrappers.

    `known` has the plain names of the model's state dict.
    """
    readings = [list(stored)]
    if all(name.startswith(f"{_PARALLEL}.") for name in stored):  # which may be a real child, or a wrapper
        readings.append([name.removeprefix(f"{_PARALLEL}.") for name in stored])
    plain = (
        [name if name in known or not _may_have_level(name) else _stripped(model, name) for name in names]
        for names in readings
    )
    return max(plain, key=lambda names: sum(name in known for name in names))


def _stripped(module: Any, name: str) -> str:
    *path, last = name.split(".")
    kept = []
    for part in path:
        child = None if module is None else _child(unwrapped(module), part)
        if child is None and part in (_COMPILED, _CHECKPOINTED, _PARALLEL):
            continue
        kept.append(part)
        module = child
    return ".".join([*kept, last])
