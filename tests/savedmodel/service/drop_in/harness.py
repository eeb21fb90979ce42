"""The real server under both commands, a gRPC client over our own schemas, and model configs."""

import contextlib
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.protobuf import text_format

import savedmodel
from formats import checksums
from formats.protos.tensors import decode_tensor, encode_tensor
from savedmodel.protocol import messages
from tests.savedmodel.service.harness import PATIENCE, Server

PREDICTION, MODELS = "/tensorflow.serving.PredictionService/", "/tensorflow.serving.ModelService/"
HEALTH = "/grpc.health.v1.Health/"


class Toy(savedmodel.Module):
    @savedmodel.export(savedmodel.TensorSpec([None], "float32"))
    def serving_default(self, x):
        return {"double": x * 2, "square": x * x}

    @savedmodel.export(savedmodel.TensorSpec([], "int64"))
    def spin(self, turns):
        return {"left": savedmodel.while_loop(lambda left: left > 0, lambda left: left - 1, turns)}


def free_ports(count):
    """For model-server, where port 0 is closed."""
    with contextlib.ExitStack() as cleanup:
        listeners = [cleanup.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in listeners]


class ModelServer(Server):
    def arguments(self, options, poll):
        grpc_port, rest_port = free_ports(2)
        return ["model-server", f"--port={grpc_port}", f"--rest_api_port={rest_port}", "--json", *options]


class ConfiguredServer(Server):
    """`serve --config`, with gRPC. The file is `root / "models.config"`."""

    def arguments(self, options, poll):
        ports = ["--port", 0, "--grpc-port", 0, "--socket", self.socket]
        return ["serve", "--config", self.root / "models.config", *ports, "--poll", poll, "--json", *options]


def make_certificate(directory):
    """One that signs itself, and so is the server's, the client's and the authority's."""
    key, certificate = directory / "key.pem", directory / "cert.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return key, certificate


def grpc_address(server):
    return server.logged("listening")[0]["grpc"]


def entry(root, name, versions=None, **labels):
    """One model of a config. `versions` is a list of specific ones, or a policy's text."""
    policy = f"specific {{ versions: {versions} }}" if isinstance(versions, list) else versions or ""
    lines = [f'name: "{name}"', f'base_path: "{root / name}"', 'model_platform: "tensorflow"']
    lines += [f"model_version_policy {{ {policy} }}"]
    lines += [f'version_labels {{ key: "{label}" value: {number} }}' for label, number in labels.items()]
    return f"config {{ {' '.join(lines)} }}"


def config_text(*entries):
    return "model_config_list {\n" + "\n".join(entries) + "\n}\n"


def write_config(root, *entries):
    (root / "models.config").write_text(config_text(*entries))
    return root / "models.config"


def tfrecords(records):
    def checked(data):
        return data + struct.pack("<I", checksums.mask(checksums.CRC32C.update(data, 0)))

    return b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records)


def spec(name, version=None, signature=""):
    choice = {"version_label": version} if isinstance(version, str) else {"version": {"value": version}}
    return {"name": name, "signature_name": signature} | ({} if version is None else choice)


def predict_request(name, version=None, signature="", output_filter=(), **inputs):
    tensors = {
        key: encode_tensor(each) if isinstance(each, np.ndarray) else each for key, each in inputs.items()
    }
    return messages.PredictRequest(
        model_spec=spec(name, version, signature), inputs=tensors, output_filter=output_filter
    )


class Client(contextlib.AbstractContextManager):
    def __init__(self, address, credentials=None, token=None):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        if credentials:
            self.channel = grpc.secure_channel(address, credentials, options)
        else:
            self.channel = grpc.insecure_channel(address, options)
        self._metadata = [("authorization", f"Bearer {token}")] if token else []

    def __exit__(self, *_):
        self.channel.close()

    def call(self, path, request, response, timeout=PATIENCE):
        body = request if isinstance(request, bytes) else request.SerializeToString()
        return response.FromString(self.channel.unary_unary(path)(body, timeout, self._metadata))

    def predict(self, *arguments, timeout=PATIENCE, **options):
        request = predict_request(*arguments, **options)
        return self.call(PREDICTION + "Predict", request, messages.PredictResponse, timeout)

    def answer(self, name, version=None):
        """The version that a `Line` answers from."""
        response = self.predict(name, version, ids=np.int32([0]))
        assert decode_tensor(response.outputs["y"]) == 1001 * response.model_spec.version.value
        return response.model_spec.version.value

    def statuses(self, name, version=None):
        request = messages.GetModelStatusRequest(model_spec=spec(name, version))
        return self.call(
            MODELS + "GetModelStatus", request, messages.GetModelStatusResponse
        ).model_version_status

    def reload(self, *entries):
        request = messages.ReloadConfigRequest()
        text_format.Parse(config_text(*entries), request.config)
        return self.call(MODELS + "HandleReloadConfigRequest", request, messages.ReloadConfigResponse)

    def health(self, service=""):
        request = messages.HealthCheckRequest(service=service)
        return self.call(HEALTH + "Check", request, messages.HealthCheckResponse).status


@contextlib.contextmanager
def fails(code, words=""):
    with pytest.raises(grpc.RpcError) as raised:
        yield
    assert raised.value.code().name == code and words in raised.value.details()


@contextlib.contextmanager
def steady_load(*calls):
    """Repeats each call on a thread until after the block, and gives the list of each one's results."""
    stop, results = threading.Event(), [[call()] for call in calls]

    def repeat(call, seen):
        while not stop.wait(0.005):
            seen.append(call())
        seen.append(call())

    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(repeat, *each) for each in zip(calls, results, strict=True)]
        try:
            yield results
        finally:
            stop.set()
    for future in futures:
        future.result()
