"""Lists what a module wants from a checkpoint, and how each tensor is to be put in. It changes nothing.

A tensor of the state dict takes one of three ways:

    replaced      it is alone in its memory, and takes that of the values which were read
    overwritten   other tensors or processes share its memory, or it is a DTensor: the values are copied in
    own code      its module, or one above it, has loading code, which gets the stored tensors as they are
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from formats.devices.pytorch import is_wrapper
from formats.dtypes import StoredType, as_stored_type
from formats.errors import UnsupportedError
from formats.interface import Box
from restore.frameworks import find_device, is_dtensor, local_boxes
from restore.interface import Catalogue, Leaf, composing
from savedmodel.torch import own_code, pending, sharing, stale
from savedmodel.torch.adapters import find_adapter
from savedmodel.torch.dtensors import fsdp1_wrappers, local_part
from savedmodel.torch.empty import as_emptied
from savedmodel.torch.garbage import is_garbage, was_emptied
from savedmodel.torch.huggingface import Conventions, find_conventions
from savedmodel.torch.names import plain_names, plain_stored_names, unwrapped
from savedmodel.torch.sharing import Kept
from savedmodel.values.memory import overlapping

_MOST_NAMED = 4  # of tensors that share memory
_CPU = torch.device("cpu")
_stored_type = functools.cache(as_stored_type)


class LeafSettings(NamedTuple):
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    in_place: bool = False
    """Every tensor keeps its memory, and the state dict may hold other objects than tensors."""
    catalogue: Catalogue | None = None
    """The checkpoint, for a library's conversions and for the modules' versions. The manager has none."""
    follows_ties: bool = False
    """Whether declared ties are made or cut to follow the checkpoint."""
    updates_outside_views: bool = False
    """Not for a swap, where a running call's own views would count, and a held weight is to stay as it is."""
    verify: bool = True
    """Whether the configs beside the checkpoint are checked."""


@dataclass(eq=False, slots=True)
class Weight:
    """Values that the model holds under one name, or under several that are tied."""

    names: list[str]
    tensors: list[torch.Tensor]
    dtype: torch.dtype
    device: torch.device
    is_overwritten: bool = False
    boxes: list[Box] | None = None  # this rank's, of a DTensor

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

    def __init__(
        self, model: torch.nn.Module, stored: Collection[str], settings: LeafSettings, prefix: str = ""
    ):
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
        self.computed: list[tuple[Weight, torch.Tensor]] = []
        """The weights that no checkpoint need hold, such as a table of sines, with their values."""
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
        self.all_conventions = find_conventions(self.modules, self.state, settings.dtype)
        self._adapter_names: set[str] = set()  # if the checkpoint is an adapter, which fills no others
        self._saved = {id(each): each for module in modules.values() for each in saved_tensors(module)}
        self._kept = list(sharing.kept_values(self._paths, self._saved))

        self._found, self._unclaimed = self._claim(stored)
        strays = [name for name in self._unclaimed.values() if not self.conventions(name).may_be_extra(name)]
        self._strays = set(strays) - {each.name for each in self._kept}
        self.ignored = {prefix + name for name, plain in self._unclaimed.items() if plain not in self._strays}
        self._own_paths = self._find_own_code()
        self._list_weights()
        self._list_own_inputs(set(strays))
        self._check_sharing()
        self._list_unsaved()
        self.problems += stale.copy_problems(self._paths)
        self.advice = self._advice_against_mixing() or self.advice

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
        if catalogue := self.settings.catalogue:
            for stored, name in (
                {composing.names_in(y)[0]: x for x, y in self._found.items()} | self._unclaimed
            ).items():
                for path in _paths_above([name]) - recorded.keys():
                    if (version := _version_of(catalogue, stored, name.removeprefix(f"{path}."))) is not None:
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
        if self._adapter_names:
            return name not in self._adapter_names
        # PyTorch too lets files from before that counter do without it.
        return name.endswith("num_batches_tracked") or self.conventions(name).may_be_missing(name)

    def conventions(self, name: str) -> Conventions:
        return next(each for each in self.all_conventions if name.startswith(each.prefix))

    def _claim(self, stored: Collection[str]) -> tuple[dict[str, composing.Expression], dict[str, str]]:
        """The source of each of the model's names that has one; and each other stored name's plain form."""
        catalogue, plain = self.settings.catalogue, dict(zip(stored, stored, strict=True))
        if not all(name in self.state for name in stored):
            plain = dict(zip(stored, plain_stored_names(self.model, stored, self.state), strict=True))
        if catalogue and (
            adapter := find_adapter(
                unwrapped(self.model), self.state, plain.values(), catalogue, verify=self.settings.verify
            )
        ):
            self._adapter_names = set(adapter.names.values())
            self.problems += adapter.problems
            plain = {key: adapter.names.get(name, name) for key, name in plain.items()}
        groups: dict[Conventions, dict[str, str]] = defaultdict(dict)
        for key, name in plain.items():
            groups[self.conventions(name)][key] = name
        sources = []
        for conventions, group in groups.items():
            more, problems = conventions.sources(group, catalogue)
            sources += more
            self.problems += problems
        found: dict[str, composing.Expression] = {name: x for name, x in sources if name == x in self.state}
        unclaimed: dict[str, str] = {}
        for name, source in sources:
            if name not in self.state or found.setdefault(name, source) is not source:
                unclaimed |= dict.fromkeys(composing.names_in(source), name)
        return found, unclaimed

    def _advice_against_mixing(self) -> str:
        """Replaces the advice to be lenient where that would give a mixture of two versions."""
        if not self._strays and self._found.keys() == self.state.keys():
            return ""
        tensors = self.state | self.replacements
        filled = {id(tensors[name]) for name in self._found}
        missing = {id(each): name for name, each in self.state.items() if id(tensors[name]) not in filled}
        if self._adapter_names:
            differs = self._strays or not self._adapter_names.isdisjoint(missing.values())
            return "Give the model an adapter with the checkpoint's config." if differs else ""
        for conventions in self.all_conventions if missing and not self._strays else ():
            if len(absent := [missing[id(x)] for x in conventions.embeddings() if id(x) in missing]) == 1:
                return (
                    f"A checkpoint may lack {self.prefix + absent[0]!r} because its model ties the input and "
                    "output embeddings. If so, build this model with tie_word_embeddings=True."
                )
        return ""

    def _find_own_code(self) -> set[str]:
        """The paths of the modules that have code to run, or tensors that only PyTorch can fill."""
        paths, above_strays = set(), _paths_above(self._strays)
        for path, module in self._paths:
            code = own_code.code_of(module, is_root=module is self.model)
            if code and (path in above_strays or not own_code.only_translates(code)):
                paths.add(path)
        for name, value in self.state.items():
            if id(value) in self._saved and (sharing.is_plain(value) or is_dtensor(value)):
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
        if self.settings.follows_ties:
            for conventions in self.all_conventions:
                self._follow_declared_ties(tensors, conventions.ties())
        ties: dict[Hashable, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in (tensors | self.replacements).items():
            ties[sharing.tie_identity(tensor)][name] = tensor
        for tie in ties.values():
            names, declared = list(tie), tensors[next(iter(tie))]
            dtype, distinct = self._dtype_of(names[0], declared), {id(x): x for x in tie.values()}
            weight = Weight(names, list(distinct.values()), dtype, self._device_of(declared))
            if is_dtensor(declared):
                self._place_dtensor(weight)
            if self.settings.in_place and declared.is_meta:
                # Of plain parameters, `to_empty` makes new ones, which no tie and no optimizer holds.
                advice = (
                    "Call the model's to_empty() first"
                    if is_dtensor(declared)
                    else "Build the model with memory"
                )
                self.problems.append(f"{self.prefix + names[0]!r} has no memory of its own to fill. {advice}")
            if self._own_paths and any(map(self._is_own, names)):
                self.own_weights.append(weight)
            else:
                self._want(weight, declared)

    def _place_dtensor(self, weight: Weight) -> None:
        """FSDP needs one dtype for all of a module's weights, so no library's conventions apply."""
        tensor, (dtype, device), name = weight.tensors[0], self.settings[:2], self.prefix + weight.names[0]
        weight.dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        if tensor.is_meta:
            weight.device = device or find_device(tensor.device_mesh.device_type)
        elif weight.is_converted:
            self.problems.append(
                f"{name!r} is a DTensor with memory, which keeps its dtype and device. "
                "Leave those arguments out, or shard the model while it is empty"
            )
        try:
            weight.boxes = list(local_boxes(tensor))
        except UnsupportedError as error:
            self.problems.append(f"{name!r} cannot be filled: {error.message.removesuffix('.')}")

    def _dtype_of(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        return tensor.dtype if self.settings.in_place else self.conventions(name).dtype_of(name, tensor)

    def _device_of(self, tensor: torch.Tensor) -> torch.device:
        return self.settings.device or (_CPU if tensor.is_meta else tensor.device)

    def _follow_declared_ties(self, tensors: dict[str, torch.Tensor], ties: dict[str, str]) -> None:
        for name, origin in ties.items():
            if name not in tensors or origin not in tensors or tensors[name].shape != tensors[origin].shape:
                continue
            if is_dtensor(tensors[name]) or is_dtensor(tensors[origin]):  # which FSDP holds, so they stay
                if stored := [self._found[each] for each in (origin, name) if each in self._found]:
                    self._found = dict.fromkeys((origin, name), stored[0]) | self._found
                continue
            # An origin that is not stored gets the values of the first stored weight that is tied to it.
            ends = (origin, *(each for each in ties if ties[each] == origin))
            source = next((self._found[each] for each in ends if each in self._found), None)
            is_equal = name not in self._found or self._are_equal(self._found[name], source)
            # Own code fills its tensors in one go, so no tie can be made again afterwards.
            if is_equal or (is_equal is None and (self._is_own(name) or self._is_own(origin))):
                if tensors[name] is not tensors[origin]:
                    self.replacements[name] = tensors[origin]
            elif self.owner(name) is not self.owner(origin):
                outline = pending.outline_of(tensors[name], tensors[name].dtype)
                self.replacements[name] = torch.nn.Parameter(outline, tensors[name].requires_grad)
                self.untied[name] = origin

    def _are_equal(self, first: composing.Expression, second: composing.Expression | None) -> bool | None:
        if isinstance(first, str) and isinstance(second, str) and self.settings.catalogue:
            return self.settings.catalogue.are_equal(first, second)
        return first is second or None

    def _source(self, name: str) -> composing.Expression:
        source = self._found[name]
        return self.prefix + source if isinstance(source, str) else source

    def _want(self, weight: Weight, declared: torch.Tensor) -> None:
        names = [self.prefix + name for name in weight.names]
        sources = [self._source(name) for name in weight.names if name in self._found]
        if_missing: Literal["ask", "keep", "refuse"] = "ask"
        if sources:
            self.weights[names[0]] = weight
            weight.is_overwritten = self.settings.in_place or is_dtensor(declared)
        elif declared.is_meta or is_garbage(self.owner(weight.names[0]), declared):
            if not is_dtensor(declared) and self._compute(weight):
                return
            if_missing = "refuse"
            if not self._strays:
                self.advice = (
                    "Tensors that are empty in the model can be left out only once they have values."
                )
        else:
            self.unfilled.append(weight)
            if_missing = "keep" if self.may_be_missing(weight.names[0]) else "ask"
        dtype, shape = weight.stored_type, tuple(declared.shape)
        self.wanted.append(Leaf(names, dtype, shape, weight.boxes, sources, if_missing=if_missing))

    def _compute(self, weight: Weight) -> bool:
        """Give values to an empty weight that its class both computes and lets a checkpoint leave out."""
        name, conventions = weight.names[0], self.conventions(weight.names[0])
        values = conventions.computed(name, weight.tensors[0]) if conventions.may_be_missing(name) else None
        if values is not None:
            self.computed.append((weight, values))
        return values is not None

    def _list_own_inputs(self, strays: Collection[str]) -> None:
        """One stored name fills all of a tie's that have none."""
        if not self.runs_own_code:
            return
        # A converted tensor has no stored name, so its leaf takes the model's.
        leaf_names = {name: x if isinstance(x, str) else name for name, x in self._found.items()}
        inputs = {leaf: [name] for name, leaf in leaf_names.items() if self._is_own(name)}
        for weight in self.own_weights:
            found = [name for name in weight.names if name in self._found]
            inputs |= {leaf_names[name]: [name] for name in found}
            if found:
                inputs[leaf_names[found[0]]] += [name for name in weight.names if name not in found]
        for stored, name in self._unclaimed.items():
            if name in strays and name not in self.state and self._is_own(name):
                inputs[stored] = [name]
        self.own_inputs = {self.prefix + stored: names for stored, names in inputs.items()}
        made = {self.prefix + leaf: self._source(name) for name, leaf in leaf_names.items()}
        self.wanted += [Leaf([name], made_from=[made.get(name, name)]) for name in self.own_inputs]

    def _check_sharing(self) -> None:
        """Tensors in one allocation are overwritten. If they cannot be, they must not overlap."""
        weights = [*self.weights.values(), *self.own_weights, *self.unfilled]
        if any(each.is_converted for each in self.own_weights) and fsdp1_wrappers(self.model):
            self.problems.append(
                "FullyShardedDataParallel's weights keep their dtype and device. "
                "Leave those arguments out, or load the model before you wrap it"
            )
            return
        holders = [_Holder(each.names[0], each.tensors[0], each, each.is_converted) for each in weights]
        for name, value, is_buffer, _ in self._kept:
            if not (self._is_own(name) and getattr(value, "is_meta", False)):  # which that code may renew
                holders.append(
                    _Holder(name, value, None, is_buffer and self._device_of(value) != value.device)
                )
        if any(weight.tensors[0].is_meta for weight in weights):
            holders += _emptied(holders)
        for group in overlapping(holders, lambda each: sharing.allocation_of(each.value)):
            if not any(each.is_moved for each in group):
                for weight in (each.weight for each in group if each.weight):
                    weight.is_overwritten = True
                continue
            for overlap in overlapping(group, lambda each: sharing.span_of(each.value)):
                if any(each.weight for each in overlap):
                    names = list(dict.fromkeys(repr(self.prefix + each.name) for each in overlap))
                    self.problems.append(
                        f"{' and '.join(names[:_MOST_NAMED])} share memory, and would come apart. Build "
                        "the model with memory, in the dtype and on the device that it is to have"
                    )
        for weight in self.weights.values():
            tensor = weight.tensors[0]
            weight.is_overwritten |= sharing.is_in_shared_memory(tensor) and not weight.is_converted
            may_stay = self.settings.updates_outside_views and not weight.is_converted
            owner = self.modules.get(weight.names[0].rpartition(".")[0], self.model)  # a hook may rename it
            if may_stay and sharing.has_other_holders(weight.tensors, owner):
                weight.is_overwritten |= not sharing.repeats_elements(tensor)
            if weight.is_overwritten and sharing.repeats_elements(tensor):
                self.problems.append(f"{self.prefix + weight.names[0]!r} {sharing.REPEATS_ELEMENTS}")

    def _list_unsaved(self) -> None:
        """Buffers that no checkpoint holds go to the device, and are computed again if they are empty."""
        had_weights = not any(each.is_meta for each in self._saved.values())
        for kept in self._kept:
            if had_weights and not (kept.is_buffer or was_emptied(self.owner(kept.name))):
                continue  # a complete model does without it, as `from_pretrained` may leave one empty
            name, tensor, conventions = kept.name, kept.value, self.conventions(kept.name)
            may_change = kept.is_buffer and tensor.is_floating_point() and not self.settings.in_place
            rebuilt = conventions.recomputed(name, tensor) if may_change else None
            problem = self.emptiness(kept)
            if kept.is_buffer and rebuilt is None and (problem or conventions.may_be_garbage(name)):
                rebuilt = conventions.computed(name, tensor)
            if rebuilt is not None:
                self.replacements[name] = rebuilt
                self.unfilled.append(Weight([name], [rebuilt], rebuilt.dtype, self._device_of(tensor)))
            elif problem and not self._is_own(name):
                self.problems.append(problem)
            elif kept.is_buffer and not tensor.is_meta:
                self.unfilled.append(Weight([name], [tensor], tensor.dtype, self._device_of(tensor)))

    def emptiness(self, kept: Kept) -> str | None:
        """The problem with a tensor that no checkpoint holds, if it has no values."""
        if kept.is_own and sharing.is_plain(local_part(kept.value)) and kept.value.is_meta:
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


def _version_of(catalogue: Catalogue, stored: str, name_in_module: str) -> int | None:
    """A module's version in the checkpoint, from a tensor's stored name and its name in that module."""
    key = catalogue[stored].key
    recorded: dict[str, dict[str, int]] = getattr(catalogue.checkpoint.index, "module_versions", {})
    for prefix, versions in recorded.items():
        if key.startswith(prefix) and f".{key}".endswith(f".{name_in_module}"):
            return versions.get(key[len(prefix) : -len(name_in_module)].removesuffix("."))
    return None


def _paths_above(names: Iterable[str]) -> set[str]:
    """The root's is empty."""
    paths = set()
    for name in names:
        while name and (name := name.rpartition(".")[0]) not in paths:
            paths.add(name)
    return paths
