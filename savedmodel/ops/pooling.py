"""Pooling, and the other ops that slide a window without multiplying."""

import math

import numpy as np

from formats.dtypes import DType
from savedmodel.ops.common import INT64, Value, extremes, widened
from savedmodel.ops.op import Kernel, row
from savedmodel.ops.windows import Geometry, WindowLayout


def _slide(
    function: np.ufunc, x: Value, geometry: Geometry, window: tuple[int, ...], at: WindowLayout
) -> Value:
    """Reduce each window, one spatial axis at a time."""
    for axis, (taps, stride, count) in enumerate(zip(window, geometry.strides, at.counts, strict=True), 1):
        before = (slice(None),) * axis
        first, *rest = (x[(*before, slice(tap, tap + count * stride, stride))] for tap in range(taps))
        x = function(first, rest[0]) if rest else first
        for other in rest[1:]:
            function(x, other, out=x)
    return x


def _maximum(geometry: Geometry, ksize: tuple[int, ...]) -> Kernel:
    window = geometry.spatial("ksize", ksize)

    def run(x: Value) -> Value:
        placement = geometry.place(x.shape[1:-1], window)
        return _slide(
            np.maximum, geometry.padded(x, placement, extremes(x.dtype)[0]), geometry, window, placement
        )

    return widened(geometry.oriented(run))


def _average(geometry: Geometry, ksize: tuple[int, ...]) -> Kernel:
    window = geometry.spatial("ksize", ksize)

    def run(x: Value) -> Value:
        placement = geometry.place(x.shape[1:-1], window)
        ones = np.ones((1, *x.shape[1:-1], 1), x.dtype)  # padding does not count towards a mean
        total, count = (
            _slide(np.add, geometry.padded(each, placement), geometry, window, placement)
            for each in (x, ones)
        )
        return total / count

    return widened(geometry.oriented(run))


def _max_pool(
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: bytes,
    explicit_paddings: tuple[int, ...] = (),
    data_format: bytes = b"NHWC",
) -> Kernel:
    return _maximum(Geometry(2, data_format, padding, strides, (), explicit_paddings), ksize)


def _max_pool_v2(*, padding: bytes, data_format: bytes = b"NHWC") -> Kernel:
    return lambda x, ksize, strides: _maximum(
        Geometry(2, data_format, padding, strides.tolist()), ksize.tolist()
    )(x)


def _pool(build: Kernel, rank: int, default_format: bytes) -> Kernel:
    def bind(
        *,
        ksize: tuple[int, ...],
        strides: tuple[int, ...],
        padding: bytes,
        data_format: bytes = default_format,
    ) -> Value:
        return build(Geometry(rank, data_format, padding, strides), ksize)

    return bind


def _max_pool_with_argmax(
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: bytes,
    Targmax: DType = INT64,
    include_batch_in_index: bool = False,
) -> Kernel:
    geometry = Geometry(2, b"NHWC", padding, strides)
    window, pool = geometry.spatial("ksize", ksize), _maximum(geometry, ksize)

    def run(x: Value) -> tuple[Value, Value]:
        shape = (len(x) if include_batch_in_index else 1, *x.shape[1:])
        positions = geometry.patches(np.arange(math.prod(shape), dtype=Targmax).reshape(shape), window, -1)
        maxima, values = pool(x), geometry.patches(x, window)
        is_maximum = ((values == maxima[..., None, None, :]) | (values != values)) & (positions >= 0)
        return maxima, np.where(is_maximum, positions, np.iinfo(Targmax).max).min((3, 4))

    return run


def _dilation(*, strides: tuple[int, ...], rates: tuple[int, ...], padding: bytes) -> Kernel:
    geometry = Geometry(2, b"NHWC", padding, strides, rates)

    def run(x: Value, filters: Value) -> Value:
        if filters.shape[2:] != x.shape[3:]:
            raise ValueError(f"filters of shape {filters.shape} do not fit an input of shape {x.shape}")
        window, least = filters.shape[:2], extremes(x.dtype)[0]
        values = geometry.patches(x, window)
        is_inside = geometry.patches(np.ones((1, *x.shape[1:3], 1), bool), window)
        result = np.full((*values.shape[:3], x.shape[3]), least, x.dtype)
        for tap in np.ndindex(*window):
            at = (..., *tap, slice(None))
            np.maximum(result, values[at] + filters[tap], out=result, where=is_inside[at])
        return result

    return widened(geometry.oriented(run))


def _flat_patches(geometry: Geometry, ksizes: tuple[int, ...]) -> Kernel:
    window = geometry.spatial("ksizes", ksizes)

    def run(x: Value) -> Value:
        patches = geometry.patches(x, window)
        return patches.copy().reshape(*patches.shape[: x.ndim - 1], math.prod(window) * x.shape[-1])

    return geometry.oriented(run)


def _image_patches(
    *, ksizes: tuple[int, ...], strides: tuple[int, ...], rates: tuple[int, ...], padding: bytes
) -> Kernel:
    return _flat_patches(Geometry(2, b"NHWC", padding, strides, rates), ksizes)


def _volume_patches(*, ksizes: tuple[int, ...], strides: tuple[int, ...], padding: bytes) -> Kernel:
    return _flat_patches(Geometry(3, b"NDHWC", padding, strides), ksizes)


OPS = {
    "Dilation2D": row(_dilation),
    "ExtractImagePatches": row(_image_patches, "patches"),
    "ExtractVolumePatches": row(_volume_patches, "patches"),
    "MaxPoolWithArgmax": row(_max_pool_with_argmax, "output argmax"),
    "AvgPool": row(_pool(_average, 2, b"NHWC")),
    "AvgPool3D": row(_pool(_average, 3, b"NDHWC")),
    "MaxPool": row(_max_pool),
    "MaxPool3D": row(_pool(_maximum, 3, b"NDHWC")),
    "MaxPoolV2": row(_max_pool_v2),
}
