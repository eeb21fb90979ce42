"""save, diff and restore --out."""

import json
import os
import shlex
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

import formats
import savedmodel
from formats import TensorInfo
from formats.dtypes import OBJECT
from formats.writing import describe, write_stream
from restore.engine.destinations import Mapped
from savedmodel.cli import app
from tests import corpus
from tests.formats import samples
from tests.savedmodel.cli.running import run

GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
WEIGHTS = {"dense/w": np.float32([[1.0078, np.nan], [3, 4]]), "dense/b": np.float64([5]), "step": np.int64(7)}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    formats.write("model", WEIGHTS)


def differences(a, b, options=""):
    formats.write("a", a, overwrite=True)
    formats.write("b", b, overwrite=True)
    result = CliRunner().invoke(app, f"diff a b --json {options}", catch_exceptions=False)
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert result.exit_code == bool(report["differences"]) == (not report["equal"])
    return report["differences"]


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.h5", "out.npz"])
def test_what_save_writes_is_what_diff_expects(name):
    options = "--dtype bfloat16 --truncate --only 'dense/*' --only step --exclude '*b' --rename dense/=d."
    run(f"save model {name} {options}")
    expected = {"d.w": np.array([[1, np.nan], [3, 4]], ml_dtypes.bfloat16), "step": np.array(7)}
    samples.assert_same(samples.read_all(name), expected)
    assert "No differences in 2 tensors" in run(f"diff model {name} {options}").stdout
    run(f"diff model {name}", status=1)


@pytest.mark.parametrize("case", corpus.names())
def test_real_files_convert_and_compare_equal(case):
    source = shlex.quote(str(corpus.path(case)))
    for name, options in (("copy", ""), ("cast.h5", "--dtype float32")):
        run(f"save {source} {name} {options}" + " --force" * (name == "copy" and "tflite" in case))
        run(f"diff {source} {name} {options}")
    with formats.open(corpus.path(case)) as original, formats.open("copy") as copy:
        assert set(copy.tensors) == set(original.tensors)
        for name in list(original.tensors)[:20]:
            assert corpus.describe(copy.read(name)) == corpus.describe(original.read(name))


def test_the_destination_may_be_the_source_but_needs_overwrite():
    with pytest.raises(formats.CheckpointExistsError, match="pass --overwrite"):
        run("save model model --dtype float16")
    with pytest.raises(formats.TensorNotFoundError, match="leave no tensor"):
        run("save model model --exclude '*' --overwrite")
    run("save model model --dtype float16 --overwrite")
    assert samples.read_all("model")["dense/b"].dtype == np.float16


def test_several_sources_merge_and_an_array_can_replace_a_tensor():
    os.mkdir("lr=1")
    np.save("lr=1/x.npy", [1])
    np.save("new.npy", [2])
    run("save model lr=1/x.npy extra=new.npy step=lr=1/x.npy out --exclude step")
    merged = samples.read_all("out")
    assert (len(merged), merged["extra"].tolist(), merged["step"].tolist()) == (5, [2], [1])
    with pytest.raises(formats.MismatchError, match="(?s)one name.*'step', from 'step' in model"):
        run("save model step=new.npy other")


@pytest.mark.parametrize("options", ["--exclude dense/bb", "--only 'dense/*'"])
def test_an_array_that_was_given_is_never_dropped(options):
    np.save("new.npy", [2])
    with pytest.raises(formats.TensorNotFoundError, match="leaves out the array 'dense/bb|'stepp'.*nearest"):
        run(f"save model dense/bb=new.npy stepp=new.npy out {options}")


def test_the_object_graph_stays_only_in_a_bundle_with_the_same_keys():
    savedmodel.CheckpointManager("run").save({"w": np.ones(2), "b": np.ones(1)}, step=1).result()
    assert not run("save run whole --dtype float32").stderr
    np.save("new.npy", [2.0])
    run(f"save run b{SUFFIX}=new.npy patched --exclude b{SUFFIX}")
    assert GRAPH in samples.read_all("whole") and GRAPH in samples.read_all("patched")
    for name, options in (("x.npz", ""), ("renamed", f"--rename {SUFFIX}=")):
        assert "dropping the object graph" in run(f"save run {name} {options}").stderr
        assert GRAPH not in samples.read_all(name)
        run(f"diff run {name} {options}")
    assert set(samples.read_all("renamed")) == {"w", "b", "save_counter"}


def restore_in_tensorflow(prefix):
    import tensorflow as tf

    w = tf.Variable(np.zeros(2))
    tf.train.Checkpoint(w=w, b=tf.Variable(np.zeros(1))).restore(prefix).expect_partial()
    return w.numpy().tolist()


def save_part():
    savedmodel.CheckpointManager("run").save({"w": np.ones(2), "b": np.ones(1)}, step=1).result()
    assert not run("save run part --step 1 --exclude 'b*'").stderr


def test_a_part_of_a_step_is_a_step():
    save_part()
    run("diff run part --exclude 'b*'")
    samples.assert_same(savedmodel.CheckpointManager("part").load(), {"w": np.ones(2)})


def test_tensorflow_restores_a_part_of_a_step(oracle):
    save_part()
    assert oracle(restore_in_tensorflow, os.path.abspath("part/ckpt-1")) == [1, 1]


def test_variants_and_quantized_types_are_copied_or_refused():
    infos = [
        TensorInfo("q", np.dtype("int8"), (2,), 2, True, "qint8"),
        TensorInfo("iterator", OBJECT, (1,), 8, True, "variant"),
    ]
    write_stream("odd", infos, [np.int8([1, 2]), np.array([b"abc"], object)])
    run("save odd copy")
    run("diff odd copy")
    with formats.open("copy") as copy:
        assert (copy.tensors["q"].stored_type, copy.read_stored("iterator").tolist()) == ("qint8", [b"abc"])
    with pytest.raises(formats.UnsupportedError, match="'iterator': .*Leave it out"):
        run("save odd x.npz")
    run("save odd x.npz --exclude iterator")
    run("diff odd x.npz --exclude iterator")


def test_metadata_is_carried_along():
    formats.write("a.safetensors", WEIGHTS, metadata={"format": "pt"})
    run("save a.safetensors b.safetensors --dtype float16")
    with formats.open("b.safetensors") as copy:
        assert copy.index.metadata == {"format": "pt"}


def test_damage_stops_a_save_unless_it_is_not_checked():
    with open("model.data-00000-of-00001", "r+b") as shard:
        shard.write(b"!")
    with pytest.raises(formats.CorruptCheckpointError, match="dense/w"):
        run("save model out")
    assert len(os.listdir()) == 2
    run("save model out --no-verify")


def test_steps_and_shards():
    for step in (30, 10, 20):
        report = json.loads(
            run(f"save model run --step {step} --keep 2 --max-shard-bytes 0.016kB --json").stdout
        )
    assert (report["path"], report["bytes"]) == ("run/ckpt-20", 32)
    assert savedmodel.CheckpointManager("run").steps == [10, 20]
    assert len(os.listdir("run")) == 9
    run("diff model run")


@pytest.mark.parametrize(
    "line",
    [
        "save model",
        "save model out --keep 1",
        "save model out --step -1",
        "save model out --step 1 --format npz",
        "save model out.npz --max-shard-bytes 9",
        "save model out --max-shard-bytes 0",
        "save model out --format onnx",
        "restore model --overwrite",
        "diff model model --atol nan",
    ],
)
def test_wrong_usage(line):
    run(line, status=2)
    assert len(os.listdir()) == 2


def test_restore_out():
    line = "restore model --out out --format npz --dtype float16"
    report = json.loads(run(f"{line} --trace trace.json --json").stdout)
    assert (report["out"], report["verified"], report["memory_bytes"]) == ("out", 3, 18)
    with open("trace.json") as trace:
        assert any(event.get("cat") == "read" for event in json.load(trace)["traceEvents"])
    assert "saved to out" in run(f"{line} --overwrite").stdout
    assert zipfile.is_zipfile("out")
    run("diff model out --dtype float16")


def test_restore_maps_the_file_on_request(monkeypatch):
    formats.write("large.safetensors", {"w": np.ones(1 << 20)})
    mapped, outputs = [], Mapped.outputs
    monkeypatch.setattr(Mapped, "outputs", lambda *args: mapped.append(outputs(*args)) or mapped[-1])
    for option, views in (("", []), ("--mmap", [1])):
        assert "1 verified" in run(f"restore large.safetensors {option}").stdout
        assert list(map(len, mapped)) == views


def test_memory_follows_the_largest_tensor():
    """The model is 384 MiB, and its tensors 8 MiB each."""
    array = np.zeros(8 << 20, np.uint8)
    write_stream("large", [describe(f"w{at}", array) for at in range(48)], [array] * 48)
    measure = (
        "from savedmodel.cli import app; app(standalone_mode=False); print(open('/proc/self/status').read())"
    )

    def peak_mib(*arguments):
        status = subprocess.check_output([sys.executable, "-c", measure, *arguments], text=True)
        return int(status.partition("VmHWM:")[2].split()[0]) >> 10

    idle = peak_mib("save", "model", "small")
    assert peak_mib("save", "large", "copy") - idle < 100
    assert peak_mib("diff", "large", "copy") - idle < 200
    for name in os.listdir():
        os.unlink(name)


def test_diff_reports_names_dtypes_shapes_and_values():
    a = {"gone": 1, "dtype": 1, "shape": [1], "values": np.zeros((2, 70_000)), "text": ["x", "y"], "same": 1}
    b = {
        "new\x1b": 1,
        "dtype": 1.0,
        "shape": [[1]],
        "values": a["values"].copy(),
        "text": ["x", "z"],
        "same": 1,
    }
    b["values"][1, [2, -1]] = 0.5, -2
    found = {each.pop("name"): each for each in differences(a, b)}
    assert found == {
        "gone": {"kind": "only_in_a", "a": "int64 []", "b": None},
        "new\x1b": {"kind": "only_in_b", "a": None, "b": "int64 []"},
        "dtype": {"kind": "dtype", "a": "int64", "b": "float64"},
        "shape": {"kind": "shape", "a": [1], "b": [1, 1]},
        "values": {"kind": "values", "count": 2, "size": 140_000, "first_index": [1, 2], "max_difference": 2},
        "text": {"kind": "values", "count": 1, "size": 2, "first_index": [1], "max_difference": None},
    }
    table = run("diff a b", status=1).stdout
    assert r"new\x1b" in table and "2 of 140,000, by up to 2, first at [1, 2]" in table
    assert not differences(a, a | {"gone": 2}, "--exclude gone")


@pytest.mark.parametrize(
    ("dtype", "a", "b", "options", "largest"),
    [
        ("float32", np.nan, -np.nan, "", "equal"),
        ("float32", 0.0, -0.0, "", "equal"),
        ("float32", np.nan, 1, "--atol 9", None),
        ("float32", 1, np.inf, "--rtol 9", None),
        ("float32", np.inf, -np.inf, "--atol 9", None),
        (ml_dtypes.bfloat16, 1, 1.5, "--atol 0.5", "equal"),
        (ml_dtypes.bfloat16, 1, 2, "--rtol 0.5", "equal"),
        (ml_dtypes.bfloat16, 2, 1, "--rtol 0.5", 1),
        (ml_dtypes.int4, -8, 7, "", 15),
        ("complex64", complex(np.nan, 1), complex(np.nan, 2), "", None),
        ("complex64", 3, 4j, "", 5),
        ("bool", True, False, "--atol 9", None),
        ("int64", 2**62, 2**62 + 1, "", 1),
        ("int64", 2**62, 2**62 + 1, "--atol 1", "equal"),
        ("int64", -(2**63), 2**63 - 1, "", 2**64 - 1),
        ("int64", 0, 2**60 + 1, f"--atol {2**60}", 2**60 + 1),
        ("uint64", 2**64 - 1, 2**64 - 2, "--atol 0.9", 1),
        ("uint64", 2**64 - 1, 0, "--atol 1e30", "equal"),
    ],
)
def test_diff_of_values(dtype, a, b, options, largest):
    found = differences({"x": np.array(a, dtype)}, {"x": np.array(b, dtype)}, options)
    assert (found[0]["max_difference"] if found else "equal") == largest


def test_to_and_from_a_bucket(any_bucket):
    run(f"save model {any_bucket / 'm.safetensors'}")
    run(f"save {any_bucket / 'm.safetensors'} {any_bucket / 'run'} --step 1")
    assert "No differences in 3" in run(f"diff {any_bucket / 'run'} model").stdout
