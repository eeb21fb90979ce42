"""Finds groups of operations that one kernel can stand for."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from savedmodel.graph.compiling.layout import Operation, lay_out
from savedmodel.graph.executor import Frame
from savedmodel.ops.op import Kernel


class Region(NamedTuple):
    """Pure operations in running order. Only the last one's output is used outside."""

    operations: list[Operation]

    def inputs(self, but: Container[int] = ()) -> list[int]:
        made = {each.outputs[0] for each in self.operations}
        used = dict.fromkeys(slot for each in self.operations for slot in each.inputs)
        return [slot for slot in used if slot not in made and slot not in but]

    def as_kernel(self, inputs: Sequence[int], constants: Mapping[int, Any]) -> Kernel:
        """Runs the operations one by one, so that an error names the node that it came from."""
        executable = lay_out(self.operations, constants, inputs, self.operations[-1].outputs)
        frame = Frame({})
        return lambda *values: executable.run(frame, values)[0]

    def replaced(self, kernel: Kernel, inputs: Sequence[int], op: str = "") -> Operation:
        return self.operations[-1]._replace(kernel=kernel, inputs=inputs, op=op)


def grouped(
    operations: Sequence[Operation],
    results: Sequence[int],
    belongs: Callable[[Operation], bool],
    most: float = math.inf,
) -> list[Operation | Region]:
    """The operations, with those that belong gathered into regions of at most `most`.

    An operation joins a region if all its users are in that one. A region runs where its last operation did.
    """
    found: list[Operation | Region] = []
    users: defaultdict[int, set[int]] = defaultdict(set)  # for each slot, positions in `found`
    wanted = set(results)
    for operation in reversed(operations):
        place = len(found)
        if not belongs(operation):
            found.append(operation)
        else:
            (output,) = operation.outputs
            user = found[min(users[output])] if len(users[output]) == 1 and output not in wanted else None
            if isinstance(user, Region) and len(user.operations) < most:
                (place,) = users[output]
                user.operations.append(operation)
            else:
                found.append(Region([operation]))
        for slot in operation.inputs:
            users[slot].add(place)
    return [Region(each.operations[::-1]) if isinstance(each, Region) else each for each in reversed(found)]
