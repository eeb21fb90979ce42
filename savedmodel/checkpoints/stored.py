"""The objects that an object-based checkpoint describes, and the tensors that belong to them."""

from typing import NamedTuple

from google.protobuf.message import DecodeError

from formats import Checkpoint
from formats.codecs.bundle.names import OBJECT_GRAPH_KEY
from formats.errors import CorruptCheckpointError, located
from formats.protos.saved_model import TrackableObjectGraph
from savedmodel.values.nest import dotted
from savedmodel.values.object_graph import VALUE_ATTRIBUTE, VALUE_SUFFIX, ObjectGraph

SAVE_COUNTER = "save_counter"
SAVE_COUNTER_KEY = SAVE_COUNTER + VALUE_SUFFIX
_BOOKKEEPING = (OBJECT_GRAPH_KEY, SAVE_COUNTER_KEY, SAVE_COUNTER)
_CONFIG_SUFFIX = "/.ATTRIBUTES/OBJECT_CONFIG_JSON"  # early releases kept each layer's constructor arguments


class StoredObjects(NamedTuple):
    graph: ObjectGraph
    keys: dict[int, str]  # of the variables' values, by node
    encoded: bytes

    def names(self) -> dict[str, str]:
        """Each variable's first dotted path, by its key."""
        paths = self.graph.paths
        return {key: dotted(paths[node]) for node, key in self.keys.items() if node in paths}


def is_bookkeeping(key: str) -> bool:
    """Whether a tensor is about the save, and no part of what was saved."""
    return key in _BOOKKEEPING or key.endswith(_CONFIG_SUFFIX)


def read_objects(checkpoint: Checkpoint, *, verify: bool) -> StoredObjects | None:
    info = checkpoint.tensors.get(OBJECT_GRAPH_KEY)
    if info is None or (info.stored_type, info.shape) != ("string", ()):
        return None
    encoded = checkpoint.read(OBJECT_GRAPH_KEY, verify=verify).item()
    with located(checkpoint.path):
        try:
            nodes = TrackableObjectGraph.FromString(encoded).nodes
        except DecodeError:
            raise CorruptCheckpointError("the object graph is damaged: it cannot be decoded.") from None
        graph = ObjectGraph.from_messages(nodes)
    keys = {
        number: each.checkpoint_key
        for number, node in enumerate(nodes)
        for each in node.attributes
        if each.name == VALUE_ATTRIBUTE and each.checkpoint_key in checkpoint.tensors
    }
    return StoredObjects(graph, keys, encoded) if nodes else None
