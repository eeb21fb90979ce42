import struct
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import formats
import restore
from formats.layout import decoding
from tests.formats.samples import assert_same, exact, read_all, read_real
from tests.formats.tool_files import write_gguf

BLOCK_TYPES = [each for each, (size, _) in gguf.GGML_QUANT_SIZES.items() if size > 1]
TENSORS = {f"blk.{number}.weight": np.full((2, 3), number, np.float32) for number in range(5)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


def random_blocks(kind, rows=(2, 3), blocks=4):
    return np.random.default_rng(0).integers(
        0, 256, (*rows, blocks * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8
    )


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_blocks_come_as_stored_or_as_the_package_dequantizes_them(kind, path, monkeypatch):
    monkeypatch.setattr(decoding, "_BAND_ELEMENTS", 768)
    write_gguf(path, {"w": (random_blocks(kind), kind)})
    [theirs] = gguf.GGUFReader(path).tensors
    with formats.open(path) as checkpoint:
        info = checkpoint.tensors["w"]
        assert (info.stored_type, info.quantization.shape) == (kind.name, tuple(theirs.shape[::-1]))
        assert exact(checkpoint.read("w")) == exact(theirs.data)
        try:
            with np.errstate(all="ignore"):
                real = gguf.dequantize(theirs.data, kind)
        except NotImplementedError:
            with pytest.raises(formats.UnsupportedError, match=f"cannot dequantize {kind.name}"):
                read_real(checkpoint, "w")
        else:
            assert exact(read_real(checkpoint, "w")) == exact(real)
            assert exact(read_real(checkpoint, "w", index=np.s_[1, 1:, 5::7])) == exact(real[1, 1:, 5::7])


def test_only_dequantizing_needs_the_package(path, monkeypatch):
    write_gguf(path, {"w": (random_blocks(Type.Q8_0), Type.Q8_0)})
    monkeypatch.setitem(sys.modules, "gguf", None)
    with formats.open(path) as checkpoint:
        assert checkpoint.read("w").shape == (2, 3, 136)
        with pytest.raises(formats.UnsupportedError, match=r"pip install \".\[gguf\]\""):
            read_real(checkpoint, "w")


@pytest.mark.parametrize("options", [{}, {"small_first_shard": True}])
def test_any_part_of_a_split_model_opens_the_whole(options, path):
    write_gguf(path, TENSORS, split_max_tensors=2, **options)
    parts = sorted(path.parent.iterdir())
    for part in parts:
        assert_same(read_all(part), TENSORS)
    parts[-2].write_bytes(parts[-1].read_bytes())
    with pytest.raises(formats.CorruptCheckpointError, match="it is not part"):
        formats.open(parts[0])
    parts[-2].unlink()
    with pytest.raises(formats.CheckpointNotFoundError, match=f"{parts[-2].name} is missing"):
        formats.open(parts[0])
    with pytest.raises(formats.CheckpointNotFoundError, match=f"one of {len(parts)} parts"):
        formats.open(parts[-1].rename(path))


def test_versions(path):
    write_gguf(path, TENSORS)
    data = path.read_bytes()
    path.write_bytes(b"GGUF\2" + data[5:])
    assert_same(read_all(path), TENSORS)
    path.write_bytes(b"GGUF\1" + data[5:])
    with pytest.raises(formats.UnsupportedError, match="version 1"):
        formats.open(path)


def test_a_long_vocabulary_and_another_alignment(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token {number}" for number in range(20_000)])
    writer.add_custom_alignment(4096)
    for name, array in TENSORS.items():
        writer.add_tensor(name, array)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        step()
    writer.close()
    assert_same(read_all(path), TENSORS)


def test_an_unknown_type_fails_alone(path):
    write_gguf(path, TENSORS)
    entry = b"blk.1.weight" + struct.pack("<IQQ", 2, 3, 2)
    path.write_bytes(path.read_bytes().replace(entry + b"\0", entry + b"\xf0"))
    tensors = restore.load(path)
    assert tensors["blk.2.weight"].result().tolist() == TENSORS["blk.2.weight"].tolist()
    with pytest.raises(formats.UnsupportedError, match="type is unknown"):
        tensors["blk.1.weight"].result()


def test_a_floating_dtype_dequantizes_and_slices_go_by_real_values(path):
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(8, 64)).astype("f4"), Type.Q4_0)
    write_gguf(path, {"w": (blocks, Type.Q4_0), "ids": np.arange(3)})
    real = gguf.dequantize(blocks, Type.Q4_0)
    assert_same(restore.load(path).result(), {"w": blocks, "ids": np.arange(3)})
    assert_same(restore.load(path, dtype="float16").result(), {"w": real.astype("f2"), "ids": np.arange(3)})
    part = restore.load(path, dtype="float32", slices={"w": np.s_[2:4, 40:]})["w"].result()
    assert exact(part) == exact(real[2:4, 40:])
