"""The manual's web app, against a real server."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.savedmodel.service.harness import PATIENCE, Line, until

PAGE = Path(__file__).parents[3] / "docs" / "sharing.md"


def score(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        try:
            connection.request("POST", "/score", "[0]")
        except ConnectionRefusedError:
            return None
        return json.load(connection.getresponse())


@pytest.mark.heavy
def test_the_workers_share_the_weights_and_follow_a_swap(server, tmp_path):
    [code] = [each for each in re.findall(r"(?ms)^```py\n(.*?)^```", PAGE.read_text()) if "run_app" in each]
    (tmp_path / "app.py").write_text(code)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server.serve("ranker", 1, Line(1))
    app = subprocess.Popen([sys.executable, tmp_path / "app.py", server.socket, str(port)], process_group=0)
    try:
        answer = until(lambda: score(port))
        assert (answer["version"], answer["y"]) == (1, [1001])
        assert "memfd:savedmodel:ranker/1" in Path(f"/proc/{answer['worker']}/maps").read_text()
        until(lambda: server.metric("attached_clients") == 4)
        server.serve("ranker", 2, Line(2))
        until(lambda: server.regions("ranker") == {2})  # every worker has let the old version go
        answer = score(port)
        assert (answer["version"], answer["y"]) == (2, [2002])
    finally:
        os.killpg(app.pid, signal.SIGKILL)
        app.wait()
