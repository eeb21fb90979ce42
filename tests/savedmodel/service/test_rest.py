"""TensorFlow Serving's REST API, and tensors over plain HTTP."""

import gzip
import json
import math
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import savedmodel
from formats.checksums import CRC32C
from formats.protos.example import Example
from savedmodel import TensorSpec
from savedmodel.service.inference import bodies, classify, json_tensors
from tests import corpus
from tests.savedmodel.service.harness import Line, publish

HALF_PLUS = {"tf2": "half-plus-two-tf2.14", "tf1": "half-plus-three-tf1.0", "tf0": "half-plus-two-tf0-pbtxt"}
EXAMPLES = [{"x": 1.0}, {"x": [2.0]}]


class Echo(savedmodel.Module):
    @savedmodel.export(TensorSpec([None, 2]), TensorSpec([None], "string"))
    def serving_default(self, pair, text):
        return {"sum": pair.sum(axis=1), "text": text, "text_bytes": text}

    @savedmodel.export(TensorSpec([None], "int8"))
    def total(self, numbers):
        return {"total": numbers.max()}


@pytest.fixture(scope="module", autouse=True)
def models(server):
    server.serve("echo", 1, Echo())
    server.serve("line", 5, Line(5))
    server.serve("plain", 1, {"a/b:0": np.arange(600_000, dtype=np.int32).reshape(600, 1000)})


@pytest.fixture(scope="module")
def half_plus(server):
    for model, case in HALF_PLUS.items():
        publish(server.root, model, "00000123", corpus.path(case))
    for model in HALF_PLUS:
        server.wait_for(model, 123)
    return server


@pytest.mark.parametrize(
    ("path", "body", "answer"),
    [
        ("tf2:predict", {"instances": [1.0, 2, 5.0]}, {"predictions": [2.5, 3, 4.5]}),
        ("tf2/versions/123:predict", {"instances": [{"x": 1.0}]}, {"predictions": [2.5]}),
        ("tf2/VERSIONS/123:PREDICT", {"inputs": {"x": [1.0]}}, {"outputs": [2.5]}),
        ("tf2%3Apredict", {"inputs": [[1.0], [2.0]], "signature_name": ""}, {"outputs": [[2.5], [3]]}),
        ("tf2:regress", {"signature_name": "regress_x_to_y", "examples": EXAMPLES}, {"results": [2.5, 3]}),
        ("tf2:regress", {"signature_name": "regress_x_to_y2", "examples": EXAMPLES}, {"results": [3.5, 4]}),
        ("tf2:regress", {"signature_name": "regress_x2_to_y3", "examples": [{"x2": 2.0}]}, {"results": [4]}),
        (
            "tf2:regress",
            {"signature_name": "regress_x_to_y", "context": {"x": 4.0}, "examples": [{}, {"x": 2.0}]},
            {"results": [4, 3]},
        ),
        (
            "tf2:classify",
            {"signature_name": "classify_x_to_y", "examples": EXAMPLES},
            {"results": [[["", 2.5]], [["", 3]]]},
        ),
        ("tf1:predict", {"instances": [1.0, 2.0, 5.0]}, {"predictions": [3.5, 4, 5.5]}),
        (
            "tf1:regress",
            {"signature_name": "tensorflow/serving/regress", "examples": EXAMPLES},
            {"results": [3.5, 4]},
        ),
        (
            "tf0:regress",
            {"signature_name": "tensorflow/serving/regress", "examples": EXAMPLES},
            {"results": [2.5, 3]},
        ),
    ],
)
def test_the_half_plus_models(half_plus, path, body, answer):
    assert half_plus.json(f"/v1/models/{path}", body) == answer


def in_tensorflow(path, signature, xs):
    import tensorflow as tf

    features = [{"x": tf.train.Feature(float_list=tf.train.FloatList(value=[x]))} for x in xs]
    records = [tf.train.Example(features={"feature": each}).SerializeToString() for each in features]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        definition = tf.compat.v1.saved_model.load(session, ["serve"], path).signature_def[signature]
        [feed], [fetch] = definition.inputs.values(), definition.outputs.values()
        takes_examples = session.graph.get_tensor_by_name(feed.name).dtype == tf.string
        feeds = records if takes_examples else xs
        return [session.run(fetch.name, {feed.name: np.array([each], object)}).item() for each in feeds]


@pytest.mark.parametrize(
    ("model", "signature", "method"),
    [
        ("tf2", "serving_default", "predict"),
        ("tf2", "regress_x_to_y2", "regress"),
        ("tf2", "classify_x_to_y", "classify"),
        ("tf2", "classify_x2_to_y3", "classify"),
        ("tf0", "tensorflow/serving/regress", "regress"),
        ("tf1", "tensorflow/serving/regress", "regress"),
    ],
)
def test_the_values_are_tensorflows(half_plus, oracle, model, signature, method):
    xs = [0.1, -7.3, 1e20]
    body = {"instances": xs} if method == "predict" else {"examples": [{"x": x} for x in xs]}
    [found] = half_plus.json(f"/v1/models/{model}:{method}", body | {"signature_name": signature}).values()
    found = [row[0][1] for row in found] if method == "classify" else found
    assert np.float32(found).tolist() == oracle(
        in_tensorflow, str(corpus.path(HALF_PLUS[model])), signature, xs
    )


def test_status_and_metadata(half_plus):
    ok = {"error_code": "OK", "error_message": ""}
    assert half_plus.json("/v1/models/tf2") == {
        "model_version_status": [{"version": "123", "state": "AVAILABLE", "status": ok}]
    }
    metadata = half_plus.json("/v1/models/tf2/versions/123/metadata")
    assert metadata["model_spec"] == {"name": "tf2", "signature_name": "", "version": "123"}
    assert metadata["metadata"]["signature_def"]["signature_def"]["regress_x_to_y"]["inputs"]["inputs"] == {
        "dtype": "DT_STRING",
        "name": "regress_x_to_y_inputs:0",
        "tensor_shape": {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False},
    }


def test_rows_columns_binary_and_nan(server):
    rows = [{"pair": [1, math.inf], "text": "é"}, {"pair": [math.nan, 0], "text": {"b64": "/wA="}}]
    first, second = server.json("/v1/models/echo:predict", {"instances": rows})["predictions"]
    assert first == {"sum": math.inf, "text": "é", "text_bytes": {"b64": "w6k="}}
    assert math.isnan(second["sum"]) and second["text"] == {"b64": "/wA="}
    body = gzip.compress(json.dumps({"inputs": {"pair": [[1, 2]], "text": ["a"]}}).encode())
    assert server.json("/v1/models/echo:predict", body, headers={"Content-Encoding": "gzip"}) == {
        "outputs": {"sum": [3], "text": ["a"], "text_bytes": [{"b64": "YQ=="}]}
    }


def total(**fields):
    return {"signature_name": "total", **fields}


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("ecco:predict", {"instances": [1]}, 404, "nearest: 'echo'"),
        ("..%2F..%2Fetc", None, 404, "no model"),
        ("echo/versions/2:predict", {"instances": [1]}, 404, "no live version 2"),
        ("echo/versions/x", None, 400, "integer"),
        ("echo/labels/stable:predict", {"instances": [1]}, 400, "labels are not supported"),
        ("echo:explain", {}, 400, "no such route"),
        ("echo:predict", None, 400, "POST"),
        ("echo:predict", b"{", 400, "not valid JSON"),
        ("echo:predict", b'{"inputs": "\xff"}', 400, "not valid JSON"),
        ("echo:predict", b"[1]", 400, "JSON object"),
        pytest.param("echo:predict", b"[" * 100_000, 400, "200 levels", id="deep"),
        ("echo:predict", {"instances": [], "inputs": []}, 400, "exactly one"),
        ("echo:predict", {"instances": []}, 400, "at least one"),
        ("echo:predict", {"instances": [1]}, 400, "several inputs"),
        ("echo:predict", {"instances": [{"pair": [1, 2]}]}, 400, "missing 'text'"),
        ("echo:predict", {"instances": [{"pair": [1, 2]}, {"text": "a"}]}, 400, "instance 1"),
        ("echo:predict", {"inputs": {"pear": 1}}, 400, "no input 'pear'"),
        ("echo:predict", {"inputs": {"pair": [[1, 2], [3]]}}, 400, "same length"),
        ("echo:predict", {"inputs": {"pair": [[True, 2]]}}, 400, "boolean"),
        ("echo:predict", {"inputs": {"text": [{"b64": "*"}]}}, 400, "base64"),
        ("echo:predict", {"inputs": {"text": ["\ud800"]}}, 400, "surrogate"),
        ("echo:predict", {"inputs": 1, "signature_name": "nope"}, 400, "It has: "),
        ("echo:predict", total(inputs=[1.5]), 400, "got a float"),
        ("echo:predict", total(inputs=[128]), 400, "range of int8"),
        ("echo:predict", total(instances=[1]), 400, "batch dimension"),
        ("echo:regress", total(examples=[{"x": 1}]), 400, "needs a signature that gives"),
        ("echo:classify", total(examples=[{"x": 1}]), 400, "needs a signature that gives"),
        ("echo:classify", {"examples": [{"x": 1}]}, 400, "Use :predict"),
        ("echo:classify", {"examples": 1}, 400, "'examples'"),
        ("line:predict", {"instances": [99]}, 400, "99"),
        ("plain:predict", {"instances": [1]}, 400, "no signatures"),
        ("plain/tensors/a/b", None, 404, "nearest: 'a/b:0'"),
        ("plain/tensors/a/b:0?slice=600", None, 400, "out of bounds"),
        ("plain/tensors/a/b:0?slice=1:2:3:4", None, 400, "cannot parse"),
    ],
)
def test_an_error_names_its_cause(server, path, body, status, cause):
    assert cause in server.json(f"/v1/models/{path}", body, status)["error"]


def test_tensors_and_slices_come_with_checksums(server):
    [listed] = server.json("/v1/models/plain/tensors")["tensors"]
    assert (listed["name"], listed["dtype"], listed["shape"]) == ("a/b:0", "int32", [600, 1000])
    whole = np.arange(600_000, dtype=np.int32).reshape(600, 1000)
    cases = {
        "": whole,
        "?slice=10:,::2": whole[10:, ::2],
        "?slice=...,-1": whole[:, -1],
        "?slice=:0": whole[:0],
    }
    for query, expected in cases.items():
        response = server.request(f"/v1/models/plain/versions/1/tensors/a%2Fb:0{query}")
        assert response.data == expected.tobytes()
        assert json.loads(response.headers["X-Tensor-Shape"]) == list(expected.shape)
        assert int(response.headers["X-Tensor-Crc32c"], 16) == CRC32C.update(response.data, 0)


def test_metrics(server):
    assert server.answer("line") == 5
    assert server.metric('live_version{model="line"}') == 5
    assert server.metric('restored_bytes_total{model="plain"}') == 2_400_000
    assert server.metric('time_to_ready_seconds_count{model="plain"}') == 1
    assert server.metric('request_seconds_count{code="200",model="line",route="predict"}') >= 1
    server.request("/v1/models/made-up")
    assert b"made-up" not in server.request("/metrics").data


def test_examples_carry_each_kind_of_feature_and_classes_come_back():
    signature = types.SimpleNamespace(name="s", inputs={"inputs": TensorSpec([None], "string")})
    example = {"id": 2**40, "sizes": [1, 2.5], "tags": ["a", {"b64": "AA"}], "none": []}
    body = {"context": {"on": True}, "examples": [example]}
    [invocation], encode = classify.classify(signature, body)
    received = [Example.FromString(each).features.feature for each in invocation.inputs["inputs"]]
    outputs = {"classes": np.array([[b"cat", b"dog"]], object), "scores": np.array([[0.25, 0.75]])}
    answer = json.loads(b"".join(encode([outputs])))
    assert answer == {"results": [[["cat", 0.25], ["dog", 0.75]]]}
    [found] = received
    assert (found["id"].int64_list.value, found["on"].int64_list.value) == ([2**40], [1])
    assert (found["sizes"].float_list.value, found["tags"].bytes_list.value) == ([1, 2.5], [b"a", b"\0"])
    for bad in (None, [[1]], [1, "a"], 2**70, {"b": 1}):
        with pytest.raises(savedmodel.InputError, match="feature 'x'"):
            classify.classify(signature, {"examples": [{"x": bad}]})


@given(npst.arrays(st.sampled_from(["?", "i1", "i8", "u8", "f2", "f4", "f8"]), npst.array_shapes(min_dims=0)))
def test_values_survive_json(array):
    decoded = json_tensors.to_array(
        "x", json.loads(json.dumps(json_tensors.to_json("x", array))), array.dtype
    )
    np.testing.assert_array_equal(decoded, array, strict=True)


def test_brackets_in_strings_are_no_nesting():
    body = {"text": '\\"' + "[" * 300, "rows": [[1]] * 300, "deep": json.loads("[" * 199 + "]" * 199)}
    assert bodies.parse(json.dumps(body).encode()) == body
    with pytest.raises(savedmodel.InputError, match="nested"):
        bodies.parse(json.dumps({"a": body}).encode())
