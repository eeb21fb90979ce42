"""Decodes a JPEG to TensorFlow's very pixels.

Both use libjpeg-turbo. By default TensorFlow asks it for the fast inverse DCT with smooth ("fancy") chroma
upsampling, but Pillow offers the fast DCT only with blocky upsampling. So for a subsampled image we take
the blocky planes, and redo the library's last two steps in its own integer arithmetic.
"""

import io
from typing import Any, NamedTuple

import numpy as np

from formats.dtypes import Array
from savedmodel.ops.common import Value
from savedmodel.ops.images.pillow import check_size, pillow

_STRIP_PIXELS = 1 << 15  # converted at a time, so that the temporaries stay in cache


class JpegOptions(NamedTuple):
    ratio: int = 1
    smooth: bool = True
    accurate: bool = False


def read_header(data: bytes) -> Any:
    return pillow("JpegImagePlugin").JpegImageFile(io.BytesIO(data))


def decode_jpeg(data: bytes, channels: int, options: JpegOptions) -> Array:
    header = read_header(data)
    check_size(*header.size)
    if channels not in (0, 1, 3):
        raise ValueError(f"a JPEG image cannot be decoded to {channels} channels")
    size = tuple(-(-each // options.ratio) for each in header.size)

    def pixels(mode: str, *, draft: bool) -> Array:
        try:
            image = pillow().frombytes(mode, size, data, "jpeg", mode, "", options.ratio, draft)
        except ValueError as error:
            raise OSError(error) from None  # as Pillow's other readers report damage
        return np.asarray(image).reshape(*size[::-1], -1)

    fast = not options.accurate
    if header.mode == "CMYK":
        return _from_inks(pixels("CMYK", draft=fast), "adobe" in header.info, channels)
    if channels == 1 or (channels == 0 and header.mode == "L"):
        return pixels("L", draft=fast)
    across, down = _chroma_steps(header, options.ratio)
    if fast and options.smooth and options.ratio < 8 and (across, down) in ((2, 2), (2, 1), (1, 2)):
        planes = pixels("YCbCr", draft=True)
        return _to_rgb(planes[..., 0], *(_upsampled(planes[..., at], across, down) for at in (1, 2)))
    return pixels("RGB", draft=fast)


def _chroma_steps(header: Any, ratio: int) -> tuple[int, int]:
    """How many pixels share one chroma sample, across and down. Ones for an unusual layout."""
    luma, *chroma = ((across, down) for _, across, down, _ in header.layer)
    if chroma != [(1, 1)] * 2 or (header.info.get("adobe_transform") == 0 and "jfif" not in header.info):
        return 1, 1
    across, down = luma
    while ratio > 1 and across % 2 == down % 2 == 0:  # a reduced image takes its chroma from a larger DCT
        across, down, ratio = across // 2, down // 2, ratio // 2
    return across, down


def _doubled(x: Value, axis: int, biases: tuple[int, int], shift: int) -> Value:
    """Each sample becomes two: three parts of itself, and one of its neighbour on that side."""
    shape = list(x.shape)
    shape[axis] *= 2
    result = np.empty(shape, np.uint16)
    x, doubled = x.swapaxes(0, axis), result.swapaxes(0, axis)
    thrice = 3 * x
    for half, bias, edge, inner, neighbours in (
        (doubled[::2], biases[0], 0, slice(1, None), x[:-1]),
        (doubled[1::2], biases[1], -1, slice(-1), x[1:]),
    ):
        half[inner] = (thrice[inner] + neighbours + bias) >> shift
        half[edge] = (4 * x[edge] + bias) >> shift
    return result


def _upsampled(blocky: Array, across: int, down: int) -> Value:
    x = blocky[::down, ::across].astype(np.uint16)
    if across == 1:
        x = _doubled(x, 0, (1, 2), 2)
    elif x.shape[1] <= 2:  # the library does not smooth so narrow an image
        return blocky
    else:
        x = _doubled(x, 1, (1, 2), 2) if down == 1 else _doubled(_doubled(x, 0, (0, 0), 0), 1, (8, 7), 4)
    return x[: len(blocky), : blocky.shape[1]]


def _to_rgb(*planes: Array) -> Array:
    """JFIF's conversion, with 16 bits after the point."""
    height, width = planes[0].shape
    result, rows = np.empty((height, width, 3), np.uint8), max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, rows):
        luma, blue, red = (plane[top : top + rows].astype(np.int32) for plane in planes)
        luma, blue, red = (luma << 16) + (1 << 15), blue - 128, red - 128
        for channel, change in enumerate((91881 * red, -22554 * blue - 46802 * red, 116130 * blue)):
            result[top : top + rows, :, channel] = ((luma + change) >> 16).clip(0, 255)
    return result


def _from_inks(inks: Array, is_inverted: bool, channels: int) -> Array:
    if channels == 1:
        raise ValueError("a CMYK JPEG image cannot be decoded to 1 channel")
    light = (inks if is_inverted else ~inks).astype(np.uint16)
    return (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)
