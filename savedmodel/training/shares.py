"""Hides from one rank the entries of a step that are other ranks' to restore, as in pipeline stages."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from formats.errors import MismatchError
from savedmodel.training.optimizers import has_usual_layout, unwrapped
from savedmodel.training.ranks import Job
from savedmodel.training.trees import StateNode, is_plain, is_torch_module
from savedmodel.values.nest import IndexPath, dotted

Keys: TypeAlias = dict[str, "Keys"]
"""The keys of nested mappings."""


class Share(NamedTuple):
    """A rank's part in a restore."""

    job: Job
    elsewhere: Keys  # the paths to the entries that only other ranks' states have


def keys_of(live: StateNode) -> Keys:
    """Down to plain values and optimizers."""
    if live.form != "dict" or unwrapped(live.held):
        return {}
    return {
        str(key): keys_of(child) if child.children and not is_plain(child) else {}
        for key, child in live.children.items()
    }


def keys_elsewhere(all_keys: Sequence[Keys]) -> list[Keys]:
    """For each rank."""
    if all(keys == all_keys[0] for keys in all_keys):
        return [{} for _ in all_keys]
    union: Keys = {}
    for keys in all_keys:
        _unite(union, keys)
    return [_difference(union, keys) for keys in all_keys]


def _unite(union: Keys, keys: Keys) -> None:
    for key, below in keys.items():
        _unite(union.setdefault(key, {}), below)


def _difference(union: Keys, keys: Keys) -> Keys:
    found = {key: _difference(below, keys[key]) if key in keys else {} for key, below in union.items()}
    return {key: below for key, below in found.items() if below or key not in keys}


class Hiding:
    """Removes from a stored tree what is not this rank's. `keys` are those of the removed tensors."""

    def __init__(self, job: Job, saved_ranks: int, *, hides_variants: bool) -> None:
        self.keys: set[str] = set()
        self._is_resized, self._is_alone = saved_ranks != job.size, job.size == 1
        self._hides_variants = hides_variants

    def by_entry(self, stored: StateNode, live: StateNode | None, elsewhere: Keys, path: IndexPath) -> None:
        """An entry goes to the ranks that have it now. One that none has stays with those that saved it."""
        if stored.record and stored.record.get("is_divided"):
            return
        if live and live.stateful and not is_torch_module(live.held):
            is_resized_optimizer = stored.record and self._is_resized  # whose state follows its parameters
            if stored.record is not None and not is_resized_optimizer:
                self._as_saved(stored, live, elsewhere, path)
                return
            elsewhere = {}
        for key, child in list(stored.children.items()):
            own = live.children.get(key) if live else None
            is_others = (child.is_held is False and not self._is_resized) or str(key) in elsewhere
            is_others |= self._hides_variants and child.form == "ranks"
            if is_others and not own and stored.form == "dict":
                self._hide(stored, key)
            elif child.children:
                self.by_entry(child, own, elsewhere.get(str(key), {}), (*path, key))
                if own and not stored.record and is_plain(own):  # it comes back whole, as in an object
                    self._as_saved(child, own, {}, (*path, key))

    def _as_saved(self, stored: StateNode, live: StateNode | None, elsewhere: Keys, path: IndexPath) -> None:
        """A rank gets back just the entries that it saved. Another's may be another loader's samples."""
        present = live.children if live else {}
        partial = [key for key, child in stored.children.items() if child.is_held is not None]
        if self._is_resized and partial and not (self._is_alone and present.keys() >= set(partial)):
            stored.form, stored.children = "ranks", {}
        for key, child in list(stored.children.items()):
            own, others = present.get(key), elsewhere.get(str(key), {})
            if child.is_held is False and not self._is_resized:
                self._hide(stored, key)
            elif child.is_held and not own and str(key) in elsewhere and _has_torch_tensors(child):
                raise MismatchError(
                    f"{dotted((*path, key))!r} has moved to another rank, inside an object that we cannot "
                    "divide anew. Put modules and optimizers into the state themselves."
                )
            elif own and (child.record or is_torch_module(own.held)):
                self.by_entry(child, own, others, (*path, key))
            elif child.children:
                self._as_saved(child, own, others, (*path, key))

    def _hide(self, stored: StateNode, key: Any) -> None:
        assert isinstance(stored.children, dict)
        self.keys.update(node.data.key for node in stored.children.pop(key).nodes() if node.form == "leaf")


def _has_torch_tensors(stored: StateNode) -> bool:
    return any(node.form == "leaf" and node.data.library == "torch" for node in stored.nodes())


def stages_of(optimizer: StateNode) -> Sequence[StateNode]:
    """The optimizers that ranks saved in this place, if their parameters are the step's, and all differ."""
    stages = optimizer.variants
    if not all(each.record and has_usual_layout(each) for each in stages):
        return ()
    keys = [key for each in stages for key in parameter_keys(each)]
    kinds = {(each.record or {})["optimizer"] for each in stages}
    return stages if len(kinds) == 1 and all(keys) and len(set(keys)) == len(keys) else ()


def parameter_keys(optimizer: StateNode) -> list[str]:
    return [key for key, _, _ in (optimizer.record or {}).get("parameters", ())]


def join_stages(stages: Sequence[StateNode], groups: Sequence[Any]) -> tuple[StateNode, list[Any]]:
    """As one optimizer and its groups, where a parameter's number is paired with its stage's."""
    states = {
        (at, number) if isinstance(number, int) else number: state
        for at, each in enumerate(stages)
        for number, state in each.children["state"].children.items()
    }
    joined = StateNode("dict", children={**stages[0].children, "state": StateNode("dict", children=states)})
    records = [each.record or {} for each in stages]
    joined.record = {**records[0], "parameters": [x for each in records for x in each["parameters"]]}
    return joined, [
        group | {"params": [(at, number) for number in group["params"]]}
        for at, own in enumerate(groups)
        for group in own
    ]
