"""A state's tree as an object-based checkpoint, and back.

The object graph gives TensorFlow the edges. What it cannot say (a tuple, a key that is no string, a Python
number, a tag) is in a note: JSON that follows the graph in the same tensor, and that other readers skip.

| Field of the note | Has, by node | Since version |
|---|---|---|
| `forms` | "list", "tuple", "none", a mapping's list of keys, or a leaf's form | 1; for any root, 2 |
| `libraries` | "torch", or "jax" and a `JaxForm` | 1 |
| `leaves` | by key, and in place of `forms`: the forms of the leaves beside our own modules | only 1 |
| `tags` | the `tags.Tag` of a typed value | 3 |
| `objects` | the record of a stateful object | 3 |

The nodes of our own modules and variables come after those that have a form.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from formats import dlpack, dtypes
from formats.codecs.bundle.names import decode_name
from formats.dtypes import OBJECT, Array
from formats.errors import CheckpointError, CorruptCheckpointError, UnsupportedError
from formats.protos.schema import define
from formats.subtrees import is_bookkeeping
from formats.writing import as_saved
from restore.interface import JaxForm, TorchDevices, copy_from_jax, is_jax, memory_identity
from savedmodel.checkpoints.stored import SAVE_COUNTER, StoredObjects
from savedmodel.training import optimizers, tags
from savedmodel.training.trees import Node, has_variables, walk
from savedmodel.values.nest import dotted
from savedmodel.values.object_graph import Label, ObjectGraph

_Note = define("structure_note", {"StructureNote": [("json", 50_001, "string")]})["StructureNote"]
_VERSION = 3


def _texts(array: Array) -> Array:
    return np.array([decode_name(item) for item in array.flat], object).reshape(array.shape)


_LEAF_FORMS: dict[str, Callable[[Array], Any]] = {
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


class StoredLeaf(NamedTuple):
    """A saved value that has yet to be read."""

    key: str
    form: str = "array"
    library: str | None = None  # "torch" or "jax"
    details: tuple[Any, ...] = ()  # a `JaxForm`

    def value(self, array: Array) -> Any:
        try:
            return _LEAF_FORMS[self.form](array)
        except _MISREAD:
            raise _damaged() from None


class StoredState(NamedTuple):
    root: Node
    has_tags: bool
    """False where the note cannot have any, so that a plain value may stand for a typed one."""


class Flat:
    """A live tree as an object graph, a note, and copies of its leaves. Tied tensors have one copy."""

    def __init__(self, root: Node) -> None:
        self.graph = ObjectGraph()
        self.arrays: dict[int, Array] = {}  # by node
        self.ties: dict[int, int] = {}  # from a node to the earlier one whose tensor it shares
        self.with_variables: list[tuple[int, Label, Any]] = []  # a parent, and the edge that it still lacks
        self._forms: list[Any] = []
        self._libraries: dict[int, list[Any]] = {}
        self._tags: dict[int, tags.Tag] = {}
        self._objects: dict[int, Any] = {}
        self._tensors: dict[Hashable, int] = {}  # the first node of each
        self._devices = TorchDevices()
        self._add(root)
        self._objects = {
            number: optimizers.record(owner, self._tensors) for number, owner in self._objects.items()
        }

    def note(self) -> bytes:
        fields = {"forms": self._forms, "libraries": self._libraries, "tags": self._tags}
        text = json.dumps({"version": _VERSION, **fields, "objects": self._objects}, separators=(",", ":"))
        return bytes(_Note(json=text).SerializeToString())

    def _add(self, node: Node) -> None:
        number = self.graph.add("object")
        if node.tag:
            self._tags[number] = node.tag
        if node.stateful:
            self._objects[number] = node.stateful.owner
        try:
            self._forms.append(self._form(number, node))
        except UnsupportedError as error:
            error.tensor = dotted(self.graph.paths[number])
            raise
        if not node.children:
            return
        edges = self.graph.children[number]
        for label, child in zip(node.labels(), node.children.values(), strict=True):
            edges[label] = len(self._forms)
            if has_variables(child):
                self.with_variables.append((number, label, child.value))
            else:
                self._add(child)

    def _form(self, number: int, node: Node) -> Any:
        if node.form == "dict":
            return [key if type(key) is str else _encode_key(walk(key)) for key in node.children]
        if node.form != "leaf":
            return node.form
        value = node.data
        if type(value) is np.ndarray or not (dlpack.is_torch(value) or is_jax(value)):
            form, self.arrays[number] = _encode_leaf(value)
            return form
        try:
            self._add_tensor(number, value)
        except (BufferError, RuntimeError, TypeError) as error:
            raise UnsupportedError(f"this {type(value).__name__} cannot be saved: {error}") from None
        return "array"

    def _add_tensor(self, number: int, tensor: Any) -> None:
        is_torch = dlpack.is_torch(tensor)
        self._libraries[number] = ["torch"] if is_torch else ["jax", *JaxForm.of(tensor)]
        first = self._tensors.setdefault(memory_identity(tensor) if is_torch else id(tensor), number)
        if first != number:
            self.ties[number] = first
            return
        self.arrays[number] = self._devices.copy_to_host(tensor) if is_torch else copy_from_jax(tensor)
        dtypes.stored_type_of(self.arrays[number].dtype)


def _encode_leaf(value: Any) -> tuple[str, Array]:
    """Its form, and a copy of it as an array."""
    if type(value) is np.ndarray and value.dtype.kind != "O" and dtypes.find_stored_type(value.dtype):
        return "array", value.copy()  # the usual case, and the caller is waiting
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:  # such as a generator's state
        return "long", dtypes.as_tensor(hex(value))
    # NumPy would also take a masked array or a data frame, and keep only a part of it.
    is_array = type(value) in (np.ndarray, np.memmap) or dlpack.is_tensor(value)
    if not (is_array or isinstance(value, int | float | complex | str | bytes | np.generic)):
        raise UnsupportedError(
            f"this {type(value).__name__} cannot be saved. Convert it to arrays and plain values, or give it "
            "state_dict() and load_state_dict()."
        )
    array = as_saved(value)
    dtypes.stored_type_of(array.dtype)
    return _leaf_form(value, array), np.array(array, order="C")


def _leaf_form(value: Any, array: Array) -> str:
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
    if (texts := sum(isinstance(item, str) for item in value.flat)) not in (0, value.size):
        raise UnsupportedError("an array of both str and bytes cannot be saved.")
    return "array of str" if texts else "array"


def _encode_key(node: Node) -> Any:
    """A key as JSON, where a list is a tuple."""
    key = node.data.item() if isinstance(node.data, np.generic) else node.data
    if node.stateful is None and (node.tag or node.form == "tuple"):
        if node.form == "leaf":
            data = [_encode_key(walk(each)) for each in key.tolist()] if hasattr(key, "tolist") else key
        else:
            data = [_encode_key(child) for child in node.children.values()]
        data = _encode_key(walk(data)) if isinstance(data, bytes) else data
        fields = {"fields": list(node.children)} if node.form == "dict" else {}
        return {"tag": node.tag, "data": data, **fields} if node.tag else data
    if isinstance(key, bytes):
        return {"bytes": key.hex()}
    if node.stateful is None and (key is None or isinstance(key, str | int | float)):
        return key
    raise UnsupportedError(f"the key {node.held!r} cannot be saved. Use strings, numbers, or tuples of them.")


def _decode_key(key: Any, types: tags.Types) -> Any:
    if isinstance(key, list):
        return tuple(_decode_key(each, types) for each in key)
    if not isinstance(key, dict):
        return key
    if "bytes" in key:
        return bytes.fromhex(key["bytes"])
    data = _decode_key(key["data"], types)
    value = types.join(key["tag"], dict(zip(key["fields"], data, strict=True)) if "fields" in key else data)
    return data if isinstance(value, dict) else value


def read_state(objects: StoredObjects | None, keys: Collection[str], types: tags.Types) -> StoredState:
    """The tree that was saved. Any other checkpoint has its tensors by object path, or else by name."""
    if objects is None:
        return StoredState(Node("dict", children={key: Node("leaf", StoredLeaf(key)) for key in keys}), False)
    text = _Note.FromString(objects.encoded).json
    with reading_note():
        note: Any = json.loads(text) if text else {"version": 1, "leaves": {}}
        if note["version"] not in range(1, _VERSION + 1):
            raise UnsupportedError("a later release saved this state. Load it with that.")
        if "forms" in note:
            return StoredState(_from_forms(objects, note, types), "tags" in note)
        return StoredState(_without_forms(objects, keys, note["leaves"]), False)


_MISREAD = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def _damaged() -> CorruptCheckpointError:
    return CorruptCheckpointError("the description of the state is damaged.")


@contextlib.contextmanager
def reading_note() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except _MISREAD:
        raise _damaged() from None


def _from_forms(objects: StoredObjects, note: Mapping[str, Any], types: tags.Types) -> Node:
    forms, built = note["forms"], dict[int, Node]()
    libraries, tagged, records = (note.get(field, {}) for field in ("libraries", "tags", "objects"))
    for number, form in reversed(list(enumerate(forms))):  # children come after their parent
        name = str(number)
        if isinstance(form, str) and form in _LEAF_FORMS:
            library, *details = libraries.get(name, [None])
            node = Node("leaf", StoredLeaf(objects.keys[number], form, library, tuple(details)))
        else:
            edges = dict(objects.graph.children[number])
            if number == 0 and not (isinstance(form, list) and SAVE_COUNTER in form):
                edges.pop(SAVE_COUNTER, None)
            items = [
                built.pop(child) if child < len(forms) else _by_paths(objects, child, {}) or Node("dict")
                for child in edges.values()
            ]
            node = _container(form, list(edges), items, types)
        node.tag = tagged.get(name, node.tag)
        if name in records:
            node.record = optimizers.with_keys(records[name], objects.keys)
        built[number] = node
    return built[0]


def _container(form: Any, labels: list[Label], items: list[Node], types: tags.Types) -> Node:
    if isinstance(form, list):
        keys = [key if type(key) is str else _decode_key(key, types) for key in form]
        return Node("dict", children=dict(zip(keys, items, strict=True)))
    if form not in ("list", "tuple", "none"):
        raise _damaged()
    if labels and labels[0] != "0":  # before there were tags, only a named tuple's labels told its fields
        return Node("dict", None, dict(zip(labels, items, strict=True)), [tags.NAMED_TUPLE])
    return Node(form, children=dict(enumerate(items)))


def _without_forms(objects: StoredObjects, keys: Collection[str], forms: Mapping[str, str]) -> Node:
    """What has no place among the objects, such as a table or an optimizer's slot, keeps its key."""
    root = _by_paths(objects, 0, forms) or Node("dict")
    placed = {node.data.key for node in root.nodes() if node.form == "leaf"}
    left = {key: Node("leaf", StoredLeaf(key)) for key in keys if not (key in placed or is_bookkeeping(key))}
    return Node("dict", children={**root.children, **left})


def _by_paths(objects: StoredObjects, number: int, forms: Mapping[str, str]) -> Node | None:
    """The variables below an object, each at its first path. None if there is none."""
    if number and (key := objects.keys.get(number)):
        return None if is_bookkeeping(key) else Node("leaf", StoredLeaf(key, forms.get(key, "array")))
    paths, children = objects.graph.paths, {}
    for label, child in objects.graph.children[number].items():
        if paths[child] == (*paths[number], label) and (node := _by_paths(objects, child, forms)):
            children[label] = node
    if number and children and children.keys() == set(map(str, range(len(children)))):
        return Node("list", children={at: children[str(at)] for at in range(len(children))})
    return Node("dict", children=children) if children else None
