"""Calls run in worker processes, where none can harm another."""

import contextlib
import gzip
import json
import os
import selectors
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import savedmodel
from formats.cgroups import usable_cores
from savedmodel import TensorSpec, Variable
from savedmodel.service.inference import bodies
from tests.savedmodel.service.harness import PATIENCE, Line, Server, children, is_running, until

COUNT = {"signature_name": "count", "inputs": {}}
SPIN = {"signature_name": "spin", "inputs": 2**62}


class Costly(savedmodel.Module):
    def __init__(self):
        self.calls = Variable(np.int64(0))

    @savedmodel.export(TensorSpec([], "int64"))
    def spin(self, turns):
        return savedmodel.while_loop(lambda left: left > 0, lambda left: left - 1, turns)

    @savedmodel.export(TensorSpec([], "int32"))
    def numbers(self, count):
        return np.arange(count, like=count)

    @savedmodel.export(TensorSpec([], "int64"))
    def count_and_spin(self, turns):
        self.calls.assign_add(1)
        return self.calls + self.spin(turns)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = ["--call-workers", 2, "--call-memory", "64MiB", "--timeout", 3600, "--max-requests", 8]
    with Server(tmp_path_factory.mktemp("root"), *options) as running:
        running.serve("costly", 1, Costly())
        running.serve("line", 1, Line(1))
        yield running


def begin(server, model, body):
    """A call whose answer is not waited for. Closing it cancels the call."""
    connection = server.connection()
    connection.request("POST", f"/v1/models/{model}:predict", json.dumps(body))
    return contextlib.closing(connection)


def spinning(server):
    """The workers that are in a call, which is when their memory is bounded."""
    found = []
    for pid in server.workers():
        with contextlib.suppress(OSError):
            [line] = [each for each in Path(f"/proc/{pid}/limits").read_text().splitlines() if "data" in each]
            found += [pid] * (len(set(line.split()[3:5])) == 2)
    return found


def kill(pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


def test_a_call_past_its_memory_bound_is_told_the_bound(server):
    path, workers = "/v1/models/costly:predict", set(server.workers())
    error = server.json(path, {"signature_name": "numbers", "inputs": 10**9}, 400)["error"]
    assert "64.0 MiB" in error and "--call-memory" in error
    bomb = gzip.compress(b'{"instances":[' + b"[]," * (2 << 20) + b"[]]}", 1)
    assert "--call-memory" in server.json(path, bomb, 400, headers={"Content-Encoding": "gzip"})["error"]
    assert server.json(path, {"signature_name": "numbers", "inputs": 300_000}) == {
        "outputs": [*range(300_000)]
    }
    assert workers <= set(server.workers())


def test_a_small_gzip_body_takes_little_of_a_calls_memory():
    body = gzip.compress(b"[1, 2]")
    tracemalloc.start()
    try:
        assert bodies.gunzip(body) == b"[1, 2]"
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_dead_worker_fails_only_its_own_call(server):
    with begin(server, "costly", SPIN) as doomed:
        [victim] = until(lambda: spinning(server))
        with begin(server, "costly", SPIN):
            until(lambda: len(spinning(server)) == 2)
            [bystander] = set(spinning(server)) - {victim}
            kill([victim])
            response = doomed.getresponse()
            assert response.status == 500 and b"died" in response.read()
            assert server.answer("line") == 1 and bystander in spinning(server)
    until(lambda: bystander not in server.workers())  # its client has gone
    until(lambda: len(server.workers()) >= 2)
    assert server.metric('worker_restarts_total{reason="died"}') >= 1


def test_one_state_outlives_every_worker_and_their_launcher(server, name):
    server.serve(name, 1, Line(1))

    def count(_=None):
        return server.json(f"/v1/models/{name}:predict", COUNT)["outputs"]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(count, range(40))) == [*range(1, 41)]
    kill(server.workers())
    assert count() == 41
    until(lambda: len(server.workers()) >= 2)
    kill([*children(server.process.pid), *server.workers()])
    assert count() == 42


def test_a_write_that_never_ends_changes_nothing_and_keeps_no_reader_waiting(server):
    path, write = "/v1/models/costly:predict", {"signature_name": "count_and_spin"}
    before = server.json(path, write | {"inputs": 0})["outputs"]
    with begin(server, "costly", write | {"inputs": 2**62}):
        until(lambda: spinning(server))
        assert server.json(path, {"signature_name": "spin", "inputs": 1}) == {"outputs": 0}
    assert server.json(path, write | {"inputs": 0})["outputs"] == before + 1


def test_a_slow_model_takes_neither_every_worker_nor_every_place_in_the_queue(server):
    with contextlib.ExitStack() as calls, selectors.DefaultSelector() as answered:
        for _ in range(9):
            connection = calls.enter_context(begin(server, "costly", SPIN))
            answered.register(connection.sock, selectors.EVENT_READ, connection)

        def next_status():
            [(key, _)] = answered.select(PATIENCE)
            answered.unregister(key.fileobj)
            return key.data.getresponse().status

        assert next_status() == 503
        until(lambda: len(spinning(server)) == 2)
        assert server.answer("line") == 1
        assert next_status() == 503  # whose place that call took
    until(lambda: not spinning(server))


def test_workers_map_the_weights_and_fit_their_blas_threads(server):
    assert server.answer("line") == 1
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in server.workers())
    assert {line.split()[1] for line in maps.splitlines() if "memfd:savedmodel:line/1" in line} == {"r--s"}
    threads = os.environ.get("OMP_NUM_THREADS", max(1, usable_cores() // 2))
    assert f"OMP_NUM_THREADS={threads}\0" in Path(f"/proc/{server.workers()[0]}/environ").read_text()


class WithBriefSpares(Server):
    program = (
        "-c",
        "from savedmodel.service.inference import pool; pool._SPARE_IDLE_SECONDS = 1\n"
        "import savedmodel.__main__",
    )


@pytest.mark.heavy
def test_a_spare_worker_ends_once_it_is_idle(tmp_path):
    with WithBriefSpares(tmp_path, "--call-workers", 1, "--timeout", 3600) as server:
        server.serve("costly", 1, Costly())
        with begin(server, "costly", SPIN):
            [busy] = until(lambda: spinning(server))
            os.kill(busy, signal.SIGSTOP)  # which spares the test's cores
            server.serve("line", 1, Line(1))
            assert server.answer("line") == 1
            until(lambda: server.workers() == [busy])


@pytest.mark.heavy
def test_a_call_that_ignores_its_deadline_is_killed_and_workers_end_with_the_server(tmp_path):
    with Server(tmp_path, "--call-workers", 1, "--timeout", 1) as server:
        server.serve("costly", 1, Costly())
        [stuck] = server.workers()
        os.kill(stuck, signal.SIGSTOP)  # as if it were in one long op
        assert "deadline of 1 s" in server.json("/v1/models/costly:predict", SPIN, 504)["error"]
        [successor] = until(lambda: set(server.workers()) - {stuck})
        until(lambda: not Path(f"/proc/{stuck}").exists())
        os.kill(successor, signal.SIGSTOP)
    until(lambda: not is_running(successor))


def save_table_model(path):
    import tensorflow as tf

    class Memo(tf.Module):
        def __init__(self):
            self.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.int64)])
        def put(self, keys, values):
            self.table.insert(keys, values)
            return self.table.size()

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
        def get(self, keys):
            return self.table.lookup(keys)

    memo = Memo()
    tf.saved_model.save(memo, path, {"put": memo.put, "get": memo.get})


def test_a_mutable_table_is_part_of_the_one_state(server, name, oracle, tmp_path):
    oracle(save_table_model, str(tmp_path / "memo"))
    server.serve(name, 1, tmp_path / "memo")
    path = f"/v1/models/{name}:predict"
    for value, key in enumerate("ab"):
        server.json(path, {"signature_name": "put", "inputs": {"keys": [key], "values": [value]}})
        kill(server.workers())
    assert server.json(path, {"signature_name": "get", "inputs": ["a", "b", "c"]}) == {"outputs": [0, 1, -1]}
