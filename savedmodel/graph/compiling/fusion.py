"""Fuses elementwise operations, such as a bias, a normalization, a residual and an activation, into one pass.

A fused kernel writes over one of its inputs where nothing else can see that array.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from savedmodel import ops
from savedmodel.graph.compiling.layout import Operation, last_uses
from savedmodel.graph.compiling.regions import Region, grouped
from savedmodel.ops import fused
from savedmodel.ops.common import FLOAT32
from savedmodel.ops.op import Kernel

_BATCH_NORMS = frozenset({"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"})
_VIEWS = frozenset({"ExpandDims", "Reshape", "Squeeze"})
# These give a new array, and keep no view of an input.
_ALLOCATING = frozenset(
    {"BatchMatMul", "BatchMatMulV2", "MatMul", "Conv2D", "Conv3D", "DepthwiseConv2dNative"}
    | {"Cast", "ConcatV2", "GatherV2", "Mean", "ResizeBilinear", "Shape", "Softmax", "Sum"}
)


def absorb_pads(operations: Sequence[Operation], constants: Mapping[int, Any]) -> Iterator[Operation]:
    """Have a depthwise convolution take the input of the Pad before it, and skip that padding itself."""
    pads = {each.outputs[0]: each.inputs for each in operations if each.op == "Pad" and len(each.inputs) == 2}
    for each in operations:
        if (
            each.op == "DepthwiseConv2dNative"
            and each.inputs[0] in pads
            and each.node.attr("padding") == b"VALID"
        ):
            x, widths = pads[each.inputs[0]]
            if _is_float32_with_channels_last(each) and _are_spatial(constants.get(widths)):
                kernel = ops.OPS[each.op].bind(
                    strides=each.node.attr("strides"),
                    dilations=each.node.attr("dilations", ()),
                    padding=b"EXPLICIT",
                    explicit_paddings=constants[widths].ravel().tolist(),
                )
                each = each._replace(kernel=kernel, inputs=[x, *each.inputs[1:]])
        yield each


def _are_spatial(widths: Any) -> bool:
    return np.shape(widths) == (4, 2) and widths.min() >= 0 and not widths[[0, 3]].any()


def split_batch_norms(
    operations: Sequence[Operation], results: Sequence[int], first_free_slot: int
) -> Iterator[Operation]:
    """Make each inference batch normalization a scale and a shift, which other passes can keep and fuse."""
    used = set(results).union(*(each.inputs for each in operations))
    free = (range(slot, slot + 1) for slot in itertools.count(first_free_slot))
    for each in operations:
        is_plain = each.op in _BATCH_NORMS and len(each.inputs) == 5 and used.isdisjoint(each.outputs[1:])
        if is_plain and _is_float32_with_channels_last(each) and not each.node.attr("is_training", True):
            yield from _scale_and_shift(each, *itertools.islice(free, 3))
        else:
            yield each


def _scale_and_shift(norm: Operation, scale: range, shift: range, scaled: range) -> list[Operation]:
    (x, gamma, beta, mean, variance), node = norm.inputs, norm.node
    epsilon = node.attr("epsilon", 1e-4)
    return [
        Operation(lambda g, v: g / np.sqrt(v + epsilon), [gamma, variance], scale, node, "Scale"),
        Operation(lambda b, m, s: b - m * s, [beta, mean, *scale], shift, node, "Shift"),
        Operation(ops.OPS["Mul"].bind(), [x, *scale], scaled, node, "Mul"),
        Operation(ops.OPS["BiasAdd"].bind(), [*scaled, *shift], norm.outputs[:1], node, "BiasAdd"),
    ]


def _is_float32_with_channels_last(operation: Operation) -> bool:
    node = operation.node
    return node.attr("T", None) == FLOAT32 and node.attr("data_format", b"NHWC") in (b"NHWC", b"NDHWC")


def _is_fusable(operation: Operation) -> bool:
    return fused.has_kernel(operation.op, len(operation.inputs)) and _is_float32_with_channels_last(operation)


def fuse(operations: Sequence[Operation], results: Sequence[int]) -> list[Operation]:
    items = grouped(operations, results, _is_fusable, fused.MOST_OPS)
    # A region's operations all run at its end, which moves the last use of their inputs.
    outline = [
        each.replaced(each.operations[-1].kernel, each.inputs()) if isinstance(each, Region) else each
        for each in items
    ]
    rewritten = []
    private: set[int] = set()  # slots whose arrays were made here, and that no other slot or caller can see
    for item, operation, done in zip(items, outline, last_uses(outline, results), strict=True):
        spare = private & done
        if isinstance(item, Region):
            operation = operation._replace(kernel=_fused_kernel(item, operation.inputs, spare))
        if isinstance(item, Region) or _allocates(operation):
            private.update(operation.outputs)
        else:
            private.difference_update(operation.inputs)
            if operation.op in _VIEWS and not spare.isdisjoint(operation.inputs[:1]):
                private.update(operation.outputs)
        rewritten.append(operation)
    return rewritten


def _allocates(operation: Operation) -> bool:
    return operation.op in _ALLOCATING or (operation.op == "Einsum" and len(operation.inputs) == 2)


def _fused_kernel(region: Region, inputs: Sequence[int], spare: set[int]) -> Kernel:
    slots = [*inputs, *(each.outputs[0] for each in region.operations)]
    terms = [fused.Term(each.op, tuple(map(slots.index, each.inputs))) for each in region.operations]
    reusable = [position for position, slot in enumerate(inputs) if slot in spare]
    return fused.elementwise(terms, reusable, region.as_kernel(inputs, {}))
