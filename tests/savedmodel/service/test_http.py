"""The corners of TensorFlow Serving's REST dialect, and what operators get over HTTP."""

import json
import math
import socket
import types
import urllib.parse

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as npst

import savedmodel
from savedmodel import TensorSpec
from savedmodel.service.inference import json_tensors, predict
from savedmodel.service.settings import Settings
from savedmodel.service.transport.access import Guard, Rejection
from tests.savedmodel.service.harness import Server, publish, until

PREDICT = "/v1/models/same:predict"
FOREIGN = {"Origin": "https://page.example"}


class Same(savedmodel.Module):
    @savedmodel.export(TensorSpec([None]))
    def serving_default(self, x):
        return x * 1


class DropIn(Server):
    def arguments(self, options, poll):
        return ["model-server", "--port=0", f"--grpc_socket_path={self.socket}", "--json", *options]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("root"), "--access-log") as running:
        running.serve("same", 1, Same())
        yield running


@pytest.fixture(scope="module")
def drop_in(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    publish(root, "same", 1, Same())
    (root / "models").write_text(
        f'model_config_list {{ config {{ name: "same" base_path: "{root}/same" model_platform: "tensorflow" '
        'version_labels { key: "stable" value: 1 } } }'
    )
    (root / "monitoring").write_text('prometheus_config { enable: true path: "/watch" }')
    with socket.create_server(("127.0.0.1", 0)) as unused:  # for model-server, port 0 means no REST
        port = unused.getsockname()[1]
    options = [f"--model_config_file={root}/models", f"--monitoring_config_file={root}/monitoring"]
    with DropIn(root, *options, f"--rest_api_port={port}", "--rest_api_enable_cors_support") as running:
        yield running


@pytest.mark.parametrize(
    ("path", "body", "headers", "expected"),
    [
        (PREDICT, {"inputs": [[1, 2], [3, 4]]}, {}, [[1, 2], [3, 4]]),
        (PREDICT, {"inputs": {"x": [1], "extra": 2}}, {}, [1]),
        (PREDICT, {"instances": [{"x": 1, "extra": 2}]}, {}, 400),
        (PREDICT, {"inputs": [0.1, 1 / 3]}, {}, [0.1, 0.333333343]),
        (PREDICT, b'{"signature_name": "", "a": "Inf", "inputs": [Inf, -Inf]}', {}, [math.inf, -math.inf]),
        (PREDICT, {"inputs": [1]}, {"Content-Encoding": "br"}, [1]),
        (PREDICT, None, {}, 400),
        ("/v1/models/same:explain", {}, {}, 400),
        ("/v1/nothing", None, {}, 400),
        ("/nothing", None, {}, 404),
        ("/V1/Models/same/Versions/1:predict/", {"inputs": [1]}, {}, [1]),
        ("/v1/models/same/labels/canary:predict", {"inputs": [1]}, {}, 400),
        (f"/v1/models/same/versions/{2**63 - 1}", None, {}, 404),
        (f"/v1/models/same/versions/{2**63}", None, {}, 400),
    ],
)
def test_both_commands_speak_one_dialect(server, drop_in, path, body, headers, expected):
    for running in (server, drop_in):
        response = running.request(path, body, headers)
        assert json.loads(response.data).get("outputs", response.status) == expected


def test_cors_opens_calls_to_web_pages_but_not_reloads(server, drop_in):
    preflight = drop_in.request(PREDICT, headers=FOREIGN, method="OPTIONS")
    assert preflight.status == 200 and "POST" in preflight.headers["Access-Control-Allow-Methods"]
    assert drop_in.request(PREDICT, method="OPTIONS").status == 400
    for body in ({"inputs": [1]}, b"{", {"inputs": [0] * 100_000}):
        assert drop_in.request(PREDICT, body, FOREIGN).headers["Access-Control-Allow-Origin"] == "*"
    assert drop_in.request("/v1/reload", b"", FOREIGN).status == 403
    assert server.request(PREDICT, {"inputs": [1]}, FOREIGN).status == 403
    assert "Access-Control-Allow-Origin" not in server.request(PREDICT, {"inputs": [1]}).headers


def test_the_monitoring_path(drop_in):
    drop_in.json(PREDICT, {"inputs": [1]})
    assert (
        b':tensorflow:serving:request_count{model_name="same",status="OK"}' in drop_in.request("/watch").data
    )


def test_the_list_of_models_and_the_access_log(server):
    assert server.json("/v1/models")["models"]["same"] == server.json("/v1/models/same")
    path = "/v1/models/same/versions/1:predict"
    server.json(path, {"inputs": [1]})
    [line] = until(lambda: server.logged("request", path=path))
    assert line.items() >= {"method": "POST", "status": 200, "model": "same", "version": 1}.items()
    assert line["peer"] == "127.0.0.1" and line["seconds"] > 0


@pytest.mark.parametrize("model", ["a:b", "50%41 é", "caf\udce9"])
def test_a_model_may_have_any_name_that_a_directory_has(server, model):
    publish(server.root, model, 1, server.root / "same" / "1")
    path = "/v1/models/" + urllib.parse.quote(model, errors="surrogateescape")
    until(lambda: server.request(f"{path}:predict", {"inputs": [1]}).status == 200)
    server.json(path)


def test_the_front_does_not_parse_a_clients_request_of_any_size(server):
    assert server.request("/v1/client", b" " * (1 << 20)).status == 413


def test_a_change_is_never_anonymous_from_another_machine():
    open_guard = Guard(Settings(host="192.0.2.1", allow_anonymous=True))
    with_token = Guard(Settings(host="192.0.2.1", allow_anonymous=True, token="secret"))
    for guard in (open_guard, with_token):
        guard.check({})
        with pytest.raises(Rejection):
            guard.check_change("192.0.2.2")
    open_guard.check_change("127.0.0.1")
    with_token.check_change("192.0.2.2", "Bearer secret")


@given(npst.arrays("f4", npst.array_shapes(min_dims=0, min_side=0)))
def test_an_answer_in_pieces_is_the_whole_answer(array):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_tensors, "PIECE_VALUES", 3)
        text = b"".join(json_tensors.write("x", array))
    assert text.decode() == json.dumps(json_tensors.to_json("x", array))
    np.testing.assert_array_equal(np.float32(json.loads(text)).reshape(array.shape), array)


def test_floats_have_tensorflow_servings_digits():
    def printed(value):
        return float(f"{value:.6g}" if np.float32(f"{value:.6g}") == value else f"{value:.9g}")

    random = np.random.default_rng(0)
    values = np.float32(random.standard_normal(5000) * 10.0 ** random.integers(-30, 30, 5000))
    values = np.concatenate([values, np.float32([0, 0.1, 1000, 1e-5, 123456.5, math.inf, 1e-45])])
    assert json_tensors.to_json("x", values) == list(map(printed, values))


def test_a_misspelt_optional_input_is_not_dropped():
    parameters = types.SimpleNamespace(defaults={"temperature": 1})
    signature = types.SimpleNamespace(
        inputs={"x": TensorSpec([]), "temperature": TensorSpec([])},
        function=types.SimpleNamespace(parameters=parameters),
    )
    [invocation], _ = predict.predict(signature, {"inputs": {"x": 1, "request_id": 2}})
    assert list(invocation.inputs) == ["x"]
    with pytest.raises(savedmodel.InputError, match="no input 'temprature'"):
        predict.predict(signature, {"inputs": {"x": 1, "temprature": 2}})


def test_many_rows_of_several_outputs_are_written_in_order():
    numbers = np.arange(json_tensors.PIECE_VALUES)
    text = b"".join(predict._write_rows({"a": numbers, "b": -numbers}))
    assert json.loads(text) == {"predictions": [{"a": each, "b": -each} for each in numbers.tolist()]}
