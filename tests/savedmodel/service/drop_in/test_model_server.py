"""`savedmodel model-server`: how it starts, and what its flags do."""

import re
import signal
import socket
import subprocess
import sys

import grpc
import numpy as np
import pytest

from savedmodel.protocol import messages
from tests import corpus
from tests.savedmodel.service.drop_in.harness import (
    PREDICTION,
    Client,
    ModelServer,
    entry,
    fails,
    free_ports,
    grpc_address,
    make_certificate,
    predict_request,
    spec,
    tfrecords,
    write_config,
)
from tests.savedmodel.service.harness import PATIENCE, Line, flip_bit, publish, until


def with_records(*requests):
    def add(directory):
        logs = [
            messages.PredictionLog(predict_log={"request": each.SerializeToString()}) for each in requests
        ]
        (directory / "assets.extra").mkdir()
        records = tfrecords([each.SerializeToString() for each in logs])
        (directory / "assets.extra/tf_serving_warmup_requests").write_bytes(records)

    return add


def without_mul(directory):
    graph = directory / "saved_model.pb"
    graph.write_bytes(re.sub(b"\x12\x03Mul|\x12\x13AssignAddVariableOp", rename, graph.read_bytes()))


def rename(match):
    return match[0][:2] + b"Z" * match[0][1]


def damage(directory):
    flip_bit(directory / "variables/variables.data-00000-of-00001", 0)


def start(*flags):
    command = [sys.executable, "-m", "savedmodel", "model-server", *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def read_until(process, words):
    assert any(words in line for line in process.stderr)


def test_its_flags_take_effect(tmp_path):
    count = predict_request("renamed", signature="count")
    publish(tmp_path, "m", 1, Line(1), with_records(count, predict_request("m", ids=np.int32([1]))))
    (tmp_path / "monitoring").write_text('prometheus_config { enable: true path: "/prometheus" }')
    (tmp_path / "batching").write_text("max_batch_size { value: 4 }")
    flags = [
        *(f"--model_base_path={tmp_path / 'm'}", "--model_name=model", "--model_name=m", "--colour=red"),
        *(
            "--enable_serialization_as_tensor_content=true",
            f"--monitoring_config_file={tmp_path / 'monitoring'}",
        ),
        *("--enable_batching", f"--batching_parameters_file={tmp_path / 'batching'}"),
    ]
    with ModelServer(tmp_path, *flags) as server, Client(grpc_address(server)) as client:
        assert client.answer("m") == server.answer("m") == 1  # with no wait: it listens only once it is ready
        assert client.predict("m", signature="count").outputs["calls"].tensor_content == np.int64(1).tobytes()
        with fails("UNIMPLEMENTED"):
            client.health()
        with fails("INVALID_ARGUMENT"):
            client.predict("m")
        lines = {
            "# TYPE :tensorflow:serving:request_count counter",
            ':tensorflow:serving:request_count{model_name="m",status="OK"} 3.0',
            ':tensorflow:serving:request_count{model_name="m",status="INVALID_ARGUMENT"} 1.0',
            ':tensorflow:serving:request_latency_count{API="Predict",entrypoint="GRPC",model_name="m"} 2.0',
            ':tensorflow:serving:request_latency_count{API="Predict",entrypoint="REST",model_name="m"} 1.0',
            ':tensorflow:serving:runtime_latency_count{API="Predict",model_name="m",runtime="TF1"} 3.0',
        }
        until(lambda: lines <= set(server.request("/prometheus").data.decode().splitlines()))
        publish(tmp_path, "m", 2, Line(2), with_records(count, predict_request("m", ids=np.int32([99]))))
        assert "record 2" in server.failure("m", 2)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("content", "change", "flags", "cause"),
    [
        (Line(1), damage, [], "checksum"),
        (Line(1), without_mul, [], "none of its signatures can run"),
        (Line(1), None, ["--saved_model_tags=serve,gpu"], "no graph has the tags"),
        ({"w": np.ones(1)}, None, [], "not a SavedModel"),
        (None, None, ["--file_system_poll_wait_seconds=0"], "has no versions"),
        (None, None, ["--token_file=token"], "Did you mean --token-file?"),
        (None, None, ["--pin", "m=1"], "Only `serve` has it"),
    ],
)
def test_a_first_load_that_fails_ends_the_process(tmp_path, content, change, flags, cause):
    if content is not None:
        publish(tmp_path, "m", 1, content, change)
    with start(f"--port={free_ports(1)[0]}", f"--model_base_path={tmp_path / 'm'}", *flags) as process:
        log = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 1 and cause in log.rpartition("error: ")[2] and "Traceback" not in log


@pytest.mark.heavy
def test_the_ports_stay_closed_while_a_model_is_retried(tmp_path, monkeypatch):
    publish(tmp_path, "good", 1, Line(1))
    late = publish(tmp_path, "late", 1, Line(1), damage)
    config = write_config(tmp_path, entry(tmp_path, "good", stable=1), entry(tmp_path, "late"))
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    [port] = free_ports(1)
    flags = [f"--port={port}", "--grpc_socket_path=grpc.sock", f"--model_config_file={config}"]
    with start(*flags, "--max_num_load_retries=1000", "--load_retry_interval_micros=200000") as process:
        try:
            for _ in range(2):
                read_until(process, "late version 1 failed")
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))
            damage(late)
            read_until(process, "grpc.sock")
            with Client(f"127.0.0.1:{port}") as remote, Client("unix:grpc.sock") as local:
                assert remote.answer("late") == local.answer("good", "stable") == 1
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0 and not (tmp_path / "grpc.sock").exists()


@pytest.mark.heavy
@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_channel_arguments_set_the_limit_of_a_request_and_share_a_port(tmp_path, compression):
    publish(tmp_path, "line", 1, Line(1))
    arguments = "--grpc_channel_arguments=grpc.so_reuseport=1,grpc.max_receive_message_length=70000000"
    with socket.socket() as other:
        other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        other.bind(("127.0.0.1", 0))
        flags = [f"--port={other.getsockname()[1]}", f"--model_base_path={tmp_path / 'line'}", arguments]
        with ModelServer(tmp_path, *flags) as server, Client(grpc_address(server)) as client:
            predict = client.channel.unary_unary(PREDICTION + "Predict")
            for size, code in ((69_000_000, "INVALID_ARGUMENT"), (70_000_000, "RESOURCE_EXHAUSTED")):
                request = predict_request("default", unknown=np.zeros(size, np.uint8))
                with fails(code):
                    predict(request.SerializeToString(), PATIENCE, compression=compression)


@pytest.mark.heavy
def test_tls_method_names_and_a_versions_own_batching(tmp_path):
    def with_batching(size):
        return lambda directory: (directory / "batching_params.pbtxt").write_text(
            f"max_batch_size {{ value: {size} }}"
        )

    publish(tmp_path, "m", 1, Line(1), with_batching(2))
    publish(tmp_path, "half", 1, corpus.path("half-plus-two-tf2.14"))
    key, cert = make_certificate(tmp_path)
    (tmp_path / "ssl").write_text(
        str(messages.SSLConfig(server_key=key.read_text(), server_cert=cert.read_text()))
    )
    config = write_config(tmp_path, entry(tmp_path, "m"), entry(tmp_path, "half"))
    flags = [f"--model_config_file={config}", f"--ssl_config_file={tmp_path / 'ssl'}", "--enable_batching"]
    flags += ["--enable_per_model_batching_parameters", "--enable_signature_method_name_check"]
    with (
        ModelServer(tmp_path, *flags) as server,
        Client(grpc_address(server), grpc.ssl_channel_credentials(cert.read_bytes())) as client,
    ):
        assert client.answer("m") == 1
        request = messages.ExamplesRequest(
            model_spec=spec("half"), input={"example_list": {"examples": [b""]}}
        )
        with fails("INVALID_ARGUMENT", "method name"):
            client.call(PREDICTION + "Classify", request, messages.ClassificationResponse)
        publish(tmp_path, "m", 2, Line(2), with_batching(0))
        assert "batching_params.pbtxt: max_batch_size" in server.failure("m", 2)


@pytest.mark.heavy
def test_sigterm_ends_the_wait_for_a_first_version(tmp_path):
    with start(f"--port={free_ports(1)[0]}", f"--model_base_path={tmp_path}") as process:
        read_until(process, "has no versions")
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
