"""Ops that report shapes, make tensors, or join, split and rearrange them."""

import functools
import itertools

import numpy as np

from formats.dtypes import DType, Shape
from savedmodel.ops.common import INT32, Value, axis_of, check_indices, choose, integers, zeros
from savedmodel.ops.op import Kernel, plain, row


def _shape(*, out_type: DType = INT32) -> Kernel:
    return lambda x: np.array(x.shape, out_type)


def _shape_n(*, out_type: DType = INT32) -> Kernel:
    return lambda *xs: [np.array(x.shape, out_type) for x in xs]


def _size(*, out_type: DType = INT32) -> Kernel:
    return lambda x: np.array(x.size, out_type)


def _reshape(x: Value, shape: Value) -> Value:
    sizes = integers(shape)
    if sizes and min(sizes) < -1:
        raise ValueError(f"cannot reshape to {sizes}")
    if x.size == 0 and -1 in sizes and 0 in sizes:  # TensorFlow infers the size from the other dimensions
        known = np.prod([size for size in sizes if size > 0], dtype=int)
        sizes[sizes.index(-1)] = int(np.prod([size for size in x.shape if size], dtype=int) // known)
    return x.reshape(sizes)


def _squeeze(*, squeeze_dims: tuple[int, ...] = ()) -> Kernel:
    return lambda x: x.squeeze(tuple({axis_of(axis, x.ndim) for axis in squeeze_dims}) or None)


def _expand_dims(x: Value, axis: Value) -> Value:
    axis = axis_of(axis, x.ndim + 1)
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def _fill(shape: Value, value: Value) -> Value:
    result = np.empty(integers(shape), value.dtype)
    result[...] = value.reshape(())
    return result


def _range(start: Value, limit: Value, delta: Value) -> Value:
    first, last, step = start.item(), limit.item(), delta.item()
    if step == 0 or (last - first) * step < 0:
        raise ValueError(f"cannot count from {first} to {last} in steps of {step}")
    if start.dtype.kind in "iu":
        return np.arange(first, last, step, dtype=start.dtype)
    count = int(np.ceil(np.abs((limit - start) / delta)))
    return start + np.arange(count).astype(start.dtype) * delta


def _pack(*, axis: int = 0) -> Kernel:
    def run(*values: Value) -> Value:
        if axis == 0 and values[0].dtype.kind != "O":
            return np.array(values)  # several times quicker for the scalars that make up a shape
        return np.stack(values, axis)

    return run


def _unpack(*, num: int, axis: int = 0) -> Kernel:
    def run(x: Value) -> Value:
        before = (slice(None),) * axis_of(axis, x.ndim)
        if x.shape[axis] != num:
            raise ValueError(f"cannot unpack {num} tensors from axis {axis} of shape {x.shape}")
        return [x[(*before, index, ...)] for index in range(num)]

    return run


def _pieces(shape: Shape, sizes: list[int], axis: int) -> list[tuple[slice, ...]]:
    """The index of each."""
    if sum(sizes) != shape[axis] or min(sizes) < 0:
        raise ValueError(f"cannot split axis {axis} of shape {shape} into sizes {sizes}")
    before = (slice(None),) * axis
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [(*before, slice(start, stop)) for start, stop in edges]


def _split(*, num_split: int) -> Kernel:
    @functools.lru_cache(maxsize=16)  # a recurrent layer splits its gates at every step
    def pieces(shape: Shape, axis: int) -> list[tuple[slice, ...]]:
        axis = axis_of(axis, len(shape))
        return _pieces(shape, [shape[axis] // max(num_split, 1)] * num_split, axis)

    return lambda axis, x: [x[index] for index in pieces(x.shape, axis.item())]


def _split_v(x: Value, size_splits: Value, axis: Value) -> Value:
    axis, sizes = axis_of(axis, x.ndim), integers(size_splits)
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    return [x[index] for index in _pieces(x.shape, sizes, axis)]


def _tile(x: Value, multiples: Value) -> Value:
    if multiples.shape != (x.ndim,):
        raise ValueError(f"multiples {multiples.tolist()} do not fit shape {x.shape}")
    counts = multiples.tolist()
    return x if counts.count(1) == x.ndim else np.tile(x, counts)


def _widths(x: Value, paddings: Value) -> list[list[int]]:
    widths: list[list[int]] = paddings.tolist()
    if paddings.shape != (x.ndim, 2) or any(min(pair) < 0 for pair in widths):
        raise ValueError(f"paddings {widths} do not fit shape {x.shape}")
    return widths


def pad(x: Value, widths: Value, fill: Value = None) -> Value:
    """`numpy.pad` with a constant, zero by default, at a fraction of its overhead."""
    if not any(before or after for before, after in widths):
        return x
    shape = [before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    result = zeros(shape, x.dtype) if fill is None else np.full(shape, fill, x.dtype)
    result[tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True))] = x
    return result


def _mirror_pad(*, mode: bytes) -> Kernel:
    name: Value = choose("mode", mode, {b"REFLECT": "reflect", b"SYMMETRIC": "symmetric"})

    def run(x: Value, paddings: Value) -> Value:
        widths = _widths(x, paddings)
        if any(
            max(pair) > max(size - (name == "reflect"), 0) for size, pair in zip(x.shape, widths, strict=True)
        ):
            raise ValueError(f"paddings {widths} are too wide to mirror shape {x.shape}")
        return np.pad(x, widths, name) if widths else x

    return run


def _reverse_sequence(*, seq_dim: int, batch_dim: int = 0) -> Kernel:
    def run(x: Value, lengths: Value) -> Value:
        check_indices(lengths, x.shape[seq_dim] + 1, "sequence length")
        result = x.copy()
        sources, targets = (np.moveaxis(each, (batch_dim, seq_dim), (0, 1)) for each in (x, result))
        for source, target, length in zip(sources, targets, lengths.tolist(), strict=True):
            target[:length] = source[:length][::-1]
        return result

    return run


def _one_hot(*, axis: int = -1) -> Kernel:
    def run(indices: Value, depth: Value, on: Value, off: Value) -> Value:
        if depth < 0:
            raise ValueError(f"depth must not be negative, but is {depth}")
        flat = indices.reshape(-1)
        result = np.full((flat.size, int(depth)), off, on.dtype)
        (rows,) = np.nonzero((flat >= 0) & (flat < depth))
        result[rows, flat[rows]] = on
        return np.moveaxis(result.reshape(*indices.shape, int(depth)), -1, axis)

    return run


def _broadcast_args(first: Value, second: Value) -> Value:
    return np.array(np.broadcast_shapes(first.tolist(), second.tolist()), first.dtype)


def _broadcast_axes(*shapes: Value) -> Value:
    """For each of two shapes, the axes of their broadcast along which it has size 1."""
    rank, dtype = len(_broadcast_args(*shapes)), shapes[0].dtype
    if shapes[0].tolist() == shapes[1].tolist():
        return np.empty((2, 0), dtype)
    return [np.flatnonzero(pad(each, [(rank - len(each), 0)], 1) == 1).astype(dtype) for each in shapes]


OPS = {
    "Rank": plain(lambda x: np.int32(x.ndim)),
    "Shape": row(_shape),
    "ShapeN": row(_shape_n, lambda attributes: {"output": attributes["N"]}, "N T"),
    "Size": row(_size),
    "BroadcastArgs": plain(_broadcast_args, "r0"),
    "BroadcastGradientArgs": plain(_broadcast_axes, "r0 r1"),
    "BroadcastTo": plain(lambda x, shape: np.broadcast_to(x, integers(shape)), ignores="T Tidx"),
    "ExpandDims": plain(_expand_dims, ignores="T Tdim"),
    "Reshape": plain(_reshape, ignores="T Tshape"),
    "Squeeze": row(_squeeze),
    "Transpose": plain(lambda x, order: x.transpose(order.tolist()), "y", "T Tperm"),
    "ConjugateTranspose": plain(lambda x, order: x.transpose(order.tolist()).conj(), "y", "T Tperm"),
    "Empty": row(lambda *, dtype: lambda shape: zeros(integers(shape), dtype), ignores="init"),
    "Fill": plain(_fill, ignores="T index_type"),
    "LinSpace": plain(lambda a, b, count: np.linspace(a, b, int(count), dtype=a.dtype), ignores="T Tidx"),
    "OneHot": row(_one_hot, ignores="T TI"),
    "OnesLike": plain(lambda x: np.ones(x.shape, x.dtype), "y"),
    "Range": plain(_range, ignores="Tidx"),
    "ZerosLike": plain(lambda x: zeros(x.shape, x.dtype), "y"),
    "Concat": plain(lambda axis, *values: np.concatenate(values, axis.item()), ignores="N T"),
    "ConcatV2": plain(lambda *inputs: np.concatenate(inputs[:-1], inputs[-1].item()), ignores="N T Tidx"),
    "Pack": row(_pack, ignores="N T"),
    "Split": row(_split, lambda attributes: {"output": attributes["num_split"]}),
    "SplitV": row(
        lambda: _split_v, lambda attributes: {"output": attributes["num_split"]}, "T Tlen num_split"
    ),
    "Unpack": row(_unpack, lambda attributes: {"output": attributes["num"]}),
    "MirrorPad": row(_mirror_pad, ignores="T Tpaddings"),
    "Pad": plain(lambda x, paddings: pad(x, _widths(x, paddings)), ignores="T Tpaddings"),
    "PadV2": plain(lambda x, paddings, fill: pad(x, _widths(x, paddings), fill), ignores="T Tpaddings"),
    "Reverse": plain(lambda x, flags: np.flip(x, tuple(np.flatnonzero(flags))) if x.ndim else x),
    "ReverseSequence": row(_reverse_sequence, ignores="T Tlen"),
    "ReverseV2": plain(lambda x, axes: np.flip(x, tuple(integers(axes))) if x.ndim else x, ignores="T Tidx"),
    "Roll": plain(lambda x, by, axes: np.roll(x, integers(by), integers(axes)), ignores="T Tshift Taxis"),
    "Tile": plain(_tile, ignores="T Tmultiples"),
}
