"""Real files, against the answers of the libraries that wrote them."""

import pytest

import formats
import restore
from tests import corpus
from tests.formats.samples import convert

FORMATS = {
    "savedmodel": "bundle",
    "bundle": "bundle",
    "checkpoint_v1": "bundle-v1",
    "keras_h5": "hdf5",
    "keras_weights": "hdf5",
    "keras_zip": "keras",
    "safetensors": "safetensors",
    "tflite": "tflite",
}


def expected_tensors(case):
    answers = corpus.answers(case)
    both = answers["tensors"] | answers.get("constants", {})
    return {name: {key: each[key] for key in ("dtype", "shape", "sha256")} for name, each in both.items()}


@pytest.mark.parametrize("case", corpus.names())
def test_open_gives_the_expected_tensors(case):
    with formats.open(corpus.path(case)) as checkpoint:
        assert checkpoint.format == FORMATS[corpus.answers(case)["kind"]]
        found = {name: corpus.describe(checkpoint.read(name)) for name in checkpoint.tensors}
    assert found == expected_tensors(case)


@pytest.mark.parametrize("case", corpus.names())
def test_load_gives_the_expected_tensors(case):
    arrays = restore.load(corpus.path(case)).result()
    assert {name: corpus.describe(array) for name, array in arrays.items()} == expected_tensors(case)


@pytest.mark.parametrize("case", corpus.names())
def test_numeric_tensors_pass_through_every_writable_format(case, tmp_path):
    expected = {name: each for name, each in expected_tensors(case).items() if each["dtype"] != "string"}
    source = corpus.path(case)
    for name in ["a.h5", "b.safetensors", "c.npz", "d"]:
        convert(source, tmp_path / name, expected)
        source = tmp_path / name
        with formats.open(source) as checkpoint:
            assert {key: corpus.describe(checkpoint.read(key)) for key in checkpoint.tensors} == expected
