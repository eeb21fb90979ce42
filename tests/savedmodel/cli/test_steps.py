"""`savedmodel steps`, and `inspect` of a step."""

import json
import math

import numpy as np
import pytest

import formats
import savedmodel
from tests.savedmodel.cli.running import run


@pytest.fixture(autouse=True)
def training_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with savedmodel.CheckpointManager("run", keep=1, keep_best=("loss", "min"), full_every=2) as manager:
        for step, loss in enumerate([0.5, 0.25, 1, 1, math.nan], 1):
            manager.save({"model": {"layer.0.w": np.zeros(500)}}, step, metrics={"loss": np.float32(loss)})


def test_steps_lists_times_sizes_metrics_and_bases(tmp_path):
    report = json.loads(run("steps run --json").stdout)
    assert (report["best"], report["latest"], savedmodel.CheckpointManager("run").best) == (2, 5, 2)
    rows = [(each["step"], each["base"], each["metrics"]["loss"]) for each in report["steps"]]
    assert rows == [(1, None, 0.5), (2, 1, 0.25), (5, None, "nan")]
    assert sum(each["bytes"] for each in report["steps"]) == sum(
        path.stat().st_size for path in tmp_path.glob("run/ckpt-*")
    )
    header, _, second, _ = run("steps run").stdout.splitlines()
    assert (header.split(), second.split()[-3:]) == (
        ["step", "saved", "size", "base", "loss"],
        ["1", "0.25", "best"],
    )


def test_the_parent_of_a_run_and_a_typo_are_no_empty_runs():
    with pytest.raises(formats.UnsupportedError, match="run/ckpt-5"):
        savedmodel.CheckpointManager(".").load()
    with pytest.raises(formats.CheckpointNotFoundError):
        run("steps rnu")


@pytest.mark.parametrize("arguments", ["run", "run/ckpt-2", "run --only model.layer.*"])
def test_inspect_gives_a_step_dotted_names(arguments):
    text = run(f"inspect {arguments}").stdout
    assert "\nmodel.layer.0.w " in text and "ATTRIBUTES" not in text


def test_inspect_still_takes_stored_names():
    assert "ATTRIBUTES" in run("inspect run --only model/*").stdout
    assert "ATTRIBUTES" in run("inspect run --json").stdout
