"""What an operator sees, and what the server keeps to itself."""

import contextlib
import hashlib
import http.client
import json
import shutil
import signal
import ssl
import subprocess
import sys

import grpc
import numpy as np
import pytest
import safetensors.numpy

import savedmodel
from formats.errors import ChecksumError
from savedmodel.client.client import Client as Unconnected
from savedmodel.service.settings import Grpc, Requirement, Settings, TlsFiles
from savedmodel.service.transport.access import check_token_has_tls
from savedmodel.service.versions.scanning import scan_version
from savedmodel.service.versions.servable import Servable
from tests.savedmodel.service.drop_in.harness import (
    Client,
    ConfiguredServer,
    ModelServer,
    entry,
    grpc_address,
    make_certificate,
    write_config,
)
from tests.savedmodel.service.harness import PATIENCE, Line, Server, flip_bit, in_process, publish, until


def status(*arguments):
    command = [sys.executable, "-m", "savedmodel", "status", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.heavy
def test_the_status_and_a_refused_config(tmp_path):
    publish(tmp_path, "m", 1, Line(1))
    publish(tmp_path, "m", 2, Line(np.nan))
    config = write_config(tmp_path, entry(tmp_path, "m", stable=1, canary=2))
    with ConfiguredServer(tmp_path) as server:
        server.wait_for("m", 1)
        server.failure("m", 2)
        done = status(f"localhost:{server.port}")
        _, second, first, _, reason, *_ = [" ".join(line.split()) for line in done.stdout.splitlines()]
        assert (done.returncode, second) == (0, "m 2 FAILED canary (waiting)")
        assert first == "m 1 AVAILABLE (default), stable its own checksums, nothing for the graph 100%"
        assert reason.startswith("m version 2: it has NaN where version 1 has none")

        write_config(tmp_path, entry(tmp_path, "m"), entry(tmp_path, "absent", [1]))
        server.failure("absent", 1)
        good = config.read_text()
        config.write_text("model_config_list { garbage")
        assert "garbage" in server.json("/v1/reload", b"", 400)["error"]
        done = status(server.socket, "--json")
        assert done.returncode == 1 and "garbage" in json.loads(done.stdout)["errors"]["config"]
        assert server.metric("config_refused") == 1
        config.write_text(good)
        server.json("/v1/reload", b"")
        assert server.metric("config_refused") == 0


def write_sums(directory, *patterns):
    paths = [path for pattern in patterns for path in directory.rglob(pattern)]
    lines = [f"{hashlib.sha256(x.read_bytes()).hexdigest()}  {x.relative_to(directory)}\n" for x in paths]
    (directory / "SHA256SUMS").write_text("".join(lines))


@pytest.mark.parametrize("required", [[], [Requirement.CHECKSUMS]])
async def test_what_vouches_for_tensors_graphs_and_assets(tmp_path, required):
    def version(name):
        return tmp_path / name / "1"

    for name in ("bare", "listed", "flipped", "flipped-config"):
        version(name).mkdir(parents=True)
        safetensors.numpy.save_file({"w": np.ones(1)}, version(name) / "model.safetensors")
        (version(name) / "config.json").write_text("{}")
        write_sums(version(name), "*.json", *(["*.safetensors"] if name != "bare" else []))
    for name, patterns in {"graph": ["*.txt"], "asset": ["*.pb"], "whole": ["*.pb", "*.txt"]}.items():
        (publish(tmp_path, name, 1, Line(1)) / "assets.extra").mkdir()
        (version(name) / "assets.extra/words.txt").write_text("one")
        write_sums(version(name), *patterns)
    flip_bit(version("flipped") / "model.safetensors")
    flip_bit(version("flipped-config") / "config.json")
    async with in_process(tmp_path, required=required, subtree="") as (manager, *_):
        found = {name: manager.statuses(model)[0] for name, model in manager.models.items()}
    assert found["listed"].verified_by == [f"{version('listed')}/SHA256SUMS"]
    assert found["whole"].verified_by == ["its own checksums", f"{version('whole')}/SHA256SUMS"]
    assert all(isinstance(found[name].error, ChecksumError) for name in ("flipped", "flipped-config"))
    for name, gap, unlisted in [
        ("bare", "nothing", "tensor 'w'"),
        ("graph", "nothing for the graph", "'saved_model.pb'"),
        ("asset", "nothing for assets", "'assets.extra/words.txt'"),
    ]:
        assert unlisted in str(found[name].error) if required else found[name].verified_by[-1] == gap


async def test_the_command_that_a_refusal_for_checksums_names_lifts_it(tmp_path):
    publish(tmp_path, "other", 1, {"w": np.ones(1)})
    version = publish(tmp_path, "m", 1, Line(1))
    (version / "assets.extra").mkdir()
    (version / "assets.extra/two words.txt").write_text("text")
    async with in_process(tmp_path, required=[Requirement.CHECKSUMS]) as (manager, *_):
        command = str(manager.models["m"].errors[1]).split("`")[1]
    subprocess.run(command, shell=True, cwd=version, check=True)
    servable = Servable(scan_version(1, str(version)), Settings(required=[Requirement.CHECKSUMS]))
    with contextlib.closing(servable):
        servable.open(None)
        assert f"{version}/SHA256SUMS" in servable.verified_by


def test_a_removed_model_leaves_no_series(server, name):
    server.serve(f"{name}-other", 1, {"w": np.ones(1)})
    directory = server.serve(name, 1, Line(1))
    server.answer(name)
    server.request(f"/v1/models/{name}/tensors/slope")
    assert server.request("/metrics").data.count(f'"{name}"'.encode()) > 100
    shutil.rmtree(directory.parent)
    until(lambda: not server.states(name))
    assert f'"{name}"'.encode() not in server.request("/metrics").data


@pytest.mark.parametrize("transport", ["socket", "url"])
def test_a_worker_gets_the_config_and_the_tokenizer_but_no_other_file(server, name, transport):
    wanted = {"config.json": b"{}", "tokenizer.json": bytes(1 << 20), "merges.txt": b""}

    def add_files(directory):
        for file, data in (wanted | {"credentials.json": b"secret"}).items():
            (directory / file).write_bytes(data)

    publish(server.root, name, 1, {"w": np.ones(1)}, add_files)
    with savedmodel.connect(getattr(server, transport), timeout=PATIENCE) as client:
        assert client.files(name) == client.files(name, 1) == wanted


@pytest.mark.heavy
def test_model_server_hands_out_weights_only_if_asked(tmp_path):
    publish(tmp_path, "m", 1, Line(1))
    flags = ["--model_name=m", f"--model_base_path={tmp_path / 'm'}"]
    with ModelServer(tmp_path, *flags) as server, savedmodel.connect(server.url) as client:
        for path in ("tensors", "tensors/slope"):
            assert "--share-weights" in server.json(f"/v1/models/m/{path}", status=403)["error"]
        for call in (client.tensors, client.model, client.files):
            with pytest.raises(savedmodel.ServiceError, match="--share-weights"):
                call("m")
        assert client.overview()["models"]["m"]["default_version"] == 1
    with ModelServer(tmp_path, *flags, "--share-weights") as server:
        assert savedmodel.connect(server.url).tensors("m")["slope"].result()[0] == 1


def test_a_token_leaves_loopback_only_over_tls():
    """Nothing here connects or listens."""
    with pytest.raises(savedmodel.ServiceError, match="https://"):
        Unconnected("http://models.invalid:8501", "secret", None)
    Unconnected("http://models.invalid:8501", "secret", None, insecure=True)
    Unconnected("https://models.invalid:8501", "secret", None)
    Unconnected("http://[::1]:8501", "secret", None)
    remote, tls = {"host": "models.invalid", "token": "secret"}, TlsFiles(key="key", certificate="cert")
    for settings, option in [({}, "--cert"), ({"tls": tls, "grpc": Grpc(port=1)}, "--grpc-cert")]:
        with pytest.raises(savedmodel.ServiceError, match=option):
            check_token_has_tls(Settings(**remote, **settings))
        check_token_has_tls(Settings(**remote, **settings, allow_token_without_tls=True))
    check_token_has_tls(Settings(**remote, tls=tls))


@pytest.mark.heavy
def test_tls_and_the_renewal_of_certificates(tmp_path):
    def is_trusted(authority):
        """Over HTTP, and over gRPC."""
        context = ssl.create_default_context(cadata=authority.decode())
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
        with Client(grpc_address(server), grpc.ssl_channel_credentials(authority)) as client:
            outcomes = []
            for attempt in (connection.connect, client.health):
                try:
                    attempt()
                except (ssl.SSLError, grpc.RpcError):
                    outcomes.append(False)
                else:
                    outcomes.append(True)
        connection.close()
        return outcomes

    publish(tmp_path / "root", "m", 1, {"w": np.arange(500_000)})
    key, cert = make_certificate(tmp_path)
    options = ["--cert", cert, "--key", key, "--grpc-port", 0, "--grpc-cert", cert, "--grpc-key", key]
    with Server(tmp_path / "root", *options) as server:
        with pytest.raises(savedmodel.ServiceError, match="certificate"):
            savedmodel.connect(server.url)
        with savedmodel.connect(server.url, ca_file=cert) as client:
            np.testing.assert_array_equal(client.tensors("m")["w"].result(), np.arange(500_000))
        old = cert.read_bytes()
        key.write_text("half written")
        server.process.send_signal(signal.SIGHUP)
        until(lambda: server.logged("bad-certificate"))
        assert is_trusted(old) == [True, True]
        assert "certificates: " in status(server.url.removeprefix("https://"), "--ca-file", cert).stdout
        make_certificate(tmp_path)
        server.process.send_signal(signal.SIGHUP)
        until(lambda: is_trusted(cert.read_bytes()) == [True, True])
        assert is_trusted(old) == [False, False]
