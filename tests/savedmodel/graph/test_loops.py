"""TF1's `while_loop` and tensor arrays, `BatchFunction`, and modules with no saver or init op."""

import contextlib
import time

import numpy as np
import pytest

import savedmodel
from formats.dtypes import OBJECT
from tests.savedmodel import graphs, in_tensorflow
from tests.savedmodel.graphs import FLOAT, INT, Model
from tests.savedmodel.in_tensorflow import assert_same, run_here


def doubling():
    """Doubles `x` for as long as it is below `limit`."""
    model = Model()
    model.add("enter", "Enter", model.input("x"), frame_name="loop")
    model.add("bound", "Enter", model.input("limit"), frame_name="loop", is_constant=True)
    model.add("merge", "Merge", "enter", "next")
    model.add("test", "LoopCond", model.add("less", "Less", "merge", "bound", T=FLOAT))
    model.add("inside", "Identity", model.add("switch", "Switch", "merge", "test") + ":1")
    model.add("next", "NextIteration", model.add("twice", "AddV2", "inside", "inside", T=FLOAT))
    model.signature("f", ["x", "limit"], y=model.add("exit", "Exit", "switch"))
    return model


def test_a_loop_runs_until_its_condition_fails(tmp_path):
    function = doubling().load(tmp_path).signatures["f"]
    assert [function(x=3, limit=limit)["y"] for limit in (0, 4, 100)] == [3, 6, 192]


def test_an_endless_loop_stops_at_the_deadline(tmp_path):
    function = doubling().load(tmp_path).signatures["f"]
    with pytest.raises(TimeoutError):
        function.with_options(deadline=time.monotonic() + 0.02)(x=0, limit=1)


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [(0, 0, "written twice"), (0, 2, "index 2 is not in"), (-1, 0, "index -1")],
)
def test_a_tensor_array_refuses_bad_writes_and_is_new_for_each_call(tmp_path, first, second, problem):
    model = Model()
    flow = model.add("array", "TensorArrayV3", model.const("size", np.int32(2)), dtype=FLOAT) + ":1"
    model.input("x")
    for name in "ab":
        flow = model.add(f"write_{name}", "TensorArrayWriteV3", "array", model.input(name, INT), "x", flow)
    model.add("y", "TensorArrayGatherV3", "array", model.const("all", np.int32([0, 1])), flow, dtype=FLOAT)
    model.signature("f", ["x", "a", "b"], y="y")
    function = model.load(tmp_path).signatures["f"]
    with pytest.raises(savedmodel.ExecutionError, match=problem):
        function(x=5, a=first, b=second)
    assert function(x=5, a=1, b=0)["y"].tolist() == [5, 5]


def test_an_asset_that_no_op_opens_may_be_missing(tmp_path):
    model = graphs.vocabulary()
    model.asset("notes.txt", b"unused")
    (model.write(tmp_path) / "assets" / "notes.txt").unlink()
    assert savedmodel.load(tmp_path).signatures["ids"](words=["blue"])["ids"] == 2


def test_tables_are_filled_without_an_init_op(tmp_path):
    model = graphs.vocabulary()
    del model.meta.collection_def["saved_model_main_op"]
    model.meta.collection_def["table_initializer"].node_list.value.append("fill")
    assert model.load(tmp_path).signatures["ids"](words=np.array([b"blue"], OBJECT))["ids"] == 2


@contextlib.contextmanager
def tf1_session():
    import tensorflow as tf

    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.compat.v1.Session(graph=tf.Graph()) as session:
            yield session
    finally:
        tf.compat.v1.enable_control_flow_v2()


def write_loops(path, use_resource):
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf1_session() as session:
        x, count = v1.placeholder(tf.float32, [None, 3]), v1.placeholder(tf.int32, [])
        matrix = np.arange(9, dtype=np.float32).reshape(3, 3) / 9
        weights = v1.get_variable("weights", initializer=matrix, use_resource=use_resource)
        steps = v1.get_variable("steps", initializer=0, use_resource=use_resource)

        def grow(i, array):
            with tf.control_dependencies([v1.assign_add(steps, 1)]):
                item = tf.cond(i % 2 > 0, lambda: x * 2, lambda: tf.map_fn(tf.nn.softmax, x))
                return i + 1, array.write(i, item)

        def inner(i, total):
            return i + 1, tf.while_loop(lambda j, _: j < i, lambda j, t: (j + 1, t + j * count), (0, total))[
                1
            ]

        empty = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[None, 3], infer_shape=False)
        grown = tf.while_loop(lambda i, _: i <= count, grow, (0, empty), parallel_iterations=1)[1]
        pieces = tf.TensorArray(tf.float32, 2, infer_shape=False).split(
            tf.concat([x, x], 0), [0, 2 * tf.shape(x)[0]]
        )
        outputs = {
            "scan": tf.scan(lambda h, row: tf.tanh(tf.linalg.matvec(weights, h) + row), x, tf.zeros(3)),
            "grown": grown.concat(),
            "size": grown.size(),
            "split": pieces.read(1),
            "nested": tf.while_loop(lambda i, _: i < count, inner, (0, 0))[1],
            "in_branch": tf.cond(count > 1, lambda: tf.foldl(tf.add, x, tf.ones(3)), lambda: tf.zeros(3)),
        }
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(path / "tf1"), {"x": x, "count": count}, outputs)
    if use_resource:  # saved again by TF2, the same loops lie inside a function
        loaded = tf.saved_model.load(str(path / "tf1"))
        tf.saved_model.save(loaded, str(path / "tf2"), dict(loaded.signatures))


@pytest.mark.parametrize("use_resource", [False, True])
def test_loops_agree_with_tensorflow_as_exported_and_frozen(tmp_path, oracle, use_resource):
    oracle(write_loops, tmp_path, use_resource)
    rows = np.random.default_rng(0).standard_normal((4, 3), np.float32)
    calls = [
        ("serving_default", {"x": rows[:size], "count": count}) for size, count in ((4, 4), (1, 0), (0, 2))
    ]
    expected = oracle(in_tensorflow.run_session, tmp_path / "tf1", calls)
    for name in ("tf1", "tf2")[: 1 + use_resource]:
        model = savedmodel.load(tmp_path / name)
        assert_same(run_here(model, calls), expected)
        assert [each.numpy() for each in model.signatures["serving_default"].writes] == [5 + 1 + 3]
    savedmodel.save(savedmodel.freeze(savedmodel.load(tmp_path / "tf1")), tmp_path / "frozen")
    assert_same(run_here(savedmodel.load(tmp_path / "frozen"), calls), expected)
    assert_same(oracle(in_tensorflow.run_session, tmp_path / "frozen", calls), expected)


def write_batched(path):
    import tensorflow as tf

    module = tf.Module()
    module.weights = tf.Variable([[1.0, 2.0], [3.0, 4.0]])

    @tf.function(input_signature=[tf.TensorSpec([None, 2], name="x")], autograph=False)
    def serve(x):
        return {"y": tf.nondifferentiable_batch_function(1, 8, 100)(lambda rows: rows @ module.weights)(x)}

    tf.saved_model.save(module, str(path), serve)


def test_a_batch_function_is_a_call(tmp_path, oracle):
    oracle(write_batched, tmp_path / "model")
    assert b"BatchFunction" in (tmp_path / "model" / "saved_model.pb").read_bytes()
    calls = [("serving_default", {"x": np.float32([[1, 0], [1, 1]])})]
    model, expected = savedmodel.load(tmp_path / "model"), [{"y": np.float32([[1, 2], [4, 6]])}]
    savedmodel.save(savedmodel.freeze(model), tmp_path / "frozen")
    assert_same(run_here(model, calls), expected)
    assert_same(oracle(in_tensorflow.run_session, tmp_path / "frozen", calls), expected)


def write_hub_module(path):
    """As tensorflow_hub wrote them: a checkpoint, and a graph with no tags, saver or init op."""
    import tensorflow as tf
    from tensorflow.core.protobuf import saved_model_pb2

    v1 = tf.compat.v1
    with tf1_session() as session:
        words = v1.placeholder(tf.string, [None])
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["cat", "dog"], [1, 4]), 0)
        vectors = v1.get_variable(
            "vectors", [5, 2], partitioner=v1.fixed_size_partitioner(2), use_resource=False
        )
        found = v1.nn.embedding_lookup(vectors, table.lookup(words)) * v1.get_variable("scale", [2])
        message = saved_model_pb2.SavedModel(meta_graphs=[v1.train.export_meta_graph()])
        signature = v1.saved_model.predict_signature_def({"words": words}, {"vectors": found})
        message.meta_graphs[0].signature_def["default"].CopyFrom(signature)
        session.run(v1.global_variables_initializer())
        (path / "variables").mkdir(parents=True)
        v1.train.Saver().save(
            session, f"{path}/variables/variables", write_meta_graph=False, write_state=False
        )
    (path / "saved_model.pb").write_bytes(message.SerializeToString())


def test_a_hub_module_gets_its_variables_and_tables(tmp_path, oracle):
    oracle(write_hub_module, tmp_path / "module")
    calls = [("default", {"words": np.array([b"dog", b"emu", b"cat"], object)})]
    expected = oracle(in_tensorflow.run_signatures, tmp_path / "module", calls, [])
    model = savedmodel.load(tmp_path / "module")
    savedmodel.save(model, tmp_path / "again")
    for each in (model, savedmodel.load(tmp_path / "again"), savedmodel.freeze(model)):
        assert_same(run_here(each, calls), expected)
