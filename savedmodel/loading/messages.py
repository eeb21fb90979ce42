"""From a model's files to one of its meta graphs, with its assets and its init op."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from google.protobuf.message import DecodeError

from formats import dtypes, storage
from formats.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    LimitError,
    UnsupportedError,
    size_text,
)
from formats.interface import GRAPH_FILES, HEAD_BYTES, explain_impostor
from formats.limits import MAX_GRAPH_BYTES
from formats.protos.graph import make_node
from formats.protos.saved_model import AssetFileDef, SavedModel, VariableDef
from formats.protos.schema import POOL, Message
from savedmodel.errors import TagsNotFoundError
from savedmodel.graph.body import Edge, Graph, Node
from savedmodel.graph.nodes import Nodes
from savedmodel.loading.model_files import ModelFiles
from savedmodel.loading.signatures import INIT_KEY

BINARY_GRAPH, TEXT_GRAPH, CHUNKED_GRAPH = GRAPH_FILES
ASSET_COLLECTION = "saved_model_assets"
INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_TABLE_INITIALIZERS = "table_initializer"


def graph_name(names: Iterable[str]) -> str:
    """Which of a directory's files holds the graph."""
    present = set(names)
    for name in (BINARY_GRAPH, TEXT_GRAPH):
        if name in present:
            return name
    if CHUNKED_GRAPH in present:
        raise UnsupportedError(
            f"{CHUNKED_GRAPH} is a chunked graph, for models with over 2 GiB of constants, and is not "
            "supported. Export the model with its weights as variables."
        )
    raise CheckpointNotFoundError(
        f"there is no {BINARY_GRAPH} or {TEXT_GRAPH}, so this is not a SavedModel. "
        "For weights alone, use restore.load or Module.restore."
    )


def refuse_keras_model(path: str, names: Iterable[str]) -> None:
    """If `path`, which has no graph among its files `names`, is one of Keras's own, say how to export it."""
    if path.lower().endswith(".weights.h5"):
        loading = f"build the model, call model.load_weights({path!r})"
    elif path.lower().endswith((".keras", ".h5", ".hdf5")) or {"config.json", "model.weights.h5"} <= {*names}:
        loading = f"run model = keras.models.load_model({path!r})"
    else:
        return
    raise CheckpointNotFoundError(
        f"a Keras file has no graph, so this is not a SavedModel. To make one, {loading} and then "
        "model.export('exported'), and load that directory. For the weights alone, use restore.load."
    )


def check_graph_size(size: int) -> None:
    if size >= MAX_GRAPH_BYTES:
        raise LimitError(f"the graph is {size_text(size)}; the limit is {size_text(MAX_GRAPH_BYTES)}.")


def decode_model(files: Mapping[str, bytes], path: str) -> Message:
    """The message lacks the content of its large constants, which `ModelFiles` holds."""
    name = graph_name(files)
    serialized = ModelFiles.of(files).without_constants(name)
    check_graph_size(len(serialized))
    message = SavedModel()
    damage: tuple[type[Exception], ...] = (DecodeError, ValueError, RecursionError)
    try:
        if name == BINARY_GRAPH:
            message.ParseFromString(serialized)
        else:
            from google.protobuf import text_format

            damage += (text_format.Error,)
            text_format.Parse(serialized.decode("utf-8-sig"), message, descriptor_pool=POOL)
    except damage as error:
        impostor = explain_impostor(storage.join(path, name), serialized[:HEAD_BYTES])
        raise impostor or CorruptCheckpointError(
            f"{name} is damaged or cut short ({str(error)[:300]}). Copy it again."
        ) from None
    if not message.meta_graphs:
        raise CorruptCheckpointError(f"{name} holds no graph. Copy it again.")
    return message


def choose_meta_graph(message: Message, tags: str | Iterable[str] | None) -> Message:
    """Without tags: the only meta graph, or else the one tagged `serve` alone."""
    if tags is None and len(message.meta_graphs) == 1:
        return message.meta_graphs[0]
    wanted = {"serve"} if tags is None else {tags} if isinstance(tags, str) else set(tags)
    for meta_graph in message.meta_graphs:
        if set(meta_graph.meta_info_def.tags) == wanted:
            return meta_graph
    known = ", ".join(str(sorted(each.meta_info_def.tags)) for each in message.meta_graphs)
    raise TagsNotFoundError(f"no graph has the tags {sorted(wanted)}. Choose tags from: {known}.")


def declared_assets(meta_graph: Message) -> list[Message]:
    if meta_graph.asset_file_def or ASSET_COLLECTION not in meta_graph.collection_def:
        return list(meta_graph.asset_file_def)
    try:
        return [
            AssetFileDef.FromString(each.value)
            for each in meta_graph.collection_def[ASSET_COLLECTION].any_list.value
        ]
    except DecodeError:
        raise CorruptCheckpointError("the graph's list of assets is damaged.") from None


class Assets(Mapping[bytes, bytes]):
    """Contents, by the path that the graph is given. A missing file fails only the op that opens it."""

    def __init__(self, names: Mapping[bytes, str], files: Mapping[str, bytes]) -> None:
        self._names, self._files = names, files

    def __getitem__(self, path: bytes) -> bytes:
        if (name := self._names[path]) not in self._files:
            raise CheckpointNotFoundError(f"the model's {name} is missing. Copy the whole directory.")
        return self._files[name]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def feed_assets(meta_graph: Message, graph: Graph, path: str, files: Mapping[str, bytes]) -> Assets:
    """Give each asset's tensor its path."""
    names = {}
    for asset in declared_assets(meta_graph):
        if not storage.is_inside(asset.filename):
            raise UnsupportedError(f"the asset {asset.filename!r} lies outside the model, so it is not read.")
        name = posixpath.normpath(f"assets/{asset.filename}")
        is_directory = name not in files and any(other.startswith(f"{name}/") for other in files)
        location = os.fsencode(f"{path}/{name}")
        if not is_directory:
            names[location] = name
        node = Edge.parse(asset.tensor_info.name).node
        graph.append(make_node(node, "Const", value=np.array(location, object), dtype=dtypes.OBJECT))
    return Assets(names, files)


def restore_op(meta_graph: Message, graph: Graph) -> str:
    """The name of the node that restores the variables, or "" if there is none.

    A TF1 Hub module has neither a saver nor an init op. As in TensorFlow, it gets the default saver.
    """
    collections = meta_graph.collection_def
    has_init_op = INIT_KEY in meta_graph.signature_def or any(key in collections for key in INIT_COLLECTIONS)
    if meta_graph.saver_def.restore_op_name or has_init_op or "variables" not in collections:
        return str(meta_graph.saver_def.restore_op_name)
    try:
        variables = list(map(VariableDef.FromString, collections["variables"].bytes_list.value))
    except DecodeError:
        raise CorruptCheckpointError("the graph's list of variables is damaged.") from None
    nodes = Nodes(graph)
    assignments = [
        _add_restore(nodes, graph[Edge.parse(each.variable_name).node], each) for each in variables
    ]
    return nodes.add("restore_all", "NoOp", [f"^{name}" for name in assignments])


def _add_restore(nodes: Nodes, declaration: Node, variable: Message) -> str:
    """The default saver's key is the variable's name, or for a part, the whole one's name and a slice."""
    name, part, shape_and_slice = declaration.name, variable.save_slice_info_def, ""
    if part.full_name:
        extents = ":".join(f"{at},{size}" for at, size in zip(part.var_offset, part.var_shape, strict=True))
        shape_and_slice = " ".join(map(str, [*part.full_shape, extents]))
    texts = ("", [part.full_name or name], [shape_and_slice])
    inputs = [nodes.constant(f"{name}/restore_argument", each) for each in texts]
    restored = nodes.add(f"{name}/restore", "RestoreV2", inputs, dtypes=[declaration.attr("dtype")])
    return nodes.add(
        f"{name}/restored", "AssignVariableOp" if variable.is_resource else "Assign", [name, restored]
    )


def init_targets(meta_graph: Message, graph: Graph) -> list[str]:
    """The nodes that the init op waits for, with the NoOps that only group them opened up."""
    pending = [Edge.parse(name).node for name in _init_ops(meta_graph)]
    seen, targets = set(pending), []
    for name in pending:
        if graph[name].op != "NoOp":
            targets.append(name)
            continue
        fresh = [each for each in dict.fromkeys(graph[name].controls) if each not in seen]
        seen.update(fresh)
        pending += fresh
    return targets


def _init_ops(meta_graph: Message) -> list[str]:
    """A model with no init op, such as a TF1 Hub module, has its tables' initializers run instead."""
    if INIT_KEY in meta_graph.signature_def:
        return [info.name for info in meta_graph.signature_def[INIT_KEY].outputs.values()]
    for key in (*INIT_COLLECTIONS, _TABLE_INITIALIZERS):
        if key in meta_graph.collection_def:
            return list(meta_graph.collection_def[key].node_list.value)
    return []
