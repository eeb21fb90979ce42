"""Several elementwise float32 ops as one kernel, which fused.c runs in one pass over memory."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from formats.dtypes import Shape
from savedmodel.ops.common import FLOAT32, Value
from savedmodel.ops.native import kernels, threads_for
from savedmodel.ops.op import Kernel

MOST_OPS = 15
"""With their inputs, that many fill fused.c's scratch space."""

# Sqrt and Rsqrt are left out: they mostly apply to statistics, and fused they would run for every element.
_BINARY = ["AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "SquaredDifference"]
_UNARY = ["Neg", "Square", "Relu", "Relu6", "Sigmoid", "Tanh", "Erf", "Erfc"]
_OPCODES = {op: opcode for opcode, op in enumerate(_BINARY + _UNARY)} | {"Add": 0, "BiasAdd": 0}


class Term(NamedTuple):
    """One op of an expression. Its operands number the expression's inputs, and then its terms."""

    op: str
    operands: tuple[int, ...]


def has_kernel(op: str, input_count: int) -> bool:
    return kernels is not None and op in _OPCODES and input_count == (1 if op in _UNARY else 2)


def elementwise(terms: Sequence[Term], reusable: Sequence[int], unfused: Kernel) -> Kernel:
    """A kernel that gives the last term. It may write over the inputs at the positions `reusable`.

    `unfused` computes the same with NumPy. It takes the inputs that fused.c does not, and reports bad ones.
    """
    assert kernels is not None
    run_natively = kernels.run_elementwise
    encoded = bytes(code for op, operands in terms for code in (_OPCODES[op], operands[0], operands[-1]))
    result_shape = functools.lru_cache(64)(functools.partial(_result_shape, terms))

    def run(*inputs: Value) -> Value:
        shape = result_shape(*[each.shape if each.dtype == FLOAT32 else None for each in inputs])
        if shape is None:
            return unfused(*inputs)
        for position in reusable:
            out = inputs[position]
            if out.shape == shape and out.flags.carray:
                break
        else:
            out = np.empty(shape, FLOAT32)
        return out if run_natively(threads_for(out.size), encoded, out, *inputs) else unfused(*inputs)

    return run


def _result_shape(terms: Sequence[Term], *inputs: Shape | None) -> Shape | None:
    """None if an input has no shape, which stands for another dtype, or if the shapes do not fit the ops."""
    shapes = [shape for shape in inputs if shape is not None]
    if len(shapes) < len(inputs):
        return None
    for op, operands in terms:
        first, second = shapes[operands[0]], shapes[operands[-1]]
        if op == "BiasAdd" and (len(first) < 2 or second != first[-1:]):
            return None
        try:
            shapes.append(np.broadcast_shapes(first, second))
        except ValueError:
            return None
    return shapes[-1]
