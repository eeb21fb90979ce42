"""Decodes a PNG, with libpng's rules for changing the number of channels and the depth."""

import io
import struct
from typing import Any

import numpy as np

from formats.dtypes import Array
from savedmodel.ops.common import Value
from savedmodel.ops.images.pillow import check_size, pillow

_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # by colour type; type 3 has a palette
_GREY_WEIGHTS = np.array([9797, 19234, 3737], np.uint32)  # of red, green and blue, in 32768ths
_HALF = 1 << 14
_SRGB_GAMMA, _NEGLIGIBLE_GAMMA = 0.45455, 0.05


def _open(data: bytes, raw_mode: str | None = None) -> Any:
    image = pillow("PngImagePlugin").PngImageFile(io.BytesIO(data))
    check_size(*image.size)
    if raw_mode:
        image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
    return image


def _deep_samples(data: bytes, count: int) -> Value:
    """Pillow keeps only the high byte of a 16-bit colour, so the low one is read as if it were the high."""
    if count == 1:
        return np.asarray(_open(data), np.uint16)[..., None]
    if count == 2:
        return np.asarray(_open(data, "RGBA")).view(">u2").astype(np.uint16)
    image = _open(data)
    return np.asarray(image, np.uint16) << 8 | np.asarray(_open(data, f"{image.mode};16L"))


def _samples(image: Any, data: bytes) -> tuple[Value, Value, int]:
    """The grey or colour channels, the alpha channel, and the number of channels by default."""
    depth, colour_type = struct.unpack_from("BB", data, 24)
    key = image.info.get("transparency")
    if colour_type in _CHANNELS:
        count = _CHANNELS[colour_type]
        image = image.convert("L") if depth == 1 else image
        x = _deep_samples(data, count) if depth == 16 else np.atleast_3d(image)
    else:
        count = 3 if key is None else 4
        x = np.asarray(image.convert("RGB" if key is None else "RGBA"))
    if count % 2 == 0:
        return x[..., :-1], x[..., -1:], count
    if key is None:
        # TensorFlow fills in alpha with the greatest stored sample, even where samples are widened to 8 bits.
        return x, np.broadcast_to(x.dtype.type(2**depth - 1), (*x.shape[:2], 1)), count
    if depth < 8:  # Pillow widens the samples, but the transparent one only in some versions
        key = min(key * 255 // (2**depth - 1), 255)
    return x, (x != key).any(-1, keepdims=True) * x.dtype.type(np.iinfo(x.dtype).max), count


def _to_grey(x: Value, gamma: float) -> Value:
    """The weights apply to linear light, so a file's gamma is undone before them and redone after."""
    most = np.iinfo(x.dtype).max
    if not gamma or abs(gamma - 1) <= _NEGLIGIBLE_GAMMA:
        return ((x @ _GREY_WEIGHTS + (_HALF if x.itemsize == 2 else 0)) >> 15).astype(x.dtype)
    levels = np.arange(most + 1) / most
    undo, redo = (np.floor(levels**power * most + 0.5).astype(x.dtype) for power in (1 / gamma, gamma))
    return np.where((x == x[..., :1]).all(2), x[..., 0], redo[(undo[x] @ _GREY_WEIGHTS + _HALF) >> 15])


def decode_png(data: bytes, channels: int, *, deep: bool) -> Array:
    """As uint16 if `deep`, or else uint8."""
    image = _open(data)
    x, alpha, stored = _samples(image, data)
    channels = channels or stored
    if channels < 3 and x.shape[2] == 3:
        x = _to_grey(x, _SRGB_GAMMA if "srgb" in image.info else image.info.get("gamma", 1))[..., None]
    elif channels >= 3 and x.shape[2] == 1:
        x = x.repeat(3, 2)
    if channels % 2 == 0:
        x = np.concatenate([x, alpha], 2)
    if deep != (x.itemsize == 2):
        x = x * np.uint16(257) if deep else (x >> 8).astype(np.uint8)
    result: Array = x
    return result
