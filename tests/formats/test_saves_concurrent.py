"""Writers that meet other writers and readers, and destinations that are out of the ordinary."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import itertools
import os
import signal
import stat
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import formats
from formats import storage
from formats.writing import write_stream
from tests.formats import faults
from tests.formats.saves import SAVES, stream, tensors, version_at

OVERWRITES = ["bundle", "resharded bundle", "safetensors", "directory", "next step", "same step"]


@pytest.mark.parametrize("name", OVERWRITES)
def test_writers_in_several_processes_never_leave_a_mixture(name, tmp_path):
    save = SAVES[name]
    root = save.prepare(tmp_path / "root")

    def write(first):
        for version in range(first, first + 4):
            save.write(root, version)

    children = [faults.fork(functools.partial(write, first)) for first in (10, 20, 30)]
    assert [faults.exit_status(pid) for pid in children] == [0, 0, 0]
    assert save.read(root) in (13, 23, 33)
    assert save.litter(root) == []


def test_of_writers_that_may_not_overwrite_one_wins(tmp_path):
    start = threading.Barrier(4)

    def write(version):
        start.wait()
        try:
            formats.write(tmp_path / "m", tensors(version))
        except formats.CheckpointExistsError:
            return None
        return version

    with ThreadPoolExecutor(4) as pool:
        winners = list(filter(None, pool.map(write, range(1, 5))))
    assert winners == [version_at(tmp_path / "m")]


@pytest.mark.parametrize("name", OVERWRITES)
@pytest.mark.parametrize("saves", [1, 2])
def test_a_reader_that_is_overtaken_at_each_open_gets_one_whole_save(name, saves, tmp_path):
    """After two saves a bundle's shards have their old names again."""
    save = SAVES[name]
    root, versions = save.prepare(tmp_path / "root"), itertools.count(2)
    for step in itertools.count():
        counter = itertools.count()

        def overtake(call, step=step, counter=counter):
            if call == "open" and next(counter) == step:
                for _ in range(saves):
                    save.write(root, next(versions))

        before = version_at(root / save.name)
        with faults.before_each_step(overtake):
            found = version_at(root / save.name)
        assert found in (before, before + saves)
        if next(counter) <= step:
            break
    assert step > 0


def test_an_open_checkpoint_outlives_its_replacement(tmp_path):
    formats.write(tmp_path / "m", tensors(1))
    with formats.open(tmp_path / "m") as old:
        for version in (2, 3):
            formats.write(tmp_path / "m", tensors(version), overwrite=True)
        assert set(old.read("a")) == {1}


def test_a_worker_that_outlives_a_killed_writer_does_not_keep_its_lock(tmp_path):
    wait_end, release_end = os.pipe()
    ready_end, signal_end = os.pipe()

    def linger():
        os.close(release_end)
        os.write(signal_end, b".")
        os.read(wait_end, 1)

    def die_while_saving():
        with storage.stage(str(tmp_path / "m")):
            faults.fork(linger)
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        assert faults.exit_status(faults.fork(die_while_saving)) == -signal.SIGKILL
        os.read(ready_end, 1)
        with open(tmp_path / ".m.saving" / "lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        formats.write(tmp_path / "m", tensors(1))
    finally:
        for descriptor in (wait_end, release_end, ready_end, signal_end):
            os.close(descriptor)
    assert version_at(tmp_path / "m") == 1


def refuse_exchange(*arguments):
    ctypes.set_errno(errno.EINVAL)
    return -1


@pytest.mark.parametrize(
    "library", [{}, {"renameat2": refuse_exchange}], ids=["no call", "not on this mount"]
)
def test_without_an_exchange_a_directory_is_not_replaced(library, tmp_path, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda *args, **kwargs: types.SimpleNamespace(**library))
    save = SAVES["directory"]
    root = save.prepare(tmp_path / "root")
    with pytest.raises(formats.UnsupportedError, match="cannot replace a directory in one step"):
        save.write(root, 2)
    assert (save.read(root), save.litter(root)) == (1, [])


def lacking(code):
    def call(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EINVAL])
@pytest.mark.parametrize("name", ["bundle", "hdf5", "npz", "directory", "next step"])
def test_a_mount_without_locks_modes_links_or_fsync_still_saves(name, code, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lacking(code))
    for call in ("chmod", "fsync", "link", "symlink", "ftruncate", "posix_fadvise"):
        monkeypatch.setattr(os, call, lacking(code))
    save = SAVES[name]
    root = save.prepare(tmp_path / "root")
    save.write(root, 2)
    assert (save.read(root), save.litter(root)) == (2, [])


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV])
@pytest.mark.parametrize("name", ["bundle", "safetensors", "new directory", "next step"])
def test_a_mount_without_rename_is_named_and_keeps_the_old_save(name, code, tmp_path, monkeypatch):
    save = SAVES[name]
    root = save.prepare(tmp_path / "root")
    before = sorted(root.rglob("*"))
    monkeypatch.setattr(os, "replace", lacking(code))
    with pytest.raises(formats.StorageError, match="file system cannot rename.*Save to a local disk"):
        save.write(root, 2)
    assert (save.read(root), sorted(root.rglob("*"))) == (save.old, before)


def is_locked(path):
    with open(path) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["safetensors", "next step"])
def test_ctrl_c_at_any_entry_to_the_storage_layer_leaves_no_lock_held(name, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    save = SAVES[name]
    root, kept = save.prepare(tmp_path / "root"), []  # a notebook keeps the traceback, and so its frames
    for step in itertools.count():
        counter = itertools.count()

        def interrupt(frame, event, argument, step=step, counter=counter):
            is_watched = frame.f_code.co_filename.endswith(("locks.py", "commit.py", "contextlib.py"))
            if event == "call" and is_watched and next(counter) == step:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            save.write(root, step + 2)
        except KeyboardInterrupt as error:
            kept.append(error)
        finally:
            sys.setprofile(None)
        assert not any(map(is_locked, root.rglob("lock"))), step
        if next(counter) <= step:
            break
    assert len(kept) > 30
    assert (save.read(root), save.litter(root)) == (step + 2, [])


def test_a_stage_can_be_entered_on_an_exit_stack(tmp_path):
    with contextlib.ExitStack() as stack:
        stack.enter_context(storage.stage(str(tmp_path / "m")))
        assert is_locked(tmp_path / ".m.saving/lock")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_a_source_that_fails_or_is_interrupted_changes_nothing(name, tmp_path):
    formats.write(tmp_path / name, tensors(1))
    before = sorted(tmp_path.iterdir())
    infos, arrays = stream(2)

    def interrupted():
        yield next(iter(arrays))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_stream(tmp_path / name, infos, interrupted(), overwrite=True)
    assert (version_at(tmp_path / name), sorted(tmp_path.iterdir())) == (1, before)


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_private_weights_stay_private(name, tmp_path):
    formats.write(tmp_path / name, tensors(1))
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    formats.write(tmp_path / name, tensors(2), overwrite=True)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


def test_a_link_is_replaced_and_what_it_led_to_stays(tmp_path):
    formats.write(tmp_path / "blob", tensors(1), format="safetensors")
    (tmp_path / "m.safetensors").symlink_to("blob")
    formats.write(tmp_path / "m.safetensors", tensors(2), overwrite=True)
    assert (version_at(tmp_path / "blob"), version_at(tmp_path / "m.safetensors")) == (1, 2)


def test_a_pipe_is_never_replaced(tmp_path):
    os.mkfifo(tmp_path / "m.npz")
    with pytest.raises(formats.CheckpointExistsError, match="not a regular file"):
        formats.write(tmp_path / "m.npz", tensors(1), overwrite=True)
    assert (tmp_path / "m.npz").is_fifo()


def test_an_overwrite_leaves_other_prefixes_alone(tmp_path):
    others = ["m-1", "m.data", "mm"]
    for name in [*others, "m"]:
        formats.write(tmp_path / name, tensors(1))
    formats.write(tmp_path / "m", tensors(2), overwrite=True)
    assert [version_at(tmp_path / name) for name in others] == [1, 1, 1]


def _read_in_tensorflow(prefix):
    import tensorflow as tf

    return tf.train.load_checkpoint(prefix).get_tensor("c").tolist()


def test_tensorflow_reads_a_bundle_that_an_overwrite_padded(oracle, tmp_path):
    for version in (1, 2):
        formats.write(tmp_path / "m", tensors(version), overwrite=True)
    assert (tmp_path / "m.data-00001-of-00002").stat().st_size == 0
    assert oracle(_read_in_tensorflow, str(tmp_path / "m")) == [2] * 100
