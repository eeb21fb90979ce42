"""A start at which the bucket is down."""

import asyncio
import contextlib
import hashlib
import shutil
import threading

import numpy as np
import pytest
import safetensors.numpy

import formats
import savedmodel
from formats.errors import StorageError
from savedmodel.cli import status
from savedmodel.service.config.models import read_models
from savedmodel.service.settings import ModelConfig, Requirement
from savedmodel.service.versions import manager as managing
from savedmodel.service.versions.last_live import LastLive, ModelDirectory
from savedmodel.service.versions.scanning import scan_model
from tests.savedmodel.service.drop_in.harness import ModelServer, config_text, entry
from tests.savedmodel.service.harness import PATIENCE, Line, Server, flip_bit, in_process, until


def table(step):
    return {"table": np.float32(np.arange(1 << 16) < step)}


@pytest.mark.heavy
def test_a_restart_without_the_bucket_serves_what_was_last_live(bucket, tmp_path, monkeypatch, capsys):
    def overview():
        with savedmodel.connect(server.socket) as client:
            return client.overview()

    def cached(model, number):
        until(lambda: server.logged("cached", model=model, version=number))

    monkeypatch.setenv("SAVEDMODEL_RETRY_SECONDS", "0.1")
    monkeypatch.setenv("SAVEDMODEL_CACHE_SIZE", "1000")  # so that eviction spares nothing that it reaches
    cache = "--cache", tmp_path / "cache"
    weights = safetensors.numpy.save({"w": np.ones(3)})
    bucket.put("plain/1/model.safetensors", weights)
    bucket.put("plain/SHA256SUMS", f"{hashlib.sha256(weights).hexdigest()}  1/model.safetensors\n".encode())
    formats.write(bucket / "removed/1/weights", table(1))
    savedmodel.save(Line(1), bucket / "line/1")
    with (
        Server(bucket.url, *cache) as server,
        savedmodel.CheckpointManager(bucket / "run", full_every=9) as run,
    ):
        for step in (1, 2, 3):
            run.save(table(step), step=step).result()
            cached("run", step)
        for model in ("line", "plain", "removed"):
            cached(model, 1)
        bucket.store.delete([each["path"] for each in bucket.store.list("removed").collect()])
        savedmodel.save(Line(2), bucket / "line/2")
        savedmodel.save(Line(np.nan), bucket / "line/3")
        cached("line", 2)
        until(lambda: "NaN" in server.failure("line", 3))
        until(lambda: len(LastLive(str(cache[1])).sources()) == 3)

    bucket.put("models.config", config_text(entry(bucket, "line")).encode())
    read_models(bucket / "models.config", str(cache[1]))

    bucket.proxy.rule = lambda request: 503
    with ModelServer(tmp_path, *cache, f"--model_config_file={bucket / 'models.config'}") as server:
        assert server.answer("line") == 2
    recovered = threading.Event()
    bucket.proxy.rule = lambda request: None if recovered.wait(2 * PATIENCE) else 503
    with Server(bucket.url, *cache) as server, savedmodel.connect(server.socket, timeout=PATIENCE) as client:
        until(lambda: server.request("/readyz").status == 200)
        models = overview()["models"]
        live = {name: each["default_version"] for name, each in models.items()}
        assert live == {"line": 2, "plain": 1, "run": 3}
        assert models["plain"]["versions"][0]["verified_by"][0].endswith("/plain/SHA256SUMS")
        np.testing.assert_equal(client.tensors("run").result(), table(3))
        status.command(server.socket)
        assert "line: until its bucket answers, what was last live comes from the" in capsys.readouterr().out

        recovered.set()
        assert "NaN" in server.failure("line", 3)
        assert (
            not overview()["models"]["line"]["from_cache"] and len(server.logged("live", model="line")) == 1
        )
        savedmodel.save(Line(4), bucket / "line/4")
        cached("line", 4)
        assert server.answer("line") == 4


def keep_newest(last_live, source):
    found = scan_model(ModelConfig(source.directory), ()).found
    last_live.keep(source, [found[max(found)]])


@pytest.mark.parametrize("fault", ["refused", "silent"])
async def test_a_start_at_a_bucket_that_lists_but_cannot_be_read(bucket, tmp_path, monkeypatch, fault):
    def spoil_reads(request):
        if "list-type" not in request.target and not recovered.wait(PATIENCE if fault == "silent" else 0):
            return 403

    for model in ("kept", "withdrawn"):
        for number in (1, 2):
            formats.write(bucket / f"{model}/{number}/weights", table(number))
        keep_newest(LastLive(str(tmp_path)), ModelDirectory(model, bucket / model))
    formats.write(bucket / "kept/3/weights", table(3))
    bucket.store.delete([each["path"] for each in bucket.store.list("withdrawn/2").collect()])
    if fault == "silent":  # its load would hold up readiness
        bucket.store.delete([each["path"] for each in bucket.store.list("withdrawn").collect()])
        monkeypatch.setattr(managing, "_STALL_SECONDS", 0.1)
    recovered, bucket.proxy.rule = threading.Event(), spoil_reads
    options = {"cache": str(tmp_path), "required": [Requirement.SAME_TENSORS]}  # which would need version 1
    async with asyncio.timeout(PATIENCE), in_process(bucket.url, **options) as (manager, poller, _):
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(recovered.set)
            assert {name: list(each.live) for name, each in manager.models.items() if each.live} == {
                "kept": [2]
            }
            np.testing.assert_equal(manager.models["kept"].default.servable.tensors.result(), table(2))
        await poller.rescan()
        while 3 not in manager.models["kept"].live:
            manager.retry()
            manager.reconsider()
            await manager.changed()


def test_a_delta_is_kept_with_its_bases_and_each_object_is_copied_once(memory_bucket, tmp_path):
    last_live, source = LastLive(str(tmp_path)), ModelDirectory("run", memory_bucket / "run")
    inodes = set()
    with savedmodel.CheckpointManager(source.directory, full_every=9) as run:
        for step in (1, 2, 4):
            run.save(table(step), step=step).result()
            keep_newest(last_live, source)
            inodes |= {path.stat().st_ino for path in tmp_path.rglob("*.data-*")}
    [found] = last_live.versions(source)
    found.check_copy()
    with formats.open(found.path) as checkpoint:
        assert checkpoint.format == "delta" and len(inodes) == 1
        assert checkpoint.read(next(name for name in checkpoint.tensors if "table" in name)).sum() == 4


def test_a_version_shares_the_caches_bytes_and_outlives_their_eviction(memory_bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("SAVEDMODEL_CACHE", str(tmp_path))
    last_live, source = LastLive(str(tmp_path)), ModelDirectory("m", memory_bucket / "m")
    memory_bucket.put("m/1/model.safetensors", safetensors.numpy.save({"w": np.ones(1 << 20)}))
    keep_newest(last_live, source)
    assert next(tmp_path.rglob("model.safetensors")).stat().st_nlink == 2
    shutil.rmtree(next(tmp_path.glob("objects-*")))
    last_live.versions(source)[0].check_copy()


def test_a_damaged_copy_is_refused_and_then_replaced(memory_bucket, tmp_path):
    last_live, source = LastLive(str(tmp_path)), ModelDirectory("m", memory_bucket / "m")
    memory_bucket.put("m/1/model.safetensors", safetensors.numpy.save(table(1)))
    keep_newest(last_live, source)
    flip_bit(next(tmp_path.rglob("model.safetensors")))
    with pytest.raises(StorageError, match="damaged"):
        last_live.versions(source)[0].check_copy()
    keep_newest(last_live, source)
    last_live.versions(source)[0].check_copy()


@pytest.mark.parametrize(("number", "left"), [(3, [2]), (1, [])])
def test_a_failed_copy_leaves_the_old_version_unless_that_was_withdrawn(
    memory_bucket, tmp_path, number, left
):
    last_live, source = LastLive(str(tmp_path)), ModelDirectory("m", memory_bucket / "m")
    memory_bucket.put("m/2/weights", b"old")
    keep_newest(last_live, source)
    memory_bucket.put(f"m/{number}/weights", b"loaded")
    found = scan_model(ModelConfig(source.directory), ()).found[number]
    memory_bucket.put(f"m/{number}/weights", b"replaced")
    with pytest.raises(StorageError, match="replaced"):
        last_live.keep(source, [found])
    assert [each.version.number for each in last_live.versions(source)] == left
