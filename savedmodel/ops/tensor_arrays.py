"""TF1's tensor arrays, which its loops use to read and collect a sequence.

An array's handle is a `TensorArray`, which lasts for one call and is changed in place. The `flow` that the
ops pass along only puts them in order.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from formats.dtypes import DType
from savedmodel.ops.common import INT64, Value, integers, zeros
from savedmodel.ops.op import Kernel, Op, row
from savedmodel.values.specs import PartialShape, shape_fits


class TensorArray:
    def __init__(self, size: int, dtype: DType, element_shape: PartialShape, *, grows: bool) -> None:
        if size < 0:
            raise ValueError(f"a tensor array cannot have {size} items")
        self.size, self.dtype, self.element_shape, self._grows = size, dtype, element_shape, grows
        self.items: dict[int, Value] = {}

    def write(self, index: int, item: Value) -> None:
        if index < 0 or (index >= self.size and not self._grows):
            raise IndexError(f"index {index} is not in a tensor array of {self.size} items")
        if index in self.items:
            raise ValueError(f"item {index} of a tensor array is written twice")
        if not shape_fits(item.shape, self.element_shape):
            raise ValueError(f"shape {item.shape} does not fit a tensor array of shape {self.element_shape}")
        self.items[index], self.size = item, max(self.size, index + 1)

    def read(self, index: int, shape: PartialShape = None) -> Value:
        """An item that was never written is zeros."""
        if not 0 <= index < self.size:
            raise IndexError(f"index {index} is not in a tensor array of {self.size} items")
        return self.items[index] if index in self.items else zeros(self.whole_shape(shape), self.dtype)

    def whole_shape(self, given: PartialShape) -> Any:
        """The shape of an item, from whatever knows all of it."""
        for shape in (self.element_shape, given, next((item.shape for item in self.items.values()), None)):
            if shape is not None and None not in shape:
                return shape
        raise ValueError(f"an unwritten item of a tensor array has the incomplete shape {self.element_shape}")


def _create(*, dtype: DType, element_shape: PartialShape = None, dynamic_size: bool = False) -> Kernel:
    return lambda size: (TensorArray(int(size), dtype, element_shape, grows=dynamic_size), np.float32(0))


def _write(array: TensorArray, index: Value, item: Value, flow: Value) -> Value:
    array.write(int(index), item)
    return flow


def _gather(*, element_shape: PartialShape = None) -> Kernel:
    def run(array: TensorArray, indices: Value, flow: Value) -> Value:
        if not indices.size:
            return zeros((0, *array.whole_shape(element_shape)), array.dtype)
        return np.stack([array.read(index, element_shape) for index in integers(indices)])

    return run


def _scatter(array: TensorArray, indices: Value, tensor: Value, flow: Value) -> Value:
    if tensor.shape[:1] != indices.shape:
        raise ValueError(f"indices of shape {indices.shape} do not fit a tensor of shape {tensor.shape}")
    for position, index in enumerate(indices.tolist()):
        array.write(index, tensor[position, ...])
    return flow


def _concat(*, element_shape_except0: PartialShape = None) -> Kernel:
    def run(array: TensorArray, flow: Value) -> Sequence[Value]:
        items = [array.read(index) for index in range(array.size)]
        inner: Any = element_shape_except0
        joined = np.concatenate(items) if items else zeros((0, *inner), array.dtype)
        return joined, np.array([len(item) for item in items], INT64)

    return run


def _split(array: TensorArray, tensor: Value, lengths: Value, flow: Value) -> Value:
    if tensor.shape[:1] != (lengths.sum(),) or (lengths < 0).any():
        raise ValueError(f"lengths {lengths.tolist()} do not fit a tensor of shape {tensor.shape}")
    for index, end in enumerate(lengths.cumsum().tolist()):
        array.write(index, tensor[end - lengths[index] : end])
    return flow


def _stateful(bind: Kernel, outputs: str, ignores: str) -> Op:
    return row(bind, outputs, ignores, foldable=False)


OPS: Mapping[str, Op] = {
    "TensorArrayV3": _stateful(
        _create, "handle flow", "clear_after_read identical_element_shapes tensor_array_name"
    ),
    "TensorArrayCloseV3": _stateful(lambda: lambda array: (), "", ""),
    "TensorArrayConcatV3": _stateful(_concat, "value lengths", "dtype"),
    "TensorArrayGatherV3": _stateful(_gather, "value", "dtype"),
    "TensorArrayReadV3": _stateful(
        lambda: lambda array, index, flow: array.read(int(index)), "value", "dtype"
    ),
    "TensorArrayScatterV3": _stateful(lambda: _scatter, "flow_out", "T"),
    "TensorArraySizeV3": _stateful(lambda: lambda array, flow: np.int32(array.size), "size", ""),
    "TensorArraySplitV3": _stateful(lambda: _split, "flow_out", "T"),
    "TensorArrayWriteV3": _stateful(lambda: _write, "flow_out", "T"),
}
