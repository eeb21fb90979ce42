"""TensorFlow's lists of tensors, which loops use to read and collect a sequence."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from formats.dtypes import DType
from savedmodel.ops.common import INT64, Value, integers, zeros
from savedmodel.ops.op import Kernel, plain, row
from savedmodel.ops.rows import lengths_of, splits_of

_PartialShape: TypeAlias = tuple[int, ...] | None  # -1 is an unknown size, and None an unknown rank
_Tree: TypeAlias = dict[int, Any]
_EMPTY: _Tree = {}


class TensorList(NamedTuple):
    """An immutable list. Items that were set lie in a tree of 256-way nodes, one level for each byte of
    the index, so a change copies four small nodes and shares the rest.
    """

    length: int
    element_shape: _PartialShape
    rows: Value = ()  # the tensor that the list was made from
    tree: _Tree = _EMPTY
    capacity: int = -1

    def get(self, index: int) -> Value:
        """The item, or None if it was never set."""
        if not 0 <= index < self.length:
            raise IndexError(f"index {index} is not in a list of {self.length} tensors")
        leaf = self.tree.get(index >> 24, _EMPTY).get(index >> 16, _EMPTY).get(index >> 8, _EMPTY)
        if index in leaf:
            return leaf[index]
        return self.rows[index, ...] if index < len(self.rows) else None

    def put(self, index: int, item: Value, length: int) -> "TensorList":
        if not 0 <= index <= length:
            raise IndexError(f"index {index} is not in a list of {self.length} tensors")
        if item is not None and item.shape != self.element_shape:
            _merge(self.element_shape, item.shape)
        node = tree = self.tree.copy()
        for key in (index >> 24, index >> 16, index >> 8):
            child = node[key] = node.get(key, _EMPTY).copy()
            node = child
        node[index] = item
        return TensorList(length, self.element_shape, self.rows, tree, self.capacity)


def _partial(shape: Value) -> _PartialShape:
    return tuple(shape.tolist()) if shape.ndim else None


@functools.lru_cache(maxsize=256)  # a loop checks each item that it sets
def _merge(first: _PartialShape, second: _PartialShape) -> _PartialShape:
    if first is None or second is None:
        return second if first is None else first
    if len(first) != len(second) or any(
        a != b and min(a, b) >= 0 for a, b in zip(first, second, strict=True)
    ):
        raise ValueError(f"shape {second} does not fit a list of tensors of shape {first}")
    return tuple(map(max, first, second))


def _blank(items: TensorList, shape: Value, dtype: DType) -> Value:
    """The zeros that stand for an item that was never set."""
    merged = _merge(items.element_shape, _partial(shape))
    if merged is None or -1 in merged:
        known = (item.shape for item in map(items.get, range(items.length)) if item is not None)
        merged = _merge(merged, next(known, None))
    if merged is None or -1 in merged:
        raise ValueError(f"an unset item of a list has the incomplete shape {merged}")
    return zeros(merged, dtype)


def _collect(items: TensorList, indices: Iterable[int], shape: Value, dtype: DType) -> Value:
    found = [items.get(index) for index in indices]
    if found and all(item is not None for item in found):
        return np.stack(found)
    blank = _blank(items, shape, dtype)
    return np.stack([blank if item is None else item for item in found]) if found else blank[None][:0]


def _reserve(shape: Value, count: Value) -> TensorList:
    if count < 0:
        raise ValueError(f"a list cannot have {count} items")
    return TensorList(int(count), _partial(shape))


def _from_tensor(tensor: Value, shape: Value) -> TensorList:
    if tensor.ndim == 0:
        raise ValueError("a scalar cannot become a list")
    _merge(_partial(shape), tensor.shape[1:])
    return TensorList(len(tensor), _partial(shape), tensor)


def _get_item(*, element_dtype: DType) -> Kernel:
    def run(items: TensorList, index: Value, shape: Value) -> Value:
        item = items.get(int(index))
        return _blank(items, shape, element_dtype) if item is None else item

    return run


def _set_item(*, resize_if_index_out_of_bounds: bool = False) -> Kernel:
    def run(items: TensorList, index: Value, item: Value) -> TensorList:
        index = int(index)
        if index >= items.length and not resize_if_index_out_of_bounds:
            raise IndexError(f"index {index} is not in a list of {items.length} tensors")
        return items.put(index, item, max(items.length, index + 1))

    return run


def _push_back(items: TensorList, item: Value) -> TensorList:
    if 0 <= items.capacity <= items.length:
        raise ValueError(f"the list is full, with {items.length} tensors")
    return items.put(items.length, item, items.length + 1)


def _pop_back(*, element_dtype: DType) -> Kernel:
    get = _get_item(element_dtype=element_dtype)

    def run(items: TensorList, shape: Value) -> Value:
        item = get(items, items.length - 1, shape)
        return items.put(items.length - 1, None, items.length - 1), item

    return run


def _stack(*, element_dtype: DType, num_elements: int = -1) -> Kernel:
    def run(items: TensorList, shape: Value) -> Value:
        if num_elements not in (-1, items.length):
            raise ValueError(f"expected a list of {num_elements} tensors, found {items.length}")
        return _collect(items, range(items.length), shape, element_dtype)

    return run


def _gather(*, element_dtype: DType) -> Kernel:
    return lambda items, indices, shape: _collect(items, integers(indices), shape, element_dtype)


def _scatter(items: TensorList, tensor: Value, indices: Value) -> TensorList:
    if tensor.shape[:1] != indices.shape:
        raise ValueError(f"indices of shape {indices.shape} do not fit a tensor of shape {tensor.shape}")
    for position, index in enumerate(indices.tolist()):
        items = items.put(index, tensor[position, ...], max(items.length, index + 1))
    return items


def _scatter_new(tensor: Value, indices: Value, shape: Value, count: Value = 0) -> TensorList:
    return _scatter(TensorList(max(int(count), 0), _partial(shape)), tensor, indices)


def _resize(items: TensorList, size: Value) -> TensorList:
    if size < 0:
        raise ValueError(f"a list cannot have {size} items")
    for index in reversed(range(int(size), items.length)):
        items = items.put(index, None, index)
    return items._replace(length=int(size))


def _concat(*, element_dtype: DType) -> Kernel:
    def run(items: TensorList, shape: Value, leading: Value) -> Value:
        found = [items.get(index) for index in range(items.length)]
        merged = _merge(items.element_shape, _partial(shape))
        inner = next((item.shape[1:] for item in found if item is not None), merged[1:] if merged else (-1,))
        for index, item in enumerate(found):
            if item is None:
                length = merged[0] if merged and merged[0] >= 0 else leading[index]
                found[index] = zeros((length, *inner), element_dtype)
        joined = np.concatenate(found) if found else zeros((0, *inner), element_dtype)
        return joined, np.array([len(item) for item in found], INT64)

    return run


def _concat_v1(*, element_dtype: DType, element_shape: tuple[int | None, ...] | None = None) -> Kernel:
    shape = np.array(
        -1 if element_shape is None else [-1 if size is None else size for size in element_shape]
    )
    return lambda items: _concat(element_dtype=element_dtype)(items, shape, ())


def _split(tensor: Value, shape: Value, lengths: Value) -> TensorList:
    items = TensorList(0, _partial(shape))
    edges = splits_of(lengths)
    lengths_of(edges, len(tensor))
    for start, stop in itertools.pairwise(edges.tolist()):
        items = _push_back(items, tensor[start:stop])
    return items


def _element_shape(*, shape_type: DType) -> Kernel:
    return lambda items: np.array(-1 if items.element_shape is None else items.element_shape, shape_type)


_TYPES = "element_dtype shape_type"

OPS = {
    "EmptyTensorList": plain(
        lambda shape, most: TensorList(0, _partial(shape), capacity=int(most)), "handle", _TYPES
    ),
    "TensorListConcat": row(_concat_v1, "tensor lengths", ""),
    "TensorListConcatV2": row(_concat, "tensor lengths", "shape_type"),
    "TensorListElementShape": row(_element_shape, "element_shape", ""),
    "TensorListFromTensor": plain(_from_tensor, "output_handle", _TYPES),
    "TensorListGather": row(_gather, "values", ""),
    "TensorListGetItem": row(_get_item, "item", "Tshape"),
    "TensorListLength": plain(lambda items: np.int32(items.length), "length", ""),
    "TensorListPopBack": row(_pop_back, "output_handle tensor", ""),
    "TensorListPushBack": plain(_push_back, "output_handle", "element_dtype"),
    "TensorListReserve": plain(_reserve, "handle", _TYPES),
    "TensorListResize": plain(_resize, "output_handle", ""),
    "TensorListScatter": plain(_scatter_new, "output_handle", _TYPES),
    "TensorListScatterIntoExistingList": plain(_scatter, "output_handle", "element_dtype"),
    "TensorListScatterV2": plain(_scatter_new, "output_handle", _TYPES),
    "TensorListSetItem": row(_set_item, "output_handle", "element_dtype"),
    "TensorListSplit": plain(_split, "output_handle", _TYPES),
    "TensorListStack": row(_stack, "tensor", ""),
}
