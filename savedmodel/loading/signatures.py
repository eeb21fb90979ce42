"""Turns a meta graph's SignatureDefs into functions over its top-level graph."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from formats import dtypes
from formats.dtypes import Array
from formats.errors import CorruptCheckpointError
from formats.protos.schema import Message
from formats.protos.tensors import decode_shape, decode_tensor
from savedmodel.core.calling import Specialization, keyword_parameters
from savedmodel.graph.body import PLACEHOLDERS, Body, Edge, Graph
from savedmodel.graph.effects import Analysis
from savedmodel.graph.program import Program
from savedmodel.loading.parsed import ParsedFunction
from savedmodel.values.nest import IndexPath
from savedmodel.values.specs import SparseSpec, TensorSpec

INIT_KEY = "__saved_model_init_op"
HIDDEN_KEYS = frozenset({INIT_KEY, "__saved_model_train_op"})
_FED = PLACEHOLDERS | {"PlaceholderWithDefault"}


def parse_signature(analysis: Analysis, graph: Graph, signature: Message) -> ParsedFunction:
    feeds: list[Edge] = []
    fetches: list[Edge] = []
    inputs = {key: _spec(graph, signature.inputs[key], feeds) for key in sorted(signature.inputs)}
    outputs, targets = {}, []
    for key in sorted(signature.outputs):
        info = signature.outputs[key]
        if info.name and not info.dtype and ":" not in info.name:  # an op to run, such as a training step
            targets.append(info.name)
        else:
            outputs[key] = _spec(graph, info, fetches)
    labels = _correct_dtypes(graph, signature, inputs)
    program = Program(analysis, Body(graph, feeds, fetches, targets))
    trace = Specialization(program, kwargs=inputs, results=outputs, labels=labels)
    traces = (trace, *_from_placeholders(analysis, signature, trace))
    return ParsedFunction(
        traces, keyword_parameters(inputs, _defaults(analysis, graph, signature)), signature.method_name
    )


def _from_placeholders(
    analysis: Analysis, signature: Message, trace: Specialization
) -> Iterator[Specialization]:
    """A trace that takes only the placeholders, if the signature's other inputs are computed from those.

    An Estimator's `eval` signature lists its parsed features as inputs, and a session need not be fed them.
    """
    body = trace.program.body
    fed = {key: edge for key in trace.kwargs if (edge := Edge.parse(signature.inputs[key].name)).node}
    fed = {key: edge for key, edge in fed.items() if body.graph[edge.node].op in _FED}
    if 0 < len(fed) < len(trace.kwargs):
        shorter = Body(body.graph, list(fed.values()), body.outputs, body.targets)
        program = Program(analysis, shorter)
        if not program.effects.missing and not any(node.op in PLACEHOLDERS for node in shorter.order):
            yield Specialization(
                program, kwargs={key: trace.kwargs[key] for key in fed}, results=trace.results
            )


def _defaults(analysis: Analysis, graph: Graph, signature: Message) -> dict[str, Array]:
    """The signature's own, and the constants of placeholders that a session need not be fed."""
    defaults = {}
    for key, info in signature.inputs.items():
        if key in signature.defaults:
            defaults[key] = decode_tensor(signature.defaults[key])
        elif info.name and (node := graph[Edge.parse(info.name).node]).op == "PlaceholderWithDefault":
            source = graph[node.inputs[0].node]
            if source.op == "Const":
                defaults[key] = analysis.library.constants.decode(source.tensor)
    for value in defaults.values():
        value.flags.writeable = False  # so that a result which is a view of it gets copied
    return defaults


def _correct_dtypes(graph: Graph, signature: Message, inputs: dict[str, Any]) -> dict[IndexPath, TensorSpec]:
    """An early exporter called serialized examples floats. A session goes by the placeholder, as do we."""
    declared: dict[IndexPath, TensorSpec] = {}
    for key, spec in inputs.items():
        if type(spec) is TensorSpec:
            node = graph[Edge.parse(signature.inputs[key].name).node]
            if node.op in PLACEHOLDERS and node.attr("dtype") != spec.dtype:
                declared[key,], inputs[key] = spec, TensorSpec(spec.shape, node.attr("dtype"))
    return declared


def _spec(graph: Graph, info: Message, edges: list[Edge]) -> Any:
    """The spec for a TensorInfo, whose tensors are added to `edges`."""
    encoding = info.WhichOneof("encoding")
    if encoding == "composite_tensor":
        return tuple(_spec(graph, each, edges) for each in info.composite_tensor.components)
    # The earliest exporters wrote neither a shape nor a dtype.
    shape = decode_shape(info.tensor_shape) if info.HasField("tensor_shape") else None
    if encoding == "coo_sparse":
        sparse = info.coo_sparse
        names = sparse.indices_tensor_name, sparse.values_tensor_name, sparse.dense_shape_tensor_name
        edges += map(Edge.parse, names)
        return SparseSpec(shape, dtypes.from_number(info.dtype).dtype)
    edges.append(Edge.parse(info.name))
    node = graph[edges[-1].node]
    dtype = dtypes.from_number(info.dtype).dtype if info.dtype else node.attr("dtype", node.attr("T", None))
    if not isinstance(dtype, np.dtype):
        raise CorruptCheckpointError(f"a signature gives no dtype for {info.name!r}, nor does the graph.")
    return TensorSpec(shape, dtype)
