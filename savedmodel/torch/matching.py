"""Decides which stored tensor fills which of a model's, and checks all of it. It changes nothing."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from formats.devices.pytorch import is_wrapper
from formats.errors import MismatchError, bulleted, nearest
from restore.interface import UnknownAndMismatchedError, memory_identity
from savedmodel.checkpoints.sources import Stored
from savedmodel.torch import empty, pending
from savedmodel.torch.huggingface import Conventions, rebuild_buffer

_MOST_LISTED = 3  # of each kind of problem
_MISSING_AND_EMPTY = "not in the checkpoint, and empty in the model"
# PyTorch's own bookkeeping. An RNN renews its list when it finds that a weight has changed.
_INTERNAL_ATTRIBUTES = frozenset([*vars(torch.nn.Module()), "_flat_weights"])


class Settings(NamedTuple):
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    strict: bool = True
    may_change_ties: bool = False


@dataclass
class Weight:
    """Values that the model holds under one name, or under several that are tied."""

    names: list[str]
    tensors: list[torch.Tensor]
    keys: list[str]
    """The stored tensors. There are several only if it takes their values to tell that they are equal."""
    outline: torch.Tensor  # on the meta device, with the dtype and the strides to make
    device: torch.device


@dataclass
class Match:
    ties: dict[str, str]
    """A Transformers model's own record of its ties."""
    weights: list[Weight] = field(default_factory=list)
    replacements: dict[str, torch.Tensor] = field(default_factory=dict)
    """By name, the tensors to put into the model: new ties, untied weights and rebuilt buffers."""
    untied: dict[str, str] = field(default_factory=dict)
    """The ties to cut, because the checkpoint may hold different values for their two ends."""
    unfilled: list[tuple[torch.Tensor, torch.dtype]] = field(default_factory=list)
    """Tensors that keep their values, each with the dtype that it is to have."""


def match(model: torch.nn.Module, stored: Mapping[str, Stored], settings: Settings) -> Match:
    return _Matcher(model, stored, settings).match()


def uncompiled(model: Any) -> torch.nn.Module:
    """The module itself, of one that `torch.compile` has wrapped."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    return getattr(model, "_orig_mod", model)


def uncompiled_name(name: str) -> str:
    """`torch.compile` adds a level to the names in a module, or in the parts of one that it wraps."""
    return name.replace("_orig_mod.", "")


def _identity(tensor: torch.Tensor) -> Hashable:
    if arrival := pending.arrival_of(tensor):
        return arrival.future
    return memory_identity(tensor)


class _Matcher:
    def __init__(self, model: torch.nn.Module, stored: Mapping[str, Stored], settings: Settings) -> None:
        self._model, self._stored, self._settings = model, stored, settings
        self._problems: dict[str, list[str]] = defaultdict(list)  # by kind
        self._modules = dict(model.named_modules())
        registered = {
            id(tensor)
            for module in self._modules.values()
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        }
        self._state: dict[str, torch.Tensor] = {}
        for name, value in model.state_dict(keep_vars=True).items():
            if id(value) in registered and _is_plain(value):
                self._state[name] = value
            elif settings.strict or id(value) in registered:
                self._problems["no plain parameter or buffer, so it needs load_state_dict"].append(repr(name))
        spellings = {each: name for name in self._state for each in (name, uncompiled_name(name))}
        self._conventions = Conventions(model, spellings, settings.dtype)
        self._found = {name: each for name, each in stored.items() if name in self._state}
        self._unused: list[str] = []
        others = [name for name in stored if name not in self._state]
        own_names = self._conventions.own_names([uncompiled_name(name) for name in others])
        for name, own in zip(others, own_names, strict=True):
            if own in spellings and spellings[own] not in self._found:
                self._found[spellings[own]] = stored[name]
            else:
                self._unused.append(name)
        self._match = Match(self._conventions.ties)

    def match(self) -> Match:
        if self._settings.may_change_ties:
            self._follow_declared_ties()
        tensors = self._state | self._match.replacements
        groups: dict[Hashable, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            groups[_identity(tensor)].append(name)
        for names in groups.values():
            self._match_group(names, list({id(tensors[name]): tensors[name] for name in names}.values()))
        transient = self._match_transient_tensors()
        if self._settings.strict:
            unused = [name for name in self._unused if name not in transient]
            self._problems["not in the model"] += map(
                repr, self._conventions.unexpected(unused, self._stored)
            )
        self._raise_problems()
        return self._match

    def _follow_declared_ties(self) -> None:
        state, found = self._state, self._found
        for name, origin in self._match.ties.items():
            if name not in state or origin not in state or state[name].shape != state[origin].shape:
                continue
            owner, other = (self._model.get_submodule(each.rpartition(".")[0]) for each in (name, origin))
            if len({found[each].fingerprint for each in (name, origin) if each in found}) < 2:
                if state[name] is not state[origin]:
                    self._match.replacements[name] = state[origin]
            elif owner is not other:
                outline = pending.outline_of(state[name], state[name].dtype)
                self._match.replacements[name] = torch.nn.Parameter(outline, state[name].requires_grad)
                self._match.untied[name] = origin

    def _match_group(self, names: list[str], tensors: list[torch.Tensor]) -> None:
        name, device = names[0], self._settings.device
        declared = self._state[name]
        dtype = self._conventions.dtype_of(name, declared)
        found = [self._found[each] for each in names if each in self._found]
        if not found:
            self._note_missing(name, declared)
            self._match.unfilled += [(each, dtype) for each in tensors]
        elif wrong := [each.shape for each in found if each.shape != declared.shape]:
            self._problems["of another shape"].append(
                f"{name!r} is {tuple(declared.shape)}, but stored as {wrong[0]}"
            )
        else:
            keys = list({each.fingerprint: each.key for each in reversed(found)}.values())
            device = device or (torch.device("cpu") if declared.is_meta else declared.device)
            self._match.weights.append(
                Weight(names, tensors, keys, pending.outline_of(declared, dtype), device)
            )

    def _note_missing(self, name: str, tensor: torch.Tensor) -> None:
        # PyTorch too lets files from before that counter do without it.
        is_optional = name.endswith("num_batches_tracked") or self._conventions.may_be_missing(name)
        if tensor.is_meta or (self._settings.strict and not is_optional):
            kind = _MISSING_AND_EMPTY if tensor.is_meta else "not in the checkpoint"
            is_listed = len(self._problems[kind]) < _MOST_LISTED
            self._problems[kind].append(f"{name!r}{nearest(name, self._unused) if is_listed else ''}")

    def _match_transient_tensors(self) -> set[str]:
        """Those that no state dict holds, and so no checkpoint. Returns their names."""
        saved, names = set(map(id, self._state.values())), set()
        transient = list(_transient_tensors(self._modules, saved))
        storages = set(map(_storage, self._state.values())) - {None} if transient else set()
        for name, tensor, is_buffer in transient:
            names.add(name)
            if tensor in empty.replaced or _storage(tensor) in storages:
                kind = "a view or an alias of a weight, which would not follow it. Make it in forward"
                self._problems[kind].append(repr(name))
                continue
            if is_buffer and (rebuilt := self._conventions.in_asked_dtype(name, tensor)) is not None:
                self._match.replacements[name] = tensor = rebuilt
            elif tensor.is_meta:
                tensor = rebuild_buffer(self._model, name) if is_buffer else None
                if tensor is None:
                    kind = (
                        "computed when the model is built, so build it in "
                        "savedmodel.torch.empty_parameters() and not on the meta device"
                    )
                    self._problems[kind].append(repr(name))
                    continue
                self._match.replacements[name] = tensor
            if is_buffer:
                self._match.unfilled.append((tensor, tensor.dtype))
        return names

    def _raise_problems(self) -> None:
        lines = []
        for kind, names in self._problems.items():
            more = f", and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
            lines += [f"{kind}: {', '.join(names[:_MOST_LISTED])}{more}"] if names else []
        if not lines:
            return
        is_missing = any(kind.startswith("not in the checkpoint") for kind in self._problems)
        advice = ""
        if is_missing and self._unused:
            advice = "\nIf the names differ, pass subtree= or rename=."
        elif self._problems.get(_MISSING_AND_EMPTY):
            advice = "\nTo leave those out, give them values first, and pass strict=False."
        elif self._problems.get("not in the model") or self._problems.get("not in the checkpoint"):
            advice = "\nTo leave those out, pass strict=False."
        error = UnknownAndMismatchedError if is_missing else MismatchError
        raise error(f"the checkpoint does not fit the model:{bulleted(lines)}{advice}")


def _storage(tensor: torch.Tensor) -> Hashable:
    has_storage = not pending.arrival_of(tensor) and _is_plain(tensor) and tensor.numel()
    return tensor.untyped_storage()._cdata if has_storage else None


def _is_plain(tensor: torch.Tensor) -> bool:
    if pending.arrival_of(tensor):
        return True
    return not (torch.nn.parameter.is_lazy(tensor) or is_wrapper(tensor)) and tensor.layout == torch.strided


def _transient_tensors(
    modules: Mapping[str, torch.nn.Module], saved: set[int]
) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Each one's name, the tensor, and whether it is a buffer rather than a plain attribute."""
    for path, module in modules.items():
        # A hook, such as spectral normalization's, derives its attribute from the parameters at each call.
        attributes = {} if module._forward_pre_hooks else vars(module)
        own = [(name, attributes[name]) for name in sorted(attributes.keys() - _INTERNAL_ATTRIBUTES)]
        for name, value in (*module._buffers.items(), *own):
            items = value.values() if type(value) is dict else value if type(value) is list else (value,)
            for item in items:
                if isinstance(item, torch.Tensor) and id(item) not in saved:
                    yield f"{path}.{name}" if path else name, item, name in module._buffers
