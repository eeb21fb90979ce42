import operator
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import savedmodel
from savedmodel import TensorSpec
from savedmodel.core.operand import HANDLERS
from savedmodel.values.specs import shape_fits
from tests.savedmodel.ops.harness import assert_same, sample, tensor
from tests.savedmodel.tracing.expressions import (
    DTYPES,
    GROUPS,
    arguments,
    module_for,
    module_of,
    numpy_results,
)


def assert_all_same(results, expected):
    wrong = []
    for actual, (expression, wanted) in zip(results, expected.items(), strict=True):
        try:
            assert_same(actual, wanted)
        except AssertionError as error:
            wrong.append(f"{expression}: {' '.join(str(error).split())[:300]}")
    assert not wrong, "\n".join(wrong)


def test_numpy_allows_each_expression_for_some_dtype():
    for expressions in GROUPS.values():
        assert {*numpy_results(expressions, "float32"), *numpy_results(expressions, "int32")} == set(
            expressions
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("group", GROUPS)
def test_traced_expressions_equal_numpys(group, dtype):
    expected = numpy_results(GROUPS[group], dtype)
    module = module_for(list(expected), dtype)
    assert_all_same(module.run(arguments(dtype)), expected)
    for spec, (expression, result) in zip(
        module.functions["run"].outputs.values(), expected.items(), strict=True
    ):
        assert spec.dtype == result.dtype and shape_fits(result.shape, spec.shape), expression


def run_in_tensorflow(path, values):
    import tensorflow as tf

    return [
        np.asarray(each.numpy(), each.dtype.as_numpy_dtype)
        for each in tf.saved_model.load(path).run(list(values))
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensorflow_runs_traced_expressions(oracle, tmp_path, dtype):
    expected = numpy_results([each for group in GROUPS.values() for each in group], dtype)
    savedmodel.save(module_for(list(expected), dtype), tmp_path / "model")
    assert_all_same(oracle(run_in_tensorflow, str(tmp_path / "model"), arguments(dtype)), expected)


_EDGES = np.float32([0, 0.1, 1, -1, 7.5, -7.5, np.inf, -np.inf, np.nan])


def _edge_results(x, y):
    ufuncs = (
        np.floor_divide,
        np.remainder,
        np.logaddexp,
        np.fmax,
        np.maximum,
        np.heaviside,
        np.copysign,
        np.power,
    )
    return [*(ufunc(x, y) for ufunc in ufuncs), np.sort(x[::-1, 0]), x.max()]


def _edge_case():
    with np.errstate(all="ignore"):
        expected = dict(enumerate(map(np.asarray, _edge_results(_EDGES[:, None], _EDGES))))
    return (
        module_of(_edge_results, TensorSpec([None, 1]), TensorSpec([None])),
        [_EDGES[:, None], _EDGES],
        expected,
    )


def test_zeros_infinities_and_nans_behave_as_in_numpy():
    module, values, expected = _edge_case()
    assert_all_same(module.run(values), expected)


def test_zeros_infinities_and_nans_behave_so_in_tensorflow(oracle, tmp_path):
    module, values, expected = _edge_case()
    savedmodel.save(module, tmp_path / "model")
    assert_all_same(oracle(run_in_tensorflow, str(tmp_path / "model"), values), expected)


def test_strings_and_complex_numbers():
    def function(words, z):
        return [
            words[::-1] + b"!",
            words == "b",
            np.where(words != b"a", words, "-"),
            abs(z * z),
            z.imag.sum(),
        ]

    z = sample(3, dtype="complex64")
    results = module_of(function, TensorSpec([None], "string"), TensorSpec([3], "complex64")).run(
        [["a", "b"], z]
    )
    expected = [tensor(["b!", "a!"]), tensor([False, True]), tensor(["-", "b"]), abs(z * z), z.imag.sum()]
    assert_all_same(results, dict(enumerate(expected)))


_BINARY = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.truediv,
    operator.lt,
    operator.eq,
    np.maximum,
    np.logical_or,
]
_BINARY += [
    lambda a, b: np.where(np.greater(a, 1), a, b),
    lambda a, b: np.stack(np.broadcast_arrays(a, b)).sum(0),
]
_UNARY = [
    operator.neg,
    abs,
    np.square,
    np.floor,
    np.sum,
    np.max,
    lambda a: np.clip(a, 0, 2),
    lambda a: np.flip(a),
]
_LEAVES = st.sampled_from([0, 1, 2]).map(lambda at: lambda *values: values[at]) | st.sampled_from(
    [2, -3, 0.5, True, np.float32(1.5), np.int16(2), np.arange(3, dtype="uint8")]
).map(lambda value: lambda *values: value)


def _applied(function, *parts):
    return lambda *values: function(*(part(*values) for part in parts))


_EXPRESSIONS = st.recursive(
    _LEAVES,
    lambda inner: (
        st.builds(_applied, st.sampled_from(_BINARY), inner, inner)
        | st.builds(_applied, st.sampled_from(_UNARY), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=300)
@given(
    _EXPRESSIONS,
    st.lists(
        st.sampled_from([each for each in DTYPES if each not in ("bfloat16", "uint64")]),
        min_size=3,
        max_size=3,
    ),
)
def test_random_expressions_equal_numpys(expression, dtypes):
    values = [
        sample(*shape, dtype=dtype) for shape, dtype in zip([(4, 3), (3,), (4, 1)], dtypes, strict=True)
    ]
    module = module_of(expression, *map(TensorSpec, [(None, 3), (3,), (None, 1)], dtypes))
    try:
        with np.errstate(all="ignore"):
            expected = np.asarray(expression(*values))
    except (TypeError, ArithmeticError):
        with pytest.raises((TypeError, ArithmeticError)):
            module.run(values)
    else:
        assert_same(module.run(values), expected)


_SHAPE = (3, 4, 2)
_ENTRIES = (
    st.integers(-2, 1)
    | st.slices(2)
    | st.none()
    | arrays.arrays("int32", st.sampled_from([(), (2,), (3, 1)]), elements=st.integers(-2, 1))
)


@settings(max_examples=200)
@given(
    arrays.basic_indices(_SHAPE, allow_newaxis=True) | st.lists(_ENTRIES, max_size=3).map(tuple),
    st.booleans(),
)
def test_random_indices_select_what_numpys_do(index, known):
    x, entries = sample(*_SHAPE), index if isinstance(index, tuple) else (index,)

    def select(x):
        return x[
            tuple(savedmodel.constant(each) if isinstance(each, np.ndarray) else each for each in entries)
        ]

    module = module_of(select, TensorSpec(_SHAPE if known else [None] * 3))
    assert_same(module.run([x]), np.asarray(x[index]))
    assert not known or module.functions["run"].outputs[()].shape == x[index].shape


def test_known_sizes_survive_unknown_ones():
    def function(x):
        hidden = np.tanh(x) + 1
        return [
            hidden.reshape(x.shape[0], -1),
            np.concatenate([x, hidden], 1),
            x.sum(0),
            x[:, 1:, None] @ np.ones((5, 2)),
        ]

    outputs = module_of(function, TensorSpec([None, 4, 5])).functions["run"].outputs
    assert [spec.shape for spec in outputs.values()] == [(None, 20), (None, 8, 5), (4, 5), (None, 3, 1, 2)]


def test_a_tensor_of_unknown_rank_takes_elementwise_functions():
    module = module_of(lambda x: np.exp(x) / np.exp(x).sum(), TensorSpec(None))
    for shape in ((2,), (2, 2)):
        assert_same(module.run([np.zeros(shape)]), np.full(shape, 0.5 ** len(shape), np.float32))


def test_the_manual_lists_exactly_the_functions_that_can_be_traced():
    page = (Path(__file__).parents[3] / "docs" / "exporting.md").read_text()
    table = page.partition("| Kind | Functions |")[2].partition("\n\n")[0]
    listed = {operator.attrgetter(name)(np) for name in re.findall(r"`([a-z][\w.]*)`", table)}
    module_of(abs)  # the first export registers them
    assert listed == {key for key in HANDLERS if not isinstance(key, tuple)} - {operator.getitem}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sorting_tells_the_extremes_apart(dtype):
    limits = np.finfo(dtype)
    x = np.array([np.nan, np.inf, limits.max, 0.0, -0.0, 0.0, -np.nan, limits.min, -np.inf, -1], dtype)
    assert module_of(np.argsort, TensorSpec([None], dtype)).run([x]).tolist() == [
        8,
        7,
        9,
        3,
        4,
        5,
        2,
        1,
        0,
        6,
    ]


@pytest.mark.parametrize(
    ("dtype", "least", "greatest"), [("int8", -128, 127), ("uint32", 0, 2**32 - 1), ("bool", False, True)]
)
def test_the_extremes_of_nothing_are_the_dtypes(dtype, least, greatest):
    module = module_of(lambda x: (x.max(), x.min()), TensorSpec([None], dtype))
    assert module.run([[]]) == (least, greatest)
