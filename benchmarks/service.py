"""The service: one copy for many processes, attaching, swaps, and the rows of `service_calls`."""

import contextlib
import itertools
import json
import os
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np

import restore
import savedmodel
from benchmarks import service_calls
from benchmarks.harness import MIB, Process, Row, ratios, status_bytes
from savedmodel import TensorSpec, Variable
from tests.savedmodel.service.harness import Line, Server, children, until

_CLIENTS, _CALL_WORKERS = 8, 4
_SWAPS, _WARM_SWAPS = 100, 10
_QUIET_SECONDS = 1.5
_RUN_LAYERS = 16  # of 4 MiB
_REQUEST_GAP_SECONDS = 0.002
_BODY = json.dumps({"instances": list(range(0, 32_000, 1000))}).encode()


class Ranker(savedmodel.Module):
    """Half of its bytes are one table, and half are tensors of 4 MiB."""

    def __init__(self, mebibytes: int) -> None:
        random = np.random.default_rng(0)
        self.table = Variable(random.random((mebibytes << 10, 128), np.float32))
        self.layers = [Variable(random.random((8192, 128), np.float32)) for _ in range(mebibytes // 8)]

    @savedmodel.export(TensorSpec([None], "int32"), names=["score", "serving_default"])
    def score(self, ids: Any) -> Any:
        return {"scores": np.tanh(self.table[ids] * self.layers[0][0]).sum(axis=1)}

    @savedmodel.export()
    def largest(self) -> Any:
        """Reads every page of the weights."""
        return sum(variable.max() for variable in [self.table, *self.layers])


def run(directory: Path, repeats: int) -> list[Row]:
    with Process() as process:
        process(_save, directory / "large", 1024)
        process(_save, directory / "small", 32)
    (directory / "root").mkdir()
    with Server(directory / "root", "--call-workers", _CALL_WORKERS, poll=1) as server:
        rows = [_shared_memory(server, directory / "large"), _attaching(server, directory / "large", repeats)]
        rows.append(_latency(server, directory / "large"))
    shutil.rmtree(directory / "root")
    (directory / "root").mkdir()
    with Server(directory / "root", "--load-rate", 0, poll=0.02) as server:
        rows += _swaps(server, directory / "small")
    rows += [_from_trainer_to_worker(directory / "runs", repeats)]
    return rows + service_calls.rows(directory, repeats)


def _from_trainer_to_worker(root: Path, repeats: int) -> Row:
    """The worker is a PyTorch model in a process of its own. The steps are deltas."""
    random = np.random.default_rng(0)
    weights = {f"{layer}.weight": random.random((1024, 1024), np.float32) for layer in range(_RUN_LAYERS)}
    seconds = []
    with savedmodel.CheckpointManager(root / "policy", keep=2, full_every=100) as run, Process() as worker:
        run.save({"model": weights}, step=0).result()
        with Server(root, "--subtree", "model", poll=0.1) as server, ThreadPoolExecutor(1) as pool:
            worker(_build_policy, server.socket)
            for step in range(1, repeats + 2):
                for array in weights.values():
                    array.flat[random.integers(array.size, size=array.size // 100)] = step
                swapping = pool.submit(worker, _swap_policy, step - 1)
                run.save({"model": weights}, step=step).result()
                committed = time.monotonic()
                swapped, last = swapping.result()
                assert np.array_equal(last, weights[f"{_RUN_LAYERS - 1}.weight"][-1])
                seconds.append(swapped - committed)
    case = "from a committed step of 64 MiB, with 1% changed, to a worker's finished swap, with --poll 0.1"
    return Row(case, seconds[1:], " s", at_most=1)


def _build_policy(socket: str) -> None:
    import torch

    import savedmodel.torch

    client = savedmodel.connect(socket, timeout=60)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(_RUN_LAYERS)))
    savedmodel.torch.swap(model, client.tensors("policy")).result()
    _kept[:] = client, model


def _swap_policy(held: int) -> tuple[float, Any]:
    """When the next version was in the model, and the model's last row."""
    import savedmodel.torch

    client, model = _kept
    next(client.watch("policy", after=held))
    savedmodel.torch.swap(model, client.tensors("policy")).result()
    return time.monotonic(), model[-1].weight[-1].detach().numpy().copy()


def _save(path: Path, mebibytes: int) -> None:
    savedmodel.save(Ranker(mebibytes), path)


def _publish(server: Server, number: int, model: Path) -> None:
    (server.root / "ranker").mkdir(exist_ok=True)
    (server.root / "ranker" / str(number)).symlink_to(model)


def _shared_memory(server: Server, model: Path) -> Row:
    """All the growth of all the processes counts, and not only their mappings of the weights."""
    server.serve("first", 1, Line(1))  # which starts the call workers
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Process()) for _ in range(_CLIENTS)]

        def in_every_client(*call: Any) -> set[Any]:
            with ThreadPoolExecutor(_CLIENTS) as pool:
                return set(pool.map(lambda client: client(*call), clients))

        def pss() -> int:
            pids = [server.process.pid, *children(server.process.pid), *server.workers()]
            pids += [client.pid for client in clients]
            return sum(status_bytes("Pss", pid, "smaps_rollup") for pid in pids)

        def workers_read_all() -> bool:
            body = {"signature_name": "largest", "inputs": {}}
            with ThreadPoolExecutor(_CALL_WORKERS) as pool:
                list(
                    pool.map(
                        server.json, ["/v1/models/ranker:predict"] * _CALL_WORKERS, itertools.repeat(body)
                    )
                )
            return sum(status_bytes("RssShmem", pid) >= 1 << 30 for pid in server.workers()) >= _CALL_WORKERS

        in_every_client(_import_client)
        before = pss()
        _publish(server, 1, model)
        assert in_every_client(_use_every_page, server.socket) == {1 << 30}
        until(workers_read_all)
        copies = (pss() - before) / (1 << 30)
    case = f"1 GiB of weights in {_CALL_WORKERS} call workers and {_CLIENTS} clients: growth of PSS in all"
    return Row(case, [copies], " copies", at_most=1.1)


def _import_client() -> None:
    _ = savedmodel.connect, savedmodel.load


_kept: list[Any] = []


def _use_every_page(socket: str) -> int:
    model = savedmodel.connect(socket, timeout=120).model("ranker")
    _kept.append(model)
    model.functions["score"]([1, 2])
    arrays = [variable.read().result() for variable in model.variables.values()]
    assert all(array.max() > 0 for array in arrays)
    return sum(array.nbytes for array in arrays)


def _attaching(server: Server, model: Path, repeats: int) -> Row:
    with Process() as worker:
        rounds = [worker(_time_attach_and_restore, server.socket, model) for _ in range(repeats + 1)][1:]
    attaching, restoring = zip(*rounds, strict=True)
    note = f"{statistics.median(attaching) * 1000:,.1f} ms, {statistics.median(restoring) * 1000:,.0f} ms"
    samples = [100 * each for each in ratios(attaching, restoring)]
    return Row("connect and get all arrays of 1 GiB: time over a restore", samples, "%", at_most=2, note=note)


def _time_attach_and_restore(socket: str, model: Path) -> tuple[float, float]:
    started = time.perf_counter()
    shared = savedmodel.connect(socket).tensors("ranker").result()
    attached = time.perf_counter()
    private = restore.load(model).result()
    restored = time.perf_counter()
    assert np.array_equal(shared["table"][-1], private["table/.ATTRIBUTES/VARIABLE_VALUE"][-1])
    return attached - started, restored - attached


def _latency(server: Server, model: Path) -> Row:
    """One swap, from the start of its load until the old version has been freed, spans thousands of calls."""
    with contextlib.closing(server.connection()) as connection:
        end = time.monotonic() + _QUIET_SECONDS
        quiet = _p99_until(connection, lambda: time.monotonic() > end)
        _publish(server, 2, model)
        until(lambda: server.logged("loading", version=2))
        started = time.monotonic()
        busy = _p99_until(connection, lambda: server.logged("freed", version=1))
    note = f"{busy * 1000:.2f} ms, {quiet * 1000:.2f} ms; the swap takes {time.monotonic() - started:.0f} s"
    case = "p99 of :predict during a rate-capped swap of 1 GiB, over its quiet value"
    return Row(case, [busy / quiet], at_most=2, note=note)


def _predict(connection: HTTPConnection) -> float:
    started = time.perf_counter()
    connection.request("POST", "/v1/models/ranker:predict", _BODY)
    response = connection.getresponse()
    answer = response.read()
    seconds = time.perf_counter() - started
    assert response.status == 200, answer
    return seconds


def _p99_until(connection: HTTPConnection, is_over: Callable[[], object]) -> float:
    seconds, give_up = [], time.monotonic() + 120
    while not is_over():
        assert time.monotonic() < give_up, "the swap never ended"
        seconds.append(_predict(connection))
        time.sleep(_REQUEST_GAP_SECONDS)
    return float(np.percentile(seconds, 99))


def _swaps(server: Server, model: Path) -> list[Row]:
    """Each version is called over HTTP, and held by a client until the next one is live."""
    pid, marks = server.process.pid, []
    with (
        savedmodel.connect(server.socket, timeout=60) as client,
        contextlib.closing(server.connection()) as http,
    ):
        for number in range(1, _WARM_SWAPS + _SWAPS + 1):
            _publish(server, number, model)
            until(lambda: server.logged("live", version=number))  # noqa: B023
            held = client.tensors("ranker")
            assert held.version == number
            _predict(http)
            if number in (_WARM_SWAPS, _WARM_SWAPS + _SWAPS):
                until(lambda: server.logged("freed", version=number - 1))  # noqa: B023
                # The fewest of several looks, because a scan has a directory open now and then.
                descriptors = min(len(os.listdir(f"/proc/{pid}/fd")) for _ in range(100))
                memory = sum(status_bytes("VmRSS", each) for each in [pid, *server.workers()])
                marks.append((memory, descriptors))
    (memory_before, descriptors_before), (memory, descriptors) = marks
    case = f"{_SWAPS} swaps of a 32 MiB model: growth of the server's"
    return [
        Row(f"{case} memory, with its workers", [(memory - memory_before) / MIB], " MiB", at_most=8),
        Row(f"{case} descriptors", [descriptors - descriptors_before], "", at_most=0),
    ]
