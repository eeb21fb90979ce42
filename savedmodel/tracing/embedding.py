"""Calls from a traced method to a function that is already a graph: a loaded one, or a signature."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from formats import dtypes
from formats.protos.graph import FunctionDef, make_node
from formats.protos.schema import Message
from savedmodel import ops
from savedmodel.core.calling import Specialization
from savedmodel.core.function import Function
from savedmodel.core.tracer import TracingError, refusal
from savedmodel.exporting import pieces
from savedmodel.graph import kernels
from savedmodel.graph.body import SWITCHES, Edge, Library, Node
from savedmodel.graph.nodes import call_attrs
from savedmodel.graph.program import Program
from savedmodel.graph.resources import DECLARATIONS, REFERENCE_VARIABLES, Resource, declared_by
from savedmodel.tracing import dims, graph
from savedmodel.tracing.arguments import bind_arguments
from savedmodel.tracing.tensor import Tensor, output_of
from savedmodel.values import nest
from savedmodel.values.specs import TensorSpec

_OUTPUT_NAMES = {"ReadVariableOp": "value", "VarIsInitializedOp": "is_initialized"}
_OUTPUT_NAMES |= dict.fromkeys(REFERENCE_VARIABLES, "value")  # each becomes a read


def call(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Add a call to a copy of the function's graph, which works on the same variables."""
    if function.missing_ops:
        raise refusal(f"function {function.name!r} cannot run: it needs {', '.join(function.missing_ops)}.")
    trace, inputs = _choose(function, args, kwargs)
    results = list(_specs(trace.results))
    if any(type(spec) is not TensorSpec for spec in results):
        raise refusal(f"function {function.name!r} gives a sparse tensor, which a traced method cannot hold.")
    program, variables = trace.program, function.definition.variables
    entry, resources = _as_function(program, [each.spec for each in inputs], results)
    touched = [*program.effects.reads, *program.effects.writes]
    if (
        not {*touched} <= {*resources} <= variables.keys()
        or any(each.kind == "reference" for each in program.effects.writes)
        or any(node.op in SWITCHES for node in program.body.order)
    ):
        raise refusal(
            f"function {function.name!r} uses lookup tables, or TF1 assignments or branches, which a traced "
            "method cannot take in. Call it outside the method, and pass its result in."
        )
    inside = graph.current()
    entry, *_ = copies = _renamed(entry, program.library)
    inside.functions |= {each.signature.name: each for each in copies}
    handles = [inside.handle(variables[each].cell, variables[each]) for each in resources]
    touches: dict[Hashable, bool] = {variables[each].cell: each in program.effects.writes for each in touched}
    name = inside.add(
        "StatefulPartitionedCall", [*(x.output for x in inputs), *handles], call_attrs(entry), touches
    )
    outputs = (
        output_of(f"{name}:output:{at}", x.dtype, dims.from_partial(x.shape)) for at, x in enumerate(results)
    )
    return _packed(trace.results, outputs)


def _choose(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Specialization, list[Tensor]]:
    """The trace that the arguments fit, and its inputs. One with their own dtypes is preferred."""
    given = {leaf.dtype for leaf in nest.flatten((args, kwargs)).values() if hasattr(leaf, "dtype")}
    problems = []
    for trace in sorted(
        function.traces, key=lambda each: given != {spec.dtype for spec in each.inputs.values()}
    ):
        try:
            bound = bind_arguments(function.name, function.parameters, trace.args, trace.kwargs, args, kwargs)
        except TracingError as error:
            problems.append(error)
        else:
            return trace, list(_in_order([*trace.args, *trace.kwargs.values()], bound))
    raise problems[0]


def _in_order(spec: Any, value: Any) -> Iterator[Any]:
    """The leaves of `value` that have specs, in a program's order: a dict's as it lists them, not sorted."""
    if isinstance(spec, TensorSpec):
        yield value
    elif isinstance(spec, dict | list | tuple):
        for key in spec if isinstance(spec, dict) else range(len(spec)):
            yield from _in_order(spec[key], value[key])


def _specs(structure: Any) -> Iterator[TensorSpec]:
    return _in_order(structure, structure)


def _packed(structure: Any, tensors: Iterator[Tensor]) -> Any:
    paths = _in_order(structure, nest.map_with_paths(lambda path, _: path, structure))
    by_path = dict(zip(paths, tensors, strict=True))
    return nest.map_with_paths(by_path.get, structure)


def _as_function(
    program: Program, inputs: Sequence[TensorSpec], results: Sequence[TensorSpec]
) -> tuple[Message, list[Resource]]:
    """The program as a FunctionDef that takes its variables last, and those variables."""
    body = program.body
    if body.graph.scope:
        return program.library.functions[body.graph.scope], list(program.captures)
    function, resources = FunctionDef(signature={"is_stateful": True}), list[Resource]()
    spelled = {edge: f"input_{position}" for position, edge in enumerate(body.inputs)}
    names: dict[str, str] = {}

    def spell(edge: Edge) -> str:
        return (
            spelled.get(edge)
            or f"{names[edge.node]}:{_output(program, body.graph[edge.node], edge.position)}"
        )

    for node in body.order:
        name = f"{node.op}_{len(names)}"
        if node.op in DECLARATIONS:
            resources += [] if declared_by(node) in resources else [declared_by(node)]
            handle = f"variable_{resources.index(declared_by(node))}"
            if node.op not in REFERENCE_VARIABLES:
                spelled[Edge(node.name)] = handle
                continue
            function.node_def.append(make_node(name, "ReadVariableOp", [handle], dtype=node.attr("dtype")))
        else:
            controls = [f"^{names[each]}" for each in node.controls if each in names]
            # Colocation and the like name nodes of the graph that this one leaves.
            attributes = {key: value for key, value in node.proto.attr.items() if not key.startswith("_")}
            function.node_def.append(
                make_node(name, node.op, [*map(spell, node.inputs), *controls], **attributes)
            )
        # As in a session, every node that is needed runs.
        names[node.name] = function.control_ret[name] = name
    function.signature.control_output.extend(names.values())
    _declare(function.signature, inputs, len(resources), results)
    function.ret.update({f"output_{position}": spell(edge) for position, edge in enumerate(body.outputs)})
    return function, resources


def _declare(
    signature: Message, inputs: Sequence[TensorSpec], variable_count: int, results: Sequence[TensorSpec]
) -> None:
    for position, spec in enumerate(inputs):
        signature.input_arg.add(name=f"input_{position}", type=dtypes.stored_type_of(spec.dtype).number)
    for position in range(variable_count):
        signature.input_arg.add(name=f"variable_{position}", type=graph.RESOURCE.number)
    for position, spec in enumerate(results):
        signature.output_arg.add(name=f"output_{position}", type=dtypes.stored_type_of(spec.dtype).number)


def _output(program: Program, node: Node, position: int) -> str:
    """At the top level a node's outputs are numbered, and in a function they are named."""
    if node.op in program.library.functions:
        return f"{program.library.functions[node.op].signature.output_arg[position].name}:0"
    if node.op not in ops.OPS:
        return f"{_OUTPUT_NAMES.get(node.op, 'output')}:{position}"
    _, counts = kernels.bind(node, ops.OPS[node.op])
    return [f"{name}:{index}" for name, count in counts.items() for index in range(count)][position]


def _renamed(entry: Message, library: Library) -> list[Message]:
    """Copies of `entry` and all that it calls, under names that no other model's functions have."""
    needed = list(map(pieces.copy_of, [entry, *pieces.reachable(entry.node_def, library.functions).values()]))
    for function in needed:
        library.constants.put_back(function.node_def)
    digest = hashlib.sha256(b"".join(each.SerializeToString(deterministic=True) for each in needed))
    suffix = int(digest.hexdigest()[:15], 16)
    names = {each.signature.name: f"{each.signature.name or '__inference_call'}_{suffix}" for each in needed}
    return pieces.renamed_copies(needed, names)
