"""Takes apart one level of a pytree: a mapping, a sequence, or a class that is registered with JAX."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Container(NamedTuple):
    children: Mapping[Any, Any]  # by key, field or position
    rebuild: Callable[[list[Any]], Any]
    """Makes another of the same type, from children in the same order."""


def as_container(value: Any) -> Container | None:
    """None for a leaf."""
    if isinstance(value, list | tuple):
        return Container(dict(enumerate(value)), getattr(value, "_make", type(value)))
    if isinstance(value, dict):
        return Container(value, lambda children: _dict_like(value, children))
    if "jax" in sys.modules and sys.modules["jax"].tree_util.is_tree_node(type(value)) and value is not None:
        return _jax_node(value)
    if isinstance(value, Mapping):
        return Container(value, lambda children: dict(zip(value, children, strict=True)))
    return None


def _dict_like(original: dict[Any, Any], children: list[Any]) -> dict[Any, Any]:
    rebuilt = copy.copy(original)
    for key, child in zip(original, children, strict=True):
        rebuilt[key] = child
    return rebuilt


def _jax_node(node: Any) -> Container:
    trees = sys.modules["jax"].tree_util
    children, structure = trees.tree_flatten_with_path(node, is_leaf=lambda each: each is not node)
    by_key = {
        entry.key if isinstance(entry, trees.DictKey) else trees.keystr([entry], simple=True): child
        for (entry,), child in children
    }
    return Container(by_key, structure.unflatten)
