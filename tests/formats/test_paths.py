import os
import shutil

import numpy as np
import pytest

import formats
from tests.formats.samples import read_all


def step_at(path):
    return int(read_all(path)["step"])


@pytest.fixture
def run(tmp_path):
    directory = tmp_path / "my run [模型] *"
    for step in (1, 2, 3):
        formats.write(directory / f"ckpt-{step}", {"step": np.int64(step)})
    (directory / "ckpt-2.meta").write_bytes(b"\n\x08a graph")
    (directory / "checkpoint").write_text('model_checkpoint_path: "ckpt-2"\n')
    return directory


@pytest.mark.parametrize(
    "tail",
    ["", "/", "/.", "/checkpoint", "/ckpt-2", "/ckpt-2.index", "/ckpt-2.meta", "/ckpt-2.data-00000-of-00001"],
)
def test_any_name_for_a_checkpoint(run, tail, monkeypatch):
    assert step_at(f"{run}{tail}") == 2
    monkeypatch.setenv("HOME", str(run.parent))
    assert step_at(f"~/{run.name}{tail}") == 2
    monkeypatch.chdir(run)
    assert step_at(tail.lstrip("/") or ".") == 2


@pytest.mark.parametrize(
    "text",
    [
        '\ufeffmodel_checkpoint_path: "ckpt-2"\r\nall_model_checkpoint_paths: "ckpt-2"\r\n',
        "# the best so far\n\n  model_checkpoint_path :\t'ck' \"pt\\0552\"",
        'model_checkpoint_path: "/gone/for/good/ckpt-2"',
        'model_checkpoint_path: "C:\\\\runs\\\\old\\\\ckpt-2"',
        'model_checkpoint_path: "gs://bucket/run/ckpt-2"',
        'model_checkpoint_path: "./runs/old/ckpt-2"',
        'a_later_field: 3\nmodel_checkpoint_path: "ckpt-2"',
    ],
)
def test_state_files_as_they_are_found(run, text):
    (run / "checkpoint").write_bytes(text.encode())
    assert step_at(run) == 2


@pytest.mark.parametrize("spelling", ["模型", r"\346\250\241\345\236\213"])
def test_a_state_file_with_a_chinese_name(run, spelling):
    formats.write(run / "模型", {"step": 9})
    (run / "checkpoint").write_bytes(f'model_checkpoint_path: "{spelling}"'.encode())
    assert step_at(run) == 9


def test_a_copy_opens_its_own_files_and_only_then_those_elsewhere(run, tmp_path):
    (run / "checkpoint").write_bytes(f'model_checkpoint_path: "{run}/ckpt-2"'.encode())
    copy = shutil.copytree(run, tmp_path / "copy")
    formats.write(copy / "ckpt-2", {"step": 20}, overwrite=True)
    assert step_at(copy) == 20
    (copy / "ckpt-2.index").unlink()
    assert step_at(copy) == 2


def test_a_stale_state_file_never_opens_another_step(run):
    (run / "ckpt-2.index").unlink()
    with pytest.raises(formats.CheckpointNotFoundError, match=r"(?s)names 'ckpt-2'.*ckpt-1.*ckpt-3"):
        formats.open(run)
    for name in ("ckpt-2", "ckpt-2.data-00000-of-00001"):
        with pytest.raises(formats.CheckpointNotFoundError, match=r"ckpt-2\.index is missing"):
            formats.open(run / name)


def test_an_ambiguous_directory_lists_its_candidates(run):
    (run / "checkpoint").unlink()
    with pytest.raises(formats.CheckpointError, match=r"(?s)several.*ckpt-1.*ckpt-2.*ckpt-3"):
        formats.open(run)
    with pytest.raises(FileNotFoundError, match="my run"):
        formats.open(run.parent)


def test_a_mistyped_prefix_gets_the_nearest(run):
    with pytest.raises(FileNotFoundError, match="nearest: 'ckpt-"):
        formats.open(run / "ckpt-22")


def test_a_saved_model_with_and_without_its_variables(tmp_path):
    (tmp_path / "saved_model.pbtxt").write_text('meta_graphs { graph_def { node { op: "RestoreV2" } } }')
    with pytest.raises(formats.CheckpointNotFoundError, match=r"variables\.index is missing"):
        formats.open(tmp_path)
    formats.write(tmp_path / "variables" / "variables", {"step": 4})
    assert [step_at(tmp_path / name) for name in ("", "variables", "saved_model.pbtxt")] == [4, 4, 4]


def test_a_pipe_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(formats.CheckpointNotFoundError, match="not a regular file"):
        formats.open(tmp_path / "pipe")


def test_control_characters_in_a_path_stay_text(tmp_path):
    with pytest.raises(formats.CheckpointNotFoundError) as caught:
        formats.open(tmp_path / "a\x1b[2J\nb")
    assert str(caught.value).isprintable()
