"""Exported methods with variables, calls, branches and loops."""

import numpy as np
import pytest

import savedmodel
from formats.dtypes import as_dtype
from savedmodel import TensorSpec, Variable
from savedmodel.errors import ExecutionError, InputError
from savedmodel.values import nest
from tests.savedmodel import declared_models
from tests.savedmodel.ops.harness import assert_same
from tests.savedmodel.tracing.expressions import module_of

SCALAR, VECTOR = TensorSpec([], "int32"), TensorSpec([None])


class Ledger(savedmodel.Module):
    """Reads and writes in orders that only control edges keep."""

    def __init__(self):
        self.total = Variable(np.float32(1))
        self.log = Variable(np.zeros(2, np.float32))

    @savedmodel.export(SCALAR)
    def run(self, count):
        first = self.total * 1

        def inner(j):
            self.total += 0.5
            return j + 1

        def outer(i, seen):
            savedmodel.while_loop(lambda j: j < i, inner, 0)
            savedmodel.cond(
                i % 2 == 1, lambda: self.log.assign_add([1, 2]), lambda: self.log.assign_sub([0, 1])
            )
            return i + 1, {"sum": seen["sum"] + self.total}

        _, seen = savedmodel.while_loop(lambda i, _: i < count, outer, (0, {"sum": np.float32(0)}))
        second = self.total * 1
        self.total.assign(2)
        self.total *= 3
        self.log /= 2
        return [first, seen["sum"], second, self.total * 1, self.log[::-1]]


EXAMPLES = declared_models.EXAMPLES | {
    "ledger": lambda: (Ledger(), "run", [(np.array(n, np.int32),) for n in (4, 0, 3)])
}


def plain_results(name):
    """Each call's leaves, and then the variables, from the undecorated method on NumPy."""
    module, key, calls = EXAMPLES[name]()
    results = [module.functions[key].python_function(*arguments) for arguments in calls]
    return [np.asarray(leaf) for leaf in nest.flatten(results).values()], module


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_traced_method_equals_plain_numpy(name):
    expected, plain = plain_results(name)
    module, key, calls = EXAMPLES[name]()
    results = nest.flatten([getattr(module, key)(*arguments) for arguments in calls])
    for pair in zip(results.values(), expected, strict=True):
        assert_same(*pair)
    for path, variable in module.variables.items():
        assert_same(variable.numpy(), plain.variables[path].numpy(), path)


def call_in_tensorflow(path, key, calls):
    import tensorflow as tf

    model = tf.saved_model.load(path)
    return [leaf.numpy() for each in calls for leaf in tf.nest.flatten(getattr(model, key)(*each))]


@pytest.mark.parametrize("name", EXAMPLES)
def test_tensorflow_keeps_the_order_of_reads_and_writes(oracle, tmp_path, name):
    module, key, calls = EXAMPLES[name]()
    savedmodel.save(module, tmp_path / "model")
    results = oracle(call_in_tensorflow, str(tmp_path / "model"), key, calls)
    for pair in zip(results, plain_results(name)[0], strict=True):
        assert_same(*pair)


def test_the_rankers_interface():
    ranker, _, _ = declared_models.ranker()
    score = ranker.functions["score"]
    assert score.inputs == {(0, "ids"): TensorSpec([None], "int32")}
    assert score.outputs == {("scores",): TensorSpec([None], "float32")}
    assert set(score.reads) == {ranker.table, ranker.head["bias"], ranker.calls}
    assert list(score.writes) == [ranker.calls]
    assert ranker.calls.numpy() == 0
    assert list(ranker.signatures["serving_default"](ids=[1])) == ["scores"]


def test_a_failed_call_changes_nothing():
    ranker, _, _ = declared_models.ranker()
    for ids in ([10], [-11]):
        with pytest.raises(ExecutionError, match=r"line_\d+/GatherV2"):
            ranker.score({"ids": ids})
    with pytest.raises(InputError, match="ids"):
        ranker.score({"ids": [0.5]})
    assert ranker.calls.numpy() == 0


def test_collatz_gives_the_known_answer():
    walked = declared_models.Collatz().walk(6)
    assert walked["path"].tolist() == [6, 3, 10, 5, 16, 8, 4, 2, 1]
    assert (walked["length"], walked["odd"], walked["peak"]) == (9, 2, 16)


class Scaler(savedmodel.Module):
    def __init__(self, factor):
        self.factor = Variable(np.float32(factor))
        self.traces = 0

    @savedmodel.export(TensorSpec([2]), TensorSpec([]), names=["scale", "serving_default"])
    def apply(self, x, offset=0.0):
        self.traces += 1
        return x * self.factor + offset


def test_each_instance_is_traced_once_and_reads_current_values():
    first, second = Scaler(2), Scaler(3)
    assert (first.apply([1, 2]).tolist(), second.apply(x=[1, 2], offset=1).tolist()) == ([2, 4], [4, 7])
    first.factor.assign(5)
    assert first.functions["scale"]([1, 2]).tolist() == [5, 10]
    assert first.signatures["serving_default"](x=[1, 2], offset=1)["output_0"].tolist() == [6, 11]
    assert first.traces == 1


def test_a_call_to_another_modules_method_checks_its_spec():
    class Outer(savedmodel.Module):
        def __init__(self):
            self.inner = Scaler(2)

        @savedmodel.export(VECTOR)
        def run(self, x):
            return self.inner.apply(x, offset=1)

    outer = Outer()
    assert outer.run([1, 2]).tolist() == [3, 5]
    assert list(outer.functions["run"].reads) == [outer.inner.factor]
    with pytest.raises(ExecutionError, match=r"expected shape \(2,\), found \(3,\)"):
        outer.run([1, 2, 3])


def test_a_variable_without_a_value_can_be_traced():
    module = Scaler(1)
    module.factor = Variable(shape=[2], dtype="float64")
    assert module.functions["scale"].outputs == {(): TensorSpec([2], "float64")}


def test_python_numbers_take_the_dtype_of_the_other_branch_or_of_the_loop():
    def function(x):
        total = savedmodel.while_loop(
            lambda i, _: i < x.shape[0], lambda i, total: (i + 1, total + x[i]), (0, 0)
        )[1]
        return total, savedmodel.cond(total > 0, lambda value: value, lambda _: 0, total)

    module = module_of(function, VECTOR)
    assert [spec.dtype for spec in module.functions["run"].outputs.values()] == ["float32"] * 2
    assert (module.run([[1, 2]]), module.run([[-1]]), module.run([[]])) == ((3, 3), (-1, 0), (0, 0))


def test_shapes_that_differ_become_unknown():
    def function(x):
        grown = savedmodel.while_loop(
            lambda a, b: a.shape[0] < 5, lambda a, b: (b, np.tile(b, (2, 1))), (x, x)
        )
        return grown, savedmodel.cond(x[0, 0] > 0, lambda: x, lambda: x[:, :1])

    module = module_of(function, TensorSpec([1, 3]))
    assert [spec.shape for spec in module.functions["run"].outputs.values()] == [
        (None, 3),
        (None, 3),
        (1, None),
    ]
    assert [leaf.shape for leaf in nest.flatten(module.run([np.zeros((1, 3))])).values()] == [
        (8, 3),
        (16, 3),
        (1, 1),
    ]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "uint8", "uint64", "complex64"])
def test_a_scalar_updates_a_variable_of_any_dtype(dtype):
    variable = Variable(np.array([3, 4]).astype(as_dtype(dtype)))

    def update(amount):
        variable.assign_add(amount)
        variable.assign_sub(1)
        return variable

    assert module_of(update, TensorSpec([], dtype)).run([5]).tolist() == variable.numpy().tolist() == [7, 8]


def test_a_short_mask_is_an_error_as_in_numpy():
    with pytest.raises(ExecutionError):
        module_of(lambda x, y: x[y > 0], VECTOR, VECTOR).run([[1, 2, 3], [1, 1]])


def test_outside_a_trace_a_variable_acts_as_its_array():
    variable = Variable(np.float32([[1, 2], [3, 4]]))
    assert (variable.T @ variable[0] + 1).tolist() == [8, 11]
    assert np.concatenate([variable, variable]).sum() == 4 * variable.astype("int32").reshape(-1)[1:3].sum()
    assert (variable == 2).tolist() == [[False, True], [False, False]]
    assert variable not in [Variable(shape=[2, 2], dtype="float32")]
