"""`freeze`: a model with only its signatures, in which what they never write is constant."""

from collections.abc import Iterable, Mapping

from formats import dtypes
from formats.dtypes import OBJECT, Array
from formats.errors import LimitError, UnsupportedError, size_text
from formats.limits import MAX_GRAPH_BYTES
from formats.protos.saved_model import SavedModel
from formats.protos.schema import Message
from savedmodel.core.function import PREDICT_METHOD
from savedmodel.core.module import Module
from savedmodel.exporting import pieces
from savedmodel.exporting.constants import Freezer
from savedmodel.exporting.snapshot import ModuleSnapshot, serialize, take_snapshot
from savedmodel.graph.body import Body, Edge, Graph
from savedmodel.graph.effects import Analysis
from savedmodel.graph.nodes import Nodes
from savedmodel.graph.program import damage_reported
from savedmodel.graph.resources import ANONYMOUS, DECLARATIONS, Resource, declared_by
from savedmodel.loading import messages
from savedmodel.loading.binding import bind_arrays
from savedmodel.loading.parse import parse
from savedmodel.loading.parsed import ParsedModel


def freeze(module: Module) -> Module:
    """A new module with the same signatures, and no other functions. It shares nothing with `module`.

    Variables that no signature writes become constants, and those that none uses are dropped.
    """
    snapshot = take_snapshot(module)
    parsed = snapshot.parsed
    _check_freezable(parsed)
    with damage_reported():
        return _freeze(snapshot, parsed)


def _freeze(snapshot: ModuleSnapshot, parsed: ParsedModel) -> Module:
    analysis = Analysis(parsed.library)
    body, initializers = _needed(parsed, analysis)
    effects = analysis.effects(body, ())
    touched = {*effects.reads, *effects.writes} | {
        declared_by(node) for node in body.order if node.op in DECLARATIONS
    }
    changing = {*effects.writes, *analysis.ambiguous}
    frozen = [
        each
        for each in parsed.variables
        if each in touched and each not in changing and snapshot.has_value(each)
    ]
    _check_size(snapshot, frozen)
    freezer = Freezer(analysis, {resource: snapshot.value(resource) for resource in frozen})

    message = SavedModel(saved_model_schema_version=1)
    meta_graph = message.meta_graphs.add(meta_info_def=parsed.meta_graph.meta_info_def)
    graph_def = meta_graph.graph_def
    graph_def.versions.CopyFrom(parsed.meta_graph.graph_def.versions)
    freezer.rewrite(body, effects, graph_def.node)
    graph_def.library.function.extend(pieces.reachable(graph_def.node, freezer.functions).values())
    parsed.library.constants.put_back_in_graph(graph_def)
    nodes = Nodes(graph_def.node)
    _add_signatures(meta_graph, nodes, parsed)
    _add_init(meta_graph, nodes, parsed, initializers)
    stored = _add_state(meta_graph, nodes, snapshot, analysis, touched.difference(frozen))

    files = {name: parsed.files[name] for name in parsed.files if name.startswith("assets")}
    result = parse({**files, messages.BINARY_GRAPH: serialize(message)}, path=parsed.path)
    return bind_arrays(result, {name: stored[row.key] for name, row in result.request.items()})


def _check_freezable(parsed: ParsedModel) -> None:
    if not parsed.signatures:
        raise UnsupportedError("the model has no signatures, and a frozen model keeps nothing else.")
    for signature in parsed.signatures.values():
        if signature.problem:
            raise signature.problem
    traces = [signature.traces[0] for signature in parsed.signatures.values()]
    ops = sorted({*parsed.restores.foreign, *parsed.restores.lacking.values()})
    if ops and any(trace.lacks or trace.program.effects.missing for trace in traces):
        raise UnsupportedError(
            f"the model restores state through {', '.join(ops)}, which freezing would lose."
        )


def _needed(parsed: ParsedModel, analysis: Analysis) -> tuple[Body, list[str]]:
    """All that the signatures use, and the initializers that must stay with it."""
    graph = Graph(parsed.graph)
    assets = {Edge.parse(each.tensor_info.name).node for each in messages.declared_assets(parsed.meta_graph)}
    for proto in parsed.meta_graph.graph_def.node:
        if proto.name in assets:  # as it was before it was given this copy's path
            graph.append(proto)
    bodies = [signature.traces[0].program.body for signature in parsed.signatures.values()]
    edges = [edge for body in bodies for edge in (*body.inputs, *body.outputs)]
    targets = [name for body in bodies for name in body.targets]
    initializers: list[str] = []
    while True:
        body = Body(graph, outputs=edges, targets=[*targets, *initializers])
        effects = analysis.effects(body, ())
        # A path must be set anew wherever the model is loaded, and so no string is taken for a constant.
        unfrozen = {
            each
            for each in effects.reads
            if each not in parsed.variables or parsed.variables[each].dtype == OBJECT
        }
        unfrozen.update(effects.writes)
        wanted = [
            name
            for name, program in parsed.initializers.items()
            if not unfrozen.isdisjoint(program.effects.writes)
            or (
                program.effects.missing
                and (not program.effects.writes or program.effects.writes.keys() & effects.reads)
            )
        ]
        if wanted == initializers:
            return body, initializers
        initializers = wanted


def _check_size(snapshot: ModuleSnapshot, frozen: Iterable[Resource]) -> None:
    size = sum(snapshot.nbytes(resource) for resource in frozen)
    if size >= MAX_GRAPH_BYTES:
        raise LimitError(
            f"freezing would put {size_text(size)} of constants in the graph, and a graph is one protocol "
            "buffer, which holds at most 2 GiB. Save the model unfrozen: variables have no such limit."
        )


def _add_signatures(meta_graph: Message, nodes: Nodes, parsed: ParsedModel) -> None:
    for key, signature in parsed.signatures.items():
        definition, trace = meta_graph.signature_def[key], signature.traces[0]
        body = trace.program.body
        if key in parsed.meta_graph.signature_def and parsed.meta_graph.signature_def[key].outputs:
            definition.CopyFrom(parsed.meta_graph.signature_def[key])
            for info in definition.outputs.values():
                info.dtype = info.dtype and dtypes.from_number(info.dtype).number  # no longer a reference
            continue
        definition.method_name = PREDICT_METHOD
        for infos, specs, edges in (
            (definition.inputs, trace.inputs, body.inputs),
            (definition.outputs, trace.outputs, body.outputs),
        ):
            for (path, spec), edge in zip(specs.items(), edges, strict=True):
                infos[str(path[-1])].CopyFrom(pieces.tensor_info(f"{edge.node}:{edge.position}", spec))
        if not definition.outputs:
            label, spec = pieces.DONE
            done = nodes.constant(f"{key}/{label}", True, [f"^{name}" for name in body.targets])
            definition.outputs[label].CopyFrom(pieces.tensor_info(f"{done}:0", spec))


def _add_init(meta_graph: Message, nodes: Nodes, parsed: ParsedModel, initializers: list[str]) -> None:
    names = {node.name for node in meta_graph.graph_def.node}
    for asset in messages.declared_assets(parsed.meta_graph):
        if Edge.parse(asset.tensor_info.name).node in names:
            meta_graph.asset_file_def.append(asset)
    if initializers:
        init = nodes.add("init_all", "NoOp", [f"^{name}" for name in initializers])
        meta_graph.collection_def[messages.INIT_COLLECTIONS[0]].node_list.value.append(init)


def _add_state(
    meta_graph: Message, nodes: Nodes, snapshot: ModuleSnapshot, analysis: Analysis, kept: set[Resource]
) -> Mapping[str, Array]:
    """Restore the variables and tables that stay. Returns their values by checkpoint key."""
    parsed = snapshot.parsed
    declarations = {node.name: node for node in meta_graph.graph_def.node}
    stored: dict[str, Array] = {}
    targets = []
    for resource in sorted(kept):
        if resource in parsed.tables:
            keys, table = parsed.tables[resource].stored, snapshot.table(resource)
            values = dict(zip(keys, (table.keys, table.values), strict=True)) if keys else {}
        else:
            name = parsed.variables[resource].name
            values = {name: snapshot.value(resource)} if name in parsed.request else {}
        declared = analysis.declarations[resource]
        if declared.scope:  # named in a function, so the restore op needs a handle of its own
            nodes.add(resource.name, declared.op, **declared.proto.attr)
        declaration = meta_graph.graph_def.node[-1] if declared.scope else declarations[declared.name]
        _give_shared_name(declaration)
        if values:
            stored |= values
            targets.append((declaration, list(values)))
    pieces.add_restore(meta_graph, nodes, targets)
    return stored


def _give_shared_name(declaration: Message) -> None:
    """A session would make an anonymous variable or table anew for each run."""
    if declaration.op.startswith("Anonymous"):
        declaration.op = f"{declaration.op.removeprefix('Anonymous')}V2"
    elif "shared_name" not in declaration.attr or declaration.attr["shared_name"].s != ANONYMOUS.encode():
        return
    declaration.attr["shared_name"].s = declaration.name.encode()
