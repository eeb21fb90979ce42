"""Compiles a body into one flat executable, with calls inlined, identities dropped and constants folded.

A value is the number of its slot. Handles are constants like any other, so they pass through calls,
branches and loops with no special case.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from formats.dtypes import DType
from formats.errors import CorruptCheckpointError, UnsupportedError
from savedmodel import ops
from savedmodel.graph import kernels
from savedmodel.graph.body import (
    IDENTITIES,
    IFS,
    NO_OPS,
    PLACEHOLDERS,
    SWITCHES,
    WHILES,
    Body,
    Edge,
    Library,
    Node,
)
from savedmodel.graph.compiling import branches, control
from savedmodel.graph.compiling.branches import ALWAYS, Condition
from savedmodel.graph.compiling.derived import READ, WIDEN, Memo, memoize
from savedmodel.graph.compiling.fusion import absorb_pads, fuse, split_batch_norms
from savedmodel.graph.compiling.layout import Operation, lay_out, pruned
from savedmodel.graph.compiling.loops import Loop, collapse_loops
from savedmodel.graph.effects import STATEFUL_OPS
from savedmodel.graph.executor import FRAME_SLOT, KERNEL_ERRORS, Executable, Frame
from savedmodel.graph.resources import DECLARATIONS, REFERENCE_VARIABLES, declared_by
from savedmodel.graph.state.variables import widener, widening
from savedmodel.ops.op import Kernel

_MOST_FOLDED_BYTES = 16 << 20
_MOST_OUTPUTS = 1 << 20
_GATHERS = frozenset({"Gather", "GatherV2", "GatherNd"})
_ONE: Mapping[str, int] = {"": 1}

_Outputs: TypeAlias = tuple[Sequence[int], Mapping[str, int]]
"""A node's slots, and how many of them each of its named outputs has."""


class Compiler:
    """Makes the executables of one program. They must not be run if `refused` lists anything."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.refused: set[str] = set()
        self.memos: list[Memo] = []
        self._plans: dict[str, Executable] = {}

    def compile(self, body: Body, captures: Sequence[Any] = ()) -> Executable:
        """The executable takes the body's inputs, but for the last ones, which are `captures`."""
        count = len(body.inputs) - len(captures)
        builder = _Builder(self, count)
        return builder.finish(builder.inline(body, [*builder.arguments, *map(builder.constant, captures)]))

    def function(self, name: str) -> Executable:
        if name not in self._plans:
            self._plans[name] = self.compile(self.library.body(name))
        return self._plans[name]


class _Scope:
    """The slots and conditions of one inlined body's nodes, so far."""

    def __init__(self, body: Body, arguments: Sequence[int], outer: Condition) -> None:
        self._graph, self._outer = body.graph, outer
        self._fed = dict(zip(body.inputs, arguments, strict=True))
        self.made: dict[str, _Outputs | None] = {}
        self.conditions: dict[str, Condition] = {}
        self.predicates: dict[str, int] = {}  # of each Switch

    def slot_of(self, edge: Edge) -> int | None:
        """None for an output of a refused node."""
        if edge in self._fed:
            return self._fed[edge]
        if (outputs := self.made[edge.node]) is None:
            return None
        slots, counts = outputs
        position = edge.position + _offset(counts, edge.output)
        if position >= len(slots):
            raise self._graph[edge.node].damaged(f"has no output {edge.output or edge.position!r}")
        return slots[position]

    def condition_of(self, edge: Edge) -> Condition:
        if edge in self._fed:
            return self._outer
        if edge.node not in self.predicates:
            return self.conditions[edge.node]
        is_true = edge.output == "output_true" or edge.position == 1
        return self.conditions[edge.node] | {(self.predicates[edge.node], is_true)}

    def condition_for(self, node: Node) -> Condition:
        controls = (self.conditions.get(name, self._outer) for name in node.controls)
        return self._outer.union(*map(self.condition_of, node.inputs), *controls)


class _Builder:
    def __init__(self, compiler: Compiler, argument_count: int) -> None:
        self.compiler, self.library = compiler, compiler.library
        self.operations: list[Operation] = []
        self.constants: dict[int, Any] = {}
        self.arguments = range(1, argument_count + 1)
        self._slot_count = argument_count + 1
        self._references: dict[int, Node] = {}
        self._unwidened: dict[int, tuple[int, DType]] = {}
        self._condition = ALWAYS  # of the node that is being added

    def constant(self, value: Any) -> int:
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
        (slot,) = self._new_slots(1)
        self.constants[slot] = value
        return slot

    def finish(self, results: Sequence[int]) -> Executable:
        """Optimize what has been added, and lay it out."""
        operations = pruned(list(absorb_pads(self.operations, self.constants)), results)
        operations = list(split_batch_norms(operations, results, self._slot_count))
        operations, memos = memoize(operations, self.constants, results)
        self.compiler.memos += memos
        return lay_out(fuse(operations, results), self.constants, self.arguments, results)

    def inline(self, body: Body, arguments: Sequence[int]) -> list[int]:
        outer = self._condition
        body, loops = collapse_loops(body)
        scope = _Scope(body, arguments, outer)
        for node in body.order:
            inputs = self._slots(scope, node.inputs)
            if node.op == "Merge":
                scope.made[node.name] = self._merge(node, inputs, list(map(scope.condition_of, node.inputs)))
                scope.conditions[node.name] = self._condition
                continue
            self._condition = scope.conditions[node.name] = scope.condition_for(node)
            try:
                if node.name in loops:
                    scope.made[node.name] = self._loop(node, loops[node.name], inputs), _ONE
                elif callees := self.library.callees(node):
                    scope.made[node.name] = self._call(node, callees, self._values(inputs)), _ONE
                elif node.op in SWITCHES:
                    data, scope.predicates[node.name] = self._values(inputs)
                    scope.made[node.name] = [inputs[0] if node.op == "RefSwitch" else data] * 2, _ONE
                else:
                    scope.made[node.name] = self._add(node, inputs)
            except UnsupportedError as error:
                self.compiler.refused.add(f"{node.op} ({error.message.rstrip('.')})")
                scope.made[node.name] = None
        self._condition = outer
        return self._results(body, scope)

    def _slots(self, scope: _Scope, edges: Sequence[Edge]) -> list[int]:
        """A refused node's outputs get empty slots, so that compiling goes on and finds any others."""
        return [self._new_slots(1)[0] if slot is None else slot for slot in map(scope.slot_of, edges)]

    def _results(self, body: Body, scope: _Scope) -> list[int]:
        """The slots of the body's outputs. One that lies in a branch fails the call unless that is taken."""
        outer, results = self._condition, self._values(self._slots(scope, body.outputs))
        for position, edge in enumerate(body.outputs):
            if (condition := scope.condition_of(edge)) != outer:
                taken = self._if_taken(body.graph[edge.node], results[position], condition)
                self._condition = outer
                (results[position],) = self._emit(body.graph[edge.node], branches.required, [taken])
        return results

    def _if_taken(self, node: Node, slot: int, condition: Condition) -> int:
        """The value, or None if the condition does not hold. A constant has a value in either case."""
        self._condition = condition
        return self._emit(node, branches.passing, self._values([slot]))[0]

    def _merge(self, node: Node, inputs: list[int], conditions: list[Condition]) -> _Outputs:
        """Add a Merge, and set the present condition to that of its results."""
        taken = [self._if_taken(node, *each) for each in zip(inputs, conditions, strict=True)]
        self._condition = ALWAYS
        *outputs, has_value = self._emit(node, branches.merge, taken, 3, plural=True)
        common = branches.either(conditions)
        self._condition = frozenset([(has_value, True)]) if common is None else common
        return outputs, {"output": 1, "value_index": 1}

    def _add(self, node: Node, inputs: list[int]) -> _Outputs:
        if node.op == "Const":
            constants = self.library.constants
            if constants.is_unread(node.tensor):
                return self._emit(node, partial(constants.decode, node.tensor), []), _ONE
            return [self.constant(constants.decode(node.tensor))], _ONE
        if node.op == "Cast" and node.attr("SrcT") == node.attr("DstT"):
            return self._values(inputs), _ONE
        if node.op in IDENTITIES:
            # TensorFlow's `v/read` shares the buffer that Assign changes, so its users see later writes.
            late = node.op == "RefIdentity" or not node.controls
            return inputs if late else self._values(inputs), _ONE
        if node.op in NO_OPS:
            return (), _ONE
        if node.op in PLACEHOLDERS:
            raise UnsupportedError(f"{node.name!r} needs a value, but is not among the inputs")
        if node.op in DECLARATIONS:
            slot = self.constant(declared_by(node))
            if node.op in REFERENCE_VARIABLES:
                self._references[slot] = node
            return [slot], _ONE
        if node.op in STATEFUL_OPS:
            return self._stateful(node, inputs)
        return self._stateless(node, self._values(inputs))

    def _stateful(self, node: Node, inputs: list[int]) -> _Outputs:
        row, handle = STATEFUL_OPS[node.op], inputs[0]
        if node.op == "ReadVariableOp":
            return [self._read(node, handle)], _ONE
        arguments = [FRAME_SLOT, handle, *self._values(inputs[1:])]
        count = len(row.outputs)
        slots = self._emit(node, row.bind(node), arguments, count, plural=count > 1, needed=row.writes)
        return [handle] if row.returns_handle else slots, dict.fromkeys(row.outputs, 1)

    def _read(self, node: Node, handle: int) -> int:
        """Read a variable in its declared dtype. A gather skips the widening, and does its own."""
        dtype = node.attr("dtype")
        (held,) = self._emit(node, Frame.read, [FRAME_SLOT, handle], op=READ)
        (declared,) = self._emit(node, widener(dtype), [held], op=WIDEN)
        self._unwidened[declared] = held, dtype
        return declared

    def _values(self, slots: Sequence[int]) -> list[int]:
        """These slots, with each TF1 reference read at this point."""
        return [
            self._read(self._references[each], each) if each in self._references else each for each in slots
        ]

    def _stateless(self, node: Node, inputs: list[int]) -> _Outputs:
        row = ops.OPS[node.op]
        kernel, counts = kernels.bind(node, row)
        count = sum(counts.values())
        if not 0 <= count <= _MOST_OUTPUTS:
            raise node.damaged(f"claims {count:,} outputs")
        if row.foldable and all(slot in self.constants for slot in inputs):
            folded = _fold(kernel, [self.constants[slot] for slot in inputs], plural=row.plural)
            if folded is not None:
                return [self.constant(value) for value in folded], counts
        if node.op in _GATHERS and inputs and inputs[0] in self._unwidened:
            inputs[0], dtype = self._unwidened[inputs[0]]
            kernel = widening(kernel, dtype)
        op = node.op if row.foldable else ""
        return self._emit(node, kernel, inputs, count, op=op, plural=row.plural, needed=not op), counts

    def _call(self, node: Node, callees: Sequence[str], inputs: list[int]) -> Sequence[int]:
        if self.library.is_call(node):
            return self.inline(self.library.body(callees[0]), inputs)
        holds = control.is_true_scalar if node.attr("_lower_using_switch_merge", False) else control.is_true
        if node.op in WHILES:
            make: Any = partial(control.while_kernel, holds=holds)
        elif not inputs:
            raise node.damaged("has no inputs")
        else:
            make = partial(control.if_kernel, holds=holds) if node.op in IFS else control.case_kernel
        kernel = make(*map(self.compiler.function, callees))
        count = len(self.library.body(callees[-1]).outputs)
        return self._emit(node, kernel, [FRAME_SLOT, *inputs], count, plural=True, needed=True)

    def _loop(self, node: Node, loop: Loop, inputs: list[int]) -> Sequence[int]:
        """Add a TF1 loop. A reference among its invariants stays one, so that the body can assign to it."""
        count = len(loop.body.outputs)
        inputs = [*self._values(inputs[:count]), *inputs[count:]]
        executables = []
        for body in loop:
            inner = _Builder(self.compiler, len(inputs))
            arguments = list(inner.arguments)
            for position, slot in enumerate(inputs[count:], count):
                if slot in self.constants:
                    arguments[position] = inner.constant(self.constants[slot])
                if slot in self._references:
                    inner._references[arguments[position]] = self._references[slot]
            executables.append(inner.finish(inner.inline(body, arguments)))
        kernel = control.loop_kernel(executables[0], executables[1], count)
        return self._emit(node, kernel, [FRAME_SLOT, *inputs], count, plural=True, needed=True)

    def _emit(
        self,
        node: Node,
        kernel: Kernel,
        inputs: Sequence[int],
        count: int = 1,
        *,
        op: str = "",
        plural: bool = False,
        needed: bool = False,
    ) -> range:
        outputs = self._new_slots(count)
        if self._condition:
            kernel, predicates = branches.conditional(
                kernel, self._condition, [None] * count if plural else None
            )
            inputs, op = [*predicates, *inputs], ""
        self.operations.append(Operation(kernel, inputs, outputs, node, op, plural, needed))
        return outputs

    def _new_slots(self, count: int) -> range:
        self._slot_count += count
        return range(self._slot_count - count, self._slot_count)


def _offset(counts: Mapping[str, int], output: str) -> int:
    """Where a named output starts among all of a node's tensors."""
    if not output or len(counts) == 1:
        return 0
    offset = 0
    for name, count in counts.items():
        if name == output:
            return offset
        offset += count
    raise CorruptCheckpointError(
        f"the graph is damaged: it uses {output!r} of a node that has {list(counts)}."
    )


def _fold(kernel: Kernel, inputs: Sequence[Any], *, plural: bool) -> Sequence[Any] | None:
    """The kernel's results. None if they are large, or if it fails, which is for a call to report."""
    try:
        with np.errstate(all="ignore"):
            results = kernel(*inputs) if plural else [kernel(*inputs)]
    except (*KERNEL_ERRORS, MemoryError):
        return None
    return results if _size(results) <= _size(inputs) + _MOST_FOLDED_BYTES else None


def _size(values: Sequence[Any]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values)
