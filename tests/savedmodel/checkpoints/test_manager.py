import asyncio
import gc
import os
import queue
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest

import restore
import savedmodel
from formats import storage
from savedmodel import CheckpointManager, Module, Variable
from tests.formats import faults
from tests.formats.test_steps import DAMAGES
from tests.savedmodel import graphs
from tests.savedmodel.checkpoints.models import Net, arrays_of, flip_a_bit, value_of


def with_steps(directory, *steps, **options):
    manager = CheckpointManager(directory, **options)
    for step in steps:
        manager.save(Net(step), step=step)
    manager.wait()
    return manager


def stalled(directory):
    """Holds the directory's lock, as another writer would."""
    return storage.stage(str(directory / "checkpoint"))


def test_there_is_nothing_to_restore_at_first(tmp_path):
    manager, net = CheckpointManager(tmp_path / "run"), Net(1)
    assert (manager.restore(net), manager.load(), manager.steps, value_of(net)) == (None, None, [], 1)
    with pytest.raises(savedmodel.CheckpointNotFoundError):
        manager.restore(net, step=1)
    assert not os.listdir(tmp_path)


def test_a_run_that_resumes_from_an_earlier_step_keeps_its_new_saves(tmp_path):
    manager, net = with_steps(tmp_path, 10, 50, 90, keep=3), Net()
    assert (manager.restore(net, step=10), value_of(net)) == (10, 10)
    for step in (11, 12):
        manager.save(Net(step), step=np.int64(step))
    assert (manager.restore(net), value_of(net), manager.steps) == (12, 12, [90, 11, 12])


def test_a_save_holds_the_values_of_its_moment(tmp_path):
    manager, net, array = CheckpointManager(tmp_path), Net(1), np.ones(3)
    with stalled(tmp_path):
        first, second = manager.save(net, step=1), manager.save({"w": array}, step=2)
        net.train()
        array += 1
        assert not first.done()
        with pytest.raises(TimeoutError):
            second.result(timeout=0)
    assert second.result() == str(tmp_path / "ckpt-2")
    assert (manager.restore(net, step=1), value_of(net), manager.load()["w"].tolist()) == (1, 1, [1, 1, 1])


def test_a_modules_save_copies_nothing_and_then_keeps_nothing(tmp_path):
    module, manager = Module(), with_steps(tmp_path, 0)
    module.w = Variable(np.zeros(8 << 20, np.uint8))
    tracemalloc.start()
    future = manager.save(module, step=1)
    future.result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    failed = manager.save(module, step=1)
    assert isinstance(failed.exception(), savedmodel.CheckpointExistsError)
    array = weakref.ref(module.w.numpy())
    del module
    gc.collect()
    assert peak < 2 << 20
    assert array() is None


def test_a_save_waits_for_a_pending_restore_in_the_background(tmp_path):
    manager, net = CheckpointManager(tmp_path), Net()
    with restore.testing.held(arrays_of(5)) as source:
        net.restore(source)
        future = manager.save(net, step=1)
        source.wait_for("w")
        assert not future.done()
    assert manager.load()["w"].tolist() == [5] * 4


def test_a_variable_with_no_value_is_named(tmp_path):
    net = Net()
    net.late = Variable(shape=[2], dtype="float32")
    with pytest.raises(savedmodel.VariableNotFoundError, match="'late'"):
        CheckpointManager(tmp_path).save(net, step=1)


def test_saves_in_flight_are_bounded_and_in_order(tmp_path):
    manager = CheckpointManager(tmp_path, max_pending=2)
    with stalled(tmp_path):
        first = manager.save(Net(), step=3)
        manager.save(Net(), step=2)
        done_at_return = []
        third = threading.Thread(
            target=lambda: (manager.save(Net(), step=1), done_at_return.append(first.done()))
        )
        third.start()
        third.join(0.1)
    third.join()
    manager.close()
    assert (done_at_return, manager.steps) == ([True], [3, 2, 1])
    with pytest.raises(ValueError, match="closed"):
        manager.save(Net(), step=4)


@pytest.mark.parametrize(
    "then", [lambda each: each.save(Net(), step=2), CheckpointManager.wait, CheckpointManager.close]
)
def test_a_failure_that_nobody_has_seen_is_raised_once(then, tmp_path):
    manager, done = with_steps(tmp_path, 1), queue.Queue()
    future = manager.save(Net(), step=1)
    future.add_done_callback(done.put)
    assert done.get() is future
    with pytest.raises(savedmodel.CheckpointExistsError, match="step 1"):
        then(manager)
    manager.close()
    assert manager.steps == [1]


def test_a_failure_that_was_seen_stops_no_later_save(tmp_path):
    manager, net = with_steps(tmp_path, 1), Net()
    with pytest.raises(savedmodel.CheckpointExistsError):
        manager.save(Net(9), step=1).result()
    manager.save(Net(9), step=1, overwrite=True)
    assert (manager.restore(net), value_of(net)) == (1, 9)


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_a_damaged_step_is_passed_over_with_a_warning(damage, suffix, tmp_path):
    manager, net = with_steps(tmp_path, 1, 2), Net()
    damage(tmp_path / f"ckpt-2.{suffix}")
    with pytest.raises((savedmodel.CorruptCheckpointError, savedmodel.CheckpointNotFoundError)):
        manager.restore(net, step=2)
    assert value_of(net) == 0
    with pytest.warns(RuntimeWarning, match="passing over step 2"):
        assert (manager.restore(net), value_of(net)) == (1, 1)


def test_no_good_step_raises_and_changes_nothing(tmp_path):
    manager, net = with_steps(tmp_path, 1, 2), Net()
    flip_a_bit(tmp_path / "ckpt-1")
    flip_a_bit(tmp_path / "ckpt-2")
    for attempt in (lambda: manager.restore(net), manager.load):
        with (
            pytest.warns(RuntimeWarning),
            pytest.raises(savedmodel.CorruptCheckpointError, match="(?s)step 2.*step 1"),
        ):
            attempt()
    assert value_of(net) == 0


def test_any_other_error_is_not_passed_over(tmp_path, monkeypatch):
    manager, net = with_steps(tmp_path, 1), Net()
    manager.save({"other": 1}, step=2)
    with pytest.raises(savedmodel.MismatchError):
        manager.restore(net)
    manager.save(Net(3), step=3).result()

    def open_file(path, real=storage.open_file):
        if "ckpt-3.data" in path:
            raise savedmodel.StorageError("cannot open it: Input/output error.", path=path)
        return real(path)

    monkeypatch.setattr(storage, "open_file", open_file)
    with pytest.raises(savedmodel.StorageError):
        manager.restore(net)
    assert value_of(net) == 0


def test_a_reader_follows_a_writer_that_prunes_its_step(tmp_path):
    writer, reader, net = with_steps(tmp_path, 1, keep=1), CheckpointManager(tmp_path), Net()
    opens = iter(range(100))

    def overtake(call):
        if call == "open" and next(opens) == 2:  # after the state file and the index
            writer.save(Net(2), step=2).result()

    with pytest.warns(RuntimeWarning, match="step 1"), faults.before_each_step(overtake):
        assert (reader.restore(net), value_of(net)) == (2, 2)


async def test_with_a_loop(tmp_path):
    net = Net()
    async with CheckpointManager(tmp_path) as manager:
        with stalled(tmp_path):
            impatient = asyncio.ensure_future(manager.save(Net(1), step=1))
            impatient.cancel()
        assert await manager.save(Net(2), step=2) == str(tmp_path / "ckpt-2")
        flip_a_bit(tmp_path / "ckpt-2")
        with pytest.warns(RuntimeWarning, match="step 2"):
            assert await manager.restore_async(net) == 1
    assert value_of(net) == 1


def test_in_a_bucket(any_bucket):
    manager, net = with_steps(any_bucket / "run", 1, 2, 3, keep=2), Net()
    assert (manager.restore(net), value_of(net), manager.steps) == (3, 3, [2, 3])


def test_a_pending_save_is_not_misplaced_by_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manager = CheckpointManager("run")
    monkeypatch.chdir(tmp_path.parent)
    assert manager.save(Net(), step=1).result() == str(tmp_path / "run/ckpt-1")


def test_pending_saves_finish_before_exit_and_survive_a_fork(tmp_path):
    script = """
        import atexit, os, sys, threading
        import numpy as np, savedmodel
        from formats import storage

        manager = savedmodel.CheckpointManager("run", max_pending=3)
        with storage.stage("run/checkpoint"):
            first = manager.save({"w": np.ones(1 << 20)}, step=1)
            if os.fork() == 0:
                assert "parent" in str(first.exception())
                manager.save({"w": 2}, step=2)
                sys.exit()
        assert os.wait()[1] == 0
        atexit.register(manager.save, {"w": 5}, step=5)
        manager.save({"w": np.ones(1 << 22)}, step=3)
        manager.save({"w": np.ones(1 << 22)}, step=4)
        savedmodel.CheckpointManager("run").save({"w": 1}, step=2)
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=100,
    )
    manager = CheckpointManager(tmp_path / "run")
    assert (done.returncode, sorted(manager.steps)) == (0, [1, 2, 3, 4, 5]), done.stderr
    assert "step 2 was not saved" in done.stderr
    assert [manager.load(step)["w"].size for step in (1, 3, 4)] == [1 << 20, 1 << 22, 1 << 22]


def test_a_training_loop_that_is_killed_at_random_always_resumes_from_a_whole_step(tmp_path):
    delays, reached, resumed = random.Random(0), -1, []
    Net().train()  # so that no child has to import what tracing needs

    def train(report):
        warnings.simplefilter("error")
        net, manager = Net(), CheckpointManager(tmp_path, keep=2)
        step = manager.restore(net) or 0
        while True:
            net.train()
            step += 1
            manager.save(net, step=step).add_done_callback(lambda each: os.write(report, b"%d " % each.step))

    for _ in range(20):
        reports, report = os.pipe()
        pid = faults.fork(lambda report=report: train(report))
        os.close(report)
        with open(reports, "rb") as pipe:
            started = pipe.read(1)
            time.sleep(delays.uniform(0, 0.05))  # the random moment
            os.kill(pid, signal.SIGKILL)
            assert faults.exit_status(pid) == -signal.SIGKILL
            reached = int((started + pipe.read()).split()[-1])
        net = Net()
        with warnings.catch_warnings(action="error"):
            resumed.append(CheckpointManager(tmp_path).restore(net))
        assert value_of(net) == resumed[-1] >= reached
    assert resumed == sorted(set(resumed))
    with_steps(tmp_path, 10**6, keep=2)
    assert len(os.listdir(tmp_path)) == 5


def test_a_narrowed_model_is_saved_in_its_declared_dtypes(tmp_path):
    path = graphs.scorer().write(tmp_path / "model")
    with savedmodel.load(path, dtype="bfloat16") as model, CheckpointManager(tmp_path / "run") as manager:
        manager.save(model, step=1)
        bias = manager.load()["bias"]
        assert (bias.dtype, bias.tolist()) == (np.float32, [1, 2])
        assert (manager.restore(model), model.variables["bias"].dtype.name) == (1, "bfloat16")


@pytest.mark.parametrize("name", ["ckpt-1", "ckpt-1.index", "checkpoint"])
def test_one_checkpoint_is_not_taken_for_a_run_without_steps(tmp_path, name):
    with_steps(tmp_path, 1)
    with pytest.raises(savedmodel.UnsupportedError, match="Give the directory of steps"):
        CheckpointManager(tmp_path / name).restore(Net())
