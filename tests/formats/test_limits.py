"""Input past a limit is refused before it is parsed. Each file here would fail another way if it were."""

import struct

import numpy as np
import pytest

import formats
from formats.limits import MAX_INDEX_BYTES, MAX_STATE_BYTES, MAX_TENSORS
from tests.arrays import assert_all_identical
from tests.formats import samples
from tests.formats.samples import read_all


def sparse_file(path, head, size, tail=b""):
    with path.open("wb") as file:
        file.write(head)
        file.truncate(size)
        file.seek(size)
        file.write(tail)
    return path


def zip64_end(count, size):
    record = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, size, 0)
    return record + struct.pack("<4sIQI", b"PK\6\7", 0, size, 1) + b"PK\5\6" + bytes(18)


@pytest.mark.parametrize(
    ("count", "size", "message"),
    [
        (MAX_TENSORS + 1, 600 << 20, "10,000,000 tensors"),
        (9, MAX_INDEX_BYTES + 1, "zip directory is 1.0 GiB"),
    ],
)
def test_a_zip_directory(tmp_path, count, size, message):
    with pytest.raises(formats.LimitError, match=message):
        formats.open(sparse_file(tmp_path / "m.npz", b"PK\3\4", size, zip64_end(count, size)))


@pytest.mark.parametrize(
    ("name", "head", "limit"),
    [
        ("m.safetensors", struct.pack("<Q", MAX_INDEX_BYTES + 1) + b'{"', MAX_INDEX_BYTES),
        ("m.safetensors.index.json", b'{"weight_map"', MAX_INDEX_BYTES),
        ("m.index", b"", MAX_INDEX_BYTES),
        ("checkpoint", b'model_checkpoint_path: "m"', MAX_STATE_BYTES),
    ],
    ids=["safetensors", "shards", "bundle", "state"],
)
def test_an_oversized_index(tmp_path, name, head, limit):
    with pytest.raises(formats.LimitError, match="the limit is"):
        formats.open(sparse_file(tmp_path / name, head, limit + 64))


def test_a_large_pickle_named_checkpoint_is_no_state_file(tmp_path):
    with pytest.raises(formats.UnsupportedError, match="pickle"):
        formats.open(sparse_file(tmp_path / "checkpoint", b"\x80\x02\x8a", MAX_STATE_BYTES + 1))


def test_too_many_tensors(tmp_path, monkeypatch):
    header = b'{"a":{"data_offsets"' * 3
    (tmp_path / "m.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    (tmp_path / "m.index.json").write_bytes(b'{"weight_map": {' + b'"a": "a.safetensors"' * 3)
    model = samples.TFLiteModel()
    for _ in range(3):
        model.tensor("string", (9,), b"short")
    model.save(tmp_path / "m.tflite")
    for module in ("formats.layout.index", "formats.codecs.safetensors.reader"):
        monkeypatch.setattr(f"{module}.MAX_TENSORS", 2)
    for path in tmp_path.iterdir():
        with pytest.raises(formats.LimitError, match="more than 2 tensors"):
            formats.open(path)
    with pytest.raises(formats.LimitError, match="more than 2 tensors"):
        formats.write(tmp_path / "out", dict.fromkeys("abc", np.datetime64(0, "s")))


@pytest.mark.parametrize("name", ["m", "m.npz", "m.h5"])
def test_no_save_commits_an_index_that_is_too_large_to_open(tmp_path, monkeypatch, name):
    for module in (
        "layout.index",
        "codecs.zips",
        "codecs.bundle.entries",
        "codecs.bundle.reader",
        "codecs.hdf5.walk",
    ):
        monkeypatch.setattr(f"formats.{module}.MAX_INDEX_BYTES", 4000)
    saved = {}
    with pytest.raises(formats.LimitError, match="its index would take") as refusal:
        for count in range(1, 100):
            tensors = {f"{'layer' * 20}/{number}/w": np.ones(1) for number in range(count)}
            formats.write(tmp_path / name, tensors, overwrite=True)
            saved, files = tensors, sorted(tmp_path.iterdir())
            assert_all_identical(read_all(tmp_path / name), saved)
    assert len(saved) > 10
    assert refusal.value.path == str(tmp_path / name)
    assert sorted(tmp_path.iterdir()) == files
    assert_all_identical(read_all(tmp_path / name), saved)
