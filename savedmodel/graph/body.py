"""A function, or a part of the top-level graph, as nodes in an order that they can run in."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from formats.errors import CorruptCheckpointError
from formats.protos.graph import decode_attr
from formats.protos.large_constants import LargeConstants
from formats.protos.schema import Message
from savedmodel.values.caching import cached

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall", "BatchFunction"})
"""A BatchFunction is a plain call here: gathering requests into batches is the service's job."""

IFS = frozenset({"If", "StatelessIf"})
CASES = frozenset({"Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile"})
IDENTITIES = frozenset(
    {"Identity", "IdentityN", "PlaceholderWithDefault", "PreventGradient", "RefIdentity", "StopGradient"}
)
SWITCHES = frozenset({"Switch", "RefSwitch"})
NO_OPS = frozenset({"NoOp", "DisableCopyOnRead"})
PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
ENTERS = frozenset({"Enter", "RefEnter"})
BACK_EDGES = frozenset({"NextIteration", "RefNextIteration"})
_REQUIRED = object()


class Edge(NamedTuple):
    """One output of a node. Only inside a function is `output` named, and `position` counted within it."""

    node: str
    output: str = ""
    position: int = 0

    @classmethod
    def parse(cls, text: str) -> "Edge":
        node, colon, rest = text.partition(":")
        if not colon:
            return cls(node)
        output, _, position = rest.rpartition(":")
        if position.isdecimal() and len(position) < 10:
            return cls(node, output, int(position))
        return cls(node, rest)


class Node:
    """A NodeDef with its inputs parsed. `scope` is its function's name, and empty at the top level."""

    __slots__ = ("controls", "inputs", "name", "op", "proto", "scope")

    def __init__(self, proto: Message, scope: str) -> None:
        self.proto = proto
        self.scope = scope
        self.name: str = proto.name
        self.op: str = proto.op
        self.inputs: list[Edge] = []
        self.controls: list[str] = []
        for text in proto.input:
            if text.startswith("^"):
                self.controls.append(text[1:])
            else:
                self.inputs.append(Edge.parse(text))

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op})" + (f" of {self.scope!r}" if self.scope else "")

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        if name in self.proto.attr:
            return decode_attr(self.proto.attr[name])
        if default is _REQUIRED:
            raise self.damaged(f"lacks its attribute {name!r}")
        return default

    @property
    def tensor(self) -> Message:
        """A Const's TensorProto."""
        if "value" not in self.proto.attr or not self.proto.attr["value"].HasField("tensor"):
            raise self.damaged("lacks its attribute 'value'")
        return self.proto.attr["value"].tensor

    def damaged(self, problem: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"the graph is damaged: {self} {problem}.")


class Graph:
    """Nodes by name, parsed when they are first needed."""

    def __init__(self, protos: Iterable[Message], scope: str = "") -> None:
        self.scope = scope
        self.protos: dict[str, Message] = {}
        self._nodes: dict[str, Node] = {}
        for proto in protos:
            if self.protos.setdefault(proto.name, proto) is not proto:
                raise Node(proto, scope).damaged("has the name of another node")

    def __getitem__(self, name: str) -> Node:
        if name not in self._nodes:
            if name not in self.protos:
                where = f"function {self.scope!r}" if self.scope else "it"
                raise CorruptCheckpointError(
                    f"the graph is damaged: {where} uses {name!r}, which is no node."
                )
            self._nodes[name] = Node(self.protos[name], self.scope)
        return self._nodes[name]

    def append(self, proto: Message) -> None:
        """Add or replace a node in this view. The message that it was made from stays as it is."""
        self.protos[proto.name] = proto
        self._nodes.pop(proto.name, None)

    def __iter__(self) -> Iterator[Message]:
        return iter(self.protos.values())


class Body:
    """What computes `outputs` and runs `targets`, given `inputs`. Other nodes never run."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Edge] = (),
        outputs: Sequence[Edge] = (),
        targets: Sequence[str] = (),
    ) -> None:
        self.graph, self.inputs, self.outputs, self.targets = graph, inputs, outputs, targets

    @cached
    def order(self) -> list[Node]:
        """Each node comes after its inputs and control inputs, but for the back edges of TF1 loops."""
        fed, fed_nodes = set(self.inputs), {edge.node for edge in self.inputs}

        def needs(edges: Iterable[Edge], controls: Iterable[str]) -> Iterator[str]:
            yield from (name for name in controls if name not in fed_nodes)
            yield from (edge.node for edge in edges if edge not in fed)

        order: list[Node] = []
        finished: dict[str, bool] = {}
        roots = list(needs(self.outputs, self.targets))
        stack: list[tuple[Node | None, Iterator[str]]] = [(None, iter(roots))]
        while stack:
            node, remaining = stack[-1]
            for name in remaining:
                if name not in finished:
                    finished[name] = False
                    needed = self.graph[name]
                    before = needs(needed.inputs, needed.controls)
                    if needed.op in BACK_EDGES:  # a TF1 loop is a proper cycle
                        roots.extend(before)
                    stack.append((needed, before))
                    break
                if not finished[name]:
                    raise self.graph[name].damaged("is part of a cycle")
            else:
                stack.pop()
                if node is not None:
                    finished[node.name] = True
                    order.append(node)
        return order


class Library:
    """The functions that nodes may call, and the contents of the large constants in any of those nodes."""

    def __init__(self, functions: Iterable[Message], constants: LargeConstants | None = None) -> None:
        self.constants = constants or LargeConstants()
        self.functions: Mapping[str, Message] = {each.signature.name: each for each in functions}
        self._bodies: dict[str, Body] = {}

    def function(self, name: str) -> Message:
        if name not in self.functions:
            raise CorruptCheckpointError(
                f"the graph is damaged: it calls {name!r}, which it does not define."
            )
        return self.functions[name]

    def body(self, name: str) -> Body:
        if name not in self._bodies:
            self._bodies[name] = _function_body(self.function(name))
        return self._bodies[name]

    def is_call(self, node: Node) -> bool:
        return node.op in CALLS or node.op in self.functions

    def callees(self, node: Node) -> tuple[str, ...]:
        """A call's function, a loop's condition and body, or branches in the order that selects them."""
        if node.op in CALLS:
            names: Any = (node.attr("f"),)
        elif node.op in IFS:
            names = (node.attr("else_branch"), node.attr("then_branch"))
        elif node.op in WHILES:
            names = (node.attr("cond"), node.attr("body"))
        elif node.op in CASES:
            names = node.attr("branches")
        else:
            return (node.op,) if node.op in self.functions else ()
        if not (names and isinstance(names, tuple) and all(isinstance(name, str) for name in names)):
            raise node.damaged("does not name its functions")
        return names


def _function_body(function: Message) -> Body:
    signature = function.signature
    for result in signature.output_arg:
        if result.name not in function.ret:
            raise CorruptCheckpointError(
                f"the graph is damaged: function {signature.name!r} does not return its {result.name!r}."
            )
    return Body(
        Graph(function.node_def, signature.name),
        [Edge(argument.name) for argument in signature.input_arg],
        [Edge.parse(function.ret[result.name]) for result in signature.output_arg],
        sorted(function.control_ret.values()),
    )
