"""Branches and loops, as kernels that run executables of their own."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from savedmodel.graph.executor import Executable, Frame
from savedmodel.ops.op import Kernel

Predicate: TypeAlias = Callable[[Any], bool]


def is_true(predicate: Any) -> bool:
    """As in TensorFlow: a scalar is true unless it is zero or "", and any other tensor unless empty."""
    return bool(predicate.size if isinstance(predicate, np.ndarray) and predicate.ndim else predicate)


def is_true_scalar(predicate: Any) -> bool:
    """For what TensorFlow runs as a Switch: a TF1 loop, and any that `tf.cond` or `tf.while_loop` made."""
    if getattr(predicate, "ndim", 0):
        raise ValueError(f"a condition must be a scalar, but has shape {predicate.shape}")
    return bool(predicate)


def chosen_case(index: Any, count: int) -> int:
    """An index out of range chooses the last branch."""
    return int(index) if 0 <= index < count else count - 1


def if_kernel(otherwise: Executable, then: Executable, *, holds: Predicate) -> Kernel:
    def run(frame: Frame, predicate: Any, *arguments: Any) -> Sequence[Any]:
        return (then if holds(predicate) else otherwise).run(frame, arguments)

    return run


def case_kernel(*branches: Executable) -> Kernel:
    def run(frame: Frame, index: Any, *arguments: Any) -> Sequence[Any]:
        return branches[chosen_case(index, len(branches))].run(frame, arguments)

    return run


def while_kernel(condition: Executable, body: Executable, *, holds: Predicate) -> Kernel:
    def run(frame: Frame, *initial: Any) -> Sequence[Any]:
        state: Sequence[Any] = initial
        while holds(condition.run(frame, state)[0]):
            frame.time_left()
            state = body.run(frame, state)
        return state

    return run


def loop_kernel(condition: Executable, body: Executable, count: int) -> Kernel:
    """A TF1 loop. Its first `count` inputs are its variables, and its body gives only those."""

    def run(frame: Frame, *inputs: Any) -> Sequence[Any]:
        state: Sequence[Any] = inputs[:count]
        while is_true_scalar(condition.run(frame, arguments := (*state, *inputs[count:]))[0]):
            frame.time_left()
            state = body.run(frame, arguments)
        return state

    return run
