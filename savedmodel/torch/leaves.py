"""Lists what a module wants from a checkpoint, and how each tensor is to be put in. It changes nothing.

A tensor of the state dict takes one of three ways:

    replaced      it is alone in its memory, and takes that of the values which were read
    overwritten   other tensors share its memory, so the values are copied into it
    own code      its module, or one above it, has loading code, which gets the stored tensors as they are
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from formats.devices.pytorch import is_wrapper
from formats.dtypes import StoredType, as_stored_type
from restore.interface import Leaf
from savedmodel.torch import own_code, pending, sharing
from savedmodel.torch.empty import as_emptied
from savedmodel.torch.garbage import is_garbage
from savedmodel.torch.huggingface import Conventions
from savedmodel.torch.names import plain_names, plain_stored_names, unwrapped
from savedmodel.torch.sharing import Kept

_MOST_NAMED = 4  # of tensors that share memory
_CPU = torch.device("cpu")
_stored_type = functools.cache(as_stored_type)


class Settings(NamedTuple):
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    in_place: bool = False
    """Every tensor keeps its memory, and the state dict may hold other objects than tensors."""
    are_equal: Callable[[str, str], bool | None] | None = None
    """Compares two stored tensors, as a catalogue does. With it, declared ties follow the checkpoint."""
    version_of: Callable[[str, str], int | None] | None = None
    """A module's version in the checkpoint, from a tensor's stored name and its name in that module."""


@dataclass(eq=False, slots=True)
class Weight:
    """Values that the model holds under one name, or under several that are tied."""

    names: list[str]
    tensors: list[torch.Tensor]
    dtype: torch.dtype
    device: torch.device
    is_overwritten: bool = False

    @property
    def stored_type(self) -> StoredType:
        return _stored_type(self.dtype)

    @property
    def is_contiguous(self) -> bool:
        return bool(self.tensors[0].is_contiguous())

    @property
    def outline(self) -> torch.Tensor:
        """On the meta device, with the dtype and the strides to make."""
        return pending.outline_of(self.tensors[0], self.dtype)

    @property
    def is_converted(self) -> bool:
        """Whether it is to have another dtype or device than it has."""
        return (self.dtype, self.device) != (self.tensors[0].dtype, self.tensors[0].device)


class ModuleLeaves:
    """Names are plain ones. Those that `match` gets or gives have the `prefix` too."""

    def __init__(self, model: torch.nn.Module, stored: Collection[str], settings: Settings, prefix: str = ""):
        """`stored` has the checkpoint's names below `prefix`."""
        self.model, self.settings, self.prefix = own_code.root_of(model), settings, prefix
        self.wanted: list[Leaf] = []
        self.problems: list[str] = []
        self.advice = ""
        self.weights: dict[str, Weight] = {}
        """By their leaves' names, those to replace or overwrite."""
        self.own_weights: list[Weight] = []
        self.own_inputs: dict[str, list[str]] = {}
        """By a leaf's name, the names under which own code gets its values."""
        self.unfilled: list[Weight] = []
        self.replacements: dict[str, torch.Tensor] = {}
        """By name, the tensors to put into the model: new ties, untied weights and rebuilt buffers."""
        self.untied: dict[str, str] = {}
        """The declared ties to cut, because the checkpoint may hold different values for their two ends."""

        modules = dict(self.model.named_modules(remove_duplicate=False))
        self._paths = list(zip(plain_names(self.model, modules), modules.values(), strict=True))
        self.modules = dict(self._paths)  # of a wrapper and its module, the latter
        self.has_wrappers = len(self.modules) < len(modules)
        self.state_dict = own_code.accepting(self.model.state_dict, keep_vars=True)()
        self.state = dict(
            zip(plain_names(self.model, self.state_dict), self.state_dict.values(), strict=True)
        )
        self.conventions = Conventions(unwrapped(self.model), self.state, settings.dtype)
        self._saved = {id(each): each for module in modules.values() for each in saved_tensors(module)}
        self._kept = list(sharing.kept_values(self._paths, self._saved))

        self._found, self._unclaimed = self._claim(stored)
        strays = self.conventions.unexpected(self._unclaimed.values(), stored)
        self._strays = set(strays) - {each.name for each in self._kept}
        self.ignored = {prefix + name for name, plain in self._unclaimed.items() if plain not in self._strays}
        self._own_paths = self._find_own_code()
        self._list_weights()
        self._list_own_inputs(set(strays))
        self._check_sharing()
        self._list_unsaved()

    @property
    def runs_own_code(self) -> bool:
        return bool(self._own_paths or self.own_weights)

    @property
    def own_modules(self) -> list[tuple[str, torch.nn.Module]]:
        """With their paths, the modules that own code may change."""
        tied = {name.rpartition(".")[0] for weight in self.own_weights for name in weight.names}
        return [(path, each) for path, each in self._paths if path in tied or self._is_own(f"{path}.")]

    def versions(self) -> dict[str, dict[str, Any]]:
        """The `_metadata` for `load_state_dict`.

        Where the checkpoint records no version, it has the module's own if their names agree, and else none.
        """
        own = getattr(self.state_dict, "_metadata", {})
        differing = _paths_above([*self._strays, *(self.state.keys() - self._found.keys())])
        recorded: dict[str, int] = {}
        if version_of := self.settings.version_of:
            for stored, name in ({y: x for x, y in self._found.items()} | self._unclaimed).items():
                for path in _paths_above([name]) - recorded.keys():
                    if (version := version_of(stored, name.removeprefix(f"{path}."))) is not None:
                        recorded[path] = version
        versions = {}
        for path, plain in zip(own, plain_names(self.model, own), strict=True):
            versions[path] = {} if plain in differing else dict(own[path])
            if plain in recorded:
                versions[path]["version"] = recorded[plain]
        return versions

    def owner(self, name: str) -> torch.nn.Module:
        return self.modules[name.rpartition(".")[0]]

    def may_be_missing(self, name: str) -> bool:
        # PyTorch too lets files from before that counter do without it.
        return name.endswith("num_batches_tracked") or self.conventions.may_be_missing(name)

    def _claim(self, stored: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
        """The stored name for each of the model's that has one; and each other stored name's plain form."""
        found = {name: name for name in stored if name in self.state}
        if len(found) == len(stored):
            return found, {}
        plain = dict(zip(stored, plain_stored_names(self.model, stored, self.state), strict=True))
        found = {name: name for name in found if plain[name] == name}
        others, unclaimed = [name for name in stored if name not in found], {}
        for name, own in zip(others, self.conventions.own_names([plain[x] for x in others]), strict=True):
            if own not in self.state or found.setdefault(own, name) != name:
                unclaimed[name] = own
        return found, unclaimed

    def _find_own_code(self) -> set[str]:
        """The paths of the modules that have code to run, or tensors that only PyTorch can fill."""
        paths, above_strays = set(), _paths_above(self._strays)
        for path, module in self._paths:
            code = own_code.code_of(module, is_root=module is self.model)
            if code and (path in above_strays or not own_code.only_translates(code)):
                paths.add(path)
        for name, value in self.state.items():
            if id(value) in self._saved and sharing.is_plain(value):
                continue
            is_tensor = isinstance(value, torch.Tensor)
            if is_tensor and is_wrapper(value) and not pending.arrival_of(value):
                self.problems.append(
                    f"{self.prefix + name!r} is a {type(value).__name__}, which is not supported"
                )
            elif not (is_tensor or self.settings.in_place):
                self.problems.append(
                    f"{self.prefix + name!r} is no tensor, so it needs load_state_dict or a CheckpointManager"
                )
            elif not paths & _paths_above([name]):
                paths.add(max(self.modules.keys() & _paths_above([name]), key=len))
        return paths

    def _is_own(self, name: str) -> bool:
        return bool(self._own_paths) and not self._own_paths.isdisjoint(_paths_above([name]))

    def _list_weights(self) -> None:
        tensors = {name: each for name, each in self.state.items() if id(each) in self._saved}
        listed = set(map(id, tensors.values()))
        for path, module in self.own_modules if self._own_paths else ():  # whose code may hide some
            for name, each in (*module._parameters.items(), *module._buffers.items()):
                if id(each) in self._saved and id(each) not in listed:
                    tensors[f"{path}.{name}" if path else name] = each
        if self.settings.are_equal:
            self._follow_declared_ties(tensors, self.settings.are_equal)
        ties: dict[Hashable, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in (tensors | self.replacements).items():
            ties[sharing.tie_identity(tensor)][name] = tensor
        for tie in ties.values():
            names, declared = list(tie), tensors[next(iter(tie))]
            dtype, distinct = self.conventions.dtype_of(names[0], declared), {id(x): x for x in tie.values()}
            weight = Weight(names, list(distinct.values()), dtype, self._device_of(declared))
            if self.settings.in_place and declared.is_meta:
                name = self.prefix + names[0]
                self.problems.append(f"{name!r} has no memory of its own to fill. Use savedmodel.torch.load")
            if self._own_paths and any(map(self._is_own, names)):
                self.own_weights.append(weight)
            else:
                self._want(weight, declared)

    def _device_of(self, tensor: torch.Tensor) -> torch.device:
        return self.settings.device or (_CPU if tensor.is_meta else tensor.device)

    def _follow_declared_ties(
        self, tensors: dict[str, torch.Tensor], are_equal: Callable[[str, str], bool | None]
    ) -> None:
        for name, origin in self.conventions.ties.items():
            if name not in tensors or origin not in tensors or tensors[name].shape != tensors[origin].shape:
                continue
            stored = [self._found[each] for each in (name, origin) if each in self._found]
            is_equal = len(stored) < 2 or are_equal(*stored)
            # Own code fills its tensors in one go, so no tie can be made again afterwards.
            if is_equal or (is_equal is None and (self._is_own(name) or self._is_own(origin))):
                if tensors[name] is not tensors[origin]:
                    self.replacements[name] = tensors[origin]
            elif self.owner(name) is not self.owner(origin):
                outline = pending.outline_of(tensors[name], tensors[name].dtype)
                self.replacements[name] = torch.nn.Parameter(outline, tensors[name].requires_grad)
                self.untied[name] = origin

    def _want(self, weight: Weight, declared: torch.Tensor) -> None:
        names = [self.prefix + name for name in weight.names]
        sources = [self.prefix + self._found[name] for name in weight.names if name in self._found]
        if_missing: Literal["ask", "keep", "refuse"] = "ask"
        if sources:
            self.weights[names[0]], weight.is_overwritten = weight, self.settings.in_place
        elif declared.is_meta or is_garbage(self.owner(weight.names[0]), declared):
            if_missing = "refuse"
            if not self._strays:
                self.advice = (
                    "Tensors that are empty in the model can be left out only once they have values."
                )
        else:
            self.unfilled.append(weight)
            if_missing = "keep" if self.may_be_missing(weight.names[0]) else "ask"
        dtype, shape = weight.stored_type, tuple(declared.shape)
        self.wanted.append(Leaf(names, dtype, shape, made_from=sources, if_missing=if_missing))

    def _list_own_inputs(self, strays: Collection[str]) -> None:
        """One stored name fills all of a tie's that have none."""
        if not self.runs_own_code:
            return
        inputs = {stored: [name] for name, stored in self._found.items() if self._is_own(name)}
        for weight in self.own_weights:
            found = [name for name in weight.names if name in self._found]
            inputs |= {self._found[name]: [name] for name in found}
            if found:
                inputs[self._found[found[0]]] += [name for name in weight.names if name not in found]
        for stored, name in self._unclaimed.items():
            if name in strays and name not in self.state and self._is_own(name):
                inputs[stored] = [name]
        self.own_inputs = {self.prefix + stored: names for stored, names in inputs.items()}
        self.wanted += [Leaf([name], made_from=[name]) for name in self.own_inputs]

    def _check_sharing(self) -> None:
        """Tensors in one allocation are overwritten. If they cannot be, they must not overlap."""
        weights = [*self.weights.values(), *self.own_weights, *self.unfilled]
        holders = [_Holder(each.names[0], each.tensors[0], each, each.is_converted) for each in weights]
        for name, value, is_buffer, _ in self._kept:
            if not (self._is_own(name) and getattr(value, "is_meta", False)):  # which that code may renew
                holders.append(
                    _Holder(name, value, None, is_buffer and self._device_of(value) != value.device)
                )
        if any(weight.tensors[0].is_meta for weight in weights):
            holders += _emptied(holders)
        for group in sharing.overlapping(holders, lambda each: sharing.allocation_of(each.value)):
            if not any(each.is_moved for each in group):
                for weight in (each.weight for each in group if each.weight):
                    weight.is_overwritten = True
                continue
            for overlap in sharing.overlapping(group, lambda each: sharing.span_of(each.value)):
                if any(each.weight for each in overlap):
                    names = list(dict.fromkeys(repr(self.prefix + each.name) for each in overlap))
                    self.problems.append(
                        f"{' and '.join(names[:_MOST_NAMED])} share memory, and would come apart. Build "
                        "the model with memory, in the dtype and on the device that it is to have"
                    )

    def _list_unsaved(self) -> None:
        """Buffers that no checkpoint holds go to the device, and are computed again if they are empty."""
        for kept in self._kept:
            name, tensor = kept.name, kept.value
            rebuilt = self.conventions.in_asked_dtype(name, tensor) if kept.is_buffer else None
            problem = self.emptiness(kept)
            if kept.is_buffer and rebuilt is None and (problem or self.conventions.may_be_garbage(name)):
                rebuilt = self.conventions.rebuilt(name, tensor)
            if rebuilt is not None:
                self.replacements[name] = rebuilt
                self.unfilled.append(Weight([name], [rebuilt], rebuilt.dtype, self._device_of(tensor)))
            elif problem and not self._is_own(name):
                self.problems.append(problem)
            elif kept.is_buffer and not tensor.is_meta:
                self.unfilled.append(Weight([name], [tensor], tensor.dtype, self._device_of(tensor)))

    def emptiness(self, kept: Kept) -> str | None:
        """The problem with a tensor that no checkpoint holds, if it has no values."""
        if kept.is_own and sharing.is_plain(kept.value) and kept.value.is_meta:
            advice = "in savedmodel.torch.empty_parameters(), or with memory if this is made from a parameter"
        elif kept.is_buffer and is_garbage(self.owner(kept.name), kept.value):
            advice = "without to_empty(), or give this its values first"
        else:
            return None
        return f"{self.prefix + kept.name!r} is empty, and no checkpoint holds it. Build the model {advice}"


class _Holder(NamedTuple):
    """A tensor or an array that may share its memory."""

    name: str
    value: Any
    weight: Weight | None  # None if no checkpoint holds it
    is_moved: bool  # whether it cannot stay in that memory


def _emptied(holders: list[_Holder]) -> list[_Holder]:
    """Stand-ins for those in memory that a parameter had, before `empty_parameters` took it away."""
    real = (each for each in holders if sharing.has_memory(each.value) and not each.value.is_meta)
    twins = ((each, as_emptied(each.value)) for each in real)
    return [each._replace(value=twin, weight=None) for each, twin in twins if twin is not None]


def saved_tensors(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Its own parameters and persistent buffers."""
    unsaved = module._non_persistent_buffers_set
    buffers = (each for name, each in module._buffers.items() if name not in unsaved)
    return (each for each in (*module._parameters.values(), *buffers) if each is not None)


def _paths_above(names: Iterable[str]) -> set[str]:
    """The root's is empty."""
    paths = set()
    for name in names:
        while name and (name := name.rpartition(".")[0]) not in paths:
            paths.add(name)
    return paths
