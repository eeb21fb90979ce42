"""A kill, a full disk or a power cut at any step leaves the old checkpoint or the new one, whole."""

import contextlib
import errno
import functools
import itertools
import os
import resource
import shutil

import pytest

import formats
from tests.formats import faults
from tests.formats.saves import SAVES

NAME_CHANGES = ("replace", "rename", "unlink", "rmdir", "mkdir")
each_save = pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
# These commit exactly as others do.
SWEPT = {name: save for name, save in SAVES.items() if name not in ("npz", "hdf5", "resharded bundle")}
LONG = ("step after deltas", "base step")
each_protocol = pytest.mark.parametrize(
    "save",
    [pytest.param(save, id=name, marks=[pytest.mark.heavy] * (name in LONG)) for name, save in SWEPT.items()],
)
pytestmark = pytest.mark.filterwarnings("ignore:an old step could not be removed")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Only a power cut can tell, and that has its own disk. This is a call into C, and so still a step."""
    monkeypatch.setattr(os, "fsync", os.fstatvfs)
    monkeypatch.setattr(faults, "_CHANGES", {*faults._CHANGES, os.fstatvfs})


def recover(save, root):
    """The interrupted save is made again unless it had committed, and the next leaves no litter."""
    found = save.read(root)
    assert found in (save.old, 2)
    version = 3 if found == 2 else 2
    save.write(root, version)
    assert (save.read(root), save.litter(root)) == (version, [])
    shutil.rmtree(root)
    return found


@each_protocol
def test_a_kill_at_each_step(save, tmp_path):
    found = []
    for step in itertools.count():
        root = save.prepare(tmp_path / "root")
        was_killed = faults.killed_at(step, functools.partial(save.write, root, 2))
        found.append(recover(save, root))
        if not was_killed:
            break
    assert [version for version, _ in itertools.groupby(found)] == [save.old, 2]
    assert len(found) > 10


@each_protocol
def test_a_full_disk_at_each_step(save, tmp_path):
    failures = 0
    for step in itertools.count():
        root, counter = save.prepare(tmp_path / "root"), itertools.count()

        def fill(name, step=step, counter=counter):
            if name not in ("unlink", "rmdir") and next(counter) == step:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with faults.before_each_step(fill):
                save.write(root, 2)
        except formats.StorageError as error:
            assert "No space left on device" in str(error)
            failures += 1
        else:
            assert save.read(root) == 2
        recover(save, root)
        if next(counter) <= step:
            break
    assert failures > 8


@each_save
@pytest.mark.parametrize("room", [0, 50, 300])
def test_writes_that_the_kernel_refuses_leave_nothing_behind(save, room, tmp_path):
    root = save.prepare(tmp_path / "root")
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}

    def write():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(formats.StorageError, match="File too large"):
            save.write(root, 2)

    assert faults.exit_status(faults.fork(write)) == 0
    assert {path: path.read_bytes() for path in root.rglob("*") if path.is_file()} == before


def survivors(save, images, directory):
    """The version that each image holds, or "lost"."""
    found = set()
    for image in images:
        try:
            found.add(save.read(faults.materialize(image, directory)))
        except (formats.CheckpointError, AssertionError, ValueError, LookupError, OSError):
            found.add("lost")
        shutil.rmtree(directory)
    return found


def cut_power(save, tmp_path, monkeypatch, *, dropped=None):
    """What a power cut may leave during the save and after it, and the number of its fsyncs."""
    root, counter = save.prepare(tmp_path / "root"), itertools.count()
    with contextlib.closing(faults.ForgetfulDisk(root)) as disk, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: next(counter) == dropped or disk.fsync(descriptor))
        with faults.before_each_step(lambda name: name in NAME_CHANGES and disk.note()):
            save.write(root, 2)
        after = disk.possible_now()
    shutil.rmtree(root)
    image = tmp_path / "image"
    return survivors(save, disk.images | after, image), survivors(save, after, image), next(counter)


@each_save
def test_a_power_cut_at_each_step(save, tmp_path, monkeypatch):
    during, after, _ = cut_power(save, tmp_path, monkeypatch)
    assert (during, after) == ({save.old, 2}, {2})


@pytest.mark.parametrize(
    "name", ["new bundle", "resharded bundle", "safetensors", "new directory", "directory"]
)
def test_the_forgetful_disk_catches_any_dropped_fsync(name, tmp_path, monkeypatch):
    save = SAVES[name]
    count = cut_power(save, tmp_path, monkeypatch)[2]
    assert count >= 2
    for dropped in range(count):
        during, after, _ = cut_power(save, tmp_path, monkeypatch, dropped=dropped)
        assert "lost" in during or after != {2}, f"fsync {dropped} made no difference"


@pytest.mark.parametrize("name", ["bundle", "directory", "next step"])
def test_a_failed_fsync_then_another_save_then_a_power_cut(name, tmp_path, monkeypatch):
    """The second save must not clear away what the first replaced, while the first may still be undone."""
    save, images = SAVES[name], set()
    for failing in range(cut_power(save, tmp_path, monkeypatch)[2]):
        root, counter = save.prepare(tmp_path / "root"), itertools.count()
        with contextlib.closing(faults.ForgetfulDisk(root)) as disk, monkeypatch.context() as patch:

            def fsync(descriptor, failing=failing, counter=counter, disk=disk):
                if next(counter) == failing:
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
                disk.fsync(descriptor)

            patch.setattr(os, "fsync", fsync)
            with pytest.raises(formats.StorageError, match="Input/output error"):
                save.write(root, 2)
            save.write(root, 3)
            images |= disk.images | disk.possible_now()
        shutil.rmtree(root)
    assert survivors(save, images, tmp_path / "image") == {1, 2, 3}
