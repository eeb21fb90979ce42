import struct

import ml_dtypes
import numpy as np
import pytest

import formats
import restore
from tests.formats.samples import (
    DEQUANTIZE,
    TFLiteModel,
    assert_same,
    convert,
    flatbuffer,
    read_all,
    read_real,
)

INTEGERS = np.array([[1, 2, 3], [4, 5, 6]], np.int8)


@pytest.fixture
def model():
    return TFLiteModel()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.tflite"


def test_variables_and_constants_never_share_a_key(model, path):
    handles = [("a", "w"), ("", "w"), ("b", "w"), ("", "1:0"), ("", "a__w")]
    for number, (container, name) in enumerate(handles):
        model.variable(name, model.constant(np.array(number, np.int32)), container)
    model.variable("computed", model.tensor())
    found = {name: array.item() for name, array in read_all(model.save(path)).items()}
    constants = {f"1:{2 * number}": number for number in range(5)}
    assert found == {"__a__w": 0, "w": 1, "b__w": 2, "__1:0": 3, "a__w": 4} | constants


def test_a_value_behind_dequantize_comes_as_stored(model, path):
    half, wide = model.constant(np.array([1.5, 2], np.float16)), model.tensor("float32", [2])
    model.operator(DEQUANTIZE, [half], [wide])
    model.variable("w", wide)
    assert_same(restore.load(model.save(path), ["w"]).result(), {"w": np.array([1.5, 2], np.float16)})


@pytest.mark.parametrize(
    ("scales", "zero_points", "axis", "expected"),
    [
        ([0.5], [1], 0, [[0, 0.5, 1], [1.5, 2, 2.5]]),
        ([1, 2], [0, 4], 0, [[1, 2, 3], [0, 2, 4]]),
        ([1, 2, 4], [], 1, [[1, 4, 12], [4, 10, 24]]),
    ],
)
def test_a_floating_dtype_dequantizes(scales, zero_points, axis, expected, model, path):
    model.variable("w", model.constant(INTEGERS, scales, zero_points, axis))
    with formats.open(model.save(path)) as checkpoint:
        assert checkpoint.tensors["w"].quantization.scales == tuple(scales)
        assert checkpoint.read("w").tolist() == INTEGERS.tolist()
        assert read_real(checkpoint, "w").tolist() == expected
    assert restore.load(path, dtype="float32")["w"].result().tolist() == expected
    part = restore.load(path, dtype="float32", slices={"w": np.s_[1:, 1:]})["w"].result()
    assert part.tolist() == [expected[1][1:]]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_large_tensor_dequantizes_in_bands(axis, model, path):
    random = np.random.default_rng(0)
    stored = random.integers(-128, 128, (3, 700, 801), np.int8)
    scales, zeros = random.random(stored.shape[axis], np.float32), random.integers(-9, 9, stored.shape[axis])
    model.variable("w", model.constant(stored, scales, zeros, axis))
    along = (-1, *[1] * (2 - axis))
    expected = (stored - zeros.reshape(along)) * scales.reshape(along).astype(np.float64)
    with formats.open(model.save(path)) as checkpoint:
        assert np.array_equal(read_real(checkpoint, "w", np.float64), expected)
        assert np.array_equal(read_real(checkpoint, "w", index=(2, ..., 5)), expected[2, :, 5].astype("f4"))


def blockwise(model, scales, zero_points=-1):
    details = {0: np.int32(model.constant(np.array(scales, np.float16))), 1: np.int32(zero_points)}
    fields = {4: {4: np.uint8(2), 5: details | {2: np.int32(2)}}}
    model.variable("w", model.tensor("int4", (2, 4), bytes([0x21, 0x43, 0xEF, 0x87]), fields))


def test_blockwise_scales_dequantize(model, path):
    blockwise(model, [[1, 0.5], [2, 4]])
    with formats.open(model.save(path)) as checkpoint:
        assert checkpoint.tensors["w"].quantization.block_size == 2
        assert read_real(checkpoint, "w").tolist() == [[1, 2, 1.5, 2], [-2, -4, 28, -32]]


def test_blocks_along_another_axis_never_pass_for_real_values(model, path):
    blockwise(model, [[1, 0.5, 2, 4]])
    with formats.open(model.save(path)) as checkpoint:
        assert checkpoint.read("w").astype(int).tolist() == [[1, 2, 3, 4], [-1, -2, 7, -8]]
        with pytest.raises(formats.errors.UnsupportedError, match="blockwise quantization"):
            read_real(checkpoint, "w")


def test_a_conversion_keeps_the_integers(model, path, tmp_path):
    model.constant(INTEGERS, [0.5], [1])
    convert(model.save(path), tmp_path / "m.npz")
    assert_same(read_all(tmp_path / "m.npz"), {"1:0": INTEGERS})


def test_a_bias_with_its_kernels_axis(model, path):
    model.constant(np.array([1, 1], np.int32), [2, 3], [0, 0], axis=3)
    assert restore.load(model.save(path), dtype="float32")["1:0"].result().tolist() == [2, 3]


def test_strings_packed_integers_and_data_after_the_tables(model, path):
    model.tensor("string", [2], struct.pack("<4i", 2, 16, 18, 18) + b"a\0")
    model.tensor("int4", [3], bytes([0xF1, 0x08]))
    model.tensor("uint8", [3], {1: np.uint64(4000), 2: np.uint64(3)})
    path.write_bytes(model.to_bytes().ljust(4000, b"\0") + b"\1\2\3")
    expected = [np.array([b"a\0", b""], object), np.array([1, -1, -8], ml_dtypes.int4), np.uint8([1, 2, 3])]
    assert_same(read_all(path), {f"1:{number}": array for number, array in enumerate(expected)})


def add_block_sparse(model, indices):
    """A 4x4 matrix of 1x2 blocks, of which the first row has two and the last has one."""
    compressed = {0: np.int8(1), 2: np.uint8(1), 3: {0: np.int32([0, 2, 2, 2, 3])}, 4: np.uint8(3)}
    levels = [{1: np.int32(4)}, compressed | {5: {0: np.uint8(indices)}}, {1: np.int32(2)}]
    sparsity = {0: np.int32([0, 1, 2]), 1: np.int32([1]), 2: levels}
    model.tensor("int8", [4, 4], bytes([1, 2, 3, 4, 5, 6]), {6: sparsity})


def test_a_sparse_constant_comes_dense(model, path):
    add_block_sparse(model, [0, 1, 1])
    assert read_all(model.save(path))["1:0"].tolist() == [[1, 2, 3, 4], [0] * 4, [0] * 4, [0, 0, 5, 6]]


@pytest.mark.parametrize(
    ("add", "cause"),
    [
        (lambda model: model.tensor("float32", [3], bytes(8)), "do not fit float32"),
        (lambda model: model.tensor("int4", [1 << 30], bytes(8)), "do not fit int4"),
        (lambda model: model.tensor("string", [1 << 30], bytes(8)), "cannot hold"),
        (lambda model: model.tensor("string", [1], struct.pack("<3i", 1, 12, 99)), "offsets of its strings"),
        (lambda model: model.tensor("uint8", [3], {1: np.uint64(1 << 40), 2: np.uint64(3)}), "truncated"),
        (lambda model: model.tensor(fields={2: np.uint32(9)}), "item 9 of a list of 1"),
        (lambda model: model.tensor(fields={10: np.uint32(1)}), "in another file"),
        (lambda model: model.tensor(99, [1], bytes(4)), "TFLite type 99"),
        (lambda model: model.constant(INTEGERS, [1, 2], [0, 0], 1), "2 scales"),
        (lambda model: add_block_sparse(model, [0, 1, 2]), "sparse indices"),
    ],
)
def test_a_bad_tensor(add, cause, model, path):
    add(model)
    with pytest.raises(formats.CheckpointError, match=f"'1:0'.*{cause}"):
        read_all(model.save(path))


def test_shared_tables_cannot_multiply_the_work(path):
    count = 500
    data = bytearray(flatbuffer({2: [{}] * (count - 1) + [{0: [{}] * count}]}))
    first = data.index(struct.pack("<I", count)) + 4
    last = first + 4 * (count - 1)
    target = last + struct.unpack_from("<I", data, last)[0]
    for position in range(first, last, 4):
        struct.pack_into("<I", data, position, target - position)
    path.write_bytes(data)
    with pytest.raises(formats.CorruptCheckpointError, match="over and over"):
        formats.open(path)


def convert_with_tensorflow(path, mode, kernel, state):
    import tensorflow as tf

    module = tf.Module()
    module.state = tf.Variable(state, name="state")
    module.step = tf.function(lambda x: module.state.assign_add(tf.matmul(x, kernel)))
    function = module.step.get_concrete_function(tf.TensorSpec([state.shape[0], kernel.shape[0]]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], module)
    optimize = tf.lite.Optimize
    converter.optimizations = {"plain": [], "sparse": [optimize.EXPERIMENTAL_SPARSITY]}.get(
        mode, [optimize.DEFAULT]
    )
    converter.target_spec.supported_types = [tf.float16] if mode == "float16" else []
    path.write_bytes(converter.convert())


@pytest.mark.parametrize(("mode", "error"), [("plain", 0), ("sparse", 0), ("float16", 2e-3), ("int8", 0.02)])
def test_what_the_converter_writes(mode, error, oracle, path):
    random = np.random.default_rng(0)
    kernel = random.normal(size=(64, 32)).astype(np.float32)
    kernel *= np.repeat(random.random((16, 32)) < 0.15, 4, axis=0)
    state = random.normal(size=(2, 32)).astype(np.float32)
    oracle(convert_with_tensorflow, path, mode, kernel, state)
    found = restore.load(path, dtype="float32").result()
    with formats.open(path) as checkpoint:
        (info,) = (info for info in checkpoint.tensors.values() if info.shape == kernel.T.shape)
        assert info.stored_type == (mode if mode in ("float16", "int8") else "float32")
        assert bool(checkpoint.index.irregular) == (mode == "sparse")
    np.testing.assert_allclose(found[info.name], kernel.T, atol=error)
    np.testing.assert_allclose(found["state"], state, atol=error)
