"""Models from jax2tf and from Keras on JAX. Everything that imports JAX runs in the oracle's process."""

import os
import subprocess
import sys

import numpy as np
import pytest

import savedmodel
from formats.protos.graph import encode_attr
from tests.savedmodel import in_tensorflow
from tests.savedmodel.graphs import FLOAT, Model
from tests.savedmodel.in_tensorflow import assert_same, run_here

_KERAS_ON_JAX = """
import sys, keras
layers = keras.layers
stack = [layers.Embedding(9, 4), layers.Conv1D(4, 2, activation="gelu"), layers.GRU(3), layers.Dense(2)]
keras.Sequential([keras.Input((5,), dtype="int32", name="x"), *stack]).export(sys.argv[1], verbose=False)
"""


def export(path, name, shape="(b, 3)", dtype="float32", **options):
    import jax
    import jax.numpy as jnp
    import tensorflow as tf
    from jax.experimental import jax2tf

    functions = {
        "network": lambda w, x: jax.lax.top_k(jax.nn.gelu(x @ w, approximate=False), 2)[0] / x.shape[0],
        "loop": lambda w, x: jax.lax.scan(lambda h, row: (jnp.tanh(h @ w + row),) * 2, jnp.zeros(3), x)[1],
        "halved": lambda w, x: x[: x.shape[0] // 2],
        "wide": lambda w, x: x * x,
        "lapack": lambda w, x: x @ jnp.linalg.inv(w),
        "tensorflow": lambda w, x: jax2tf.call_tf(tf.sin, call_tf_graph=True, output_shape_dtype=w)(w),
    }
    module = tf.Module()
    module.w = tf.Variable(np.eye(3, dtype=np.float32) + np.arange(3, dtype=np.float32))
    checks = [jax2tf.DisabledSafetyCheck.custom_call("lapack_sgetrf_ffi")]
    converted = jax2tf.convert(
        functions[name],
        polymorphic_shapes=[None, shape],
        with_gradient=False,
        native_serialization_disabled_checks=checks,
        **options,
    )
    spec = tf.TensorSpec([None, 3], dtype, "x")
    serve = tf.function(lambda x: {"y": converted(module.w, x)}, input_signature=[spec], autograph=False)
    with jax.enable_x64(dtype == "int64"):
        tf.saved_model.save(module, str(path), serve)


def run(path, calls):
    return run_here(savedmodel.load(path), calls)


def calls_of(*batches, width=3, dtype="float32", scale=1):
    rows = np.arange(max(batches) * width).reshape(-1, width) % 7 * scale
    return [("serving_default", {"x": rows[:batch].astype(dtype)}) for batch in batches]


@pytest.mark.parametrize(
    ("name", "options", "calls"),
    [
        ("network", {}, calls_of(1, 4, 1)),
        ("loop", {"native_serialization_platforms": ("tpu", "cpu")}, calls_of(3)),
        ("wide", {"dtype": "int64"}, calls_of(2, dtype="int64", scale=1 << 20)),
    ],
)
def test_a_jax2tf_export_agrees_with_tensorflow(tmp_path, oracle, name, options, calls):
    oracle(export, tmp_path, name, **options)
    assert_same(oracle(run, tmp_path, calls), oracle(in_tensorflow.run_signatures, tmp_path, calls))


def test_keras_on_jax_agrees_with_tensorflow(tmp_path, oracle):
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", _KERAS_ON_JAX, tmp_path], env=environment, check=True)
    calls = calls_of(1, 3, width=5, dtype="int32")
    assert_same(oracle(run, tmp_path, calls), oracle(in_tensorflow.run_signatures, tmp_path, calls))


def test_an_input_must_meet_its_symbolic_shape(tmp_path, oracle):
    oracle(export, tmp_path, "halved", "(2*b, 3)")
    assert oracle(run, tmp_path, calls_of(4))[0]["y"].shape == (2, 3)
    with pytest.raises(savedmodel.ExecutionError, match="Division had remainder 1"):
        oracle(run, tmp_path, calls_of(3))


@pytest.mark.parametrize(
    ("name", "options", "problem"),
    [
        ("lapack", {}, "calls out of XLA, to .*'lapack_sgetrf_ffi'"),
        ("tensorflow", {}, "calls out of XLA, to TensorFlow"),
        ("network", {"native_serialization_platforms": ("tpu",)}, "exported for TPU"),
    ],
)
def test_a_module_that_cannot_run_within_xla_here_is_refused(tmp_path, oracle, name, options, problem):
    oracle(export, tmp_path, name, **options)
    with pytest.raises(savedmodel.UnsupportedOpError, match=problem):
        oracle(run, tmp_path, calls_of(2))


def with_module(contents):
    model = Model()
    types = encode_attr([FLOAT])
    model.add("y", "XlaCallModule", model.input("x"), version=9, module=contents, Tin=types, Tout=types)
    model.signature("serving_default", ["x"], y="y")
    return model


def test_a_damaged_module_is_refused(tmp_path, oracle):
    with pytest.raises(savedmodel.UnsupportedOpError, match="StableHLO is damaged"):
        oracle(run, with_module(b"ML\xefR\x0d junk").write(tmp_path), calls_of(1))


def test_without_jax_the_error_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(savedmodel.UnsupportedOpError, match=r"pip install .*\[jax\]"):
        run(with_module(b"").write(tmp_path), calls_of(1))
