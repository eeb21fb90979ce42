"""Graphs whose weights are constants."""

import gc
import tracemalloc

import numpy as np
import pytest

import savedmodel
from formats.protos.graph import make_node
from savedmodel.loading.load import load_idle
from savedmodel.loading.parse import parse
from tests.savedmodel.graphs import FLOAT, Model, const
from tests.savedmodel.tracing.expressions import module_of

MATRIX = np.random.default_rng(0).integers(-9, 9, (1024, 1024)).astype(FLOAT)
X = np.eye(2, 1024, dtype=FLOAT)
EXPECTED = X @ MATRIX @ MATRIX.T


def frozen():
    """Two products: one with a constant at the top level, and one with a constant in a function."""
    model = Model()
    nodes = [const("inner", MATRIX.T), make_node("y", "MatMul", ["x", "inner:output:0"], T=FLOAT)]
    function = model.function("second", {"x": FLOAT}, nodes, [("y:product:0", FLOAT)])
    model.add("first", "MatMul", model.input("x", shape=[None, 1024]), model.const("outer", MATRIX), T=FLOAT)
    model.signature(
        "f", ["x"], y=model.add("y", "PartitionedCall", "first", f=function, Tin=[FLOAT], Tout=[FLOAT])
    )
    return model


@pytest.fixture
def traced_memory():
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


def test_constants_are_held_once_and_aligned(tmp_path, traced_memory):
    frozen().write(tmp_path)
    tracemalloc.reset_peak()
    model = savedmodel.load(tmp_path)
    np.testing.assert_array_equal(model.signatures["f"](x=X)["y"], EXPECTED)
    assert traced_memory()[1] < 2.5 * MATRIX.nbytes
    assert model._origin.parsed.message.ByteSize() < 1000
    plan = model.signatures["f"].traces[0].program.compiled
    assert [each.flags.aligned for each in plan.slots if each is not None] == [True, True]


def test_parsing_keeps_no_reference_to_the_graphs_bytes(traced_memory):
    parsed = parse({"saved_model.pb": frozen().message.SerializeToString()})
    gc.collect()
    assert traced_memory()[0] < 2.5 * MATRIX.nbytes
    assert parsed.files.nbytes == len(parsed.files["saved_model.pb"]) > 2 * MATRIX.nbytes


def test_looking_at_a_model_reads_no_large_constant(tmp_path, traced_memory):
    frozen().write(tmp_path)
    tracemalloc.reset_peak()
    function = load_idle(tmp_path).signatures["f"]
    assert function.missing_ops == ()
    assert traced_memory()[1] < MATRIX.nbytes / 2
    np.testing.assert_array_equal(function(x=X)["y"], EXPECTED)
    (tmp_path / "saved_model.pb").write_bytes(b"another")
    with pytest.raises(savedmodel.StorageError, match="has changed since it was loaded"):
        function(x=X)


def test_saving_freezing_and_tracing_keep_the_constants(tmp_path):
    model = frozen().load(tmp_path / "first")
    function = model.signatures["f"]
    savedmodel.save(model, tmp_path / "again")
    assert len({(tmp_path / name / "saved_model.pb").read_bytes() for name in ("first", "again")}) == 1
    savedmodel.save(savedmodel.freeze(model), tmp_path / "frozen")
    np.testing.assert_array_equal(savedmodel.load(tmp_path / "frozen").signatures["f"](x=X)["y"], EXPECTED)
    outer = module_of(lambda x: function(x=x)["y"], savedmodel.TensorSpec([None, 1024]))
    np.testing.assert_array_equal(outer.run([X]), EXPECTED)


@pytest.mark.parametrize("kept", [0.6, 0.999999])
def test_a_large_graph_that_is_cut_short_is_refused(tmp_path, kept):
    graph = frozen().write(tmp_path) / "saved_model.pb"
    graph.write_bytes(graph.read_bytes()[: int(graph.stat().st_size * kept)])
    for load in (savedmodel.load, load_idle):
        with pytest.raises(savedmodel.CorruptCheckpointError, match="damaged or cut short"):
            load(tmp_path)


def test_a_large_constant_must_fill_its_shape(tmp_path):
    model = frozen()
    model.node("outer").attr["value"].tensor.tensor_shape.dim[0].size += 1
    with pytest.raises(savedmodel.CorruptCheckpointError, match="holds 1,048,576 values"):
        model.load(tmp_path).signatures["f"](x=X)
