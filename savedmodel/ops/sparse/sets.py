"""Set ops. The last axis of a dense or sparse tensor holds a set's members, and the others index the sets."""

import operator
from typing import NamedTuple

import numpy as np

from formats.dtypes import DType
from savedmodel.ops.common import INT32, INT64, Value, choose
from savedmodel.ops.op import Kernel, Op, row
from savedmodel.ops.rows import coordinates_of, from_rows, offsets_of

_OPERATIONS = {
    b"a-b": operator.sub,
    b"b-a": lambda a, b: b - a,
    b"intersection": operator.and_,
    b"union": operator.or_,
}


class _Sets(NamedTuple):
    shape: list[int]
    dtype: DType
    members: dict[int, set[Value]]  # by each set's offset in `shape`; an empty set may be left out


def _outer(shape: list[int]) -> list[int]:
    if len(shape) < 2:
        raise ValueError(f"sets need a rank of at least 2, but the shape is {shape}")
    return shape[:-1]


def _of_dense(x: Value) -> _Sets:
    shape = _outer(list(x.shape))
    rows = x.reshape(-1, x.shape[-1]).tolist() if x.size else []
    return _Sets(shape, x.dtype, dict(enumerate(map(set, rows))))


def _of_sparse(indices: Value, values: Value, shape: Value, validate: bool) -> _Sets:
    sets = _Sets(_outer(shape.tolist()), values.dtype, {})
    if validate and (np.diff(offsets_of(indices, shape.tolist())) <= 0).any():
        raise ValueError("the indices of a sparse tensor are repeated or out of order")
    for offset, value in zip(offsets_of(indices[:, :-1], sets.shape).tolist(), values.tolist(), strict=True):
        sets.members.setdefault(offset, set()).add(value)
    return sets


def _operation(first_inputs: int) -> Op:
    """The first operand is one input if it is dense, or three if it is sparse. The second is the rest."""

    def bind(*, set_operation: bytes, validate_indices: bool = True) -> Kernel:
        apply: Kernel = choose("set_operation", set_operation.lower(), _OPERATIONS)

        def read(x: Value, *rest: Value) -> _Sets:
            return _of_sparse(x, rest[0], rest[1], validate_indices) if rest else _of_dense(x)

        def run(*inputs: Value) -> Value:
            a, b = read(*inputs[:first_inputs]), read(*inputs[first_inputs:])
            if a.shape != b.shape:
                raise ValueError(f"there are {a.shape} sets on one side and {b.shape} on the other")
            offsets = sorted(a.members.keys() | b.members.keys())
            rows = [sorted(apply(a.members.get(at, set()), b.members.get(at, set()))) for at in offsets]
            indices, values, (_, longest) = from_rows(rows, a.dtype)
            outer = coordinates_of(np.array(offsets, INT64)[indices[:, 0]], a.shape)
            return np.hstack([outer, indices[:, 1:]]), values, np.array([*a.shape, longest], INT64)

        return run

    return row(bind, "result_indices result_values result_shape")


def _size(*, validate_indices: bool = True) -> Kernel:
    def run(indices: Value, values: Value, shape: Value) -> Value:
        sets = _of_sparse(indices, values, shape, validate_indices)
        sizes = np.zeros(sets.shape, INT32)
        sizes.reshape(-1)[list(sets.members)] = list(map(len, sets.members.values()))
        return sizes

    return run


OPS = {
    "DenseToDenseSetOperation": _operation(1),
    "DenseToSparseSetOperation": _operation(1),
    "SetSize": row(_size, "size"),
    "SparseToSparseSetOperation": _operation(3),
}
