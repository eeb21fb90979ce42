"""The gRPC services: their answers, their statuses, and who gets them."""

import contextlib
import os
import signal
import socket
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

import savedmodel
from formats import dtypes
from formats.protos.example import Example
from formats.protos.tensors import TensorProto, decode_tensor, encode_shape
from savedmodel.protocol import messages
from savedmodel.service.inference import grpc_codec
from savedmodel.service.settings import MAX_REQUEST_BYTES, Grpc, Settings
from savedmodel.service.transport.access import Guard, Rejection
from savedmodel.service.transport.grpc.rpc import Access
from savedmodel.service.transport.grpc.server import GrpcServer
from tests import corpus
from tests.savedmodel.service.drop_in.harness import (
    HEALTH,
    PREDICTION,
    Client,
    entry,
    fails,
    grpc_address,
    make_certificate,
    predict_request,
    spec,
)
from tests.savedmodel.service.harness import PATIENCE, Line, Server, publish, until

SERVING, NOT_SERVING = 1, 2
ZERO = np.int32([0])


class Toy(savedmodel.Module):
    @savedmodel.export(savedmodel.TensorSpec([None], "float32"))
    def serving_default(self, x):
        return {"double": x * 2, "square": x * x}

    @savedmodel.export(savedmodel.TensorSpec([], "int64"))
    def spin(self, turns):
        return {"left": savedmodel.while_loop(lambda left: left > 0, lambda left: left - 1, turns)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    publish(root, "line", 1, Line(1))
    publish(root, "toy", 2**63 - 1, Toy())
    with Server(root, "--grpc-port", 0, "--access-log") as running:
        until(lambda: running.request("/readyz").status == 200)
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(grpc_address(server)) as connected:
        yield connected


def test_predict_fills_the_typed_lists_and_the_model_spec(client):
    short = TensorProto(dtype="DT_FLOAT", tensor_shape=encode_shape([3]), float_val=[1, 3])
    response = client.predict("toy", x=short)
    assert {key: list(each.float_val) for key, each in response.outputs.items()} == {
        "double": [2, 6, 6],
        "square": [1, 9, 9],
    }
    assert response.model_spec == type(response.model_spec)(**spec("toy", 2**63 - 1, "serving_default"))
    assert list(client.predict("toy", output_filter=["square"], x=short).outputs) == ["square"]


@pytest.mark.parametrize("stored", [each for each in dtypes.STORED_TYPES if each.dtype != object], ids=str)
def test_every_dtype_survives_its_typed_list(stored):
    array = np.float32([[0, 1, 1], [1, 0, 1]]).astype(stored.dtype).T
    tensor = grpc_codec._encode_as_list(array)
    assert not tensor.tensor_content and decode_tensor(tensor).tobytes() == array.tobytes()


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ({"name": "lime"}, "NOT_FOUND", "Servable not found"),
        ({"name": "é" * 50_000}, "NOT_FOUND", "Servable not found"),
        ({"name": ""}, "INVALID_ARGUMENT", "model_spec"),
        ({"version": 0}, "NOT_FOUND", "no live version 0"),
        ({"version": "stable"}, "INVALID_ARGUMENT", "label"),
        ({"signature": "nope"}, "FAILED_PRECONDITION", "nope"),
        ({"output_filter": ["z"]}, "INVALID_ARGUMENT", "'z'"),
        ({"output_filter": ["y", "y"]}, "INVALID_ARGUMENT", "twice"),
        ({"extra": ZERO}, "INVALID_ARGUMENT", "'extra'"),
        ({"ids": np.int64([0])}, "INVALID_ARGUMENT", "int32, but is int64"),
        ({"ids": np.int32([99])}, "INVALID_ARGUMENT", "99"),
        ({"ids": TensorProto()}, "INVALID_ARGUMENT", "'ids'"),
        ({"ids": TensorProto(dtype="DT_INT32", tensor_content=b"123")}, "INVALID_ARGUMENT", "'ids'"),
        (
            {"ids": TensorProto(dtype="DT_INT32", tensor_shape=encode_shape([2**40]))},
            "INVALID_ARGUMENT",
            "limit",
        ),
    ],
)
def test_a_bad_predict_gets_its_status(client, arguments, code, words):
    with fails(code, words):
        client.predict(**{"name": "line", "ids": ZERO} | arguments)


def test_a_missing_input_a_malformed_request_and_a_huge_one(client):
    with fails("INVALID_ARGUMENT", "ids"):
        client.predict("line")
    for body, code in (
        (b"\x0a\xff", "INVALID_ARGUMENT"),
        (bytes(MAX_REQUEST_BYTES + 1), "RESOURCE_EXHAUSTED"),
    ):
        with fails(code):
            client.call(PREDICTION + "Predict", body, messages.PredictResponse)
    assert client.answer("line") == 1


def test_the_model_spec_may_follow_the_inputs(client):
    parts = [{"inputs": predict_request("", ids=ZERO).inputs}, {"model_spec": spec("line")}]
    body = b"".join(messages.PredictRequest(**each).SerializeToString() for each in parts)
    assert client.call(PREDICTION + "Predict", body, messages.PredictResponse).outputs["y"].float_val == [
        1001
    ]


@pytest.mark.parametrize(
    ("peer", "token", "sent", "status"),
    [
        ("ipv4:127.0.0.1:5000", None, "", None),
        ("ipv6:%5B::1%5D:5000", None, "", None),
        ("unix:", None, "", None),
        ("ipv4:192.0.2.1:5000", None, "", 403),
        ("ipv6:%5B2001:db8::1%5D:5000", None, "Bearer guess", 403),
        ("ipv4:192.0.2.1:5000", "secret", "", 401),
        ("ipv4:192.0.2.1:5000", "secret", "Bearer secret", None),
    ],
)
def test_a_reload_from_another_host_is_never_anonymous(peer, token, sent, status):
    """Tests use loopback alone, so the peer is made up."""
    settings = Settings(allow_anonymous=True, token=token, grpc=Grpc())
    server = GrpcServer(settings, Guard(settings), None)
    context = SimpleNamespace(peer=lambda: peer, invocation_metadata=lambda: [("authorization", sent)])
    server._authorize(Access.READ, context)
    with (
        pytest.raises(Rejection, check=lambda each: each.status == status)
        if status
        else contextlib.nullcontext()
    ):
        server._authorize(Access.CHANGE, context)


def test_a_call_ends_at_its_clients_deadline(server, client):
    for _ in range(max(2, os.cpu_count())):  # as many as there are workers
        with fails("DEADLINE_EXCEEDED"):
            client.predict("toy", signature="spin", turns=np.array(2**62), timeout=0.1)
    assert client.predict("toy", signature="spin", turns=np.array(3)).outputs["left"].int64_val == [0]


def test_a_client_that_leaves_before_it_reads_its_answer_is_no_fault(server):
    many = TensorProto(dtype="DT_FLOAT", tensor_shape=encode_shape([2_000_000]), float_val=[1])
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]  # so it takes in little unasked
    before = len(server.logged("request", status="CANCELLED"))
    with grpc.insecure_channel(grpc_address(server), options) as channel:
        unread = channel.unary_stream(PREDICTION + "Predict")(
            predict_request("toy", x=many).SerializeToString()
        )
        unread.initial_metadata()
    until(lambda: len(server.logged("request", status="CANCELLED")) > before)


def test_classify_regress_and_multi_inference(server, client):
    server.serve("half", 123, corpus.path("half-plus-two-tf2.14"))

    def example(x):
        return Example(features={"feature": {"x": {"float_list": {"value": [x]}}}}).SerializeToString()

    def call(method, signature, response):
        request = messages.ExamplesRequest(model_spec=spec("half", None, signature), input=examples)
        return client.call(PREDICTION + method, request, response)

    def infer(*tasks):
        tasks = [
            {"model_spec": spec(name, None, signature), "method_name": f"tensorflow/serving/{method}"}
            for name, signature, method in tasks
        ]
        request = messages.MultiInferenceRequest(tasks=tasks, input=examples)
        return client.call(PREDICTION + "MultiInference", request, messages.MultiInferenceResponse).results

    examples = {"example_list_with_context": {"examples": [example(2), b""], "context": example(8)}}
    regressed = call("Regress", "regress_x_to_y", messages.RegressionResponse).result
    classified = call("Classify", "classify_x_to_y", messages.ClassificationResponse).result
    assert [each.value for each in regressed.regressions] == [3, 6]
    assert [each.classes[0].score for each in classified.classifications] == [3, 6]
    regress, classify = ("half", "regress_x_to_y", "regress"), ("half", "classify_x_to_y", "classify")
    first, second = infer(regress, classify)
    assert (first.regression_result, second.classification_result) == (regressed, classified)
    for tasks in ([], [regress, regress], [("line", *regress[1:]), classify], [("half", "nope", "regress")]):
        with fails("INVALID_ARGUMENT"):
            infer(*tasks)
    with fails("UNIMPLEMENTED", "method_name"):
        infer(("half", "serving_default", "predict"))
    examples = {}
    with fails("INVALID_ARGUMENT", "no examples"):
        infer(regress)


def test_status_metadata_and_health(client):
    [status] = client.statuses("line")
    assert (status.version, status.state, status.status.error_code) == (1, 30, 0)
    with fails("NOT_FOUND"):
        client.statuses("line", 2)
    request = messages.GetModelMetadataRequest(model_spec=spec("line"))
    with fails("INVALID_ARGUMENT", "signature_def"):
        client.call(PREDICTION + "GetModelMetadata", request, messages.GetModelMetadataResponse)
    request.metadata_field.append("signature_def")
    response = client.call(PREDICTION + "GetModelMetadata", request, messages.GetModelMetadataResponse)
    signatures = messages.SignatureDefMap.FromString(response.metadata["signature_def"].value).signature_def
    assert list(signatures["serving_default"].inputs) == ["ids"]
    assert {client.health(name) for name in ("", "tensorflow.serving.ModelService")} == {SERVING}
    with fails("NOT_FOUND"):
        client.health("other")


def test_calls_are_counted_by_version_and_logged(server, client, name):
    server.serve(name, 1, Line(1))
    client.answer(name)
    series = f'entrypoint="GRPC",model="{name}",route="predict",status="OK",version="1"'
    until(lambda: series.encode() in server.request("/metrics").data)
    assert server.metric(f"version_request_seconds_count{{{series}}}") == 1
    until(lambda: server.logged("request", model=name, version=1, path=PREDICTION + "Predict", status="OK"))
    server.serve(name, 2, Line(2))
    assert series.encode() not in server.request("/metrics").data


@pytest.mark.heavy
def test_tls_and_the_token_guard_all_but_health_which_follows_the_server_to_its_end(tmp_path):
    (key, cert), root = make_certificate(tmp_path), tmp_path / "root"
    root.mkdir()
    (tmp_path / "token").write_text("secret")
    options = ["--grpc-port", 0, "--grpc-key", key, "--grpc-cert", cert, "--grpc-client-ca", cert]
    trusted = grpc.ssl_channel_credentials(cert.read_bytes(), key.read_bytes(), cert.read_bytes())
    with (
        Server(root, *options, "--token-file", tmp_path / "token") as server,
        Client(grpc_address(server), trusted) as anonymous,
    ):
        for credentials in (None, grpc.ssl_channel_credentials(cert.read_bytes())):
            with Client(grpc_address(server), credentials, "secret") as stranger, fails("UNAVAILABLE"):
                stranger.health()
        watch = anonymous.channel.unary_stream(
            HEALTH + "Watch", None, messages.HealthCheckResponse.FromString
        )
        updates = watch(b"", PATIENCE)
        assert next(updates).status == NOT_SERVING
        publish(root, "line", 1, Line(1))
        assert next(updates).status == SERVING
        for call in (lambda: anonymous.answer("line"), lambda: anonymous.statuses("line"), anonymous.reload):
            with fails("UNAUTHENTICATED", "token"):
                call()
        with Client(grpc_address(server), trusted, "secret") as known:
            known.reload(entry(root, "line"))
            assert known.answer("line") == 1
        server.process.send_signal(signal.SIGTERM)
        assert [each.status for each in updates] == [NOT_SERVING]
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.heavy
def test_a_peer_that_stalls_is_dropped(tmp_path):
    with (
        Server(tmp_path, "--grpc-port", 0, "--timeout", 0.5) as server,
        Client(grpc_address(server)) as client,
    ):
        with socket.create_connection(grpc_address(server).split(":"), PATIENCE) as silent:
            while silent.recv(4096):
                pass
        hold, release = socket.socketpair()
        with hold, release, fails("DEADLINE_EXCEEDED", "did not arrive"):
            client.channel.stream_unary(PREDICTION + "Predict")(iter(lambda: hold.recv(1), b""), PATIENCE)


@pytest.mark.heavy
def test_an_unread_answer_costs_its_client_the_connection_and_no_other_client_its_own(tmp_path):
    many = TensorProto(dtype="DT_FLOAT", tensor_shape=encode_shape([1_500_000]), float_val=[1])
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with Server(tmp_path, "--grpc-port", 0, "--timeout", 3, "--access-log") as server:
        server.serve("toy", 1, Toy())
        with (
            Client(grpc_address(server)) as other,
            grpc.insecure_channel(grpc_address(server), options) as channel,
        ):
            watch = other.channel.unary_stream(HEALTH + "Watch")(b"")
            next(watch)
            request = predict_request("toy", x=many).SerializeToString()
            unread = channel.unary_stream(PREDICTION + "Predict")(request)
            [dropped] = until(lambda: server.logged("request", status="CANCELLED"))
            assert dropped["path"] == PREDICTION + "Predict" and dropped["seconds"] >= 3
            with fails("UNAVAILABLE"):
                next(unread)
            assert watch.is_active()
