"""Plans, control flow, effects and transactions, on graphs built node by node."""

import asyncio
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import savedmodel
from formats.dtypes import OBJECT
from formats.protos.graph import make_node
from formats.protos.tensors import encode_shape
from savedmodel.graph.resources import ANONYMOUS
from tests.savedmodel import graphs
from tests.savedmodel.graphs import BOOL, FLOAT, INT, INT64, RESOURCE, Model, const


def names(variables):
    return [variable.name for variable in variables]


def ops_in(function):
    return [step.node.op for step in function.traces[0].program.compiled.instructions]


def test_calls_are_inlined_constants_folded_and_identities_and_dead_nodes_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr("savedmodel.ops.fused.kernels", None)  # or what is left would be fused
    model = Model()
    nodes = [
        const("two", np.float32(2)),
        make_node("four", "Mul", ["two:output:0", "two:output:0"], T=FLOAT),
        make_node("same", "IdentityN", ["four:z:0", "x"], T=[FLOAT, FLOAT]),
        make_node("scaled", "Mul", ["same:output:1", "same:output:0"], T=FLOAT),
        make_node("unused", "Exp", ["x"], T=FLOAT),
    ]
    scale = model.function("scale", {"x": FLOAT}, nodes, [("unused:y:0", FLOAT), ("scaled:z:0", FLOAT)])
    model.add("call", "PartitionedCall", model.add("stop", "StopGradient", model.input("x")), f=scale)
    model.signature("f", ["x"], y=model.add("again", "scale", "call:1") + ":1")
    function = model.load(tmp_path).signatures["f"]
    assert function(x=[1, 2])["y"].tolist() == [16, 32]
    assert ops_in(function) == ["Mul", "Mul"]


def test_intermediates_are_freed_after_their_last_use(tmp_path):
    model = Model()
    last = model.input("x")
    for position in range(40):
        last = model.add(f"negated{position}", "Neg", last, T=FLOAT)
    model.signature("f", ["x"], y=last)
    function, x = model.load(tmp_path).signatures["f"], np.ones(1 << 18, np.float32)
    tracemalloc.start()
    function(x=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * x.nbytes


def test_an_intermediate_tensor_and_a_default_can_be_fed(tmp_path):
    model = Model()
    model.add("rate", "PlaceholderWithDefault", model.const("half", np.float32(0.5)), dtype=FLOAT)
    model.add("y", "Mul", model.add("hidden", "NeverRuns", model.input("x")), "rate", T=FLOAT)
    model.signature("f", y="y")
    model.meta.signature_def["f"].inputs["h"].name = "hidden:0"
    model.meta.signature_def["f"].inputs["h"].dtype = 1
    assert model.load(tmp_path).signatures["f"](h=[4])["y"].tolist() == [2]


def chooser():
    """Adds to the variable that a branch picks, `n` times in a loop, and reads a third through an alias."""
    model = Model()
    for name in "abc":
        model.variable(name, np.float32(1))
    alias = model.add(
        "other_name",
        "VarHandleOp",
        container="localhost",
        shared_name="c",
        dtype=FLOAT,
        shape=encode_shape(()),
    )
    both = {"first": RESOURCE, "second": RESOURCE}
    branches = {
        f"{side}_branch": model.function(side, both, [], [(result, RESOURCE)])
        for side, result in (("then", "first"), ("else", "second"))
    }
    picked = model.add(
        "picked",
        "If",
        model.input("pick", BOOL, []),
        "a",
        "b",
        Tcond=BOOL,
        Tin=[RESOURCE] * 2,
        Tout=[RESOURCE],
        **branches,
    )
    state = {"n": INT, "target": RESOURCE, "source": RESOURCE}
    nodes = [const("zero", np.int32(0)), make_node("more", "Greater", ["n", "zero:output:0"], T=INT)]
    condition = model.function("condition", state, nodes, [("more:z:0", BOOL)])
    nodes = [
        const("one", np.int32(1)),
        make_node("left", "Sub", ["n", "one:output:0"], T=INT),
        make_node("step", "ReadVariableOp", ["source"], dtype=FLOAT),
        make_node("add", "AssignAddVariableOp", ["target", "step:value:0"], dtype=FLOAT),
    ]
    body = model.function(
        "body", state, nodes, [("left:z:0", INT), ("target", RESOURCE), ("source", RESOURCE)], ["add"]
    )
    model.add(
        "loop",
        "While",
        model.input("n", INT, []),
        picked,
        alias,
        cond=condition,
        body=body,
        T=list(state.values()),
    )
    model.signature("f", ["pick", "n"], total=model.add("total", "ReadVariableOp", "loop:1", dtype=FLOAT))
    return model


def test_handles_are_followed_through_branches_loops_and_aliases(tmp_path):
    model = chooser().load(tmp_path)
    function = model.signatures["f"]
    assert (sorted(names(function.reads)), names(function.writes)) == (["a", "b", "c"], ["a", "b"])
    assert function(pick=True, n=3)["total"] == 4
    assert function(pick=False, n=1)["total"] == 2
    assert [model.variables[name].numpy() for name in "abc"] == [4, 2, 1]
    frozen = savedmodel.freeze(model)
    assert list(frozen.variables) == ["a", "b"]
    assert frozen.signatures["f"](pick=False, n=2)["total"] == 4


def test_a_case_out_of_range_takes_the_last_branch(tmp_path):
    model = Model()
    branches = [
        model.function(f"b{n}", {}, [const("n", np.float32(n))], [("n:output:0", FLOAT)]) for n in range(3)
    ]
    model.signature("f", [model.input("i", INT, [])], y=model.add("y", "Case", "i", branches=branches))
    function = model.load(tmp_path).signatures["f"]
    assert [function(i)["y"] for i in (0, 1, 2, 7, -1)] == [0, 1, 2, 2, 2]


def test_a_deadline_stops_a_loop_and_publishes_nothing(tmp_path):
    model = chooser().load(tmp_path)
    limited = model.signatures["f"].with_options(deadline=time.monotonic() + 0.02)
    with pytest.raises(TimeoutError, match="deadline"):
        limited(pick=True, n=2**31 - 1)
    assert model.signatures["f"](pick=True, n=1)["total"] == 2


async def test_cancelling_an_async_call_stops_its_thread(tmp_path):
    model = chooser().load(tmp_path)
    cell = model.variables["a"].cell
    call = asyncio.ensure_future(model.signatures["f"].call_async(pick=True, n=2**31 - 1))
    while cell.writer is None:
        await asyncio.sleep(0)
    call.cancel()
    assert (await model.signatures["f"].call_async(pick=True, n=1))["total"] == 2


def test_discarded_writes_are_seen_by_their_own_call_only(tmp_path):
    model = graphs.scorer().load(tmp_path)
    rehearsal = model.signatures["count"].with_options(discard_writes=True)
    assert [rehearsal()["calls"], rehearsal()["calls"], model.variables["calls"].numpy()] == [1, 1, 0]


def transfer():
    model = Model()
    model.variable("from", np.float32(0)), model.variable("to", np.float32(0))
    model.add("take", "AssignSubVariableOp", "from", model.input("amount", FLOAT, []), dtype=FLOAT)
    positive = model.add("positive", "Greater", "amount", model.const("zero", np.float32(0)), T=FLOAT)
    model.add("check", "Assert", positive, model.const("why", b"must be positive"), "^take", T=[OBJECT])
    model.add("give", "AssignAddVariableOp", "to", "amount", "^check", dtype=FLOAT)
    model.signature("move", ["amount"], to=model.read("to", "^give"))
    model.signature("sum", total=model.add("total", "AddV2", model.read("from"), model.read("to"), T=FLOAT))
    return model


def test_a_failed_call_names_its_node_and_changes_nothing(tmp_path):
    model = transfer().load(tmp_path)
    with pytest.raises(savedmodel.ExecutionError, match="'check'.*must be positive"):
        model.signatures["move"](amount=-1)
    assert model.variables["from"].numpy() == 0


def test_concurrent_calls_lose_no_update_and_see_no_half_of_one(tmp_path):
    signatures, start = transfer().load(tmp_path).signatures, threading.Barrier(4)

    def work(_):
        start.wait()
        return [
            (signatures["move"](amount=1)["to"].item(), signatures["sum"]()["total"].item())
            for _ in range(300)
        ]

    with ThreadPoolExecutor(4) as pool:
        seen = sorted(pair for pairs in pool.map(work, range(4)) for pair in pairs)
    assert seen == [(count, 0) for count in range(1, 1201)]


def test_neither_an_input_nor_a_result_shares_memory_with_a_variable_or_a_constant(tmp_path):
    model = Model()
    model.variable("v", np.float32([0, 0]))
    model.add("set", "AssignVariableOp", "v", model.input("x"), dtype=FLOAT)
    column = model.add(
        "column", "Reshape", model.read("v", "^set"), model.const("shape", np.int32([-1, 1])), T=FLOAT
    )
    model.signature("f", ["x"], column=column, fixed=model.const("fixed", np.float32([5])))
    loaded, x = model.load(tmp_path), np.float32([1, 2])
    for array in (*loaded.signatures["f"](x=x).values(), x):
        array += 1
    assert loaded.variables["v"].numpy().tolist() == [1, 2]
    assert loaded.signatures["f"](x=x)["fixed"] == 5
    with pytest.raises(
        savedmodel.MismatchError, match=r"'v' is float32\[2\], but the call wrote float32\[3\]"
    ):
        loaded.signatures["f"](x=[1, 2, 3])


def test_reference_variables_follow_control_edges(tmp_path):
    model = Model()
    model.variable("v", np.float32(10), op="VariableV2", shared_name="")
    before = model.add("before", "AddV2", "v", model.const("zero", np.float32(0)), T=FLOAT)
    model.add("less", "AssignSub", "v", model.const("three", np.float32(3)), "^before", T=FLOAT)
    model.add("more", "AssignAdd", "less", "three", T=FLOAT)
    model.signature("f", before=before, after=model.add("last", "AssignAdd", "more", "three", T=FLOAT))
    assert model.load(tmp_path).signatures["f"]() == {"after": 13, "before": 10}


def test_anonymous_variables_are_distinct_and_one_in_a_function_is_new_for_each_call(tmp_path):
    model = Model()
    (
        model.variable("a", np.float32(1), shared_name=ANONYMOUS),
        model.variable("b", np.float32(2), shared_name=ANONYMOUS),
    )
    nodes = [
        make_node("scratch", "VarHandleOp", shared_name=ANONYMOUS, dtype=FLOAT, shape=encode_shape(())),
        make_node("known", "VarIsInitializedOp", ["scratch:resource:0"]),
        make_node("set", "AssignVariableOp", ["scratch:resource:0", "x", "^known"], dtype=FLOAT),
    ]
    call = model.add(
        "call",
        "StatefulPartitionedCall",
        model.read("b"),
        f=model.function("g", {"x": FLOAT}, nodes, [("known:is_initialized:0", BOOL)], ["set"]),
    )
    model.signature("f", dtype=BOOL, known=call)
    loaded = model.load(tmp_path)
    assert {name: each.numpy() for name, each in loaded.variables.items()} == {"a": 1, "b": 2}
    assert [loaded.signatures["f"]()["known"] for _ in range(2)] == [False, False]
    assert not loaded.signatures["f"].writes


def test_all_missing_ops_are_listed_and_other_functions_still_work(tmp_path):
    model = graphs.scorer()
    model.add("file", "ReadFile", model.add("python", "PyFunc", "x"))
    model.signature("unsafe", ["x"], y="file")
    model.signature("novel", ["x"], y=model.add("negated", "Neg", "x", T=FLOAT, sideways=True))
    model.signature("unfed", y="y")
    loaded = model.load(tmp_path)
    with pytest.raises(savedmodel.UnsupportedOpError, match="'unsafe'.*PyFunc, ReadFile"):
        loaded.signatures["unsafe"](x=[1, 2])
    assert loaded.signatures["novel"].missing_ops == ("Neg (its attribute 'sideways' is unknown)",)
    assert "'x' needs a value" in loaded.signatures["unfed"].missing_ops[0]
    assert loaded.signatures["shift"](x=[1, 2])["y"].tolist() == [2, 4]


def test_a_cycle_that_while_loop_did_not_make_is_unsupported_and_not_damaged(tmp_path):
    model = Model()
    model.add("merge", "Merge", model.add("enter", "Enter", model.input("x")), "next")
    model.add("next", "NextIteration", "merge")
    model.signature("f", ["x"], y=model.add("exit", "Exit", "merge"))
    assert {"Enter", "Exit", "NextIteration"} <= set(model.load(tmp_path).signatures["f"].missing_ops)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": [0.5]}, r"input \('ids',\): expected int32\[\?\], got float64"),
        ({"ids": [[1]]}, r"input \('ids',\): expected int32\[\?\], got shape \(1, 1\)"),
        ({"ids": [2**40]}, "outside its range"),
        ({"ids": ["1"]}, "got string"),
        ({"ids": [[1], 2]}, "no tensor"),
        ({"ids": None}, "no tensor"),
        ({"idz": [1]}, "missing 'ids'; unexpected 'idz'"),
    ],
)
def test_a_wrong_input_is_named(tmp_path, arguments, message):
    with pytest.raises(savedmodel.InputError, match=message):
        graphs.scorer().load(tmp_path).signatures["lookup"](**arguments)


def test_shape_checks_can_be_left_to_the_ops(tmp_path):
    shift = graphs.scorer().load(tmp_path).signatures["shift"].with_options(check_shapes=False)
    assert shift(x=[[0, 0]])["y"].tolist() == [[1, 2]]
    with pytest.raises(savedmodel.ExecutionError):
        shift(x=[0, 0, 0])


@pytest.mark.parametrize("index", [-1, 6])
def test_a_loaded_gather_rejects_what_tensorflow_does(tmp_path, index):
    with pytest.raises(savedmodel.ExecutionError, match=f"index {index} is not in"):
        graphs.scorer().load(tmp_path).signatures["lookup"](ids=[index])


@pytest.mark.parametrize(
    ("attrs", "expected"),
    [({}, [1, -1, 2]), ({"vocab_size": 2}, [1, -1, -1]), ({"offset": 10}, [11, -1, 12])],
)
def test_a_table_is_filled_from_an_asset(tmp_path, attrs, expected):
    ids = graphs.vocabulary(**attrs).load(tmp_path).signatures["ids"]
    assert ids(["green", "pink", b"blue"])["ids"].tolist() == expected
    assert ids("red")["ids"].shape == ()


@pytest.mark.parametrize(
    ("contents", "attrs", "message"),
    [
        (b"a\n\nb\n", {}, "line 2 .* is empty"),
        (b"a\n", {"vocab_size": 5}, "has 1 lines"),
        (b"a\na\n", {}, "two values"),
        (b"", {}, "words.txt' is empty"),
    ],
)
def test_a_bad_vocabulary_fails_the_load(tmp_path, contents, attrs, message):
    with pytest.raises(savedmodel.ExecutionError, match=message):
        graphs.vocabulary(contents, **attrs).load(tmp_path)


def test_a_table_reads_no_file_but_the_models_assets(tmp_path):
    (tmp_path / "other.txt").write_text("word\n")
    model = graphs.vocabulary()
    model.node("fill").input[1] = model.const("elsewhere", str(tmp_path / "other.txt"))
    with pytest.raises(savedmodel.UnsupportedError, match="not one of the model's assets"):
        model.load(tmp_path / "model")


def test_a_table_whose_init_op_we_lack_stops_only_its_users(tmp_path):
    model = graphs.vocabulary()
    model.node("fill").op = "InitializeTableFromDataset"
    model.signature("fine", y=model.const("one", np.float32(1)))
    signatures = model.load(tmp_path).signatures
    assert signatures["ids"].missing_ops == ("InitializeTableFromDataset",)
    assert signatures["fine"]() == {"y": 1}


def test_a_mutable_table_is_restored_changed_saved_and_frozen(tmp_path):
    model = Model()
    table = model.add("table", "MutableHashTableV2", key_dtype=OBJECT, value_dtype=INT64)
    model.tensors |= {"t-keys": [b"a", b"b"], "t-values": np.int64([1, 2])}
    stored = model.restore("keys", "t-keys", OBJECT), model.restore("values", "t-values", INT64)
    model.add("import", "LookupTableImportV2", table, *stored)
    model.node("save/all").input.append("^import")
    words, numbers = model.input("words", OBJECT), model.input("numbers", INT64)
    model.add("put", "LookupTableInsertV2", table, words, numbers)
    model.add("drop", "LookupTableRemoveV2", table, model.const("b", b"b"), "^put")
    model.signature(
        "put", [words, numbers], INT64, size=model.add("size", "LookupTableSizeV2", table, "^drop")
    )
    model.signature(
        "get",
        [words],
        INT64,
        found=model.add("get", "LookupTableFindV2", table, words, model.const("no", np.int64(0))),
    )
    loaded = model.load(tmp_path / "model")
    assert loaded.signatures["put"].with_options(discard_writes=True)(words=["c"], numbers=[5]) == {"size": 2}
    assert loaded.signatures["get"](["a", "b", "c"])["found"].tolist() == [1, 2, 0]
    assert loaded.signatures["put"](words=["a", "c", "c"], numbers=[7, 8, 9]) == {"size": 2}
    savedmodel.save(loaded, tmp_path / "again")
    for each in (loaded, savedmodel.load(tmp_path / "again"), savedmodel.freeze(loaded)):
        assert each.signatures["get"](["a", "b", "c"])["found"].tolist() == [7, 0, 9]


def test_a_static_table_that_nothing_fills_is_an_error_and_not_empty(tmp_path):
    model = graphs.vocabulary()
    model.meta.ClearField("collection_def")
    with pytest.raises(savedmodel.ExecutionError, match="not initialized"):
        model.load(tmp_path).signatures["ids"](["red"])


def test_printing_runs_on_every_call_and_is_safe_for_a_terminal(tmp_path, capsys):
    model = Model()
    text = model.add("text", "StringFormat", model.input("x"), T=[FLOAT], template="\x1b[2Jx:\t%s")
    model.add("shown", "PrintV2", text, output_stream="stdout")
    model.signature("f", ["x"], y=model.add("y", "Print", "x", "x", "^shown", message="once ", first_n=1))
    model.add("logged", "PrintV2", text, output_stream=f"file://{tmp_path}/log")
    model.signature("g", ["x"], y=model.add("z", "Identity", "x", "^logged"))
    signatures = model.load(tmp_path).signatures
    assert [signatures["f"](x=[x])["y"].tolist() for x in (1.5, 2.5)] == [[1.5], [2.5]]
    assert capsys.readouterr() == ("", "\\x1b[2Jx:\t[1.5]\nonce [1.5]\n\\x1b[2Jx:\t[2.5]\n")
    with pytest.raises(savedmodel.UnsupportedOpError, match="PrintV2.*file://"):
        signatures["g"](x=[1])
    assert not (tmp_path / "log").exists()
