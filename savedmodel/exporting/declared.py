"""Builds the SavedModel message of a declared module.

TensorFlow's Python loader reads only the object graph and the functions, and a session only the top-level
nodes and the SignatureDefs, so everything is written for both.
"""

import collections
import re
from collections.abc import Mapping
from typing import Any

from formats import dtypes
from formats.errors import UnsupportedError
from formats.protos.graph import encode_attr, make_node
from formats.protos.saved_model import SavedModel
from formats.protos.schema import Message
from formats.protos.tensors import encode_shape
from savedmodel.core.calling import Specialization, specs_in
from savedmodel.core.function import Function
from savedmodel.core.variable import Variable
from savedmodel.errors import DeclarationError
from savedmodel.exporting import pieces
from savedmodel.graph.nodes import Nodes, call_attrs
from savedmodel.values import nest, structures
from savedmodel.values.nest import IndexPath
from savedmodel.values.specs import TensorSpec
from savedmodel.values.tree import Tree

_RESOURCE = dtypes.BY_NAME["resource"]
_IDENTIFIERS = {
    "object": "_generic_user_object",
    "list": "trackable_list_wrapper",
    "dict": "trackable_dict_wrapper",
}
_GRAPH_VERSION = {"producer": 1205, "min_consumer": 12}  # TensorFlow 2.10, whose op defaults we rely on

FullArgSpec = collections.namedtuple(
    "FullArgSpec", "args varargs varkw defaults kwonlyargs kwonlydefaults annotations"
)


def build_model(tree: Tree, signatures: Mapping[str, Function]) -> Message:
    message = SavedModel(saved_model_schema_version=1)
    meta_graph = message.meta_graphs.add(
        meta_info_def={"tags": ["serve"]}, graph_def={"versions": _GRAPH_VERSION}
    )
    builder = _Builder(tree, meta_graph)
    for node, leaf in tree.leaves.items():
        if isinstance(leaf, Function):
            builder.add_function(node, leaf)
    holder = builder.objects.add(user_object=_user_object("signature_map"))
    builder.objects[0].children.add(node_id=len(builder.objects) - 1, local_name="signatures")
    for key, signature in signatures.items():
        holder.children.add(node_id=len(builder.objects), local_name=key)
        builder.add_signature(key, signature)
    return message


def _user_object(identifier: str) -> dict[str, Any]:
    return {"identifier": identifier, "version": {"producer": 1, "min_consumer": 1}}


class _Builder:
    def __init__(self, tree: Tree, meta_graph: Message) -> None:
        self._meta_graph = meta_graph
        self._nodes = Nodes(meta_graph.graph_def.node)
        self._functions: dict[str, Message] = {}
        self._entries: dict[Any, str] = {}
        self.objects = meta_graph.object_graph_def.nodes
        for kind in tree.graph.kinds:
            self.objects.add(user_object=None if kind == "leaf" else _user_object(_IDENTIFIERS[kind]))
        tree.graph.link(self.objects)
        variables = {node: leaf for node, leaf in tree.leaves.items() if isinstance(leaf, Variable)}
        self._numbers = {variable.cell: node for node, variable in variables.items()}
        self._handles: dict[int, str] = {}
        self._add_variables(tree, variables)

    def _add_variables(self, tree: Tree, variables: Mapping[int, Variable]) -> None:
        taken = {variable.shared_name for variable in variables.values() if variable.claimed_name}
        targets = []
        for node, variable in variables.items():
            shared_name = variable.shared_name or tree.graph.names[node]
            if not variable.claimed_name:
                shared_name = nest.unique(shared_name, taken)
            taken.add(shared_name)
            stored, shape = dtypes.stored_type_of(variable.spec.dtype), encode_shape(variable.spec.shape)
            saved = self.objects[node].variable
            saved.dtype, saved.trainable = stored.number, variable.trainable
            saved.shape.CopyFrom(shape)
            attrs = {
                "container": variable.container,
                "shared_name": shared_name,
                "dtype": stored,
                "shape": shape,
            }
            saved.name = self._handles[node] = self._nodes.add(shared_name, "VarHandleOp", **attrs)
            targets.append((self._meta_graph.graph_def.node[-1], [tree.graph.checkpoint_key(node)]))
        pieces.add_restore(self._meta_graph, self._nodes, targets)

    def add_function(self, node: int, function: Function) -> None:
        saved = self.objects[node].function
        for trace in function.traces:
            name, _ = self._add_concrete(function, trace, trace.results)
            saved.concrete_functions.append(name)
        names, defaults = function.parameters
        positional = tuple(defaults[name] for name in names if name in defaults)
        spec = FullArgSpec(list(names), None, None, positional or None, [], None, {})
        saved.function_spec.fullargspec.CopyFrom(structures.encode(spec))
        saved.function_spec.input_signature.CopyFrom(structures.encode(None))

    def add_signature(self, key: str, signature: Function) -> None:
        trace = signature.traces[0]
        results = trace.results or dict([pieces.DONE])
        name, bound = self._add_concrete(signature, trace, results)
        self.objects.add(
            bare_concrete_function={
                "concrete_function_name": name,
                "argument_keywords": sorted(trace.kwargs),
                "allowed_positional_arguments": len(signature.parameters.names),
            }
        )
        definition = self._meta_graph.signature_def[key]
        definition.method_name = signature.method_name
        inputs = []
        for label, spec in sorted(trace.kwargs.items()):
            inputs.append(self._nodes.placeholder(f"{key}_{label}", spec))
            definition.inputs[label].CopyFrom(pieces.tensor_info(f"{inputs[-1]}:0", spec))
        inputs += [self._handles[node] for node in bound]
        call = self._nodes.add(
            f"{key}/call", "StatefulPartitionedCall", inputs, **call_attrs(self._functions[name])
        )
        for position, (label, spec) in enumerate(sorted(results.items())):
            definition.outputs[label].CopyFrom(pieces.tensor_info(f"{call}:{position}", spec))

    def _add_concrete(self, function: Function, trace: Specialization, results: Any) -> tuple[str, list[int]]:
        """A function that takes sorted leaves and each variable once, as TensorFlow's loader calls it."""
        function._check_bound_items()
        captured = [
            self._number(function, function.definition.variables[each]) for each in trace.program.captures
        ]
        bound = list(dict.fromkeys(captured))
        inner = self._import(function, trace)
        wrapper = self._meta_graph.graph_def.library.function.add()
        name = nest.unique(
            f"__inference_{re.sub(r'[^A-Za-z0-9_]', '_', function.name)}_exported", self._functions
        )
        wrapper.signature.name, wrapper.signature.is_stateful = name, True
        self._functions[name] = wrapper

        arguments = {path: f"argument_{position}" for position, path in enumerate(trace.inputs)}
        for path, spec in trace.inputs.items():
            wrapper.signature.input_arg.add(
                name=arguments[path], type=dtypes.stored_type_of(spec.dtype).number
            )
        for node in bound:
            wrapper.signature.input_arg.add(name=f"variable_{node}", type=_RESOURCE.number)
        shapes = [*(spec.shape for spec in trace.inputs.values()), *(() for _ in bound)]
        wrapper.attr["_input_shapes"].CopyFrom(encode_attr(list(map(encode_shape, shapes))))

        # Only a signature's keys can be in another order than sorted.
        order: list[IndexPath] = [(key,) for key in trace.kwargs] or list(arguments)
        inputs = [*(arguments[path] for path in order), *(f"variable_{node}" for node in captured)]
        wrapper.node_def.append(
            make_node("call", "StatefulPartitionedCall", inputs, **call_attrs(self._functions[inner]))
        )
        wrapper.signature.control_output.append("call")
        wrapper.control_ret["call"] = "call"
        _add_results(wrapper, trace, results)

        saved = self._meta_graph.object_graph_def.concrete_functions[name]
        saved.bound_inputs.extend(bound)
        keywords = {key: TensorSpec(spec.shape, spec.dtype, key) for key, spec in trace.kwargs.items()}
        unnamed = nest.map_with_paths(lambda _, spec: TensorSpec(spec.shape, spec.dtype), trace.args)
        saved.canonicalized_input_signature.CopyFrom(structures.encode((unnamed, keywords)))
        saved.output_signature.CopyFrom(structures.encode(results))
        return name, bound

    def _number(self, function: Function, variable: Variable) -> int:
        if variable.cell not in self._numbers:
            raise DeclarationError(
                f"function {function.name!r} uses {variable!r}, which is not in the module and would not "
                "be saved. Assign it to an attribute."
            )
        return self._numbers[variable.cell]

    def _import(self, function: Function, trace: Specialization) -> str:
        """Copy a trace's functions into the library, under free names. Returns the name of its own."""
        program = trace.program
        if program in self._entries:
            return self._entries[program]
        entry = program.body.graph.scope
        if not entry:
            raise UnsupportedError(
                f"function {function.name!r} belongs to a loaded model, and is saved only with that model."
            )
        available = program.library.functions
        needed = {entry: available[entry], **pieces.reachable(available[entry].node_def, available)}
        names = {}
        for name, original in needed.items():
            names[name] = nest.unique(name, self._functions)
            self._functions[names[name]] = original  # takes the name, until the copy replaces it
        copies = pieces.renamed_copies(needed.values(), names)
        self._functions.update(zip(names.values(), copies, strict=True))
        self._meta_graph.graph_def.library.function.extend(copies)
        self._entries[program] = names[entry]
        return names[entry]


def _add_results(wrapper: Message, trace: Specialization, results: Any) -> None:
    nodes = Nodes(wrapper.node_def)
    is_flat = isinstance(results, dict) and all(isinstance(each, TensorSpec) for each in results.values())
    order = [(key,) for key in results] if is_flat else list(trace.outputs)
    positions = {path: position for position, path in enumerate(order)}
    for number, (path, spec) in enumerate(specs_in(results).items()):
        source = (
            f"call:output:{positions[path]}" if trace.outputs else f"{nodes.constant('done', True)}:output:0"
        )
        name = f"result_{number}"
        wrapper.signature.output_arg.add(name=name, type=dtypes.stored_type_of(spec.dtype).number)
        wrapper.ret[name] = (
            f"{nodes.add(f'Identity_{number}', 'Identity', [source, '^call'], T=spec.dtype)}:output:0"
        )
