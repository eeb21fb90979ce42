"""A module's objects as a graph of named edges, and the paths, names and checkpoint keys that follow.

It is the structure alone, whether it came from a file or, through `tree.walk`, from Python objects.
Node 0 is the root.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from formats.dtypes import Array
from formats.errors import CorruptCheckpointError, LimitError
from formats.limits import MAX_NESTING
from formats.protos.saved_model import TrackableObjectGraph
from formats.protos.schema import Message
from savedmodel.values.caching import cached
from savedmodel.values.nest import IndexPath, dotted, unique

VALUE_ATTRIBUTE = "VARIABLE_VALUE"
VALUE_SUFFIX = f"/.ATTRIBUTES/{VALUE_ATTRIBUTE}"
_SLOT_MARK = ".OPTIMIZER_SLOT"
_MOST_ALIASES = 1_000_000

NodeKind: TypeAlias = Literal["object", "list", "dict", "leaf"]
Label: TypeAlias = str | int


class Slot(NamedTuple):
    """A legacy optimizer's state for one variable. No edge leads to it."""

    optimizer: int
    variable: int
    name: str


@dataclass
class ObjectGraph:
    """Finish building it before asking for a path: the answers are kept."""

    kinds: list[NodeKind] = field(default_factory=list)
    children: list[dict[Label, int]] = field(default_factory=list)
    slots: dict[int, Slot] = field(default_factory=dict)

    @classmethod
    def from_messages(
        cls, nodes: Sequence[Message], kinds: Sequence[NodeKind] | None = None
    ) -> "ObjectGraph":
        """From the nodes of a SavedObjectGraph or of a checkpoint's TrackableObjectGraph."""
        graph = cls()
        for number, node in enumerate(nodes):
            kind: NodeKind = kinds[number] if kinds else "object"
            edges = graph.children[graph.add(kind)]
            for child in node.children:
                name = child.local_name
                edges[_position(name) if kind == "list" else name] = child.node_id
            for each in node.slot_variables:
                slot = Slot(number, each.original_variable_node_id, each.slot_name)
                graph.slots[each.slot_variable_node_id] = slot
        mentioned = [child for edges in graph.children for child in edges.values()]
        mentioned += [*graph.slots, *(slot.variable for slot in graph.slots.values())]
        if mentioned and not 0 <= min(mentioned) <= max(mentioned) < len(nodes):
            raise CorruptCheckpointError("the object graph is damaged: it refers to an object that it lacks.")
        return graph

    def add(self, kind: NodeKind) -> int:
        self.kinds.append(kind)
        self.children.append({})
        return len(self.kinds) - 1

    @cached
    def paths(self) -> dict[int, IndexPath]:
        """Each node's first breadth-first path, in that order, and then the slots'."""
        paths: dict[int, IndexPath] = {0: ()}
        queue = [0]
        for node in queue:
            for label, child in self.children[node].items():
                if child not in paths:
                    if len(paths[node]) >= MAX_NESTING:
                        raise LimitError(f"objects nest deeper than the limit of {MAX_NESTING}.")
                    paths[child] = (*paths[node], label)
                    queue.append(child)
        slots = {
            node: (*paths[slot.variable], _SLOT_MARK[1:], *paths[slot.optimizer], slot.name)
            for node, slot in self.slots.items()
            if node not in paths and slot.variable in paths and slot.optimizer in paths
        }
        return paths | slots

    @cached
    def names(self) -> dict[int, str]:
        """Each leaf's dotted path. Labels that hold dots can spell one twice, and then it gets a number."""
        named: dict[str, int] = {}
        for node, path in self.paths.items():
            if self.kinds[node] == "leaf":
                named[unique(dotted(path), named)] = node
        return {node: name for name, node in named.items()}

    def find(self, path: str | Iterable[Label]) -> int | None:
        """The node at an index path or a dotted name, by any route."""
        if isinstance(path, str):
            return self._find_dotted(path.split("."))
        node: int | None = 0
        for label in path:
            node = None if node is None else self._child(node, str(label))
        return node

    def _child(self, node: int, label: str) -> int | None:
        edges = self.children[node]
        return edges.get(label, edges.get(_position(label)))

    def _find_dotted(self, words: Sequence[str]) -> int | None:
        """A label may itself hold dots, so try each way to split the name."""
        if len(words) > 2 * MAX_NESTING:
            return None
        reached: list[dict[int, None]] = [{0: None}, *({} for _ in words)]
        for start in range(len(words)):
            for node in reached[start]:
                for end in range(start + 1, len(words) + 1):
                    if (child := self._child(node, ".".join(words[start:end]))) is not None:
                        reached[end][child] = None
        return next(iter(reached[-1]), None)

    def exported_names(self, node: int) -> tuple[str, ...]:
        """A dotted name for each route to the node, as TensorFlow's MLIR importer lists and orders them."""
        return tuple(sorted(self._aliases[node], key=lambda name: (name[-1:].isdigit(), len(name), name)))

    @cached
    def _aliases(self) -> Mapping[int, list[str]]:
        aliases: dict[int, list[str]] = defaultdict(list)
        # The importer leaves the root out of its check for cycles, so it passes through it once more.
        pending: list[tuple[int, IndexPath, tuple[int, ...]]] = [(0, (), ())]
        for _ in range(_MOST_ALIASES + len(self.kinds)):
            if not pending:
                return aliases
            node, path, route = pending.pop()
            if self.kinds[node] == "leaf":
                aliases[node].append(dotted(path))
            edges = self.children[node].items()
            pending += [
                (child, (*path, label), (*route, child)) for label, child in edges if child not in route
            ]
        raise LimitError(f"the module's objects have more than {_MOST_ALIASES:,} aliases.")

    def checkpoint_key(self, node: int) -> str:
        """The key under which TensorFlow would store this variable."""
        path = self.paths[node]
        if node not in self.slots or self.find(path) == node:
            return escape(path) + VALUE_SUFFIX
        optimizer, variable, name = self.slots[node]
        parts = escape(self.paths[variable]), _SLOT_MARK, escape(self.paths[optimizer]), escape([name])
        return "/".join(parts) + VALUE_SUFFIX

    def node_for_key(self, key: str) -> int | None:
        """The object that a checkpoint key belongs to, whichever of its aliases the key spells."""
        path, marked, _ = key.rpartition("/.ATTRIBUTES/")
        variable, is_slot, rest = path.partition(f"/{_SLOT_MARK}/")
        if not marked:
            return None
        if not is_slot:
            return self.find(unescape(path))
        *optimizer, name = unescape(rest.removeprefix("/")) or [""]
        return self._slot_nodes.get((self.find(optimizer), self.find(unescape(variable)), name))

    @cached
    def _slot_nodes(self) -> dict[tuple[int | None, int | None, str], int]:
        return {slot: node for node, slot in self.slots.items()}

    def link(self, nodes: Sequence[Message]) -> None:
        """Write the edges and slots into messages for the same nodes, of either kind of object graph."""
        for node, edges in zip(nodes, self.children, strict=True):
            for label, child in edges.items():
                node.children.add(node_id=child, local_name=str(label))
        for number, (optimizer, variable, name) in self.slots.items():
            nodes[optimizer].slot_variables.add(
                original_variable_node_id=variable, slot_name=name, slot_variable_node_id=number
            )

    def to_checkpoint(self, keys: Mapping[int, str], *, save_counter: bool = False) -> Array:
        """The tensor to store under `OBJECT_GRAPH_KEY`, for variables with these keys, by node.

        With `save_counter`, it also lists that child of the root, whose key is "save_counter" + VALUE_SUFFIX.
        """
        message = TrackableObjectGraph(nodes=[{} for _ in self.kinds])
        self.link(message.nodes)
        stored = {node: (dotted(self.paths[node]), key) for node, key in keys.items()}
        if save_counter and "save_counter" not in self.children[0]:
            message.nodes[0].children.add(node_id=len(message.nodes), local_name="save_counter")
            stored[len(message.nodes)] = "save_counter", "save_counter" + VALUE_SUFFIX
            message.nodes.add()
        for node, (name, key) in stored.items():
            message.nodes[node].attributes.add(name=VALUE_ATTRIBUTE, full_name=name, checkpoint_key=key)
        return np.array(message.SerializeToString(), object)


def escape(path: Iterable[Label]) -> str:
    """A path as it stands in a checkpoint key."""
    return "/".join(str(label).replace(".", "..").replace("/", ".S") for label in path)


def unescape(text: str) -> list[str]:
    labels = text.split("/") if text else []
    return [".".join(part.replace(".S", "/") for part in label.split("..")) for label in labels]


def _position(label: str) -> Label:
    return int(label) if label.isascii() and label.isdigit() and len(label) < 19 else label
