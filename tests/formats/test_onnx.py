import shutil
import tracemalloc

import numpy as np
import pytest

import formats
from tests.formats.samples import assert_same, read_all
from tests.formats.tool_files import DIRECTORY


def field(number, data):
    length, encoded = len(data), bytearray([number << 3 | 2])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes(encoded) + bytes([length]) + data


def test_opening_reads_no_values(tmp_path):
    vast = bytes(1 << 24)
    initializer = b"\x08\x80\x80\x80\x08\x10\x02" + field(8, b"w") + field(9, vast)
    node = field(2, b"c") + field(4, b"Constant") + field(5, field(5, initializer))
    (tmp_path / "m").write_bytes(b"\x08\x09" + field(7, field(1, node) + field(5, initializer)))
    formats.open(DIRECTORY / "inline.onnx").close()  # so that imports are not counted
    tracemalloc.start()
    try:
        with formats.open(tmp_path / "m") as checkpoint:
            assert {name: info.shape for name, info in checkpoint.tensors.items()} == dict.fromkeys(
                "wc", (1 << 24,)
            )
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


def save_weights_in_nodes(path):
    import onnx
    from onnx import helper, numpy_helper

    def constant(name, number):
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.float32([[number]])))

    branch = helper.make_graph([constant("w", 2)], "branch", [], [])
    nodes = [
        constant("kernel", 1),
        helper.make_node("If", ["x"], ["y"], then_branch=branch),
        helper.make_node("Constant", [], ["half"], value_float=0.5),
        helper.make_node("Constant", [], ["sizes"], value_ints=[-1]),
        helper.make_node("Constant", [], ["words"], value_strings=[b"a", b""]),
        helper.make_node("LinearRegressor", ["x"], ["line"], domain="ai.onnx.ml", coefficients=[4.0, 5.0]),
        helper.make_node("ConstantOfShape", ["x"], ["z"], value=numpy_helper.from_array(np.float32([9]))),
    ]
    graph = helper.make_graph(nodes, "g", [], [], [numpy_helper.from_array(np.int8([7]), "w")])
    function = helper.make_function("local", "f", [], ["inner"], [constant("inner", 3)], [])
    onnx.save(helper.make_model(graph, functions=[function]), path)


def test_weights_in_nodes_are_tensors(oracle, tmp_path):
    oracle(save_weights_in_nodes, path := str(tmp_path / "m.onnx"))
    expected = {"kernel": np.float32([[1]]), "w#2": np.float32([[2]]), "inner": np.float32([[3]])}
    expected |= {"w": np.int8([7]), "half": np.array(0.5, "f4"), "sizes": np.int64([-1])}
    expected |= {"words": np.array([b"a", b""], object), "line.coefficients": np.float32([4, 5])}
    assert_same(read_all(path), expected)
