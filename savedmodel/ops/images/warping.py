"""Ops that sample images at computed positions: crops of boxes, and projective transforms."""

import numpy as np

from savedmodel.ops.common import FLOAT32, Value, check_indices, choose
from savedmodel.ops.op import Kernel, row


def _rounded(x: Value) -> Value:
    """Halves go away from zero, as in C."""
    return np.trunc(x + np.copysign(np.float32(0.5), x))


def _box_positions(starts: Value, stops: Value, extent: int, count: int) -> Value:
    if count == 1:
        return (0.5 * (starts + stops) * (extent - 1))[:, None]
    steps = (stops - starts) * (extent - 1) / (count - 1)
    return (starts * (extent - 1))[:, None] + np.arange(count, dtype=FLOAT32) * steps[:, None]


def _crop_and_resize(*, method: bytes = b"bilinear", extrapolation_value: float = 0.0) -> Kernel:
    is_linear = choose("method", method, {b"bilinear": True, b"nearest": False})

    def run(images: Value, boxes: Value, owners: Value, size: Value) -> Value:
        boxes = boxes if boxes.size else boxes.reshape(0, 4)
        if (
            images.ndim != 4
            or boxes.shape != (owners.size, 4)
            or size.min() < 1
            or not np.isfinite(boxes).all()
        ):
            raise ValueError(
                f"cannot crop boxes of shape {boxes.shape} from {images.shape} to {size.tolist()}"
            )
        check_indices(owners, len(images), "image")
        (height, width), (rows, columns) = images.shape[1:3], size.tolist()
        y = _box_positions(boxes[:, 0], boxes[:, 2], height, rows)[:, :, None]
        x = _box_positions(boxes[:, 1], boxes[:, 3], width, columns)[:, None, :]
        outside = (y < 0) | (y > height - 1) | (x < 0) | (x > width - 1)
        y, x, owners = y.clip(0, height - 1), x.clip(0, width - 1), owners.reshape(-1, 1, 1)

        def read(y: Value, x: Value) -> Value:
            return images[owners, y.astype(np.intp), x.astype(np.intp)].astype(FLOAT32, copy=False)

        def along_row(y: Value) -> Value:
            return _between(read(y, np.floor(x)), read(y, np.ceil(x)), x)

        crops = (
            _between(along_row(np.floor(y)), along_row(np.ceil(y)), y)
            if is_linear
            else read(_rounded(y), _rounded(x))
        )
        crops[outside] = extrapolation_value
        return crops

    return run


def _between(low: Value, high: Value, positions: Value) -> Value:
    """Interpolates in the memory of `high`."""
    high -= low
    high *= (positions - np.floor(positions))[..., None]
    high += low
    return high


def _reflected(x: Value, extent: int) -> Value:
    x = np.where(x < 0, -x - 1, x)
    x = np.where(x > extent - 1, x % (2 * extent), x)
    return np.where(x >= extent, 2 * extent - x - 1, x).clip(0, extent - 1)


def _wrapped(x: Value, extent: int) -> Value:
    turns = np.trunc(np.abs(x) / max(extent - 1, 1))
    return np.select([x < 0, x > extent - 1], [x + extent * (turns + 1), x - extent * turns], x).clip(
        0, extent - 1
    )


# Where a position outside an axis is read from.
_FILL_MODES: dict[bytes, Kernel] = {
    b"CONSTANT": lambda x, _: x,
    b"NEAREST": lambda x, extent: x.clip(0, extent - 1),
    b"REFLECT": _reflected,
    b"WRAP": _wrapped,
}


def _project(*, interpolation: bytes, fill_mode: bytes = b"CONSTANT") -> Kernel:
    is_linear = choose("interpolation", interpolation, {b"BILINEAR": True, b"NEAREST": False})
    fold = choose("fill_mode", fill_mode, _FILL_MODES)

    def run(images: Value, transforms: Value, size: Value, fill: Value = 0) -> Value:
        if images.ndim != 4 or transforms.shape not in ((1, 8), (len(images), 8)) or size.min() < 1:
            raise ValueError(
                f"cannot transform shape {images.shape} by {transforms.shape} to {size.tolist()}"
            )
        (height, width), fill = images.shape[1:3], np.asarray(fill).astype(images.dtype)
        rows, columns = np.indices(size.tolist(), FLOAT32, sparse=True)
        a, b, c, d, e, f, g, h = transforms.T[:, :, None, None]
        depth, owners = g * columns + h * rows + 1, np.arange(len(images))[:, None, None]
        x, y = (
            fold((a * columns + b * rows + c) / depth, width),
            fold((d * columns + e * rows + f) / depth, height),
        )

        def read(y: Value, x: Value) -> Value:
            inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            pixels = images[
                owners, np.where(inside, y, 0).astype(np.intp), np.where(inside, x, 0).astype(np.intp)
            ]
            return np.where(inside[..., None], pixels, fill)

        def blend(sample: Kernel, positions: Value) -> Value:
            low = np.floor(positions)
            before, after = (sample(each).astype(FLOAT32, copy=False) for each in (low, low + 1))
            return (low + 1 - positions)[..., None] * before + (positions - low)[..., None] * after

        if is_linear:
            result = blend(lambda row: blend(lambda column: read(row, column), x), y).astype(images.dtype)
        else:
            result = read(_rounded(y), _rounded(x))
        return np.where((depth == 0)[..., None], fill, result)

    return run


OPS = {
    "CropAndResize": row(_crop_and_resize, "crops"),
    "ImageProjectiveTransformV2": row(_project, "transformed_images", "dtype"),
    "ImageProjectiveTransformV3": row(_project, "transformed_images", "dtype"),
}
