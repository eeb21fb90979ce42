"""Choosing, rewriting and folding names, in the commands' options and in their text."""

import json
import os
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import formats
import savedmodel
from tests import corpus
from tests.formats.samples import read_all
from tests.savedmodel.cli.running import run

LAYERS = {
    f"h.{layer}.{part}.weight": np.full(size, layer, np.float32)
    for layer in range(12)
    for part, size in (("attn", 8), ("mlp", 32))
} | {"step": np.array(7)}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    formats.write("model.safetensors", LAYERS)


def test_renaming_options_apply_in_their_documented_order():
    options = r"--prefix net/ --rename-regex '^(\d+)\.(?=a)=block_\1/' --rename .weight= --strip-prefix h."
    run(f"save model.safetensors out.npz --only 'h.3.*' {options}")
    assert set(read_all("out.npz")) == {"net/block_3/attn", "net/3.mlp"}
    run(f"diff model.safetensors out.npz --only 'h.3.*' {options}")


def test_every_command_takes_a_subtree():
    with savedmodel.CheckpointManager("run") as manager:
        for step in (1, 2):
            manager.save({"model": LAYERS, "epoch": step}, step=step)
    for command in ("inspect", "restore"):
        report = json.loads(
            run(f"{command} run --subtree model --only 'h.*' --exclude '*mlp*' --json").stdout
        )
        assert [each["name"] for each in report["tensors"]] == [name for name in LAYERS if "attn" in name]
    assert "OK: 2 tensors" in run("verify run --subtree model.h.0").stdout
    run("save run out.npz --subtree model")
    run("diff out.npz model.safetensors")
    for other in ("out.npz", "run/ckpt-1"):
        assert "No differences in 25" in run(f"diff run {other} --subtree model").stdout


def test_a_model_directory_gets_the_config_and_tokenizer_and_metadata():
    os.mkdir("source")
    formats.write("source/model.safetensors", LAYERS, metadata={"format": "np", "a": "kept", "b": "old"})
    copied = ["config.json", "merges.txt", "spiece.model", "tokenizer.json", "tokenizer_config.json"]
    for name in (*copied, "trainer_state.json", "notes.txt"):
        Path("source", name).write_text(name)
    assert not run("save source out --format huggingface --metadata b=x=y").stderr
    assert set(os.listdir("out")) == {*copied, "model.safetensors"}
    assert [Path("out", name).read_text() for name in copied] == copied
    with formats.open("out") as checkpoint:
        assert checkpoint.index.metadata == {"format": "pt", "a": "kept", "b": "x=y"}
    Path("source/config.json").write_text('{"torch_dtype": "float32"}')
    run("save source half --format huggingface --dtype float16")
    assert Path("half/config.json").read_text() == '{"torch_dtype": "float16"}'
    assert "no config.json" in run("save model.safetensors bare --format huggingface").stderr


def test_inspect_opens_with_a_summary_and_folds_layers():
    assert run("inspect model.safetensors").stdout == (
        "model.safetensors (safetensors)\n"
        "481 parameters in 25 tensors: 1.9 KiB stored, 1.9 KiB in memory\n"
        "Reads are checked against its own checksums.\n"
        "metadata: format=pt\n\n"
        "dtype    tensors  parameters     size\n"
        "float32       24         480  1.9 KiB\n"
        "int64          1           1      8 B\n\n"
        "tensor                 count  dtype    shape     size\n"
        "h.{0..11}.attn.weight     12  float32  [8]      384 B\n"
        "h.{0..11}.mlp.weight      12  float32  [32]   1.5 KiB\n"
        "step                       1  int64    []         8 B\n\n"
        "--all lists every tensor, and --only GLOB chooses some.\n"
    )
    assert all(name in run("inspect model.safetensors --all").stdout for name in LAYERS)


def test_inspect_also_counts_tied_tensors_once():
    with h5py.File("tied.h5", "w") as file:
        file["embedding"], file["bias"] = np.ones(6), np.ones(2)
        file["head"] = file["embedding"]
    text = run("inspect tied.h5").stdout
    assert "14 parameters in 3 tensors" in text and "8 parameters if tied tensors count once" in text


def test_verify_tells_what_it_cannot_read_from_damage():
    with h5py.File("odd.h5", "w") as file:
        file["w"], file["pairs"] = np.ones(2), np.zeros(2, "i4,f4")
    assert "INCOMPLETE: 1 of 2 tensors" in run("verify odd.h5", status=1).stdout
    assert "OK: 1 tensor" in run("verify odd.h5 --exclude pairs").stdout


def test_inspect_stays_short_when_nothing_folds():
    formats.write("many", {"w" * length: np.ones(length) for length in range(1, 100)})
    text = run("inspect many").stdout
    assert "and 59 smaller tensors" in text and "[60]" in text and "[59]" not in text


def test_inspect_shows_signatures_first_and_inner_functions_on_request():
    path = corpus.path("keras-lstm-tf2.12")
    text = run(f"inspect {path}").stdout
    assert text.index("signature serving_default") < text.index("function __call__") < text.index("tensor  ")
    assert text.count("\nfunction ") == 1
    assert "function layer_with_weights-0.__call__" in run(f"inspect {path} --all").stdout


def test_inspect_reports_no_missing_ops_for_inner_functions():
    report = json.loads(run(f"inspect {corpus.path('decision-forest')} --json").stdout)
    lacking = [each["name"] for each in report["signatures"] + report["functions"] if each["missing_ops"]]
    assert lacking == ["serving_default", "__call__", "call"]
    assert "_default_save_signature" in [each["name"] for each in report["functions"] if each["inner"]]


def test_diff_groups_like_differences():
    changed = {name: array + 1 if "attn" in name else array.astype("f2") for name, array in LAYERS.items()}
    formats.write("other", changed | {"step": LAYERS["step"]})
    assert run("diff model.safetensors other", status=1).stdout == (
        "dtype float32 vs float16: 12 tensors\n"
        "  h.{0..11}.mlp.weight (12)\n\n"
        "values: 12 tensors\n"
        "  h.{0..11}.attn.weight (12)  96 of 96, by up to 1\n\n"
        "To compare values across precisions, pass --dtype float16\n"
        "DIFFERENT: 24 of 25 tensors.\n"
    )
    assert "h.7.mlp.weight" in run("diff model.safetensors other --all", status=1).stdout


@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        ("module.{}", "{}", "--strip-prefix module."),
        ("{}", "base.model.{}", "--prefix base.model."),
        ("{}", "{slashes}", "--rename .=/"),
        ("net/{slashes}:0", "model.{}", "--strip-prefix net/ --rename :0= --rename /=. --prefix model."),
        (
            "{}",
            "{slashes}/.ATTRIBUTES/VARIABLE_VALUE",
            "--rename .=/ --rename-regex '$=/.ATTRIBUTES/VARIABLE_VALUE'",
        ),
    ],
)
def test_diff_spots_a_common_prefix_or_separator_and_its_options_work(a, b, options):
    for path, form in (("a", a), ("b", b)):
        formats.write(
            path, {form.format(name, slashes=name.replace(".", "/")): LAYERS[name] for name in LAYERS}
        )
    assert re.search("25 match with (.*)", run("diff a b", status=1).stdout)[1] == options
    run(f"diff a b {options}")


def test_diff_spots_a_model_s_prefix_beside_its_optimizer():
    slots = {f"optimizer.state.{number}.exp_avg": 0 for number in range(60)}
    formats.write("last", slots | {f"state_dict.{name}": value for name, value in LAYERS.items()})
    assert "25 match with --strip-prefix state_dict." in run("diff last model.safetensors", status=1).stdout


def test_diff_gives_no_hint_for_unrelated_names():
    formats.write("other", {"x.y": 1, "x.z": 2})
    assert json.loads(run("diff model.safetensors other --json", status=1).stdout)["hints"] == []


def test_the_version_names_the_engine():
    assert re.fullmatch(r"savedmodel \d\S+ \((native workers.*|Python runner)\)\n", run("--version").stdout)
