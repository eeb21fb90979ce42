"""Hides from one rank the entries of a step that are other ranks' to restore, as in pipeline stages."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from formats.errors import MismatchError
from formats.interface import BATCH_STATISTICS
from restore.interface import Catalogue
from savedmodel.training.optimizers import has_usual_layout, unwrapped
from savedmodel.training.ranks import Job
from savedmodel.training.trees import StateNode, is_plain, is_torch_module
from savedmodel.values.nest import IndexPath, dotted

Keys: TypeAlias = dict[str, "Keys"]
"""The keys of nested mappings."""
_Entries: TypeAlias = Mapping[Any, StateNode]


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

    def __init__(self, catalogue: Catalogue, job: Job, saved_ranks: int, *, hides_variants: bool) -> None:
        self.keys: set[str] = set()
        self._is_resized, self._is_alone = saved_ranks != job.size, job.size == 1
        self._catalogue, self._hides_variants = catalogue, hides_variants

    def by_entry(self, stored: StateNode, live: StateNode | None, elsewhere: Keys, path: IndexPath) -> None:
        """An entry goes to the ranks that have it now. One that none has stays with those that saved it."""
        if stored.record and stored.record.get("is_divided"):
            return
        if live and live.stateful and not is_torch_module(live.held):
            if stored.record == {}:
                self._in_object(stored, live, elsewhere, path)
                return
            if stored.record and not self._is_resized:  # an optimizer, whose parameter may have had no state
                for node in stored.nodes():
                    self._hide_foreign(node)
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
                    self._in_object(child, own, {}, (*path, key))

    def _in_object(self, stored: StateNode, live: StateNode | None, elsewhere: Keys, path: IndexPath) -> None:
        """For a value that comes back whole. Weights go by key, as stages need, and data stays its rank's."""
        present = live.children if live else {}
        if partial := {key: child for key, child in stored.children.items() if child.is_held is not None}:
            has_weights = any(map(self._has_weights, partial.values()))
            if has_weights and (self._is_resized or not _has_variants(stored)):
                self._by_key(stored, partial, present, elsewhere)
            elif not self._is_resized:
                if has_weights:
                    _check_none_gained(partial, present, path)
                self._hide_foreign(stored)
            elif not (self._is_alone and present.keys() >= partial.keys()):
                _mark_as_differing(stored)
        for key, child in stored.children.items():
            own, others = present.get(key), elsewhere.get(str(key), {})
            if own and (child.record or is_torch_module(own.held)):
                self.by_entry(child, own, others, (*path, key))
            elif child.children:
                self._in_object(child, own, others, (*path, key))

    def _by_key(self, stored: StateNode, partial: _Entries, present: _Entries, elsewhere: Keys) -> None:
        for key, child in partial.items():
            if key in present:
                continue
            if str(key) in elsewhere or not (child.is_held or self._is_resized):
                self._hide(stored, key)
            elif self._is_resized:  # no rank has it now
                _mark_as_differing(child if present else stored)

    def _has_weights(self, stored: StateNode) -> bool:
        if stored.form == "leaf":
            return bool(stored.data.library) and self._catalogue[stored.data.key].type.is_floating
        return any(map(self._has_weights, stored.children.values() or stored.variants[:1]))

    def _hide_foreign(self, stored: StateNode) -> None:
        for key in [key for key, child in stored.children.items() if child.is_held is False]:
            self._hide(stored, key)

    def _hide(self, stored: StateNode, key: Any) -> None:
        if isinstance(stored.children, dict) and (child := stored.children.pop(key, None)):
            self.keys.update(node.data.key for node in child.nodes() if node.form == "leaf")


def _check_none_gained(partial: _Entries, present: _Entries, path: IndexPath) -> None:
    """Such an entry may be a stage that has moved here, or data that this rank had used up."""
    for key, child in partial.items():
        if key in present and not child.is_held:
            raise MismatchError(
                f"only other ranks saved {dotted((*path, key))!r}, beside values that are each rank's own. "
                "Put modules and optimizers into the state themselves, or first remove that entry."
            )


def _mark_as_differing(stored: StateNode) -> None:
    stored.form, stored.children = "ranks", {}


def _has_variants(stored: StateNode) -> bool:
    """Whether one key means something else on another rank."""
    return any(
        child.variants and not str(key).endswith(BATCH_STATISTICS)
        for node in stored.nodes()
        for key, child in node.children.items()
    )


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
