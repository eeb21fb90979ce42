"""Declaring modules: how variables are found, named and shared."""

import copy
import operator
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import restore
import restore.testing
import savedmodel
from savedmodel import Module, TensorSpec, Variable
from savedmodel.values import nest
from savedmodel.values.object_graph import escape, unescape
from tests.savedmodel import declared_models, graphs


def module(**attributes):
    made = Module()
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def test_variables_are_found_breadth_first_through_every_container():
    deep = module(w=Variable(1))
    root = module(
        layers=[deep, "no variable", (Variable(2),)],
        named={"b": Variable(3), "B": Variable(4)},
        top=Variable(5),
    )
    root.vocabulary = {1: "one"}
    assert list(root.variables) == ["top", "named.B", "named.b", "layers.0.w", "layers.2.0"]
    assert root.variables["layers", 2, 0].index_path == ("layers", 2, 0)
    assert root.variables["layers.0.w"].checkpoint_key == "layers/0/w/.ATTRIBUTES/VARIABLE_VALUE"
    root.layers.append(Variable(6))
    assert root.variables["layers.3"].numpy() == 6


def test_a_variable_knows_its_path_before_its_module_is_asked():
    outer = module(inner=module(items=[Variable(1)]))
    assert outer.inner.items[0].index_path == ("inner", "items", 0)
    assert Variable(1).index_path == ()


def test_aliases_are_one_variable_and_cycles_are_fine():
    shared = Variable(1.0)
    root = module(sub=module(tied=shared), weight=shared)
    root.sub.up, root.sub.itself = root, root.sub
    assert list(root.variables) == ["weight"]
    assert root.variables["sub.up.sub.itself.tied"] is shared
    assert shared.exported_names == ("weight", "sub.tied", "sub.up.weight")
    assert "sub.tied" in root.variables and "sub" not in root.variables


def test_a_variable_declared_by_shape_takes_no_memory_and_says_that_it_has_no_value():
    tracemalloc.start()
    root = module(table=Variable(shape=(501_000, 128), dtype="bfloat16"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert (root.table.shape, root.table.dtype.name) == ((501_000, 128), "bfloat16")
    with pytest.raises(savedmodel.VariableNotFoundError, match="'table' has no value"):
        root.table.numpy()


def test_a_function_may_assign_a_variable_that_has_no_value_but_not_read_it():
    class Cache(Module):
        def __init__(self):
            self.last = Variable(shape=[2], dtype="float32")

        @savedmodel.export(TensorSpec([2]))
        def put(self, x):
            self.last.assign(x)
            return self.last + 1

        @savedmodel.export()
        def get(self):
            return self.last + 0

    cache = Cache()
    with pytest.raises(savedmodel.VariableNotFoundError, match="'last'"):
        cache.get()
    assert [cache.put([1, 2]).tolist(), cache.get().tolist()] == [[2, 3], [1, 2]]


def test_assignments_copy_and_are_checked():
    given = np.float32([1, 2])
    root = module(v=Variable(given), count=Variable(np.uint8(5)))
    given += 1
    before = root.v.numpy()
    root.v.assign_add(1), root.v.assign_sub([0.5, 0.5]), root.count.assign_sub(2)
    assert (before.tolist(), root.v.numpy().tolist(), root.count.numpy()) == ([1, 2], [1.5, 2.5], 3)
    assert not before.flags.writeable
    for wrong in (np.zeros(3, np.float32), np.zeros(2, np.float64)):
        with pytest.raises(savedmodel.MismatchError, match="variable 'v'"):
            root.v.assign(wrong)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({}, savedmodel.DeclarationError),
        ({"shape": [2]}, savedmodel.DeclarationError),
        ({"shape": 2, "dtype": "int32"}, savedmodel.DeclarationError),
        ({"value": [[1], [2, 3]]}, savedmodel.MismatchError),
        ({"value": [1, 2], "shape": [3]}, savedmodel.MismatchError),
        ({"value": 0.5, "dtype": "int32"}, savedmodel.MismatchError),
        ({"shape": [None], "dtype": "int32"}, savedmodel.MismatchError),
    ],
)
def test_a_variable_that_cannot_be(arguments, error):
    with pytest.raises(error):
        Variable(**arguments)


def test_one_name_in_one_registry_is_one_variable():
    registry = restore.Registry()
    first = Variable(np.float32(1), shared_name="w", registry=registry)
    second = Variable(np.float32(2), container="localhost", shared_name="w", registry=registry)
    private = Variable(np.float32(3), shared_name="w")
    second.assign_add(10)
    assert [each.numpy() for each in (first, second, private)] == [11, 11, 3]
    assert registry.read(("", "w")).result() == 11
    both = module(a=first, b=second)
    assert list(both.variables) == ["a"] and first.exported_names == ("a", "b")
    with pytest.raises(savedmodel.MismatchError):
        Variable(np.float64(1), shared_name="w", registry=registry)
    with pytest.raises(savedmodel.DeclarationError, match="'a' and 'b' both claim the shared name 'w'"):
        len(module(a=first, b=private).variables)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: module(variables=[]), "Module's own names"),
        (lambda: module(x={"a.b": Variable(1), "a": {"b": Variable(2)}}), "exported name 'x.a.b'"),
        (lambda: module(x={1: Variable(1)}), "string keys"),
        (lambda: module(x={Variable(1)}), "a set has no order"),
        (lambda: type("Shared", (Module,), {"w": Variable(1)})(), "'w' belongs to the class Shared"),
    ],
)
def test_a_module_that_cannot_be(make, message):
    with pytest.raises(savedmodel.DeclarationError, match=message):
        len(make().variables)


def test_nesting_has_a_limit():
    nested = Variable(1)
    for _ in range(300):
        nested = [nested]
    with pytest.raises(savedmodel.LimitError, match="200"):
        len(module(x=nested).variables)
    with pytest.raises(savedmodel.LimitError, match="200"):
        nest.flatten(nested)


def test_a_deep_copy_has_variables_and_functions_of_its_own():
    ranker, _, calls = declared_models.ranker()
    ranker.score(*calls[0])
    twin = copy.deepcopy(ranker)
    twin.score(*calls[0])
    assert (ranker.calls.numpy(), twin.calls.numpy()) == (1, 2)


class Counter(Module):
    def __init__(self):
        self.count = Variable(np.int64(0))
        self.alias = self.add

    @savedmodel.export(TensorSpec([], "int64"))
    def add(self, step):
        self.count += step
        return self.count


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_a_method_belongs_to_a_copy_of_its_module(duplicate):
    counter = Counter()
    assert counter.add(1) == 1 and counter.add.inputs
    twin = duplicate(counter)
    assert twin.alias is twin.add and twin.alias(10) == 11
    assert duplicate(counter.add)(5) == 6
    rehearsal = duplicate(counter.add.with_options(discard_writes=True))
    assert (rehearsal(1), rehearsal(1), counter.count.numpy()) == (2, 2, 1)


def test_a_pickle_holds_the_restored_values_and_nothing_else_of_the_restore():
    root = module(small=Variable(np.float32([0])), large=Variable(shape=[100_000], dtype="float32"))
    with restore.testing.held({"small": np.float32([7]), "large": np.ones(100_000, np.float32)}) as source:
        root.restore(source)
        source.release("small")
        data = pickle.dumps(root.small)
        source.release()
        assert pickled(root).large.numpy().sum() == 100_000
    value = pickle.loads(data).numpy()
    assert len(data) < 5000 and value.tolist() == [7] and not value.flags.writeable


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_loaded_module_says_that_it_cannot_be_copied(tmp_path, duplicate):
    loaded = graphs.scorer().load(tmp_path)
    for each in (loaded, module(base=loaded), loaded.signatures["shift"]):
        with pytest.raises(savedmodel.UnsupportedError, match="cannot be copied or pickled"):
            duplicate(each)


def test_options_add_up():
    counter = Counter()
    rehearsal = counter.add.with_options(discard_writes=True).with_options(deadline=float("inf"))
    assert (rehearsal(1), counter.count.numpy()) == (1, 0)
    assert (rehearsal.with_options(discard_writes=False)(2), counter.count.numpy()) == (2, 2)


def test_an_override_can_call_its_base_by_name():
    class Double(Counter):
        @savedmodel.export(TensorSpec([], "int64"))
        def add(self, step):
            return Counter.add(self, 2 * step)

    assert Double().add(3) == 6


def test_only_a_module_can_export():
    class Plain:
        @savedmodel.export()
        def one(self):
            return 1

    with pytest.raises(savedmodel.DeclarationError, match="Plain .* must derive from savedmodel.Module"):
        Plain().one()


@pytest.mark.parametrize(
    "name",
    [
        "iadd",
        "isub",
        "imul",
        "ifloordiv",
        "imod",
        "ipow",
        "imatmul",
        "iand",
        "ior",
        "ixor",
        "ilshift",
        "irshift",
    ],
)
def test_augmented_assignment_changes_the_variable_and_does_not_replace_it(name):
    update, first, other = getattr(operator, name), np.int64([[7, 12], [9, 5]]), np.int64([[2, 3], [1, 2]])
    variable = Variable(first)
    assert update(variable, other) is variable
    assert variable.numpy().tolist() == update(first, other).tolist()


def test_a_loaded_module_lends_its_variables_to_a_declared_one(tmp_path):
    loaded = graphs.scorer().load(tmp_path / "model")
    outer = module(base=loaded, twin=savedmodel.load(tmp_path / "model"))
    assert outer.variables["base.bias"] is loaded.variables["bias"]
    savedmodel.save(outer, tmp_path / "outer")
    assert savedmodel.load(tmp_path / "outer").variables["twin.bias/Adam"].numpy().tolist() == [7, 8]
    with pytest.raises(savedmodel.DeclarationError, match="cannot gain 'extra'"):
        loaded.extra = Variable(1)


def test_signature_keys():
    spec = TensorSpec([], "int32")

    class Keys(Module):
        @savedmodel.export(spec, {"a": {"id": spec}, "b": {"id": spec}, "only": spec}, [spec, spec])
        def f(self, z, tree, pair):
            return z, {"top": tree["a"]["id"], "more": [tree["b"]["id"] + tree["only"], pair[0] - pair[1]]}

    signatures = Keys().signatures
    assert list(signatures) == ["f", "serving_default"]
    results = signatures["serving_default"](z=1, tree_a_id=2, tree_b_id=3, only=4, pair_0=5, pair_1=7)
    assert results == {"output_0": 1, "1_more_0": 7, "1_more_1": -2, "top": 2}


@given(st.lists(st.text("a./S", min_size=1, max_size=5), max_size=3))
def test_checkpoint_keys_escape_any_label(path):
    assert unescape(escape(path)) == path
