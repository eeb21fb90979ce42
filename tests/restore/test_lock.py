"""Nothing slow and no user's code runs under the lock, and no waiter is lost when something else fails."""

import threading
import weakref

import numpy as np
import pytest

import formats
import restore
from formats.layout import reading
from formats.storage.local import LocalFile
from restore.engine import restore as engine
from restore.interface import STORE, Cell, Future, Options, Patch, Selection, claim
from restore.runtime.pool import LOCAL_POOL
from restore.runtime.threads import holds_lock
from tests.restore.planning import planned
from tests.restore.waiting import drain_the_pool

PATIENCE = 60
W = restore.VarHandle("", "a", "float32", (2, 3))


@pytest.mark.parametrize("change", ["swap", "replace", "assign", "assign_add", "remove", "commit"])
def test_an_old_value_is_dropped_outside_the_lock(prefix, change):
    registry, locked = restore.Registry(), []
    registry.assign(W, np.ones((2, 3), "f4"))
    weakref.finalize(registry.read(W).result(), lambda: locked.append(holds_lock()))
    if change in ("swap", "replace"):
        restore.start_restore(prefix, ["a"], None, [W], registry=registry, if_exists=change).result()
    elif change == "commit":
        cell = claim(registry, W).cell
        STORE.transaction([], [cell], lambda _: {cell: np.zeros((2, 3), "f4")})
    else:
        getattr(registry, change)(W, *[np.ones((2, 3), "f4")] * (change != "remove"))
    drain_the_pool()
    assert locked == [False]


def test_planning_and_closing_run_outside_the_lock(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "m.npz", a=np.ones((4, 4)))  # whose pieces are planned one by one
    calls = set()
    for owner, name in ((engine, "make_plan"), (reading, "plan"), (formats.Checkpoint, "close")):

        def record(*args, name=name, real=getattr(owner, name), **options):  # noqa: B008
            calls.add((name, holds_lock()))
            return real(*args, **options)

        monkeypatch.setattr(owner, name, record)
    restore.load(tmp_path / "m.npz", slices={"a": np.s_[:, :1]}).result()
    assert calls == {("make_plan", False), ("plan", False), ("close", False)}


def test_a_hook_that_fails_loses_no_later_waiter(source, caplog):
    future = restore.load(source)["a"]
    future._promise.add_hook(lambda _: 1 / 0)
    waiter = threading.Thread(target=future.result, daemon=True)
    waiter.start()
    source.wait_for("a", PATIENCE)
    source.release()
    waiter.join(PATIENCE)
    assert not waiter.is_alive() and "ZeroDivisionError" in caplog.text


def test_with_no_thread_at_all_a_restore_fails_and_does_not_hang(prefix, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    drain_the_pool()
    monkeypatch.setattr("_thread.start_new_thread", refuse)
    monkeypatch.setattr("restore.engine.scheduler.LOCAL_POOL", type(LOCAL_POOL)("none", 2))
    assert "can't start new thread" in str(restore.load(prefix).exception(PATIENCE))


@pytest.mark.parametrize("strided", [False, True])
def test_a_failed_tensor_settles_only_after_its_other_reads(tmp_path, monkeypatch, strided):
    formats.write(tmp_path / "m", {"w": np.ones(8 << 20, "u1")})
    slow, gate, failed, read_into = (
        threading.Event(),
        threading.Event(),
        threading.Event(),
        LocalFile.read_into,
    )

    def flaky(file, buffer, offset):
        if ".data-" in file.path and offset < 4 << 20:
            assert slow.wait(PATIENCE)
            failed.set()
            raise formats.StorageError("input/output error")
        if ".data-" in file.path:
            slow.set()
            assert gate.wait(PATIENCE)
        read_into(file, buffer, offset)

    monkeypatch.setattr(LocalFile, "read_into", flaky)
    target = np.zeros(4 << 20 if strided else 8 << 20, "u1")
    tensors = restore.load(tmp_path / "m", slices={"w": np.s_[:: 1 + strided]}, into={"w": target}, workers=2)
    assert failed.wait(PATIENCE)
    while LOCAL_POOL._sleeping < LOCAL_POOL._threads - 1 and not tensors.done():
        pass
    assert not tensors.done()
    gate.set()
    assert isinstance(tensors.exception(PATIENCE), restore.StorageError)


def test_a_cancelled_tensor_settles_only_after_the_read_that_is_writing_its_target(prefix, disk):
    selection = Selection(slices={"a": np.s_[:, ::2]}, into={"a": np.zeros((2, 2), "f4")})
    running = planned(prefix, selection, Options())
    tensors = running.start()
    disk.entered.get(timeout=PATIENCE)
    running.abandon()
    assert not tensors.done()
    disk.gate.set()
    assert isinstance(tensors.exception(PATIENCE), restore.RestoreCancelledError)


class SetFirst(Patch):
    def __init__(self, base, value):
        self.base, self._value = base, value

    def apply(self, out):
        out[0] = self._value


def patch(cell, value):
    STORE.transaction([cell], [cell], lambda snapshot: {cell: SetFirst(snapshot[0].result(), value)})
    return STORE.snapshot([cell])[0].result().ctypes.data


@pytest.fixture(params=["assigned", "restored"])
def cell(request, tmp_path):
    if request.param == "assigned":
        return Cell("w", restore.TensorFuture.ready("w", np.zeros(100_000)))
    formats.write(tmp_path / "m", {"w": np.zeros(100_000)})
    cell = Cell("w", restore.load(tmp_path / "m")["w"])
    cell.future.result()
    drain_the_pool()
    return cell


def test_a_patch_is_applied_in_place_when_nothing_else_holds_the_value(cell):
    address = cell.future.result().ctypes.data
    assert [patch(cell, 1), patch(cell, 2)] == [address, address]
    assert cell.future.result()[0] == 2 and not cell.future.result().flags.writeable


@pytest.mark.parametrize(
    "hold",
    [
        lambda future: future.result,
        lambda future: restore.Tensors({"w": future})["w"].result,
        lambda future: (array := future.result()) is None or (lambda: array),
        lambda future: (view := future.result()[:2]) is None or (lambda: view),
        lambda future: (memory := future.result().data) is None or (lambda: memory),
    ],
    ids=["future", "tensors", "array", "view", "memoryview"],
)
@pytest.mark.parametrize("patches_before", [0, 1])
def test_a_patch_never_changes_what_was_handed_out(cell, hold, patches_before):
    for _ in range(patches_before):
        patch(cell, 0)
    held = hold(cell.future)
    patch(cell, 1)
    assert held()[0] == 0 and cell.future.result()[0] == 1


def test_a_patch_that_fails_in_place_fails_its_readers_and_loses_none(cell):
    with pytest.raises(ValueError, match="no number"):
        patch(cell, "no number")
    assert "no number" in str(cell.future.exception(0))
    STORE.transaction([], [cell], lambda _: {cell: np.ones(1)}, timeout=0)
    assert cell.future.result() == 1


def test_a_patch_never_changes_a_mapping(tmp_path):
    formats.write(tmp_path / "m", {"w": np.zeros(100_000)})
    cell = Cell("w", restore.load(tmp_path / "m", mmap=True)["w"])
    address = cell.future.result().ctypes.data
    drain_the_pool()
    assert patch(cell, 1) != address


def test_a_snapshot_cannot_fall_inside_a_switch(tmp_path):
    """The switch is stopped between two cells, and a reader on another thread must wait it out."""
    formats.write(tmp_path / "new", {"a": np.int64(2), "b": np.int64(2)})
    registry, handles = restore.Registry(), [restore.VarHandle("", name, "int64", ()) for name in "ab"]
    for handle in handles:
        registry.assign(handle, 1)
    first, second = (claim(registry, handle).cell for handle in handles)
    seen, reading_now, publish = Future(), threading.Event(), second.publish

    def read():
        reading_now.set()
        seen.set_result([int(each.result()) for each in STORE.snapshot([first, second])])

    def publish_late(future):
        threading.Thread(target=read).start()
        assert reading_now.wait(PATIENCE)
        with pytest.raises(TimeoutError):
            seen.result(0.2)  # a snapshot that took no lock would be done at once
        publish(future)

    second.publish = publish_late
    restore.start_restore(tmp_path / "new", ["a", "b"], None, handles, registry=registry, if_exists="swap")
    assert seen.result(PATIENCE) == [2, 2]
