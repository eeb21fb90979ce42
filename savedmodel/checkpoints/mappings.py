"""Nested mappings of arrays as object-based checkpoints, and back.

The object graph gives TensorFlow the edges. What it cannot say (a tuple, a key that is no string, a Python
number) is in a note: a field that follows the graph in the same tensor, and that other readers skip.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from formats import dtypes
from formats.codecs.bundle.names import decode_name
from formats.dtypes import OBJECT, Array
from formats.errors import CorruptCheckpointError, LimitError, UnsupportedError
from formats.limits import MAX_NESTING
from formats.protos.schema import define
from formats.writing import as_saved
from savedmodel.checkpoints.stored import StoredObjects, is_bookkeeping
from savedmodel.values.nest import dotted, unique
from savedmodel.values.object_graph import ObjectGraph

_Note = define("structure_note", {"StructureNote": [("json", 50_001, "string")]})["StructureNote"]
_NOTE_VERSION = 1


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


class Flat(NamedTuple):
    graph: ObjectGraph
    leaves: dict[int, Any]  # by node; the caller's own objects, until `copy_leaves`
    forms: list[Any]  # by node: a name, or for a mapping the list of its keys

    def copy_leaves(self) -> None:
        """Replace each with an array of our own."""
        for node, value in self.leaves.items():
            try:
                self.forms[node], self.leaves[node] = encode_leaf(value)
            except UnsupportedError as error:
                error.tensor = dotted(self.graph.paths[node])
                raise


def encode_note(**fields: Any) -> bytes:
    """`forms` describes every node. Beside modules, `leaves` has the form of each other leaf, by key."""
    return bytes(_Note(json=json.dumps({"version": _NOTE_VERSION, **fields})).SerializeToString())


def flatten(mapping: Mapping[Any, Any]) -> Flat:
    flat = Flat(ObjectGraph(), {}, [])
    _add(flat, mapping, 0)
    return flat


def _add(flat: Flat, value: Any, depth: int) -> int:
    if depth > MAX_NESTING:
        raise LimitError(f"the mapping contains itself, or nests deeper than the limit of {MAX_NESTING}.")
    node = flat.graph.add("object")
    edges = flat.graph.children[node]
    if value is None:
        flat.forms.append("none")
    elif type(value) is np.ndarray or not isinstance(value, (Mapping, list, tuple)):
        flat.forms.append(None)
        flat.leaves[node] = value
    elif isinstance(value, Mapping):
        flat.forms.append([key if type(key) is str else _encode_key(key) for key in value])
        for key, item in value.items():
            label = unique(key if isinstance(key, str) and key.isprintable() else ascii(key), edges)
            edges[label] = _add(flat, item, depth + 1)
    else:
        flat.forms.append("list" if isinstance(value, list) else "tuple")
        for position, item in enumerate(value):
            edges[position] = _add(flat, item, depth + 1)
    return node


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


def rebuild(objects: StoredObjects | None, arrays: Mapping[str, Array]) -> dict[Any, Any]:
    """The mapping that was saved. Any other checkpoint gives its tensors by object path, or else by name."""
    if objects is None:
        return dict(arrays)
    if not (text := _Note.FromString(objects.encoded).json):
        return _by_paths(objects, arrays)
    try:
        note = json.loads(text)
        if note["version"] == _NOTE_VERSION:
            if "forms" in note:
                return _from_forms(objects, note["forms"], arrays)
            leaves = {key: _LEAVES[form](arrays[key]) for key, form in note["leaves"].items()}
            return _by_paths(objects, {**arrays, **leaves})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CorruptCheckpointError("the description of the mapping is damaged.") from None
    raise UnsupportedError("a later release saved this mapping. Load it with that.")


def _from_forms(objects: StoredObjects, forms: list[Any], arrays: Mapping[str, Array]) -> dict[Any, Any]:
    built: dict[int, Any] = {}
    for node, form in reversed(list(enumerate(forms))):  # children come after their parent
        # A child with no form is the save counter.
        items = [built.pop(child) for child in objects.graph.children[node].values() if child < len(forms)]
        if isinstance(form, list):
            built[node] = dict(zip(map(_decode_key, form), items, strict=True))
        elif form in _LEAVES:
            built[node] = _LEAVES[form](arrays[objects.keys[node]])
        else:
            built[node] = {"list": items, "tuple": tuple(items), "none": None}[form]
    return dict(built[0])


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
