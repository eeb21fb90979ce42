"""`Module.restore`."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

import formats
import restore
import savedmodel
from savedmodel import CheckpointManager, MismatchError, Module, Variable
from tests import corpus
from tests.descriptors import open_files_below
from tests.savedmodel.checkpoints.models import Net, arrays_of, value_of


def holding(**variables):
    module = Module()
    for name, variable in variables.items():
        setattr(module, name, variable)
    return module


def written(path, tensors):
    formats.write(path, tensors)
    return path


def saved(directory, source):
    return CheckpointManager(directory).save(source, step=1).result()


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.h5", "m.npz"])
def test_any_format_restores_by_exported_name(name, tmp_path):
    net = Net()
    tensors = net.restore(written(tmp_path / name, arrays_of(5)))
    assert list(tensors) == list(net.variables)
    assert value_of(net) == 5


def test_an_alias_and_a_checkpoint_key_find_their_variables(tmp_path):
    arrays = arrays_of(5)
    arrays["layers.0.kernel"] = arrays.pop("tied")
    arrays["head/a.Sb..c/.ATTRIBUTES/VARIABLE_VALUE"] = arrays.pop("head.a/b.c")
    net = Net()
    net.restore(written(tmp_path / "m.npz", arrays))
    assert value_of(net) == 5


def test_one_error_lists_every_mismatch_and_nothing_changes(tmp_path):
    arrays = arrays_of(5)
    arrays["layers.1.kernal"] = arrays.pop("layers.1.kernel")
    arrays |= {"w": np.zeros(5, np.float32), "tied": np.zeros((2, 3)), "head.a/b.c": b"text"}
    net = Net(1)
    with pytest.raises(MismatchError) as caught:
        net.restore(written(tmp_path / "m", arrays))
    for expected in (
        "no tensor named 'layers.1.kernel' (nearest: 'layers.1.kernal')",
        "nothing takes the tensor 'layers.1.kernal' (nearest: 'layers.1.kernel')",
        "'w' has shape (4,), but is stored as (5,)",
        "'tied' is float32, but is stored as float64",
        "is int64, but is stored as string",
    ):
        assert expected in str(caught.value)
    assert value_of(net) == 1


def test_each_allowance_is_for_its_own_kind(tmp_path):
    path = written(tmp_path / "m", {"a": 5, "c": 5})
    module = holding(a=Variable(1), b=Variable(1))
    for option, problem in (
        ("allow_missing", "takes the tensor 'c'"),
        ("allow_extra", "no tensor named 'b'"),
    ):
        with pytest.raises(MismatchError, match=problem):
            module.restore(path, **{option: True})
    assert module.restore(path, allow_missing=True, allow_extra=True).result() == {"a": 5}
    assert (module.a.numpy(), module.b.numpy()) == (5, 1)
    with pytest.raises(MismatchError, match="has shape"):
        holding(a=Variable([1])).restore(path, allow_missing=True, allow_extra=True)


@pytest.mark.parametrize(
    ("stored", "declared", "narrows"),
    [
        ("bfloat16", "float32", False),
        ("float8_e4m3fn", "bfloat16", False),
        ("int32", "int64", False),
        ("int32", "float64", True),
        ("bool", "int8", False),
        ("float32", "bfloat16", True),
        ("float16", "bfloat16", True),
        ("bfloat16", "float16", True),
        ("int8", "float8_e5m2", True),
        ("int8", "uint64", True),
        ("int64", "float64", True),
        ("float16", "int64", True),
    ],
)
def test_a_cast_narrows_only_if_asked_to(stored, declared, narrows, tmp_path):
    path = written(tmp_path / "m", {"w": restore.cast(np.ones(2), stored)})
    module = holding(w=Variable(shape=[2], dtype=declared))
    if narrows:
        with pytest.raises(MismatchError, match="narrow=True"):
            module.restore(path)
    module.restore(path, narrow=narrows)
    assert (module.w.numpy().dtype.name, module.w.numpy().tolist()) == (declared, [1, 1])


def test_truncate_implies_narrow(tmp_path):
    path = written(tmp_path / "m", {"w": np.float32(1.0078)})
    module = holding(w=Variable(shape=[], dtype="bfloat16"))
    assert module.restore(path, narrow=True)["w"].result() == 1.0078125
    assert module.restore(path, truncate=True)["w"].result() == 1


def test_renames_by_name(tmp_path):
    path = written(tmp_path / "m.npz", {"net/a": 5, "net/b": 6})
    module = holding(a=Variable(1), b=Variable(1))
    assert module.restore(path, rename=lambda name: name[4:]).result() == {"a": 5, "b": 6}
    assert module.restore(path, rename={"net/a": "b", "net/b": "a"}).result() == {"a": 6, "b": 5}
    with pytest.raises(MismatchError, match="(?s)one name 'a'.*unused key 'net/c'"):
        module.restore(path, rename={"net/a": "a", "net/b": "a", "net/c": "b"}, allow_missing=True)


@pytest.mark.parametrize(
    "rename",
    [
        {"model": ""},
        {"model.": ""},
        lambda name: name.removeprefix("model."),
        lambda key: key.removeprefix("model/"),
        {f"model.{name}": name for name in Net().variables},
    ],
)
def test_a_module_that_is_stored_below_the_root(rename, tmp_path):
    prefix, net = saved(tmp_path, {"model": Net(5)}), Net()
    with pytest.raises(MismatchError, match="Pass subtree='model'"):
        net.restore(prefix)
    net.restore(prefix, rename=rename)
    assert value_of(net) == 5


def test_renames_of_objects_can_swap_and_collide(tmp_path):
    prefix = saved(tmp_path, holding(a=Variable(5), b=Variable(6)))
    module = holding(a=Variable(1), b=Variable(1))
    swap = {"a": "b", "b/.ATTRIBUTES/VARIABLE_VALUE": "a"}
    assert module.restore(prefix, rename=swap).result() == {"a": 6, "b": 5}
    with pytest.raises(MismatchError, match="one name 'b'"):
        module.restore(prefix, rename={"a": "b", "b": "b"}, allow_missing=True, allow_extra=True)
    with pytest.raises(MismatchError, match="no tensor named 'a'"):
        module.restore(prefix, rename={"a": "b"}, allow_extra=True)


def test_objects_are_matched_by_edges_and_not_by_keys(tmp_path):
    shared = Variable(5)
    source = holding(first=shared, deep=[{"w": shared}])
    source.deep.append(source)
    module = holding(deep=[{"w": Variable(1)}])
    module.deep.append(module)
    assert module.restore(saved(tmp_path, source)).result() == {"deep.0.w": 5}


async def test_a_call_waits_for_a_restore_but_not_for_a_swap():
    net = Net(1)
    with restore.testing.held(arrays_of(2)) as source:
        await net.restore_async(source)
        call = asyncio.ensure_future(net.total.call_async(0.0))
        await source.waiting("w")
        source.release()
        assert await call == 8
    with restore.testing.held(arrays_of(3)) as source:
        swap = await net.restore_async(source, if_exists="swap")
        source.release("w")
        assert net.total(0.0) == 8
        source.corrupt("tied")
        with pytest.raises(savedmodel.CorruptCheckpointError):
            await swap
    assert value_of(net) == 2


def test_the_files_close_with_the_last_read(tmp_path):
    path = written(tmp_path / "m", arrays_of(5))
    tensors = Net().restore(path)
    tensors.result()
    with pytest.raises(savedmodel.VariableExistsError):
        Net().restore(path, if_exists="fail")
    assert not open_files_below(tmp_path)


def test_a_loaded_model_that_is_held_narrow_stays_so(tmp_path):
    class Table(Module):
        def __init__(self, value):
            self.w = Variable(np.full(3, value, np.float32))

    savedmodel.save(Table(1), tmp_path / "1")
    savedmodel.save(Table(2), tmp_path / "2")
    with savedmodel.load(tmp_path / "1", dtype="bfloat16") as model:
        model.restore(tmp_path / "2", if_exists="swap").result()
        assert (model.variables["w"].dtype, value_of(model)) == (ml_dtypes.bfloat16, 2)


@pytest.mark.parametrize("case", corpus.names("savedmodel"))
def test_a_real_model_restores_from_its_own_checkpoint_and_from_a_step(case, tmp_path):
    with savedmodel.load(corpus.path(case)) as model:
        stored = {name: each for name, each in model.variables.items() if each.checkpoint_key}
        expected = {name: corpus.describe(each.numpy()) for name, each in stored.items()}
        own = model.restore(corpus.path(case), allow_extra=True).result()
        assert {name: corpus.describe(own[name]) for name in expected} == expected
        again = model.restore(saved(tmp_path, model), if_exists="swap").result()
        assert {name: corpus.describe(again[name]) for name in expected} == expected
        assert {name: again[name].size for name in own} == {name: each.size for name, each in own.items()}


@pytest.mark.parametrize("rename", [{"b.w": "a.w"}, {"b": "a"}, lambda name: name.replace("b.", "a.")])
def test_a_rename_onto_a_stored_name_is_refused_from_every_source(rename, tmp_path):
    module = holding(a=holding(w=Variable(1)))
    file = written(tmp_path / "m.npz", {"a.w": 5, "b.w": 6})
    step = saved(tmp_path, {"a": {"w": Variable(5)}, "b": {"w": Variable(6)}})
    for source in file, step:
        with pytest.raises(MismatchError, match="2 tensors would get the one name 'a.w'"):
            module.restore(source, rename=rename, allow_extra=True)
    assert module.restore(step, rename={"a": "old", "b": "a"}, allow_extra=True).result() == {"a.w": 6}
