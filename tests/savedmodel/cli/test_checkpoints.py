"""inspect, restore and verify, as a shell sees them."""

import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import formats
from tests.formats import tensorflow_files as written
from tests.formats.handmade import flip_bit

ODD_NAME = "[red]odd\x1b[2J\n"


def savedmodel(*arguments, status=0, **options):
    command = [sys.executable, "-m", "savedmodel", *map(str, arguments)]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, **({"stderr": subprocess.PIPE} | options)
    )
    assert done.returncode == status and "Traceback" not in (done.stderr or ""), done.stderr
    return done


@pytest.fixture
def prefix(tmp_path):
    tensors = {"w": np.full((200_000, 2), 1e6, np.float32), "step": 7, ODD_NAME: np.float32([1, np.nan])}
    formats.write(tmp_path / "model", tensors)
    return tmp_path / "model"


def test_inspect(prefix):
    report = json.loads(savedmodel("inspect", prefix.parent, "--dtype", "bfloat16", "--json").stdout)
    assert (report["stored_bytes"], report["memory_bytes"]) == (1_600_016, 800_012)
    assert [(each["name"], each["shape"]) for each in report["tensors"]][1:] == [
        ("step", []),
        ("w", [200_000, 2]),
    ]
    table = savedmodel("inspect", prefix).stdout
    assert r"[red]odd\x1b[2J\n" in table and "[200000, 2]" in table


def test_restore_chooses_renames_casts_and_traces(prefix, tmp_path):
    options = (
        "--dtype",
        "float16",
        "--exclude",
        "*odd*",
        "--rename",
        "w=weights",
        "--trace",
        tmp_path / "t.json",
    )
    assert "overflow float16" in savedmodel("restore", prefix, *options, status=1).stderr
    done = savedmodel("restore", prefix, *options, "--json", "--overflow", "warn")
    assert {each["name"]: each["dtype"] for each in json.loads(done.stdout)["tensors"]} == {
        "step": "int64",
        "weights": "float16",
    }
    assert "overflowed" in done.stderr and "'w': 400,000" in done.stderr
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert sum(each["args"]["bytes"] for each in events if each["ph"] == "X") == 1_600_008


def test_restore_makes_a_sample():
    output = savedmodel("restore", "--sample", "--dtype", "bfloat16", "--truncate").stdout
    assert "bfloat16  [501000, 128]" in output and "9 verified" in output


def test_restore_shows_a_bar_on_a_terminal(prefix):
    terminal, stderr = pty.openpty()
    savedmodel("restore", prefix, stderr=stderr, env=os.environ | {"TERM": "xterm"})
    os.close(stderr)
    with open(terminal, "rb", buffering=0) as shown:
        assert b"restoring" in shown.read(4096)


def test_variants_are_skipped_by_restore_and_checked_by_verify():
    assert "skipping" in savedmodel("restore", written.DIRECTORY / "variant").stderr
    assert savedmodel("verify", written.DIRECTORY / "variant").stdout.startswith("OK: 3 tensors")


def test_the_librarys_advice_is_given_as_flags(prefix):
    assert "pass --overwrite" in savedmodel("save", prefix, prefix, status=1).stderr


def test_verify_lists_all_the_damage(prefix):
    assert "all checksums match" in savedmodel("verify", prefix).stdout
    report = json.loads(savedmodel("verify", prefix, "--finite", "--json", status=1).stdout)
    assert [each["tensor"] for each in report["damage"]] == [ODD_NAME]
    flip_bit(prefix, "w", -1)
    flip_bit(prefix, "step")
    listing = savedmodel("verify", prefix, status=1).stdout
    assert all(part in listing for part in ("'w'", "'step'", "data-00000", "2 of 3", "different saves"))
    assert "checksum mismatch" in savedmodel("restore", prefix, status=1).stderr
    assert "0 verified" in savedmodel("restore", prefix, "--no-verify").stdout


def test_verify_says_when_there_are_no_checksums(tmp_path):
    np.save(tmp_path / "w.npy", np.ones(3))
    assert "no checksums" in savedmodel("verify", tmp_path / "w.npy").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["inspect", "absent"], 1, "no such checkpoint"),
        (["restore", "model", "--only", "stpe"], 1, "nearest: 'step'"),
        (["restore", "model", "--trace", "absent/t.json"], 1, "absent/t.json"),
        (["restore"], 2, "PATH or --sample"),
        (["restore", "model", "--dtype", "bf16"], 2, "not a dtype"),
        (["restore", "model", "--rename", "w"], 2, "OLD=NEW"),
    ],
)
def test_a_users_mistake(prefix, arguments, status, cause):
    done = savedmodel(*arguments, status=status, cwd=prefix.parent)
    assert cause in done.stderr and not done.stdout
