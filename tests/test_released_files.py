"""Stored data keeps opening, whole."""

import shutil

import numpy as np
import pytest

import formats
import restore
import savedmodel
from tests import released_deltas
from tests.formats.samples import assert_same, flip, read_all
from tests.released_deltas import version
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


@pytest.fixture
def deltas(tmp_path):
    return shutil.copytree(released_deltas.DIRECTORY, tmp_path / "released")


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_delta_chain_over_checksummed_safetensors(deltas, number):
    assert_same(restore.load(deltas / f"v{number}").result(), version(number))
    flip(deltas / "v1" / "model.safetensors", version(1)["same"].tobytes())
    with pytest.raises(formats.CorruptCheckpointError):
        restore.load(deltas / f"v{number}")["same"].result()


def test_a_run_of_deltas_opens_and_goes_on(deltas):
    with savedmodel.CheckpointManager(deltas / "run", keep=4, full_every=10) as manager:
        manager.save(version(4), step=4).result()
        assert manager.steps == [1, 2, 3, 4]
        for step in manager.steps:
            assert_same(manager.load(step=step), version(step))


def test_a_list_comes_back_as_one(deltas):
    with savedmodel.CheckpointManager(deltas / "list") as manager:
        assert repr(manager.load()) == repr(released_deltas.LIST_STATE)


def resume_in_pytorch(directory):
    import torch

    state, answers = released_deltas.training_state(0), torch.load(directory / "answers.pt")
    with savedmodel.CheckpointManager(directory / "pytorch") as manager:
        assert manager.restore(state) == state["epoch"] == 2
    optimizer = state["optimizer"].state_dict()
    torch.testing.assert_close(state["model"].state_dict(), answers["model"], rtol=0, atol=0)
    torch.testing.assert_close(optimizer["state"], answers["optimizer"]["state"], rtol=0, atol=0)
    assert optimizer["param_groups"] == answers["optimizer"]["param_groups"]
    assert state["scheduler"].state_dict() == answers["scheduler"]
    assert state["model"][2].weight is state["model"][0].weight


def test_a_pytorch_step_resumes(deltas, oracle):
    oracle(resume_in_pytorch, deltas)


def test_a_step_of_four_ranks_opens_in_one_process():
    manager = savedmodel.CheckpointManager(DIRECTORY.with_name("released-ranks"))
    with pytest.raises(formats.MismatchError, match="'position' differs between the 4 ranks"):
        manager.load()
    table = np.arange(12, dtype=np.float32).reshape(4, 3)
    expected = {"table": table, "epoch": 3, "stage0": np.arange(1), "stage1": np.arange(2)}
    assert repr(manager.load(allow_missing=True)) == repr(expected)
    assert restore.load(manager.directory, subtree="position").result() == {
        "rank0": 0,
        "rank1": 1,
        "rank2": 2,
    }
