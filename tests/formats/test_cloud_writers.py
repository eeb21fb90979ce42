"""Saves to a bucket stream, survive cut connections and kills, and have one winner."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import formats
import savedmodel
from formats import storage
from formats.errors import CheckpointExistsError
from formats.storage.cloud import clients, leases, uploads
from formats.writing import describe, write_stream
from tests.formats.samples import assert_same, read_all
from tests.formats.test_azure import azurite, container  # noqa: F401
from tests.formats.test_cloud_faults import once
from tests.minio import Bucket
from tests.proxy import Proxy

MIB = 1 << 20
heavy = pytest.mark.heavy


def tensors(version, mebibytes=20):
    """The narrow one comes first, so that safetensors lays them out in another order."""
    return {"flag": np.int8([version]), "w": np.full(mebibytes * MIB // 4, version, np.int32)}


def version_at(url):
    found = read_all(url)
    [version] = {int(found["flag"][0]), int(found["w"].min()), int(found["w"].max())}
    return version


@pytest.fixture(params=[pytest.param("s3", marks=heavy), pytest.param("az", marks=heavy)])
def server(request, monkeypatch):
    """A bucket of each kind, behind a proxy."""
    if request.param == "s3":
        yield request.getfixturevalue("bucket")
        return
    url, emulator = request.getfixturevalue("container"), request.getfixturevalue("azurite")
    with Proxy(emulator.port) as proxy:
        direct = f"http://127.0.0.1:{emulator.port}"
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", emulator.endpoint.replace(direct, proxy.endpoint))
        blobs = Bucket("", None, proxy)
        blobs.url = url
        yield blobs


def is_part(request):
    return "partNumber" in request.target or "comp=block&" in request.target


def is_completion(request):
    return (request.method == "POST" and "uploadId" in request.target) or "comp=blocklist" in request.target


def names_in(bucket):
    """With the leases, which the product's own listing hides."""
    return [each["path"] for each in clients.connect(*bucket.url.split("://")).list().collect()]


@pytest.fixture
def short_term(monkeypatch):
    monkeypatch.setattr(leases, "TERM_SECONDS", 0.2)
    monkeypatch.setenv("SAVEDMODEL_RETRY_SECONDS", "0.2")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m", {}),
        ("m", {"max_shard_bytes": 3 * MIB}),
        ("m.safetensors", {}),
        ("m.npz", {}),
        ("model", {"format": "huggingface", "max_shard_bytes": 3 * MIB}),
    ],
)
def test_a_save_needs_no_disk(name, options, memory_bucket, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    monkeypatch.setattr(uploads, "PART_BYTES", MIB)
    arrays = {f"w{number}": np.full(MIB // 2, number, ("i2", "i4")[number % 2]) for number in range(12)}
    arrays = {"flag": np.int8([1]), **{f"b{number}": np.ones(999) for number in range(300)}, **arrays}
    formats.write(memory_bucket / name, arrays, **options)
    found = read_all(memory_bucket / name)
    assert_same({name: found[name] for name in arrays}, arrays)


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.npz"])
def test_a_source_may_reuse_its_buffer_and_memory_is_bounded(name, bucket, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", 5 * MIB)
    buffer = np.empty(4 * MIB, np.uint8)
    infos = [describe(f"w{row}", buffer) for row in range(40)]
    tracemalloc.start()  # it sees the parts that obstore holds, and the proxy's copies of them
    write_stream(bucket / name, infos, lambda rows: (buffer.fill(row) or buffer for row in rows))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 85 * MIB
    assert all((array == int(key[1:])).all() for key, array in read_all(bucket / name).items())


def test_streamed_files_are_what_their_own_libraries_read(memory_bucket, tmp_path):
    arrays = tensors(3, 1)
    for name in ("m.safetensors", "m.npz"):
        formats.write(memory_bucket / name, arrays)
    formats.write(tmp_path / "m.safetensors", arrays)
    assert memory_bucket.get("m.safetensors") == (tmp_path / "m.safetensors").read_bytes()
    (tmp_path / "m.npz").write_bytes(memory_bucket.get("m.npz"))
    with np.load(tmp_path / "m.npz") as archive:
        assert_same(dict(archive), arrays)


def test_a_delta_streams(memory_bucket, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    formats.write(memory_bucket / "base.safetensors", tensors(1, 1))
    formats.write(memory_bucket / "m.delta", tensors(2, 1), base=memory_bucket / "base.safetensors")
    assert version_at(memory_bucket / "m.delta") == 2
    with pytest.raises(CheckpointExistsError, match="m.delta"):
        formats.write(memory_bucket / "base.safetensors", tensors(3, 1), overwrite=True)


def test_a_stored_streamed_delta_opens_and_no_damage_to_its_headers_passes(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "data/written/delta-v2", tmp_path / "v") / "m.delta"
    assert_same(read_all(path), {"w": np.int32([-1, *range(1, 64)])})
    data = path.read_bytes()
    places = [*range(32), *range(len(data) - 32, len(data))]
    flips = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in places]
    for damaged in (*flips, data[:32], data[:-1]):
        path.write_bytes(damaged)
        with pytest.raises(formats.CorruptCheckpointError):
            formats.open(path)


def test_tensors_that_change_between_the_two_passes_are_not_saved(memory_bucket):
    versions, infos = iter((1, 2)), [describe("w", np.int8([0]))]
    with pytest.raises(formats.StorageError, match="changed while"):
        write_stream(memory_bucket / "m.safetensors", infos, lambda rows: [np.int8([next(versions)])])
    assert memory_bucket.keys() == []


def in_another_thread(function, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result()


def test_a_writer_is_refused_while_another_lives(memory_bucket, monkeypatch):
    monkeypatch.setattr(leases, "TERM_SECONDS", 0.5)
    with storage.stage(memory_bucket / "m"), pytest.raises(CheckpointExistsError, match="another process"):
        in_another_thread(formats.write, memory_bucket / "m", tensors(2, 1))
    assert memory_bucket.keys() == []


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_a_writer_that_fell_silent_is_overtaken_and_told(name, memory_bucket, short_term, monkeypatch):
    monkeypatch.setattr(leases.Lease, "_keep", lambda lease: None)
    old = tensors(1, 1)

    def overtaken():
        yield old["flag"]
        in_another_thread(formats.write, memory_bucket / name, tensors(2, 1))
        yield old["w"]

    with pytest.raises(formats.StorageError, match="another process took over"):
        write_stream(
            memory_bucket / name, [describe(*each) for each in old.items()], overtaken(), overwrite=True
        )
    assert version_at(memory_bucket / name) == 2
    assert not [key for key in memory_bucket.keys() if key.startswith(".")]  # noqa: SIM118


def race(url, version, barrier, told):
    """Saves each of several steps and files at the same moment as another process."""
    manager = savedmodel.CheckpointManager(f"{url}/run")
    for number in range(1, 9):
        arrays = tensors(version, 17 if number > 6 else 1)
        for path, save in (
            (f"run/ckpt-{number}", lambda: manager.save(arrays, step=number).result()),  # noqa: B023
            (f"{number}.safetensors", lambda: formats.write(f"{url}/{number}.safetensors", arrays)),  # noqa: B023
        ):
            barrier.wait(60)
            try:
                save()
                told.put((path, version))
            except CheckpointExistsError:
                told.put((path, None))


def test_of_two_processes_one_wins_whole_and_the_other_is_told(server):
    context = multiprocessing.get_context("spawn")
    barrier, told = context.Barrier(2), context.Queue()
    writers = [context.Process(target=race, args=(server.url, each, barrier, told)) for each in (1, 2)]
    for writer in writers:
        writer.start()
    outcomes = [told.get(timeout=90) for _ in range(32)]
    for writer in writers:
        writer.join()
    winners = sorted((path, version) for path, version in outcomes if version)
    assert [path for path, _ in winners] == sorted({path for path, _ in outcomes})
    manager = savedmodel.CheckpointManager(server / "run")
    for path, version in winners:
        found = manager.load(step=int(path[-1])) if path.startswith("run") else read_all(server / path)
        assert {int(found["flag"][0]), found["w"].min(), found["w"].max()} == {version}
    assert not [name for name in names_in(server) if "/." in f"/{name}"]


@pytest.mark.parametrize("moment", [is_part, is_completion])
@pytest.mark.parametrize("name", ["m", "m.h5"])
def test_a_killed_save_leaves_nothing_local_and_the_next_goes_ahead(name, moment, server, tmp_path):
    program = f"import formats, numpy; formats.write({server / name!r}, {{'w': numpy.ones(5 << 19)}})"
    reached, killed = threading.Event(), threading.Event()

    def hold(request):
        if moment(request) and not killed.is_set():
            reached.set()
            killed.wait()
            return "reset"

    server.proxy.rule = hold
    with subprocess.Popen(
        [sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as child:
        has_reached = reached.wait(60)
        child.kill()  # in any case, or the `with` would wait for a child whose request is held
    killed.set()
    assert has_reached
    assert not os.listdir(tmp_path)
    with pytest.raises(formats.CheckpointNotFoundError):
        formats.open(server / name)
    server.proxy.requests.clear()
    formats.write(server / name, tensors(2))
    looks = [each for each in server.proxy.requests if each.method == "GET" and ".saving" in each.target]
    assert (version_at(server / name), len(looks)) == (2, 2)  # it does not wait
    assert not [name for name in names_in(server) if name.startswith(".")]


@pytest.mark.parametrize("fault", ["reset", "lost"])
@pytest.mark.parametrize("moment", [is_part, is_completion, lambda request: ".saving" in request.target])
def test_a_streamed_save_survives_a_cut_connection(moment, fault, server):
    server.proxy.rule = once(fault, moment)
    formats.write(server / "m.safetensors", tensors(1))
    assert (server.proxy.faults, names_in(server)) == ([fault], ["m.safetensors"])
    assert version_at(server / "m.safetensors") == 1


def test_a_part_that_stalls_starts_the_save_again(bucket):
    bucket.proxy.rule = once((400, b"<Code>RequestTimeout</Code>"), is_part)
    with savedmodel.CheckpointManager(bucket / "run") as manager:
        manager.save(tensors(1), step=1).result()
        assert (len(bucket.proxy.faults), manager.load()["w"].min()) == (1, 1)
