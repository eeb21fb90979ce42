"""`savedmodel delta`, and the other commands on a delta."""

import json
import shutil

import numpy as np
import pytest

import formats
import restore
import savedmodel
from tests import corpus
from tests.formats.test_deltas import assert_holds, changed, flip, noise
from tests.savedmodel.cli.running import run
from tests.savedmodel.service.harness import Line

OLD = {"table": noise((1000, 64)), "head": noise(64)}
NEW = OLD | {"table": changed(OLD["table"], [0])}


@pytest.fixture(autouse=True)
def versions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    formats.write("old", OLD)
    formats.write("new.npz", NEW)


def test_a_delta_is_described_verified_and_made_whole(tmp_path):
    assert "1 unchanged, 1 by rows" in run("delta old new.npz a.delta").output
    run("delta a.delta new.npz b.delta")
    assert (
        f"base: {tmp_path}/a.delta, in a chain of 2 deltas from {tmp_path}/old"
        in run("inspect b.delta").output
    )
    report = json.loads(run("inspect a.delta --json").stdout)["delta"]
    assert (report["bytes"], report["whole_bytes"]) == ((tmp_path / "a.delta").stat().st_size, 256_256)
    assert run("verify b.delta").output.count("all checksums match") == 3
    run("diff b.delta new.npz")
    run("save b.delta whole.safetensors")
    (tmp_path / "old.index").unlink()
    assert_holds("whole.safetensors", NEW)


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json", "generation_config.json"])
def test_a_delta_records_its_config_and_never_lies_beside_another(tmp_path, name):
    configs = {
        "v1": {"scale": 1, "target_modules": ["q", "v"], "peft_version": "1"},
        "same": {"scale": 1, "target_modules": ["v", "q"], "peft_version": "2"},
        "other": {"scale": 2, "target_modules": ["q", "v"]},
    }
    for folder, config in configs.items():
        formats.write(f"{folder}/model.safetensors", NEW)
        (tmp_path / folder / name).write_text(json.dumps(config))
    with pytest.raises(formats.errors.UnsupportedError, match="another directory.*\n.*scale"):
        run("delta v1 other v1/next.delta")
    assert not (tmp_path / "v1/next.delta").exists()
    run("delta v1 other v2/next.delta")
    assert json.loads(json.loads(run("inspect v2 --json").stdout)["metadata"][name]) == configs["other"]
    run("delta v1 same v1/next.delta")


@pytest.mark.parametrize(("offset", "is_needed"), [(0, False), (5000, True)])
def test_verify_finds_damage_anywhere_in_a_chain(tmp_path, offset, is_needed):
    run("delta old new.npz a.delta")
    flip(tmp_path / "old.data-00000-of-00001", offset)
    report = json.loads(run("verify a.delta --json", status=1).stdout)
    assert [each["file"] for each in report["bases"][0]["damage"]] == [f"{tmp_path}/old.data-00000-of-00001"]
    assert bool(report["damage"]) == is_needed
    assert "DAMAGED" in "".join(run("verify a.delta", status=1).output.splitlines()[-2:])


def test_a_delta_of_saved_models_loads_and_can_be_made_whole(tmp_path):
    savedmodel.save(model := Line(1, 5000), "m/1")
    model.slope.assign(np.where(np.arange(5000), 1, 7).astype("f"))
    savedmodel.save(model, "trained")
    run("delta m/1 trained m/2")
    assert (tmp_path / "m/2/variables/variables.delta").stat().st_size < 2000
    assert "SavedModel, delta" in run("inspect m/2").output
    with pytest.raises(formats.CheckpointExistsError, match="holds a base"):
        run("delta m/2 trained m/1 --overwrite")
    with pytest.raises(formats.CheckpointExistsError, match="base of these deltas"):
        savedmodel.save(model, "m/1", overwrite=True)
    for _ in range(2):
        assert savedmodel.load("m/2").signatures["serving_default"](ids=[0, 1])["y"].tolist() == [7001, 1001]
        run("save m/2 m/2/variables/variables --overwrite")
    with formats.open("m/2") as whole, formats.open("trained") as trained:
        assert (whole.format, set(whole.tensors)) == ("bundle", set(trained.tensors))


def test_making_a_saved_model_whole_in_place_frees_the_later_ones_of_its_base(tmp_path):
    savedmodel.save(Line(1, 5000), "m/1")
    run("delta m/1 m/1 m/2")
    run("delta m/2 m/1 m/3")
    run("verify m/3")
    run("save m/2 m/2/variables/variables")
    shutil.rmtree("m/1")
    assert savedmodel.load("m/3").signatures["serving_default"](ids=[0])["y"].tolist() == [1001]


def test_making_a_file_whole_in_place_frees_the_later_ones_of_its_base(tmp_path):
    run("delta old new.npz v2/model.delta")
    run("delta v2 new.npz v3/model.delta")
    run("save v2 v2/model.delta --format safetensors --overwrite")
    (tmp_path / "old.index").unlink()
    assert_holds("v2", NEW)
    assert_holds("v3", NEW)


@pytest.mark.heavy
@pytest.mark.parametrize("name", corpus.names())
def test_any_real_file_may_be_a_base(name):
    try:
        tensors = restore.load(corpus.path(name)).result()
    except formats.CheckpointError:
        assert not corpus.answers(name).get("tensors")
        return
    formats.write("same.delta", tensors, base=corpus.path(name))
    assert_holds("same.delta", tensors)
