"""Ops that resize a batch of images, one axis at a time. Positions are float32, as in TensorFlow."""

import functools
import operator

import numpy as np

from savedmodel.ops.common import FLOAT32, Value, choose
from savedmodel.ops.native import kernels, threads_for
from savedmodel.ops.op import Kernel, Op, row

_CUBIC_STEPS = 1024  # TensorFlow rounds a bicubic sample's position to a table of this many weights


def _check(x: Value, size: Value) -> None:
    if x.ndim != 4 or size.shape != (2,) or size.min() < 1 or 0 in x.shape[1:3]:
        raise ValueError(f"cannot resize shape {x.shape} to {size.tolist()}")


def _weighted(x: Value, axis: int, sources: Value, weights: Value) -> Value:
    """Each new pixel is the sum of a column of `sources`, times that column of `weights`."""
    shape = (-1,) + (1,) * (3 - axis)
    terms = (
        x.take(each, axis, mode="clip").astype(FLOAT32, copy=False) * factors.astype(FLOAT32).reshape(shape)
        for each, factors in zip(sources.astype(np.intp), weights, strict=True)
    )
    return functools.reduce(operator.iadd, terms)


def _normalized(weights: Value) -> Value:
    totals = weights.sum(0)
    return np.where(np.abs(totals) > 1e-35, weights / totals, weights)


def _nearest(x: Value, axis: int, centres: Value, align_corners: bool, half_pixel: bool) -> Value:
    sources = np.floor(centres + 0.5 if align_corners else centres).astype(np.intp)
    return x.take(sources, axis, mode="clip")


def _linear(x: Value, axis: int, centres: Value, align_corners: bool, half_pixel: bool) -> Value:
    centres = centres - 0.5 if half_pixel else centres
    low, high = (
        x.take(edge(centres).astype(np.intp), axis, mode="clip").astype(FLOAT32, copy=False)
        for edge in (np.floor, np.ceil)
    )
    return low + (high - low) * (centres - np.floor(centres)).reshape((-1,) + (1,) * (3 - axis))


def _keys_cubic(x: Value, a: float = -0.5) -> Value:
    return np.select(
        [x <= 1, x < 2], [((a + 2) * x - (a + 3)) * x * x + 1, ((x - 5) * x + 8) * x * a - 4 * a]
    )


def _cubic(x: Value, axis: int, centres: Value, align_corners: bool, half_pixel: bool) -> Value:
    centres = centres - 0.5 if half_pixel else centres
    fractions, taps = np.rint(centres % 1 * _CUBIC_STEPS) / _CUBIC_STEPS, np.arange(-1, 3)[:, None]
    sources, weights = (
        np.floor(centres) + taps,
        _keys_cubic(np.abs(taps - fractions), -0.5 if half_pixel else -0.75),
    )
    if half_pixel:
        weights = _normalized(weights * ((sources >= 0) & (sources < x.shape[axis])))
    return _weighted(x, axis, sources, weights)


def _step(old: int, new: int, align_corners: bool) -> Value:
    ends = int(align_corners and new > 1)
    return np.float32(old - ends) / np.float32(new - ends)


def _resize(sample: Kernel) -> Op:
    def bind(*, align_corners: bool = False, half_pixel_centers: bool = False) -> Kernel:
        def run(x: Value, size: Value) -> Value:
            _check(x, size)
            height, width = size.tolist()
            centres = {
                axis: (np.arange(count, dtype=FLOAT32) + 0.5 * half_pixel_centers)
                * _step(x.shape[axis], count, align_corners)
                for axis, count in ((1, height), (2, width))
            }
            if sample is _linear and kernels is not None and x.dtype in (np.uint8, FLOAT32):
                out = np.empty((len(x), height, width, x.shape[3]), FLOAT32)
                rows, columns = (each - 0.5 * half_pixel_centers for each in centres.values())
                if kernels.resize_bilinear(
                    threads_for(out.size), out, rows, columns, np.ascontiguousarray(x)
                ):
                    return out
            for axis in (1, 2) if height < x.shape[1] // 2 else (2, 1):  # dropping rows is the cheapest step
                x = sample(x, axis, centres[axis], align_corners, half_pixel_centers)
            return x

        return run

    return row(bind, "resized_images")


def _area(*, align_corners: bool = False) -> Kernel:
    def run(x: Value, size: Value) -> Value:
        _check(x, size)
        for axis, count in enumerate(size.tolist(), 1):
            step = _step(x.shape[axis], count, align_corners)
            edges = np.arange(count + 1, dtype=FLOAT32) * step
            sources = np.floor(edges[:-1]) + np.arange(int(np.ceil(step)) + 1)[:, None]
            overlaps = np.minimum(sources + 1, edges[1:]) - np.maximum(sources, edges[:-1])
            x = _weighted(x, axis, sources, overlaps.clip(0) / step)
        return x

    return run


def _lanczos(radius: int) -> tuple[float, Kernel]:
    return radius, lambda x: np.sinc(x) * np.sinc(x / radius) * (x <= radius)


def _mitchell_cubic(x: Value) -> Value:
    return np.select([x < 1, x < 2], [(21 * x - 36) * x * x + 16, ((36 - 7 * x) * x - 60) * x + 32]) / 18


# Each filter's radius, and its weight at a distance.
_FILTERS: dict[bytes, tuple[float, Kernel]] = {
    b"box": (1, lambda x: (x < 0.5) + 0.5 * (x == 0.5)),
    b"gaussian": (1.5, lambda x: np.exp(-2 * x * x) * (x < 1.5)),
    b"keyscubic": (2, _keys_cubic),
    b"lanczos1": _lanczos(1),
    b"lanczos3": _lanczos(3),
    b"lanczos5": _lanczos(5),
    b"mitchellcubic": (2, _mitchell_cubic),
    b"triangle": (1, lambda x: (1 - x).clip(0)),
}


def _scale_and_translate(*, kernel_type: bytes = b"lanczos3", antialias: bool = True) -> Kernel:
    radius, weigh = choose("kernel_type", kernel_type.lower(), _FILTERS)

    def run(x: Value, size: Value, scales: Value, shifts: Value) -> Value:
        _check(x, size)
        if scales.shape != (2,) or not (scales > 0).all():
            raise ValueError(f"the scales must be two positive numbers, not {scales.tolist()}")
        for axis, count, step, shift in zip((1, 2), size.tolist(), 1 / scales, shifts, strict=True):
            extent, spread = x.shape[axis], max(step, 1) if antialias else 1
            centres = (np.arange(count, dtype=FLOAT32) + 0.5) * step - step * shift
            taps = np.arange(min(2 * np.ceil(radius * spread) + 1, extent), dtype=FLOAT32)[:, None]
            sources = np.ceil(centres - radius * spread - 0.5).clip(0) + taps
            inside = (sources < extent) & (centres >= 0) & (centres <= extent)
            weights = weigh(np.abs(sources + 0.5 - centres) * (1 / spread)) * inside
            x = _weighted(x, axis, sources, _normalized(weights))
        return x

    return run


OPS = {
    "ResizeArea": row(_area, "resized_images"),
    "ResizeBicubic": _resize(_cubic),
    "ResizeBilinear": _resize(_linear),
    "ResizeNearestNeighbor": _resize(_nearest),
    "ScaleAndTranslate": row(_scale_and_translate, "resized_images"),
}
