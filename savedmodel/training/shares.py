"""Hides from one rank the entries of a step that are other ranks' to restore, as in pipeline stages."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from savedmodel.training.optimizers import has_usual_layout
from savedmodel.training.ranks import Job
from savedmodel.training.trees import StateNode, is_plain, is_torch_module

Keys: TypeAlias = dict[str, "Keys"]
"""The keys of nested mappings."""


class Share(NamedTuple):
    """A rank's part in a restore."""

    job: Job
    elsewhere: Keys  # the paths to the entries that only other ranks' states have


def keys_of(live: StateNode) -> Keys:
    """Down to the values that come back whole, such as an optimizer's state."""
    if live.form != "dict" or (live.stateful and not is_torch_module(live.held)):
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


def hide_others(
    stored: StateNode, live: StateNode | None, elsewhere: Keys, *, and_variants: bool
) -> set[str]:
    """Remove what `live` lacks, if another rank wants it or saved it. Returns those tensors' keys."""
    kept, hidden = {}, set[str]()
    if stored.record and stored.record.get("is_divided"):
        return hidden
    for key, child in stored.children.items():
        own = live.children.get(key) if live else None
        is_others = child.is_foreign or str(key) in elsewhere or (and_variants and child.form == "ranks")
        if is_others and not own and stored.form == "dict":
            hidden.update(node.data.key for node in child.nodes() if node.form == "leaf")
            continue
        kept[key] = child
        if child.children:
            hidden |= hide_others(child, own, elsewhere.get(str(key), {}), and_variants=and_variants)
    if len(kept) < len(stored.children):
        stored.children = kept
    return hidden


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
