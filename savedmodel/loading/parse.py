"""Parses a SavedModel from the bytes of its files. Nothing here reads a file or a weight."""

import dataclasses
from collections.abc import Iterable, Mapping
from types import MappingProxyType

import numpy as np

from formats.dtypes import Array
from formats.errors import CorruptCheckpointError, UnsupportedError, located
from formats.protos.schema import Message
from savedmodel.core.calling import Specialization
from savedmodel.graph.body import Body, Graph, Library, Node
from savedmodel.graph.effects import Analysis
from savedmodel.graph.executor import Executable, Frame
from savedmodel.graph.program import Program, damage_reported
from savedmodel.graph.resources import Resource, text_attr
from savedmodel.graph.state.tables import Table
from savedmodel.loading import messages
from savedmodel.loading.model_files import ModelFiles
from savedmodel.loading.objects import SavedObjects
from savedmodel.loading.parsed import ParsedFunction, ParsedModel, ParsedTable, ParsedVariable
from savedmodel.loading.restore_graph import Restores, StoredTensor, trace_restore
from savedmodel.loading.signatures import HIDDEN_KEYS, parse_signature
from savedmodel.values.nest import unique
from savedmodel.values.object_graph import ObjectGraph
from savedmodel.values.specs import as_partial_shape


def parse(
    files: Mapping[str, bytes], *, path: str = "model", tags: str | Iterable[str] | None = None
) -> ParsedModel:
    """`files` holds the graph and the assets by relative path. `path` only names the model."""
    with located(path), damage_reported():
        return _parse(ModelFiles.of(files), path, tags)


def _parse(files: ModelFiles, path: str, tags: str | Iterable[str] | None) -> ParsedModel:
    message = messages.decode_model(files, path)
    meta_graph = messages.choose_meta_graph(message, tags)
    graph = Graph(meta_graph.graph_def.node)
    analysis = Analysis(Library(meta_graph.graph_def.library.function, files.constants))
    assets = messages.feed_assets(meta_graph, graph, path, files)
    restore_op = messages.restore_op(meta_graph, graph)
    restores = trace_restore(analysis, graph, restore_op) if restore_op else Restores()
    objects = SavedObjects(meta_graph, analysis, graph)
    nodes, stored = objects.find_variables(restores)
    stored |= {resource: each.tensor for resource, each in restores.variables.items()}

    initializers, init = _initializers(meta_graph, analysis, graph)
    lacking = _lacking(restores, initializers.values())
    signatures = {
        key: _limited(each, lacking)
        for key, each in _signatures(meta_graph, analysis, graph, objects).items()
    }
    functions = {node: _limited(each, lacking) for node, each in objects.functions().items()}
    called = [trace.program for each in (*signatures.values(), *functions.values()) for trace in each.traces]
    programs = called if init is None else [init, *called]

    touched = [each for program in called for each in (*program.effects.reads, *program.effects.writes)]
    structure = _with_strays(objects.structure, nodes, [*stored, *touched])
    variables = {
        resource: _variable(resource, node, nodes.get(resource), structure, objects)
        for resource, node in analysis.declarations.items()
        if resource.kind not in ("table", "local")
    }
    rows = _request_rows(stored, variables, restores)
    used = dict.fromkeys(resource for program in programs for resource in program.effects.reads)
    return ParsedModel(
        path=path,
        files=files,
        tags=frozenset(meta_graph.meta_info_def.tags),
        message=message,
        meta_graph=meta_graph,
        graph=graph,
        library=analysis.library,
        restores=restores,
        objects=structure,
        variables=MappingProxyType(variables),
        tables=MappingProxyType(_tables(analysis, graph, restores)),
        functions=MappingProxyType(functions),
        signatures=MappingProxyType(signatures),
        initializers=MappingProxyType(initializers),
        init=init,
        assets=assets,
        request=MappingProxyType(
            {name: row for each in [*used, *rows] for name, row in rows.get(each, {}).items()}
        ),
        used=frozenset(name for resource in used for name in rows.get(resource, ())),
        written=frozenset(
            variables[each].name
            for program in programs
            for each in program.effects.writes
            if each in variables
        ),
    )


def _initializers(
    meta_graph: Message, analysis: Analysis, graph: Graph
) -> tuple[dict[str, Program], Program | None]:
    """The parts of the init op, and one program of those that we can run."""
    targets = messages.init_targets(meta_graph, graph)
    parts = {name: Program(analysis, Body(graph, targets=[name])) for name in targets}
    runnable = [name for name, program in parts.items() if not _missing(program)]
    return parts, Program(analysis, Body(graph, targets=runnable)) if runnable else None


def _signatures(
    meta_graph: Message, analysis: Analysis, graph: Graph, objects: SavedObjects
) -> dict[str, ParsedFunction]:
    found = {
        key: parse_signature(analysis, graph, meta_graph.signature_def[key])
        for key in sorted(meta_graph.signature_def.keys() - HIDDEN_KEYS)
    }
    for key, node in objects.signatures().items():
        # A SignatureDef with no outputs has nothing that leads to its call.
        if key not in found or not meta_graph.signature_def[key].outputs:
            found[key] = objects.function(node)
    return found


def _lacking(restores: Restores, initializers: Iterable[Program]) -> dict[Resource, set[str]]:
    """The resources that cannot get their first value, and the ops that it would take."""
    lacking = {resource: {f"{op} (to restore {resource})"} for resource, op in restores.lacking.items()}
    for program in initializers:
        for resource in program.effects.writes if _missing(program) else ():
            lacking.setdefault(resource, set()).update(_missing(program))
    return lacking


def _missing(program: Program) -> tuple[str, ...]:
    return Specialization(program).missing_ops


def _limited(function: ParsedFunction, lacking: Mapping[Resource, set[str]]) -> ParsedFunction:
    if not lacking:
        return function
    traces = []
    for trace in function.traces:
        ops = {op for resource in trace.program.effects.reads for op in lacking.get(resource, ())}
        traces.append(dataclasses.replace(trace, lacks=tuple(sorted(ops))))
    return function._replace(traces=tuple(traces))


def _with_strays(
    objects: ObjectGraph, nodes: dict[Resource, int], resources: Iterable[Resource]
) -> ObjectGraph:
    """Hang each variable that is no object, as in a TF1 model, on the root, and add it to `nodes`."""
    graph = ObjectGraph(list(objects.kinds), [dict(edges) for edges in objects.children], objects.slots)
    root = graph.children[0]
    for resource in [resource for resource, node in nodes.items() if node not in objects.paths]:
        del nodes[resource]
    for resource in resources:
        if resource.kind != "table" and resource not in nodes:
            name = resource.name if resource.name not in root else f"{resource.container}__{resource.name}"
            nodes[resource] = root[unique(name, root)] = graph.add("leaf")
    return graph


def _variable(
    resource: Resource, declaration: Node, node: int | None, structure: ObjectGraph, objects: SavedObjects
) -> ParsedVariable:
    dtype, shape = declaration.attr("dtype"), as_partial_shape(declaration.attr("shape", None))
    if not isinstance(dtype, np.dtype):
        raise declaration.damaged("has no dtype")
    return ParsedVariable(
        name=f"<{resource.container} {resource.name}>" if node is None else structure.names[node],
        node=node,
        container=text_attr(declaration, "container"),
        shared_name=resource.name,
        dtype=dtype,
        shape=shape,
        trainable=node is not None and (node >= len(objects.nodes) or objects.nodes[node].variable.trainable),
    )


def _constant_inputs(node: Node, analysis: Analysis, graph: Graph) -> list[Array]:
    """The values of a declaration's inputs, which are a dense table's empty and deleted keys."""
    if not node.inputs:
        return []
    graph = analysis.library.body(node.scope).graph if node.scope else graph
    plan = Program(Analysis(analysis.library), Body(graph, outputs=node.inputs)).compiled
    if not isinstance(plan, Executable):
        raise UnsupportedError(f"the empty key of {node} needs {', '.join(plan)}.")
    return list(plan.run(Frame({}), ()))


def _tables(analysis: Analysis, graph: Graph, restores: Restores) -> dict[Resource, ParsedTable]:
    keys = {at: (first.tensor.key, second.tensor.key) for at, (first, second) in restores.tables.items()}
    return {
        resource: ParsedTable(
            Table.declared_by(node, _constant_inputs(node, analysis, graph)), keys.get(resource)
        )
        for resource, node in analysis.declarations.items()
        if resource.kind == "table"
    }


def _request_rows(
    stored: Mapping[Resource, StoredTensor], variables: Mapping[Resource, ParsedVariable], restores: Restores
) -> dict[Resource, dict[str, StoredTensor]]:
    rows = {table: {each.tensor.key: each.tensor for each in pair} for table, pair in restores.tables.items()}
    for resource, tensor in stored.items():
        variable = variables[resource]
        if tensor.dtype != variable.dtype:
            raise CorruptCheckpointError(
                f"the graph is damaged: it restores {tensor.dtype} into the {variable.dtype} {resource}."
            )
        rows[resource] = {variable.name: tensor._replace(shape=variable.shape)}
    return rows
