"""Ops that decode and encode image files. As in TensorFlow, a decoder goes by the bytes, not by its name."""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from formats.dtypes import OBJECT, Array, DType
from formats.errors import LimitError, UnsupportedError
from savedmodel.ops.common import FLOAT32, INT32, Value, choose
from savedmodel.ops.images.jpeg import JpegOptions, decode_jpeg, read_header, simplejpeg
from savedmodel.ops.images.pillow import check_size, pillow
from savedmodel.ops.images.png import decode_png
from savedmodel.ops.op import Kernel, Op, row

_UINT8 = np.dtype(np.uint8)
_MAGIC = {"JPEG": b"\xff\xd8\xff", "PNG": b"\x89PNG\r\n\x1a\n", "GIF": b"GIF8", "BMP": b"BM", "WebP": b"RIFF"}
_INTERCHANGEABLE = ("JPEG", "PNG", "GIF", "WebP")  # the op for any of these takes the others too
_IS_ACCURATE = {b"": False, b"INTEGER_FAST": False, b"INTEGER_ACCURATE": True}
_DEFAULT_JPEG = JpegOptions()


@contextlib.contextmanager
def _reading(contents: Value, kinds: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
    """The format and the bytes. Inside, whatever Pillow raises for a damaged file becomes a ValueError."""
    if contents.ndim:
        raise ValueError(f"expected one encoded image, found shape {contents.shape}")
    data = contents.item()
    kind = next((each for each in kinds if data.startswith(_MAGIC[each])), None)
    if kind is None:
        raise ValueError(f"the input starts with {data[:12]!r}, and so is not a {' or '.join(kinds)} image")
    try:
        yield kind, data
    except pillow().DecompressionBombError as error:
        raise LimitError(f"a frame of the image is too large: {error}") from None
    except (OSError, SyntaxError, EOFError, struct.error) as error:
        raise ValueError(f"the {kind} image is damaged or cut short: {error}") from None


def _decode_frames(image: Any, channels: int, most: int | None) -> Array:
    count = most or image.n_frames
    check_size(image.width, image.height, count)
    frames = np.empty((count, image.height, image.width, channels), np.uint8)
    for number in range(count):
        image.seek(number)
        if image.size != frames.shape[2:0:-1]:
            raise ValueError(f"frame {number} lies outside the image")
        pixels = np.asarray(image.convert("RGBA"))
        frames[number] = pixels[..., :channels]
        if image.format == "GIF":
            frames[number][pixels[..., 3] == 0] = 0
            image.dispose = None  # TensorFlow draws each frame over the last, whatever the file asks for
    return frames


def _decode_gif(data: bytes, channels: int, most: int | None) -> Array:
    if channels not in (0, 3):
        raise ValueError(f"a GIF image cannot be decoded to {channels} channels")
    check_size(*struct.unpack_from("<HH", data, 6))
    return _decode_frames(pillow("GifImagePlugin").GifImageFile(io.BytesIO(data)), 3, most)


def _decode_webp(data: bytes, channels: int, most: int | None) -> Array:
    if data[12:16] == b"VP8X":  # this header can claim a canvas of any size, which opening allocates
        check_size(*(int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27)))
    image = pillow("WebPImagePlugin").WebPImageFile(io.BytesIO(data))
    stored = 4 if image.is_animated else len(image.mode)
    if channels not in (0, 3, 4):
        raise ValueError(f"a WebP image cannot be decoded to {channels} channels")
    return _decode_frames(image, channels or stored, most)


def _decode_bmp(data: bytes, channels: int) -> Array:
    """TensorFlow takes the stored bytes as they are: it keeps a fourth one, and uses no palette."""
    if channels in (1, 2):
        raise ValueError(f"a BMP image cannot be decoded to {channels} channels")
    start, _, width, height, _, bits, compression = struct.unpack_from("<IIiiHHI", data, 10)
    if bits not in (8, 24, 32) or compression not in (0, 3) or width < 1:
        raise ValueError(f"a BMP image must be uncompressed with 8, 24 or 32 bits a pixel; this has {bits}")
    check_size(width, abs(height))
    count, stride = bits // 8, (width * bits + 31) // 32 * 4
    if len(data) < start + stride * abs(height):
        raise ValueError("the BMP image is cut short")
    rows = np.frombuffer(data, np.uint8, stride * abs(height), start).reshape(-1, stride)
    x = rows[:: -1 if height > 0 else 1, : width * count].reshape(-1, width, count)
    result = np.full((*x.shape[:2], channels or count), 255, np.uint8)
    result[..., :3] = x[..., 2::-1]
    if result.shape[2] == count == 4:
        result[..., 3] = x[..., 3]
    return result


def _decoder(
    kinds: tuple[str, ...],
    channels: int,
    dtype: DType = _UINT8,
    jpeg: JpegOptions = _DEFAULT_JPEG,
    *,
    first_frame: bool = False,
) -> Kernel:
    """Its result has an axis of frames if the format can be animated."""
    pillow()
    if not 0 <= channels <= 4:
        raise UnsupportedError(f"an image cannot have {channels} channels.")

    def run(contents: Value) -> Value:
        with _reading(contents, kinds) as (kind, data):
            if kind == "JPEG":
                x = decode_jpeg(data, channels, jpeg)
            elif kind == "PNG":
                x = decode_png(data, channels, deep=dtype != _UINT8)
            elif kind == "BMP":
                x = _decode_bmp(data, channels)
            else:
                decode = _decode_gif if kind == "GIF" else _decode_webp
                x = decode(data, channels, 1 if first_frame else None)
        if dtype == FLOAT32:
            return x * np.float32(1 / np.iinfo(x.dtype).max)
        return x if x.dtype == dtype else x * np.uint16(256)

    return run


def _still(decode: Kernel) -> Kernel:
    def run(contents: Value) -> Value:
        x = decode(contents)
        if x.ndim == 4 and len(x) > 1:
            raise ValueError(f"the image has {len(x)} frames, but this op decodes only still images")
        return x.reshape(x.shape[-3:])

    return run


def _animated(decode: Kernel) -> Kernel:
    return lambda contents: np.array(decode(contents), copy=None, ndmin=4)


def _decode_image(*, channels: int = 0, dtype: DType = _UINT8, expand_animations: bool = True) -> Kernel:
    decode = _decoder(tuple(_MAGIC), channels, dtype, first_frame=not expand_animations)
    return decode if expand_animations else _still(decode)


def _png(*, channels: int = 0, dtype: DType = _UINT8) -> Kernel:
    return _still(_decoder(_INTERCHANGEABLE, channels, dtype))


def _webp(*, channels: int = 0, dtype: DType = _UINT8) -> Kernel:
    return _animated(_decoder(_INTERCHANGEABLE, channels, dtype))


def _bmp(*, channels: int = 0) -> Kernel:
    return _decoder(("BMP",), channels)


def _cropped(x: Value, window: Value) -> Value:
    top, left, height, width = window.tolist()
    if min(top, left, height - 1, width - 1) < 0 or top + height > len(x) or left + width > x.shape[1]:
        raise ValueError(f"the window {window.tolist()} does not lie inside an image of shape {x.shape}")
    return x[top : top + height, left : left + width]


def _jpeg(*, crops: bool) -> Op:
    def bind(
        *, channels: int = 0, ratio: int = 1, fancy_upscaling: bool = True, dct_method: bytes = b""
    ) -> Kernel:
        simplejpeg()
        if ratio not in (1, 2, 4, 8):
            raise UnsupportedError(f"a JPEG image cannot be reduced by {ratio}.")
        options = JpegOptions(ratio, fancy_upscaling, choose("dct_method", dct_method, _IS_ACCURATE))
        decode = _still(_decoder(("JPEG",) if crops else _INTERCHANGEABLE, channels, jpeg=options))
        return (lambda contents, window: _cropped(decode(contents), window)) if crops else decode

    # They matter only to a file that is cut short, which is always refused here.
    return row(bind, "image", "try_recover_truncated acceptable_fraction")


def _jpeg_shape(*, output_type: DType = INT32) -> Kernel:
    pillow()

    def run(contents: Value) -> Value:
        with _reading(contents, ("JPEG",)) as (_, data):
            header = read_header(data)
        return np.array([header.height, header.width, header.layers], output_type)

    return run


def _encoder(kind: str, channel_counts: tuple[int, ...], **options: Any) -> Kernel:
    from_array = pillow().fromarray

    def encode(x: Value, **more: Any) -> bytes:
        if x.ndim != 3 or x.shape[2] not in channel_counts or not x.size:
            raise ValueError(f"cannot encode shape {x.shape} as a {kind} image")
        file = io.BytesIO()
        try:
            from_array(x[..., 0] if x.shape[2] == 1 else x).save(file, kind, **options, **more)
        except OSError as error:
            raise ValueError(f"cannot encode shape {x.shape} as a {kind} image: {error}") from None
        return file.getvalue()

    return encode


def _encode_png(*, T: DType = _UINT8, compression: int = -1) -> Kernel:
    encode = _encoder("PNG", (1, 2, 3, 4) if T == _UINT8 else (1,), compress_level=compression)

    def run(x: Value) -> Value:
        files = [encode(x[index]) for index in np.ndindex(x.shape[:-3])]
        return np.array(files, OBJECT).reshape(x.shape[:-3])

    return run


def _encode_jpeg(
    *,
    quality: int = 95,
    progressive: bool = False,
    optimize_size: bool = False,
    chroma_downsampling: bool = True,
) -> Kernel:
    subsampling = "4:2:0" if chroma_downsampling else "4:4:4"
    encode = _encoder(
        "JPEG", (1, 3), progressive=progressive, optimize=optimize_size, subsampling=subsampling
    )
    return lambda x, given=quality: np.array(encode(x, quality=int(given)), OBJECT)


OPS = {
    "DecodeAndCropJpeg": _jpeg(crops=True),
    "DecodeBmp": row(_bmp, "image", ""),
    "DecodeGif": row(lambda: _animated(_decoder(_INTERCHANGEABLE, 3)), "image", ""),
    "DecodeImage": row(_decode_image, "image", ""),
    "DecodeJpeg": _jpeg(crops=False),
    "DecodePng": row(_png, "image", ""),
    "DecodeWebP": row(_webp, "image", ""),
    "EncodeJpeg": row(_encode_jpeg, "contents", "format density_unit x_density y_density xmp_metadata"),
    "EncodeJpegVariableQuality": row(lambda: _encode_jpeg(), "contents", ""),
    "EncodePng": row(_encode_png, "contents", ""),
    "ExtractJpegShape": row(_jpeg_shape, "image_shape", ""),
}
