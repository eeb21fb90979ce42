"""`savedmodel.connect`, over the socket and over HTTP."""

import asyncio
import contextlib
import gc
import mmap
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import formats
import savedmodel
from savedmodel.client import fetching
from savedmodel.client.channels import Address, Channel, Scope
from savedmodel.protocol import wire
from tests import corpus
from tests.savedmodel.service.harness import PATIENCE, Line, Server, flip_bit, publish, until

MIXED = {
    "big": np.arange(900_000, dtype=np.float32).reshape(900, 1000),
    "empty": np.zeros((0, 3), np.int64),
    "half": np.array([1.5, -2], ml_dtypes.bfloat16),
    "scalar": np.array(True),
    "words": np.array([[b"a\0", b""], [b"\xff", b"long" * 9]], object),
}
# At the slow server's rate, one of these takes a third of a second, and all of them over half a minute.
MANY = {f"t{number:03}": np.full(300_000, number, np.uint8) for number in range(100)}
fork = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def no_collector():
    """A version must be let go with its last reference: an idle worker may never collect a cycle."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["socket", "url"])
def transport(request):
    return request.param


@pytest.fixture
def client(server, transport):
    with savedmodel.connect(getattr(server, transport), timeout=PATIENCE) as connected:
        yield connected


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("root"), "--load-rate", "1MB") as running:
        running.serve("first", 1, {"w": np.zeros(1)})  # what comes after it loads in the background
        yield running


def test_every_kind_of_tensor_and_slice_arrives_read_only(server, client, name):
    publish(server.root, name, 3, MIXED)
    tensors = client.tensors(name)
    assert tensors.version == 3 and set(tensors) == set(MIXED)
    for key, array in tensors.result().items():
        np.testing.assert_array_equal(array, MIXED[key], strict=True)
        assert not array.flags.writeable
    slices = {
        "big": np.s_[5:800, ::3],
        "words": np.s_[1],
        "half": np.s_[-1],
        "scalar": ...,
        "empty": np.s_[:, 1],
    }
    for key, array in client.tensors(name, slices=slices).result().items():
        np.testing.assert_array_equal(array, MIXED[key][slices[key]])
    assert list(client.tensors(name, names=["half"])) == ["half"]
    with pytest.raises(formats.TensorNotFoundError, match="nearest: 'half'"):
        client.tensors(name, names=["halve"])
    with pytest.raises(formats.UnsupportedError, match="no graph"):
        client.model(name)


def test_a_client_keeps_its_version_until_it_lets_go(server, client, name):
    shutil.rmtree(server.serve(name, 1, {"w": np.full(3, 1)}))
    old = client.tensors(name, lazy=True)
    server.serve(name, 2, {"w": np.full(3, 2)})
    assert client.status(name)[1].state == "UNLOADING"
    assert old["w"].result().tolist() == [1, 1, 1]
    del old
    until(lambda: server.regions(name) == {2})
    with pytest.raises(savedmodel.ModelNotFoundError, match="no live version 1"):
        client.tensors(name, 1)


def test_a_model_runs_here_and_its_writes_are_private(server, client, name):
    server.serve(name, 2, Line(2))
    model = client.model(name)
    assert model.version == 2 and model.signatures["serving_default"](ids=[0])["y"] == 2002
    assert [model.functions["count"]()["calls"] for _ in range(2)] == [1, 2]
    assert client.tensors(name)["calls"].result() == 0
    assert client.tensors(name)["slope/.ATTRIBUTES/VARIABLE_VALUE"].result()[0] == 2
    del model
    server.serve(name, 3, Line(3))
    until(lambda: server.regions(name) == {3})


def test_a_model_gets_its_assets_and_tables(server, client, name):
    server.serve(name, 1, corpus.path("guesslang"))
    ours, local = (
        each.signatures["serving_default"]
        for each in (client.model(name), savedmodel.load(corpus.path("guesslang")))
    )
    np.testing.assert_equal(ours(["def f(): pass"]), local(["def f(): pass"]))


def test_the_shared_memory_cannot_be_changed(server, name):
    server.serve(name, 1, {"w": np.ones(5000)})
    with Channel(Address(server.socket), Scope(), {"op": "attach", "model": name}, PATIENCE) as channel:
        [memory] = channel.descriptors
        for change in (
            lambda: mmap.mmap(memory, 0),
            lambda: os.pwrite(memory, b"x", 0),
            lambda: os.ftruncate(memory, 1),
        ):
            with pytest.raises(PermissionError):
                change()
    with savedmodel.connect(server.socket) as client:
        array = client.tensors(name)["w"].result()
    assert re.search(rf"r--s .*memfd:savedmodel:{name}/1", Path("/proc/self/maps").read_text())
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.setflags(write=True)


async def test_a_call_that_fails_keeps_no_version(server, client, name):
    server.serve(name, 1, {"w": np.ones(1)})
    with contextlib.suppress(formats.UnsupportedError):
        client.model(name)
    with contextlib.suppress(formats.UnsupportedError):
        await client.model_async(name)
    with contextlib.suppress(formats.TensorNotFoundError):
        await client.tensors_async(name, names=["v"])
    with contextlib.suppress(formats.MismatchError):
        client.tensors(name, slices={"w": 5})
    await asyncio.sleep(0)  # the loop holds the future that woke this task until its next turn
    server.serve(name, 2, {"w": np.ones(1)})
    until(lambda: server.regions(name) == {2})


def test_waiting_for_a_version(server, transport, name, monkeypatch):
    monkeypatch.setattr("savedmodel.client.client._GRACE_SECONDS", PATIENCE)  # only the server times out
    server.serve(f"{name}-other", 1, Line(1))
    address = getattr(server, transport)
    with pytest.raises(savedmodel.ModelNotFoundError, match=f"no model '{name}'"):
        savedmodel.connect(address).tensors(name)
    publish(server.root, name, 1, {"w": np.ones(9)}, lambda at: flip_bit(at / "weights.data-00000-of-00001"))
    server.failure(name, 1)
    impatient = savedmodel.connect(address, timeout=0.2)
    with pytest.raises(TimeoutError, match="Version 1 failed.*checksum"):
        impatient.tensors(name)
    with pytest.raises(formats.CorruptCheckpointError):
        impatient.tensors(name, 1)
    assert isinstance(impatient.status(name)[1].error, formats.CorruptCheckpointError)
    with ThreadPoolExecutor() as pool, savedmodel.connect(address) as patient:
        waiting = pool.submit(patient.tensors, name)
        publish(server.root, name, 2, {"w": np.ones(9)})
        assert waiting.result(PATIENCE).version == 2


def test_watching(server, client, name):
    server.serve(name, 1, {"w": np.ones(1)})
    watch = client.watch(name)
    server.serve(name, 2, {"w": np.ones(1)})
    shutil.rmtree(server.serve(name, 3, {"w": np.ones(1)}))
    assert [next(watch) for _ in range(3)] == [2, 3, 2]
    assert next(client.watch(name, after=1)) == 2
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, watch)
        client.close()
        assert rest.result(PATIENCE) == []


async def test_async_calls(server, transport, name):
    server.serve(name, 1, Line(1))
    async with await savedmodel.connect_async(getattr(server, transport)) as client:
        tensors = await client.tensors_async(name)
        watch = client.watch(name, after=tensors.version)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(watch), 0.05)
        publish(server.root, name, 2, Line(2))
        assert await anext(watch) == 2
        model = await client.model_async(name)
        assert (await model.signatures["serving_default"].call_async(ids=[1]))["y"] == 2002
        assert (await tensors["slope"])[0] == 1
        assert (await client.status_async(name))[2].state == "AVAILABLE"


async def test_a_watch_that_began_while_the_server_was_away_works_once_it_is_back(server, name):
    server.serve(name, 2, {"w": np.ones(1)})
    link = Path(f"{server.socket}-{name}")
    link.symlink_to(server.socket)
    async with await savedmodel.connect_async(link) as client:
        link.unlink()
        watch = client.watch(name, after=1)
        with pytest.raises(savedmodel.ServiceError, match="cannot reach"):
            await anext(watch)
        link.symlink_to(server.socket)
        assert await anext(watch) == 2


def test_a_reader_of_a_loading_version_waits_only_for_its_tensor(slow, transport, name):
    def damage_last(directory):
        flip_bit(directory / "weights.data-00000-of-00001")

    directory = publish(slow.root, name, 1, MANY, damage_last)
    with savedmodel.connect(getattr(slow, transport)) as client:
        tensors = client.tensors(name, 1)
        assert (tensors["t098"].result(PATIENCE) == 98).all()
        assert isinstance(tensors["t099"].exception(PATIENCE), formats.CorruptCheckpointError)
        status = client.status(name)[1]
        assert status.state == "LOADING" and 2 <= status.progress.tensors_done < 90
        assert slow.metric("reader_wait_seconds_count") >= 2
        shutil.rmtree(directory)
        until(lambda: slow.logged("abandoned", model=name))
        assert (tensors["t097"].result(PATIENCE) == 97).all()
    assert isinstance(tensors["t096"].exception(0), savedmodel.RestoreCancelledError)
    del tensors
    until(lambda: not slow.regions(name))


def test_closing_cancels_also_if_a_fetch_hears_of_it_first(slow, transport, name, monkeypatch):
    directory = publish(slow.root, name, 1, MANY)
    interrupt, closer = fetching.Fetcher.interrupt, threading.get_ident()
    monkeypatch.setattr(
        fetching.Fetcher, "interrupt", lambda self: threading.get_ident() == closer or interrupt(self)
    )
    with savedmodel.connect(getattr(slow, transport)) as client:
        tensors = client.tensors(name, 1)
    assert isinstance(tensors["t099"].exception(PATIENCE), savedmodel.RestoreCancelledError)
    shutil.rmtree(directory)


def test_a_forked_child_has_ready_and_pending_tensors_and_its_end_harms_nobody(slow, transport, name):
    directory = publish(slow.root, name, 1, MANY)

    def child():
        assert (tensors["t000"].result(0) == 0).all() and (tensors["t099"].result(PATIENCE) == 99).all()
        assert client.tensors("first")["w"].result(PATIENCE) == 0
        client.close()

    with savedmodel.connect(getattr(slow, transport)) as client:
        tensors = client.tensors(name, 1)
        tensors["t000"].result(PATIENCE)
        process = fork.Process(target=child)
        process.start()
        process.join(PATIENCE)
        assert process.exitcode == 0
        assert (tensors["t098"].result(PATIENCE) == 98).all()
    shutil.rmtree(directory)


@pytest.mark.heavy
def test_arrays_outlive_a_killed_server_and_a_restart_serves_again(tmp_path):
    with Server(tmp_path, "--load-rate", "1MB") as first, savedmodel.connect(first.socket) as client:
        first.serve("m", 1, MIXED | {"big": np.ones(4)})
        live, watch = client.tensors("m"), client.watch("m")
        publish(tmp_path, "m", 2, MANY)
        loading = [client.tensors("m", 2), savedmodel.connect(first.url).tensors("m", 2)]
        first.process.kill()
        first.process.wait()
        for tensors in loading:
            with pytest.raises(savedmodel.ServiceError, match="server"):
                tensors["t099"].result(PATIENCE)
            assert tensors.exception(PATIENCE)
        assert live.result(0)["big"].sum() == 4
        with pytest.raises(savedmodel.ServiceError, match="cannot reach"):
            next(watch)
        with Server(tmp_path, socket=first.socket):
            assert next(watch) == 2
            assert (client.tensors("m")["t099"].result() == 99).all()


def test_clients_that_stall_or_die_harm_nobody(server, name):
    server.serve(name, 1, {"w": np.zeros(8 << 20, np.uint8)})
    with contextlib.ExitStack() as stack:
        stack.enter_context(socket.socket(socket.AF_UNIX)).connect(server.socket)
        lease = stack.enter_context(
            Channel(Address(server.socket), Scope(), {"op": "attach", "model": name}, 60)
        )
        load = re.search(rb'"load": "(\w+)"', lease.read()[1])[1].decode()
        fetch = {"op": "fetch", "load": load, "mapped": [], "sent": [[0, None]]}
        for address in (server.socket, server.url):
            stack.enter_context(Channel(Address(address), Scope(), fetch, PATIENCE))  # and never read
        server.serve(name, 2, {"w": np.ones(1)})
        assert savedmodel.connect(server.socket).tensors(name)["w"].result() == 1
    until(lambda: server.regions(name) == {2})


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"op": "dance"}, "does not know"),
        ({"op": "attach", "model": 1}, "'model'"),
        ({"op": "attach", "model": "m", "timeout": -1}, "'timeout'"),
        ({"op": "fetch", "load": "gone"}, "no longer has"),
    ],
)
def test_a_wrong_request_is_explained(server, transport, request_, cause):
    with pytest.raises(savedmodel.ServiceError, match=cause):
        Channel(Address(getattr(server, transport)), Scope(), request_, PATIENCE).read()


def test_an_address_without_its_scheme_is_explained(server):
    with pytest.raises(savedmodel.ServiceError, match=f"write {server.url}"):
        savedmodel.connect(server.url.removeprefix("http://"))


def test_another_protocol_version_is_refused(server, monkeypatch):
    monkeypatch.setattr(wire, "VERSION", 1)
    with pytest.raises(savedmodel.ServiceError, match="protocol versions 2 and 1.*upgrade"):
        savedmodel.connect(server.socket)


def test_any_byte_that_is_damaged_on_the_way_is_noticed(tmp_path_factory):
    payload = wire.Payload(np.arange(3))
    frame = wire.encode_head({"slots": [0]}, payload.nbytes, payload.checksum) + b"".join(payload.chunks())
    path = str(tmp_path_factory.mktemp("s") / "s")

    def answer(data):
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(data)

    def read(data):
        pool.submit(answer, data)
        return Channel(Address(path), Scope(), {}, PATIENCE).read()

    with socket.create_server(path, family=socket.AF_UNIX) as listener, ThreadPoolExecutor(1) as pool:
        assert read(frame) == ({"slots": [0]}, np.arange(3).tobytes())
        for at in range(len(frame)):
            with pytest.raises(formats.CheckpointError, match="checksum|protocol"):
                read(frame[:at] + bytes([frame[at] ^ 1]) + frame[at + 1 :])
            with pytest.raises(savedmodel.ServiceError, match="lost the server"):
                read(frame[:at])


def test_the_client_and_the_command_line_load_no_server_code():
    code = "import sys, savedmodel.cli, savedmodel; savedmodel.connect; assert 'aiohttp' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
