"""Choosing a format for a destination, and what each refuses."""

import weakref

import ml_dtypes
import numpy as np
import pytest

import formats
from formats.writing import describe, write_stream

WORDS = np.array([b"a"], object)


@pytest.mark.parametrize(
    ("name", "format", "expected"),
    [
        ("m.weights.h5", None, "hdf5"),
        ("m.HDF5", None, "hdf5"),
        ("m.safetensors", None, "safetensors"),
        ("m.npz", None, "npz"),
        ("m.ckpt-100", None, "bundle"),
        ("m.h5", "npz", "npz"),
        ("m.index", "safetensors", "safetensors"),
    ],
)
def test_the_suffix_chooses_and_the_content_tells(name, format, expected, tmp_path):
    formats.write(tmp_path / name, {"w": np.ones(2)}, format=format)
    with formats.open(tmp_path / name) as checkpoint:
        assert checkpoint.format == expected


@pytest.mark.parametrize(
    "suffix",
    [
        "keras",
        "tflite",
        "npy",
        "weights.json",
        "safetensors.index.json",
        "pt",
        "PTH",
        "bin",
        "gguf",
        "onnx",
        "delta",
        "pb",
        "safetensor",
    ],
)
def test_no_bundle_is_written_under_another_formats_name(suffix, tmp_path):
    with pytest.raises(formats.UnsupportedError, match="not written"):
        formats.write(tmp_path / f"m.{suffix}", {"w": np.ones(2)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("m.safetensors", WORDS),
        ("m.safetensors", np.ones(2, np.complex128)),
        ("m.safetensors", np.ones(2, ml_dtypes.int4)),
        ("m.npz", WORDS),
    ],
)
def test_a_dtype_that_does_not_fit_is_refused_before_writing(name, array, tmp_path):
    with pytest.raises(formats.UnsupportedError, match="(?s)'a': .*cannot hold.*'b c': .*--exclude 'b c'"):
        formats.write(tmp_path / name, {"fine": np.ones(2), "a": array, "b c": array})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["m", "m.h5", "m.safetensors", "m.npz"])
def test_a_writer_holds_one_array_at_a_time(name, tmp_path):
    handed_out = []

    def make(number):
        assert all(reference() is None for reference in handed_out)
        array = np.full(1000, number)
        handed_out.append(weakref.ref(array))
        return array

    infos = [describe(f"w{number}", np.full(1000, 0)) for number in range(3)]
    write_stream(tmp_path / name, infos, map(make, range(3)))
    assert len(handed_out) == 3


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"w": [[1], [1, 2]]}, "'w': this list cannot be saved"),
        ({"w": "\ud800"}, "'w': this str cannot be saved"),
        ({"w": None}, "'w': this NoneType cannot be saved"),
        ({"layer": {"w": 1}}, "'layer': it is a nested mapping"),
        ({"\ud800": 1}, "a name must be text"),
        (np.ones(2), "expected a mapping"),
    ],
)
def test_what_is_no_array_is_named(tensors, message, tmp_path):
    with pytest.raises(formats.UnsupportedError, match=message):
        formats.write(tmp_path / "m", tensors)
    assert not list(tmp_path.iterdir())


def test_block_scales_are_written_where_they_fit(tmp_path):
    scales = np.array([0.5, 4]).astype(ml_dtypes.float8_e8m0fnu)
    formats.write(tmp_path / "m.safetensors", {"scales": scales})
    with formats.open(tmp_path / "m.safetensors") as checkpoint:
        found = checkpoint.read("scales")
    assert (found.dtype, found.tolist()) == (scales.dtype, [0.5, 4])
    with pytest.raises(formats.UnsupportedError, match="cannot hold float8_e8m0fnu"):
        formats.write(tmp_path / "m", {"scales": scales})


def test_a_file_in_a_directorys_place_is_named(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(formats.StorageError, match="out' is not a directory"):
        formats.write(tmp_path / "out/deep/m", {"w": 1})
