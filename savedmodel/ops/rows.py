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
    splits[1:] = np.asarray(lengths).cumsum()
    return splits


def lengths_of(splits: Value, count: int) -> Value:
    """The rows' lengths, once `splits` is seen to cover `count` values."""
    is_whole = splits.ndim == 1 and len(splits) and not splits[0] and splits[-1] == count
    if not is_whole or (lengths := splits[1:] - splits[:-1]).min(initial=0) < 0:
        raise ValueError(f"the row splits do not cover {count} values in order")
    return lengths


def rows_of(lengths: Value) -> Value:
    """Each value's row."""
    return np.arange(len(lengths), dtype=INT64).repeat(lengths)


def columns_of(lengths: Value) -> Value:
    """Each value's place within its row."""
    splits = splits_of(lengths)
    return np.arange(splits[-1], dtype=INT64) - splits[:-1].repeat(lengths)


def from_rows(rows: Sequence[Sequence[Value]], dtype: DType) -> tuple[Value, Value, Value]:
    """Rows of unequal length as a sparse matrix."""
    counts = list(map(len, rows))
    lengths, indices = np.array(counts, INT64), np.empty((sum(counts), 2), INT64)
    values = np.fromiter(itertools.chain.from_iterable(rows), dtype, len(indices))
    indices[:, 0], indices[:, 1] = rows_of(lengths), columns_of(lengths)
    return indices, values, np.array([len(rows), max(counts, default=0)], INT64)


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
