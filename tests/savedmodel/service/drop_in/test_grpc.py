"""The gRPC services: their answers, their statuses, and who gets them."""

import os
import signal

import grpc
import numpy as np
import pytest

from formats import dtypes
from formats.protos.example import Example
from formats.protos.tensors import TensorProto, decode_tensor, encode_shape
from savedmodel.protocol import messages
from savedmodel.service.inference import grpc_codec
from savedmodel.service.settings import MAX_REQUEST_BYTES, Grpc, Settings
from savedmodel.service.transport.grpc import relay
from savedmodel.service.transport.grpc.envelope import model_spec_of
from savedmodel.service.transport.grpc.handover import GatewayAccess, Listen
from tests import corpus
from tests.savedmodel.service.drop_in.harness import (
    HEALTH,
    PREDICTION,
    Client,
    Toy,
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


def with_model_spec_last(ids):
    parts = [{"inputs": predict_request("", ids=ids).inputs}, {"model_spec": spec("line")}]
    return b"".join(messages.PredictRequest(**each).SerializeToString() for each in parts)


@pytest.mark.parametrize("count", [1, 300_000])
def test_the_model_spec_may_follow_the_inputs(client, count):
    body = with_model_spec_last(np.zeros(count, np.int32))
    response = client.call(PREDICTION + "Predict", body, messages.PredictResponse)
    assert response.outputs["y"].float_val == [1001] * count


def test_the_model_spec_is_found_wherever_the_request_is_cut_into_chunks():
    body = with_model_spec_last(np.zeros(40, np.int32))
    for size in range(1, len(body) + 1):
        chunks = [body[start : start + size] for start in range(0, len(body), size)]
        assert model_spec_of("predict", chunks).name == "line"
    assert not model_spec_of("predict", []).name


def test_a_model_spec_in_several_parts_is_merged_as_protobuf_does():
    first = predict_request("line", "stable", "count", ids=np.int32([0])).SerializeToString()
    later = messages.PredictRequest(model_spec={"version": {"value": 3}}).SerializeToString()
    parts = [first, b"\xf8\x07\x01", later]  # with an unknown number between them
    merged = model_spec_of("predict", parts)
    assert merged == messages.PredictRequest.FromString(b"".join(parts)).model_spec
    assert (merged.name, merged.version.value, merged.version_label) == ("line", 3, "")


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_request_counts_at_its_real_size(client, compression):
    predict = client.channel.unary_unary(PREDICTION + "Predict", None, messages.PredictResponse.FromString)
    request = predict_request("line", ids=np.zeros(100_000, np.int32)).SerializeToString()
    assert predict(request, PATIENCE, compression=compression).outputs["y"].float_val == [1001] * 100_000
    with fails("RESOURCE_EXHAUSTED", "once decompressed"):
        predict(bytes(MAX_REQUEST_BYTES + 1), PATIENCE, compression=compression)
    check = client.channel.unary_unary(HEALTH + "Check", messages.HealthCheckRequest.SerializeToString)
    with fails("NOT_FOUND", "no service 'aaa"):
        check(messages.HealthCheckRequest(service="a" * 1000), PATIENCE, compression=compression)
    with fails("RESOURCE_EXHAUSTED", "1.0 MiB"):
        check(messages.HealthCheckRequest(service="a" * 2**20), PATIENCE, compression=compression)


def test_a_long_list_of_integers_keeps_every_value():
    array = np.arange(-100_000, 100_001)
    assert grpc_codec._encode_as_list(array).int64_val == array.tolist()


@pytest.mark.parametrize(
    ("peer", "token", "sent", "status"),
    [
        ("ipv4:127.0.0.1:5000", None, "", None),
        ("ipv6:%5B::1%5D:5000", None, "", None),
        ("unix:", None, "", None),
        ("ipv4:192.0.2.1:5000", None, "", "PERMISSION_DENIED"),
        ("ipv6:%5B2001:db8::1%5D:5000", None, "Bearer guess", "PERMISSION_DENIED"),
        ("ipv4:192.0.2.1:5000", "secret", "", "UNAUTHENTICATED"),
        ("ipv4:192.0.2.1:5000", "secret", "Bearer secret", None),
    ],
)
def test_a_reload_from_another_host_is_never_anonymous(peer, token, sent, status):
    """Tests use loopback alone, so the peer is made up."""
    settings = Settings(allow_anonymous=True, token=token, grpc=Grpc())
    gate = relay.Relay(Listen(settings, None, None, {}, 1, 1, 1, 1), None, None, None)
    assert gate.rejection(GatewayAccess.READ, relay._host_of(peer), sent) is None
    rejection = gate.rejection(GatewayAccess.CHANGE, relay._host_of(peer), sent)
    assert (rejection and rejection.code) == status


def test_a_call_ends_at_its_clients_deadline(server, client):
    for _ in range(max(2, os.cpu_count())):  # as many as there are workers
        with fails("DEADLINE_EXCEEDED"):
            client.predict("toy", signature="spin", turns=np.array(2**62), timeout=0.1)
    assert client.predict("toy", signature="spin", turns=np.array(3)).outputs["left"].int64_val == [0]


def test_a_client_that_leaves_before_it_reads_its_answer_is_no_fault(server, name):
    server.serve(name, 1, Toy())
    many = TensorProto(dtype="DT_FLOAT", tensor_shape=encode_shape([2_000_000]), float_val=[1])
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]  # so it takes in little unasked
    with grpc.insecure_channel(grpc_address(server), options) as channel:
        unread = channel.unary_stream(PREDICTION + "Predict")(
            predict_request(name, x=many).SerializeToString()
        )
        unread.initial_metadata()
    [record] = until(lambda: server.logged("request", model=name, method="GRPC"))
    assert record["status"] in ("CANCELLED", "OK")  # the library may report the write's end before the cancel


def test_classify_regress_and_multi_inference(server, client):
    server.serve("half", 123, corpus.path("half-plus-two-tf2.14"))

    def example(x):
        message = Example()
        message.features.feature["x"].float_list.value.append(x)
        return message.SerializeToString()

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
