"""Rewrites a graph so that some variables are constants.

Where a handle went, the value now goes. A function that takes such a handle gets a copy with other types.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from formats import dtypes
from formats.dtypes import Array
from formats.protos.graph import encode_attr, make_node
from formats.protos.schema import Message
from formats.protos.tensors import encode_shape
from savedmodel.exporting.pieces import copy_of, rename_callees
from savedmodel.graph.body import ENTERS, IDENTITIES, WHILES, Body, Edge, Node
from savedmodel.graph.effects import NO_HANDLES, Analysis, Effects, Handles
from savedmodel.graph.nodes import Nodes
from savedmodel.graph.resources import DECLARATIONS, Resource, declared_by
from savedmodel.values import nest

# What TensorFlow has noted about handles, devices and gradients, which would now be untrue.
_STALE_NODE_ATTRS = (
    "_class",
    "_output_shapes",
    "_read_only_resource_inputs",
    "_handle_dtypes",
    "_handle_shapes",
)
_STALE_FUNCTION_ATTRS = (
    "api_implements",
    "api_preferred_device",
    "backward_function_name",
    "forward_function_name",
)


class Freezer:
    def __init__(self, analysis: Analysis, values: Mapping[Resource, Array]) -> None:
        self._analysis, self._values = analysis, values
        self.functions = {name: _without_hints(each) for name, each in analysis.library.functions.items()}
        self._copies: dict[tuple[str, tuple[Handles, ...]], str] = {}

    def rewrite(self, body: Body, effects: Effects, container: Message) -> set[str]:
        """Append the body's nodes to `container`. Returns the names of those whose op has changed."""
        nodes = Nodes(container, [*body.graph.protos, *(edge.node for edge in body.inputs)])
        changed: set[str] = set()
        holders: dict[Resource, str] = {}
        for node in body.order:
            proto = copy_of(node.proto)
            proto.input[:] = [renamed(text, changed) for text in proto.input]
            for name in _STALE_NODE_ATTRS:
                proto.attr.pop(name, None)
            proto.ClearField("experimental_type")
            if node.op in DECLARATIONS:
                proto = self._declaration(node, proto, holders)
            elif self._analysis.library.callees(node):
                self._retype_call(node, proto, effects)
            else:
                proto = self._use(
                    node, proto, [self._value(effects.handles(edge)) for edge in node.inputs], nodes
                )
            if proto.op != node.op and node.scope:
                changed.add(node.name)
            container.append(proto)
        return changed

    def _value(self, handles: Handles) -> Array | None:
        return next((self._values[each] for each in handles if each in self._values), None)

    def _declaration(self, node: Node, proto: Message, holders: dict[Resource, str]) -> Message:
        resource = declared_by(node)
        if resource not in self._values:
            return proto
        value, stored = self._values[resource], dtypes.from_number(proto.attr["dtype"].type)
        if resource in holders:
            return make_node(node.name, "Identity", [holders[resource]], T=stored)
        holders[resource] = _output(node.name, node)
        constant = make_node(node.name, "Const", proto.input, dtype=stored, value=value)
        constant.attr["value"].tensor.dtype = stored.number
        return constant

    def _use(self, node: Node, proto: Message, values: Sequence[Array | None], nodes: Nodes) -> Message:
        if node.op == "IdentityN":
            _retype(proto.attr["T"].list.type, values)
        if not values or (value := values[0]) is None:
            return proto
        attrs, inputs, controls = proto.attr, proto.input[: len(values)], proto.input[len(values) :]
        dtype = attrs.get("dtype", value.dtype)
        match node.op:
            case "ReadVariableOp":
                return make_node(node.name, "Identity", proto.input, T=dtype)
            case "ResourceGather":
                batch_dims = node.attr("batch_dims", 0)
                axis = _output(nodes.constant(f"{node.name}/axis", np.int32(batch_dims)), node)
                types = {"Tparams": dtype, "Tindices": attrs["Tindices"], "Taxis": np.dtype(np.int32)}
                return make_node(
                    node.name, "GatherV2", [*inputs, axis, *controls], batch_dims=batch_dims, **types
                )
            case "ResourceGatherNd":
                return make_node(
                    node.name, "GatherNd", proto.input, Tparams=dtype, Tindices=attrs["Tindices"]
                )
            case "VariableShape":
                return make_node(
                    node.name,
                    "Shape",
                    proto.input,
                    T=dtype,
                    out_type=node.attr("out_type", np.dtype(np.int32)),
                )
            case "VarIsInitializedOp" | "IsVariableInitialized":
                return make_node(node.name, "Const", controls, dtype=np.dtype(bool), value=np.array(True))
            case "Switch" | "RefSwitch":
                return make_node(node.name, "Switch", proto.input, T=value.dtype)
            case op if op in ENTERS:
                return make_node(node.name, "Enter", proto.input, **{**attrs, "T": value.dtype})
            case "DisableCopyOnRead":
                return make_node(node.name, "NoOp", controls)
        if node.op in IDENTITIES - {"IdentityN"}:
            return make_node(node.name, "Identity", proto.input, T=value.dtype)
        return proto

    def _retype_call(self, node: Node, proto: Message, effects: Effects) -> None:
        library = self._analysis.library
        is_branch = not library.is_call(node) and node.op not in WHILES
        arguments = tuple(_passed(effects.handles(edge)) for edge in node.inputs[is_branch:])
        if node.op in WHILES:  # what the loop may carry, which is more than it starts with
            arguments = tuple(effects.handles(Edge(node.name, "", at)) for at in range(len(arguments)))
        names = {name: self._specialized(name, arguments) for name in library.callees(node)}
        rename_callees(proto, names)
        count = len(library.body(library.callees(node)[-1]).outputs)
        results = [self._value(effects.handles(Edge(node.name, "", at))) for at in range(count)]
        for name, values in {"Tin": list(map(self._value, arguments)), "Tout": results, "T": results}.items():
            if name in proto.attr:
                _retype(proto.attr[name].list.type, values)
        if "Tcaptured" in proto.attr:  # a BatchFunction's arguments after those of `Tin`
            captured = arguments[len(proto.attr["Tin"].list.type) :]
            _retype(proto.attr["Tcaptured"].list.type, list(map(self._value, captured)))
        if "output_shapes" in proto.attr:
            _reshape(proto.attr["output_shapes"].list.shape, results)

    def _specialized(self, name: str, arguments: tuple[Handles, ...]) -> str:
        if (name, arguments) not in self._copies:
            body = self._analysis.library.body(name)
            effects = self._analysis.effects(body, arguments)
            touches = any(self._value(handles) is not None for handles in effects.flows.values())
            if touches or not self._values.keys().isdisjoint(effects.reads):
                self._copies[name, arguments] = self._copy(name, body, effects)
            else:
                self._copies[name, arguments] = name
        return self._copies[name, arguments]

    def _copy(self, name: str, body: Body, effects: Effects) -> str:
        function = copy_of(self.functions[name])
        for field in ("node_def", "arg_attr", "resource_arg_unique_id"):
            function.ClearField(field)
        changed = self.rewrite(body, effects, function.node_def)
        for key in function.ret:
            function.ret[key] = renamed(function.ret[key], changed)
        signature = function.signature
        inputs = [self._value(effects.handles(edge)) for edge in body.inputs]
        outputs = list(map(self._value, effects.results))
        for argument, value in zip(
            [*signature.input_arg, *signature.output_arg], inputs + outputs, strict=True
        ):
            if value is not None:
                argument.CopyFrom(type(argument)(name=argument.name, type=encode_attr(value.dtype).type))
        if "_input_shapes" in function.attr:
            _reshape(function.attr["_input_shapes"].list.shape, inputs)
        signature.name = nest.unique(f"{name}_frozen", self.functions)
        self.functions[signature.name] = function
        return str(signature.name)


def renamed(text: str, changed: set[str]) -> str:
    """In a function, an input names its node's output, and each op that we put in calls that `output`."""
    edge = Edge.parse(text)
    return f"{edge.node}:output:{edge.position}" if edge.output and edge.node in changed else text


def _output(name: str, neighbour: Node) -> str:
    return f"{name}:output:0" if neighbour.scope else name


def _passed(handles: Handles) -> Handles:
    """A TF1 reference enters a function as a value."""
    return NO_HANDLES if any(each.kind == "reference" for each in handles) else handles


def _retype(types: Message, values: Sequence[Array | None]) -> None:
    for position, value in enumerate(values[: len(types)]):
        if value is not None:
            types[position] = dtypes.stored_type_of(value.dtype).number


def _reshape(shapes: Message, values: Sequence[Array | None]) -> None:
    for shape, value in zip(shapes, values, strict=False):
        if value is not None:
            shape.CopyFrom(encode_shape(value.shape))


def _without_hints(function: Message) -> Message:
    """These name functions that the frozen model may no longer have."""
    if not any(name in function.attr for name in _STALE_FUNCTION_ATTRS):
        return function
    function = copy_of(function)
    for name in _STALE_FUNCTION_ATTRS:
        function.attr.pop(name, None)
    return function
