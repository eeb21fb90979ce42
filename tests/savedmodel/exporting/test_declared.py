"""Declared modules, saved, and then run here and by both of TensorFlow's loaders."""

import json
import random

import numpy as np
import pytest

import savedmodel
from savedmodel import Module, TensorSpec, Variable
from savedmodel.values import nest
from tests.savedmodel import in_tensorflow
from tests.savedmodel.declared_models import EXAMPLES
from tests.savedmodel.in_tensorflow import assert_same, run_here


def as_numpy(example):
    module, name, calls = EXAMPLES[example]()
    return [module.functions[name].python_function(*args) for args in calls]


def saved(example, path):
    """The function's name, and its calls with nested arguments and with a signature's."""
    module, name, calls = EXAMPLES[example]()
    savedmodel.save(module, path)
    keys = list(module.signatures[name].traces[0].kwargs)
    return name, calls, [(name, dict(zip(keys, nest.flatten(args).values(), strict=True))) for args in calls]


@pytest.mark.parametrize("example", EXAMPLES)
def test_saved_and_loaded_it_equals_plain_numpy(example, tmp_path):
    name, calls, flat_calls = saved(example, tmp_path)
    function, expected = savedmodel.load(tmp_path).functions[name], as_numpy(example)
    assert_same([function(*args) for args in calls], expected)
    assert_same(run_here(savedmodel.load(tmp_path), flat_calls), expected)
    for module in (EXAMPLES[example]()[0], savedmodel.load(tmp_path)):
        assert_same(run_here(savedmodel.freeze(module), flat_calls), expected)


@pytest.mark.parametrize("example", EXAMPLES)
def test_both_of_tensorflows_loaders_equal_plain_numpy(example, tmp_path, oracle):
    name, calls, flat_calls = saved(example, tmp_path / "model")
    expected = as_numpy(example)
    assert_same(
        oracle(in_tensorflow.run_functions, tmp_path / "model", [(name, args) for args in calls]), expected
    )
    savedmodel.save(savedmodel.freeze(EXAMPLES[example]()[0]), tmp_path / "frozen")
    for run in (in_tensorflow.run_signatures, in_tensorflow.run_session):
        for path in ("model", "frozen"):
            assert_same(oracle(run, tmp_path / path, flat_calls), expected)


def test_names_and_structure_survive(tmp_path):
    ranker = EXAMPLES["ranker"]()[0]
    savedmodel.save(ranker, tmp_path)
    loaded = savedmodel.load(tmp_path)
    assert list(loaded.variables) == list(ranker.variables) == ["table", "calls", "head.bias"]
    assert loaded.variables["table"].handle.name == "rank__table"
    assert loaded.variables["head.bias"].index_path == ("head", "bias")
    score = loaded.functions["score"]
    assert (score.inputs, score.outputs) == (ranker.score.inputs, ranker.score.outputs)
    assert score.writes == {loaded.variables["calls"]}
    assert list(savedmodel.freeze(loaded).variables) == ["calls"]


class Awkward(Module):
    """Odd names, a default, no results, no arguments, strings, and one method in two submodules."""

    class Counter(Module):
        def __init__(self, start):
            self.total = Variable(np.float32(start), container=f"c{start}", shared_name="total count")

        @savedmodel.export(TensorSpec([]))
        def add(self, amount=1.0):
            self.total.assign_add(amount)

        @savedmodel.export()
        def get(self):
            return self.total + 0

    def __init__(self):
        self.counters = [self.Counter(0), self.Counter(10)]
        self.words = {"a/b.c": Variable(["x", "é\0"])}

    @savedmodel.export(
        {"Row Id": TensorSpec([], "int32"), "a": TensorSpec([], "int32")}, names=["serving_default", "word"]
    )
    def look_up(self, Where):
        return [self.words["a/b.c"][Where["Row Id"] - Where["a"]]]


AWKWARD_CALLS = [
    ("counters.1.add", {"amount": np.float32(2)}),
    ("counters.1.get", {}),
    ("counters.0.get", {}),
    ("serving_default", {"Row Id": np.int32(3), "a": np.int32(2)}),
]
AWKWARD_RESULTS = [
    {"done": True},
    {"output_0": np.float32(12)},
    {"output_0": np.float32(0)},
    {"output_0": "é\0".encode()},
]


def test_an_awkward_module(tmp_path):
    savedmodel.save(Awkward(), tmp_path)
    loaded = savedmodel.load(tmp_path)
    assert_same(run_here(loaded, AWKWARD_CALLS), AWKWARD_RESULTS)
    assert loaded.functions["counters.0.add"]() is None
    assert loaded.functions["word"] is loaded.functions["serving_default"]
    assert loaded.variables["counters.0.total"].numpy() == 1


def test_an_awkward_module_in_tensorflow(tmp_path, oracle):
    savedmodel.save(Awkward(), tmp_path)
    for run in (in_tensorflow.run_signatures, in_tensorflow.run_session):
        assert_same(oracle(run, tmp_path, AWKWARD_CALLS), AWKWARD_RESULTS)
    calls = [("counters.1.add", ()), ("counters.1.get", ())]
    assert oracle(in_tensorflow.run_functions, tmp_path, calls) == [None, 11]


def random_structure(chooser, leaf, depth=0):
    kind = chooser.choice(["leaf"] * (1 + depth) + (["list", "tuple", "dict", "dict"] if depth < 3 else []))
    if kind == "leaf":
        return leaf()
    items = [
        random_structure(chooser, leaf, depth + 1) if chooser.random() < 0.9 else None
        for _ in range(chooser.randrange(4))
    ]
    if kind == "dict":
        return dict(
            zip(chooser.sample(["a", "B", "b", "10", "9", "x y", "_z"], len(items)), items, strict=True)
        )
    return items if kind == "list" else tuple(items)


def random_module(seed):
    chooser, made = random.Random(seed), []

    def variable():
        if not made or chooser.random() < 0.7:
            made.append(Variable(np.float32(len(made))))
        return chooser.choice(made)

    specs = [
        random_structure(
            chooser, lambda: TensorSpec([None] * chooser.randrange(3), chooser.choice(["float32", "int64"]))
        )
        for _ in range(2)
    ]
    layout = random_structure(chooser, lambda: chooser.randrange(100))

    class Random(Module):
        @savedmodel.export(*specs)
        def f(self, first, second):
            leaves = [self.own + 1, *nest.flatten((first, second)).values()]
            return nest.map_with_paths(lambda _, number: leaves[number % len(leaves)], layout)

    module = Random()
    module.own, module.tree, module.sub = variable(), random_structure(chooser, variable), Module()
    module.sub.tree = random_structure(chooser, variable)
    if chooser.random() < 0.3:
        module.sub.up = module
    return module


@pytest.mark.parametrize("seed", range(25))
def test_index_paths_and_exported_names_equal_the_importers(seed, tmp_path, oracle):
    module = random_module(seed)
    savedmodel.save(module, tmp_path)
    variables, functions = oracle(in_tensorflow.imported_interface, tmp_path)
    for ours in (module, savedmodel.load(tmp_path)):
        assert {each.exported_names for each in ours.variables.values()} == variables
        function = ours.functions["f"]
        inputs, outputs = functions[function.exported_names]
        assert [tuple(json.loads(path)) for path in inputs] == list(function.inputs)
        assert [tuple(json.loads(path)) for path in outputs] == list(function.outputs)
    assert oracle(in_tensorflow.verified_interface, module.to_mlir())[0] == variables


def test_a_variable_outside_the_module_or_without_a_value_is_refused(tmp_path):
    outside = Variable(1.0, shared_name="outside")

    class Leaky(Module):
        @savedmodel.export()
        def f(self):
            return outside + 1

    with pytest.raises(savedmodel.DeclarationError, match="'outside'.*not in the module"):
        savedmodel.save(Leaky(), tmp_path / "model")
    empty = Module()
    empty.table = Variable(shape=[2], dtype="int32")
    with pytest.raises(savedmodel.VariableNotFoundError, match="'table'"):
        savedmodel.save(empty, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_the_graphs_name_is_no_destination(tmp_path):
    with pytest.raises(savedmodel.UnsupportedError, match="without this file name"):
        savedmodel.save(savedmodel.Module(), tmp_path / "saved_model.pb")
    assert not list(tmp_path.iterdir())
