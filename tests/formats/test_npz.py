import io
import struct
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest

import formats
import restore
from tests.formats.samples import assert_same, flip, npy_bytes, read_all, write_zip


def test_numpy_reads_ours(tmp_path):
    tensors = {"a/b": np.eye(3), "scalar": np.array(3), "narrow": np.ones((2, 2), ml_dtypes.bfloat16)}
    formats.write(tmp_path / "m.npz", tensors)
    with np.load(tmp_path / "m.npz") as archive:
        assert_same(dict(archive), tensors)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_strings_bfloat16_and_types_that_are_no_tensors(save, tmp_path):
    narrow = np.arange(4).astype(ml_dtypes.bfloat16)
    text = np.array([["a", "é"], ["", "名前"]], order="F")
    save(tmp_path / "m.npz", text=text, raw=np.array(b"ab"), narrow=narrow, day=np.array(["2020"], "M8[D]"))
    with formats.open(tmp_path / "m.npz") as checkpoint:
        assert checkpoint.read("text").tolist() == [[b"a", "é".encode()], [b"", "名前".encode()]]
        assert checkpoint.read("raw").item() == b"ab"
        assert_same({"": checkpoint.read("narrow")}, {"": narrow})
        with pytest.raises(formats.UnsupportedError, match="'day'.*datetime64"):
            checkpoint.read("day")


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_a_bare_array_is_named_after_its_file(version, tmp_path):
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    (tmp_path / "table.npy").write_bytes(npy_bytes(array, version=version))
    with formats.open(tmp_path) as checkpoint:
        assert (checkpoint.format, checkpoint.tensors["table"].checksummed) == ("npz", False)
        assert checkpoint.read("table").tolist() == array.tolist()


def test_a_stored_member_is_plain_bytes_and_its_header_is_checked_too(tmp_path):
    np.savez(path := tmp_path / "m.npz", w=np.arange(4, dtype="<i4"))
    with formats.open(path) as checkpoint:
        assert not checkpoint.index.irregular
    path.write_bytes(path.read_bytes().replace(b"'<i4'", b"'<f4'"))
    with pytest.raises(formats.CorruptCheckpointError, match="checksum mismatch"):
        read_all(path)


def test_a_deflated_members_checksum(tmp_path):
    value = np.frombuffer(b"ABBA" * 1000, np.int32)
    with zipfile.ZipFile(path := tmp_path / "m.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        archive.writestr("w.npy", npy_bytes(value))
    flip(path, b"ABBA")
    with pytest.raises(formats.CorruptCheckpointError, match="'w': checksum mismatch"):
        read_all(path)
    assert np.count_nonzero(read_all(path, verify=False)["w"] != value) == 1


def test_a_pickled_member_fails_alone(tmp_path):
    np.savez(tmp_path / "m.npz", w=np.ones(2), config=np.array({"a": 1}))
    tensors = restore.load(tmp_path / "m.npz")
    assert tensors["w"].result().tolist() == [1, 1]
    with pytest.raises(formats.UnsupportedError, match="'config'.*pickle"):
        tensors["config"].result()


def patch_directory(path, offset, value, code="<I"):
    data = bytearray(path.read_bytes())
    struct.pack_into(code, data, data.index(b"PK\1\2") + offset, value)
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["w.npy", "model.weights.h5"])
def test_a_member_that_expands_past_its_declared_size(name, tmp_path):
    honest = npy_bytes(np.zeros(1 << 20, np.uint8))
    write_zip(path := tmp_path / "m", {name: honest + bytes(30 << 20)}, zipfile.ZIP_DEFLATED)
    patch_directory(path, 24, len(honest))
    with pytest.raises(formats.CorruptCheckpointError, match="expands past its declared size"):
        read_all(path)


@pytest.mark.parametrize(
    ("offset", "value", "code", "cause"),
    [
        (24, 4_000_000_000, "<I", "declares a size"),
        (20, 4_000_000_000, "<I", "truncated"),
        (20, 150, "<I", "overlap"),
        (42, 1, "<I", "not where the zip directory says"),
        (32, 300, "<H", "runs into the next"),
    ],
)
def test_a_lying_zip_directory(offset, value, code, cause, tmp_path):
    members = {"a.npy": npy_bytes(np.ones(9)), "b.npy": npy_bytes(np.ones(9))}
    write_zip(path := tmp_path / "m.npz", members, zipfile.ZIP_DEFLATED)
    patch_directory(path, offset, value, code)
    with pytest.raises(formats.CheckpointError, match=cause):
        formats.open(path)


@pytest.mark.parametrize(
    ("offset", "value", "cause"), [(8, 1, "encrypted"), (10, zipfile.ZIP_LZMA, "another method")]
)
def test_a_member_that_cannot_be_unpacked_fails_alone(offset, value, cause, tmp_path):
    members = {"a.npy": npy_bytes(np.ones(9)), "b.npy": npy_bytes(np.ones(2))}
    write_zip(path := tmp_path / "m.npz", members, zipfile.ZIP_DEFLATED)
    patch_directory(path, offset, value, "<H")
    tensors = restore.load(path)
    assert tensors["b"].result().tolist() == [1, 1]
    with pytest.raises(formats.CheckpointError, match=cause):
        tensors["a"].result()


def test_a_dtype_that_numpy_cannot_read_back_fails_alone(tmp_path):
    odd = npy_bytes(np.ones(2, "i1")).replace(b"'|i1'", b"'<f1'")
    write_zip(tmp_path / "m.npz", {"odd.npy": odd, "w.npy": npy_bytes(np.ones(2))})
    tensors = restore.load(tmp_path / "m.npz")
    assert tensors["w"].result().tolist() == [1, 1]
    with pytest.raises(formats.UnsupportedError, match="'odd'.*<f1"):
        tensors["odd"].result()


def test_a_lying_shape(tmp_path):
    (tmp_path / "m.npy").write_bytes(
        npy_bytes(np.ones(9)).replace(b"(9,), }" + b" " * 9, b"(9000000000,), }")
    )
    with pytest.raises(formats.CorruptCheckpointError, match="72 bytes do not fit"):
        formats.open(tmp_path / "m.npy")


def test_other_archives_are_named_for_what_they_are(tmp_path):
    write_zip(tmp_path / "m.zip", {"model/saved_model.pb": b""})
    with pytest.raises(formats.UnsupportedError, match="Unpack it.*\n  - model/saved_model.pb"):
        formats.open(tmp_path / "m.zip")


def test_inflating_needs_no_full_size_temporary(tmp_path):
    np.savez_compressed(tmp_path / "m.npz", w=np.zeros(32 << 20, np.uint8))
    target = np.ones(32 << 20, np.uint8)
    tracemalloc.start()
    try:
        restore.load(tmp_path / "m.npz", into={"w": target}).result()
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert not target.any()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_array_is_told_by_its_bytes(compression, tmp_path):
    np.save(array := io.BytesIO(), np.arange(3))
    with zipfile.ZipFile(path := tmp_path / "m.npz", "w", compression) as archive:
        for name, data in {"a.npy": array.getvalue(), "b": array.getvalue(), "notes": b"some text"}.items():
            archive.writestr(name, data)
    assert list(read_all(path)) == ["a", "b"]
