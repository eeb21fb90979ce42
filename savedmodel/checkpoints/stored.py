"""The objects that an object-based checkpoint describes, and the tensors that belong to them."""

from typing import NamedTuple

from formats import Checkpoint
from formats.errors import located
from formats.interface import read_object_graph
from savedmodel.values.nest import dotted
from savedmodel.values.object_graph import VALUE_ATTRIBUTE, VALUE_SUFFIX, ObjectGraph

SAVE_COUNTER = "save_counter"
SAVE_COUNTER_KEY = SAVE_COUNTER + VALUE_SUFFIX


class StoredObjects(NamedTuple):
    graph: ObjectGraph
    keys: dict[int, str]  # of the variables' values, by node
    encoded: bytes

    def names(self) -> dict[str, str]:
        """Each variable's first dotted path, by its key."""
        paths = self.graph.paths
        return {key: dotted(paths[node]) for node, key in self.keys.items() if node in paths}


def read_objects(checkpoint: Checkpoint, *, verify: bool) -> StoredObjects | None:
    nodes, encoded = read_object_graph(checkpoint, verify=verify)
    with located(checkpoint.path):
        graph = ObjectGraph.from_messages(nodes)
    stored = checkpoint.index.rows
    keys = {
        number: key
        for number, node in enumerate(nodes)
        for each in node.attributes
        if each.name == VALUE_ATTRIBUTE and (key := each.checkpoint_key) in stored
    }
    return StoredObjects(graph, keys, encoded) if nodes else None
