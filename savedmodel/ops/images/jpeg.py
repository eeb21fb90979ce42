"""Decodes a JPEG to TensorFlow's very pixels, with the same library: libjpeg-turbo.

simplejpeg offers all of TensorFlow's settings. Pillow lacks its default, the fast inverse DCT with smooth
("fancy") chroma upsampling, but tells a flawed file from a damaged one, and takes any layout of chroma.
"""

import contextlib
import functools
import io
import re
from typing import Any, NamedTuple

import numpy as np

from formats.dtypes import Array
from formats.extras import require
from savedmodel.ops.images.pillow import check_size, pillow

_BLOCK = 8  # pixels. simplejpeg infers the ratio from the size, which is ambiguous for a smaller image.
_SEGMENT = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])(..)", re.DOTALL)  # its marker and its length
_SCAN, _JFIF, _COLOUR_PROFILE = b"\xda", b"\xe0", b"\xe2"


class JpegOptions(NamedTuple):
    ratio: int = 1
    smooth: bool = True
    accurate: bool = False


def simplejpeg() -> Any:
    return require("simplejpeg", "images", "a JPEG image")


def read_header(data: bytes) -> Any:
    return pillow("JpegImagePlugin").JpegImageFile(io.BytesIO(data))


def decode_jpeg(data: bytes, channels: int, options: JpegOptions) -> Array:
    header = read_header(data)
    check_size(*header.size)
    if channels not in (0, 1, 3):
        raise ValueError(f"a JPEG image cannot be decoded to {channels} channels")
    if header.mode == "CMYK":
        return _from_inks(_pixels(data, header.size, "CMYK", options), "adobe" in header.info, channels)
    return _pixels(data, header.size, "L" if (channels or header.layers) == 1 else "RGB", options)


def _pixels(data: bytes, size: tuple[int, int], mode: str, options: JpegOptions) -> Array:
    width, height = (-(-each // options.ratio) for each in size)
    decode: Any = functools.partial(
        simplejpeg().decode_jpeg,
        colorspace="GRAY" if mode == "L" else mode,
        fastdct=not options.accurate,
        fastupsample=not options.smooth,
        min_height=height,
        min_width=width,
    )
    is_clear = options.ratio == 1 or max(size) >= _BLOCK
    if is_clear:
        with contextlib.suppress(ValueError):
            return np.asarray(decode(data, strict=True))
    try:
        image = pillow().frombytes(
            mode, (width, height), data, "jpeg", mode, "", options.ratio, not options.accurate
        )
    except ValueError as error:
        raise OSError(error) from None  # as Pillow's other readers report damage
    if is_clear:
        with contextlib.suppress(ValueError):
            return np.asarray(decode(_tidied(data), strict=False))
    return np.asarray(image).reshape(height, width, -1)


def _tidied(data: bytes) -> bytes:
    """Without the flaws that stop simplejpeg in a header: stray bytes, a bad profile, an unknown version."""
    kept, position = [data[:2]], 2
    while (found := _SEGMENT.search(data, position)) and found[1] != _SCAN:
        position = found.start(2) + max(int.from_bytes(found[2]), 2)
        segment = data[found.start() : position]
        if found[1] == _JFIF and segment.startswith(b"JFIF\0", 4):
            segment = segment[:9] + b"\1" + segment[10:]
        if found[1] != _COLOUR_PROFILE:
            kept.append(segment)
    return b"".join([*kept, data[found.start() if found else position :]])


def _from_inks(inks: Array, is_inverted: bool, channels: int) -> Array:
    if channels == 1:
        raise ValueError("a CMYK JPEG image cannot be decoded to 1 channel")
    light = (inks if is_inverted else ~inks).astype(np.uint16)
    return (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)
