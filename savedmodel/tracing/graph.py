"""Records nodes as a function's body runs, and turns them into a FunctionDef."""

import contextlib
import hashlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from formats import dtypes
from formats.dtypes import Array, StoredType
from formats.protos.graph import FunctionDef, encode_attr, make_node
from formats.protos.schema import Message
from formats.protos.tensors import encode_shape
from savedmodel.core.tracer import refusal, user_frame
from savedmodel.values.specs import PartialShape

RESOURCE = dtypes.BY_NAME["resource"]

_current: ContextVar["TracedGraph | None"] = ContextVar("savedmodel.tracing", default=None)


class NodeOutput(NamedTuple):
    """A node's result, or an argument, as an input of `graph` spells it."""

    graph: "TracedGraph"
    name: str
    type: StoredType
    shape: PartialShape


class TracedGraph:
    """One function: an exported method or, with a parent, a branch or a part of a loop."""

    def __init__(self, parent: "TracedGraph | None" = None) -> None:
        self.parent = parent
        self.arguments: list[NodeOutput] = []
        self.captures: dict[Hashable, NodeOutput] = {}  # by the parent's output; at the root, by variable key
        self.functions: dict[str, Message] = {}  # all that this one calls
        self.touched: dict[Hashable, bool] = {}  # each variable's key, and whether it is written
        self.variables: dict[Hashable, Any] = {}  # at the root, by key
        self._nodes: dict[str, Message] = {}
        self._constants: dict[Hashable, NodeOutput] = {}
        self._last_write: dict[Hashable, str] = {}
        self._reads: dict[Hashable, list[str]] = {}  # since the last write
        self._writes: list[str] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator["TracedGraph"]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def argument(self, type: StoredType, shape: PartialShape) -> NodeOutput:
        self.arguments.append(NodeOutput(self, f"input_{len(self.arguments)}", type, shape))
        return self.arguments[-1]

    def constant(self, array: Array) -> NodeOutput:
        content = tuple(array.flat) if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
        key = array.dtype, array.shape, content
        if key not in self._constants:
            name = self.add("Const", [], {"dtype": array.dtype, "value": array})
            self._constants[key] = NodeOutput(
                self, f"{name}:output:0", dtypes.stored_type_of(array.dtype), array.shape
            )
        return self._constants[key]

    def handle(self, key: Hashable, variable: Any) -> NodeOutput:
        if self.parent is not None:
            return self.parent.handle(key, variable)
        self.variables.setdefault(key, variable)
        return self._capture(key, RESOURCE, ())

    def local(self, output: NodeOutput) -> NodeOutput:
        """`output` as this function sees it. One from an enclosing function becomes an argument."""
        if output.graph is self:
            return output
        if self.parent is None:
            raise escaped()
        outer = self.parent.local(output)
        return self._capture(outer, outer.type, outer.shape)

    def _capture(self, key: Hashable, type: StoredType, shape: PartialShape) -> NodeOutput:
        return self.captures.setdefault(key, NodeOutput(self, f"captured_{len(self.captures)}", type, shape))

    def add(
        self,
        op: str,
        inputs: Iterable[NodeOutput],
        attributes: dict[str, Any],
        touches: dict[Hashable, bool] | None = None,
    ) -> str:
        """Add a node, after the earlier ones that its reads and writes of variables must follow."""
        name = f"line_{user_frame().f_lineno}/{op}_{len(self._nodes)}"
        names = [self.local(each).name for each in inputs]
        after: list[str] = []
        for key, writes in (touches or {}).items():
            self.touched[key] = writes or self.touched.get(key, False)
            after += [self._last_write[key]] if key in self._last_write else []
            if writes:
                after += self._reads.pop(key, [])
                self._last_write[key] = name
            else:
                self._reads.setdefault(key, []).append(name)
        if touches and any(touches.values()):
            self._writes.append(name)
        self._nodes[name] = make_node(
            name, op, names + [f"^{each}" for each in dict.fromkeys(after)], **attributes
        )
        return name

    def define(self, label: str, results: Sequence[NodeOutput], captures: Iterable[NodeOutput]) -> Message:
        """The FunctionDef that takes the arguments and then `captures`, and gives `results`."""
        function = FunctionDef()
        signature, inputs = function.signature, [*self.arguments, *captures]
        for each in inputs:
            signature.input_arg.add(name=each.name, type=each.type.number)
        function.attr["_input_shapes"].CopyFrom(encode_attr([encode_shape(each.shape) for each in inputs]))
        for position, result in enumerate(results):
            signature.output_arg.add(name=f"output_{position}", type=result.type.number)
            copy = self.add("Identity", [result], {"T": result.type})
            function.ret[f"output_{position}"] = f"{copy}:output:0"
        # TensorFlow silently drops a write that is not listed in both places.
        signature.control_output.extend(self._writes)
        function.control_ret.update({name: name for name in self._writes})
        signature.is_stateful = bool(self.touched)
        function.node_def.extend(self._needed([*function.ret.values(), *self._writes]))
        # Named by content, so that functions of different traces can share one library.
        digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
        signature.name = f"__inference_{label}_{int(digest[:15], 16)}"
        return function

    def _needed(self, roots: Iterable[str]) -> list[Message]:
        needed = {root.partition(":")[0] for root in roots}
        for name, node in reversed(self._nodes.items()):
            if name in needed:
                needed.update(each.lstrip("^").partition(":")[0] for each in node.input)
        return [node for name, node in self._nodes.items() if name in needed]


def current() -> TracedGraph:
    graph = _current.get()
    if graph is None:
        raise escaped()
    return graph


def escaped() -> Exception:
    return refusal(
        "this tensor belongs to a method, branch or loop body whose tracing has ended. "
        "Return it from there, or keep it in a savedmodel.Variable with assign()."
    )
