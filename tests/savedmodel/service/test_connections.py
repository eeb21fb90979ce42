"""Peers that stall or swarm cost the server only so much."""

import contextlib
import json
import socket

import pytest

from savedmodel.service.traffic import ByteBudget, OverloadedError
from tests.descriptors import open_files
from tests.savedmodel.service.harness import PATIENCE, Server, until, with_descriptor_limit
from tests.savedmodel.service.test_workers import Costly


def connect(server, data=b""):
    peer = socket.socket()
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    peer.settimeout(PATIENCE)
    peer.connect(("127.0.0.1", server.port))
    peer.sendall(data)
    return peer


def count_sockets(server):
    return sum("socket:" in each for each in open_files(server.process.pid))


@pytest.mark.heavy
def test_silent_half_written_and_unread_connections_are_dropped(tmp_path):
    body = json.dumps({"signature_name": "numbers", "inputs": 1_500_000}).encode()
    head = b"POST /v1/models/m:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    with Server(tmp_path, "--timeout", 2) as server, contextlib.ExitStack() as peers:
        server.serve("m", 1, Costly())
        before = count_sockets(server)
        silent, half_written, _ = (
            peers.enter_context(connect(server, data)) for data in (b"", head[:40], head + body)
        )
        local = peers.enter_context(socket.socket(socket.AF_UNIX))
        local.connect(server.socket)
        assert silent.recv(1) == half_written.recv(1) == local.recv(1) == b""
        until(lambda: count_sockets(server) <= before)


class Limited(Server):
    program = with_descriptor_limit(96)


@pytest.mark.heavy
def test_a_swarm_of_silent_grpc_peers_leaves_room_for_calls_and_loads(tmp_path):
    with Limited(tmp_path, "--timeout", 3600, "--grpc-port", 0) as server, contextlib.ExitStack() as peers:
        address = server.logged("listening")[0]["grpc"].split(":")
        swarm = [peers.enter_context(socket.create_connection(address, PATIENCE)) for _ in range(150)]
        while swarm[-1].recv(4096):  # which was one too many
            pass
        server.serve("m", 1, Costly())
        assert server.json("/v1/models/m:predict", {"signature_name": "spin", "inputs": 1}) == {"outputs": 0}


@pytest.mark.heavy
def test_a_swarm_of_silent_peers_leaves_room_for_calls_and_loads(tmp_path):
    with Limited(tmp_path, "--timeout", 3600) as server, contextlib.ExitStack() as peers:
        for _ in range(150):
            peers.enter_context(connect(server))
        server.json("/healthz")
        server.serve("m", 1, Costly())
        assert server.json("/v1/models/m:predict", {"signature_name": "spin", "inputs": 1}) == {"outputs": 0}
        assert len(server.logged("descriptors")) == 1 and len(server.records) < 10


def test_large_holders_share_a_budget_and_leave_small_ones_alone():
    budget = ByteBudget("requests")
    budget.resize(0, 600 << 20)
    with pytest.raises(OverloadedError, match="600.0 MiB of requests"):
        budget.resize(0, 1 << 20)
    budget.resize(0, 1000)
    budget.resize(600 << 20, 0)
    budget.resize(1000, 500 << 20)
    budget.resize(0, 12 << 20)
    with pytest.raises(OverloadedError):
        budget.resize(12 << 20, 13 << 20)
