"""Encoded inputs from callers: their limits, their damage, and the extras that decode them."""

import gzip
import random
import struct
import sys
import tracemalloc
import zlib

import numpy as np
import pytest

import savedmodel
from formats.dtypes import OBJECT
from formats.errors import LimitError
from formats.protos.tensors import TensorProto, encode_shape
from savedmodel.ops.parsing import binary
from tests.savedmodel.graphs import Model
from tests.savedmodel.ops.cases import F32
from tests.savedmodel.ops.harness import run, tensor
from tests.savedmodel.ops.media_cases import animation, encoded, png, wav


def model_of(op, path, **attributes):
    model = Model()
    model.signature("run", [model.input("x", OBJECT)], y=model.add("y", op, "x", **attributes))
    return model.load(path).signatures["run"]


def patched(file, at, layout, *values):
    data = bytearray(file)
    struct.pack_into(layout, data, at, *values)
    return bytes(data)


def huge_files():
    jpeg, gif = encoded("JPEG"), animation("GIF")
    frame = b"," + struct.pack("<4HB", 0, 0, 1, 1, 0) + b"\x02\x02\x44\x01\x00"
    return {
        "JPEG": patched(jpeg, jpeg.index(b"\xff\xc0") + 5, ">HH", 60_000, 60_000),
        "PNG": png(20_000, 20_000, 1, 0, [bytes(2500)] * 100),
        "GIF": patched(gif, 6, "<HH", 60_000, 60_000),
        "GIF of many frames": b"GIF89a" + struct.pack("<2H3B", 1000, 1000, 0, 0, 0) + frame * 200 + b";",
        "GIF with a huge frame": b"GIF89a"
        + struct.pack("<2H3B", 1, 1, 0, 0, 0)
        + patched(frame, 5, "<HH", 60_000, 60_000),
        "BMP": patched(encoded("BMP"), 18, "<ii", 60_000, -60_000),
        "WebP": patched(animation("WEBP"), 24, "6s", b"\xff\xff\x00" * 2),
    }


@pytest.mark.parametrize("kind", huge_files())
def test_a_small_file_of_a_huge_image_is_refused_before_it_is_decoded(kind, tmp_path):
    decode, file = model_of("DecodeImage", tmp_path), huge_files()[kind]
    decode(x=encoded("PNG"))
    tracemalloc.start()
    with pytest.raises(LimitError, match="limit of"):
        decode(x=file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


@pytest.mark.parametrize(("kind", "compress"), [(b"ZLIB", zlib.compress), (b"GZIP", gzip.compress)])
def test_compressed_inputs_share_one_limit(kind, compress, monkeypatch):
    monkeypatch.setattr(binary, "MAX_DECODED_BYTES", 1000)
    packed = compress(bytes(500))
    assert (
        run("DecodeCompressed", tensor([packed] * 2), compression_type=kind)[0].tolist() == [bytes(500)] * 2
    )
    with pytest.raises(LimitError, match="1,000 bytes"):
        run("DecodeCompressed", tensor([packed] * 3), compression_type=kind)


def test_a_serialized_tensor_cannot_fill_a_huge_shape():
    proto = TensorProto(dtype=1, tensor_shape=encode_shape([1 << 28]), float_val=[1])
    with pytest.raises(LimitError):
        run("ParseTensor", tensor(proto.SerializeToString()), out_type=F32)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "WEBP", "WAV"])
def test_a_damaged_file_is_decoded_or_refused_as_bad_input(kind):
    file, op = (
        (wav(np.ones((9, 2))), "DecodeWav") if kind == "WAV" else (encoded(kind, size=(5, 6)), "DecodeImage")
    )
    chance, refusals = random.Random(0), 0
    for _ in range(150):
        at = chance.randrange(len(file))
        for damaged in (file[:at], patched(file, min(at, at % 200), "B", chance.choice([0, 1, 3, 255]))):
            try:
                run(op, tensor(damaged))
            except (ValueError, LimitError):
                refusals += 1
    assert refusals > 100


def hide(monkeypatch, package):
    for name in {package, *(name for name in sys.modules if name.startswith(f"{package}."))}:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize(
    ("op", "attributes", "package", "extra"),
    [
        ("DecodeJpeg", {}, "PIL", "images"),
        ("DecodeJpeg", {}, "simplejpeg", "images"),
        ("EncodePng", {}, "PIL", "images"),
        ("StaticRegexReplace", {"pattern": b"<[^>]*>", "rewrite": b""}, "re2", "text"),
        ("UnicodeScript", {}, "re2", "text"),
    ],
)
def test_a_missing_extra_is_a_missing_op_with_its_install_command(
    op, attributes, package, extra, tmp_path, monkeypatch
):
    hide(monkeypatch, package)
    function = model_of(op, tmp_path, **attributes)
    (missing,) = function.missing_ops
    assert missing.startswith(op) and f'pip install ".[{extra}]"' in missing
    with pytest.raises(savedmodel.UnsupportedOpError, match=extra):
        function(x=b"")


@pytest.mark.parametrize(
    ("pattern", "expected"), [(rb"[!-/\\]", b"a b  c"), (rb"\s+", b"a,bc!"), (b"b .", b"a, c!")]
)
def test_plain_patterns_need_no_extra(pattern, expected, monkeypatch):
    hide(monkeypatch, "re2")
    (result,) = run("StaticRegexReplace", tensor("a, b  c!"), pattern=pattern, rewrite=b"")
    assert result.item() == expected


def test_a_pattern_that_would_backtrack_takes_linear_time():
    text = b"a" * 100_000
    assert run("StaticRegexReplace", tensor(text), pattern=b"(a+)+b", rewrite=b"")[0].item() == text
