"""Operations over numbered slots, and how a list of them becomes an executable."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from savedmodel.graph.body import Node
from savedmodel.graph.executor import FRAME_SLOT, Executable, Instruction
from savedmodel.ops.op import Kernel


class Operation(NamedTuple):
    """Inputs and outputs are slots. A `plural` kernel returns a sequence, and a `needed` one always runs."""

    kernel: Kernel
    inputs: Sequence[int]
    outputs: range
    node: Node
    op: str = ""
    """What it computes, for the optimizer. Empty if it has an effect, or runs only in a TF1 branch."""

    plural: bool = False
    needed: bool = False


def pruned(operations: Sequence[Operation], results: Sequence[int]) -> list[Operation]:
    """Without those whose outputs nothing uses."""
    live, kept = set(results), []
    for operation in reversed(operations):
        if operation.needed or not live.isdisjoint(operation.outputs):
            live.update(operation.inputs)
            kept.append(operation)
    return kept[::-1]


def last_uses(operations: Sequence[Operation], results: Sequence[int]) -> list[set[int]]:
    """For each operation, the slots that nothing needs after it."""
    live, found = set(results), []
    for operation in reversed(operations):
        found.append({*operation.inputs, *operation.outputs} - live)
        live.update(operation.inputs)
    return found[::-1]


def lay_out(
    operations: Sequence[Operation],
    constants: Mapping[int, Any],
    arguments: Sequence[int],
    results: Sequence[int],
) -> Executable:
    """An executable that frees each value after its last use."""
    # Every call copies the slots, so they are numbered anew, without the unused ones.
    given = [FRAME_SLOT, *arguments]
    used = set(results).union(*({*each.inputs, *each.outputs} for each in operations))
    own = sorted(used.difference(given))
    number = {slot: position for position, slot in enumerate([*given, *own])}
    instructions = []
    for operation, done in zip(operations, last_uses(operations, results), strict=True):
        first = number[operation.outputs[0]] if operation.outputs else 0
        instructions.append(
            Instruction(
                operation.kernel,
                _getter([number[slot] for slot in operation.inputs]),
                slice(first, first + len(operation.outputs)) if operation.plural else first,
                tuple(number[slot] for slot in done if number[slot] >= len(given) and slot not in constants),
                operation.node,
            )
        )
    return Executable(
        list(map(constants.get, own)), instructions, _getter([number[slot] for slot in results])
    )


def _getter(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
