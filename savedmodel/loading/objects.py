"""Reads a SavedObjectGraph: which variable each object is, and the functions that it exports.

An exported function becomes one more call at the top level of the graph, so what it captures is found,
checked and compiled in the same way as for a signature.
"""

from collections.abc import Mapping
from typing import Any

from formats import dtypes
from formats.errors import CheckpointError, CorruptCheckpointError, UnsupportedError
from formats.protos.schema import Message
from savedmodel.core.calling import Parameters, Specialization, keyword_parameters, specs_in
from savedmodel.graph.body import CALLS, Body, Edge, Graph, Node
from savedmodel.graph.effects import Analysis
from savedmodel.graph.nodes import Nodes, call_attrs
from savedmodel.graph.program import Program
from savedmodel.graph.resources import ANONYMOUS, Resource
from savedmodel.loading.parsed import ParsedFunction
from savedmodel.loading.restore_graph import Restores, StoredTensor
from savedmodel.values import nest, structures
from savedmodel.values.object_graph import NodeKind, ObjectGraph

_KINDS: dict[str, NodeKind] = {
    "trackable_list_wrapper": "list",
    "trackable_tuple_wrapper": "list",
    "trackable_dict_wrapper": "dict",
}
_FUNCTIONS = ("function", "bare_concrete_function")


def _kind(node: Message) -> NodeKind:
    return _KINDS.get(node.user_object.identifier, "object") if node.HasField("user_object") else "leaf"


class SavedObjects:
    def __init__(self, meta_graph: Message, analysis: Analysis, graph: Graph) -> None:
        self._analysis, self._graph = analysis, graph
        self._assets = meta_graph.asset_file_def
        self._concrete = meta_graph.object_graph_def.concrete_functions
        self.nodes = list(meta_graph.object_graph_def.nodes)
        self.structure = ObjectGraph.from_messages(self.nodes, list(map(_kind, self.nodes)))
        if not self.nodes:
            self.structure.add("object")
        self._added = Nodes(graph)
        self._tensors = self._captured_by_calls()

    def _captured_by_calls(self) -> dict[int, str]:
        """The top-level tensor for each object that some top-level call captures."""
        tensors: dict[int, str] = {}
        for proto in self._graph.protos.values() if self.nodes else ():
            if proto.op in CALLS and "f" in proto.attr and proto.attr["f"].func.name in self._concrete:
                bound = self._concrete[proto.attr["f"].func.name].bound_inputs
                inputs = [text for text in proto.input if not text.startswith("^")]
                tensors.update(zip(reversed(bound), reversed(inputs), strict=False))
        return tensors

    def find_variables(self, restores: Restores) -> tuple[dict[Resource, int], dict[Resource, StoredTensor]]:
        """Each variable's object, and what to restore for those that the restore op leaves out."""
        keyed = {self.structure.node_for_key(each.tensor.key): at for at, each in restores.variables.items()}
        found: dict[Resource, int] = {}
        untraced: dict[Resource, StoredTensor] = {}
        for number, node in enumerate(self.nodes):
            if not node.HasField("variable"):
                continue
            if number not in self._tensors:
                declaration = self._analysis.declarations[keyed[number]] if number in keyed else None
                self._tensors[number] = (
                    declaration.name
                    if declaration and not declaration.scope
                    else self._add_variable(number, declaration)
                )
            resource = self._resource_at(self._tensors[number])
            found.setdefault(resource, number)
            if resource not in restores.variables and resource not in restores.lacking:
                dtype = dtypes.from_number(node.variable.dtype).dtype
                if number in self.structure.paths:
                    untraced[resource] = StoredTensor(self.structure.checkpoint_key(number), "", dtype, dtype)
        return found, untraced

    def _add_variable(self, number: int, declaration: Node | None) -> str:
        """For a variable that has no node at the top level."""
        saved = self.nodes[number].variable
        own = {"dtype": dtypes.from_number(saved.dtype), "shape": saved.shape, "shared_name": ANONYMOUS}
        attrs: Mapping[str, Any] = declaration.proto.attr if declaration else own
        return self._added.add(f"{saved.name or 'variable'}_{number}", "VarHandleOp", **attrs)

    def _resource_at(self, tensor: str) -> Resource:
        body = Body(self._graph, outputs=[Edge.parse(tensor)])
        (handles,) = Program(self._analysis, body).effects.results
        if len(handles) != 1 or next(iter(handles)).kind == "table":
            raise CorruptCheckpointError(
                f"the graph is damaged: {tensor!r} is captured as a variable, but is none."
            )
        return next(iter(handles))

    def functions(self) -> dict[int, ParsedFunction]:
        """Those that the model's author exported, and not its signatures or TensorFlow's own helpers."""
        children, root = self.structure.children, self.structure.children[0]
        internal = set(children[root["signatures"]].values()) if "signatures" in root else set()
        for number, node in enumerate(self.nodes):
            if node.WhichOneof("kind") in (*_FUNCTIONS, "resource"):
                internal.update(each for each in children[number].values() if self._is_helper(number, each))
            for saveable in node.saveable_objects.values():
                internal.update((saveable.save_function, saveable.restore_function))
        return {
            number: self.function(number)
            for number in self.structure.paths
            if number < len(self.nodes) and number not in internal and self._trace_names(number)
        }

    def _is_helper(self, parent: int, child: int) -> bool:
        return self.nodes[parent].HasField("resource") or not self.nodes[child].HasField("function")

    def signatures(self) -> dict[str, int]:
        holder = self.structure.children[0].get("signatures")
        if (
            holder is None
            or holder >= len(self.nodes)
            or self.nodes[holder].user_object.identifier != "signature_map"
        ):
            return {}
        return {
            str(key): each for key, each in self.structure.children[holder].items() if self._trace_names(each)
        }

    def _trace_names(self, number: int) -> list[str]:
        node = self.nodes[number]
        if node.HasField("bare_concrete_function"):
            return [node.bare_concrete_function.concrete_function_name]
        return list(node.function.concrete_functions)

    def function(self, number: int) -> ParsedFunction:
        node = self.nodes[number]
        try:
            traces = tuple(map(self._trace, self._trace_names(number)))
            saved = node.function if node.HasField("function") else node.bare_concrete_function
            parameters = _parameters(saved.function_spec)
        except CheckpointError as error:
            return ParsedFunction((), Parameters(), problem=error.with_traceback(None))
        if not parameters.names and not traces[0].args:
            parameters = keyword_parameters(traces[0].kwargs, dict(parameters.defaults))
        return ParsedFunction(traces, parameters)

    def _trace(self, name: str) -> Specialization:
        if name not in self._concrete:
            raise CorruptCheckpointError(f"the object graph is damaged: it does not describe {name!r}.")
        saved = self._concrete[name]
        results = structures.decode(saved.output_signature)
        match structures.decode(saved.canonicalized_input_signature):
            case [tuple() | list() as args, dict() as kwargs]:
                args = tuple(args)
            case _:
                raise UnsupportedError(f"the model does not say what arguments {name!r} takes.")
        for leaf in nest.flatten((args, kwargs, results)).values():
            if isinstance(leaf, structures.Composite):
                raise UnsupportedError(f"{name!r} takes or gives a {leaf.name}. Call a signature instead.")
        specs = specs_in((args, kwargs)).values()
        inputs = [self._added.placeholder(f"{name}/argument{at}", spec) for at, spec in enumerate(specs)]
        call = self._add_call(name, inputs)
        count = len(specs_in(results))
        if count > len(self._analysis.library.body(name).outputs):
            raise CorruptCheckpointError(f"the graph is damaged: {name!r} gives too few results.")
        body = Body(self._graph, list(map(Edge, inputs)), [Edge(call, "", at) for at in range(count)], [call])
        return Specialization(Program(self._analysis, body), args, kwargs, results)

    def _add_call(self, name: str, arguments: list[str]) -> str:
        inputs = [*arguments, *map(self._tensor, self._concrete[name].bound_inputs)]
        attrs = call_attrs(self._analysis.library.function(name))
        return self._added.add(f"{name}/call", "StatefulPartitionedCall", inputs, **attrs)

    def _tensor(self, number: int) -> str:
        """The top-level tensor that stands for a captured object."""
        if number in self._tensors:
            return self._tensors[number]
        kind = self.nodes[number].WhichOneof("kind") if 0 <= number < len(self.nodes) else None
        if kind == "constant":
            return str(self.nodes[number].constant.operation)
        if kind == "asset" and 0 <= (index := self.nodes[number].asset.asset_file_def_index) < len(
            self._assets
        ):
            return str(self._assets[index].tensor_info.name)
        if kind == "resource" and (maker := self.structure.children[number].get("_create_resource")):
            for name in self._trace_names(maker):
                if name in self._concrete and not self._concrete[name].bound_inputs:
                    return self._add_call(name, [])
        raise UnsupportedError(
            f"it captures object {number} ({kind or 'unknown'}), which has no value in the graph."
        )


def _parameters(function_spec: Message) -> Parameters:
    spec: Any = structures.decode(function_spec.fullargspec)
    names = tuple(getattr(spec, "args", None) or ())[function_spec.is_method :]
    defaults = dict(zip(reversed(names), reversed(getattr(spec, "defaults", None) or ()), strict=False))
    return Parameters(names, defaults | (getattr(spec, "kwonlydefaults", None) or {}))
