"""A restore of a delta draws on the variables that hold its base."""

import gc
import weakref

import numpy as np
import pytest

import formats
import restore
import savedmodel
from restore import Registry, VarHandle
from restore.interface import Item, from_items
from restore.matching.reuse import find_reuse, provenances
from tests.formats.test_deltas import changed, flip

OLD = {name: np.random.default_rng(seed).random((2000, 32), np.float32) for seed, name in enumerate("ab")}
NEW = OLD | {"b": changed(OLD["b"], [3, 1999])}


class Variables:
    """Through the op."""

    def __init__(self, dtype="float32"):
        self.registry = Registry()
        self.handles = {name: VarHandle("", name, dtype, array.shape) for name, array in OLD.items()}

    def restore(self, path, if_exists):
        options = {"registry": self.registry, "if_exists": if_exists, "overflow": "ignore"}
        return restore.start_restore(path, list(OLD), None, list(self.handles.values()), **options)

    def read(self, name):
        return self.registry.read(self.handles[name]).result()

    def assign(self, name, value):
        self.registry.assign(self.handles[name], value)


class Model:
    """Through `Module.restore`."""

    def __init__(self):
        self.module = savedmodel.Module()
        for name, array in OLD.items():
            setattr(self.module, name, savedmodel.Variable(np.zeros_like(array)))

    def restore(self, path, if_exists):
        return self.module.restore(path, if_exists=if_exists)

    def read(self, name):
        return getattr(self.module, name).numpy()

    def assign(self, name, value):
        getattr(self.module, name).assign(value)


@pytest.fixture
def files(tmp_path):
    base, delta = tmp_path / "base.safetensors", tmp_path / "new.delta"
    formats.write(base, OLD)
    formats.write(delta, NEW, base=base)
    return base, delta


@pytest.fixture(params=[Variables, Model])
def live(request, files):
    variables = request.param()
    variables.restore(files[0], "replace").result()
    return variables


def assert_holds(live, tensors):
    assert {name: live.read(name).tobytes() for name in OLD} == {k: v.tobytes() for k, v in tensors.items()}


@pytest.mark.parametrize("if_exists", ["swap", "replace"])
def test_only_the_delta_is_read_and_unchanged_tensors_keep_their_memory(live, files, if_exists):
    base, delta = files
    unchanged, outdated = live.read("a"), live.read("b")
    base.unlink()
    tensors = live.restore(delta, if_exists)
    assert len(tensors.result()) == 2
    assert_holds(live, NEW)
    assert live.read("a") is unchanged
    assert outdated.tobytes() == OLD["b"].tobytes()
    outdated = weakref.ref(outdated)
    gc.collect()
    assert outdated() is None


def test_a_version_may_be_skipped(live, files, tmp_path):
    latest = NEW | {"b": changed(NEW["b"], [7])}
    formats.write(tmp_path / "latest.delta", latest, base=files[1])
    files[0].unlink()
    live.restore(tmp_path / "latest.delta", "swap").result()
    assert_holds(live, latest)


@pytest.mark.parametrize("name", OLD)
def test_a_value_that_was_written_since_is_rebuilt_from_the_files(live, files, name):
    base, delta = files
    live.assign(name, written := changed(OLD[name], [100]))
    base.rename(aside := base.with_name("aside"))
    with pytest.raises(formats.CheckpointNotFoundError, match="its base cannot be opened"):
        live.restore(delta, "swap")
    assert_holds(live, OLD | {name: written})
    aside.rename(base)
    live.restore(delta, "swap").result()
    assert_holds(live, NEW)


def test_a_damaged_delta_changes_nothing(live, files):
    flip(files[1], 50)
    with pytest.raises(formats.CorruptCheckpointError, match="checksum mismatch"):
        live.restore(
            files[1],
            "swap",
        ).result()
    assert_holds(live, OLD)


def test_values_that_were_narrowed_are_rebuilt_from_the_files(files):
    live = Variables("bfloat16")
    for path in files:
        live.restore(path, "swap").result()
    assert_holds(live, {name: restore.cast(array, "bfloat16") for name, array in NEW.items()})


def test_values_that_were_widened_need_no_base(files):
    new = OLD | {"b": np.where(OLD["b"] < 0.01, 2, OLD["b"])}
    formats.write(files[1], new, base=files[0], overwrite=True)
    live, wide = Variables("float64"), {name: array.astype(np.float64) for name, array in new.items()}
    live.restore(files[0], "swap").result()
    files[0].unlink()
    unchanged = live.read("a")
    live.restore(files[1], "swap").result()
    assert_holds(live, wide)
    assert live.read("a") is unchanged
    live.assign("a", np.nextafter(unchanged, 2))  # too small a write for float32 to show
    live.restore(files[1], "swap").result()
    assert_holds(live, wide)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_swaps_in_any_order_and_between_writes_give_the_version(tmp_path, dtype):
    random, versions = np.random.default_rng(0), [OLD]
    formats.write(tmp_path / "0", OLD)
    for number in range(1, 6):
        name = "ab"[random.integers(2)]
        array = np.where(random.random(OLD[name].shape) < 0.01, np.float32(number), versions[-1][name])
        versions.append(versions[-1] | {name: array})
        formats.write(tmp_path / f"{number}.delta", versions[-1], base=tmp_path / str(number - 1))
    live = Variables(dtype)
    for number, other, name in random.integers(0, [6, 6, 4], (40, 3)).tolist():
        live.restore(tmp_path / str(number), "swap").result()
        assert_holds(live, {key: array.astype(dtype) for key, array in versions[number].items()})
        if name < 2:  # a value of another version, or of the other variable
            live.assign("a", versions[other]["ab"[name]].astype(dtype))


def test_a_slice_is_not_kept_if_its_tensor_has_been_reshaped(tmp_path):
    formats.write(tmp_path / "old", {"w": OLD["a"]})
    for name, array in {"same": OLD["a"], "wider": OLD["a"].reshape(1000, 64)}.items():
        formats.write(tmp_path / f"{name}.delta", {"w": array}, base=tmp_path / "old")
    items, live = [Item("w", "w", np.dtype("f4"), index=np.s_[:2, :8])], {"w": OLD["a"][:2, :8]}
    with formats.open(tmp_path / "old") as old:
        known = provenances(old.index, from_items(old.index, items))
    for name, expected in {"same": {"w"}, "wider": set()}.items():
        with formats.open(tmp_path / f"{name}.delta") as new:
            assert find_reuse(new, from_items(new.index, items), live, known).kept.keys() == expected


def test_a_manager_swaps_in_a_step_without_its_base(tmp_path):
    trainer, follower = Model(), Model()
    with savedmodel.CheckpointManager(tmp_path, keep=1, full_every=3) as manager:
        for step, tensors in enumerate([OLD, NEW]):
            for name, array in tensors.items():
                trainer.assign(name, array)
            manager.save(trainer.module, step).result()
        assert manager.steps == [0, 1] and (tmp_path / "ckpt-1.delta").stat().st_size < 2000
        assert manager.load()["b"].tobytes() == NEW["b"].tobytes()
        manager.restore(follower.module, 0)
        (tmp_path / "ckpt-0.index").unlink()
        assert manager.restore(follower.module) == 1
    assert_holds(follower, NEW)
