"""How a loaded model gets its weights: while it already answers, narrowed, shared, or from elsewhere."""

import asyncio
import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import restore
import savedmodel
from restore import testing
from restore.interface import Options
from savedmodel.loading import files
from savedmodel.loading.binding import bind
from savedmodel.loading.parse import parse
from savedmodel.loading.request import request_items
from tests.descriptors import open_files_below
from tests.restore.planning import planned
from tests.savedmodel import graphs
from tests.savedmodel.graphs import FLOAT, INT, Model


@pytest.fixture
def path(tmp_path):
    return graphs.scorer().write(tmp_path / "scorer")


def test_a_function_answers_while_a_large_unrelated_variable_is_unread(tmp_path):
    with (
        testing.held(graphs.scorer(table_rows=501_000).write(tmp_path)) as source,
        savedmodel.load(source) as model,
    ):
        source.release("bias")
        assert model.signatures["shift"](x=[1, 1])["y"].tolist() == [2, 3]
        assert model.variables["table"].shape == (501_000, 128)
        assert source.reads == ["bias"]
        assert not model.restoring.done()
    for shard in tmp_path.glob("variables/*"):
        shard.unlink()


def test_slots_are_read_only_on_first_use(path):
    with testing.held(path) as source:
        source.release()
        model = savedmodel.load(source)
        assert set(model.restoring.result()) == set(source.reads) == {"table", "bias", "calls"}
        assert model.variables["bias/Adam"].numpy().tolist() == [7, 8]
        assert "bias/Adam" in savedmodel.load(source, lazy=False).restoring.result()


async def test_a_waiting_async_call_blocks_neither_the_loop_nor_other_calls(path):
    with testing.held(path) as source:
        model = await savedmodel.load_async(source)
        # More than the loop's executor has threads.
        waiting = [asyncio.ensure_future(model.signatures["lookup"].call_async(ids=[2])) for _ in range(50)]
        await source.waiting("table")
        source.release("bias")
        assert (await model.signatures["shift"].call_async(x=[0, 0]))["y"].tolist() == [1, 2]
        assert not any(call.done() for call in waiting)
        source.release("table")
        assert {int(result["rows"][0, 0]) for result in await asyncio.gather(*waiting)} == {2}


async def test_a_call_asks_for_all_that_it_reads_at_once_and_in_order_of_use(tmp_path):
    model, last = Model(), None
    for name in "abcd":
        model.variable(name, np.float32(1))
    for name in "dbc":
        last = model.add(f"sum_{name}", "AddV2", last or model.input("x"), model.read(name), T=FLOAT)
    model.signature("f", ["x"], y=last)
    model.signature("g", y=model.read("a"))
    with testing.held(model.write(tmp_path)) as source:
        function = savedmodel.load(source, workers=1).signatures["f"]
        call = asyncio.ensure_future(asyncio.to_thread(function, x=0))
        await source.waiting("c")
        source.release()
        assert await call == {"y": 3}
        assert source.reads[:3] == [variable.name for variable in function.reads] == ["d", "b", "c"]


async def test_a_deadline_covers_the_wait_for_a_variable(path):
    with testing.held(path) as source:
        lookup = savedmodel.load(source).signatures["lookup"]
        now = asyncio.get_running_loop().time
        with pytest.raises(TimeoutError):
            lookup.with_options(deadline=now() + 0.01)(ids=[0])
        with pytest.raises(TimeoutError):
            await lookup.with_options(deadline=now() + 0.01).call_async(ids=[0])


async def test_a_damaged_tensor_fails_only_the_calls_that_read_it(path):
    with testing.held(path) as source:
        model = savedmodel.load(source)
        source.corrupt("table")
        source.release()
        with pytest.raises(savedmodel.CorruptCheckpointError, match="'table'"):
            model.signatures["lookup"](ids=[0])
        with pytest.raises(savedmodel.CorruptCheckpointError, match="'table'"):
            await model.signatures["lookup"].call_async(ids=[0])
        assert model.signatures["shift"](x=[0, 0])["y"].tolist() == [1, 2]
        with pytest.raises(savedmodel.CorruptCheckpointError):
            savedmodel.save(model, path.parent / "copy")
        assert not (path.parent / "copy").exists()


def test_closing_cancels_what_is_unread_and_closes_the_files(path):
    with savedmodel.load(path) as model:
        model.restoring.result()
        assert open_files_below(path)
    assert not open_files_below(path)
    assert model.signatures["count"]() == {"calls": 1}
    with pytest.raises(savedmodel.RestoreCancelledError):
        model.variables["bias/Adam"].numpy()


def test_replaced_and_dropped_weights_are_freed_without_the_collector(path):
    gc.disable()
    try:
        model = savedmodel.load(path)
        old = weakref.ref(model.restoring.result()["table"])
        model.signatures["lookup"](ids=[0])
        model.variables["table"].assign(np.zeros((6, 128), np.float32))
        new = weakref.ref(model.variables["table"].numpy())
        del model
        assert new() is None
    finally:
        gc.enable()
    assert old() is None


def test_variables_are_found_by_the_restore_graph_and_not_by_name(tmp_path):
    model = Model()
    model.variable("a", np.float32(1), key="b", container="box")
    model.variable("b", np.float32(2), key="a")
    whole = np.arange(6, dtype=np.float32).reshape(3, 2)
    model.variable("p/part_1", whole, key="p", shape_and_slice="3 2 1,2:-", shape=graphs.encode_shape((2, 2)))
    variables = model.load(tmp_path / "model").variables
    assert (variables["a"].numpy(), variables["a"].checkpoint_key, variables["a"].handle.name) == (
        1,
        "b",
        "box__a",
    )
    assert (variables["a"].index_path, variables["a"].exported_names) == (("a",), ("a",))
    assert variables["p/part_1"].numpy().tolist() == whole[1:].tolist()


@pytest.mark.parametrize(("truncate", "expected"), [(False, 1.0078125), (True, 1.0)])
def test_a_cast_in_the_restore_graph_is_honoured(tmp_path, truncate, expected):
    model = Model()
    model.variable("v", np.float32(1.007), dtype=graphs.BY_NAME["bfloat16"].dtype, truncate=truncate)
    value = model.load(tmp_path).variables["v"].numpy()
    assert (value.dtype.name, float(value)) == ("bfloat16", expected)


def test_a_narrowed_variable_stays_narrow_and_a_written_one_is_never_narrowed(path, tmp_path):
    model = savedmodel.load(path, dtype="bfloat16", truncate=True)
    assert {name: each.dtype.name for name, each in model.variables.items() if name != "bias/Adam"} == {
        "table": "bfloat16",
        "bias": "bfloat16",
        "calls": "float32",
    }
    rows = model.signatures["lookup"](ids=[0])["rows"]
    assert (rows.dtype, rows[0, 0]) == (np.float32, 0.33203125)
    assert model.signatures["shift"](x=[0.001, 0])["y"].dtype == np.float32
    savedmodel.save(model, tmp_path / "again")
    assert savedmodel.load(tmp_path / "again").variables["table"].dtype == np.float32


def test_dtype_may_be_a_mapping_by_variable(path):
    with pytest.warns(UserWarning, match="'calls' stays float32"):
        variables = savedmodel.load(path, {"table": "float16", "calls": "float16"}).variables
    assert [variables[name].dtype.name for name in ("table", "bias", "calls")] == [
        "float16",
        "float32",
        "float32",
    ]
    with pytest.raises(savedmodel.MismatchError, match=r"(?s)'tabel' \(nearest: 'table'.*'bias' is float32"):
        savedmodel.load(path, {"tabel": "float16", "bias": "int8"})


def test_gathering_from_a_read_of_a_narrow_variable_widens_only_the_rows(tmp_path):
    model = Model()
    model.variable("table", np.ones((4096, 128), np.float32))
    inputs = model.read("table"), model.input("ids", INT), model.const("axis", np.int32(0))
    model.signature("f", ["ids"], rows=model.add("rows", "GatherV2", *inputs, Tparams=FLOAT))
    loaded = model.load(tmp_path, dtype="float16")
    loaded.restoring.result()
    tracemalloc.start()
    rows = loaded.signatures["f"](ids=[1, 2])["rows"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (rows.dtype, rows.sum()) == (np.float32, 256)
    assert peak < 4096 * 128


def test_loads_share_nothing_unless_given_a_registry(path):
    registry = restore.Registry()
    private, first = savedmodel.load(path), savedmodel.load(path, registry=registry)
    first.signatures["count"]()
    second = savedmodel.load(path, registry=registry)
    assert [model.signatures["count"]()["calls"] for model in (private, second)] == [1, 2]
    assert registry.read(("rank", "table")).result() is second.variables["table"].numpy()
    with pytest.raises(savedmodel.MismatchError, match="registered as float32"):
        savedmodel.load(path, "float16", registry=registry)


def test_one_parsed_model_is_bound_to_tensors_that_were_filled_elsewhere(path):
    parsed = parse(files.read_files(files.list_model(path)))
    assert parsed.request["table"][:5] == ("table", "", FLOAT, FLOAT, (6, 128))
    tensors = planned(path, request_items(parsed), Options()).start()
    first, second = bind(parsed, tensors), bind(parsed, tensors)
    assert first.variables["table"].numpy() is second.variables["table"].numpy()
    assert [model.signatures["count"]()["calls"] for model in (first, first, second)] == [1, 2, 1]
    with pytest.raises(savedmodel.TensorNotFoundError, match="'bias'"):
        bind(parsed, {"table": tensors["table"]})


def test_a_model_with_assets_is_parsed_from_bytes_alone():
    model = graphs.vocabulary()
    parsed = parse({"saved_model.pb": model.message.SerializeToString(), "assets/words.txt": b"x\ny\n"})
    assert bind(parsed, {}).signatures["ids"](["y"])["ids"].tolist() == [1]


async def test_load_async_reads_assets_and_takes_the_graph_file_as_the_path(tmp_path):
    async with await savedmodel.load_async(graphs.vocabulary().write(tmp_path) / "saved_model.pb") as model:
        assert (await model.signatures["ids"].call_async(["blue"]))["ids"].tolist() == [2]


def test_a_model_that_is_replaced_during_its_load_is_never_mixed(path, tmp_path, monkeypatch):
    other = Model()
    other.variable("only", np.float32(5))
    replacements, read_files = [other.load(tmp_path / "other")], files.read_files

    def read_then_replace(listing, **options):
        contents = read_files(listing, **options)
        if replacements:
            savedmodel.save(replacements.pop(), path, overwrite=True)
        return contents

    monkeypatch.setattr(files, "read_files", read_then_replace)
    assert list(savedmodel.load(path).variables) == ["only"]


def test_memory_limit_is_checked_before_any_read(path):
    with pytest.raises(savedmodel.LimitError, match="memory_limit"):
        savedmodel.load(path, memory_limit=100)
