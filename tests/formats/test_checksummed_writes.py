"""No flipped bit in what we write changes a result, and a verified slice reads only its blocks."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import formats
import restore
from formats.checksums import CRC32C
from formats.layout.blocks import BlockChecksums, BlockRange
from formats.storage.local import LocalFile
from tests.formats.samples import assert_same, read_all
from tests.formats.test_safetensors import stock_metadata, write_raw

SMALL = {"a.0": np.float32([1, 2]), "a.1": np.uint8([[3], [4]]), "none": np.zeros((0, 3), "i2")}
LARGE = np.arange(1030 * 257, dtype="f4").reshape(1030, 257)


def contents(path):
    with formats.open(path) as checkpoint:
        tensors = {name: (info, checkpoint.read(name).tobytes()) for name, info in checkpoint.tensors.items()}
        return tensors, checkpoint.index.metadata


def flips_that_change_the_result(path, damaged):
    expected, data, wrong = contents(path), damaged.read_bytes(), []
    with damaged.open("r+b", buffering=0) as file:
        for bit in range(8 * len(data)):
            file.seek(at := bit // 8)
            file.write(bytes([data[at] ^ 1 << bit % 8]))
            try:
                if contents(path) != expected:
                    wrong.append(bit)
            except formats.CheckpointError:
                pass
            file.seek(at)
            file.write(data[at : at + 1])
    return wrong


def test_no_flip_changes_a_safetensors_file(tmp_path):
    formats.write(path := tmp_path / "m.safetensors", SMALL, metadata={"step": "7"})
    assert flips_that_change_the_result(path, path) == []


def test_no_flip_in_a_shard_index_hides_a_tensor(tmp_path):
    tensors = {"a.0": np.ones(2), "a.1": np.zeros(2)}
    formats.write(path := tmp_path / "m", tensors, format="huggingface", max_shard_bytes=16)
    assert flips_that_change_the_result(path, path / "model.safetensors.index.json") == []


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "damaged"), [("m.npz", "m.npz"), ("m", "m.index"), ("m.delta", "m.delta")])
def test_no_flip_changes_another_format(name, damaged, tmp_path):
    formats.write(base := tmp_path / "base.safetensors", SMALL | {"a.0": np.float32([1, 5])})
    formats.write(tmp_path / name, SMALL, **({"base": base} if "delta" in name else {}))
    assert flips_that_change_the_result(tmp_path / name, tmp_path / damaged) == []


def test_version_2_opens_verified():
    path = Path(__file__).parents[1] / "data/written/checksums-v2.safetensors"
    assert_same(read_all(path), SMALL)
    assert all(info.checksummed for info, _ in contents(path)[0].values())


@pytest.mark.parametrize("edited", [SMALL | {"w": LARGE, "new": np.ones(1)}, {"w": LARGE}])
def test_another_tool_may_add_or_drop_tensors(edited, tmp_path):
    formats.write(path := tmp_path / "m.safetensors", SMALL | {"w": LARGE})
    safetensors.numpy.save_file(edited, path, stock_metadata(path))
    assert_same(read_all(path), edited)
    assert {name for name, (info, _) in contents(path)[0].items() if not info.checksummed} <= {"new"}


@pytest.mark.parametrize("change", [{"dtype": "I32"}, {"shape": [257, 1030]}])
@pytest.mark.parametrize("rows", [None, np.s_[:1]])
def test_a_rewritten_header_cannot_change_a_dtype_or_shape(change, rows, tmp_path):
    formats.write(path := tmp_path / "m.safetensors", {"w": LARGE})
    header = json.loads(path.read_bytes()[8 : -LARGE.nbytes])
    header["w"] |= change
    with pytest.raises(formats.CorruptCheckpointError, match="stale"):
        by_read(write_raw(path, header, LARGE.tobytes()), rows)


def by_read(path, rows):
    with formats.open(path) as checkpoint:
        return checkpoint.read("w", rows)


def by_restore(path, rows):
    return restore.load(path, slices={"w": rows}).result()["w"]


def by_mapping(path, rows):
    return restore.load(path, slices={"w": rows}, mmap=True).result()["w"]


READERS = pytest.mark.parametrize("read", [by_read, by_restore, by_mapping])


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@READERS
def test_a_slice_is_verified_by_its_own_blocks(read, tmp_path):
    formats.write(path := tmp_path / "m.safetensors", {"w": LARGE})
    for rows in np.s_[:1], np.s_[300:557], np.s_[1029:], np.s_[5:900:7, 3:9], np.s_[:]:
        np.testing.assert_array_equal(read(path, rows), LARGE[rows])
    flip(path, -1)
    np.testing.assert_array_equal(read(path, np.s_[300:557]), LARGE[300:557])
    with pytest.raises(formats.CorruptCheckpointError, match="checksum mismatch"):
        read(path, np.s_[1029:])


@READERS
def test_a_quarter_reads_little_more_than_itself(read, tmp_path, monkeypatch):
    formats.write(path := tmp_path / "m.safetensors", {"w": LARGE})
    sizes, plain = [], LocalFile.read_into

    def counted(file, buffer, offset):
        sizes.append(len(buffer) if offset > 4096 else 0)
        plain(file, buffer, offset)

    monkeypatch.setattr(LocalFile, "read_into", counted)
    assert (nbytes := read(path, np.s_[255:513]).nbytes) <= sum(sizes) <= 1.25 * nbytes


@READERS
@pytest.mark.parametrize("rows", [np.s_[:], np.s_[:2]])
def test_a_whole_files_blocks_vouch_for_any_plain_tensor(read, rows, tmp_path, monkeypatch):
    safetensors.numpy.save_file({"w": LARGE[:9], "x": LARGE[0]}, path := tmp_path / "m.safetensors")
    data = path.read_bytes()
    sums = np.array([CRC32C.update(data[at : at + 999], 0) for at in range(0, len(data), 999)])
    plain = formats.Checkpoint.__init__

    def with_blocks(checkpoint, index, resources):
        index.blocks = {
            index.files[0]: BlockChecksums(np.array([0]), lambda _: BlockRange(0, len(data), 999, sums))
        }
        assert index.info(0).checksummed
        plain(checkpoint, index, resources)

    monkeypatch.setattr(formats.Checkpoint, "__init__", with_blocks)
    np.testing.assert_array_equal(read(path, rows), LARGE[:9][rows])
    flip(path, 500)
    with pytest.raises(formats.CorruptCheckpointError, match="checksum mismatch"):
        read(path, rows)
