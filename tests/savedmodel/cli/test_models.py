"""The commands that work on a SavedModel's graph: run, freeze and a part of inspect."""

import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import savedmodel
from savedmodel.cli import app
from tests import corpus
from tests.savedmodel import graphs


def output_of(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def path(tmp_path):
    model = graphs.scorer()
    model.signature("odd\x1b[2J", ["x"], y=model.add("custom", "SomebodysOp", "x"))
    return model.write(tmp_path / "model")


def test_run_takes_json_and_npy_files(path, tmp_path):
    np.save(tmp_path / "x.npy", np.float32([3, 4]))
    for value in ("[3, 4]", tmp_path / "x.npy"):
        arguments = "run", path, "--signature", "shift", "--input", f"x={value}"
        assert json.loads(output_of(*arguments, "--json")) == {"y": [4, 6]}
    assert output_of(*arguments) == "y: float32 [2]\n[4., 6.]\n"


def test_run_reads_an_npy_file_as_save_does(path, tmp_path):
    file = tmp_path / "X.NPY"
    arguments = "run", path, "--signature", "shift", "--tags", " serve,", "--input", f"x={file}", "--json"
    with file.open("wb") as stream:
        np.save(stream, np.array([3, 4], ">f8"))
    assert json.loads(output_of(*arguments)) == {"y": [4, 6]}
    with file.open("wb") as stream:
        np.savez(stream, a=[1], b=[2])
    with pytest.raises(savedmodel.MismatchError, match="must hold one array"):
        output_of(*arguments)


def test_run_chooses_the_only_signature_and_takes_text_and_bytes(tmp_path):
    arguments = (
        "run",
        graphs.vocabulary().write(tmp_path),
        "--json",
        "--input",
        'words=["blue", {"b64": "cmVk"}]',
    )
    assert json.loads(output_of(*arguments)) == {"ids": [2, 0]}


@pytest.mark.parametrize("inputs", [["x"], ["x=[1,"], ["x=1", "x=2"], ['x={"a": 1}']])
def test_a_malformed_input_is_wrong_usage(path, inputs):
    assert "Invalid value" in output_of("run", path, *(f"--input={each}" for each in inputs), status=2)


def test_a_users_mistake_has_no_traceback(path):
    command = [sys.executable, "-m", "savedmodel", "run", path, "--signature", "shift", "--input", "x=[1]"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "error: function 'shift': input ('x',): expected float32[2], got shape (1,).\n"


@pytest.mark.parametrize("case", ["keras3-zip", "h5-keras2.4-lstm"])
def test_run_tells_a_keras_file_how_to_export_itself(case):
    with pytest.raises(savedmodel.CheckpointNotFoundError, match=r"model\.export\("):
        output_of("run", corpus.path(case))


def test_inspect_shows_variables_functions_and_missing_ops(path):
    report = json.loads(output_of("inspect", path, "--json"))
    signatures = {each["name"]: each for each in report["signatures"]}
    assert signatures["lookup"]["inputs"] == [{"index_path": ["ids"], "dtype": "int32", "shape": [None]}]
    assert (signatures["count"]["writes"], report["variables"][0]["container"]) == (["calls"], "rank")
    text = output_of("inspect", path)
    assert "missing ops: SomebodysOp" in text and "\x1b" not in text
    mlir = output_of("inspect", path, "--mlir")
    assert 'tf_saved_model.index_path = ["ids"]' in mlir and '"odd\\1B[2J"' in mlir


def test_inspect_needs_no_tags(tmp_path):
    model = graphs.Model(tags=["train"])
    model.message.meta_graphs.add(meta_info_def={"tags": ["eval"]})
    assert "tags: ['train'] (--tags chooses among the others: [['eval']])" in output_of(
        "inspect", model.write(tmp_path)
    )
    assert json.loads(output_of("inspect", tmp_path, "--tags", "eval", "--json"))["tags"] == ["eval"]


def test_freeze(path, tmp_path):
    assert "4 signatures; 1 of 4 variables left" in output_of("freeze", path, tmp_path / "frozen")
    assert savedmodel.load(tmp_path / "frozen").signatures["shift"](x=[0, 0])["y"].tolist() == [1, 2]
    assert json.loads(output_of("freeze", path, tmp_path / "frozen", "--overwrite", "--json"))[
        "variables"
    ] == ["calls"]
