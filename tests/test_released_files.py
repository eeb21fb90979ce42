"""Stored data keeps opening, whole."""

import shutil

import numpy as np
import pytest

import formats
import restore
import savedmodel
from tests.formats.samples import assert_same, flip, read_all
from tests.released_files import DIRECTORY, METADATA, NUMBERS, STATE, WITH_STRINGS, Ranker

FILES = {"model.h5": WITH_STRINGS, "model.safetensors": NUMBERS, "model.npz": NUMBERS, "bundle": WITH_STRINGS}


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(DIRECTORY, tmp_path / "released")


@pytest.mark.parametrize("name", FILES)
def test_values(name):
    assert_same(read_all(DIRECTORY / name), FILES[name])
    assert_same(restore.load(DIRECTORY / name).result(), FILES[name])


@pytest.mark.parametrize("name", ["model.h5", "model.safetensors"])
def test_our_checksums_and_metadata_still_count(name, released):
    flip(released / name, NUMBERS["w"].tobytes())
    with formats.open(released / name) as checkpoint:
        assert checkpoint.index.metadata == METADATA
        assert all(info.checksummed for info in checkpoint.tensors.values())
        with pytest.raises(formats.CorruptCheckpointError, match="checksum mismatch"):
            checkpoint.read("w")


def test_a_saved_model():
    assert savedmodel.load(DIRECTORY / "ranker").functions["score"](np.int32([2, 0])).tolist() == [10, 2]


def test_a_mapping_comes_back_in_its_own_types(released):
    with savedmodel.CheckpointManager(released / "mapping") as manager:
        assert repr(manager.load()) == repr(STATE)


def test_a_run_resumes_and_its_journal_clears_the_dead_save(released):
    model, run = Ranker(0), released / "run"
    assert list(run.glob("*-3.*"))
    with savedmodel.CheckpointManager(run) as manager:
        assert manager.restore({"model": model}, allow_extra=True) == 2
        assert model.score(np.int32([2])).tolist() == [20]
        assert manager.load()["epoch"] == 3
        assert manager.restore(model, step=1) == 1
        assert model.score(np.int32([2])).tolist() == [10]
        manager.save(model, step=4).result()
        assert manager.steps == [1, 2, 4]
    assert not list(run.glob("*-3.*"))
