"""What cannot be traced is refused at the user's line, with what to write."""

import numpy as np
import pytest

import savedmodel
from savedmodel import TensorSpec, TracingError, Variable, cond, while_loop
from savedmodel.errors import DeclarationError
from tests.savedmodel.tracing.expressions import module_of

TABLE = np.zeros((5, 3))
WEIGHTS = Variable(np.zeros(3, np.float32))
COUNT = Variable(np.int32(0))


def _leak(x):
    kept = []
    return cond(x[0, 0] > 0, lambda: kept.append(x + 1), lambda: None) or kept[0] * 2


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x.sum() > 0 else -x, "savedmodel.cond"),
        (lambda x: x if WEIGHTS[0] else -x, "savedmodel.cond"),
        (lambda x: x if COUNT else -x, "savedmodel.cond"),
        (lambda x: max(x[0, 0], 1), "np.maximum"),
        (lambda x: float(x[0, 0]), "astype"),
        (lambda x: list(range(x.shape[0])), "savedmodel.while_loop"),
        (lambda x: len(x), r"x.shape\[0\]"),
        (lambda x: np.zeros(x.shape), "like=x"),
        (lambda x: np.zeros(x.shape[0]), "like=x"),
        (lambda x: np.arange(x.shape[0]), "like=x"),
        (lambda x: TABLE[x.argmax(1)], "savedmodel.constant"),
        (lambda x: np.array([x, x]), "np.stack"),
        (lambda x: np.asarray(WEIGHTS), "cannot become a NumPy array"),
        (lambda x: WEIGHTS.numpy(), "Use the variable itself"),
        (lambda x: np.linalg.svd(x), "numpy.linalg.svd cannot be traced"),
        (lambda x: np.gcd(x, x), "numpy.gcd cannot be traced"),
        (lambda x: np.add.at(x, 0, 1), "numpy.add.at cannot be traced"),
        (lambda x: x.sum(where=True), "unexpected keyword argument 'where'"),
        (lambda x: x.reshape(-1, order="F"), "unexpected keyword argument 'order'"),
        (lambda x: x.fill(1), "has no 'fill'"),
        (lambda x: np.add(x, 1, out=TABLE), "a = a \\+ b"),
        (lambda x: x.__setitem__(0, 1), "np.where"),
        (lambda x: x + np.zeros(4), r"\(None, 3\) and \(4,\) cannot be broadcast"),
        (lambda x: x @ TABLE, "cannot be multiplied"),
        (lambda x: x.sum(2), "axis 2 is out of bounds"),
        (lambda x: x[0].reshape(2, -1), "cannot be reshaped"),
        (lambda x: np.concatenate([x, x[:, :2]]), "cannot be joined"),
        (lambda x: x.squeeze(), "Name the axis"),
        (lambda x: x[:, 3], "index 3 is out of bounds"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[x], "is no index"),
        (lambda x: x & x, "astype"),
        (lambda x: x.astype("int8") + 1000, "out of bounds for int8"),
        (lambda x: np.einsum("ab,bc", x), "no einsum equation"),
        (lambda x: x + object(), "is no tensor"),
        (lambda x: cond(x > 0, lambda: x, lambda: x), "np.any"),
        (lambda x: cond(x.any(), lambda: x, lambda: (x, x)), "one structure"),
        (lambda x: cond(x.any(), lambda: x, lambda: x > 0), "astype"),
        (lambda x: while_loop(np.any, lambda x: x + TABLE[0], x), r"turns float32\[\?, 3\] into float64"),
        (lambda x: while_loop(lambda a, b: a.any(), lambda a, b: a, (x, x)), "structure of its state"),
        (lambda x: WEIGHTS.assign(x), "cannot be assigned"),
        (lambda x: COUNT.assign_add(x[0, 0]), "astype"),
        (lambda x: x.take([9], mode="clamp"), "'wrap' or 'clip'"),
        (lambda x: np.zeros_like(savedmodel.constant(["a"])), "strings and numbers"),
        (lambda x: Mistakes.rebinds(MISTAKES, y=x), "missing 'x'; unexpected 'y'"),
        (lambda x: Variable(np.zeros(2)), "__init__"),
    ],
)
def test_the_error_names_the_line_and_the_remedy(function, advice):
    with pytest.raises(TracingError, match=advice) as caught:
        module_of(function, TensorSpec([None, 3])).run([TABLE])
    assert caught.value.path == f"{__file__}:{function.__code__.co_firstlineno}"
    assert "lambda x:" in str(caught.value)


def test_a_tensor_cannot_leave_its_branch_or_its_method():
    with pytest.raises(TracingError, match="whose tracing has ended"):
        module_of(_leak, TensorSpec([None, 3])).run([TABLE])
    kept = []
    module_of(kept.append, TensorSpec([])).run([1])
    with pytest.raises(TracingError, match="whose tracing has ended"):
        kept[0] + 1


class Mistakes(savedmodel.Module):
    def __init__(self):
        self.weight = Variable(np.float32(1))
        self.layers = [{"bias": Variable(np.float32(2))}]

    @savedmodel.export(TensorSpec([]))
    def rebinds_an_item(self, x):
        self.layers[0]["bias"] = self.layers[0]["bias"] + x

    @savedmodel.export(TensorSpec([]))
    def rebinds_a_container(self, x):
        self.layers = [{"bias": each["bias"] + x} for each in self.layers]

    @savedmodel.export(TensorSpec([]))
    def rebinds(self, x):
        self.weight = self.weight + x

    @savedmodel.export(TensorSpec([]))
    def recurses(self, x):
        return self.recurses(x)

    @savedmodel.export(TensorSpec([2]))
    def miscalls(self, x):
        return self.rebinds(x)

    @savedmodel.export()
    def returns_junk(self):
        return {"a": object()}


MISTAKES = Mistakes()


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("rebinds", r"self.weight.assign\("),
        ("rebinds_an_item", r"test_errors.py.*'layers.0.bias' itself.*assign"),
        ("rebinds_a_container", r"test_errors.py.*'layers.0.bias' itself.*assign"),
        ("recurses", "calls itself"),
        ("miscalls", r"expected float32\[\], got float32\[2\]"),
        ("returns_junk", r"test_errors.py.*returns_junk.*is no tensor"),
    ],
)
def test_mistakes_in_a_module(name, advice):
    module = Mistakes()
    with pytest.raises(TracingError, match=advice):
        module.functions[name].outputs  # noqa: B018
    assert {key: each.numpy() for key, each in module.variables.items()} == {"weight": 1, "layers.0.bias": 2}


@pytest.mark.parametrize(
    ("specs", "method", "advice"),
    [
        ([], lambda self, x: x, "one spec for each"),
        ([TensorSpec([])], lambda self, *xs: xs, "plain positional"),
        ([{"x": "float32"}], lambda self, x: x, "TensorSpec"),
        ([lambda self: 1], None, r"export\(\)"),
    ],
)
def test_a_declaration_that_cannot_work_fails_at_once(specs, method, advice):
    with pytest.raises(DeclarationError, match=advice):
        savedmodel.export(*specs)(method)
