"""Ops on the colours of images. Hue, saturation and value each run from 0 to 1."""

import numpy as np

from savedmodel.ops.common import Value, widened
from savedmodel.ops.op import plain


def _channels(x: Value) -> Value:
    if x.shape[-1:] != (3,):
        raise ValueError(f"expected three channels, found shape {x.shape}")
    return np.moveaxis(x, -1, 0)


def _hue(x: Value) -> tuple[Value, Value, Value]:
    """Each pixel's hue, its greatest channel, and how far below that its least one is."""
    red, green, blue = _channels(x)
    top = np.maximum(np.maximum(red, green), blue)
    spread = top - np.minimum(np.minimum(red, green), blue)
    sixths = np.select(
        [red == top, green == top], [green - blue, blue - red + 2 * spread], red - green + 4 * spread
    )
    hue = np.where(spread > 0, sixths / (6 * spread), 0)
    return np.where(hue < 0, hue + 1, hue), top, spread


def _from_hue(hue: Value, top: Value, spread: Value) -> Value:
    sixths = 6 * hue
    shares = np.stack([np.abs(sixths - 3) - 1, 2 - np.abs(sixths - 2), 2 - np.abs(sixths - 4)], -1)
    return top[..., None] - spread[..., None] * (1 - shares.clip(0, 1))


def _to_hsv(x: Value) -> Value:
    hue, top, spread = _hue(x)
    return np.stack([hue, np.where(top > 0, spread / top, 0), top], -1)


def _to_rgb(x: Value) -> Value:
    hue, saturation, top = _channels(x)
    return _from_hue(hue, top, saturation * top)


def _adjust_hue(x: Value, delta: Value) -> Value:
    hue, top, spread = _hue(x)
    return _from_hue((hue + delta) % 1, top, spread)


def _adjust_saturation(x: Value, scale: Value) -> Value:
    hue, saturation, top = _channels(_to_hsv(x))
    return _from_hue(hue, top, (saturation * scale).clip(0, 1) * top)


def _adjust_contrast(x: Value, factor: Value) -> Value:
    mean = x.mean((-3, -2), np.float64, keepdims=True).astype(x.dtype)
    return (x - mean) * factor + mean


OPS = {
    "AdjustContrastv2": plain(widened(_adjust_contrast)),
    "AdjustHue": plain(widened(_adjust_hue)),
    "AdjustSaturation": plain(widened(_adjust_saturation)),
    "HSVToRGB": plain(widened(_to_rgb)),
    "RGBToHSV": plain(widened(_to_hsv)),
}
