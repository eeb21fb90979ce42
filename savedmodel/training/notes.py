"""How an object-based checkpoint describes a state's tree.

The object graph gives TensorFlow the edges. What it cannot say (a tuple, a key that is no string, a Python
number, a tag) is in a note: JSON that follows the graph in the same tensor, and that other readers skip.

| Field of the note | Has, by node | Since version |
|---|---|---|
| `forms` | "list", "tuple", "none", a mapping's list of keys, or a leaf's form | 1; for any root, 2 |
| `libraries` | "torch", or "jax" and a `JaxForm` | 1 |
| `leaves` | by key, and in place of `forms`: the forms of the leaves beside our own modules | only 1 |
| `tags` | the `tags.Tag` of a typed value | 3 |
| `objects` | the record of a stateful object | 3 |
| `variants` | for the form "ranks", a value that differs between ranks: those that have each child | 4 |
| `holders` | the ranks that have a mapping's entry, unless all have that have the mapping | 4 |
| `orders` | for a mapping, ranks that have its entries in another order, and those positions | 4 |
| `ranks` | not by node: how many ranks saved it | 4 |

The nodes of our own modules and variables come after those that have a form.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from formats.dtypes import Array
from formats.errors import CheckpointError, CorruptCheckpointError, UnsupportedError
from formats.interface import decode_name, is_bookkeeping
from formats.protos.schema import define
from savedmodel.checkpoints.stored import SAVE_COUNTER, StoredObjects
from savedmodel.training import optimizers, tags
from savedmodel.training.ranks import Job
from savedmodel.training.trees import StateNode
from savedmodel.values.object_graph import Label

_Note = define("structure_note", {"StructureNote": [("json", 50_001, "string")]})["StructureNote"]
_VERSION = 4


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
    root: StateNode
    has_tags: bool
    """False where the note cannot have any, so that a plain value may stand for a typed one."""
    ranks: int = 1
    """How many saved it, if they differed."""


class Outline(NamedTuple):
    """The note's fields, but that `ties` show in the object graph. Keys are nodes."""

    forms: list[Any]
    libraries: dict[int, list[Any]]
    tags: dict[int, tags.Tag]
    objects: dict[int, Any]
    ties: dict[int, int]  # to the earlier node whose tensor it shares
    variants: dict[int, list[list[int]]]
    holders: dict[int, list[int]]
    orders: dict[int, list[tuple[list[int], tuple[int, ...]]]]
    ranks: int = 1

    def note(self) -> bytes:
        fields = ["forms", "libraries", "tags", "objects"]
        ranks_differ = bool(self.variants or self.holders or self.orders)
        fields += ["variants", "holders", "orders", "ranks"] if ranks_differ else []
        note = {"version": 4 if ranks_differ else 3} | {name: getattr(self, name) for name in fields}
        return bytes(_Note(json=json.dumps(note, separators=(",", ":"))).SerializeToString())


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


def read_state(
    objects: StoredObjects | None, keys: Collection[str], types: tags.Types, job: Job
) -> StoredState:
    """The tree that this rank saved. Any other checkpoint has its tensors by object path, or else by name."""
    if objects is None:
        return StoredState(
            StateNode("dict", children={key: StateNode("leaf", StoredLeaf(key)) for key in keys}), False
        )
    text = _Note.FromString(objects.encoded).json
    with reading_note():
        note: Any = json.loads(text) if text else {"version": 1, "leaves": {}}
        if note["version"] not in range(1, _VERSION + 1):
            raise UnsupportedError("a later release saved this state. Load it with that.")
        if "forms" in note:
            return StoredState(_from_forms(objects, note, types, job), "tags" in note, note.get("ranks", 1))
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


def _from_forms(objects: StoredObjects, note: Mapping[str, Any], types: tags.Types, job: Job) -> StateNode:
    forms, keys, built = note["forms"], dict(objects.keys), dict[int, StateNode]()
    libraries, tagged, records, variants, holders, orders = (
        note.get(field, {}) for field in ("libraries", "tags", "objects", "variants", "holders", "orders")
    )
    rank, recorded, count = job.rank if note.get("ranks") == job.size else None, [], len(forms)
    for number in reversed(range(count)):  # children come after their parent
        name, form = str(number), forms[number]
        if isinstance(form, str) and form in _LEAF_FORMS:
            of_library = (noted[0], tuple(noted[1:])) if (noted := libraries.get(name)) else ()
            node = StateNode("leaf", StoredLeaf(keys[number], form, *of_library))
        else:
            edges = objects.graph.children[number]
            if number == 0 and not (isinstance(form, list) and SAVE_COUNTER in form):
                edges = {label: child for label, child in edges.items() if label != SAVE_COUNTER}
            items = [
                built.pop(child) if child < count else _by_paths(objects, child, {}) or StateNode("dict")
                for child in edges.values()
            ]
            if form != "ranks":
                node = _container(form, list(edges), items, types)
            else:
                own = (item for item, ranks in zip(items, variants[name], strict=True) if rank in ranks)
                if (node := next(own, None) or StateNode("ranks")).form == "leaf":
                    keys[number] = node.data.key
                node.variants = items
        if name in tagged:
            node.tag = tagged[name]
        if name in records:
            recorded.append((node, records[name]))
        if name in holders:
            node.is_held = rank in holders[name]
        for ranks, positions in orders.get(name, ()):
            if rank in ranks:
                entries = list(node.children.items())
                node.children = {**dict(entries[at] for at in positions), **node.children}
        built[number] = node
    for node, record in recorded:
        node.record = optimizers.with_keys(record, keys)
    return built[0]


def _container(form: Any, labels: list[Label], items: list[StateNode], types: tags.Types) -> StateNode:
    if isinstance(form, list):
        keys = [key if type(key) is str else _decode_key(key, types) for key in form]
        return StateNode("dict", children=dict(zip(keys, items, strict=True)))
    if form not in ("list", "tuple", "none"):
        raise _damaged()
    if labels and labels[0] != "0":  # before there were tags, only a named tuple's labels told its fields
        return StateNode("dict", None, dict(zip(labels, items, strict=True)), [tags.NAMED_TUPLE])
    return StateNode(form, children=dict(enumerate(items)))


def _without_forms(objects: StoredObjects, keys: Collection[str], forms: Mapping[str, str]) -> StateNode:
    """What has no place among the objects, such as a table or an optimizer's slot, keeps its key."""
    root = _by_paths(objects, 0, forms) or StateNode("dict")
    placed = {node.data.key for node in root.nodes() if node.form == "leaf"}
    left = {
        key: StateNode("leaf", StoredLeaf(key)) for key in keys if not (key in placed or is_bookkeeping(key))
    }
    return StateNode("dict", children={**root.children, **left})


def _by_paths(objects: StoredObjects, number: int, forms: Mapping[str, str]) -> StateNode | None:
    """The variables below an object, each at its first path. None if there is none."""
    if number and (key := objects.keys.get(number)):
        return None if is_bookkeeping(key) else StateNode("leaf", StoredLeaf(key, forms.get(key, "array")))
    paths, children = objects.graph.paths, {}
    for label, child in objects.graph.children[number].items():
        if paths[child] == (*paths[number], label) and (node := _by_paths(objects, child, forms)):
            children[label] = node
    if number and children and children.keys() == set(map(str, range(len(children)))):
        return StateNode("list", children={at: children[str(at)] for at in range(len(children))})
    return StateNode("dict", children=children) if children else None
