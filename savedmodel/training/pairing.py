"""Pairs a PyTorch optimizer's parameters and groups with the saved ones.

Parameters are paired by the step's tensors that the record names, else by their names, and else by position.
There is no record under versions 1 and 2 of the note, or for a state dict that was saved as plain data.
"""

import functools
import inspect
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from formats import TensorInfo, dlpack
from formats.dtypes import DType, Shape, as_dtype
from restore.interface import renaming
from savedmodel.training import zero
from savedmodel.training.optimizers import class_name, identity_of, is_pytorchs, shape_of, unwrapped
from savedmodel.training.trees import StateNode, are_equal, is_torch_module
from savedmodel.values.nest import IndexPath, dotted
from savedmodel.values.object_graph import VALUE_SUFFIX, unescape

_MEMBERS = ("params", "param_names")  # the entries of a group that are no settings
# What PyTorch's own optimizers keep with one element for each of the parameter's.
_ELEMENTWISE = frozenset(
    [
        "acc_delta",
        "ax",
        "exp_avg",
        "exp_avg_sq",
        "exp_inf",
        "grad_avg",
        "max_exp_avg_sq",
        "momentum_buffer",
        "prev",
        "square_avg",
        "step_size",
        "sum",
    ]
)
# The settings that some releases of PyTorch lack.
_OPTIONAL = frozenset(["capturable", "differentiable", "foreach", "fused", "maximize"])
_IDENTIFYING = ("name", "initial_lr", "weight_decay")  # which training never trades between groups
# The lists in which PyTorch's schedulers have an item for each group, and those in which they do not.
_BY_GROUP = frozenset(
    ["_last_lr", "base_lrs", "base_momentums", "lr_lambdas", "max_lrs", "max_momentums", "min_lrs"]
)
_NOT_BY_GROUP = frozenset(["_milestones", "_schedule_phases"])


class _Place(NamedTuple):
    path: IndexPath
    key: str | None  # of the stored tensor that fills it
    rank: int  # in its module's state dict, or 0
    stored_rank: int


class Places:
    """Where a live state holds its tensors."""

    def __init__(self, live: StateNode, stored: StateNode) -> None:
        self.by_identity: dict[Hashable, _Place] = {}
        self.filled: dict[str, Hashable] = {}  # the identity of the tensor that each stored key fills
        self._add(live, stored, ())

    def _add(self, live: StateNode, stored: StateNode | None, path: IndexPath) -> None:
        saved = stored.children if stored else {}
        is_module = is_torch_module(live.held) or hasattr(live.value, "_metadata")
        ranks = {key: rank for rank, key in enumerate(saved)} if is_module else {}
        for rank, (name, child) in enumerate(live.children.items()):
            if child.children and not unwrapped(child.held):
                self._add(child, saved.get(name), (*path, name))
            elif dlpack.is_torch(child.data):
                identity, key = (
                    identity_of(child.data),
                    getattr(getattr(saved.get(name), "data", 0), "key", None),
                )
                if key:
                    self.filled[key] = identity
                if identity not in self.by_identity or (key and not self.by_identity[identity].key):
                    order = (rank, ranks[name]) if name in ranks else (0, 0)
                    self.by_identity[identity] = _Place((*path, name), key, *order)


@dataclass(eq=False)
class _Parameter:
    number: Any  # under which the state dict has it
    group: int
    name: str | None  # from the group's `param_names`
    key: str | None = None  # the step's tensor that it was saved as, or is filled from
    dtype: DType | None = None
    shape: Shape | None = None
    tensor: Any = None
    identity: Hashable = None
    place: _Place | None = None

    @property
    def stored_name(self) -> str | None:
        return self.key and renaming.unwrapped(unescape(self.key.removesuffix(VALUE_SUFFIX))[-1])

    def __str__(self) -> str:
        name = dotted(self.place.path) if self.place else self.name or self.stored_name
        return f"<{name or self.number}>"


def _parameters(groups: Sequence[Mapping[str, Any]]) -> list[_Parameter]:
    return [
        _Parameter(number, at, name and renaming.unwrapped(name))
        for at, group in enumerate(groups)
        for number, name in zip(
            group["params"], group.get("param_names") or [None] * len(group["params"]), strict=True
        )
    ]


class ParameterState(NamedTuple):
    """The saved state of one parameter."""

    number: Any  # in the live state dict
    saved_number: Any
    dtypes: Mapping[Any, DType]
    """By key, for tensors that had their parameter's dtype and must follow it, since that has changed."""
    parameter: Any = None


class OptimizerMatch:
    """Pairs a live optimizer's parameters and groups with saved ones. It changes nothing.

    The result is of use only if there are no `problems`, which are phrased to follow the optimizer's name.
    """

    def __init__(
        self,
        live: StateNode,
        stored: StateNode,
        saved_groups: list[dict[str, Any]],
        places: Places,
        tensors: Mapping[str, TensorInfo],
    ) -> None:
        self._optimizer, self._current = unwrapped(live.held), live.value
        self._stored, self._saved_groups, self._tensors = stored, saved_groups, tensors
        self._states = stored.children["state"].children
        self._live, self._saved = _parameters(self._current["param_groups"]), _parameters(saved_groups)
        held = [each for group in self._optimizer.param_groups for each in group["params"]]
        for own, tensor in zip(self._live, held, strict=True):
            own.identity, own.dtype, own.shape = identity_of(tensor), as_dtype(tensor.dtype), shape_of(tensor)
            own.tensor = tensor
            own.place = places.by_identity.get(own.identity)
            own.key = own.place.key if own.place else None
        for saved, (key, dtype, shape) in zip(self._saved, self._recorded("parameters") or (), strict=False):
            saved.key, saved.dtype, saved.shape = key, as_dtype(dtype), shape

        self.problems = list(self._other_optimizer())
        self._pairs = {} if self.problems else self._pair(places)
        self._sources = self._pair_groups()
        self.problems += [each for pair in self._pairs.items() for each in self._misshapen(*pair)]
        self.problems += self._positional_state()
        paired = set(self._pairs.values())
        self.missing = [] if self.problems else [str(each) for each in self._live if each not in self._pairs]
        self.extra = [] if self.problems else [(str(x), x.key) for x in self._saved if x not in paired]

    def _recorded(self, field: str) -> Any:
        return (self._stored.record or {}).get(field)

    def _other_optimizer(self) -> Iterator[str]:
        name, defaults = class_name(self._optimizer), getattr(self._optimizer, "defaults", {})
        if saved_name := self._recorded("optimizer"):
            if saved_name not in (name, type(self._optimizer).__name__):  # older steps name ZeRO itself
                yield f"is {name}, but the saved state is {saved_name}'s"
            return
        own = {key for group in self._current["param_groups"] for key in group}
        for group in self._saved_groups[:1]:
            odd = (own & defaults.keys()) - group.keys() | (group.keys() & _settings_of_pytorch()) - own
            odd -= {*_OPTIONAL, *_MEMBERS}
            if name in ("Adam", "AdamW"):  # which only this tells apart, in the releases that have it
                odd.discard(decay := "decoupled_weight_decay")
                odd.update([decay] if group.get(decay, defaults.get(decay)) != defaults.get(decay) else [])
            if odd:
                yield f"is {name}, but the saved state is another optimizer's: they differ in {sorted(odd)}"

    def _pair(self, places: Places) -> dict[_Parameter, _Parameter]:
        by_identity = {each.identity: each for each in self._live}
        pairs, saved = {}, []
        for each in self._saved:
            if each.key not in places.filled:
                saved.append(each)
            elif own := by_identity.get(places.filled[each.key]):
                pairs[own] = each
        # With these keys, a parameter that the step fills and that has no pair was in no saved group.
        has_keys = any(each.key for each in self._saved)
        live = [each for each in self._live if each not in pairs and not (has_keys and each.key)]
        if not (live and saved) or (all(each.place for each in live) and all(each.key for each in saved)):
            return pairs
        by_name = _by_name(live, saved)
        return pairs | (self._by_position(live, saved) if by_name is None else by_name)

    def _by_position(self, live: list[_Parameter], saved: list[_Parameter]) -> dict[_Parameter, _Parameter]:
        groups = _group_order(self._current["param_groups"], self._saved_groups)
        saved = sorted(saved, key=lambda each: groups[each.group])
        if [each.group for each in live] != [groups[each.group] for each in saved]:
            self.problems.append(
                "has other numbers of parameters than were saved, and no names tell which is which"
            )
            return {}
        pairs = dict(zip(live, saved, strict=True))
        if (earlier := _in_stored_order(live)) == live:
            return pairs
        if any(any(self._misshapen(*pair)) for pair in pairs.items()):  # so it followed the model's order
            return dict(zip(earlier, saved, strict=True))
        self.problems.append(
            "was saved without names for its parameters, and the model now has those in another order. "
            "Resume once with the layers in their earlier order, and save again"
        )
        return {}

    def _pair_groups(self) -> list[int | None]:
        """For each live group, the saved one whose settings it takes."""
        sources: list[int | None] = [None] * len(self._current["param_groups"])
        for own, saved in {(own.group, saved.group): None for own, saved in self._pairs.items()}:
            if (first := sources[own]) is None:
                sources[own] = saved
            elif not are_equal(*(_settings(self._saved_groups[each]) for each in (first, saved))):
                self.problems.append(
                    f"has a group that mixes the saved groups {first} and {saved}, whose settings differ"
                )
        for at, pair in enumerate(zip(self._current["param_groups"], self._saved_groups, strict=False)):
            if not any(group["params"] for group in pair):
                sources[at] = at
        return sources

    def _infos(self, saved: _Parameter) -> dict[Any, TensorInfo]:
        entries = self._states[saved.number].children if saved.number in self._states else {}
        return {key: self._tensors[each.data.key] for key, each in entries.items() if each.form == "leaf"}

    def _misshapen(self, own: _Parameter, saved: _Parameter) -> Iterator[str]:
        shapes = {saved.shape}
        if is_pytorchs(type(self._optimizer)):
            shapes |= {info.shape for key, info in self._infos(saved).items() if key in _ELEMENTWISE}
        for shape in () if own.shape is None else shapes - {None, own.shape}:
            yield f"has the parameter {own} of shape {own.shape}, but its state was saved for {shape}"

    def _positional_state(self) -> Iterator[str]:
        if all(own.number == saved.number for own, saved in self._pairs.items()):
            return
        others = [each for key, each in self._stored.children.items() if key not in ("state", "param_groups")]
        if class_name(self._optimizer) == "LBFGS" or any(each.children for each in others):
            yield "has its parameters in another order, which a part of its state cannot follow"

    def entries(self) -> Iterator[ParameterState]:
        for own, saved in self._pairs.items():
            if saved.number in self._states and not zero.is_elsewhere(self._optimizer, own.tensor):
                yield ParameterState(own.number, saved.number, self._changed_dtypes(own, saved), own.tensor)
        for number in self._states.keys() - {each.number for each in self._saved}:
            yield ParameterState(number, number, {})  # which belongs to no parameter

    def _changed_dtypes(self, own: _Parameter, saved: _Parameter) -> dict[Any, DType]:
        earlier = self._tensors[own.key].dtype if own.key and saved.dtype is None else saved.dtype
        if own.dtype is None or (earlier is not None and earlier == own.dtype):
            return {}
        infos = {key: info for key, info in self._infos(saved).items() if key != "step"}
        if earlier is None:
            following = infos.keys() & _ELEMENTWISE if is_pytorchs(type(self._optimizer)) else set()
        else:  # a scalar beside a larger parameter is a counter
            following = {key for key, x in infos.items() if x.dtype == earlier and (x.shape or not own.shape)}
        return dict.fromkeys(following, own.dtype)

    def state_dict(self, entries: Mapping[Any, Any]) -> dict[str, Any]:
        """In the live optimizer's order. What the step has nothing for keeps its state and settings."""
        unpaired = {each.number for each in self._live if each not in self._pairs}
        kept = {number: each for number, each in self._current["state"].items() if number in unpaired}
        groups = [
            own
            if source is None
            else _settings(self._saved_groups[source]) | {key: own[key] for key in _MEMBERS if key in own}
            for own, source in zip(self._current["param_groups"], self._sources, strict=True)
        ]
        return {"state": {**entries, **kept}, "param_groups": groups}

    def is_scheduled_by(self, scheduler: Any) -> bool:
        optimizers = [getattr(scheduler, "optimizer", None), *getattr(scheduler, "optimizers", ())]
        return any(unwrapped(each) is self._optimizer for each in optimizers)

    def has_moved_groups(self) -> bool:
        return self._sources != list(range(len(self._saved_groups)))

    def regrouped(self, saved: Any, current: Any) -> Any:
        """A scheduler's saved state, with what it has for each group in the live optimizer's order."""
        state = dict(saved)
        for key, items in saved.items():
            if key == "_schedulers":
                state[key] = [self.regrouped(*pair) for pair in zip(items, current[key], strict=True)]
            elif (
                isinstance(items, list) and len(items) == len(self._saved_groups) and key not in _NOT_BY_GROUP
            ):
                if key not in _BY_GROUP and not all(are_equal(each, items[0]) for each in items):
                    raise ValueError(
                        f"its optimizer's groups have moved, and {key!r} may have to follow them"
                    )
                sources = enumerate(self._sources) if key in _BY_GROUP else ()
                state[key] = [current[key][at] if old is None else items[old] for at, old in sources] or items
        return state


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


@functools.cache
def _settings_of_pytorch() -> set[str]:
    kinds = filter(is_pytorchs, sys.modules["torch"].optim.Optimizer.__subclasses__())
    return {name for kind in kinds for name in inspect.signature(kind).parameters}


def _by_name(live: list[_Parameter], saved: list[_Parameter]) -> dict[_Parameter, _Parameter] | None:
    """None unless names tell the parameters apart."""
    named = {each.name or each.stored_name: each for each in saved}
    if None in named or len(named) < len(saved):
        return None
    for names in [each.stored_name for each in live], [each.name for each in live]:
        if len(names) == len(named) and set(names) == named.keys():
            return {own: named[name] for own, name in zip(live, names, strict=True)}
    if all(each.name for each in (*live, *saved)) and len(set(names)) == len(live):
        return {own: named[own.name] for own in live if own.name in named}
    return None


def _group_order(own: Sequence[Mapping[str, Any]], saved: Sequence[Mapping[str, Any]]) -> list[int]:
    """The live position of each saved group: its own, unless a setting tells all the groups apart."""
    for setting in _IDENTIFYING:
        marks, saved_marks = ([str(group.get(setting)) for group in groups] for groups in (own, saved))
        if len(set(marks)) == len(marks) and sorted(marks) == sorted(saved_marks):
            return [marks.index(mark) for mark in saved_marks]
    return list(range(len(saved)))


def _in_stored_order(live: list[_Parameter]) -> list[_Parameter]:
    """With each module's parameters in a group in the order that the step has them, if that has changed."""
    ordered, runs = list(live), dict[IndexPath, list[tuple[int, _Place]]]()
    for at, each in enumerate(live):
        if each.place and each.key:
            runs.setdefault(each.place.path[:-1], []).append((at, each.place))
    for run in runs.values():
        now = sorted(run, key=lambda each: each[1].rank)
        then = sorted(run, key=lambda each: each[1].stored_rank)
        for (at, _), (earlier, _) in zip(now, then, strict=True):
            ordered[at] = live[earlier]
    return ordered
