"""Storage that stops answering, and connections that are cut."""

import contextlib
import socket
import socketserver
import threading

import numpy as np
import pytest
import safetensors.numpy

import formats
import savedmodel
from tests.savedmodel.service.drop_in.harness import ConfiguredServer, entry, write_config
from tests.savedmodel.service.harness import PATIENCE, Line, publish, until


def test_a_silent_model_holds_up_no_other(bucket, tmp_path):
    def configure(local):
        remote = [entry(bucket, name) for name in ("silent", "remote")]
        write_config(tmp_path, *remote, entry(tmp_path, "local", [local]))

    def hang(request):
        if "silent" in request.target and (not only_reads or (request.range and request.range.start > 0)):
            hung.append(request)
            recovered.wait()

    hung, recovered, only_reads = [], threading.Event(), True
    for number in (1, 2):
        publish(tmp_path, "local", number, Line(number))
    for name in ("silent", "remote"):
        formats.write(bucket / f"{name}/1/weights", {"w": np.ones(1)})
    configure(2)
    with ConfiguredServer(tmp_path, "--load-rate", 0) as server, contextlib.ExitStack() as cleanup:
        cleanup.callback(recovered.set)
        server.wait_for("silent", 1)
        bucket.proxy.rule = hang
        bucket.put("silent/2/model.safetensors", safetensors.numpy.save({"w": np.zeros(17 << 20)}))
        until(lambda: len(hung) >= 16)  # as many as a load has threads
        only_reads = False
        formats.write(bucket / "remote/2/weights", {"w": np.ones(1 << 20)})
        configure(1)
        server.wait_for("remote", 2)
        until(lambda: server.answer("local") == 1)
        server.json("/v1/reload?wait", b"")
        models = savedmodel.connect(server.socket).overview()["models"]
        assert "no answer" in models["silent"]["error"] and models["silent"]["default_version"] == 1
        recovered.set()
        server.wait_for("silent", 2)


@contextlib.contextmanager
def cutting_proxy(port, most_bytes):
    """Passes that many bytes of each answer. Gives its URL, and a list of how many it has passed."""
    passed = []

    class Connection(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as upstream, contextlib.suppress(OSError):
                threading.Thread(target=self.pass_request, args=[upstream], daemon=True).start()
                left = most_bytes
                while left and (data := upstream.recv(min(left, 1 << 16))):
                    passed.append(len(data))
                    self.request.sendall(data)
                    left -= len(data)
                self.request.shutdown(socket.SHUT_RDWR)

        def pass_request(self, upstream):
            with contextlib.suppress(OSError):
                while data := self.request.recv(1 << 16):
                    upstream.sendall(data)
                upstream.shutdown(socket.SHUT_RDWR)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Connection) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}", passed
        finally:
            proxy.shutdown()


@pytest.mark.parametrize("rows", [np.s_[:], np.s_[:, ::2]])
def test_a_fetch_resumes_where_its_connection_was_cut(server, name, rows):
    tensors = {"big": np.arange(900_000, dtype=np.float32).reshape(900, 1000)}
    tensors |= {f"small{number}": np.full(10_001, number) for number in range(9)}
    server.serve(name, 1, tensors)
    tensors["big"] = tensors["big"][rows]
    with cutting_proxy(server.port, 300_001) as (url, passed), savedmodel.connect(url) as client:
        np.testing.assert_equal(client.tensors(name, slices={"big": rows}).result(PATIENCE), tensors)
    assert sum(passed) < 1.01 * sum(each.nbytes for each in tensors.values())
