"""Who is answered, what is refused, and how the server ends."""

import contextlib
import fcntl
import gzip
import json
import os
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest
import typer

import savedmodel
from savedmodel.cli.options import parse_size
from savedmodel.service.settings import MAX_REQUEST_BYTES, Settings
from savedmodel.service.transport.access import Guard, Rejection
from savedmodel.service.versions import shared_memory
from tests.savedmodel.service.harness import PATIENCE, Line, Server, publish, until

PREDICT = "/v1/models/line:predict"
SPIN, ENDLESS = "/v1/models/spinner:predict", {"inputs": 2**62}


class Spinner(savedmodel.Module):
    @savedmodel.export(savedmodel.TensorSpec([], "int64"))
    def spin(self, turns):
        return {"left": savedmodel.while_loop(lambda left: left > 0, lambda left: left - 1, turns)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("root")) as running:
        running.serve("line", 1, Line(1))
        yield running


def status_of(guard, **headers):
    try:
        guard.check(headers)
    except Rejection as rejection:
        return rejection.status
    return 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_another_address_needs_a_token(host):
    with pytest.raises(savedmodel.ServiceError, match="--token-file"):
        Guard(Settings(root="models", host=host))
    guard = Guard(Settings(root="models", host=host, token="secret"))
    assert status_of(guard, Host="models.example", Authorization="bearer secret") == 200
    for wrong in ("", "Bearer", "Bearer secre", "Basic secret", "Bearer sécret\udcff"):
        assert status_of(guard, Authorization=wrong) == 401


def test_loopback_answers_only_local_names(server):
    guard = Guard(Settings(root="models", allowed_hosts=["Proxy.example"]))
    for host in ("localhost", "LOCALHOST.:8501", "127.0.0.2:1", "[::1]:8501", "proxy.example:443"):
        assert status_of(guard, Host=host) == status_of(guard, Origin=f"http://{host}") == 200
    for host in ("a.example", "localhost.a.example", "127.0.0.1.a.example", "localhost:1@a.example", ""):
        assert status_of(guard, Host=host) == status_of(guard, Origin=f"http://{host}") == 403
    assert "Host" in server.json("/healthz", status=403, headers={"Host": "a.example"})["error"]


def test_an_allowed_host_is_read_as_a_host_header_is():
    guard = Guard(Settings(root="models", allowed_hosts=["a.example:8080", "b.example.", "2001:db8::1"]))
    for host in ("a.example:8080", "b.example", "[2001:db8::1]:8501"):
        assert status_of(guard, Host=host) == 200
    for name in ("", "https://a.example"):
        with pytest.raises(savedmodel.ServiceError, match="--allow-host"):
            Guard(Settings(root="models", allowed_hosts=[name]))


@pytest.mark.heavy
def test_a_token_and_a_socket_group(server, tmp_path):
    assert stat.S_IMODE(os.stat(server.socket).st_mode) == 0o600
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")  # as Windows saves it
    with Server(server.root, "--token-file", tmp_path / "token", "--socket-group", os.getgid()) as guarded:
        assert stat.S_IMODE(os.stat(guarded.socket).st_mode) == 0o660
        statuses = [
            guarded.request(path).status for path in ("/healthz", "/metrics", "/v1/models/line", "/x")
        ]
        assert statuses == [200, 401, 401, 401]
        with pytest.raises(savedmodel.ServiceError, match="401"):
            savedmodel.connect(guarded.url, token="wrong")
        assert savedmodel.connect(guarded.url, token="secret").tensors("line")["slope"].result()[0] == 1
    assert "secret" not in str(guarded.records)


@pytest.mark.heavy
def test_it_refuses_to_start(server, tmp_path):
    (tmp_path / "file").touch()
    cases = [
        # The socket's path is unusable too, so that even a broken guard would listen nowhere.
        (["--host", "192.0.2.1", "--socket", tmp_path / "file"], 1, "--token-file"),
        (["--socket", server.socket], 1, "another server"),
        (["--socket", tmp_path / "file"], 1, "not a socket"),
        (["--port", server.port], 1, "cannot listen"),
        (["--token-file", tmp_path / "file"], 2, "token"),
        (["--pin", "line"], 2, "MODEL=N"),
    ]
    for options, status, cause in cases:
        command = [sys.executable, "-m", "savedmodel", "serve", tmp_path, "--port", 0, *options]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == status and cause in done.stderr and "Traceback" not in done.stderr
    assert savedmodel.connect(server.socket).tensors("line").version == 1


def test_sizes():
    assert [parse_size(text) for text in ("12", "1.5kB", "2 GiB", "1Mi")] == [12, 1500, 2 << 30, 1 << 20]
    with pytest.raises(typer.BadParameter):
        parse_size("-1")


def test_bodies_are_limited_before_and_after_gzip(server):
    body, zipped = b'{"instances": [0]}'.ljust(MAX_REQUEST_BYTES), {"Content-Encoding": "gzip"}
    assert server.json(PREDICT, body) == {"predictions": [1001]}
    assert "64.0 MiB" in server.json(PREDICT, body + b" ", 413)["error"]
    assert "64.0 MiB" in server.json(PREDICT, iter([body, b" "]), 413)["error"]
    assert "decompressed" in server.json(PREDICT, gzip.compress(body + b" ", 1), 413, headers=zipped)["error"]
    assert "gzip" in server.json(PREDICT, gzip.compress(b"{}")[:-3], 400, headers=zipped)["error"]
    assert server.answer("line") == 1


def test_what_is_not_the_protocol_is_refused(server):
    with (
        socket.create_connection(("127.0.0.1", server.port)) as remote,
        socket.socket(socket.AF_UNIX) as local,
    ):
        local.connect(server.socket)
        for connection, answer in ((remote, b"400 Bad Request"), (local, b"does not speak the protocol")):
            connection.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: many\r\n\r\n")
            assert answer in connection.recv(4096)
    assert server.answer("line") == 1


def begin_request(server, body):
    """A request that the server is reading, and whose body is yet to be sent."""
    connection = server.connection()
    connection.request("POST", PREDICT, headers={"Content-Length": str(len(body)), "Expect": "100-continue"})
    assert connection.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    return contextlib.closing(connection)


@pytest.mark.heavy
def test_a_late_call_or_body_is_stopped(tmp_path):
    with Server(tmp_path, "--timeout", 0.3, "--max-requests", 1) as server:
        server.serve("spinner", 1, Spinner())
        with begin_request(server, b"{}") as stalled:
            assert stalled.getresponse().status == 408
        # On a busy machine, even a body that was sent at once may come too late.
        until(lambda: (late := server.request(SPIN, ENDLESS)).status == 504 and b"deadline" in late.data)
        until(lambda: server.request(SPIN, {"inputs": 3}).status == 200)  # its one slot is free again


@pytest.mark.heavy
def test_overload_is_refused(tmp_path):
    with ThreadPoolExecutor() as pool, Server(tmp_path, "--timeout", 3600, "--max-requests", 1) as server:
        server.serve("spinner", 1, Spinner())
        calls = [pool.submit(server.request, SPIN, ENDLESS) for _ in range(2)]
        refused = next(as_completed(calls, PATIENCE)).result()  # the other keeps the slot for good
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert b"overloaded" in refused.data
        server.json("/healthz")


@pytest.mark.heavy
def test_sigterm_drains(tmp_path):
    body = b'{"instances": [0]}'
    with Server(tmp_path, "--load-rate", "1kB") as ending:
        ending.serve("line", 1, Line(1))
        publish(tmp_path, "late", 1, {"w": np.zeros(1 << 20)})
        pending = savedmodel.connect(ending.socket).tensors("late", 1)["w"]
        held = [
            savedmodel.connect(address).tensors("line", lazy=True) for address in (ending.socket, ending.url)
        ]
        with begin_request(ending, body) as connection:
            ending.process.send_signal(signal.SIGTERM)
            until(lambda: ending.logged("draining"))
            connection.send(body)
            assert json.load(connection.getresponse()) == {"predictions": [1001]}
        assert ending.process.wait(PATIENCE) == 0
        assert not os.path.exists(ending.socket)
        assert isinstance(pending.exception(PATIENCE), savedmodel.ServiceError)
        assert held[0]["slope"].result()[0] == 1
        assert isinstance(held[1]["slope"].exception(), savedmodel.ServiceError)


def test_a_python_without_memfd_still_shares(monkeypatch):
    for module, name in ((os, "memfd_create"), (os, "MFD_CLOEXEC"), (fcntl, "F_ADD_SEALS")):
        monkeypatch.delattr(module, name, raising=False)
    region = shared_memory.SharedRegion("m/1", 64)
    region.view(0, np.dtype("u1"), (64,))[:] = 7
    assert os.pread(region.descriptor, 2, 0) == b"\7\7"
    with pytest.raises(PermissionError):
        os.pwrite(region.descriptor, b"x", 0)
    region.close()


def test_a_system_without_memfd_gets_private_memory(monkeypatch):
    monkeypatch.setattr(shared_memory, "_LIBC", None)
    region = shared_memory.SharedRegion("m/1", 64)
    array = region.view(0, np.dtype("f8"), (8,))
    array[:] = 1
    assert region.descriptor is None and not region.unmap()
    del array
    assert region.unmap()
