import itertools

import ml_dtypes
import numpy as np
import pytest

import restore
from formats.dtypes import as_dtype, is_floating, is_integer
from restore.engine import casts
from tests.arrays import NUMERIC, bit_width, differing, random_array
from tests.formats.native import references

WITHOUT_TENSORFLOW_CASTS = {
    "float8_e4m3fnuz",
    "float8_e4m3b11fnuz",
    "float8_e5m2fnuz",
    "float4_e2m1fn",
    "int2",
    "uint2",
}
CASTABLE = [name for name in NUMERIC if name not in WITHOUT_TENSORFLOW_CASTS]


def probes(name):
    """Every value of a narrow type. For a wide one: ties, subnormals, limits, their neighbours, and noise."""
    dtype = as_dtype(name)
    if dtype.kind == "c":
        parts = probes(f"float{dtype.itemsize * 4}")[::7]
        return np.stack([parts, parts[::-1]], axis=1).ravel().view(dtype)
    if dtype.itemsize <= 2:
        return np.arange(1 << bit_width(dtype), dtype=f"u{dtype.itemsize}").view(dtype)
    if is_integer(dtype):
        sums = {
            a + b + c
            for a in (2**n for n in range(65))
            for b in (0, a >> 8, a >> 11, a >> 24)
            for c in (-1, 0, 1)
        }
        special = np.array([sign * each % 2**64 for each in sums for sign in (1, -1)], np.uint64).astype(
            dtype
        )
    else:
        with np.errstate(all="ignore"):
            grids = [
                np.unique(probes(each).astype(np.float64))
                for each in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
            ]
            ties = [(grid[1:] + grid[:-1]) / 2 for grid in grids]
            limits = [
                464,
                480,
                61440,
                65520,
                65536,
                2.0**128 - 2.0**119,
                2.0**128 - 2.0**103,
                2.0**-149,
                2.0**-150,
            ]
            limits += [2.0**-126 * (1 - 2.0**-bits) for bits in range(22, 28)] + [
                1 + 2.0**-8 + 2.0**-30,
                2.0**63,
            ]
            values = np.concatenate([*grids, *ties, limits]).astype(dtype)
            special = np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])
    return np.concatenate([special, random_array(dtype, (20_000,))])


def has_one_answer(values, target):
    """TensorFlow's result for a float outside an integer's range depends on its position in the array."""
    if not is_integer(as_dtype(target)) or not (is_floating(values.dtype) or values.dtype.kind == "c"):
        return np.ones(len(values), bool)
    with np.errstate(all="ignore"):
        real, limits = np.trunc(values.real.astype(np.float64)), ml_dtypes.iinfo(as_dtype(target))
        return (real >= int(limits.min)) & (real < float(int(limits.max) + 1))


def tensorflow_casts(values):
    import tensorflow as tf

    results = {}
    for target, truncate in itertools.product(CASTABLE, (False, True)):
        try:
            results[target, truncate] = tf.raw_ops.Cast(
                x=values, DstT=tf.as_dtype(target), Truncate=truncate
            ).numpy()
        except tf.errors.UnimplementedError:
            continue
    return results


@pytest.mark.parametrize("source", CASTABLE)
def test_every_cast_equals_tensorflows(oracle, source):
    values = probes(source)
    results, wrong = oracle(tensorflow_casts, values), {}
    assert len(results) >= 10
    for (target, truncate), expected in results.items():
        actual = restore.cast(values, target, truncate)
        if (where := differing(actual, expected) & has_one_answer(values, target)).any():
            wrong[target, truncate] = (where.sum(), values[where][0], actual[where][0], expected[where][0])
    assert not wrong


@pytest.mark.parametrize(
    ("value", "source", "target", "truncate", "bits"),
    [
        (np.finfo("f4").max, "float32", "bfloat16", True, 0x7F7F),
        (np.finfo("f4").max, "float32", "bfloat16", False, 0x7F80),
        (65535.996, "float32", "float16", True, 0x7BFF),
        (65536, "float32", "float16", True, 0x7C00),
        (1.5 * 2**-24, "float32", "float16", True, 0x0002),
        (1 + 2**-8 + 2**-30, "float64", "bfloat16", False, 0x3F80),
        (1 + 2**-8 + 2**-9, "float64", "bfloat16", True, 0x3F81),
        (2**-126 * (1 - 2**-26), "float64", "float32", False, 0x00800000),
        (-(2**-126) * (1 - 2**-24), "float64", "float32", False, 0x80000000),
        (2**-140, "float32", "float64", False, 0),
        (2**-140, "float32", "bool", False, 0),
        (1j, "complex64", "bool", False, 0),
        (479, "float32", "float8_e4m3fn", True, 0x7E),
        (465, "float32", "float8_e4m3fn", False, 0x7F),
        (9, "int32", "int4", False, 0x09),
    ],
)
def test_known_results(value, source, target, truncate, bits):
    result = restore.cast(np.array(value, source), target, truncate=truncate)
    assert (result.shape, result.view(f"u{result.itemsize}").item()) == ((), bits)


@pytest.mark.parametrize("target", ["int8", "uint8", "int32", "int64", "uint64", "int4"])
def test_float_to_integer_saturates(target):
    limits = ml_dtypes.iinfo(as_dtype(target))
    result = restore.cast(np.array([np.nan, np.inf, -np.inf, 2.0**64, -1e30, 2.9, -0.9]), target)
    assert result.tolist() == [0, limits.max, limits.min, limits.max, limits.min, 2, 0]


@pytest.mark.parametrize("choose", [casts.converter, casts.portable_converter])
@pytest.mark.parametrize("half", ["bfloat16", "float16"])
class TestThe16BitFloatsAgainstTheirDefinition:
    @pytest.mark.parametrize("truncate", [False, True])
    def test_narrowing(self, choose, half, truncate):
        values = np.append(probes("float32"), np.uint32([0x7F800001]).view("f4"))
        unaligned = np.frombuffer(b"\0" + values[-99:].tobytes(), "f4", offset=1)
        for part in (values, values[-1:], values[-11:], unaligned):
            expected, overflows = references.narrow(part.view("u4"), half, truncate)
            out = np.empty(len(part), as_dtype(half))
            assert choose(part.dtype, out.dtype, truncate)(part, out) == overflows
            np.testing.assert_array_equal(out.view("u2"), expected)

    def test_widening(self, choose, half):
        values, out = probes(half), np.empty(1 << 16, "f4")
        assert choose(values.dtype, out.dtype, False)(values, out) == 0
        np.testing.assert_array_equal(out.view("u4"), references.widen(values.view("u2"), half))


@pytest.mark.parametrize("source", NUMERIC)
def test_one_survives_every_cast_in_any_layout(source):
    ones = np.ones((4, 6), as_dtype(source))[::2, ::2].T
    for target in NUMERIC:
        assert restore.cast(ones, target).tolist() == [[1, 1]] * 3
        assert restore.cast(ones[:0], target).shape == (0, 2)


def test_strings_have_no_cast():
    with pytest.raises(restore.CastError, match="string to float32"):
        restore.cast(np.array([b"1"], object), "float32")
    with pytest.raises(restore.UnsupportedError, match="bfloat16"):
        restore.cast(np.ones(1), "bf16")
