"""Runs one op here or in TensorFlow, from the same description."""

import inspect
from typing import NamedTuple

import numpy as np

from formats.dtypes import as_dtype, as_tensor, is_floating
from savedmodel.ops import OPS

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "complex64": 2e-5}


class Case(NamedTuple):
    op: str
    inputs: tuple  # one for each of the op's arguments; a tuple where the argument is a list
    attributes: dict
    fails: bool = False

    def __str__(self):
        inputs = [
            str(x.tolist())[:60] if x.size < 7 else f"{x.dtype}{list(x.shape)}" for x in flatten(self.inputs)
        ]
        return f"{self.op}({inputs}, {self.attributes})"


def tensor(value):
    """Python numbers become 32-bit, as in TensorFlow. The result is read-only."""
    if isinstance(value, tuple):
        return tuple(map(tensor, value))
    array = as_tensor(value)
    if not isinstance(value, np.ndarray | np.generic) and array.dtype.kind in "if":
        array = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int32)
    array = array.view()
    array.flags.writeable = False
    return array


def case(op, *inputs, **attributes):
    return Case(op, tensor(inputs), attributes)


def failing(op, *inputs, **attributes):
    return Case(op, tensor(inputs), attributes, fails=True)


def sample(*shape, dtype="float32", low=-3, high=3):
    random = np.random.default_rng([*shape, abs(int(low * 10)), abs(int(high * 10))])
    dtype = as_dtype(dtype)
    if dtype.kind == "O":
        return tensor(np.asarray(random.integers(100, size=shape)).astype(str))
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(random.integers(max(low, 0) if dtype.kind == "u" else low, high + 1, shape), dtype)
    values = random.uniform(low, high, shape)
    return np.asarray(values + 1j * random.uniform(low, high, shape) if dtype.kind == "c" else values).astype(
        dtype
    )


def flatten(inputs):
    return [leaf for each in inputs for leaf in (each if type(each) is tuple else [each])]


def run(op, *inputs, **attributes):
    """Our results, as a list."""
    row, inputs = OPS[op], flatten(inputs)
    taken = inspect.signature(row.bind).parameters
    inferred = {name: inputs[0].dtype for name in ("T", "SrcT") if name in taken}
    kernel = row.bind(**{k: v for k, v in attributes.items() if k not in row.ignores} | inferred)
    with np.errstate(all="ignore"):
        results = kernel(*inputs)
    return list(results) if row.plural else [results]


def run_in_tensorflow(op, *inputs, **attributes):
    import tensorflow as tf

    def convert(value):
        return list(map(convert, value)) if type(value) is tuple else tf.convert_to_tensor(value)

    function = getattr(tf.raw_ops, op)
    taken = inspect.signature(function).parameters
    attributes = {{"squeeze_dims": "axis"}.get(name, name): value for name, value in attributes.items()}
    arguments = dict(zip(taken, map(convert, inputs), strict=False))
    results = function(**arguments, **{name: value for name, value in attributes.items() if name in taken})
    return [
        each if each.dtype == tf.variant else np.asarray(each.numpy(), each.dtype.as_numpy_dtype)
        for each in ([] if results is None else tf.nest.flatten(results))
    ]


def assert_same(actual, expected, note=""):
    assert isinstance(actual, np.ndarray | np.generic), f"{note}: a {type(actual)}"
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{note}: {actual!r} != {expected!r}"
    )
    if is_floating(expected.dtype) or expected.dtype.kind == "c":
        tolerance = TOLERANCES.get(expected.dtype.name, 1e-11)
        wide = np.result_type(np.float64, expected.dtype if expected.dtype.kind == "c" else np.float64)
        actual, expected = actual.astype(wide), expected.astype(wide)
        sizes = np.abs(expected[np.isfinite(expected)]).clip(max=30)
        scale = sizes.mean() if sizes.size else 0
        np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, err_msg=note)
    else:
        assert actual.tolist() == expected.tolist(), f"{note}: {actual!r} != {expected!r}"
