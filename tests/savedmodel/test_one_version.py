"""Whatever sees a module sees one version of it, and one module never harms another."""

import asyncio
import copy
import gc
import pickle
import threading

import numpy as np
import pytest

import formats
import restore
import savedmodel
from restore.interface import STORE
from tests import descriptors
from tests.savedmodel.graphs import INT64, Model

PATIENCE = 60


class Swapper:
    """An attribute that swaps its module when it is copied or pickled, between two variables."""

    def __init__(self, swap):
        self.swap = swap

    def __reduce__(self):
        self.swap()
        return int, ()


class Holder(savedmodel.Module):
    def __init__(self, **members):
        for name, member in members.items():
            setattr(self, name, member)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_never_straddles_a_swap(tmp_path, clone):
    formats.write(tmp_path / "new", {"first": 2, "inner.second": 2})
    swapper = Swapper(lambda: module.restore(tmp_path / "new", if_exists="swap").result())
    module = Holder(
        first=savedmodel.Variable(1), between=swapper, inner=Holder(second=savedmodel.Variable(1))
    )
    copied = clone(module)
    assert [int(each) for each in module.variables.values()] == [2, 2]
    assert [int(each) for each in copied.variables.values()] == [1, 1]
    copied.first.assign(5)
    assert module.first.numpy() == 2


def test_a_shallow_copy_shares_the_variables():
    module = Holder(w=savedmodel.Variable(1))
    assert copy.copy(module).w is module.w


def test_restoring_takes_one_snapshot(tmp_path, monkeypatch):
    formats.write(tmp_path / "new", {"a": 2, "b": 2})
    module, snapshot = Holder(a=savedmodel.Variable(1), b=savedmodel.Variable(1)), STORE.snapshot

    def then_swap(cells):
        futures = snapshot(cells)
        monkeypatch.undo()
        module.restore(tmp_path / "new", if_exists="swap").result()
        return futures

    monkeypatch.setattr(STORE, "snapshot", then_swap)
    assert list(module.restoring.result().values()) == [1, 1] and module.a.numpy() == 2


def with_a_table():
    model = Model()
    model.variable("v", np.int64(0))
    table = model.add("table", "MutableHashTableV2", key_dtype=INT64, value_dtype=INT64)
    model.tensors |= {"t-keys": np.arange(3), "t-values": np.zeros(3, np.int64)}
    keys, values = model.restore("keys", "t-keys", INT64), model.restore("values", "t-values", INT64)
    model.add("import", "LookupTableImportV2", table, keys, values)
    model.node("save/all").input.append("^import")
    words, numbers = model.input("words", INT64), model.input("numbers", INT64)
    model.add("put", "LookupTableInsertV2", table, words, numbers)
    model.signature(
        "put", [words, numbers], INT64, size=model.add("size", "LookupTableSizeV2", table, "^put")
    )
    found = model.add("get", "LookupTableFindV2", table, words, model.const("no", np.int64(-1)))
    model.signature("get", [words], INT64, table=found, v=model.read("v", dtype=INT64))
    return model


def test_an_insert_that_is_under_way_does_not_undo_a_swap(tmp_path, monkeypatch):
    model = with_a_table().load(tmp_path / "model")
    formats.write(tmp_path / "new", {"v": np.int64(7), "t-keys": np.arange(3), "t-values": np.full(3, 7)})
    transaction, swaps = STORE.transaction, []

    def swap_in_the_middle(reads, writes, body, timeout):
        def write(snapshot):
            values = body(snapshot)
            swaps.append(model.restore(tmp_path / "new", if_exists="swap"))
            [table] = writes
            while table.swap and not table.swap.is_ready:
                pass
            return values

        transaction(reads, writes, write, timeout)

    monkeypatch.setattr(STORE, "transaction", swap_in_the_middle)
    model.signatures["put"](words=[-5], numbers=[9])
    swaps[0].result(PATIENCE)
    assert {name: each.tolist() for name, each in model.signatures["get"]([0]).items()} == {
        "table": [7],
        "v": 7,
    }


def test_a_table_that_cannot_be_built_fails_its_swap(tmp_path):
    model = with_a_table().load(tmp_path / "model")
    formats.write(tmp_path / "new", {"v": np.int64(7), "t-keys": np.arange(3), "t-values": np.full(2, 7)})
    with pytest.raises(formats.CorruptCheckpointError, match="lookup table"):
        model.restore(tmp_path / "new", if_exists="swap").result(PATIENCE)
    assert model.signatures["get"]([0])["v"] == 0


@pytest.fixture
def shared(tmp_path):
    names = ("used", "unused")
    savedmodel.save(Holder(**{x: savedmodel.Variable([1.0], shared_name=x) for x in names}), tmp_path / "m")
    return tmp_path / "m"


def test_closing_a_module_spares_the_variables_that_another_shares(shared):
    registry = restore.Registry()
    with restore.testing.held(shared) as source:
        first = savedmodel.load(source, registry=registry)
        declared = savedmodel.Variable(shape=[1], dtype="float64", shared_name="used", registry=registry)
        first.close()
    assert declared.numpy(PATIENCE) == [1]
    assert isinstance(first.variables["unused"].read().exception(0), restore.RestoreCancelledError)
    assert savedmodel.load(shared, registry=registry).variables["unused"].numpy(PATIENCE) == [1]


@pytest.mark.parametrize("if_exists", ["replace", "swap"])
def test_closing_a_module_spares_a_variable_that_the_op_is_restoring(shared, if_exists):
    registry, handle = restore.Registry(), restore.VarHandle("", "used", "float64", [1])
    with restore.testing.held({"w": [5.0]}) as source:
        restore.start_restore(source, ["w"], None, [handle], registry=registry, if_exists=if_exists)
        savedmodel.load(shared, registry=registry).close()
        reader = registry.read(handle)
    assert reader.result(PATIENCE) == [5]


def test_a_lazy_variable_that_was_adopted_outlives_its_first_module(shared):
    registry = restore.Registry()
    old = savedmodel.load(shared, registry=registry)
    with savedmodel.load(shared, registry=registry) as new:
        old.close()
        assert [each.numpy(PATIENCE) for each in new.variables.values()] == [[1], [1]]
    assert not descriptors.open_files_below(shared)


async def test_a_cancelled_restore_closes_its_files(tmp_path):
    formats.write(tmp_path / "m.safetensors", {"w": 2})
    module, inside, gate = Holder(w=savedmodel.Variable(1)), threading.Event(), threading.Event()

    def rename(name):
        inside.set()
        assert gate.wait(PATIENCE)
        return name

    gc.disable()
    try:
        task = asyncio.ensure_future(module.restore_async(tmp_path / "m.safetensors", rename=rename))
        await asyncio.to_thread(inside.wait)
        task.cancel()
        await asyncio.wait([task])
        assert descriptors.open_files_below(tmp_path)
        gate.set()
        await asyncio.get_running_loop().shutdown_default_executor()
        assert not descriptors.open_files_below(tmp_path) and module.w.numpy() == 1
    finally:
        gc.enable()


def test_tracing_one_module_blocks_no_other():
    inside, gate = threading.Event(), threading.Event()

    class Gated(savedmodel.Module):
        waits = False

        @savedmodel.export(savedmodel.TensorSpec([]))
        def f(self, x):
            if self.waits:
                inside.set()
                assert gate.wait(PATIENCE)
            return x + 1

    slow = Gated()
    slow.waits = True
    tracing = threading.Thread(target=slow.f, args=(1,))
    tracing.start()
    assert inside.wait(PATIENCE)
    assert Gated().f(1) == 2 and tracing.is_alive()
    gate.set()
    tracing.join()


def test_a_variable_that_init_appended_knows_its_path():
    class Layers(savedmodel.Module):
        def __init__(self):
            self.layers = []
            self.layers.append(savedmodel.Variable(1))

    layers = Layers()
    assert layers.layers[0].name == "layers.0"
