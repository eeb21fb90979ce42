import json

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import formats
import restore
from tests.formats.samples import assert_same, convert, read_all

TENSORS = {"odd": np.arange(3, dtype=np.int8), "w": np.arange(6.0).reshape(2, 3), "half": np.ones(3, "f2")}


def write_raw(path, header, data=b""):
    text = header.encode() if isinstance(header, str) else json.dumps(header, separators=(",", ":")).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(start, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": [end - start] if shape is None else shape, "data_offsets": [start, end]}


def stock_metadata(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


def test_the_library_reads_ours_and_every_tensor_is_aligned(tmp_path):
    formats.write(path := tmp_path / "m.safetensors", TENSORS)
    assert_same(safetensors.numpy.load_file(path), TENSORS)
    with formats.open(path) as checkpoint:
        assert list(checkpoint.tensors) == list(TENSORS)
        assert not (checkpoint.index.offsets % [1, 8, 2]).any()


def test_metadata_is_carried_through_conversions(tmp_path):
    safetensors.numpy.save_file(TENSORS, tmp_path / "a.safetensors", {"format": "pt", "note": 'é"'})
    convert(tmp_path / "a.safetensors", tmp_path / "b.h5")
    convert(tmp_path / "b.h5", tmp_path / "c.safetensors")
    assert stock_metadata(tmp_path / "c.safetensors").keys() == {"format", "note", "savedmodel.checksums"}
    with formats.open(tmp_path / "c.safetensors") as checkpoint:
        assert checkpoint.index.metadata == {"format": "pt", "note": 'é"'}
    with pytest.raises(formats.UnsupportedError, match="text to text"):
        formats.write(tmp_path / "d.safetensors", TENSORS, metadata={"step": 1})


def test_another_tools_edit_fails_only_what_it_changed(tmp_path):
    formats.write(path := tmp_path / "m.safetensors", TENSORS)
    edited = {"w": TENSORS["w"] + 1, "half": TENSORS["half"], "new": np.ones(2)}
    safetensors.numpy.save_file(edited, path, stock_metadata(path))
    with formats.open(path) as checkpoint:
        assert {name for name, info in checkpoint.tensors.items() if info.checksummed} == {"w", "half"}
        assert checkpoint.read("half").tolist() == [1, 1, 1]
        with pytest.raises(formats.CorruptCheckpointError, match="'w'.*another tool.*stale.*verify=False"):
            checkpoint.read("w")
    assert_same(read_all(path, verify=False), edited)


def test_checksums_of_a_later_version_are_left_alone(tmp_path):
    header = {"__metadata__": {"savedmodel.checksums": '{"version":3}'}, "a": entry(0, 1)}
    with formats.open(write_raw(tmp_path / "m", header, b"\7")) as checkpoint:
        assert not checkpoint.tensors["a"].checksummed
        assert checkpoint.read("a").tolist() == [7]


def test_microscaling_types(tmp_path):
    header = {"values": entry(0, 2, "F4", [2, 2]), "scales": entry(2, 4, "F8_E8M0"), "__metadata__": None}
    path = write_raw(tmp_path / "m", header, bytes([0x21, 0xF7, 127, 128]))
    for found in read_all(path), restore.load(path).result():
        assert found["values"].astype(float).tolist() == [[0.5, 1], [6, -6]]
        assert found["scales"].dtype == ml_dtypes.float8_e8m0fnu
        assert found["scales"].astype(float).tolist() == [1, 2]
    with pytest.raises(formats.UnsupportedError, match="cannot hold float8_e8m0fnu"):
        convert(path, tmp_path / "bundle")


def test_four_bit_floats_are_written_back_packed_and_checksummed(tmp_path):
    path = write_raw(tmp_path / "m", {"values": entry(0, 2, "F4", [2, 2])}, bytes([0x21, 0xF7]))
    convert(path, copy := tmp_path / "copy.safetensors")
    [(name, found)] = safetensors.deserialize(copy.read_bytes())
    assert (name, found["dtype"], found["shape"], found["data"]) == ("values", "F4", [2, 2], b"\x21\xf7")
    assert_same(read_all(copy), read_all(path))
    copy.write_bytes(copy.read_bytes()[:-1] + b"\xf6")
    with pytest.raises(formats.CorruptCheckpointError, match="'values'.*checksum mismatch"):
        restore.load(copy).result()
    with pytest.raises(formats.UnsupportedError, match="odd number of float4"):
        formats.write(tmp_path / "odd.safetensors", {"values": np.ones(3, ml_dtypes.float4_e2m1fn)})


@pytest.mark.parametrize(("code", "count"), [("F6_E2M3", 4), ("F6_E3M2", 4), ("Q4", 1 << 40), ("string", 1)])
def test_an_unknown_dtype_fails_alone(code, count, tmp_path):
    path = write_raw(tmp_path / "m", {"odd": entry(0, 3, code, [count]), "fine": entry(3, 4)}, b"abc\7")
    with restore.load(path) as tensors:
        assert tensors["fine"].result().tolist() == [7]
        with pytest.raises(formats.UnsupportedError, match=f"'odd'.*'{code.upper()}' is unknown"):
            tensors["odd"].result()


@pytest.mark.parametrize(
    ("metadata", "expected"), [(None, "pt"), ({"a": "b"}, "pt"), ({"format": "tf"}, "tf")]
)
def test_a_file_always_has_a_format(metadata, expected, tmp_path):
    formats.write(tmp_path / "m.safetensors", TENSORS, metadata=metadata)
    assert stock_metadata(tmp_path / "m.safetensors")["format"] == expected


ONE = '{"dtype":"U8","shape":[2],"data_offsets":[%d,%d]}'


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry(0, 3), "b": entry(2, 4)}, "'b'.*overlap those of 'a'"),
        ({"a": entry(0, 4), "b": entry(0, 4)}, "overlap"),
        ({"a": entry(0, 1), "b": entry(2, 4)}, "belong to no tensor"),
        ({"a": entry(0, 3)}, "belong to no tensor"),
        ({"a": entry(0, 1 << 40)}, "'a'.*has only 4 bytes.*truncated"),
        ({"a": entry(-1, 4)}, "do not fit"),
        ({"a": entry(4, 0, shape=[4])}, "do not fit"),
        ({"a": entry(0, 4, "F32")}, "do not fit float32"),
        ({"a": entry(0, 4, shape=[-2, -2])}, "'a'.*impossible"),
        ({"a": entry(0, 4, shape=[1 << 62, 1 << 62])}, "impossible"),
        ({"a": entry(0, 4, shape=[1] * 40 + [4])}, "rank is 41"),
        ({"a": entry(0, 4, shape=[4.0])}, "lacks a valid"),
        ({"a": entry(0, 1 << 70)}, "lacks a valid"),
        ({"a": entry(0, 5, "Q4")}, "'a'.*has only 4 bytes"),
        ({"a": []}, "lacks a valid"),
        ({"__metadata__": {"step": 1}, "a": entry(0, 4)}, "map of strings"),
        ({"__metadata__": {"savedmodel.checksums": "["}, "a": entry(0, 4)}, "cannot be parsed"),
        (f'{{"a":{ONE % (0, 2)},"a":{ONE % (2, 4)}}}', "twice"),
        (f'{{"a": {ONE % (0, 2)}, "a": {ONE % (2, 4)}}}', "twice"),
        (f'{{"a":{ONE % (0, 2)},"b":{ONE % (2, 4)}', "not valid JSON"),
        ('{"a":' + "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_header(header, cause, tmp_path):
    with pytest.raises(formats.CheckpointError, match=cause):
        formats.open(write_raw(tmp_path / "m", header, bytes(4)))


def test_a_lying_header_length_allocates_nothing(tmp_path):
    (tmp_path / "m").write_bytes((1 << 62).to_bytes(8, "little") + b'{"a":1}')
    with pytest.raises(formats.CorruptCheckpointError, match="header claims"):
        formats.open(tmp_path / "m")


def download(repository):
    from huggingface_hub import snapshot_download

    return snapshot_download(repository, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def differences_from_torch(directory):
    import safetensors.torch
    import torch

    expected = safetensors.torch.load_file(f"{directory}/model.safetensors")
    found = restore.load(directory).result()
    wrong = list(found.keys() ^ expected.keys())
    wrong += [name for name in expected if not np.array_equal(found[name], expected[name].numpy())]
    del found
    targets = {name: torch.empty(tensor.shape, dtype=torch.bfloat16) for name, tensor in expected.items()}
    restore.load(directory, dtype="bfloat16", into=targets).result()
    wrong += [name for name in expected if not torch.equal(targets[name], expected[name].bfloat16())]
    return len(expected), wrong


def test_a_downloaded_model_restores_and_fills_pytorch(oracle):
    assert oracle(differences_from_torch, oracle(download, "distilbert/distilgpt2")) == (82, [])
