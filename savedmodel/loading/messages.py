"""From a model's files to one of its meta graphs, with its assets and its init op."""

import os
import posixpath
from collections.abc import Iterable, Mapping

import numpy as np
from google.protobuf.message import DecodeError

from formats import dtypes, storage
from formats.codecs.wrong_files import HEAD_BYTES, explain_impostor
from formats.discovery.locate import GRAPH_FILES
from formats.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    LimitError,
    UnsupportedError,
    size_text,
)
from formats.limits import MAX_GRAPH_BYTES
from formats.protos.graph import make_node
from formats.protos.saved_model import AssetFileDef, SavedModel
from formats.protos.schema import POOL, Message
from savedmodel.errors import TagsNotFoundError
from savedmodel.graph.body import Edge, Graph
from savedmodel.loading.signatures import INIT_KEY

BINARY_GRAPH, TEXT_GRAPH, CHUNKED_GRAPH = GRAPH_FILES
ASSET_COLLECTION = "saved_model_assets"
INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")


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


def check_graph_size(size: int) -> None:
    if size >= MAX_GRAPH_BYTES:
        raise LimitError(f"the graph is {size_text(size)}; the limit is {size_text(MAX_GRAPH_BYTES)}.")


def decode_model(files: Mapping[str, bytes], path: str) -> Message:
    name = graph_name(files)
    check_graph_size(len(files[name]))
    message = SavedModel()
    damage: tuple[type[Exception], ...] = (DecodeError, ValueError, RecursionError)
    try:
        if name == BINARY_GRAPH:
            message.ParseFromString(files[name])
        else:
            from google.protobuf import text_format

            damage += (text_format.Error,)
            text_format.Parse(files[name].decode("utf-8-sig"), message, descriptor_pool=POOL)
    except damage as error:
        impostor = explain_impostor(storage.join(path, name), files[name][:HEAD_BYTES])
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


def feed_assets(
    meta_graph: Message, graph: Graph, path: str, files: Mapping[str, bytes]
) -> dict[bytes, bytes]:
    """Give each asset's tensor its path, and return the contents by those paths."""
    contents = {}
    for asset in declared_assets(meta_graph):
        if not storage.is_inside(asset.filename):
            raise UnsupportedError(f"the asset {asset.filename!r} lies outside the model, so it is not read.")
        name = posixpath.normpath(f"assets/{asset.filename}")
        is_directory = name not in files and any(other.startswith(f"{name}/") for other in files)
        if name not in files and not is_directory:
            raise CheckpointNotFoundError(f"the model's {name} is missing. Copy the whole directory.")
        location = os.fsencode(f"{path}/{name}")
        if not is_directory:
            contents[location] = files[name]
        node = Edge.parse(asset.tensor_info.name).node
        graph.append(make_node(node, "Const", value=np.array(location, object), dtype=dtypes.OBJECT))
    return contents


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
    if INIT_KEY in meta_graph.signature_def:
        return [info.name for info in meta_graph.signature_def[INIT_KEY].outputs.values()]
    for key in INIT_COLLECTIONS:
        if key in meta_graph.collection_def:
            return list(meta_graph.collection_def[key].node_list.value)
    return []
