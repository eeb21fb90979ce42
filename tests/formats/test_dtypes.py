import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import formats
import restore
from formats import dtypes
from tests.formats.samples import assert_same, read_all
from tests.formats.tool_files import DIRECTORY

NUMERIC = [name for name, row in dtypes.BY_NAME.items() if name == row.dtype_name]


def test_the_table_agrees_with_numpy():
    for row in dtypes.BY_NAME.values():
        assert row.itemsize == row.dtype.itemsize
        assert dtypes.BY_NAME[dtypes.dtype_name(row.dtype)].dtype == row.dtype


@pytest.mark.parametrize("name", NUMERIC)
def test_every_type_can_be_cast_and_filled(name, tmp_path):
    ones = np.ones(3).astype(dtypes.as_dtype(name))
    formats.write(path := tmp_path / "m.npz", {"w": ones, "wide": np.ones(3, "f4")})
    target = np.zeros(3, ones.dtype)
    restore.load(path, ["w"], into={"w": target}).result()
    assert_same({"w": target}, {"w": ones})
    found = restore.load(path, dtype={"w": "float32", "wide": name}).result()
    assert_same(found, {"w": np.ones(3, "f4"), "wide": ones})


@pytest.mark.parametrize("file", ["m.h5", "m.npz", "m.safetensors"])
def test_block_scales_are_written_by_all_but_a_bundle(file, tmp_path):
    scales = {"w": np.array([0.25, 8]).astype(dtypes.as_dtype("float8_e8m0fnu"))}
    formats.write(tmp_path / file, scales)
    assert_same(read_all(tmp_path / file), scales)
    with pytest.raises(formats.UnsupportedError, match="bundle cannot hold float8_e8m0fnu"):
        formats.write(tmp_path / "bundle", scales)


def test_opening_does_not_wait_for_ml_dtypes(tmp_path):
    paths = [tmp_path / "m", tmp_path / "m.safetensors"]
    for path in paths:
        formats.write(path, {"w": np.ones(2, dtypes.as_dtype("bfloat16"))})
    code = "import sys, formats; [*map(formats.open, sys.argv[1:])]; assert 'ml_dtypes' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, *paths, DIRECTORY / "zip.pt"], check=True)


@pytest.mark.parametrize("wrap", [list, tuple, lambda texts: [[each] for each in texts]])
def test_a_list_of_strings_costs_the_sum_of_their_lengths(wrap):
    texts = ["a"] * 2_000 + ["b" * 100_000]
    tracemalloc.start()
    try:
        assert dtypes.as_tensor(wrap(texts)).ravel().tolist() == [each.encode() for each in texts]
        with pytest.raises(formats.UnsupportedError, match="has a int"):
            dtypes.as_tensor(wrap([1, *texts]))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_ragged_lists_of_strings():
    with pytest.raises(ValueError, match="unequal lengths"):
        dtypes.as_tensor([["a"], ["b", "c"]])


def names_of_framework_dtypes():
    import jax.numpy as jnp
    import tensorflow as tf
    import torch

    given = [
        torch.bfloat16,
        torch.long,
        torch.float8_e4m3fn,
        jnp.bfloat16,
        tf.float32,
        tf.bfloat16,
        tf.string,
    ]
    return [dtypes.dtype_name(dtypes.as_dtype(each)) for each in given]


def test_a_frameworks_own_dtypes(oracle):
    expected = ["bfloat16", "int64", "float8_e4m3fn", "bfloat16", "float32", "bfloat16", "string"]
    assert oracle(names_of_framework_dtypes) == expected
