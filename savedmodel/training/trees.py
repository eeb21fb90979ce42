"""A training state as a tree of nodes. Saving and resuming both see a state through `walk`."""

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from formats import dlpack
from formats.errors import LimitError
from formats.limits import MAX_NESTING
from restore.frameworks import is_jax
from savedmodel.core.module import Module
from savedmodel.core.variable import Variable
from savedmodel.training import tags, zero
from savedmodel.training.tags import Tag
from savedmodel.values.nest import unique
from savedmodel.values.object_graph import Label

Form: TypeAlias = Literal["leaf", "none", "list", "tuple", "dict", "ranks"]
"""Only a stored tree has "ranks": a value that differs between the ranks that saved it, none of them this."""

_PLAIN_LEAVES = frozenset([np.ndarray, int, float, bool, str, bytes])
_OWN_TYPES = (Module, Variable)
_NO_CHILDREN: Mapping[Any, "StateNode"] = MappingProxyType({})


class Stateful(NamedTuple):
    """An object that gives its state as data and takes it back: a model, an optimizer, a generator."""

    owner: Any
    get: Callable[[], Any]
    set: Callable[[Any], object]


class StateNode:
    """A value in a live state, or in a stored one. A stateful object stands for its state."""

    __slots__ = ("children", "data", "form", "is_held", "record", "stateful", "tag", "value", "variants")

    def __init__(
        self, form: Form, data: Any = None, children: Mapping[Any, "StateNode"] = _NO_CHILDREN, tag: Tag = ()
    ) -> None:
        self.form, self.children, self.tag = form, children, tag  # children are by key, field or position
        self.data = data
        """A leaf's array or scalar. In a stored tree, where to read that."""
        self.value = data
        """In a live tree, the value that `tag` and the data stand for."""
        self.stateful: Stateful | None = None
        self.record: Mapping[str, Any] | None = None
        """In a stored tree, what the save noted of a stateful object besides its state."""
        self.is_held: bool | None = None
        """In a stored tree, for an entry that only some ranks saved: whether this rank was among them."""
        self.variants: Sequence[StateNode] = ()
        """In a stored tree, each value that any rank saved here, if they differed."""

    @property
    def kind(self) -> str | None:
        return self.tag[0] if self.tag else None

    @property
    def held(self) -> Any:
        """What a live state holds here."""
        return self.stateful.owner if self.stateful else self.value

    def nodes(self) -> Iterator["StateNode"]:
        """Itself, and all below it."""
        pending = [self]
        for node in pending:
            yield node
            pending += node.children.values()

    def labels(self) -> Iterable[Label]:
        """Those of the edges to its children in an object graph."""
        if self.form != "dict":
            return self.children
        labels: dict[Label, None] = {}
        for key in self.children:
            label = str.__str__(key) if isinstance(key, str) and key.isprintable() else ascii(key)
            labels[label if label not in labels else unique(label, labels)] = None
        return labels

    def plain(self, items: list[Any]) -> Any:
        """The list, tuple or dict that has these items in its children's places."""
        if self.form == "dict":
            return dict(zip(self.children, items, strict=True))
        return {"list": items, "tuple": tuple(items), "none": None}[self.form]

    def with_items(self, items: dict[Any, Any]) -> Any:
        """Another container of a live one's type."""
        value = self.value
        if isinstance(value, dict):
            made = copy.copy(value)  # with its attributes, where a module keeps its layers' versions
            made.clear()
            for key, item in items.items():
                made[key] = item
            return made
        if self.kind in (tags.NAMED_TUPLE, tags.DATACLASS):
            return tags.join_own(self.tag[0], type(value), items)
        if self.form in ("list", "tuple"):
            return type(value)(items.values())
        return _flatten(value)[1].unflatten(items.values()) if is_jax_node(value) else items


def walk(value: Any, depth: int = 0) -> StateNode:
    """This copies no array, and checks no leaf."""
    if type(value) in _PLAIN_LEAVES or (dlpack.is_torch(value) and not tags.is_sparse(value)):
        return StateNode("leaf", value)
    if depth > MAX_NESTING:
        raise LimitError(f"the state contains itself, or nests deeper than the limit of {MAX_NESTING}.")
    if stateful := _as_stateful(value):
        value = stateful.get()
    tag, data = ((), value) if is_jax_node(value) else tags.split(value)
    form, items = _take_apart(data)
    children = {key: walk(item, depth + 1) for key, item in items.items()} if items else _NO_CHILDREN
    node = StateNode(form, data, children, tag)
    node.value, node.stateful = value, stateful
    return node


def _take_apart(data: Any) -> tuple[Form, Mapping[Any, Any] | None]:
    if isinstance(data, list | tuple):
        return "list" if isinstance(data, list) else "tuple", dict(enumerate(data))
    if is_jax_node(data):
        return "dict", _flatten(data)[0]
    if isinstance(data, Mapping):
        return "dict", data
    return "none" if data is None else "leaf", None


def is_jax_node(value: Any) -> bool:
    """Whether it is a container that only JAX can take apart, such as a Flax `TrainState`."""
    if "jax" not in sys.modules or value is None or isinstance(value, dict | list | tuple):
        return False
    return bool(sys.modules["jax"].tree_util.is_tree_node(type(value)))


def _flatten(node: Any) -> tuple[dict[Any, Any], Any]:
    """The children of a JAX node, and its structure."""
    trees = sys.modules["jax"].tree_util
    children, structure = trees.tree_flatten_with_path(node, is_leaf=lambda each: each is not node)
    by_key = {
        entry.key if isinstance(entry, trees.DictKey) else trees.keystr([entry], simple=True): child
        for (entry,), child in children
    }
    return by_key, structure


def has_variables(node: StateNode) -> bool:
    """Whether it is one of savedmodel's own modules or variables."""
    return isinstance(node.value, _OWN_TYPES)


def is_array(live: StateNode) -> bool:
    """Whether it gives the dtype and the shape of what is to take its place."""
    if live.form != "leaf" or live.tag or live.stateful:
        return False
    if isinstance(live.value, np.ndarray):
        return live.value.dtype.kind not in "OSUT"
    return dlpack.is_torch(live.value) or is_jax(live.value)


def is_plain(live: StateNode) -> bool:
    """Whether it holds no array and no object to restore. A deque's items do not count."""
    if live.stateful or is_array(live) or has_variables(live):
        return False
    return isinstance(live.value, deque) or all(map(is_plain, live.children.values()))


def has_only_variables(live: StateNode) -> bool:
    """Whether it is one of those, or a container of nothing else."""
    is_container = bool(live.children) and not live.stateful
    return has_variables(live) or (is_container and all(map(has_only_variables, live.children.values())))


def variables_in(live: StateNode) -> dict[str, Any]:
    """Our own modules and variables, in nested dicts that give each its path in the object graph."""
    if not any(each.children or has_variables(each) for each in live.children.values()):
        return {}
    labelled = zip(map(str, live.labels()), live.children.values(), strict=True)
    found = {label: child.value if has_variables(child) else variables_in(child) for label, child in labelled}
    return {label: each for label, each in found.items() if not isinstance(each, dict) or each}


def is_torch_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _as_stateful(value: Any) -> Stateful | None:
    if isinstance(value, type):
        return None
    if callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None)):
        if zero.local_optimizer(value):
            return Stateful(value, lambda: zero.own_state(value), value.load_state_dict)
        get = (lambda: _module_state(value)) if is_torch_module(value) else value.state_dict
        return Stateful(value, get, value.load_state_dict)
    if isinstance(value, random.Random):
        return Stateful(value, value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Stateful(value, lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, np.random.RandomState):
        return Stateful(value, lambda: value.get_state(legacy=False), value.set_state)
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Generator):
        return Stateful(value, value.get_state, value.set_state)
    return None


def _module_state(module: Any) -> dict[str, Any]:
    """Under the names that it has when nothing wraps it or its parts."""
    from savedmodel.torch.names import plain_names

    state = module.state_dict()
    return dict(zip(plain_names(module, list(state)), state.values(), strict=True))


def are_equal(first: Any, second: Any) -> bool:
    """False too for values whose `==` gives no answer, as that of arrays does not."""
    try:
        return bool(first == second)
    except (RuntimeError, ValueError):
        return False
