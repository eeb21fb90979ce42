import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import formats
import restore
from formats.dtypes import as_dtype
from tests.arrays import NUMERIC, assert_all_identical, assert_identical, differing, random_array, shapes
from tests.formats import tensorflow_files as written
from tests.formats.samples import read_all

DTYPES = st.sampled_from([*NUMERIC, "string"])
SLICEABLE = ["float32", "float64", "bfloat16", "int32", "int64", "int8", "uint8", "bool", "complex64"]


def tensorflow_restore(prefix, names, dtypes, slices=None, cast_to=None, truncate=False):
    import tensorflow as tf

    tensors = tf.raw_ops.RestoreV2(
        prefix=str(prefix),
        tensor_names=names,
        shape_and_slices=slices or [""] * len(names),
        dtypes=[tf.as_dtype(dtype) for dtype in dtypes],
    )
    if cast_to:
        tensors = [tf.raw_ops.Cast(x=each, DstT=tf.as_dtype(cast_to), Truncate=truncate) for each in tensors]
    return {
        name: np.asarray(each.numpy(), object if each.dtype == tf.string else None)
        for name, each in zip(names, tensors, strict=True)
    }


def assert_tensorflow_reads(oracle, prefix, arrays):
    types = ["string" if array.dtype == object else array.dtype.name for array in arrays.values()]
    assert_all_identical(oracle(tensorflow_restore, prefix, list(arrays), types), arrays)


@given(
    st.dictionaries(
        st.text(min_size=1).filter(lambda name: "\0" not in name), st.tuples(DTYPES, shapes), min_size=1
    )
)
def test_each_reads_what_the_other_writes(oracle, tmp_path_factory, kinds):
    directory = tmp_path_factory.mktemp("both")
    arrays = {name: random_array(*kind) for name, kind in kinds.items()}
    formats.write(directory / "ours", arrays, max_shard_bytes=300)
    assert_tensorflow_reads(oracle, directory / "ours", arrays)
    oracle(written.save, directory / "theirs", arrays)
    assert_all_identical(restore.load(directory / "theirs").result(), arrays)


def test_tensorflow_reads_several_blocks_and_an_overwrite(oracle, tmp_path):
    for _ in range(2):
        formats.write(tmp_path / "model", written.many_blocks(), overwrite=True)
        assert_tensorflow_reads(oracle, tmp_path / "model", written.many_blocks())


def test_the_fixtures_are_what_tensorflow_writes(oracle, tmp_path):
    oracle(written.write_all, tmp_path)
    for case in ("dtypes", "blocks", "partitioned", "no-grid"):
        assert_all_identical(read_all(tmp_path / case), read_all(written.DIRECTORY / case))


@given(
    st.data(), st.sampled_from(SLICEABLE), st.lists(st.integers(1, 9), min_size=1, max_size=3), st.booleans()
)
def test_the_op_equals_restore_v2_then_cast(oracle, tmp_path_factory, data, dtype, shape, truncate):
    prefix, array = tmp_path_factory.mktemp("op") / "model", random_array(dtype, shape, seed=len(shape))
    oracle(written.save, prefix, {"w": array})
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    extents = [
        data.draw(st.just("-") | st.integers(1, size - start).map(f"{start},{{}}".format))
        for start, size in zip(starts, shape, strict=True)
    ]
    text = f"{' '.join(map(str, shape))} {':'.join(extents)}"
    target = data.draw(st.sampled_from([dtype, "float64", "float32", "float16", "bfloat16", "bool"]))
    expected = oracle(tensorflow_restore, prefix, ["w"], [dtype], [text], target, truncate)["w"]
    handle, registry = restore.VarHandle("", "w", target, expected.shape), restore.Registry()
    restore.start_restore(
        prefix, ["w"], [text], [handle], [dtype], [truncate], registry=registry, overflow="ignore"
    )
    assert not differing(registry.read(handle).result(), expected).any()


def test_the_odd_slices_that_tensorflow_accepts(oracle):
    prefix = written.DIRECTORY / "partitioned" / "model"
    for text in ("20 30 6,2::-", "20 30 6,2:-:", "20 30 6,,2:-", "20 30 +6,2:-", "20 30 -:9,2"):
        expected = oracle(tensorflow_restore, prefix, ["w"], ["float32"], [text])["w"]
        handle = restore.VarHandle("", "w", as_dtype("float32"), expected.shape)
        tensors = restore.start_restore(prefix, ["w"], [text], [handle], registry=restore.Registry())
        assert_identical(tensors[handle.name].result(), expected)
