"""Models that TensorFlow itself writes, each with features that the corpus lacks."""

import collections

import numpy as np
import pytest

import formats
import savedmodel
from restore import testing
from savedmodel import TensorSpec
from tests.savedmodel import in_tensorflow
from tests.savedmodel.in_tensorflow import assert_same, run_here

X = np.float32([1, -2, 3])


def write_nested(path):
    import tensorflow as tf

    spec, module = tf.TensorSpec([None], tf.float32), tf.Module()
    module.a, module.b = tf.Variable(2.0, name="w"), tf.Variable(3.0, name="w")
    module.alias = module.a
    module.layers = [tf.Variable([1, 2]), {"x/y.z": tf.Variable(5.0), "7": tf.Variable(b"text")}]
    module.sub = tf.Module()
    module.sub.up, module.sub.c = module, tf.Variable(7.0, trainable=False)
    offset = tf.constant([0.5])

    def mix(tree, last):
        total = tree["y"][0] * module.a + tree["y"][1] * module.b + tree["B"][0] + offset
        return {"z": [total, None, (last * module.layers[1]["x/y.z"],)], "A": last}

    module.mix = tf.function(mix, input_signature=[{"y": [spec, spec], "B": (spec,)}, spec])
    module.sub.bare = tf.function(lambda x: x + module.sub.c.assign_add(1.0), input_signature=[spec])
    tf.saved_model.save(module, str(path))


def test_nested_functions_and_aliases(tmp_path, oracle):
    oracle(write_nested, tmp_path)
    model = savedmodel.load(tmp_path)
    assert [model.variables[name].numpy() for name in ("a", "b", "layers.1.x/y.z")] == [2, 3, 5]
    assert model.variables["alias"] is model.variables["sub", "up", "a"] is model.variables["a"]
    assert model.variables["layers.1.7"].index_path == ("layers", 1, "7")
    assert model.variables["layers.1.x/y.z"].checkpoint_key == "layers/1/x.Sy..z/.ATTRIBUTES/VARIABLE_VALUE"
    assert list(model.functions["mix"].inputs) == [(0, "B", 0), (0, "y", 0), (0, "y", 1), (1,)]
    assert model.functions["sub.bare"].outputs == {(): TensorSpec([None], "float32")}
    assert model.functions["sub.bare"].writes == {model.variables["sub.c"]}
    calls = [("mix", ({"y": [X, 2 * X], "B": (X * X,)}, X)), ("sub.bare", (X,)), ("sub.bare", (X,))]
    assert_same(
        [model.functions[name](*args) for name, args in calls],
        oracle(in_tensorflow.run_functions, tmp_path, calls),
    )

    variables, functions = oracle(in_tensorflow.imported_interface, tmp_path)
    assert {each.exported_names for each in model.variables.values()} == variables
    assert oracle(in_tensorflow.verified_interface, model.to_mlir()) == (variables, functions)


def write_traces(path):
    import tensorflow as tf

    module, pair = tf.Module(), collections.namedtuple("Pair", "low high")
    module.scale = tf.function(lambda x, double=False, *, shift=1: x * 2 + shift if double else x + shift)
    for dtype in (tf.float32, tf.int32):
        module.scale.get_concrete_function(tf.TensorSpec([None], dtype))
    module.scale.get_concrete_function(tf.TensorSpec([None], tf.float32), True)
    module.scale.get_concrete_function(tf.TensorSpec([], tf.float32), shift=tf.TensorSpec([], tf.float32))
    module.bounds = tf.function(
        lambda x: pair(tf.reduce_min(x), tf.reduce_max(x)), input_signature=[tf.TensorSpec([None])]
    )
    module.ragged = tf.function(lambda x: x.flat_values, input_signature=[tf.RaggedTensorSpec([None, None])])
    module.python = tf.function(
        lambda: tf.io.read_file(tf.py_function(lambda: "x", [], tf.string)), input_signature=[]
    )
    module.count = tf.Variable(0)
    module.grows = tf.Variable([1.0], shape=[None])
    module.grow = tf.function(
        lambda: module.grows.assign(tf.concat([module.grows, [2.0]], 0)), input_signature=[]
    )

    def bump():
        module.count.assign_add(1)
        return {}

    module.bump = tf.function(bump, input_signature=[])
    tf.saved_model.save(module, str(path), {"bump": module.bump})


def test_arguments_choose_a_trace(tmp_path, oracle):
    oracle(write_traces, tmp_path)
    model = savedmodel.load(tmp_path)
    scale = model.functions["scale"]
    assert_same(scale(X), X + 1)
    assert_same(scale(np.int32([4])), np.int32([5]))
    assert_same([scale(X, True), scale(double=True, x=X)], [2 * X + 1] * 2)
    assert_same(scale(1.0, shift=0.5), np.float32(1.5))
    with pytest.raises(savedmodel.InputError, match="4 traces"):
        scale(X, shift=2)
    assert model.functions["bounds"](X)._asdict() == {"low": -2, "high": 3}
    with pytest.raises(savedmodel.UnsupportedError, match="RaggedTensorSpec"):
        model.functions["ragged"](X)
    assert model.functions["python"].missing_ops == ("EagerPyFunc", "ReadFile")

    assert model.functions["grow"]().tolist() == [1, 2]
    model.variables["grows"].assign([3, 4, 5])
    assert model.signatures["bump"]() == {}
    savedmodel.save(model, tmp_path / "again")
    again = savedmodel.load(tmp_path / "again")
    assert (again.variables["grows"].numpy().tolist(), again.variables["count"].numpy()) == ([3, 4, 5], 1)
    frozen = savedmodel.freeze(model)
    frozen.signatures["bump"]()
    assert [each.numpy() for each in frozen.variables.values()] == [2]


def write_stateful(path, vocabulary):
    import tensorflow as tf

    module, words, scalar = tf.Module(), tf.TensorSpec([None], tf.string), tf.TensorSpec([], tf.int32)
    lookup = tf.lookup
    module.file = lookup.StaticHashTable(
        lookup.TextFileInitializer(str(vocabulary), tf.string, 0, tf.float32, 1, delimiter=","), -1.0
    )
    module.fixed = lookup.StaticHashTable(lookup.KeyValueTensorInitializer(["a", "b"], [10, 20]), 0)
    module.seen = lookup.experimental.MutableHashTable(tf.string, tf.float32, [0.0, 0.0])
    module.seen.insert(["a"], [[1.0, 2.0]])
    module.rows, module.steps = tf.Variable(tf.reshape(tf.range(8.0), [4, 2])), tf.Variable(0)
    module.weights = tf.Variable([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])

    @tf.function(input_signature=[words])
    def find(words):
        return {
            "file": module.file[words],
            "fixed": module.fixed[words],
            "seen": module.seen.lookup(words),
            "size": module.seen.size(),
        }

    @tf.function(input_signature=[words])
    def remember(words):
        module.seen.insert(
            words, tf.ones([tf.size(words), 2]) * tf.cast(module.steps.assign_add(1), tf.float32)
        )
        module.seen.remove(tf.constant(["b"]))
        return {"size": module.seen.size()}

    @tf.function(input_signature=[scalar])
    def scatter(n):
        module.rows.scatter_add(tf.IndexedSlices(tf.ones([2, 2]), tf.stack([n, n])))
        module.rows.scatter_update(tf.IndexedSlices([[9.0, 9.0]], [3]))
        module.rows.scatter_nd_sub([[0, 1]], [0.5])
        module.rows.assign_sub(tf.ones([4, 2]))
        return {"rows": module.rows.read_value(), "picked": module.rows.gather_nd([[n, 1]])}

    @tf.function(input_signature=[scalar])
    def flow(n):
        def body(i, total):
            branches = [
                lambda: tf.gather(module.weights, i % 3),
                lambda: module.weights[0] * tf.cast(module.steps.assign_add(1), tf.float32),
            ]
            return i + 1, total + tf.cond(
                i > 1, lambda: tf.switch_case(i - 2, branches), lambda: module.weights.gather_nd([2])
            )

        total = tf.while_loop(lambda i, _: i < n, body, (0, tf.zeros([2])))[1]
        return {"total": total, "shape": tf.raw_ops.VariableShape(input=module.weights.handle)}

    module.find, module.remember = find, remember
    tf.saved_model.save(
        module, str(path), {"find": find, "remember": remember, "scatter": scatter, "flow": flow}
    )


def test_tables_updates_and_control_flow_agree_with_tensorflow(tmp_path, oracle):
    (tmp_path / "prices.txt").write_text("a,1.5\nc,2.5\n")
    oracle(write_stateful, tmp_path / "model", tmp_path / "prices.txt")
    words = {"words": np.array([b"a", b"b", b"c", b"c"], object)}
    calls = [("find", words), ("remember", words), ("find", words)]
    calls += [(key, {"n": np.int32(n)}) for key in ("scatter", "flow") for n in (0, 2)] + [
        ("flow", {"n": np.int32(6)})
    ]
    model = savedmodel.load(tmp_path / "model")
    assert_same(run_here(model, calls), oracle(in_tensorflow.run_signatures, tmp_path / "model", calls))
    assert_same(model.functions["find"](words["words"]), model.signatures["find"](**words))

    savedmodel.save(model, tmp_path / "again")
    savedmodel.save(savedmodel.freeze(model), tmp_path / "frozen")
    assert len(savedmodel.load(tmp_path / "frozen").variables) == 2
    expected = run_here(model, calls)
    for path in (tmp_path / "again", tmp_path / "frozen"):
        assert_same(run_here(savedmodel.load(path), calls), expected)
        assert_same(oracle(in_tensorflow.run_signatures, path, calls), expected)
        assert_same(oracle(in_tensorflow.run_session, path, calls), expected)


def write_partitioned(path):
    import tensorflow as tf

    v1 = tf.compat.v1
    with v1.Session(graph=tf.Graph()) as session:
        parts = {
            "partitioner": v1.fixed_size_partitioner(3),
            "initializer": v1.random_uniform_initializer(seed=1),
        }
        table = v1.get_variable("table", [7, 2], use_resource=False, **parts)
        half = v1.get_variable("half", [7, 2], tf.float16, use_resource=True, **parts)
        x = v1.placeholder(tf.float32, [2])
        outputs = {"y": tf.convert_to_tensor(table) * x + tf.cast(tf.convert_to_tensor(half), tf.float32)}
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(path))
        signatures = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, outputs)}
        builder.add_meta_graph_and_variables(session, ["train"], {})
        builder.add_meta_graph(["serve"], signatures)
        builder.save(as_text=True)


def test_partitioned_variables_in_a_text_model_with_two_meta_graphs(tmp_path, oracle):
    oracle(write_partitioned, tmp_path / "model")
    assert not savedmodel.load(tmp_path / "model", tags="train").signatures
    model, calls = savedmodel.load(tmp_path / "model"), [("serving_default", {"x": np.float32([1, 2])})]
    assert_same(run_here(model, calls), oracle(in_tensorflow.run_session, tmp_path / "model", calls))
    part = model.variables["table/part_1"]
    assert part.checkpoint_key == "table"
    with formats.open(tmp_path / "model") as checkpoint:
        assert_same(part.numpy(), checkpoint.read("table")[3:5])

    part.assign(np.zeros((2, 2), np.float32))
    model.variables["half/part_2"].assign(np.ones((2, 2), np.float16))
    savedmodel.save(model, tmp_path / "again")
    assert_same(run_here(model, calls), oracle(in_tensorflow.run_session, tmp_path / "again", calls))
    assert savedmodel.load(tmp_path / "again", tags=["train"]).variables["table/part_1"].numpy().sum() == 0


def write_trained(path):
    import tensorflow as tf
    import tf_keras

    model = tf_keras.Sequential([tf_keras.Input((3,)), tf_keras.layers.Dense(2)])
    model.compile(tf_keras.optimizers.legacy.Adam(), "mse")
    model.optimizer.apply_gradients([(tf.ones_like(each), each) for each in model.weights])
    model.save(str(path))


def test_optimizer_slots_are_not_read_until_asked_for(tmp_path, oracle):
    oracle(write_trained, tmp_path)
    with testing.held(tmp_path) as source:
        source.release()
        model = savedmodel.load(source)
        model.restoring.result()
        model.signatures["serving_default"]([X])
        assert sorted(key.split("/")[1] for key in source.reads) == ["bias", "kernel"]
        slots = [each for each in model.variables.values() if ".OPTIMIZER_SLOT" in each.checkpoint_key]
        assert len(slots) == 4
        with formats.open(tmp_path) as checkpoint:
            assert_same(
                [each.numpy() for each in slots], [checkpoint.read(each.checkpoint_key) for each in slots]
            )


def write_unusual(path):
    import tensorflow as tf

    lookup, module = tf.lookup, tf.Module()
    entries = lookup.KeyValueTensorInitializer(["a", "b"], [1.0, 2.0])
    module.fixed = lookup.StaticHashTable(entries, 0.0, experimental_is_anonymous=True)
    module.seen = lookup.experimental.MutableHashTable(
        tf.string, tf.float32, 0.0, experimental_is_anonymous=True
    )
    module.seen.insert("z", 5.0)
    module.dense = lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, -1, -2)
    words, numbers = tf.TensorSpec([None], tf.string, "words"), tf.TensorSpec([None], tf.int64)
    module.find = tf.function(
        lambda words: module.fixed[words] + module.seen.lookup(words), input_signature=[words]
    )
    module.number = tf.function(lambda keys: module.dense.lookup(keys), input_signature=[numbers])
    tf.saved_model.save(module, str(path), module.find)


def test_anonymous_tables_beside_a_dense_one(tmp_path, oracle):
    oracle(write_unusual, tmp_path / "model")
    model = savedmodel.load(tmp_path / "model")
    calls, expected = [("serving_default", {"words": [b"b", b"z"]})], [{"output_0": np.float32([2, 5])}]
    assert_same(run_here(model, calls), expected)
    assert model.functions["number"](np.int64([3])).tolist() == [0]
    savedmodel.save(model, tmp_path / "again")
    savedmodel.save(savedmodel.freeze(model), tmp_path / "frozen")
    assert_same(oracle(in_tensorflow.run_signatures, tmp_path / "again", calls), expected)
    assert_same(oracle(in_tensorflow.run_session, tmp_path / "frozen", calls), expected)
