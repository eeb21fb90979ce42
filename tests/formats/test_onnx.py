import shutil
import tracemalloc

import pytest

import formats
from tests.formats.tool_files import DIRECTORY


def field(number, data):
    length, encoded = len(data), bytearray([number << 3 | 2])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes(encoded) + bytes([length]) + data


def test_opening_reads_neither_values_nor_the_graphs_constants(tmp_path):
    vast = bytes(1 << 24)
    initializer = b"\x08\x80\x80\x80\x08\x10\x02" + field(8, b"w") + field(9, vast)
    node = field(4, b"Constant") + field(5, field(5, field(9, vast)))
    (tmp_path / "m").write_bytes(b"\x08\x09" + field(7, field(1, node) + field(5, initializer)))
    formats.open(DIRECTORY / "inline.onnx").close()  # so that imports are not counted
    tracemalloc.start()
    try:
        with formats.open(tmp_path / "m") as checkpoint:
            assert {name: info.shape for name, info in checkpoint.tensors.items()} == {"w": (1 << 24,)}
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_external_data_that_is_short_or_missing(tmp_path):
    path = shutil.copy(DIRECTORY / "external.onnx", tmp_path)
    with pytest.raises(formats.CheckpointNotFoundError, match=r"external.onnx.data is missing"):
        formats.open(path)
    (tmp_path / "external.onnx.data").write_bytes((DIRECTORY / "external.onnx.data").read_bytes()[:-1])
    with pytest.raises(formats.CorruptCheckpointError, match="truncated"):
        formats.open(path)


@pytest.mark.parametrize("location", [b"../ternal.onnx.dat", b"/xternal.onnx.data", b"s3://bucket/x.data"])
def test_external_data_stays_inside_the_models_directory(location, tmp_path):
    data = (DIRECTORY / "external.onnx").read_bytes()
    (tmp_path / "m").write_bytes(data.replace(b"external.onnx.data", location))
    with pytest.raises(formats.CorruptCheckpointError, match="no file inside its directory"):
        formats.open(tmp_path / "m")
