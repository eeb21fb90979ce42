"""Nested mappings, pytrees and stateful objects as object-based checkpoints, and back.

The object graph gives TensorFlow the edges. What it cannot say (a tuple, a key that is no string, a Python
number) is in a note: a field that follows the graph in the same tensor, and that other readers skip.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from formats import dlpack, dtypes
from formats.codecs.bundle.names import decode_name
from formats.dtypes import OBJECT, Array
from formats.errors import CorruptCheckpointError, LimitError, UnsupportedError
from formats.limits import MAX_NESTING
from formats.protos.schema import define
from formats.writing import as_saved
from restore.interface import JaxForm, TorchDevices, copy_from_jax, is_jax, memory_identity
from savedmodel.checkpoints.stored import StoredObjects, is_bookkeeping
from savedmodel.training.containers import as_container
from savedmodel.training.stateful import state_of
from savedmodel.values.nest import dotted, unique
from savedmodel.values.object_graph import ObjectGraph

_Note = define("structure_note", {"StructureNote": [("json", 50_001, "string")]})["StructureNote"]
_NOTE_VERSION = 1
_ANY_ROOT_VERSION = 2  # a reader of version 1 would take any root for a mapping


def _texts(array: Array) -> Array:
    return np.array([decode_name(item) for item in array.flat], object).reshape(array.shape)


_LEAVES: dict[str, Callable[[Array], Any]] = {
    "array": lambda array: array,
    "scalar": lambda array: array[()],
    "python": lambda array: array.item(),
    "long": lambda array: int(array.item(), 16),
    "str": lambda array: decode_name(array.item()),
    "array of str": _texts,
    "array of U": lambda array: _texts(array).astype(str),
    "array of T": lambda array: _texts(array).astype("T"),
    "array of S": lambda array: array.astype(bytes),
}


@dataclass(frozen=True)
class Leaf:
    """A saved value that has yet to be read."""

    key: str
    form: str = "array"
    library: str | None = None  # "torch" or "jax"
    details: tuple[Any, ...] = ()  # a `JaxForm`

    def value(self, array: Array) -> Any:
        with _reading_note():
            return _LEAVES[self.form](array)


class Flat:
    """A tree's structure, and its leaves. A stateful object stands for its state."""

    def __init__(self, root: Any) -> None:
        self.graph = ObjectGraph()
        self.leaves: dict[int, Any] = {}  # by node; the caller's own objects, until `copy_leaves`
        self.forms: list[Any] = []  # by node: a name, or for a mapping the list of its keys
        self.libraries: dict[int, list[Any]] = {}  # by node: a `Leaf`'s library and details
        self.ties: dict[int, int] = {}  # from a node to the earlier one whose tensor it shares
        self.has_objects = False
        self._fields: dict[int, tuple[str, ...]] = {}  # of named tuples
        self._add(root, 0)
        if any(map(is_jax, self.leaves.values())):  # JAX's paths have a named tuple's fields, not positions
            for node, fields in self._fields.items():
                self.graph.children[node] = dict(zip(fields, self.graph.children[node].values(), strict=True))

    def _add(self, value: Any, depth: int) -> int:
        if depth > MAX_NESTING:
            raise LimitError(f"the mapping contains itself, or nests deeper than the limit of {MAX_NESTING}.")
        node = self.graph.add("object")
        edges = self.graph.children[node]
        if state := state_of(value):
            self.has_objects, value = True, state.get()
        if value is None:
            self.forms.append("none")
        elif isinstance(value, list | tuple):
            self.forms.append("list" if isinstance(value, list) else "tuple")
            if hasattr(value, "_fields"):
                self._fields[node] = value._fields
            for position, item in enumerate(value):
                edges[position] = self._add(item, depth + 1)
        elif type(value) is not np.ndarray and (container := as_container(value)):
            self.forms.append([key if type(key) is str else _encode_key(key) for key in container.children])
            for key, item in container.children.items():
                label = unique(key if isinstance(key, str) and key.isprintable() else ascii(key), edges)
                edges[label] = self._add(item, depth + 1)
        else:
            self.forms.append(None)
            self.leaves[node] = value
        return node

    def copy_leaves(self) -> None:
        """Replace each with an array of our own. Of tied tensors, only the first stays a leaf."""
        devices, firsts, copies = TorchDevices(), dict[Hashable, int](), {}
        for node, value in self.leaves.items():
            try:
                if type(value) is np.ndarray or not (dlpack.is_torch(value) or is_jax(value)):
                    self.forms[node], copies[node] = encode_leaf(value)
                    continue
                with _copying(value):
                    library, identity, copy = _describe_tensor(value, devices)
                    self.forms[node], self.libraries[node] = "array", library
                    if (first := firsts.setdefault(identity, node)) == node:
                        copies[node] = copy(value)
                        dtypes.stored_type_of(copies[node].dtype)
                    else:
                        self.ties[node] = first
            except UnsupportedError as error:
                error.tensor = dotted(self.graph.paths[node])
                raise
        self.leaves = copies

    def note(self) -> bytes:
        version = _NOTE_VERSION if isinstance(self.forms[0], list) else _ANY_ROOT_VERSION
        libraries = {"libraries": self.libraries} if self.libraries else {}
        return encode_note(version, forms=self.forms, **libraries)


def _describe_tensor(
    tensor: Any, devices: TorchDevices
) -> tuple[list[Any], Hashable, Callable[[Any], Array]]:
    """Its library's entry in the note, what it has in common with those tied to it, and what copies it."""
    if dlpack.is_torch(tensor):
        return ["torch"], memory_identity(tensor), devices.copy_to_host
    return ["jax", *JaxForm.of(tensor)], id(tensor), copy_from_jax


@contextlib.contextmanager
def _copying(tensor: Any) -> Iterator[None]:
    try:
        yield
    except (BufferError, RuntimeError, TypeError) as error:
        raise UnsupportedError(f"this {type(tensor).__name__} cannot be saved: {error}") from None


def encode_note(version: int = _NOTE_VERSION, **fields: Any) -> bytes:
    """`forms` describes every node. Beside modules, `leaves` has the form of each other leaf, by key."""
    return bytes(_Note(json=json.dumps({"version": version, **fields})).SerializeToString())


def encode_leaf(value: Any) -> tuple[str, Array]:
    """Its form, and a copy of it as an array."""
    if type(value) is np.ndarray and value.dtype.kind != "O" and dtypes.find_stored_type(value.dtype):
        return "array", value.copy()  # the usual case, and the caller is waiting
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:  # such as a generator's state
        return "long", dtypes.as_tensor(hex(value))
    array = as_saved(value)
    dtypes.stored_type_of(array.dtype)
    return _form(value, array), np.array(array, order="C")


def _form(value: Any, array: Array) -> str:
    if isinstance(value, str):
        return "str"
    if isinstance(value, np.generic):
        return "scalar"
    if isinstance(value, int | float | complex | bytes):
        return "python"
    if array.dtype != OBJECT or not isinstance(value, np.ndarray):
        return "array"
    if value.dtype != OBJECT:
        return f"array of {value.dtype.kind}"
    return "array of str" if value.size and all(isinstance(item, str) for item in value.flat) else "array"


def _encode_key(key: Any) -> Any:
    key = key.item() if isinstance(key, np.generic) else key
    if isinstance(key, tuple):
        return [_encode_key(part) for part in key]
    if isinstance(key, bytes):
        return {"bytes": key.hex()}
    if key is None or isinstance(key, str | int | float):
        return key
    raise UnsupportedError(f"the key {key!r} cannot be saved. Use strings, numbers, or tuples of them.")


def _decode_key(key: Any) -> Any:
    if isinstance(key, list):
        return tuple(map(_decode_key, key))
    return bytes.fromhex(key["bytes"]) if isinstance(key, dict) else key


def rebuild(objects: StoredObjects | None, arrays: Mapping[str, Array]) -> Any:
    """The mapping that was saved. Any other checkpoint gives its tensors by object path, or else by name."""
    return _build(objects, arrays, lambda leaf: leaf.value(arrays[leaf.key]))


def outline(objects: StoredObjects | None, keys: Collection[str]) -> Any:
    """What `rebuild` gives, but with a `Leaf` for each value."""
    return _build(objects, keys, lambda leaf: leaf)


def _build(objects: StoredObjects | None, keys: Collection[str], make: Callable[[Leaf], Any]) -> Any:
    if objects is None:
        return {key: make(Leaf(key)) for key in keys}
    text = _Note.FromString(objects.encoded).json
    with _reading_note():
        note: Any = json.loads(text) if text else {"version": _NOTE_VERSION, "leaves": {}}
        if note["version"] in (_NOTE_VERSION, _ANY_ROOT_VERSION):
            if "forms" in note:
                return _from_forms(objects, note, make)
            forms = dict.fromkeys(keys, "array") | note["leaves"]
            return _by_paths(objects, {key: make(Leaf(key, form)) for key, form in forms.items()})
    raise UnsupportedError("a later release saved this mapping. Load it with that.")


@contextlib.contextmanager
def _reading_note() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CorruptCheckpointError("the description of the mapping is damaged.") from None


def _from_forms(objects: StoredObjects, note: Mapping[str, Any], make: Callable[[Leaf], Any]) -> Any:
    forms, libraries, built = note["forms"], note.get("libraries", {}), dict[int, Any]()
    for node, form in reversed(list(enumerate(forms))):  # children come after their parent
        # A child with no form is the save counter.
        items = [built.pop(child) for child in objects.graph.children[node].values() if child < len(forms)]
        if isinstance(form, list):
            built[node] = dict(zip(map(_decode_key, form), items, strict=True))
        elif form in _LEAVES:
            library, *details = libraries.get(str(node), [None])
            built[node] = make(Leaf(objects.keys[node], form, library, tuple(details)))
        else:
            built[node] = {"list": items, "tuple": tuple(items), "none": None}[form]
    return dict(built[0]) if note["version"] == _NOTE_VERSION else built[0]


def _by_paths(objects: StoredObjects, arrays: Mapping[str, Any]) -> dict[Any, Any]:
    """What has no place among the objects, such as a table or an optimizer's slot, keeps its key."""
    root: dict[Any, Any] = {}
    left = {key: array for key, array in arrays.items() if not is_bookkeeping(key)}
    for node, path in objects.graph.paths.items():
        if path and objects.keys.get(node) in left:
            holder: Any = root
            for label in path[:-1]:
                holder = holder.setdefault(label, {}) if isinstance(holder, dict) else None
            if isinstance(holder, dict):
                holder[path[-1]] = left.pop(objects.keys[node])
    return {label: _with_lists(item) for label, item in root.items()} | left


def _with_lists(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    if item.keys() == set(map(str, range(len(item)))):
        return [_with_lists(item[str(position)]) for position in range(len(item))]
    return {label: _with_lists(each) for label, each in item.items()}
