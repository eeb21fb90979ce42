"""Saving and freezing loaded models, and what every save promises."""

import asyncio
import shutil
import subprocess
import sys

import numpy as np
import pytest

import formats
import savedmodel
from restore import TensorFuture, testing
from tests import corpus
from tests.savedmodel import graphs, in_tensorflow
from tests.savedmodel.graphs import FLOAT, Model


def test_new_weights_are_saved_with_everything_else_after_the_source_is_gone(tmp_path):
    model = graphs.scorer()
    model.tensors["unclaimed"] = np.int64([9])
    model.asset("notes.txt", b"notes")
    model.signature("custom", ["x"], y=model.add("custom", "SomebodysOp", "x", model.read("bias")))
    (model.write(tmp_path / "old") / "assets.extra").mkdir()
    (tmp_path / "old" / "assets.extra" / "warmup.json").write_text("{}")
    loaded = savedmodel.load(tmp_path / "old")
    shutil.rmtree(tmp_path / "old")
    loaded.variables["bias"].assign([10, 20])
    savedmodel.save(loaded, tmp_path / "new")

    again = savedmodel.load(tmp_path / "new")
    assert again.signatures["shift"](x=[1, 1])["y"].tolist() == [11, 21]
    assert again.signatures["custom"].missing_ops == ("SomebodysOp",)
    assert again.variables["bias/Adam"].numpy().tolist() == [7, 8]
    assert (tmp_path / "new" / "assets.extra" / "warmup.json").read_text() == "{}"
    with formats.open(tmp_path / "new") as checkpoint:
        assert checkpoint.read("unclaimed") == 9


def test_only_a_savedmodel_is_overwritten_and_only_when_asked(tmp_path):
    loaded = graphs.scorer().load(tmp_path / "model")
    loaded.signatures["count"]()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        savedmodel.save(loaded, tmp_path / "model")
    assert savedmodel.load(tmp_path / "model").variables["calls"].numpy() == 0
    savedmodel.save(loaded, tmp_path / "model", overwrite=True)
    assert savedmodel.load(tmp_path / "model").variables["calls"].numpy() == 1
    for other in (tmp_path, tmp_path / "model" / "saved_model.pb"):
        with pytest.raises(FileExistsError, match="not a SavedModel"):
            savedmodel.save(loaded, other, overwrite=True)
    assert [each.name for each in tmp_path.iterdir()] == ["model"]


async def test_save_async_writes_the_values_of_one_instant_without_blocking_the_loop(tmp_path):
    with testing.held(graphs.scorer().write(tmp_path / "model")) as source:
        loaded = savedmodel.load(source)
        saving = asyncio.ensure_future(savedmodel.save_async(loaded, tmp_path / "copy"))
        await source.waiting("table")
        loaded.variables["bias"].assign([0, 0])
        assert not (tmp_path / "copy").exists()
        source.release()
        await saving
    assert savedmodel.load(tmp_path / "copy").variables["bias"].numpy().tolist() == [1, 2]


def test_a_closed_model_whose_variables_arrived_is_saved_with_an_object_graph(tmp_path):
    with savedmodel.load(corpus.path("tfjs-two-signatures"), lazy=False) as loaded:
        loaded.restoring.result()
    savedmodel.save(loaded, tmp_path)
    with formats.open(tmp_path) as checkpoint:
        assert set(checkpoint.tensors) == set(corpus.answers("tfjs-two-signatures")["tensors"])


def widened_on_restore(tmp_path):
    model = Model()
    model.variable("v", np.float16([1, 2]), dtype=FLOAT)
    model.signature("f", y=model.read("v"))
    loaded = model.load(tmp_path / "model")
    loaded.variables["v"].assign([1e-9, 1e9])
    savedmodel.save(loaded, tmp_path / "again")
    return [{"y": np.float32([1e-9, 1e9])}]


def test_a_variable_that_the_graph_widens_keeps_its_new_precision(tmp_path):
    expected = widened_on_restore(tmp_path)
    in_tensorflow.assert_same([savedmodel.load(tmp_path / "again").signatures["f"]()], expected, 0, 0)


def test_tensorflow_restores_that_variable_too(tmp_path, oracle):
    expected = widened_on_restore(tmp_path)
    in_tensorflow.assert_same(
        oracle(in_tensorflow.run_session, tmp_path / "again", [("f", {})]), expected, 0, 0
    )


@pytest.mark.parametrize(("dtype", "keys"), [("float32", {"p"}), ("float16", {"p/4 0,1", "p/4 1,3"})])
def test_partitions_are_saved_as_tensorflow_can_read_them(tmp_path, dtype, keys):
    model = Model()
    for name, extent, size in (("first", "4 0,1", 1), ("rest", "4 1,3", 3)):
        model.variable(
            name,
            np.arange(4, dtype=dtype),
            key="p",
            shape_and_slice=extent,
            shape=graphs.encode_shape([size]),
        )
    loaded = model.load(tmp_path / "model")
    loaded.variables["first"].assign([9])
    savedmodel.save(loaded, tmp_path / "again")
    assert [each.numpy().tolist() for each in savedmodel.load(tmp_path / "again").variables.values()] == [
        [9],
        [1, 2, 3],
    ]
    with formats.open(tmp_path / "again") as checkpoint:
        assert set(checkpoint.tensors) == keys


def test_freezing_keeps_written_variables_and_never_reads_unused_ones(tmp_path):
    with testing.held(graphs.scorer().write(tmp_path / "model")) as source:
        source.release("table", "bias", "calls")
        loaded = savedmodel.load(source)
        loaded.signatures["count"]()
        frozen = savedmodel.freeze(loaded)
    assert list(frozen.variables) == ["calls"]
    assert [model.signatures["count"]()["calls"] for model in (frozen, frozen, loaded)] == [2, 3, 2]
    assert frozen.signatures["lookup"](ids=[2])["rows"][0, 0] == np.float32(2 + 1 / 3)
    savedmodel.save(frozen, tmp_path / "frozen")
    assert b"Adam" not in (tmp_path / "frozen" / "saved_model.pb").read_bytes()


def test_a_frozen_model_keeps_the_initializers_that_it_needs_and_no_others(tmp_path):
    model = graphs.vocabulary()
    for name in ("local", "unused"):
        model.add(name, "VarHandleOp", shared_name=name, dtype=FLOAT, shape=graphs.encode_shape(()))
        model.add(
            f"{name}/init", "AssignVariableOp", name, model.const(f"{name}/first", np.float32(4)), dtype=FLOAT
        )
        model.node("init").input.append(f"^{name}/init")
    model.signature("f", y=model.read("local"))
    savedmodel.save(savedmodel.freeze(model.load(tmp_path / "model")), tmp_path / "frozen")
    shutil.rmtree(tmp_path / "model")
    frozen = savedmodel.load(tmp_path / "frozen")
    assert (frozen.signatures["ids"](["blue"])["ids"].tolist(), frozen.signatures["f"]()) == ([2], {"y": 4})
    graph = (tmp_path / "frozen" / "saved_model.pb").read_bytes()
    assert not any(text in graph for text in (b"unused", b"local/init", str(tmp_path).encode()))


def test_the_graph_limit_is_explained_before_any_weight_is_copied():
    class Large(savedmodel.Module):
        @savedmodel.export(savedmodel.TensorSpec([], "int32"))
        def f(self, row):
            return self.table[row]

    large = Large()
    large.table = savedmodel.Variable(shape=(1 << 20, 1024), dtype="float32")
    large.table.cell.replace(TensorFuture.ready("table", np.broadcast_to(np.float32(0), large.table.shape)))
    with pytest.raises(savedmodel.LimitError, match="4.0 GiB of constants.*at most 2 GiB"):
        savedmodel.freeze(large)


def test_what_is_no_module_or_has_no_signature_is_refused(tmp_path):
    with pytest.raises(savedmodel.DeclarationError, match="formats.write"):
        savedmodel.save({"w": np.zeros(1)}, tmp_path)
    with pytest.raises(savedmodel.UnsupportedError, match="no signatures"):
        savedmodel.freeze(savedmodel.Module())


def test_a_float32_model_never_imports_ml_dtypes(tmp_path):
    script = """
import sys, savedmodel
model = savedmodel.load(sys.argv[1])
model.signatures["lookup"](ids=[1])
savedmodel.save(model, sys.argv[1], overwrite=True)
savedmodel.freeze(model).to_mlir()
assert "ml_dtypes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, graphs.scorer().write(tmp_path / "model")], check=True)
