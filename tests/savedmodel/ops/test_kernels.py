"""Answers that need no TensorFlow, and the attributes that its CPU kernels lack."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest

from formats.errors import UnsupportedError
from savedmodel.ops import OPS, gather
from tests.savedmodel.ops import cases
from tests.savedmodel.ops.harness import assert_same, run, sample, tensor


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"),
    [
        ("Div", ([7, -7], 2), {}, [3, -3]),
        ("FloorDiv", (1.0, 0.1), {}, 10.0),
        ("Mean", ([-3, -4], 0), {}, -3),
        ("Max", (sample(0), 0), {}, -np.inf),
        ("Add", ("a", "b"), {}, "ab"),
        ("Cumsum", ([1, 2, 3], 0), {"exclusive": True, "reverse": True}, [5, 3, 0]),
        ("Select", ([True, False], [[1, 2], [3, 4]], [[0, 0], [0, 0]]), {}, [[1, 2], [0, 0]]),
        (
            "StridedSlice",
            ([[1, 2], [3, 4]], [-1, 0], [0, 0], [1, -1]),
            {"shrink_axis_mask": 1, "begin_mask": 2, "end_mask": 2},
            [4, 3],
        ),
        ("GatherV2", ([[1, 2], [3, 4]], [1, 0], 1), {"batch_dims": 1}, [2, 3]),
        ("ScatterNd", ([[1], [1]], [2, 3], [3]), {}, [0, 5, 0]),
        ("SegmentSum", ([1, 2, 3], [0, 0, 2]), {}, [3, 0, 3]),
        ("Unique", ([5, 1, 5],), {}, [5, 1]),
        ("TopKV2", ([1, 9, 4], 2), {}, [9, 4]),
        ("Softmax", ([1000.0, 1000.0],), {}, [0.5, 0.5]),
        ("Sigmoid", ([-1000.0, 0.0],), {}, [0.0, 0.5]),
    ],
)
def test_known_answers(op, inputs, attributes, expected):
    assert_same(run(op, *tensor(inputs), **attributes)[0], tensor(expected))


@pytest.mark.parametrize(
    ("dtype", "end", "tolerance"), [("float32", 4, 2e-6), ("float32", 9, 6e-6), ("float64", 26, 1e-13)]
)
def test_error_functions_are_accurate_even_in_their_tails(dtype, end, tolerance):
    x = np.concatenate([np.linspace(-end, end, 70_001), np.geomspace(1e-30, 1, 200)]).astype(dtype)
    for op, exact in (("Erf", math.erf), ("Erfc", math.erfc)):
        np.testing.assert_allclose(run(op, x)[0], [exact(each) for each in x.tolist()], tolerance)


@pytest.mark.parametrize(("stride", "dilation", "multiplier"), [*itertools.product((1, 2), (1, 3), (1, 2))])
def test_convolutions_equal_their_definition(stride, dilation, multiplier):
    x, filters = sample(2, 9, 11, 3), sample(2, 3, 3, multiplier)
    padded = np.pad(x, np.reshape(cases.EXPLICIT["explicit_paddings"], (4, 2)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, (dilation + 1, 2 * dilation + 1), (1, 2))
    products = np.einsum(
        "nhwcij,ijcm->nhwcm", patches[:, ::stride, ::stride, :, ::dilation, ::dilation], filters
    )
    options = {"strides": (1, stride, stride, 1), "dilations": (1, dilation, dilation, 1), **cases.EXPLICIT}
    assert_same(run("Conv2D", x, filters, **options)[0], products.sum(3))
    assert_same(
        run("DepthwiseConv2dNative", x, filters, **options)[0], products.reshape(*products.shape[:3], -1)
    )


def test_channels_first_equals_channels_last():
    order = [0, 3, 1, 2]
    for case in itertools.chain(cases.convolutions(), cases.images()):
        if (
            case.op in ("Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool", "DepthToSpace")
            and not case.fails
        ):
            moved = {
                name: tuple(np.reshape(value, (4, -1))[order].ravel().tolist())
                if type(value) is tuple
                else value
                for name, value in case.attributes.items()
            }
            (actual,) = run(
                case.op, case.inputs[0].transpose(order), *case.inputs[1:], data_format=b"NCHW", **moved
            )
            assert_same(actual, run(case.op, *case.inputs, **case.attributes)[0].transpose(order), str(case))


@pytest.mark.parametrize("index", [-1, 3])
def test_gather_names_a_bad_index(index):
    with pytest.raises(IndexError, match=rf"index {index} is not in \[0, 3\)"):
        gather(sample(3, 2), np.array([0, index]))


def test_gather_does_not_copy_a_strided_table():
    table = np.zeros((1000, 1000)).T
    tracemalloc.start()
    rows = gather(table, np.array([1, 2]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows.shape == (2, 1000)
    assert peak < table.nbytes / 10


def test_a_failed_assertion_shows_its_data_as_text():
    with pytest.raises(ValueError, match=r"assertion failed: too big\\x1b \[1 2 ...\]"):
        run("Assert", *tensor((False, "too big\x1b", [1, 2, 3])), summarize=2)


def test_a_missing_feature_is_named():
    case = next(each for each in cases.parsing() if each.fails)
    with pytest.raises(ValueError, match="example 0 lacks the required feature 'x'"):
        run(case.op, *case.inputs, **case.attributes)


@pytest.mark.parametrize(
    "attributes",
    [{"padding": b"CAUSAL"}, {"strides": (2, 1, 1, 1)}, {"strides": (1, 0, 1, 1)}, {"padding": b"EXPLICIT"}],
)
def test_unusable_attributes_are_refused_when_bound(attributes):
    with pytest.raises(UnsupportedError):
        OPS["Conv2D"].bind(**{"strides": cases.UNIT, "padding": b"SAME"} | attributes)


@pytest.mark.parametrize(
    ("op", "spread"), [("RandomStandardNormal", 1), ("TruncatedNormal", 0.88), ("RandomUniform", 0.289)]
)
def test_random_floats_have_their_distribution(op, spread):
    (x,) = run(op, tensor([100_000]), dtype=cases.F32)
    assert (x.dtype, x.std()) == (cases.F32, pytest.approx(spread, abs=0.02))


def test_random_choices_stay_among_their_options():
    assert set(run("RandomUniformInt", *tensor(([900], -1, 2)))[0].tolist()) == {-1, 0, 1}
    assert set(run("Multinomial", *tensor(([[0, -np.inf, 1]], 900)))[0].ravel().tolist()) == {0, 2}
    shuffled = run("RandomShuffle", np.arange(99))[0].tolist()
    assert shuffled != sorted(shuffled) == list(range(99))


def test_the_quantile_buckets_of_tf1_put_a_boundary_in_the_upper_one():
    def buckets(x, boundaries):
        return run("BucketizeWithInputBoundaries", x, np.float32(boundaries))[0].tolist()

    assert buckets(np.float32([0.5, 1, 9, np.nan]), [[1, 2]]) == [0, 1, 2, 2]
    assert buckets(np.int64([-2, -1, 1, 2**24 + 3]), [-1.5, 1.5, 2**24 + 4]) == [0, 1, 2, 2]
    with pytest.raises(ValueError, match="not sorted"):
        buckets(np.float32([1]), [2, 1])


def test_a_surplus_input_is_not_overwritten():
    x = np.ones(2)
    with pytest.raises(TypeError):
        run("AddV2", x, x, x)
    assert x.tolist() == [1, 1]


def test_the_buckets_of_boosted_trees_put_a_boundary_in_the_lower_one():
    (buckets,) = run("BoostedTreesBucketize", *tensor(([0.0, 1.0, 1.5, 9.0, np.nan], [1.0, 2.0, 3.0])))
    assert buckets.tolist() == [0, 0, 1, 2, 0]
