"""A state file that is damaged or edited, the journal, and the steps that a run keeps."""

import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import formats
from formats import storage
from formats.steps.directory import StepDirectory
from formats.steps.journal import Journal
from formats.writing import describe
from tests.formats.test_delta_steps import save, saves, table, version_at, versions
from tests.formats.test_directories import fill

SEALED = Path(__file__).parents[1] / "data/sealed-run"


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def train(directory, losses, first=1, **options):
    for step, loss in enumerate(losses, first):
        metrics = None if loss is None else {"loss": loss}
        StepDirectory(directory, **options).save(
            step, [describe("w", table(step))], [table(step)], metrics=metrics
        )


def flips(data):
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        yield bytes(flipped)


def latest_by_path(directory):
    with formats.open(directory) as checkpoint:
        return checkpoint.path


def test_the_stored_fixture_opens_whole():
    directory = StepDirectory(SEALED)
    history = directory.history()
    assert history.milestones == (100, "loss", "min")
    assert {step: dict(each.metrics) for step, each in history.steps.items()} == {
        1: {},
        2: {"loss": 0.5},
        3: {},
    }
    with formats.open(SEALED) as checkpoint:
        assert (directory.best(), checkpoint.format, checkpoint.read("w")[0]) == (2, "delta", 3)
    assert Journal(str(SEALED), set).read() == ["ckpt-4"]


def test_no_flipped_bit_in_the_state_file_changes_a_result(tmp_path):
    run = shutil.copytree(SEALED, tmp_path / "run", ignore=shutil.ignore_patterns(".*"))
    readers = [latest_by_path, lambda path: StepDirectory(path).history()]

    def outcome(read):
        try:
            return read(run)
        except formats.CheckpointError as error:
            assert "Choose a save" in str(error)

    expected = list(map(outcome, readers))
    assert all(expected)
    with open(run / "checkpoint", "r+b", buffering=0) as file:
        for data in flips(file.read()):
            os.pwrite(file.fileno(), data, 0)
            assert list(map(outcome, readers)) in (expected, [None, None]), data


def test_no_flipped_bit_in_the_journal_changes_it(tmp_path):
    run = shutil.copytree(SEALED, tmp_path / "run")
    with open(run / ".checkpoint.journal", "r+b", buffering=0) as file:
        for data in flips(file.read()):
            os.pwrite(file.fileno(), data, 0)
            assert Journal(str(run), set).read() == ["ckpt-4"]


def unsealed(text):
    return "".join(line for line in text.splitlines(True) if "checksum" not in line)


FAULTS = {
    "rolled back": lambda text: text.replace("ckpt-4", "ckpt-1", 1),
    "empty": lambda text: "",
    "garbage": lambda text: "}{",
    "cut": lambda text: text[: text.rindex("#")],
    "unsealed and rolled back": lambda text: unsealed(text).replace("ckpt-4", "ckpt-1", 1),
    "unsealed, with a wrong base": lambda text: unsealed(text).replace('"ckpt-4", 1', '"ckpt-6", 1'),
    "without its comments": lambda text: text[: text.index("#")],
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_faulty_state_file_is_refused_and_its_advice_loses_nothing(tmp_path, fault):
    train(tmp_path, [3, 1, 2, 4, 5, 6], full_every=3)
    (tmp_path / "checkpoint").write_text(fault((tmp_path / "checkpoint").read_text()))
    directory = StepDirectory(tmp_path)
    for read in (lambda: formats.open(tmp_path), directory.steps):
        with pytest.raises(formats.CorruptCheckpointError, match="(?s)Choose a save.*ckpt-1.*ckpt-6"):
            read()
    assert version_at(directory.find(6).prefix) == version_at(tmp_path / "ckpt-6") == 6
    directory.save(7, [describe("w", table(7))], [table(7)])
    assert version_at(tmp_path) == directory.steps()[-1].number == 7
    assert [version_at(directory.find(step).prefix) for step in range(1, 8)] == [*range(1, 8)]


def test_mending_keeps_every_step_and_its_metrics(tmp_path):
    train(tmp_path, [3, 1, 2, 4], full_every=3)
    (tmp_path / "checkpoint").write_text(FAULTS["rolled back"]((tmp_path / "checkpoint").read_text()))
    directory = StepDirectory(tmp_path, keep=1, keep_best=("loss", "min"))
    with pytest.raises(formats.CorruptCheckpointError, match="move the state file away"):
        directory.save(5, [describe("w", table(5))], [table(5)])
    directory.find(4)
    directory.save(5, [describe("w", table(5))], [table(5)])
    assert (versions(tmp_path), directory.best()) == ({step: step for step in range(1, 6)}, 2)


@pytest.mark.parametrize("full_every", [1, 9])
@pytest.mark.parametrize("fault", ["stale", "deleted"])
def test_a_state_file_that_its_directory_contradicts_is_refused(tmp_path, fault, full_every):
    save(tmp_path, 1, 2, full_every=full_every)
    stale = (tmp_path / "checkpoint").read_bytes()
    save(tmp_path, 3, full_every=full_every)
    if fault == "stale":
        (tmp_path / "checkpoint").write_bytes(stale)
    else:
        for path in tmp_path.glob("ckpt-3.*"):
            path.unlink()
    for read in (lambda: formats.open(tmp_path), StepDirectory(tmp_path).steps):
        with pytest.raises(formats.CheckpointError, match="ckpt-3.*Choose a save"):
            read()
    save(tmp_path, 4, full_every=full_every)
    assert versions(tmp_path) == {1: 1, 2: 2, 4: 4}


@pytest.mark.parametrize("step", [11, 20])
def test_a_run_that_another_writer_took_on_from_its_whole_step(tmp_path, step):
    save(tmp_path, 10, 20, 30, full_every=9)
    formats.write(tmp_path / "theirs", {"w": table(step)})
    for path in tmp_path.glob("theirs.*"):
        path.rename(tmp_path / path.name.replace("theirs", f"ckpt-{step}"))
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "ckpt-{step}"')
    assert (version_at(tmp_path), versions(tmp_path)) == (step, {step: step})
    save(tmp_path, 21)
    assert version_at(tmp_path) == 21


def test_a_failed_save_without_a_state_file_deletes_no_step(tmp_path):
    save(tmp_path, 1, 2, 3, full_every=9)
    (tmp_path / "checkpoint").unlink()
    with pytest.raises(formats.MismatchError):
        StepDirectory(tmp_path).save(1, [describe("w", table(1))], iter([]), overwrite=True)
    assert versions(tmp_path) == {1: 1, 2: 2, 3: 3}


def test_milestones_stay_with_their_bases_also_for_a_writer_that_omits_them(tmp_path):
    options = {"keep": 1, "full_every": 3}
    train(tmp_path, [math.nan, 1, None, 1, 3], keep_every=5, keep_best=("loss", "min"), **options)
    train(tmp_path, [2, 2, 2, 2, 2], first=6, **options)
    assert (versions(tmp_path), StepDirectory(tmp_path).best()) == ({1: 1, 2: 2, 4: 4, 5: 5, 10: 10}, 2)
    assert StepDirectory(tmp_path, keep_best=("loss", "max")).best() == 5
    train(tmp_path, [np.float32(0.5)], first=11, **options)
    assert saves(tmp_path) == ["ckpt-10.index", "ckpt-11.delta", "ckpt-4.index", "ckpt-5.delta"]


@pytest.mark.parametrize(
    "options", [{"keep_every": 0}, {"keep_best": "loss"}, {"keep_best": ("loss", "low")}]
)
def test_bad_milestones_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        StepDirectory(tmp_path, **options)


@pytest.mark.parametrize(
    "name",
    [
        "step-100/__0_0.distcp",
        "100/default/_METADATA",
        "outputs/day/hour/lightning_logs/version_0/checkpoints/last.ckpt",
        "checkpoint-500/pytorch_model.bin",
        "checkpoints/checkpoint_0/model.safetensors",
        "epoch-03.weights.h5",
        "export/1/saved_model.pb",
        "model.ckpt-5.index",
        "checkpoint.pth.tar",
        "latest",
    ],
)
def test_another_tools_run_is_never_taken_for_an_unused_directory(tmp_path, name):
    for log in (
        "events.out.tfevents.1.host.0",
        "logs/train.log",
        "eval/predictions.npy",
        "training_args.bin",
    ):
        (fill((tmp_path / log).parent) / os.path.basename(log)).write_text("text")
    directory = StepDirectory(tmp_path)
    directory.check_unused()
    shutil.copy(SEALED.parent / "tools/zip.pt", fill((tmp_path / name).parent) / os.path.basename(name))
    with pytest.raises(formats.UnsupportedError, match=f"(?s)other saves.*{name.partition('/')[0]}"):
        directory.check_unused()


def test_another_tools_run_in_a_bucket(any_bucket):
    directory = StepDirectory(any_bucket / "run")
    directory.check_unused()
    formats.write(storage.join(directory.path, "checkpoint-5/model.safetensors"), {"w": table(1)})
    with pytest.raises(formats.UnsupportedError, match="checkpoint-5/model.safetensors"):
        directory.check_unused()


def test_a_pickled_step_is_another_tools_save(tmp_path):
    (tmp_path / "history.pkl").write_bytes(b"\x80\x04N.")
    StepDirectory(tmp_path).check_unused()
    (tmp_path / "history.pkl").rename(tmp_path / "step_5.pkl")
    with pytest.raises(formats.UnsupportedError, match=r"step_5\.pkl"):
        StepDirectory(tmp_path).check_unused()
