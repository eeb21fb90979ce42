"""Reads a step back in the types of a template.

The step's tree and the template's are walked together, which lists the leaves for one `match`. Each pair of
nodes yields a function that later builds its value from the verified tensors.
"""

import functools
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from formats.codecs.bundle.names import OBJECT_GRAPH_KEY, decode_name
from formats.dtypes import DType, as_dtype, is_integer
from formats.errors import MismatchError, located
from restore.interface import (
    Catalogue,
    JaxForm,
    JaxSpec,
    Leaf,
    is_jax,
    match,
    plan,
    to_torch,
)
from savedmodel.checkpoints.stored import read_objects
from savedmodel.training import tags
from savedmodel.training.choices import Choices
from savedmodel.training.notes import StoredLeaf, read_state
from savedmodel.training.renaming import viewed
from savedmodel.training.trees import Node, is_array, is_jax_node, is_plain
from savedmodel.values.nest import IndexPath, dotted, unique

Build: TypeAlias = Callable[[], Any]


class Wanted:
    """The leaves of one match, and then their values."""

    def __init__(self) -> None:
        self.keys: dict[str, str] = {}  # the catalogue: the stored key for each name
        self.ignored: set[str] = set()
        self.problems: list[str] = []
        self._leaves: dict[Hashable, Leaf] = {}
        self._taken: set[str] = set()  # two paths can be spelled alike, but need two names
        self._values: dict[str, Any] = {}

    def name(self, path: IndexPath, key: str | None = None) -> str:
        """A new name, which the catalogue has if there is a `key`."""
        self._taken.add(name := unique(dotted(path), self._taken))
        if key:
            self.keys[name] = key
        return name

    def prefix(self, path: IndexPath, names: Collection[str]) -> str:
        """What makes these names below a path new ones."""
        prefix = dotted((*path, ""))
        while not self._taken.isdisjoint(new := [prefix + name for name in names]):
            prefix += "."
        self._taken.update(new)
        return prefix

    def add(self, name: str, tie: Hashable = None, **needs: Any) -> Build:
        """Names with one `tie` have one result."""
        if leaf := self._leaves.get(tie):
            self.ignored.add(name)
        return self.add_leaf(leaf or Leaf([name], made_from=[name], **needs), tie)

    def add_leaf(self, leaf: Leaf, tie: Hashable = None) -> Build:
        self._leaves[tie or leaf.names[0]] = leaf
        return functools.partial(self._values.__getitem__, leaf.names[0])  # a cycle would keep the values

    def read(self, catalogue: Catalogue, choices: Choices) -> None:
        view, leaves = catalogue.named(self.keys), list(self._leaves.values())
        found = match(view, leaves, choices.policy, ignored=self.ignored, problems=self.problems)
        with plan(found, choices.options).start() as tensors:
            self._values.update(tensors.result())


class Assembly:
    """Making one reads and verifies all that the template asks for, and changes nothing.

    With no template, tensors are NumPy arrays.
    """

    def __init__(self, catalogue: Catalogue, template: Node | None, choices: Choices) -> None:
        self._catalogue, self._choices, self._wanted = catalogue, choices, Wanted()
        self._has_template = template is not None
        examples = [(node.tag, node.value) for node in template.nodes() if node.tag] if template else ()
        self._types = tags.Types(examples, is_strict=self._has_template)
        with located(catalogue.path):
            objects = read_objects(catalogue.checkpoint, verify=choices.options.verify)
            stored, self._has_tags = read_state(objects, catalogue, self._types)
            self._build = self._plan(viewed(stored, choices.subtree, choices.rename, template), template)
        self._wanted.read(catalogue, choices)

    def build(self) -> Any:
        with located(self._catalogue.path):
            return self._build()

    def _plan(self, stored: Node, template: Node | None) -> Build:
        return self._fit(stored, template, ()) if template else self._as_saved(stored, None, ())

    def _misfit(self, path: IndexPath, problem: str) -> Build:
        self._wanted.problems.append(f"{describe(path)} {problem}")
        return lambda: None

    def _fit(self, stored: Node, live: Node, path: IndexPath) -> Build:
        """The value that takes the place of `live`."""
        if live.kind == tags.SPARSE:
            return self._sparse_tensor(stored, live, path)
        if is_array(live):
            if stored.form != "leaf" or stored.tag:
                return self._misfit(path, f"is an array, but was saved as {_kind_of(stored)}")
            return self._array(stored.data, live.value, path)
        if live.form == "leaf" and not (live.tag or stored.tag or live.stateful) and stored.children:
            return self._misfit(path, f"is one value, but was saved as {_kind_of(stored)}")
        if self._is_replaced(stored, live, path):
            return self._as_saved(stored, live, path)
        if stored.form in ("leaf", "none"):
            return self._misfit(path, f"is a container, but was saved as {_kind_of(stored)}")
        _align(stored, live)
        for key, child in stored.children.items():
            if key not in live.children:
                self._note_extra(child, (*path, key))
        builds = {
            key: self._fit(stored.children[key], child, (*path, key))
            if key in stored.children
            else self._keep(child, (*path, key))
            for key, child in live.children.items()
        }
        return lambda: live.with_items({key: build() for key, build in builds.items()})

    def _is_replaced(self, stored: Node, live: Node, path: IndexPath) -> bool:
        """Whether the saved value comes back whole, and not entry by entry into the template's structure."""
        if live.stateful or live.form in ("leaf", "none"):
            return True
        if live.kind in (tags.DATACLASS, tags.NAMED_TUPLE):  # which may hold one of several classes
            is_other = stored.kind == live.kind and stored.tag[2:] and stored.tag[2] != live.tag[2]
            return is_plain(live) and bool(
                stored.form == "none" or (is_other and self._types.find(stored.tag))
            )
        return bool(live.tag) and (live.form != "dict" or (bool(path) and is_plain(live)))

    def _keep(self, live: Node, path: IndexPath) -> Build:
        """For an entry that the step lacks."""
        self._wanted.add(self._wanted.name(path))
        return lambda: live.held

    def _note_extra(self, stored: Node, path: IndexPath) -> None:
        """An entry that holds no tensor, such as None, stands in the catalogue for the object graph."""
        keys = (node.data.key for node in stored.nodes() if node.form == "leaf")
        self._wanted.name(path, next(keys, OBJECT_GRAPH_KEY))

    def _array(self, stored: StoredLeaf, like: Any, path: IndexPath) -> Build:
        if is_jax(like):
            return self._jax_array(stored, JaxSpec.of(like), path)
        read = self._read(stored, path, as_dtype(like.dtype), tuple(like.shape))
        if isinstance(like, np.ndarray):
            return read
        return lambda: to_torch(read(), None if like.is_meta else like.device)

    def _jax_array(self, stored: StoredLeaf, spec: JaxSpec, path: IndexPath) -> Build:
        if stored.library == "jax":  # the template may not know that a value has lost its weak type
            spec = spec._replace(form=spec.form._replace(is_weak=JaxForm(*stored.details).is_weak))
        # Never tied, since JAX refuses to be donated one buffer twice.
        read = self._read(stored, path, spec.dtype, spec.shape, tie=object(), boxes=spec.boxes)
        return lambda: spec.make(read())

    def _sparse_tensor(self, stored: Node, live: Node, path: IndexPath) -> Build:
        if list(stored.tag[:3]) != list(live.tag[:3]):
            kinds = (f"{_kind_of(each)} {list(each.tag[1:3]) or ''}".strip() for each in (live, stored))
            return self._misfit(path, ", but was saved as ".join(kinds).join(["is ", ""]))
        build = self._as_saved(stored, None, path, {"values": as_dtype(live.value.dtype)})
        return lambda: build().to(live.value.device)

    def _read(
        self, stored: StoredLeaf, path: IndexPath, dtype: DType | None = None, shape: Any = None, **needs: Any
    ) -> Build:
        """Tensors that were saved tied share one read, and so are tied again."""
        if stored.form == "python" and dtype is not None:  # a Python number has no precision to keep
            saved = self._catalogue[stored.key].type
            needs["declared"] = (
                saved if dtype.kind != "b" and is_integer(saved.dtype) == is_integer(dtype) else None
            )
        needs.setdefault("tie", (stored.key, dtype, shape))
        return self._wanted.add(self._wanted.name(path, stored.key), dtype=dtype, shape=shape, **needs)

    def _as_saved(
        self, stored: Node, live: Node | None, path: IndexPath, dtypes: Mapping[Any, DType] | None = None
    ) -> Build:
        """The saved value. `live` only lends it classes. `dtypes` are for tensors among its children."""
        if stored.form == "leaf":
            plain = self._saved_leaf(stored.data, path)
        else:
            others = live.children if live else {}
            builds = [
                self._saved_leaf(child.data, (*path, key), dtypes[key])
                if dtypes and key in dtypes
                else self._as_saved(child, others.get(key), (*path, key))
                for key, child in stored.children.items()
            ]
            plain = lambda: stored.plain([build() for build in builds])  # noqa: E731
        if not (stored.tag or (live and (live.tag or live.form == "dict"))):
            return plain
        return functools.partial(_typed, self._types, self._has_tags, stored, live, path, plain)

    def _saved_leaf(self, stored: StoredLeaf, path: IndexPath, dtype: DType | None = None) -> Build:
        library = stored.library if self._has_template else None
        if library == "jax":
            saved = self._catalogue[stored.key]
            return self._jax_array(
                stored, JaxSpec(saved.type.dtype, saved.shape, JaxForm(*stored.details)), path
            )
        read = self._read(stored, path, dtype)
        return lambda: to_torch(read()) if library == "torch" else stored.value(read())


def describe(path: IndexPath) -> str:
    return repr(dotted(path)) if path else "the state"


def _kind_of(node: Node) -> str:
    return "None" if node.form == "none" else f"a {node.kind or node.form}".replace("a leaf", "one value")


def _align(stored: Node, live: Node) -> None:
    """Give a stored tuple the fields of a live named tuple, or the other way round."""
    if tags.NAMED_TUPLE in (stored.kind, live.kind) and {stored.form, live.form} in (
        {"dict", "tuple"},
        {"dict", "list"},
    ):
        keys = [*live.children, *range(len(live.children), len(stored.children))]
        stored.children = dict(zip(keys, stored.children.values(), strict=False))


def _typed(
    types: tags.Types, has_tags: bool, stored: Node, live: Node | None, path: IndexPath, plain: Build
) -> Any:
    data = plain()
    try:
        if live and stored.form == live.form == "dict" and _has_type_of(stored, live):
            return live.with_items(data)
        if stored.tag:
            return types.join(stored.tag, data)
        return data if has_tags or not live or data is None else _untagged_like(live, data)
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        MismatchError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        reason = error.message if isinstance(error, MismatchError) else f"{error!r}."
        raise MismatchError(f"{describe(path)} cannot be made again: {reason}") from error


def _has_type_of(stored: Node, live: Node) -> bool:
    """For mappings and records. One of a class that has no tag was saved as a dict."""
    if stored.kind in (tags.DATACLASS, tags.NAMED_TUPLE):
        return stored.kind == live.kind and list(stored.tag[2:]) in ([], [live.tag[2]])
    if isinstance(live.value, dict):
        return not stored.tag or list(stored.tag) == list(live.tag)
    return is_jax_node(live.value) and list(stored.children) == list(live.children)


def _untagged_like(live: Node, data: Any) -> Any:
    """What a note without tags has made of a value like the live one, in that one's type again."""
    value = live.value
    if isinstance(value, deque) and isinstance(data, np.ndarray):
        items = data.tolist() if data.ndim == 1 else list(data)
        if data.dtype == object and not (value and isinstance(value[0], bytes)):
            items = list(map(decode_name, items))
        return deque(items, value.maxlen)
    if live.kind == tags.NAMED_TUPLE and isinstance(data, tuple | list):
        return live.with_items(dict(zip(live.children, data, strict=True)))
    return type(value)(data) if live.kind in (tags.ENUM, "torch.Size") else data
