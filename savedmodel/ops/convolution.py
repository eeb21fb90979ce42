"""Convolutions, as matrix products. For BLAS, windows are copied in blocks that fit in cache."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from savedmodel.ops.common import FLOAT32, Value, choose, widened
from savedmodel.ops.linear_algebra import matrix_product, multiplied_natively
from savedmodel.ops.native import kernels, threads_for
from savedmodel.ops.op import Kernel, Op, row
from savedmodel.ops.windows import Geometry

_BLOCK_ELEMENTS = 1 << 18
_LEAST_ROWS = 256  # of a product; with fewer, BLAS spends its time packing the filters


def _blocks(shape: tuple[int, ...], width: int) -> Iterator[tuple[slice, slice]]:
    """Cut positions of `width` elements each into runs of whole images, or of one image's lines."""
    positions = max(_BLOCK_ELEMENTS // max(width, 1), _LEAST_ROWS)
    lines = max(positions // max(math.prod(shape[2:]), 1), 1)
    images = max(lines // max(shape[1], 1), 1)
    for image in range(0, shape[0], images):
        for line in range(0, shape[1], lines):
            yield slice(image, image + images), slice(line, line + lines)


def _as_runs(windows: Value) -> Value:
    """Each line of a patch as one opaque item, if it is contiguous: NumPy copies short lines faster so."""
    *outer, taps, channels = windows.shape
    if taps == 1 or windows.strides[-2:] != (channels * windows.itemsize, windows.itemsize):
        return windows
    return windows.reshape(*outer, taps * channels).view(f"V{taps * channels * windows.itemsize}")


def _correlate(windows: Value, filters: Value) -> Value:
    positions, width = windows.shape[: filters.ndim - 1], math.prod(filters.shape[:-1])
    matrix = filters.reshape(width, filters.shape[-1])
    result = np.empty((*positions, filters.shape[-1]), windows.dtype)
    if result.size and not multiplied_natively(result, windows, matrix):
        runs = _as_runs(windows)
        for block in _blocks(positions, width):
            target = result[block].reshape(-1, filters.shape[-1])
            patches = np.ascontiguousarray(runs[block]).view(windows.dtype)
            matrix_product(patches.reshape(len(target), width), matrix, target)
    return result


def _convolve(geometry: Geometry, x: Value, filters: Value) -> Value:
    if filters.ndim != x.ndim or not filters.size:
        raise ValueError(f"filters of shape {filters.shape} do not fit an input of shape {x.shape}")
    *window, depth, count = filters.shape
    groups = x.shape[-1] // depth
    if not groups or x.shape[-1] % depth or count % groups:
        raise ValueError(f"filters of shape {filters.shape} do not fit {x.shape[-1]} input channels")
    if depth == 1 and groups > 1 and geometry.rank == 2:
        return _depthwise(geometry, x, filters.reshape(*window, groups, -1))
    windows = geometry.patches(x, window)
    if groups == 1:
        return _correlate(windows, filters)
    parts = zip(np.split(windows, groups, -1), np.split(filters, groups, -1), strict=True)
    return np.concatenate([_correlate(*part) for part in parts], -1)


def _depthwise(geometry: Geometry, x: Value, filters: Value) -> Value:
    if filters.ndim != 4 or filters.shape[2] != x.shape[3]:
        raise ValueError(f"filters of shape {filters.shape} do not fit {x.shape[3]} input channels")
    *window, channels, multiplier = filters.shape
    if multiplier != 1:
        x, channels = np.repeat(x, multiplier, 3), channels * multiplier
    placement = geometry.place(x.shape[1:3], window)
    if kernels is not None and x.dtype == filters.dtype == FLOAT32:
        out = np.empty((len(x), *placement.counts, channels), FLOAT32)
        arrays = map(np.ascontiguousarray, (x, filters.reshape(*window, channels)))
        before, threads = [width for width, _ in placement.widths], threads_for(out.size * math.prod(window))
        if kernels.convolve_depthwise(threads, out, *arrays, geometry.strides, geometry.dilations, before):
            return out
    windows = geometry.windows(np.ascontiguousarray(geometry.padded(x, placement)), window, placement)
    if geometry.strides[1] > 1:
        return np.einsum("nhwijc,ijc->nhwc", windows, filters.reshape(*window, channels))
    # With the filters repeated along a line, NumPy's inner loop is a whole line and not one pixel.
    height, width = placement.counts
    lines = windows.transpose(0, 1, 3, 4, 2, 5).reshape(len(x), height, *window, width * channels)
    repeated = np.repeat(filters.reshape(*window, 1, channels), width, 2).reshape(lines.shape[2:])
    return np.einsum("nhijx,ijx->nhx", lines, repeated).reshape(len(x), height, width, channels)


def _spread(geometry: Geometry, sizes: Value, filters: Value, x: Value, project: Kernel) -> Value:
    """Add `project(filters[tap])` into each tap of the windows that a convolution would have read."""
    window, shape = filters.shape[:-2], sizes.tolist()
    if len(shape) != geometry.rank:
        shape = shape[2:] if geometry.channels_first else shape[1:-1]
    placement = geometry.place(shape, window)
    if list(x.shape[1:-1]) != placement.counts:
        raise ValueError(
            f"convolving size {shape} with filters {filters.shape} does not give shape {x.shape}"
        )
    channels = _input_channels(geometry, sizes, filters)
    return geometry.spread(
        (len(x), *shape, channels),
        x.dtype,
        window,
        lambda tap: project(filters[tap]).reshape(*x.shape[:-1], channels),
    )


def _input_channels(geometry: Geometry, sizes: Value, filters: Value) -> int:
    is_whole = sizes.size > geometry.rank  # or else it has only the spatial sizes
    return int(sizes[1 if geometry.channels_first else -1] if is_whole else filters.shape[-2])


def _transposed(geometry: Geometry, sizes: Value, filters: Value, x: Value) -> Value:
    """The gradient of a convolution with respect to its input, which is a transposed convolution."""
    depth, count = filters.shape[-2:]
    groups, rest = divmod(_input_channels(geometry, sizes, filters), depth)
    if rest or not groups or count % groups or count != x.shape[-1]:
        raise ValueError(f"filters of shape {filters.shape} do not fit {sizes.tolist()} and shape {x.shape}")
    rows = np.ascontiguousarray(x).reshape(-1, groups, count // groups).swapaxes(0, 1)

    def project(matrix: Value) -> Value:
        return (rows @ matrix.reshape(depth, groups, -1).transpose(1, 2, 0)).swapaxes(0, 1)

    return _spread(geometry, sizes, filters, x, project)


def _transposed_depthwise(geometry: Geometry, sizes: Value, filters: Value, x: Value) -> Value:
    split = x.reshape(*x.shape[:-1], *filters.shape[-2:])
    return _spread(geometry, sizes, filters, x, lambda matrix: np.einsum("...cm,cm->...c", split, matrix))


def _filter_gradient(geometry: Geometry, *, is_depthwise: bool = False) -> Kernel:
    """TensorFlow puts this in the gradient of any function call, even if only an input's is wanted."""

    def run(x: Value, sizes: Value, dy: Value) -> Value:
        x, dy = (np.moveaxis(each, 1, -1) if geometry.channels_first else each for each in (x, dy))
        *window, depth, _ = shape = sizes.tolist()
        patches, groups = geometry.patches(x, window), x.shape[3] // (1 if is_depthwise else depth)
        patches, dy = (
            each.reshape(*each.shape[:-1], groups, each.shape[-1] // groups) for each in (patches, dy)
        )
        return np.einsum("nhwijgc,nhwgm->ijcgm", patches, dy, optimize=True).reshape(shape)

    return widened(run)


def _forward(convolve: Kernel, geometry: Geometry) -> Kernel:
    return widened(geometry.oriented(lambda x, filters: convolve(geometry, x, filters)))


def _backward(transpose: Kernel, geometry: Geometry) -> Kernel:
    run = widened(geometry.oriented(lambda x, filters, sizes: transpose(geometry, sizes, filters, x)))
    return lambda sizes, filters, x: run(x, filters, sizes)


def _planar(build: Kernel, ignores: str) -> Op:
    def bind(
        *,
        strides: tuple[int, ...],
        padding: bytes,
        explicit_paddings: tuple[int, ...] = (),
        data_format: bytes = b"NHWC",
        dilations: tuple[int, ...] = (1, 1, 1, 1),
    ) -> Kernel:
        kernel: Kernel = build(Geometry(2, data_format, padding, strides, dilations, explicit_paddings))
        return kernel

    return row(bind, ignores=ignores)


def _volumetric(build: Kernel, ignores: str) -> Op:
    def bind(
        *,
        strides: tuple[int, ...],
        padding: bytes,
        data_format: bytes = b"NDHWC",
        dilations: tuple[int, ...] = (1, 1, 1, 1, 1),
    ) -> Kernel:
        kernel: Kernel = build(Geometry(3, data_format, padding, strides, dilations))
        return kernel

    return row(bind, ignores=ignores)


def _any_rank(
    *,
    strides: tuple[int, ...],
    padding: bytes,
    explicit_paddings: tuple[int, ...] = (),
    data_format: bytes = b"CHANNELS_LAST",
    dilations: tuple[int, ...] = (),
    batch_dims: int = 1,
) -> Kernel:
    rank = len(strides) - 2
    axes = b"DHW"[-rank:]
    layout = (
        choose("data_format", data_format, {b"CHANNELS_LAST": b"N%bC", b"CHANNELS_FIRST": b"NC%b"}) % axes
    )
    convolve = _forward(_convolve, Geometry(rank, layout, padding, strides, dilations, explicit_paddings))

    def run(x: Value, filters: Value) -> Value:
        batch = x.shape[:batch_dims]
        result = convolve(x.reshape(math.prod(batch), *x.shape[batch_dims:]), filters)
        return result.reshape(batch + result.shape[1:])

    return run


OPS = {
    "Conv": row(_any_rank, ignores="T groups"),  # the shapes say how many groups there are
    "Conv2D": _planar(partial(_forward, _convolve), "T use_cudnn_on_gpu"),
    "Conv2DBackpropFilter": _planar(_filter_gradient, "T use_cudnn_on_gpu"),
    "Conv2DBackpropInput": _planar(partial(_backward, _transposed), "T use_cudnn_on_gpu"),
    "Conv3D": _volumetric(partial(_forward, _convolve), "T"),
    "Conv3DBackpropInputV2": _volumetric(partial(_backward, _transposed), "T Tshape"),
    "DepthwiseConv2dNative": _planar(partial(_forward, _depthwise), "T"),
    "DepthwiseConv2dNativeBackpropFilter": _planar(partial(_filter_gradient, is_depthwise=True), "T"),
    "DepthwiseConv2dNativeBackpropInput": _planar(partial(_backward, _transposed_depthwise), "T"),
}
