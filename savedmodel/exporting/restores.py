"""Edits to a loaded graph's restore ops, for the rare tensors that cannot be saved just as they were."""

from collections.abc import Iterator, Mapping, Sequence

from formats import dtypes
from formats.errors import UnsupportedError
from formats.interface import decode_name, encode_name
from formats.protos.graph import decode_attr, encode_attr
from formats.protos.schema import Message
from savedmodel.graph.body import Graph
from savedmodel.loading.restore_graph import Restored


def _graphs(meta_graph: Message) -> Iterator[Graph]:
    yield Graph(meta_graph.graph_def.node)
    for function in meta_graph.graph_def.library.function:
        yield Graph(function.node_def, function.signature.name)


def restore_in_own_dtype(message: Message, widened: Sequence[Restored]) -> None:
    """Make the Cast on each of these routes do nothing."""
    if len(message.meta_graphs) > 1 or any(len({node.scope for node in each.route}) > 1 for each in widened):
        keys = sorted({each.tensor.key for each in widened})
        raise UnsupportedError(f"the graph casts {keys} as it restores them, in a way that cannot be saved.")
    graphs = {graph.scope: graph.protos for graph in _graphs(message.meta_graphs[0])}
    for tensor, position, (reader, *route) in widened:
        number, nodes = dtypes.stored_type_of(tensor.dtype).number, graphs[reader.scope]
        nodes[reader.name].attr["dtypes"].list.type[position] = number
        for node in route:
            nodes[node.name].attr["SrcT" if node.op == "Cast" else "T"].type = number


def restore_parts_whole(message: Message, keys: Mapping[tuple[str, str], str]) -> None:
    """Read each (key, slice) as a whole tensor under its new key, in every meta graph."""
    for graph in (graph for meta_graph in message.meta_graphs for graph in _graphs(meta_graph)):
        for node in [graph[proto.name] for proto in graph if proto.op == "RestoreV2"]:
            sources = [graph[edge.node].proto for edge in node.inputs[1:]]
            if [source.op for source in sources] != ["Const", "Const"]:
                continue
            names, slices = (decode_attr(source.attr["value"]) for source in sources)
            for position in range(names.size):
                part = decode_name(names.flat[position]), decode_name(slices.flat[position])
                if part in keys:
                    names.flat[position], slices.flat[position] = encode_name(keys[part]), b""
            for source, value in zip(sources, (names, slices), strict=True):
                source.attr["value"].CopyFrom(encode_attr(value))
