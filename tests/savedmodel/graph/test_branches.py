"""TF1's `cond`, and the placeholders and random ops that come with a training flag."""

import numpy as np
import pytest

import savedmodel
from formats.protos.tensors import encode_shape
from tests.savedmodel import in_tensorflow
from tests.savedmodel.graphs import BOOL, FLOAT, INT, Model
from tests.savedmodel.in_tensorflow import assert_same, run_here
from tests.savedmodel.tracing.expressions import module_of


def flagged():
    """Gives `x * w`, or in training counts the call and gives 7. Only training makes `inner`."""
    model = Model()
    model.variable("w", np.float32(3), op="VariableV2")
    model.variable("calls", np.float32(0))
    flag = model.add(
        "training", "PlaceholderWithDefault", model.const("no", False), dtype=BOOL, shape=encode_shape(())
    )
    model.add("pivot", "Identity", model.add("flag", "Switch", flag, flag, T=BOOL) + ":1", T=BOOL)
    model.add("x_in", "Switch", model.input("x"), flag, T=FLOAT)
    model.add("served", "Mul", "x_in", model.add("w_in", "RefSwitch", "w", flag, T=FLOAT), T=FLOAT)
    model.add("calls_in", "Switch", "calls", flag)
    model.add("bump", "AssignAddVariableOp", "calls_in:1", model.const("one", np.float32(1)), dtype=FLOAT)
    model.node(model.const("seven", np.float32(7))).input.extend(["^pivot", "^bump"])
    model.add("y", "Merge", "served", "seven", N=2, T=FLOAT)
    model.signature("f", ["x"], y="y")
    model.signature("inner", ["x"], y="seven")
    model.signature("which", ["x"], INT, y="y:1")
    for signature in model.meta.signature_def.values():
        signature.inputs["training"].name, signature.inputs["training"].dtype = "training:0", 10
    return model


@pytest.mark.parametrize("prepare", [lambda model: model, savedmodel.freeze])
def test_only_the_branch_that_is_taken_runs(tmp_path, prepare):
    model = prepare(flagged().load(tmp_path))
    function, calls = model.signatures["f"], model.variables["calls"]
    assert function.writes == {calls}
    assert function(x=2)["y"] == function(x=2, training=False)["y"] == 6
    assert calls.numpy() == 0
    assert function(x=2, training=True)["y"] == 7
    assert calls.numpy() == 1
    assert [model.signatures["which"](x=2, training=flag)["y"] for flag in (False, True)] == [0, 1]
    assert model.signatures["inner"](x=2, training=True)["y"] == 7
    with pytest.raises(savedmodel.ExecutionError, match="branch that was not taken"):
        model.signatures["inner"](x=2)


def test_a_traced_method_cannot_take_in_a_tf1_branch(tmp_path):
    function = flagged().load(tmp_path).signatures["f"]
    with pytest.raises(savedmodel.TracingError, match="TF1 assignments or branches"):
        module_of(lambda x: function(x=x), savedmodel.TensorSpec([])).run([1])


@pytest.mark.parametrize(
    ("op", "mean", "deviation"), [("RandomUniform", 0.5, 12**-0.5), ("RandomStandardNormal", 0, 1)]
)
def test_a_random_op_draws_anew_for_each_call(tmp_path, op, mean, deviation):
    model, half = Model(), np.dtype("float16")
    model.add("y", op, model.const("shape", np.int32([200, 500])), dtype=half, T=INT, seed=1)
    model.signature("f", dtype=half, y="y")
    function = model.load(tmp_path).signatures["f"]
    first, second = function()["y"], function()["y"]
    assert (first.shape, first.dtype) == ((200, 500), half) and (first != second).any()
    assert np.allclose([first.mean(dtype=float), first.std(dtype=float)], [mean, deviation], atol=0.03)
    assert op != "RandomUniform" or 0 <= first.min() <= first.max() < 1


def write_nested_conds(path, use_resource):
    import tensorflow as tf

    v1 = tf.compat.v1
    v1.disable_control_flow_v2()
    try:
        with v1.Session(graph=tf.Graph()) as session:
            x, training = v1.placeholder(tf.float32, [2]), v1.placeholder_with_default(False, [])
            weights, seen = (
                v1.get_variable(name, initializer=[2.0, 3.0], use_resource=use_resource) for name in "ws"
            )

            def train():
                with tf.control_dependencies([seen[:1].assign(x[1:])]):
                    return tf.cond(x[0] > 0, lambda: x * weights, lambda: tf.constant([5.0, 6.0]))

            y = tf.cond(training, train, lambda: x + seen)
            with tf.control_dependencies([tf.debugging.assert_less(x, 100.0)]):
                y = v1.nn.dropout(y, keep_prob=v1.placeholder_with_default(1.0, []))
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(path), {"x": x, "training": training}, {"y": y})
    finally:
        v1.enable_control_flow_v2()


@pytest.mark.parametrize("use_resource", [False, True])
def test_nested_conds_agree_with_tensorflow(tmp_path, oracle, use_resource):
    oracle(write_nested_conds, tmp_path / "model", use_resource)
    feeds = [{"x": [1, 9]}, {"x": [1, 8], "training": True}, {"x": [-1, 7], "training": True}, {"x": [1, 9]}]
    calls = [("serving_default", each) for each in feeds]
    model, expected = (
        savedmodel.load(tmp_path / "model"),
        oracle(in_tensorflow.run_session, tmp_path / "model", calls),
    )
    savedmodel.save(savedmodel.freeze(model), tmp_path / "frozen")
    assert_same(run_here(model, calls), expected)
    assert list(savedmodel.load(tmp_path / "frozen").variables) == ["s"]
    assert_same(oracle(in_tensorflow.run_session, tmp_path / "frozen", calls), expected)
    with pytest.raises(savedmodel.ExecutionError, match="assertion failed"):
        model.signatures["serving_default"](x=[1, 101])


def test_the_condition_of_a_tf_cond_must_be_a_scalar(tmp_path):
    model = Model()
    branch = model.function("same", {"x": BOOL}, [], [("x", BOOL)])
    attrs = {"then_branch": branch, "else_branch": branch, "_lower_using_switch_merge": True}
    model.signature("f", [model.input("x", BOOL)], BOOL, y=model.add("y", "If", "x", "x", **attrs))
    function = model.load(tmp_path).signatures["f"]
    assert function(x=True)["y"]
    with pytest.raises(savedmodel.ExecutionError, match=r"must be a scalar, but has shape \(2,\)"):
        function(x=[False, False])
