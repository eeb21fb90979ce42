"""Follows a model's restore op, to learn which checkpoint key fills which variable or table.

Names say nothing here: two variables may have the same one, and a saver may use any key.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from formats.dtypes import DType
from formats.errors import UnsupportedError
from formats.interface import decode_name
from savedmodel.graph.body import IDENTITIES, Body, Edge, Graph, Node
from savedmodel.graph.effects import Analysis
from savedmodel.graph.program import Program
from savedmodel.graph.resources import DECLARATIONS, Resource, declared_by
from savedmodel.values.specs import PartialShape


class StoredTensor(NamedTuple):
    """One row of the restore request. `dtype` and `shape` are the result's, as far as the graph knows."""

    key: str
    shape_and_slice: str
    stored_dtype: DType
    dtype: DType
    shape: PartialShape = None
    truncate: bool = False


class Restored(NamedTuple):
    """A tensor on its way from the checkpoint, with the nodes that it has passed: a restore op first."""

    tensor: StoredTensor
    position: int
    route: tuple[Node, ...]


@dataclass
class Restores:
    variables: dict[Resource, Restored] = field(default_factory=dict)
    tables: dict[Resource, tuple[Restored, Restored]] = field(default_factory=dict)
    lacking: dict[Resource, str] = field(default_factory=dict)
    """Those that are restored through an op that we cannot follow, and that op."""
    foreign: set[str] = field(default_factory=set)
    """The ops that restore anything other than a variable or a table of ours."""


def trace_restore(analysis: Analysis, graph: Graph, target: str) -> Restores:
    body = Body(graph, targets=[Edge.parse(target.removeprefix("^")).node])
    Program(analysis, body)  # refuses cycles, recursion and calls that do not fit
    restores = Restores()
    _follow(analysis, body, [], restores)
    return restores


def _follow(analysis: Analysis, body: Body, arguments: Sequence[Any], restores: Restores) -> list[Any]:
    """Each value is a Resource, a Restored, or else the Node that made it."""
    made: dict[str, Sequence[Any]] = {
        edge.node: [value] for edge, value in zip(body.inputs, arguments, strict=True)
    }

    def value_of(edge: Edge) -> Any:
        outputs = made[edge.node]
        return outputs[edge.position] if edge.position < len(outputs) else body.graph[edge.node]

    for node in body.order:
        inputs = [value_of(edge) for edge in node.inputs]
        if analysis.library.is_call(node):
            (callee,) = analysis.library.callees(node)
            made[node.name] = _follow(analysis, analysis.library.body(callee), inputs, restores)
        else:
            made[node.name] = _visit(node, inputs, restores)
    return [value_of(edge) for edge in body.outputs]


def _visit(node: Node, inputs: Sequence[Any], restores: Restores) -> Sequence[Any]:
    if node.op in DECLARATIONS:
        return [declared_by(node)]
    if node.op in IDENTITIES:
        return [
            each._replace(route=(*each.route, node)) if isinstance(each, Restored) else each
            for each in inputs
        ]
    match node.op, inputs:
        case "RestoreV2" | "RestoreSlice" | "Restore", [_, names, *slices]:
            return _read(node, names, slices)
        case "Cast", [Restored() as source] if source.tensor.dtype == source.tensor.stored_dtype:
            tensor = source.tensor._replace(dtype=node.attr("DstT"), truncate=node.attr("Truncate", False))
            return [source._replace(tensor=tensor, route=(*source.route, node))]
        case "Assign" | "AssignVariableOp", [Resource() as variable, Restored() as source]:
            restores.variables[variable] = source
        case "LookupTableImport" | "LookupTableImportV2", [
            Resource() as table,
            Restored() as keys,
            Restored() as values,
        ]:
            restores.tables[table] = keys, values
        case "Assign" | "AssignVariableOp", [Resource() as variable, source]:
            restores.lacking[variable] = source.op if isinstance(source, Node) else node.op
        case _, [first, *_] if any(isinstance(each, Restored) for each in inputs):
            restores.foreign.add(node.op)
            if isinstance(first, Resource):
                restores.lacking[first] = node.op
    return ()


def _read(node: Node, names: Any, slices: Sequence[Any]) -> list[Restored]:
    keys = _texts(node, names)
    specs = _texts(node, slices[0]) if slices else [""]
    dtypes = node.attr("dtypes") if node.op == "RestoreV2" else (node.attr("dt"),)
    if not len(keys) == len(specs) == len(dtypes):
        raise node.damaged(f"has {len(keys)} names, {len(specs)} slices and {len(dtypes)} dtypes")
    rows = zip(keys, specs, dtypes, strict=True)
    return [
        Restored(StoredTensor(key, spec, dtype, dtype), at, (node,))
        for at, (key, spec, dtype) in enumerate(rows)
    ]


def _texts(node: Node, source: Any) -> list[str]:
    if not isinstance(source, Node) or source.op != "Const":
        raise UnsupportedError(f"{node} computes the names that it restores; they must be constants.")
    value = source.attr("value")
    if not isinstance(value, np.ndarray) or value.dtype != object:
        raise node.damaged("is given names that are not text")
    return list(map(decode_name, value.ravel().tolist()))
