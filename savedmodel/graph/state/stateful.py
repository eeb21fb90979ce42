"""What a row is in the tables of ops that touch a variable or a lookup table."""

from collections.abc import Callable
from typing import NamedTuple

from savedmodel.graph.body import Node
from savedmodel.ops.op import Kernel


class StatefulOp(NamedTuple):
    bind: Callable[[Node], Kernel]
    """The kernel takes the frame, then the node's inputs, of which the first is the handle."""

    reads: bool = True
    writes: bool = False
    returns_handle: bool = False
    """TF1 updates give back their reference."""

    outputs: tuple[str, ...] = ("output",)


def fixed(kernel: Kernel) -> Callable[[Node], Kernel]:
    """The `bind` of an op that has no attribute to read."""
    return lambda _node: kernel
