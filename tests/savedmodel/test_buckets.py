"""Models, steps and commands, with URLs in place of paths."""

import json

import numpy as np
import pytest

import formats
import savedmodel
from formats.errors import CheckpointExistsError
from tests.savedmodel.cli.test_models import output_of
from tests.savedmodel.declared_models import Ranker

BATCH = {"ids": np.array([0, 2], np.int32)}


def ranker(scale=1.0):
    return Ranker(np.arange(12, dtype=np.float32).reshape(3, 4) * np.float32(scale / 50), np.float32(0.1))


def assert_scores(model, scale=1.0):
    np.testing.assert_array_equal(
        model.functions["score"](BATCH)["scores"], ranker(scale).score(BATCH)["scores"]
    )


async def test_a_model_is_saved_once_and_loaded(any_bucket):
    url = any_bucket / "ranker/1"
    any_bucket.put("ranker/1/variables/variables.index", b"left by a dead writer")
    with pytest.raises(formats.CheckpointError):
        savedmodel.load(url)
    savedmodel.save(ranker(), url)
    for overwrite in (False, True):
        with pytest.raises(CheckpointExistsError, match="Save under a new name"):
            savedmodel.save(ranker(2), url, overwrite=overwrite)
    for model in (savedmodel.load(url), await savedmodel.load_async(f"{url}/saved_model.pb")):
        with model:
            assert_scores(model)
    with pytest.raises(formats.CheckpointNotFoundError, match=f"Try '{url}'"):
        savedmodel.load(any_bucket / "ranker")


def test_a_models_graph_is_uploaded_last(bucket):
    savedmodel.save(ranker(), bucket / "ranker")
    puts = [each for each in bucket.proxy.requests if each.method == "PUT" and ".saving" not in each.target]
    assert [request.target.endswith("saved_model.pb") for request in puts] == [False, False, True]


def test_a_manager_keeps_the_last_steps(any_bucket):
    with savedmodel.CheckpointManager(any_bucket / "run/", keep=2) as manager:
        assert manager.restore(ranker()) is None
        for step in (1, 2, 3):
            manager.save(ranker(step), step=step).result()
    assert any_bucket.keys() == [
        "run/checkpoint",
        *(f"run/ckpt-{step}.{kind}" for step in (2, 3) for kind in ("data-00000-of-00001", "index")),
    ]
    model, manager = ranker(0), savedmodel.CheckpointManager(any_bucket / "run", keep=2)
    with pytest.raises(CheckpointExistsError):
        manager.save(model, step=3, overwrite=True).result()
    assert manager.restore(model) == 3
    assert_scores(model, 3)
    model.restore(any_bucket / "run/ckpt-2").result()
    assert_scores(model, 2)


def test_every_command_takes_urls(any_bucket, tmp_path):
    model, copy = any_bucket / "ranker", any_bucket / "date=1/m.safetensors"
    savedmodel.save(ranker(), model)
    np.save(tmp_path / "ids.npy", BATCH["ids"])
    any_bucket.put("ids.npy", tmp_path / "ids.npy")
    assert "serving_default" in output_of("inspect", model)
    assert "func.func" in output_of("inspect", model, "--mlir")
    output_of("verify", model)
    output_of("save", model, copy)
    output_of("restore", copy, "--out", any_bucket / "m.h5")
    output_of("diff", any_bucket / "m.h5", copy)
    output_of("save", copy, f"ids={any_bucket / 'ids.npy'}", any_bucket / "run", "--step", 1, "--keep", 1)
    assert "ids" in output_of("diff", any_bucket / "run", copy, status=1)
    output_of("freeze", model, any_bucket / "frozen")
    answer = output_of("run", any_bucket / "frozen", "--input", f"ids={any_bucket / 'ids.npy'}", "--json")
    assert json.loads(answer) == json.loads(output_of("run", model, "--input", "ids=[0, 2]", "--json"))
