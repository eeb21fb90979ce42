"""A nested mapping comes back as it was saved."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import formats
import savedmodel
from savedmodel import CheckpointManager
from tests.savedmodel.checkpoints.models import Net, value_of


def spelled(item):
    """Equal only for equal types, orders, dtypes and values."""
    if isinstance(item, dict):
        return "dict", [(repr(key), spelled(each)) for key, each in item.items()]
    if isinstance(item, list | tuple):
        return type(item), [spelled(each) for each in item]
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, repr(item.tolist())
    return type(item), repr(item)


def test_odd_keys_and_leaves_come_back(tmp_path):
    keys = ["", ".", "/", "a.b", "a/b", "\0", "\udcff", "é", ".ATTRIBUTES", "1", 1, 2.5, None, (1, "x"), b"k"]
    mapping = {
        "keys": {key: np.int32(at) for at, key in enumerate(keys)},
        "save_counter": "mine",
        "_CHECKPOINTABLE_OBJECT_GRAPH": 1,
        "": {"": {}},
        "empty": [{}, [], (), None, np.zeros((0, 2))],
        "scalars": (
            True,
            1,
            1 << 63,
            -(1 << 70),
            0.1,
            1j,
            b"\0",
            "\0é",
            np.array(1.0),
            ml_dtypes.bfloat16(2),
        ),
        "texts": [np.array(["é", ""]), np.array([b"x"]), np.array([b"x\0"], object), np.array(["x"], object)],
        "strided": np.arange(6).reshape(2, 3).T,
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    manager = CheckpointManager(tmp_path)
    manager.save(mapping, step=1)
    loaded = manager.load()
    assert spelled(loaded) == spelled(mapping)
    assert loaded["strided"].flags.writeable


def test_random_structures_come_back(tmp_path):
    keys = st.text(max_size=3) | st.integers(0, 2)
    leaves = st.none() | st.integers() | st.floats() | st.text() | st.binary()
    nested = st.recursive(leaves, lambda each: st.lists(each) | st.dictionaries(keys, each), max_leaves=8)
    manager, steps = CheckpointManager(tmp_path, keep=1), itertools.count()

    @settings(max_examples=30)
    @given(st.dictionaries(keys, nested, max_size=3))
    def check(mapping):
        manager.save(mapping, step=next(steps))
        assert spelled(manager.load()) == spelled(mapping)

    check()


def test_what_cannot_be_saved_is_refused_at_once(tmp_path):
    manager, cyclic = CheckpointManager(tmp_path), {}
    cyclic["self"] = cyclic
    with pytest.raises(savedmodel.LimitError):
        manager.save(cyclic, step=1)
    with pytest.raises(savedmodel.UnsupportedError, match="'a.b': this set cannot be saved"):
        manager.save({"a": {"b": {1}}}, step=1)
    with pytest.raises(savedmodel.UnsupportedError, match="the key"):
        manager.save({frozenset(): 1}, step=1)
    with pytest.raises(savedmodel.DeclarationError, match="got list"):
        manager.save([1], step=1)
    assert manager.steps == []


def test_modules_and_mappings_read_each_others_steps(tmp_path):
    manager, net = CheckpointManager(tmp_path), Net()
    manager.save({"model": Net(5), "epoch": 3}, step=1)
    loaded = manager.load()
    assert (loaded["epoch"], loaded["model"]["head"]) == (3, {"a/b.c": 5})
    manager.save(loaded["model"] | {"layers": [{}, loaded["model"]["layers"]["1"]]}, step=2)
    assert (manager.restore(net), value_of(net)) == (2, 5)


def test_a_step_without_objects_loads_flat(tmp_path):
    formats.write(tmp_path / "ckpt-1", {"a/b": 1})
    assert CheckpointManager(tmp_path).load() == {"a/b": 1}


def test_leaves_beside_a_module_come_back_as_they_were(tmp_path):
    others = {"epoch": 3, "names": ["a", b"b"], "random": np.random.default_rng(0).bit_generator.state}
    manager, net = CheckpointManager(tmp_path), Net()
    manager.save({"model": Net(5), **others}, step=1)
    loaded = manager.load()
    assert loaded.pop("model")["w"].tolist() == [5] * 4
    assert loaded == others and type(loaded["epoch"]) is int
    assert (manager.restore({"model": net}, allow_extra=True), value_of(net)) == (1, 5)
