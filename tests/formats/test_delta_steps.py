"""Directories of steps in which only some are whole."""

import itertools
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import formats
from formats.opening import open_alone
from formats.steps.directory import DAMAGE, StepDirectory
from formats.storage.local import LocalFile
from formats.writing import describe
from tests.formats import faults
from tests.formats.test_deltas import flip


def table(version):
    array = np.arange(4000, dtype=np.float32).reshape(500, 8)
    array[version] = -1
    return array


def save(directory, *steps, version=None, overwrite=False, **options):
    for step in steps:
        array = table(step if version is None else version)
        StepDirectory(directory, **options).save(step, [describe("w", array)], [array], overwrite=overwrite)


def version_at(path):
    with formats.open(path) as checkpoint:
        array = checkpoint.read("w")
    np.testing.assert_array_equal(array, table(version := int(array[:, 0].argmin())))
    return version


def versions(directory):
    return {each.number: version_at(each.prefix) for each in StepDirectory(directory).steps()}


def saves(directory):
    return sorted(name for name in os.listdir(directory) if name.endswith((".index", ".delta")))


def test_a_base_stays_while_a_kept_step_needs_it(tmp_path):
    save(tmp_path, 1, 2, 3, 4, keep=2, full_every=3)
    assert saves(tmp_path) == ["ckpt-1.index", "ckpt-2.delta", "ckpt-3.delta", "ckpt-4.index"]
    save(tmp_path, 5, keep=2, full_every=3)
    assert saves(tmp_path) == ["ckpt-4.index", "ckpt-5.delta"]
    assert (versions(tmp_path), version_at(tmp_path)) == ({4: 4, 5: 5}, 5)
    assert (tmp_path / "ckpt-5.delta").stat().st_size < 500
    save(tmp_path, 6, keep=1)
    assert saves(tmp_path) == ["ckpt-6.index"]


@settings(max_examples=15)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=9), st.integers(1, 4), st.integers(1, 4))
def test_any_order_of_saves_keeps_every_listed_step_right(tmp_path_factory, steps, keep, full_every):
    directory, expected = tmp_path_factory.mktemp("run"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        for version, step in enumerate(steps):
            save(directory, step, version=version, overwrite=True, keep=keep, full_every=full_every)
            expected.pop(step, None)
            expected[step] = version
            found = list(versions(directory).items())
            assert found[-keep:] == list(expected.items())[-keep:]
            assert set(found) <= expected.items() and len(found) < keep + full_every
            assert len(saves(directory)) == len(found) and version_at(directory) == version


def test_a_step_after_a_damaged_one_does_not_depend_on_the_damage(tmp_path):
    save(tmp_path, 1, 2, full_every=9)
    flip(tmp_path / "ckpt-1.data-00000-of-00001", 9000)
    with pytest.warns(RuntimeWarning, match="storing a tensor whole"):
        save(tmp_path, 3, full_every=9)
    assert version_at(tmp_path) == 3
    (tmp_path / "ckpt-1.index").unlink()
    save(tmp_path, 4, full_every=9)
    assert version_at(tmp_path) == 4 and "ckpt-4.index" in saves(tmp_path)


@pytest.mark.parametrize("offset", [0, 8], ids=["magic", "version"])
def test_a_damaged_header_does_not_stop_the_saves(tmp_path, offset):
    save(tmp_path, 1, 2, full_every=9)
    flip(tmp_path / "ckpt-2.delta", offset)
    with pytest.raises(DAMAGE):  # a restore passes over damage
        formats.open(tmp_path)
    save(tmp_path, 3, full_every=9)
    assert version_at(tmp_path) == 3


def test_a_bad_sector_in_the_base_does_not_stop_the_saves(tmp_path, monkeypatch):
    save(tmp_path, 1, full_every=9)
    read_into = LocalFile.read_into

    def read_all_but_data(file, buffer, offset):
        if ".data-" in file.path:
            raise formats.StorageError("cannot read: Input/output error.", path=file.path)
        read_into(file, buffer, offset)

    monkeypatch.setattr(LocalFile, "read_into", read_all_but_data)
    with pytest.warns(RuntimeWarning, match="storing a tensor whole"):
        save(tmp_path, 2, full_every=9)
    assert version_at(tmp_path) == 2


@pytest.mark.parametrize("open_path", [formats.open, open_alone])
@pytest.mark.parametrize("moment", range(12))
def test_a_reader_follows_a_writer_that_prunes_its_chain(tmp_path, open_path, moment):
    save(tmp_path, 1, 2, 3, keep=1, full_every=3)
    opens = itertools.count()

    def overtake(call):
        if call == "open" and next(opens) == moment:
            save(tmp_path, 4, keep=1, full_every=3)

    with faults.before_each_step(overtake):
        checkpoint = open_path(tmp_path)
    save(tmp_path, 5, keep=1)
    with checkpoint:
        assert checkpoint.read("w").tobytes() == table(3 if checkpoint.format == "delta" else 4).tobytes()


def test_saving_a_damaged_step_again_drops_the_deltas_that_it_spoilt(tmp_path):
    save(tmp_path, 1, 2, 3, 4, full_every=9)
    (tmp_path / "ckpt-2.delta").write_bytes(b"")
    save(tmp_path, 2, version=20, full_every=9)
    assert versions(tmp_path) == {1: 1, 2: 20}
    assert saves(tmp_path) == ["ckpt-1.index", "ckpt-2.index"]


def test_deltas_are_found_without_the_state_file(tmp_path):
    save(tmp_path, 1, 2, full_every=9)
    (tmp_path / "checkpoint").unlink()
    assert versions(tmp_path) == {1: 1, 2: 2}


def test_steps_in_a_bucket(any_bucket):
    save(any_bucket / "run", 1, 2, 3, 4, 5, keep=1, full_every=3)
    save(any_bucket / "run", 5, version=9, overwrite=True, full_every=3)
    assert versions(any_bucket / "run") == {4: 4, 5: 9}
    assert not [key for key in any_bucket.keys() if key.endswith(".delta")]  # noqa: SIM118


@pytest.mark.parametrize("full_every", [0, 102])
def test_full_every_is_bounded(tmp_path, full_every):
    with pytest.raises(ValueError, match="full_every must be from 1 to 101"):
        StepDirectory(tmp_path, full_every=full_every)


def latest_by_tensorflow(directory):
    import tensorflow as tf

    manager = tf.train.CheckpointManager(tf.train.Checkpoint(), directory, max_to_keep=None)
    prefix = tf.train.latest_checkpoint(directory)
    return manager.checkpoints, tf.train.load_variable(prefix, "w")


def test_tensorflow_finds_the_latest_whole_step(tmp_path, oracle):
    save(tmp_path, 1, 2, 3, 4, 5, full_every=3)
    listed, array = oracle(latest_by_tensorflow, str(tmp_path))
    assert listed == [f"{tmp_path}/ckpt-1", f"{tmp_path}/ckpt-4"]
    np.testing.assert_array_equal(array, table(4))


@pytest.mark.parametrize(
    ("old", "new"), [("\n", "\r\n"), ("\n", "\r"), ("\n", "\n  "), ("# ", "#"), ("# ", "#\N{NO-BREAK SPACE}")]
)
def test_a_state_file_that_an_editor_respaced_still_lists_its_deltas(tmp_path, old, new):
    save(tmp_path, 1, 2, 3, full_every=3)
    state = tmp_path / "checkpoint"
    state.write_bytes(state.read_text().replace(old, new).encode())
    assert (versions(tmp_path), version_at(tmp_path)) == ({1: 1, 2: 2, 3: 3}, 3)
