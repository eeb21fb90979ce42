"""The rows of the `service` section that time calls: throughput, latency, and harm from other requests."""

import contextlib
import gzip
import itertools
import json
import selectors
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np

import savedmodel
from benchmarks import service_grpc
from benchmarks.harness import MIB, Process, Row, ratios, status_bytes
from savedmodel import TensorSpec
from savedmodel.service.inference.pool import DEFAULT_CALL_MEMORY
from tests.savedmodel import keras_models
from tests.savedmodel.service.harness import Line, Server, publish

_CLIENTS = 16
_BATCH_SIZE = 5  # so that the front reads one batch while workers run the other two
_SECONDS = 0.25
_ROW = {"instances": [{"user": [7], "history": list(range(1, 21))}]}


class Costly(savedmodel.Module):
    @savedmodel.export(TensorSpec([], "int64"))
    def spin(self, turns: Any) -> Any:
        return savedmodel.while_loop(lambda left: left > 0, lambda left: left - 1, turns)

    @savedmodel.export(TensorSpec([], "int32"))
    def numbers(self, count: Any) -> Any:
        return np.arange(count, like=count)


def rows(directory: Path, repeats: int) -> list[Row]:
    root = directory / "calls"
    publish(root, "small", 1, Line(1))
    publish(root, "costly", 1, Costly())
    with Process() as process:
        process(keras_models.export, "keras", "recommender", root / "recommender" / "1")
    with (
        Server(root, poll=1) as server,
        Server(root, "--batch-size", _BATCH_SIZE, poll=1) as batching,
        Server(root, "--timeout", 2, poll=1) as harmed,
        Server(root, "--grpc-port", 0, poll=1) as over_grpc,
    ):
        for each, model in itertools.product((server, batching, harmed, over_grpc), root.iterdir()):
            each.wait_for(model.name, 1)
        found = _throughput(server, batching, repeats)
        found += [_beside_a_slow_model(server, repeats), *_under_harmful_requests(harmed)]
        return [*found, *service_grpc.rows(over_grpc, repeats)]


def _request(model: str, body: object) -> bytes:
    data = json.dumps(body).encode()
    head = (
        f"POST /v1/models/{model}:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    return head.encode() + data


def _latencies(server: Server, request: bytes, clients: int, is_over: Callable[[], bool]) -> list[float]:
    """Each client asks again as soon as it is answered. Bare sockets leave the cores to the server."""
    seconds = []
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        sent_at = {}
        for _ in range(clients):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            selector.register(client, selectors.EVENT_READ, client)
            sent_at[client] = time.perf_counter()
            client.sendall(request)
        while sent_at:
            for key, _ in selector.select():
                answer = key.data.recv(1 << 16)
                while not answer.endswith(b"}"):
                    answer += key.data.recv(1 << 16)
                seconds.append(time.perf_counter() - sent_at.pop(key.data))
                assert answer.startswith(b"HTTP/1.1 200"), answer
                if not is_over():
                    sent_at[key.data] = time.perf_counter()
                    key.data.sendall(request)
    return seconds


def _timed(server: Server, request: bytes, clients: int = 1) -> list[float]:
    end = time.monotonic() + _SECONDS
    return _latencies(server, request, clients, lambda: time.monotonic() > end)


def _throughput(server: Server, batching: Server, repeats: int) -> list[Row]:
    request = _request("recommender", _ROW)
    cases = (server, 1), (server, _CLIENTS), (batching, 1), (batching, _CLIENTS)
    rounds = [
        [len(_timed(each, request, clients)) / _SECONDS for each, clients in cases]
        for _ in range(repeats + 1)
    ]
    one, many, one_batched, many_batched = zip(*rounds[1:], strict=True)

    def row(what: str, rates: Any, baseline: Any, at_least: float | None) -> Row:
        note = f"{statistics.median(rates):,.0f} and {statistics.median(baseline):,.0f} a second"
        case = f"rows a second, {_CLIENTS} single-row clients of the recommender{what}"
        return Row(case, ratios(rates, baseline), at_least=at_least, note=note)

    return [
        row(", over one client", many, one, 1.5),
        row(", over one client, both with batching", many_batched, one_batched, 4),
        row(" with batching, over one client without", many_batched, one, 4),
    ]


def _beside_a_slow_model(server: Server, repeats: int) -> Row:
    small, slow = (
        _request("small", {"instances": [0]}),
        _request("costly", {"signature_name": "spin", "inputs": 20_000}),
    )
    quiet = statistics.median(np.percentile(_timed(server, small), 99) for _ in range(repeats))
    busy: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(_latencies, server, slow, _CLIENTS, lambda: len(busy) > repeats)
        for _ in range(repeats + 1):
            busy.append(float(np.percentile(_timed(server, small), 99)) * 1000)
        slow_seconds = statistics.median(load.result())
    note = f"{quiet * 1000:.2f} ms when quiet; a slow call takes {slow_seconds:.1f} s with its wait"
    case = f"p99 of a small model, beside {_CLIENTS} clients of a slow one"
    return Row(case, busy[1:], " ms", at_most=max(25, 5000 * quiet), note=note)


def _under_harmful_requests(server: Server) -> list[Row]:
    slowest = worker = 0.0
    # In a process of their own, whose GIL the probe does not wait for.
    with Process() as process, ThreadPoolExecutor(1) as pool:
        harming = pool.submit(process, _harm, server.port)
        while not harming.done():
            started = time.perf_counter()
            server.json("/healthz")
            slowest = max(slowest, time.perf_counter() - started)
            for pid in server.workers():
                with contextlib.suppress(OSError, ValueError):  # it has just been killed
                    worker = max(worker, status_bytes("VmHWM", pid))
            time.sleep(0.01)
        harming.result()
    front = status_bytes("VmHWM", server.process.pid)
    case = "during requests for huge answers, huge bodies, endless loops and stalled peers"
    return [
        Row(f"{case}: slowest /healthz", [slowest * 1000], " ms", at_most=100),
        Row(f"{case}: the front's peak memory", [front / MIB], " MiB", at_most=1152),
        Row(f"{case}: a worker's peak memory", [worker / MIB], " MiB", at_most=DEFAULT_CALL_MEMORY / MIB),
    ]


def _harm(port: int) -> None:
    """Huge answers, a body that is nearly all lists, with gzip and without, a loop, and stalled peers."""
    lists = b'{"signature_name": "spin", "instances":[' + b"[]," * (21 << 20) + b"[]]}"
    numbers = {"signature_name": "numbers"}
    calls = [
        numbers | {"inputs": 40_000_000},
        numbers | {"inputs": 8_000_000},
        {"signature_name": "spin", "inputs": 2**62},
    ]
    requests = [(json.dumps(call).encode(), "identity") for call in calls]
    for body, encoding in [*requests, (lists, "identity"), (gzip.compress(lists, 1), "gzip")]:
        with contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/models/costly:predict", body, {"Content-Encoding": encoding})
            connection.getresponse().read()
    unread = _request("costly", numbers | {"inputs": 2_000_000})
    with contextlib.ExitStack() as stack:
        for data in [unread] * 4 + [b"GET /healthz HTTP/1.1\r\nHo", b""] * 130:
            peer = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            peer.sendall(data)
        assert not peer.recv(1)  # the last one, which is silent, has been dropped
