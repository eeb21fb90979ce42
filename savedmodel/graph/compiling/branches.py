"""TF1's `cond`, whose branches lie in one graph between Switch and Merge nodes.

Each node in a branch has a condition. Unless that holds, its kernel does nothing and gives None.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from savedmodel.ops.op import Kernel

Condition: TypeAlias = frozenset[tuple[int, bool]]
"""The slots of predicates, each with the value that it must have."""

ALWAYS: Condition = frozenset()


def conditional(kernel: Kernel, condition: Condition, skipped: Any) -> tuple[Kernel, list[int]]:
    """A kernel that gives `skipped` unless the condition holds, and the slots to put before its inputs."""
    slots, wanted = [slot for slot, _ in condition], [value for _, value in condition]

    def run(*inputs: Any) -> Any:
        for predicate, value in zip(inputs, wanted, strict=False):
            if predicate is None or bool(predicate) is not value:
                return skipped
        return kernel(*inputs[len(wanted) :])

    return run, slots


def either(conditions: Sequence[Condition]) -> Condition | None:
    """What a `cond`'s two conditions share. None unless they differ in just one predicate's value."""
    if len(conditions) != 2:
        return None
    first, second = conditions[0] - conditions[1], conditions[1] - conditions[0]
    is_opposite = len(first) == 1 and {(slot, not value) for slot, value in first} == second
    return conditions[0] & conditions[1] if is_opposite else None


def merge(*inputs: Any) -> tuple[Any, Any, bool]:
    """The input whose branch was taken, its position, and whether there is one."""
    for position, value in enumerate(inputs):
        if value is not None:
            return value, np.int32(position), True
    return None, None, False


def passing(value: Any) -> Any:
    return value


def required(value: Any) -> Any:
    if value is None:
        raise ValueError("a result lies in a branch that was not taken")
    return value
