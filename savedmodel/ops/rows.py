"""Converts among the ways to say where values lie: lists, row lengths, row splits and coordinates."""

import itertools
from collections.abc import Sequence

import numpy as np

from formats.dtypes import DType
from savedmodel.ops.common import INT64, Value, check_indices

SPARSE_OUTPUTS = "output_indices output_values output_shape"


def splits_of(lengths: Value, dtype: DType = INT64) -> Value:
    """Where each row starts, and where the last one ends."""
    splits = np.zeros(len(lengths) + 1, dtype)
    splits[1:] = np.cumsum(lengths)
    return splits


def lengths_of(splits: Value, count: int) -> Value:
    """The rows' lengths, once `splits` is seen to cover `count` values."""
    if splits.ndim != 1 or not len(splits) or splits[0] or splits[-1] != count or (np.diff(splits) < 0).any():
        raise ValueError(f"the row splits do not cover {count} values in order")
    return np.diff(splits)


def rows_of(lengths: Value) -> Value:
    """Each value's row."""
    return np.repeat(np.arange(len(lengths), dtype=INT64), lengths)


def columns_of(lengths: Value) -> Value:
    """Each value's place within its row."""
    splits = splits_of(lengths)
    return np.arange(splits[-1], dtype=INT64) - np.repeat(splits[:-1], lengths)


def from_rows(rows: Sequence[Sequence[Value]], dtype: DType) -> tuple[Value, Value, Value]:
    """Rows of unequal length as a sparse matrix."""
    lengths = np.array([len(each) for each in rows], INT64)
    values = np.array(list(itertools.chain.from_iterable(rows)), dtype)
    indices = np.stack([rows_of(lengths), columns_of(lengths)], 1)
    return indices, values, np.array([len(rows), lengths.max(initial=0)], INT64)


def offsets_of(indices: Value, shape: list[int]) -> Value:
    """Coordinates as offsets into the flattened tensor."""
    if indices.ndim != 2 or indices.shape[1] != len(shape):
        raise ValueError(f"indices of shape {indices.shape} do not fit a sparse tensor of shape {shape}")
    offsets = np.zeros(len(indices), INT64)
    for column, size in zip(indices.T, shape, strict=True):
        check_indices(column, size)
        offsets = offsets * size + column
    return offsets


def coordinates_of(offsets: Value, shape: Sequence[int]) -> Value:
    """The reverse of `offsets_of`."""
    indices = np.empty((len(offsets), len(shape)), INT64)
    for axis in reversed(range(len(shape))):
        offsets, indices[:, axis] = np.divmod(offsets, shape[axis])
    return indices


def in_order(indices: Value) -> Value:
    """The stable permutation that sorts coordinates into row-major order."""
    return np.lexsort(indices.T[::-1]) if indices.shape[1] else np.arange(len(indices))


def distinct(indices: Value) -> tuple[Value, Value]:
    """The different coordinates in row-major order, and which of them each given one is."""
    order = in_order(indices)
    ordered, is_new = indices[order], np.ones(len(indices), bool)
    is_new[1:] = (ordered[1:] != ordered[:-1]).any(1)
    groups = np.empty(len(indices), np.intp)
    groups[order] = np.cumsum(is_new) - 1
    return ordered[is_new], groups
