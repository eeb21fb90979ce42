import json
import os
import sys

import pytest

import formats
from formats import storage
from formats.discovery import state_file
from formats.steps.directory import StepDirectory
from tests.formats.saves import stream, tensors, version_at


def save(directory, *steps, keep=None, version=None, **options):
    for step in steps:
        StepDirectory(directory, keep=keep).save(step, *stream(version or step), **options)


def numbers(directory):
    return [each.number for each in StepDirectory(directory).steps()]


def bundles(directory):
    return sorted(path.stem for path in directory.glob("*.index"))


def write_state(directory, *paths):
    lines = [
        f'model_checkpoint_path: "{paths[-1]}"',
        *(f'all_model_checkpoint_paths: "{each}"' for each in paths),
    ]
    (directory / "checkpoint").write_text("\n".join(lines))


def test_latest_and_retention_follow_commit_order(tmp_path):
    save(tmp_path, 100, 200, 300, 10, 20, keep=3)
    assert numbers(tmp_path) == [300, 10, 20]
    assert version_at(tmp_path) == 20
    assert len(os.listdir(tmp_path)) == 7


def test_a_directory_can_be_moved(tmp_path):
    save(tmp_path / "a", 1, 2)
    (tmp_path / "a").rename(tmp_path / "b")
    save(tmp_path / "b", 3, keep=2)
    assert bundles(tmp_path / "b") == ["ckpt-2", "ckpt-3"]


def test_a_good_step_needs_overwrite_and_then_is_the_latest(tmp_path):
    save(tmp_path, 1, 2)
    with pytest.raises(formats.CheckpointExistsError, match="step 1 already exists.*overwrite=True"):
        save(tmp_path, 1, version=9, keep=1)
    assert (numbers(tmp_path), version_at(tmp_path / "ckpt-1")) == ([1, 2], 1)
    save(tmp_path, 1, version=9, overwrite=True)
    assert (numbers(tmp_path), version_at(tmp_path)) == ([2, 1], 9)


DAMAGES = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "flipped": lambda path: path.write_bytes(bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:]),
    "text": lambda path: path.write_bytes(b"not a checkpoint"),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_a_damaged_step_is_replaced(damage, suffix, tmp_path):
    save(tmp_path, 1, 2)
    damage(tmp_path / f"ckpt-2.{suffix}")
    save(tmp_path, 2, version=9)
    assert (numbers(tmp_path), version_at(tmp_path)) == ([1, 2], 9)


def test_a_step_that_is_gone_takes_no_place(tmp_path):
    save(tmp_path, 1, 2)
    (tmp_path / "ckpt-2.index").unlink()
    save(tmp_path, 3, keep=2)
    assert numbers(tmp_path) == [1, 3]
    assert not list(tmp_path.glob("ckpt-2*"))


def test_only_listed_steps_of_the_directory_itself_are_deleted(tmp_path):
    run = tmp_path / "run"
    spared = [
        "outside/ckpt-1",
        "outside/ckpt-2",
        "run/sub/ckpt-3",
        "run/best",
        "run/ckpt-99",
        "run/ckpt-4-copy",
    ]
    for name in [*spared, "run/ckpt-4"]:
        formats.write(tmp_path / name, tensors(1))
    (run / "ckpt-4.notes").write_text("mine")
    write_state(run, "../outside/ckpt-1", tmp_path / "outside/ckpt-2", "sub/ckpt-3", "best", "./ckpt-4")
    assert numbers(run) == [1, 2, 3, 4]
    save(run, 5, keep=1)
    assert [version_at(tmp_path / name) for name in spared] == [1] * len(spared)
    assert bundles(run) == ["best", "ckpt-4-copy", "ckpt-5", "ckpt-99"]
    assert (run / "ckpt-4.notes").exists()
    assert list(state_file.read(str(run / "checkpoint")).message.all_model_checkpoint_paths) == [
        b"best",
        b"ckpt-5",
    ]


def test_a_journal_cannot_name_what_is_outside_or_listed(tmp_path):
    formats.write(tmp_path / "ckpt-1", tensors(1))
    save(tmp_path / "run", 2)
    formats.write(tmp_path / "run/ckpt-7", tensors(7))
    names = ["../ckpt-1", str(tmp_path / "ckpt-1"), "ckpt-2"]
    (tmp_path / "run/.checkpoint.journal").write_text(
        json.dumps({"version": 1, "names": [*names, "ckpt-7"], "is_first": False})
    )
    save(tmp_path / "run", 3)
    assert [version_at(tmp_path / name) for name in ("ckpt-1", "run/ckpt-2")] == [1, 2]
    assert bundles(tmp_path / "run") == ["ckpt-2", "ckpt-3"]


def test_an_unlisted_bundle_is_found_by_number_and_not_replaced_unasked(tmp_path):
    save(tmp_path, 2)
    formats.write(tmp_path / "ckpt-1", tensors(1))
    assert numbers(tmp_path) == [2]
    assert StepDirectory(tmp_path).find(1).prefix == str(tmp_path / "ckpt-1")
    with pytest.raises(formats.CheckpointExistsError):
        save(tmp_path, 1)
    with pytest.raises(formats.CheckpointNotFoundError, match="no step 5. Its steps: 2"):
        StepDirectory(tmp_path).find(5)


def test_a_copy_with_absolute_paths_prunes_its_own_steps(tmp_path):
    for directory in ("first", "copy"):
        for step in (1, 2):
            formats.write(tmp_path / directory / f"model.ckpt-{step}", tensors(step))
            (tmp_path / directory / f"model.ckpt-{step}.meta").write_bytes(b"graph")
        write_state(tmp_path / directory, *(tmp_path / f"first/model.ckpt-{step}" for step in (1, 2)))
    save(tmp_path / "copy", 3, keep=2)
    assert bundles(tmp_path / "first") == ["model.ckpt-1", "model.ckpt-2"]
    assert bundles(tmp_path / "copy") == ["model.ckpt-2", "model.ckpt-3"]
    assert not list((tmp_path / "copy").glob("model.ckpt-1*"))


def test_without_a_state_file_the_files_tell_and_are_never_deleted(tmp_path):
    save(tmp_path, 10, 9)
    (tmp_path / "checkpoint").unlink()
    unfinished = {"version": 1, "names": ["ckpt-9", "ckpt-10"], "is_first": False}
    (tmp_path / ".checkpoint.journal").write_text(json.dumps(unfinished))
    assert numbers(tmp_path) == [9, 10]
    save(tmp_path, 11, keep=1)
    assert bundles(tmp_path) == ["ckpt-10", "ckpt-11", "ckpt-9"]


def test_a_damaged_state_file_stops_a_save(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "checkpoint").write_text("}{")
    with pytest.raises(formats.CorruptCheckpointError, match="state file"):
        save(tmp_path, 2, keep=1)
    assert bundles(tmp_path) == ["ckpt-1"]


def test_a_late_save_makes_as_many_calls_as_an_early_one(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    directory, calls = StepDirectory(tmp_path), {}

    def count(frame, event, argument):
        calls[step] = calls.get(step, 0) + 1

    for step in range(1, 101):
        sys.setprofile(count if step in (5, 100) else None)
        directory.save(step, *stream(step))
    sys.setprofile(None)
    assert calls[100] < 1.05 * calls[5]
    assert numbers(tmp_path) == list(range(1, 101))


def test_a_writer_sees_what_others_did_between_its_saves(tmp_path):
    directory = StepDirectory(tmp_path)
    for step in (1, 2):
        directory.save(step, *stream(step))
    (tmp_path / "ckpt-1.index").unlink()
    directory.save(3, *stream(3))
    assert numbers(tmp_path) == [2, 3]
    save(tmp_path, 4, keep=2)
    directory.save(5, *stream(5))
    assert (numbers(tmp_path), bundles(tmp_path)) == ([3, 4, 5], ["ckpt-3", "ckpt-4", "ckpt-5"])


def test_a_step_that_cannot_be_removed_is_tried_again(tmp_path, monkeypatch):
    def refuse(path, delete=storage.delete):
        if "ckpt-1" in path:
            raise formats.StorageError("cannot delete it: Permission denied.", path=path)
        delete(path)

    save(tmp_path, 1)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="could not be removed"):
        patch.setattr(storage, "delete", refuse)
        save(tmp_path, 2, 3, keep=1)
    assert bundles(tmp_path) == ["ckpt-1", "ckpt-3"]
    save(tmp_path, 4, keep=1)
    assert bundles(tmp_path) == ["ckpt-4"]


@pytest.mark.parametrize(("step", "keep"), [(-1, 1), (1 << 63, 1), (1.5, 1), (1, 0)])
def test_bad_numbers_are_refused(step, keep, tmp_path):
    with pytest.raises((ValueError, TypeError)):
        save(tmp_path, step, keep=keep, version=1)
    assert not os.listdir(tmp_path)


def test_steps_in_a_bucket(any_bucket):
    run = f"{any_bucket.url}/run"
    save(run, 1, 2, 3, keep=2)
    with pytest.raises(formats.CheckpointExistsError):
        save(run, 3, version=9, overwrite=True)
    storage.delete(f"{run}/ckpt-3.data-00000-of-00001")
    save(run, 3, version=9)
    assert (numbers(run), version_at(run), len(storage.list_directory(run))) == ([2, 3], 9, 5)


def _save_in_tensorflow(directory, steps):
    import tensorflow as tf

    manager = tf.train.CheckpointManager(
        tf.train.Checkpoint(w=tf.Variable(1.0)), directory, 2, checkpoint_name="net"
    )
    found = tf.train.latest_checkpoint(directory), list(manager.checkpoints)
    for step in steps:
        manager.save(step)
    return found


def test_tensorflows_manager_and_ours_take_turns(oracle, tmp_path):
    oracle(_save_in_tensorflow, str(tmp_path), [1, 2, 3])
    assert numbers(tmp_path) == [2, 3]
    save(tmp_path, 4, keep=2)
    latest, managed = oracle(_save_in_tensorflow, str(tmp_path), [5])
    assert (latest, managed) == (str(tmp_path / "net-4"), [str(tmp_path / f"net-{step}") for step in (3, 4)])
    assert (numbers(tmp_path), bundles(tmp_path)) == ([4, 5], ["net-4", "net-5"])
