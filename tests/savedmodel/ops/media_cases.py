"""Inputs for the ops on images and audio."""

import io
import itertools
import struct
import wave
import zlib

import numpy as np
from PIL import Image

from formats.dtypes import as_dtype
from tests.savedmodel.ops.cases import BOTH, F32, I64, grid
from tests.savedmodel.ops.harness import case, failing, sample

U16 = as_dtype("uint16")


def picture(height=21, width=35, channels=3):
    return sample(height, width, channels, dtype="uint8", high=255)


def encoded(kind, mode="RGB", size=(21, 35), **options):
    file = io.BytesIO()
    Image.fromarray(picture(*size, 4)).convert("RGBA" if "A" in mode else "RGB").convert(mode).save(
        file, kind, **options
    )
    return file.getvalue()


def animation(kind, **options):
    return encoded(kind, save_all=True, append_images=[Image.fromarray(~picture())], **options)


def png(width, height, depth, colour_type, rows, **chunks):
    """Pillow writes only some of the format's depths."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = {
        "IHDR": header,
        **chunks,
        "IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        "IEND": b"",
    }
    named = (name.encode() + data for name, data in chunks.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in named
    )


def jpeg_files():
    files = [encoded("JPEG", subsampling=each) for each in ("4:4:4", "4:2:2", "4:2:0")]
    for file, channels, ratio in itertools.product([*files, encoded("JPEG", "L")], (0, 1, 3), (1, 2, 4, 8)):
        yield case("DecodeJpeg", file, channels=channels, ratio=ratio)
    for file in files:
        yield from (
            case("DecodeJpeg", file, fancy_upscaling=False),
            case("DecodeJpeg", file, dct_method=b"INTEGER_ACCURATE"),
            case("DecodeJpeg", file, dct_method=b"INTEGER_ACCURATE", fancy_upscaling=False),
            case("DecodeJpeg", file[:-2] + bytes(range(1, 40)) + file[-2:]),
            case("DecodeJpeg", file.replace(b"\xff\xda", b"stray\xff\xda", 1)),
            case("DecodeJpeg", file.replace(b"JFIF\0\1", b"JFIF\0\3", 1)),
        )
        yield from (case("DecodeAndCropJpeg", file, window) for window in ([0, 0, 21, 35], [3, 17, 9, 8]))
    # Pillow writes neither 4:4:0 nor 4:1:1, but at this size they have as many blocks as these.
    for name, old, new in (("4:2:2", b"\x21", b"\x12"), ("4:2:0", b"\x22", b"\x41")):
        file = encoded("JPEG", size=(32, 32), subsampling=name).replace(b"\3\1" + old, b"\3\1" + new, 1)
        yield from (case("DecodeJpeg", file, ratio=ratio) for ratio in (1, 2))
    rare = encoded("JPEG", size=(8, 8), subsampling="4:2:2").replace(b"\3\1\x21", b"\3\1\x31", 1)
    yield from (case("DecodeJpeg", file) for file in (rare, files[2] + b"trailer"))
    yield case("DecodeJpeg", b"\xff\xd8\xff\xe2\0\x14ICC_PROFILE\0\5\2flaw" + files[2][2:])
    for size, ratio, name in itertools.product(
        ((3, 3), (7, 6), (2, 8), (9, 9)), (2, 4, 8), ("4:2:2", "4:2:0")
    ):
        yield case("DecodeJpeg", encoded("JPEG", size=size, subsampling=name), ratio=ratio)
    for size in ((1, 1), (2, 4), (5, 5), (16, 32), (300, 201)):
        yield case("DecodeJpeg", encoded("JPEG", size=size))
    for file in (encoded("JPEG", "CMYK"), encoded("JPEG", progressive=True), encoded("JPEG", keep_rgb=True)):
        yield from (case("DecodeJpeg", file), case("ExtractJpegShape", file, output_type=I64))
    yield from (
        failing("DecodeJpeg", bad) for bad in (b"", b"text", files[0][:40], files[0][:-300], files[:1])
    )
    yield from (
        failing("DecodeJpeg", files[0], channels=4),
        failing("DecodeAndCropJpeg", files[0], [20, 0, 2, 2]),
    )
    for x, options in itertools.product(
        (picture(), picture(channels=1)), ({}, {"quality": 60, "chroma_downsampling": False})
    ):
        yield case("EncodeJpeg", x, **options)
    yield from (case("EncodeJpegVariableQuality", picture(), 40), failing("EncodeJpeg", picture(channels=2)))


def png_files():
    random, files = np.random.default_rng(0), []
    for colour_type, count, depths in (
        (0, 1, (1, 2, 4, 8, 16)),
        (2, 3, (8, 16)),
        (4, 2, (8, 16)),
        (6, 4, (8, 16)),
    ):
        files += [
            png(8, 3, depth, colour_type, [random.bytes(count * depth) for _ in range(3)]) for depth in depths
        ]
    for depth, extra in itertools.product((2, 8), ({}, {"tRNS": b"\x00\x80"}, {"tRNS": b"\xff\x00"})):
        files.append(png(8, 1, depth, 3, [bytes(range(depth))], PLTE=random.bytes(3 << depth), **extra))
    files += [png(8, 1, depth, 0, [bytes(range(1, depth + 1))], tRNS=b"\0\1") for depth in (1, 2, 8)]
    files.append(png(2, 1, 8, 2, [bytes(range(6))], tRNS=b"\0\3\0\4\0\5"))
    for chunk in ({"sRGB": b"\0"}, {"gAMA": struct.pack(">I", 60_000)}, {"gAMA": struct.pack(">I", 99_000)}):
        files.append(png(64, 2, 8, 2, [random.bytes(192), bytes(sorted(random.bytes(64) * 3))], **chunk))
    for file, channels in itertools.product(files, (0, 1, 3, 4)):
        yield from (
            case("DecodePng", file, channels=channels),
            case("DecodePng", file, channels=channels, dtype=U16),
        )
    yield from (failing("DecodePng", bad) for bad in (files[0][:20], encoded("PNG")[:-500]))
    yield from (case("EncodePng", picture(channels=count)) for count in (1, 2, 3, 4))
    yield from (
        case("EncodePng", x) for x in (picture(channels=1).astype(U16) * 201, np.stack([picture()] * 2))
    )


def image_files():
    stills = [encoded(kind) for kind in ("JPEG", "PNG", "GIF")]
    bitmaps = [encoded("BMP", mode) for mode in ("L", "RGB", "RGBA")]
    webps = [encoded("WEBP"), encoded("WEBP", "RGBA", lossless=True), animation("WEBP", lossless=True)]
    for file in (*stills, *bitmaps, *webps, animation("GIF"), encoded("GIF", transparency=3)):
        yield from (case("DecodeImage", file, expand_animations=each) for each in BOTH)
        if file not in webps:
            yield from (case("DecodeImage", file, channels=3, dtype=dtype) for dtype in (F32, U16))
    yield from (case(op, file) for op in ("DecodeJpeg", "DecodePng", "DecodeGif") for file in stills)
    yield from (case("DecodeBmp", file, channels=count) for file in bitmaps for count in (0, 3, 4))
    for disposal in (1, 2, 3):
        frames = [Image.fromarray(picture(channels=1)[..., 0] >> shift).convert("P") for shift in (6, 5)]
        file = encoded("GIF", "P", save_all=True, append_images=frames, transparency=1, disposal=disposal)
        yield case("DecodeGif", file)
    yield from (case("DecodeWebP", file) for file in webps)
    yield from (case("DecodeGif", animation("GIF")), failing("DecodePng", animation("GIF")))
    yield from (failing("DecodeBmp", stills[0]), failing("DecodeJpeg", bitmaps[1]))
    yield from (failing("DecodeImage", file[: len(file) // 2]) for file in (stills[2], bitmaps[1], webps[0]))


def resizes():
    for channels, dtype, size in itertools.product((1, 2, 4, 5), ("uint8", F32), ([19, 7], [2, 1])):
        images = sample(2, 3, 4, channels, high=200).astype(dtype)
        yield case("ResizeBilinear", images, size, half_pixel_centers=True)
    x = sample(2, 9, 14, 3, high=200)
    for images, size in itertools.product((x, x.astype("uint8")[:1]), ([20, 5], [1, 14], [4, 33])):
        yield from (case("ResizeArea", images, size, align_corners=each) for each in BOTH)
        for options in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
            yield from (case(op, images, size, **options) for op in ("ResizeBicubic", "ResizeBilinear"))
    kernels = b"box gaussian keyscubic lanczos1 lanczos3 lanczos5 mitchellcubic triangle".split()
    for options in grid(kernel_type=kernels, antialias=BOTH):
        yield case("ScaleAndTranslate", x, [4, 28], [4 / 9, 2.0], [0.0, 0.0], **options)
        yield case("ScaleAndTranslate", x, [12, 6], [1.3, 0.27], [2.1, -1.2], **options)
    yield from (
        failing("ResizeArea", x, [0, 2]),
        failing("ScaleAndTranslate", x, [2, 2], [0.0, 1.0], [0.0, 0.0]),
    )
    boxes = np.float32([[0, 0, 1, 1], [0.9, 0.7, 0.1, 0.2], [-0.2, 0.3, 0.6, 1.4], [0.5, 0.5, 0.5, 0.5]])
    for method, size, images in itertools.product(
        (b"bilinear", b"nearest"), ([5, 3], [1, 1]), (x, x.astype("uint8"))
    ):
        yield case("CropAndResize", images, boxes, [0, 1, 1, 0], size, method=method, extrapolation_value=7.0)
    yield case("CropAndResize", x, boxes[:0], [], [2, 2])
    yield failing("CropAndResize", x, boxes[:1], [2], [2, 2])
    transforms = np.float32(
        [[1.93, 0.41, -9.2, -0.37, 2.61, -4.3, 0, 0], [1, 0.13, 2.2, 0.21, 1, 1.1, 0.011, -0.023]]
    )
    for options in grid(
        interpolation=(b"NEAREST", b"BILINEAR"), fill_mode=(b"CONSTANT", b"NEAREST", b"REFLECT", b"WRAP")
    ):
        yield case("ImageProjectiveTransformV3", x, transforms, [12, 17], 5.0, **options)
        yield case("ImageProjectiveTransformV2", x, transforms[:1], [6, 6], **options)
    yield from (
        case(op, sample(4, 4, 6, 2), [[0, 2], [1, 1]], block_size=2)
        for op in ("SpaceToBatch", "BatchToSpace")
    )


def colours():
    x = sample(2, 4, 5, 3, low=0, high=1).round(1)
    yield from (case(op, each) for op in ("RGBToHSV", "HSVToRGB") for each in (x, np.zeros(3, F32)))
    for op, amount in itertools.product(
        ("AdjustHue", "AdjustSaturation", "AdjustContrastv2"), (-0.7, 0.3, 1.0)
    ):
        yield from (case(op, x, amount), case(op, x * 255, amount))
    yield failing("RGBToHSV", x[..., :2])


def boxes():
    for count, most in ((0, 3), (12, 5), (12, 0), (500, 600)):
        corners, scores = sample(count, 4, low=0, high=1), sample(count, low=0, high=1).round(2)
        yield from (
            case("NonMaxSuppression", corners, scores, most),
            case("NonMaxSuppressionV2", corners, scores, most, 0.0),
        )
        yield case("NonMaxSuppressionV3", corners, scores, most, 0.3, 0.2)
        yield case(
            "NonMaxSuppressionWithOverlaps", sample(count, count, low=0, high=1), scores, most, 0.8, 0.1
        )
        for padded in BOTH:
            inputs, options = (corners, scores, most, 0.3, 0.2), {"pad_to_max_output_size": padded}
            yield case("NonMaxSuppressionV4", *inputs, **options)
            yield from (case("NonMaxSuppressionV5", *inputs, sigma, **options) for sigma in (0.0, 0.5))
    yield case(
        "NonMaxSuppressionV2",
        np.float32([[0, 0, 1, 1], [0, 0, 1, 0.5], [0, 0, 0, 0]]),
        [3.0, 2.0, 1.0],
        3,
        0.5,
    )
    yield from (
        failing("NonMaxSuppressionV2", corners, x, 3, most) for x, most in ((scores, 2.0), (scores[1:], 0.5))
    )
    for shared, total, options in itertools.product(
        (1, 3), (5, 20), grid(pad_per_class=BOTH, clip_boxes=BOTH)
    ):
        corners, scores = sample(2, 30, shared, 4, low=-0.2, high=1.2), sample(2, 30, 3, low=0, high=1)
        yield case("CombinedNonMaxSuppression", corners, scores, 4, total, 0.3, 0.8, **options)


def wav(samples):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((samples.shape[1], 2, 16000, len(samples), "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
    return buffer.getvalue()


def audio():
    x = sample(500, 2, low=-1.1, high=1.1)
    file = wav(x.clip(-1, 1) * 30000)
    yield from (
        case("DecodeWav", file, **each)
        for each in grid(desired_channels=(-1, 1, 3), desired_samples=(-1, 9, 600))
    )
    yield from (failing("DecodeWav", bad) for bad in (b"", b"RIFF1234WAVE", file[:-9]))
    yield case("EncodeWav", x, 8000)
    for options in grid(window_size=(64, 100, 600), magnitude_squared=BOTH):
        yield case("AudioSpectrogram", x, stride=48, **options)
    for options in (
        {},
        {"upper_frequency_limit": 7000.0, "filterbank_channel_count": 20, "dct_coefficient_count": 20},
    ):
        yield case("Mfcc", sample(2, 3, 257, low=0), 16000, **options)
    for options in grid(merge_repeated=BOTH, blank_index=(-1, 0)):
        yield case("CTCGreedyDecoder", sample(12, 3, 3), [12, 0, 7], **options)
    for classes, options in itertools.product((3, 9), grid(beam_width=(2, 5, 30), merge_repeated=BOTH)):
        logits = sample(25, 6, classes, low=-1, high=1)
        yield case("CTCBeamSearchDecoder", logits, [25, 1, 7, 25, 20, 13], top_paths=2, **options)
    yield case("CTCBeamSearchDecoder", sample(4, 2, 3), [0, 4], beam_width=1, top_paths=1)
    yield failing("CTCBeamSearchDecoder", sample(4, 1, 3), [0], beam_width=2, top_paths=2)


FAMILIES = (jpeg_files, png_files, image_files, resizes, colours, boxes, audio)
