"""A view of the tensors below one dotted path of a checkpoint, named by the rest of their path."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from formats.checkpoint import Checkpoint
from formats.codecs.bundle.names import OBJECT_GRAPH_KEY
from formats.errors import (
    CorruptCheckpointError,
    LimitError,
    MismatchError,
    TensorNotFoundError,
    bulleted,
    located,
)
from formats.limits import MAX_NESTING

if TYPE_CHECKING:
    from formats.protos.schema import Message

_ATTRIBUTES = "/.ATTRIBUTES/"
_BOOKKEEPING = (OBJECT_GRAPH_KEY, "save_counter", "save_counter/.ATTRIBUTES/VARIABLE_VALUE")
_CONFIG_SUFFIX = "/.ATTRIBUTES/OBJECT_CONFIG_JSON"  # early TensorFlow kept each layer's constructor arguments
# Keras lists each of a model's variables again in these.
_KERAS_LIST_ITEM = re.compile(r"(.*\.)?_?(non_)?(trainable_|all_)?variables\.\d+")
_MOST_LISTED = 20
BATCH_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""Each rank gathers its own. Where one set has to serve, it is the first rank's, as under DDP."""
_RANKS_STATISTIC = re.compile(rf"((?:.*\.)?(?:{'|'.join(BATCH_STATISTICS)}))\.rank\d+")


class _Member(NamedTuple):
    name: str  # below the subtree; "" if the subtree is this tensor
    key: str  # as stored


def subtree_keys(checkpoint: Checkpoint, subtree: str, *, verify: bool = True) -> dict[str, str] | None:
    """The stored key of each name below the subtree. None if those are just the checkpoint's own names.

    In an object-based checkpoint the path follows the object graph, whose checksum `verify` is about.
    """
    nodes, keys = read_object_graph(checkpoint, verify=verify)[0], checkpoint.index.names
    if not (nodes or subtree):
        return None
    with located(checkpoint.path):
        tree = _ObjectTree(nodes, keys) if nodes else _NameTree(keys)
        members = [each for each in tree.below(subtree.rstrip("./")) if each.name]
        if subtree and not members:
            raise _unknown_subtree(tree, subtree.rstrip("./"))
        if subtree and nodes:
            members = list(_with_first_ranks_statistics(members))
        _check_distinct(members)
    return dict(members)


def select_subtree(checkpoint: Checkpoint, subtree: str, *, verify: bool = True) -> Checkpoint:
    """The view reads through `checkpoint`'s files, and closing it leaves them open."""
    index, keys = checkpoint.index, subtree_keys(checkpoint, subtree, verify=verify)
    if keys is not None:
        index = index.take([index.rows[key] for key in keys.values()], list(keys))
    return Checkpoint(index, ExitStack())


class _NameTree:
    """The tree that names spell. Slashes, which HDF5 and TensorFlow put between levels, count as dots."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys

    def below(self, path: str) -> list[_Member]:
        if not path:
            return [_Member(key, key) for key in self._keys]
        start = re.compile("/?" + "[./]".join(map(re.escape, _levels(path.lstrip("/")))) + r"([./]|\Z)")
        return [_Member(key[match.end() :], key) for key in self._keys if (match := start.match(key))]


class _ObjectTree:
    """The tree that an object graph's edges spell. An edge's label may itself hold dots."""

    def __init__(self, nodes: Sequence["Message"], keys: Sequence[str]) -> None:
        self._nodes = nodes
        self._edges = [[(each.local_name, each.node_id) for each in node.children] for node in nodes]
        mentioned = [child for edges in self._edges for _, child in edges]
        mentioned += [each.slot_variable_node_id for node in nodes for each in node.slot_variables]
        if not all(0 <= number < len(nodes) for number in mentioned):
            raise CorruptCheckpointError("the object graph is damaged: it refers to an object that it lacks.")
        self._keys_by_owner: dict[str, list[str]] = defaultdict(list)
        for key in keys:
            if _ATTRIBUTES in key and not is_bookkeeping(key):
                self._keys_by_owner[key.rpartition(_ATTRIBUTES)[0]].append(key)

    def below(self, path: str) -> list[_Member]:
        """A variable gets a name from each object that holds it, so tied weights keep all their names."""
        members: list[_Member] = []
        listed: list[_Member] = []
        for name, node in self._walk(*self._follow(path)):
            (listed if _KERAS_LIST_ITEM.fullmatch(name) else members).extend(self._members(name, node))
        named = {each.key for each in members}
        for each in listed:
            if each.key not in named:
                named.add(each.key)
                members.append(each)
        return members

    def _follow(self, path: str) -> tuple[list[tuple[str, int]], set[int]]:
        """The nodes at which `path` ends, each with the rest of its label, and the nodes on the way there."""
        if not path:
            return [("", 0)], set()
        ends = []
        pending = [(0, f"{path}.")]
        seen = set(pending)
        for node, rest in pending:
            for label, child in self._edges[node]:
                step = child, rest.removeprefix(f"{label}.")
                if f"{label}.".startswith(rest):
                    ends.append((label[len(rest) :], child))
                elif step[1] != rest and step not in seen:
                    seen.add(step)
                    pending.append(step)
        return ends, {node for node, _ in pending} - {node for _, node in ends}

    def _walk(self, starts: list[tuple[str, int]], outside: set[int]) -> Iterator[tuple[str, int]]:
        """Breadth first. An object with children is entered once, by its shortest path."""
        entered = set(outside)
        pending = deque((name, node, 0) for name, node in starts)
        while pending:
            name, node, depth = pending.popleft()
            if depth > MAX_NESTING:
                raise LimitError(f"objects nest deeper than the limit of {MAX_NESTING}.")
            if node not in entered:
                yield name, node
                if self._edges[node]:
                    entered.add(node)
                    pending += [(_join(name, label), child, depth + 1) for label, child in self._edges[node]]

    def _members(self, name: str, node: int) -> Iterator[_Member]:
        """A node's own tensors. An optimizer's include its slots, which no edge leads to."""
        for key in self._keys(node):
            attribute = key.rpartition(_ATTRIBUTES)[2]
            yield _Member(name if attribute == "VARIABLE_VALUE" else _join(name, attribute), key)
        for slot in self._nodes[node].slot_variables:
            for key in self._keys(slot.slot_variable_node_id):
                yield _Member(re.sub(r"/\.?", ".", key.rpartition(_ATTRIBUTES)[0]), key)

    def _keys(self, node: int) -> list[str]:
        # One attribute may stand for several tensors, such as a table's keys and values.
        owners = {each.checkpoint_key.rpartition(_ATTRIBUTES)[0] for each in self._nodes[node].attributes}
        return [key for owner in sorted(owners) for key in self._keys_by_owner.get(owner, ())]


def read_object_graph(checkpoint: Checkpoint, *, verify: bool) -> tuple[Sequence["Message"], bytes]:
    """The nodes of an object-based checkpoint, and the tensor that encodes them. Any other has no nodes."""
    info = checkpoint.tensors.get(OBJECT_GRAPH_KEY)
    if info is None or (info.stored_type, info.shape) != ("string", ()):
        return (), b""
    from google.protobuf.message import DecodeError

    from formats.protos.saved_model import TrackableObjectGraph

    encoded = checkpoint.read(OBJECT_GRAPH_KEY, verify=verify).item()
    try:
        return TrackableObjectGraph.FromString(encoded).nodes, encoded
    except DecodeError:
        raise CorruptCheckpointError("the object graph is damaged.", path=checkpoint.path) from None


def is_bookkeeping(key: str) -> bool:
    """Whether a tensor is about the save, and no part of what was saved."""
    return key in _BOOKKEEPING or key.endswith(_CONFIG_SUFFIX)


def _with_first_ranks_statistics(members: Sequence[_Member]) -> Iterator[_Member]:
    seen = set()
    for each in members:
        if not (found := _RANKS_STATISTIC.fullmatch(each.name)):
            yield each
        elif found[1] not in seen:
            seen.add(found[1])
            yield _Member(found[1], each.key)


def _levels(path: str) -> list[str]:
    return re.split(r"[./]", path)


def _join(path: str, label: str) -> str:
    return f"{path}.{label}" if path else label


def _unknown_subtree(tree: _NameTree | _ObjectTree, path: str) -> TensorNotFoundError:
    """It lists what lies below the longest part of `path` that exists."""
    if tree.below(path):
        return TensorNotFoundError(f"{path!r} is a tensor, not a subtree. Choose it with names=.")
    parent, members = "", tree.below("")
    for level in _levels(path):
        if not (deeper := [each for each in tree.below(_join(parent, level)) if each.name]):
            break
        parent, members = _join(parent, level), deeper
    counts = Counter(_join(parent, _levels(each.name.lstrip("/"))[0]) for each in members)
    lines = [f"{name} ({count:,} tensor{'s' * (count > 1)})" for name, count in counts.items()]
    return TensorNotFoundError(
        f"there is no subtree {path!r}. It has{':' if lines else ' no tensors.'}"
        f"{bulleted(lines, most=_MOST_LISTED)}"
    )


def _check_distinct(members: Sequence[_Member]) -> None:
    counts = Counter(each.name for each in members)
    if clashes := [f"{each.name!r}, from {each.key!r}" for each in members if counts[each.name] > 1]:
        raise MismatchError(
            f"several tensors would get one name in the subtree. Use their stored names.{bulleted(clashes)}"
        )
