"""Runs a flat executable, against one call's view of the variables."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from formats.errors import CheckpointError, LimitError
from savedmodel.errors import ExecutionError
from savedmodel.graph.body import Node
from savedmodel.graph.resources import Resource
from savedmodel.graph.row_update import RowUpdate
from savedmodel.ops.op import Kernel

FRAME_SLOT = 0
"""Where an executable keeps the frame, for the instructions that take it. The arguments follow."""

KERNEL_ERRORS = (ValueError, LookupError, TypeError, ArithmeticError, AttributeError)
"""What NumPy raises for values that a caller, or a damaged graph, should not have given."""


class Pending(Protocol):
    def result(self, timeout: float | None = None) -> Any: ...


class Frame:
    """One call's state: the snapshot that it reads, and the writes that it has not yet published."""

    __slots__ = ("assets", "deadline", "snapshot", "values", "written")

    def __init__(self, assets: Mapping[bytes, bytes], deadline: float | None = None) -> None:
        self.assets = assets
        self.deadline = deadline
        self.snapshot: Mapping[Resource, Pending] = {}
        self.values: dict[Resource, Any] = {}
        self.written: set[Resource] = set()

    def read(self, resource: Resource) -> Any:
        value = self.peek(resource)
        if type(value) is RowUpdate:
            value = self.values[resource] = value.materialize()
        return value

    def peek(self, resource: Resource) -> Any:
        """Like `read`, but a variable that this call has scattered into stays a `RowUpdate`."""
        value = self.values.get(resource)
        if value is None:
            if resource not in self.snapshot:
                raise ValueError(f"{resource} is read before it has a value")
            value = self.values[resource] = self.snapshot[resource].result(self.time_left())
        return value

    def write(self, resource: Resource, value: Any) -> None:
        self.values[resource] = value
        self.written.add(resource)

    def time_left(self) -> float | None:
        """Seconds until the deadline, if there is one. Past it, this raises TimeoutError."""
        if self.deadline is None:
            return None
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError("the call ran past its deadline and was stopped; it changed no variable")
        return min(left, threading.TIMEOUT_MAX)  # a longer wait would overflow

    def stop(self) -> None:
        """End the call at its next op. Any thread may ask."""
        self.deadline = -math.inf


class Instruction(NamedTuple):
    """`fetch` picks the kernel's inputs from the slots, and `frees` are the slots to empty after it."""

    kernel: Kernel
    fetch: Callable[[list[Any]], Sequence[Any]]
    result: int | slice
    frees: tuple[int, ...]
    node: Node


class Executable(NamedTuple):
    """Instructions over numbered slots: the frame, the arguments, and `slots`, which hold the constants."""

    slots: list[Any]
    instructions: list[Instruction]
    results: Callable[[list[Any]], Sequence[Any]]

    def run(self, frame: Frame, arguments: Sequence[Any]) -> Sequence[Any]:
        values = [frame, *arguments, *self.slots]
        node = None
        try:
            for kernel, fetch, result, frees, node in self.instructions:  # noqa: B007 (for the handlers)
                if frame.deadline is not None:
                    frame.time_left()
                values[result] = kernel(*fetch(values))
                for slot in frees:
                    values[slot] = None
        except CheckpointError:
            raise
        except MemoryError as error:
            raise LimitError(f"{node} needs more memory than is free: {error}") from None
        except KERNEL_ERRORS as error:
            raise ExecutionError(f"{node} failed: {error}") from error
        if len(values) != 1 + len(arguments) + len(self.slots):
            raise ExecutionError("an op gave another number of outputs than the graph says that it has.")
        return self.results(values)
