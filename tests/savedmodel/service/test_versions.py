"""Which version is live, as files come and go."""

import asyncio
import itertools
import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import formats
import restore.testing
import savedmodel
from formats import storage
from savedmodel.service.settings import ModelConfig
from savedmodel.service.versions import scanning
from tests import corpus
from tests.savedmodel.service.harness import Line, Server, flip_bit, in_process, publish, until, write_version

DATA = "variables/variables.data-00000-of-00001"


def damage(directory):
    flip_bit(directory / DATA, 0)


def with_warmup(body, file="warmup.json"):
    def add(directory):
        (directory / "assets.extra").mkdir(exist_ok=True)
        (directory / "assets.extra" / file).write_text(json.dumps(body))

    return add


@pytest.mark.heavy
def test_no_request_fails_or_sees_a_bad_version_while_versions_arrive(server, name, tmp_path):
    server.serve(name, 1, Line(1))
    good, stop = {1}, threading.Event()

    def steady_load():
        seen = []
        while not stop.is_set():
            seen.append(server.answer(name))
        return seen

    def copy(source, number, file, fraction=1.0):
        target, data = server.root / name / str(number) / file, (source / file).read_bytes()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data[: int(len(data) * fraction)])

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(steady_load) for _ in range(2)]
        try:
            orders = itertools.permutations(["saved_model.pb", "variables/variables.index", DATA])
            for number, order in zip(itertools.count(2, 2), orders, strict=False):
                source = write_version(tmp_path / str(number), Line(number))
                for file, fraction in [(order[0], 1), (order[1], 1), (order[2], 0.5)]:
                    copy(source, number, file, fraction)
                    server.wait_for_scans()
                    assert server.states(name)[number][0] != "AVAILABLE"
                good.add(number)
                copy(source, number, order[2])
                server.wait_for(name, number)
                publish(server.root, name, number + 1, Line(number + 1), damage)
                assert "checksum" in server.failure(name, number + 1)
        finally:
            stop.set()
    for seen in (caller.result() for caller in callers):
        assert set(seen) <= good and len(set(seen)) > 1 and seen == sorted(seen)


def test_a_failed_version_tells_why_and_is_tried_again_when_repaired(server, name):
    server.serve(name, 1, Line(1))
    directory = publish(server.root, name, 2, Line(2), damage)
    reason = server.failure(name, 2)
    [entry] = server.json(f"/v1/models/{name}/versions/2")["model_version_status"]
    assert (entry["state"], entry["status"]["error_code"]) == ("END", "DATA_LOSS")
    assert reason in until(lambda: server.logged("failed", model=name, version=2))[0]["message"]
    assert server.metric(f'load_failures_total{{model="{name}"}}') == 1
    assert server.answer(name) == 1
    damage(directory)
    server.wait_for(name, 2)
    assert server.answer(name) == 2


def test_a_live_version_whose_files_change_is_loaded_again_under_the_same_rules(server, name, tmp_path):
    server.serve(name, 1, Line(1))
    directory = server.serve(name, 2, Line(2))
    damage(directory)
    assert "checksum" in server.failure(name, 2)
    assert server.states(name)[2][0] == "AVAILABLE" and server.answer(name) == 2
    shutil.copytree(write_version(tmp_path / "new", Line(7)), directory, dirs_exist_ok=True)
    until(lambda: server.answer(name) == 7 and server.states(name)[2] == ("AVAILABLE", ""))


def test_removing_the_newest_rolls_back_and_removing_all_keeps_serving(server, name):
    first = server.serve(name, 1, Line(1))
    shutil.rmtree(server.serve(name, 2, Line(2)))
    server.wait_for(name, 1)
    shutil.rmtree(first)
    server.wait_for_scans()
    assert server.answer(name) == 1


def test_two_directories_with_one_number_are_not_guessed_between(server, name):
    twin = publish(server.root, name, "02", {"w": np.ones(1)})
    server.wait_for(name, 2)
    publish(server.root, name, 2, {"w": np.zeros(1)})
    assert "02 and 2" in server.failure(name, 2)
    shutil.rmtree(twin)
    until(lambda: savedmodel.connect(server.socket).tensors(name)["w"].result() == 0)


def test_a_model_that_leaves_the_root_is_unloaded(server, name):
    server.serve(f"{name}-other", 1, Line(1))
    shutil.rmtree(server.serve(name, 1, Line(1)).parent)
    until(lambda: not server.states(name) and not server.regions(name))


def test_a_model_without_a_version_directory_is_told_the_layout(server, name):
    write_version(server.root / name, Line(1))
    until(lambda: any(f"model {name} has no versions" in each["message"] for each in server.logged("scan")))
    assert "MODEL/VERSION/" in server.json(f"/v1/models/{name}:predict", {"instances": [0]}, 404)["error"]


def test_a_warm_up_must_pass_and_its_writes_are_discarded(server, name):
    count = {"signature_name": "count", "inputs": {}}
    publish(server.root, name, 1, Line(1), with_warmup(count))
    server.wait_for(name, 1)
    assert [server.json(f"/v1/models/{name}:predict", count)["outputs"] for _ in range(2)] == [1, 2]
    publish(server.root, name, 2, Line(2), with_warmup({"instances": [99]}))
    assert "warm-up" in server.failure(name, 2)
    publish(server.root, name, 3, Line(3), with_warmup({}, "tf_serving_warmup_requests"))
    server.wait_for(name, 3)
    until(lambda: any("tf_serving_warmup_requests is not used" in each["message"] for each in server.records))


def test_a_version_that_cannot_run_what_the_live_one_runs_is_refused(server, name):
    def rename_op(directory):
        graph = directory / "saved_model.pb"
        graph.write_bytes(graph.read_bytes().replace(b"\x12\x03Mul", b"\x12\x03Zzz"))

    server.serve(name, 1, Line(1))
    publish(server.root, name, 2, Line(2), rename_op)
    assert "Zzz" in server.failure(name, 2)


class Mute(savedmodel.Module):
    def __init__(self):
        self.w = savedmodel.Variable(np.ones(1))


def test_a_version_without_signatures_does_not_take_them_away(server, name, tmp_path):
    server.serve(name, 1, Line(1))
    publish(server.root, name, 2, Mute())
    early = publish(server.root, name, 3, {"w": np.ones(1)})
    assert all("no signature" in server.failure(name, number) for number in (2, 3))
    assert server.answer(name) == 1
    shutil.copytree(write_version(tmp_path / "rest", Line(3)), early, dirs_exist_ok=True)
    server.wait_for(name, 3)
    assert server.answer(name) == 3


def test_a_rollback_may_return_to_a_plain_checkpoint(server, name):
    server.serve(name, 1, {"w": np.ones(1)})
    shutil.rmtree(server.serve(name, 2, Line(2)))
    server.wait_for(name, 1)


@pytest.mark.parametrize("file", ["model.safetensors", "model.h5", "model.npz"])
def test_a_checkpoint_of_any_format_is_served(server, name, file):
    directory = server.root / name / "1"
    directory.mkdir(parents=True)
    formats.write(directory / file, {"w": np.arange(5.0)})
    with savedmodel.connect(server.socket, timeout=60) as client:
        np.testing.assert_array_equal(client.tensors(name)["w"].result(), np.arange(5.0))


@pytest.mark.parametrize("case", corpus.names("savedmodel"))
def test_every_saved_model_of_the_corpus_goes_live_with_the_right_tensors(server, name, case):
    server.serve(name, 1, corpus.path(case))
    listed = server.json(f"/v1/models/{name}/tensors")["tensors"]
    with savedmodel.connect(server.socket) as client:
        tensors = client.tensors(name)
    for key in filter(None, (each["checkpoint_key"] for each in listed)):
        assert corpus.describe(tensors[key].result()) == corpus.answers(case)["tensors"][key]
    shutil.rmtree(server.root / name)


@pytest.mark.heavy
def test_an_empty_or_absent_root_unloads_nothing(tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    with Server(root) as server:
        server.json("/healthz")
        server.json("/readyz", status=503)
        server.serve("m", 1, Line(1))
        server.json("/readyz")
        root.rename(tmp_path / "away")
        server.wait_for_scans()
        assert server.answer("m") == 1
        (root / "lost+found").mkdir(parents=True)
        server.wait_for_scans()
        assert server.answer("m") == 1


@pytest.mark.heavy
def test_pins_casts_and_rescans_with_a_long_poll(tmp_path):
    for model, number in itertools.product(["pinned", "free", "absent"], [1, 2]):
        publish(tmp_path, model, number, Line(number))
    options = ["--pin", "pinned=1", "--pin", "absent=3", "--dtype", "bfloat16", "--truncate"]
    with Server(tmp_path, *options, poll=3600) as server, savedmodel.connect(server.socket) as client:
        until(lambda: server.request("/readyz").status == 200)
        assert (server.answer("pinned"), server.answer("free")) == (1, 2)
        assert "pinned" in server.failure("absent", 3)
        assert client.tensors("free")["slope"].dtype.name == "bfloat16"
        assert client.model("free").signatures["serving_default"](ids=[0])["y"] == 2002
        publish(tmp_path, "free", 3, Line(3))
        server.process.send_signal(signal.SIGHUP)
        server.wait_for("free", 3)
        publish(tmp_path, "free", 4, Line(4))
        [newest, *_] = server.json("/v1/reload?wait", b"")["models"]["free"]["model_version_status"]
        assert (newest["version"], newest["state"]) == ("4", "AVAILABLE")


async def test_what_cannot_be_listed_stays_as_it_is(tmp_path, monkeypatch):
    for model in ("a", "b"):
        publish(tmp_path, model, 1, {"w": np.ones(1)})
    list_directory, denied = storage.list_directory, []

    def list_unless_denied(path):
        if path == denied[-1]:
            raise formats.StorageError("cannot list it: Permission denied.", path=path)
        return list_directory(path)

    async with in_process(tmp_path) as (manager, poller, metrics):
        live = {name: model.default for name, model in manager.models.items()}
        monkeypatch.setattr(storage, "list_directory", list_unless_denied)
        for path in (tmp_path, tmp_path / "a"):
            denied.append(str(path))
            await poller.rescan()
            assert {name: model.default for name, model in manager.models.items()} == live
            assert "Permission denied" in str(poller.root_error or manager.models["a"].scan_error)
        assert b"savedmodel_scan_failures_total 5.0" in metrics.render()[0]


async def test_a_scan_that_began_under_another_config_is_void(tmp_path, monkeypatch):
    publish(tmp_path, "m", 1, {"w": np.ones(1)})
    scan_model, began, may_end = scanning.scan_model, threading.Event(), threading.Event()

    def slow_scan(config, live):
        if config.directory == str(tmp_path / "m"):
            began.set()
            may_end.wait()
        return scan_model(config, live)

    async with in_process(tmp_path) as (manager, poller, _):
        monkeypatch.setattr(scanning, "scan_model", slow_scan)
        rescan = asyncio.create_task(poller.rescan())
        await asyncio.to_thread(began.wait)
        poller.follow({"m": ModelConfig(str(tmp_path / "elsewhere"))})
        await poller.rescan()
        may_end.set()
        await rescan
        assert not manager.models["m"].sightings


async def test_a_version_that_changes_while_it_is_read_does_not_go_live_between_polls(tmp_path, monkeypatch):
    publish(tmp_path, "m", 1, {"w": np.ones(1)})
    async with in_process(tmp_path) as (manager, poller, _):
        model, directory = manager.models["m"], publish(tmp_path, "m", 2, {"w": np.ones(1)})
        with restore.testing.held(directory) as source:
            checkpoint = source.open_checkpoint()
            monkeypatch.setattr("savedmodel.service.versions.servable.open_alone", lambda *_: checkpoint)
            await poller.rescan()
            await source.waiting("w")
            (directory / "late").touch()
        while model.loading:
            await manager.changed()
        assert [each[:2] for each in manager.statuses(model)] == [(2, "START"), (1, "AVAILABLE")]


@pytest.mark.heavy
def test_memory_is_reserved_first_and_returns_with_its_last_user(tmp_path):
    def weights(number):
        return {"w": np.full(1_000_000, number, np.uint8)}

    with Server(tmp_path, "--memory-limit", "2.5MB") as server, savedmodel.connect(server.socket) as client:
        server.serve("m", 1, weights(1))
        held = client.tensors("m")["w"].result()
        server.serve("m", 2, weights(2))
        assert server.states("m")[1][0] == "UNLOADING"
        publish(tmp_path, "m", 3, weights(3))
        reason = server.failure("m", 3)
        assert all(number in reason for number in ("1,000,000", "2,500,000", "2,000,000"))
        assert server.regions("m") == {1, 2} and held.all()
        del held
        server.wait_for("m", 3)
        until(lambda: server.regions("m") == {3} and server.metric("memory_reserved_bytes") == 1_000_000)


def test_a_replaced_saved_model_is_freed_after_calls_and_errors(server, name):
    for number in (1, 2):
        server.serve(name, number, Line(number))
        assert server.answer(name) == number
        server.json(f"/v1/models/{name}:predict", {"instances": [99]}, status=400)
        server.request(f"/v1/models/{name}/tensors/slope")
    publish(server.root, name, 3, Line(3), damage)
    server.failure(name, 3)
    until(lambda: server.regions(name) == {2})


def test_the_root_may_be_a_bucket(bucket):
    savedmodel.save(Line(1), bucket / "root/m/1")
    with Server(bucket / "root", poll=0.1) as server:
        server.wait_for("m", 1)
        savedmodel.save(Line(2), bucket / "root/m/2")
        server.wait_for("m", 2)
        assert server.answer("m") == 2
        assert server.metric('bucket_requests_total{kind="list"}') >= 6
        assert server.metric('bucket_requests_total{kind="get"}') >= 6
