"""An input of another shape than the declared one gives the same values, or an error."""

import numpy as np
import pytest

import savedmodel
from savedmodel import TensorSpec
from savedmodel.service.inference.signatures import Invocation, Signatures


class Shaped(savedmodel.Module):
    @savedmodel.export(TensorSpec([None, 2]), TensorSpec([], "bool"))
    def branch(self, x, training):
        return savedmodel.cond(training, lambda: x * 0, lambda: x * 3)

    @savedmodel.export(TensorSpec([None, 2]), TensorSpec([]))
    def scale(self, x, factor):
        return x * factor

    @savedmodel.export(TensorSpec([None, 1]), TensorSpec([None, 1]))
    def add(self, x, y):
        return x + y

    @savedmodel.export(TensorSpec([None, 2]))
    def row_sums(self, x):
        return x.sum(axis=1)

    @savedmodel.export(TensorSpec([]))
    def twice(self, x):
        return x * 2


@pytest.fixture(scope="module")
def signatures(tmp_path_factory):
    path = tmp_path_factory.mktemp("shaped") / "model"
    savedmodel.save(Shaped(), path)
    return Signatures(savedmodel.load(path).signatures)


def run(signatures, name, inputs):
    signature = signatures.find(name)
    arrays = {key: np.array(value, signature.inputs[key].dtype) for key, value in inputs.items()}
    [output] = Invocation(signature, arrays).run(None).values()
    return output.tolist()


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("branch", {"x": [[1, 2]], "training": [False]}, [[3, 6]]),
        ("branch", {"x": [[1, 2], [3, 4]], "training": [False, False]}, [[3, 6], [9, 12]]),
        ("branch", {"x": [[1, 2]], "training": [[True]]}, [[0, 0]]),
        ("scale", {"x": [[1, 2]] * 3, "factor": [2, 2, 2]}, [[2, 4]] * 3),
        ("scale", {"x": [[1, 2], [3, 4]], "factor": [[1], [2]]}, [[1, 2], [6, 8]]),
        ("add", {"x": [1, 2], "y": [[10], [20]]}, [[11], [22]]),
        ("add", {"x": [1, 2], "y": [10, 20]}, [11, 22]),
        ("row_sums", {"x": [[[1, 2]], [[3, 4]]]}, [3, 7]),
        ("twice", {"x": [1]}, [2]),
        ("twice", {"x": [1, 2, 3]}, [2, 4, 6]),
    ],
)
def test_a_relaxed_shape_gives_the_declared_ones_values(signatures, name, inputs, expected):
    assert run(signatures, name, inputs) == expected


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("branch", {"x": [[1, 2], [3, 4]], "training": [False, True]}),
        ("branch", {"x": [[1, 2]], "training": []}),
        ("scale", {"x": [[1, 2], [3, 4]], "factor": [2, 3]}),
    ],
)
def test_a_scalar_takes_one_value(signatures, name, inputs):
    with pytest.raises(savedmodel.InputError, match="is a scalar"):
        run(signatures, name, inputs)


def test_any_other_shape_is_refused_or_left_to_the_ops(signatures):
    assert run(signatures, "row_sums", {"x": [[1, 2, 3]]}) == [6]
    with pytest.raises(savedmodel.InputError, match="must be"):
        run(signatures, "branch", {"x": [1, 2, 3], "training": False})
