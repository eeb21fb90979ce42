"""What a body reads and writes, and which ops it lacks, found without compiling or running it.

Each value is followed as the set of resources that it may be a handle to. A function is looked at once
for each way that handles reach it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from formats.errors import LimitError
from formats.limits import MAX_NESTING
from savedmodel import ops
from savedmodel.graph.body import (
    ENTERS,
    IDENTITIES,
    NO_OPS,
    PLACEHOLDERS,
    SWITCHES,
    WHILES,
    Body,
    Edge,
    Library,
    Node,
)
from savedmodel.graph.resources import DECLARATIONS, Resource, declared_by
from savedmodel.graph.state.tables import TABLE_OPS
from savedmodel.graph.state.variables import VARIABLE_OPS

STATEFUL_OPS = VARIABLE_OPS | TABLE_OPS
MAX_INLINED_NODES = 2_000_000

Handles: TypeAlias = frozenset[Resource]
NO_HANDLES: Handles = frozenset()
_INERT = NO_OPS | PLACEHOLDERS | {"Const", "LoopCond", "NextIteration"}
_LOOP_EDGES = ENTERS | {"Exit", "NextIteration"}
_PASSING = IDENTITIES | ENTERS | {"Exit"}


@dataclass
class Effects:
    """`reads` and `writes` are ordered sets, in order of use."""

    reads: dict[Resource, None] = field(default_factory=dict)
    writes: dict[Resource, None] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)
    results: Sequence[Handles] = ()
    flows: dict[Edge, Handles] = field(default_factory=dict)
    size: int = 0
    depth: int = 0

    def handles(self, edge: Edge) -> Handles:
        # Every op that passes handles on has one output or one list of them, so the name adds nothing.
        return self.flows.get(Edge(edge.node, "", edge.position) if edge.output else edge, NO_HANDLES)

    def touch(self, handles: Iterable[Resource], *, reads: bool = True, writes: bool = False) -> None:
        lasting = dict.fromkeys(sorted(handle for handle in handles if handle.kind != "local"))
        if reads:
            self.reads |= lasting
        if writes:
            self.writes |= lasting

    def include(self, inner: "Effects") -> None:
        self.reads |= inner.reads
        self.writes |= inner.writes
        self.missing |= inner.missing
        self.size += inner.size
        self.depth = max(self.depth, inner.depth + 1)
        if self.size > MAX_INLINED_NODES:
            raise LimitError(f"a function's calls expand to more than {MAX_INLINED_NODES:,} nodes.")
        if self.depth > MAX_NESTING:
            raise _too_deep()


def _too_deep() -> LimitError:
    return LimitError(f"the graph's calls nest deeper than the limit of {MAX_NESTING}.")


class Analysis:
    """Finds the effects of bodies that share a library. `declarations` gathers the resources that it met."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.declarations: dict[Resource, Node] = {}
        self.ambiguous: set[Resource] = set()
        """Those that a branch or a loop chooses among, so that only a call knows which one it has."""
        self._known: dict[tuple[str, tuple[Handles, ...]], Effects] = {}

    def effects(self, body: Body, arguments: Sequence[Handles], callers: tuple[str, ...] = ()) -> Effects:
        flows = {edge: handles for edge, handles in zip(body.inputs, arguments, strict=True) if handles}
        found = Effects(flows=flows, size=len(body.order))
        if "LoopCond" not in (present := {node.op for node in body.order}):
            found.missing |= present & _LOOP_EDGES  # a cycle that `while_loop` did not make
        for node in body.order:
            if node.op in _INERT:
                continue
            inputs = [found.handles(edge) for edge in node.inputs]
            if node.op in ops.OPS and not any(inputs):
                continue
            if callees := self.library.callees(node):
                inputs = [_dereference(handles, found) for handles in inputs]
                outputs = self._follow(node, callees, inputs, found, callers)
            else:
                outputs = self._visit(node, inputs, found)
            flows.update((Edge(node.name, "", at), handles) for at, handles in enumerate(outputs) if handles)
        found.results = [_dereference(found.handles(edge), found) for edge in body.outputs]
        return found

    def _visit(self, node: Node, inputs: list[Handles], found: Effects) -> Sequence[Handles]:
        if node.op in DECLARATIONS:
            resource = declared_by(node)
            self.declarations.setdefault(resource, node)
            return [frozenset([resource])]
        if node.op in _PASSING:
            return inputs if node.op.startswith("Ref") else [_dereference(each, found) for each in inputs]
        if node.op in SWITCHES:
            data, predicate = inputs
            found.touch(predicate)
            return [data if node.op == "RefSwitch" else _dereference(data, found)] * 2
        if node.op == "Merge":
            merged = _dereference(NO_HANDLES.union(*inputs), found)
            self.ambiguous |= merged
            return [merged]
        if (row := STATEFUL_OPS.get(node.op)) and inputs:
            for handles in inputs[1:]:
                found.touch(handles)
            found.touch(inputs[0], reads=row.reads, writes=row.writes)
            return inputs[:1] if row.returns_handle else ()
        known = node.op in ops.OPS
        if not known:
            found.missing.add(node.op)
        for position, handles in enumerate(inputs):
            # An op that we lack may write through any handle, or through a reference that comes first.
            for handle in sorted(handles):
                found.touch([handle], writes=not known and (handle.kind != "reference" or position == 0))
        return ()

    def _follow(
        self,
        node: Node,
        callees: Sequence[str],
        inputs: list[Handles],
        found: Effects,
        callers: tuple[str, ...],
    ) -> Sequence[Handles]:
        if node.op in WHILES:
            while True:
                inner = [self._call(node, name, inputs, callers) for name in callees]
                carried = _merge(node, [inputs, inner[1].results])
                if carried == inputs:
                    break
                inputs = carried
            results = inputs
        else:
            arguments = inputs if self.library.is_call(node) else inputs[1:]
            inner = []
            for name in callees:  # not a comprehension, which would cost a level of Python's stack
                inner.append(self._call(node, name, arguments, callers))
            results = _merge(node, [each.results for each in inner])
        self.ambiguous.update(*(handles for handles in results if len(handles) > 1))
        for each in inner:
            found.include(each)
        return results

    def _call(self, node: Node, name: str, arguments: Sequence[Handles], callers: tuple[str, ...]) -> Effects:
        key = name, tuple(arguments)
        if key not in self._known:
            if name in callers:
                raise LimitError(f"function {name!r} calls itself; recursion is not supported.")
            if len(callers) >= MAX_NESTING:
                raise _too_deep()
            body = self.library.body(name)
            if len(arguments) != len(body.inputs):
                raise node.damaged(
                    f"gives {len(arguments)} arguments to {name!r}, which takes {len(body.inputs)}"
                )
            self._known[key] = self.effects(body, arguments, (*callers, name))
        return self._known[key]


def _dereference(handles: Handles, found: Effects) -> Handles:
    """A TF1 reference that is used as a value is read, and is no handle from there on."""
    references = [handle for handle in handles if handle.kind == "reference"]
    if not references:
        return handles
    found.touch(references)
    return handles.difference(references)


def _merge(node: Node, alternatives: Sequence[Sequence[Handles]]) -> list[Handles]:
    if len({len(each) for each in alternatives}) > 1:
        raise node.damaged("has functions that disagree on the number of results")
    return [NO_HANDLES.union(*column) for column in zip(*alternatives, strict=True)]
