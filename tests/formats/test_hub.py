"""`hf://` URLs, through the real client: against a Hub on loopback, and once against the real one."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub.constants
import huggingface_hub.hf_api
import numpy as np
import pytest
import safetensors.numpy

import formats
import restore
import savedmodel
from formats.errors import ChecksumError
from formats.storage import download_process, downloads
from formats.storage import hub as hub_storage
from tests import corpus
from tests.formats import tool_files
from tests.formats.samples import assert_same, read_all
from tests.proxy import Proxy

URL = "hf://org/name"
TENSORS = {name: np.full(64, number, np.float32) for number, name in enumerate("ab")}


def git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Hub:
    """One repository, with the two kinds of answer that the client asks for."""

    def __init__(self):
        self.commits, self.refs, self.downloads = {}, {}, []

    def describe(self, name, data):
        """Like a mirror, it lists only the names of some files."""
        if name.startswith(("t1", "vae")):
            return {"rfilename": name}
        large = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
        lfs = large if name.endswith(".safetensors") else None
        return {"rfilename": name, "size": len(data), "blobId": git_id(data), "lfs": lfs}

    def deliver(self, name, data):
        """Tests replace this, to delay or to damage a download."""
        return data

    def push(self, directory, ref="main"):
        files = [path for path in directory.rglob("*") if path.is_file()]
        commit = self.refs[ref] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}
        return commit

    def answer(self, request):
        target = request.target.partition("?")[0]
        if found := re.fullmatch(r"/api/models/org/name(?:/revision/(.+))?", target):
            revision = unquote(found[1] or "main")
            if (commit := self.refs.get(revision, revision)) not in self.commits:
                return 404, b"", {"X-Error-Code": "RevisionNotFound"}
            files = [self.describe(name, data) for name, data in self.commits[commit].items()]
            return 200, json.dumps({"id": "org/name", "sha": commit, "siblings": files}).encode()
        if found := re.fullmatch(r"/org/name/resolve/(\w+)/(.+)", target):
            commit = self.refs.get(found[1], found[1])
            data = self.commits[commit][name := unquote(found[2])]
            tag = git_id(data) if name.endswith(".json") else hashlib.sha256(data).hexdigest()
            headers = {"X-Repo-Commit": commit, "ETag": tag}
            if wanted := request.range:
                return 206, data[wanted.start : wanted.stop], headers
            if request.method == "GET":
                self.downloads.append(name)
                data = self.deliver(name, data)
            return 200, data, headers
        return 404, b"", {"X-Error-Code": "RepoNotFound"}


def forget_listings():
    """As a new process has none."""
    hub_storage._listings.clear()
    hub_storage._outages.clear()


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(directory))
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", tmp_path_factory.mktemp("assets"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory / "user"))
    forget_listings()
    return directory


@pytest.fixture
def hub(cache, monkeypatch):
    with Proxy() as server:
        served = Hub()
        served.server, server.rule = server, served.answer
        settings = {
            "ENDPOINT": server.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.endpoint)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield served


def test_only_the_weights_that_the_folder_means_are_downloaded_and_only_once(hub, cache, tmp_path):
    formats.write(tmp_path / "m", TENSORS, format="huggingface", max_shard_bytes=256)
    wanted = sorted(path.name for path in (tmp_path / "m").iterdir())
    for name in ("pytorch_model.bin", "tf_model.h5", "model.fp16.safetensors", "README.md"):
        (tmp_path / "m" / name).write_text("never read")
    hub.push(tmp_path / "m")
    for path in (URL, Path(URL), f"{URL}/", "hf://models/org/name", cache / "models--org--name"):
        assert_same(restore.load(path).result(), TENSORS)
    assert len(wanted) == 3 and sorted(hub.downloads) == wanted


@pytest.mark.parametrize("names", [["zip.pt"], ["external.onnx", "external.onnx.data"]])
def test_a_file_under_any_name_is_chosen_without_downloading_its_neighbours(hub, names, tmp_path):
    (tmp_path / "sub").mkdir()
    for name in names:
        (tmp_path / "sub" / name).write_bytes((tool_files.DIRECTORY / name).read_bytes())
    for name in ("training_args.bin", "optimizer.pt", "video.mp4"):
        (tmp_path / "sub" / name).write_text("never read")
    hub.push(tmp_path)
    assert_same(read_all(f"{URL}/sub"), read_all(tool_files.DIRECTORY / names[0]))
    assert sorted(hub.downloads) == [f"sub/{name}" for name in names]


def test_each_way_to_name_a_revision(hub, tmp_path):
    commits = []
    for number, ref in enumerate(["v1", "refs/pr/7", "team/branch", "main"]):
        formats.write(tmp_path / "m.npz", {"w": number}, overwrite=True)
        commits.append(hub.push(tmp_path, ref))
    tails = ["@v1", "@refs/pr/7/m.npz", "@team%2Fbranch", "/m.npz", f"@{commits[1]}"]
    assert [read_all(URL + tail)["w"] for tail in tails] == [0, 1, 2, 3, 1]


def test_a_push_during_an_open_cannot_mix_two_commits(hub, tmp_path):
    def push(number):
        tensors = dict.fromkeys("ab", np.full(64, number))
        formats.write(tmp_path / "m", tensors, format="huggingface", max_shard_bytes=512, overwrite=True)
        hub.push(tmp_path / "m")

    def answer(request):
        if "index.json" in request.target:
            push(2)
        return hub.answer(request)

    push(1)
    hub.server.rule = answer
    assert [array[0] for array in read_all(URL).values()] == [1, 1]


def test_what_is_cached_opens_offline(hub, tmp_path, monkeypatch):
    formats.write(tmp_path / "model.safetensors", TENSORS)
    hub.push(tmp_path)
    read_all(URL)
    forget_listings()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.server.requests.clear()
    assert_same(read_all(URL), TENSORS)
    with pytest.raises(formats.StorageError, match="HF_HUB_OFFLINE forbids"):
        formats.open(f"{URL}@v2")
    assert not hub.server.requests


def test_a_saved_model_loads(hub):
    hub.push(corpus.path("half-plus-two-tf2.14"))
    with savedmodel.load(URL) as model:
        assert model.signatures["serving_default"](x=np.float32([2]))["y"] == 3


def test_each_refusal_names_its_cause(hub, tmp_path):
    formats.write(tmp_path / "model.safetensors", TENSORS)
    hub.push(tmp_path)
    for url, words in [
        ("hf://org/other", "no such model"),
        (f"{URL}@v9", "no such branch"),
        (f"{URL}/model.safetensor", "nearest: 'model.safetensors'"),
        ("hf://name", "hf://ORG/NAME"),
        (f"{URL}/../other", "hf://ORG/NAME"),
    ]:
        with pytest.raises(formats.CheckpointError, match=words):
            formats.open(url)
    with pytest.raises(formats.UnsupportedError, match="only read"):
        formats.write(f"{URL}/m.npz", TENSORS)
    gated = 401, b"", {"X-Error-Code": "GatedRepo"}
    hub.server.rule = lambda request: gated if "/resolve/" in request.target else hub.answer(request)
    with pytest.raises(formats.StorageError, match="gated.*HF_TOKEN"):
        formats.open(URL)


def push_shards(hub, directory, count=2, size=20_000):
    """A tensor in each shard, which has no checksums of its own."""
    tensors = {f"t{number}": np.full(size, number, np.float32) for number in range(count)}
    for name, array in tensors.items():
        safetensors.numpy.save_file({name: array}, directory / f"{name}.safetensors")
    places = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(places))
    hub.push(directory)
    return tensors


def until(condition):
    """For what another process, or a download, gives no sign of."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def damaged(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def test_a_load_returns_with_the_index_and_the_awaited_shard_goes_first(hub, tmp_path):
    tensors, gate = push_shards(hub, tmp_path, 6), threading.Event()
    hub.deliver = lambda name, data: (name.startswith(("t5", "model")) or gate.wait(30)) and data
    loading = restore.load(URL)
    try:
        np.testing.assert_array_equal(loading["t5"].result(20), tensors["t5"])
        until(lambda: len(hub.downloads) == 6)
        assert "t4.safetensors" not in hub.downloads and loading.progress.tensors_done == 1
    finally:
        gate.set()
    assert_same(loading.result(), tensors)


def test_any_file_is_fetched_into_its_snapshot(hub, cache, tmp_path):
    push_shards(hub, tmp_path)
    for name in ("model.safetensors.index.json", "t1.safetensors"):
        path = Path(hub_storage.fetch(f"{URL}/{name}"))
        assert path.parent.name == hub.refs["main"] and path.read_bytes() == (tmp_path / name).read_bytes()


def test_only_the_shards_that_are_read_are_downloaded(hub, tmp_path):
    push_shards(hub, tmp_path)
    with formats.open(URL) as checkpoint:
        assert checkpoint.vouched_by == ["the Hub's SHA-256"] and checkpoint.tensors["t0"].checksummed
        assert checkpoint.read("t1")[-1] == 1
    assert hub.downloads == ["model.safetensors.index.json", "t1.safetensors"]


def test_a_bad_download_is_fetched_again_or_refused_and_never_kept(hub, cache, tmp_path):
    tensors = push_shards(hub, tmp_path)
    hub.deliver = lambda name, data: (
        damaged(data) if name[:2] == "t1" or hub.downloads.count(name) < 2 else data
    )
    loading = restore.load(URL, verify=False)
    np.testing.assert_array_equal(loading["t0"].result(), tensors["t0"])
    with pytest.raises(ChecksumError, match="not kept"):
        loading["t1"].result()
    blobs = list(cache.glob("*/blobs/*"))
    contents = {x.name: x.read_bytes() for x in blobs}
    assert len(blobs) == 2
    assert all(name in (hashlib.sha256(x).hexdigest(), git_id(x)) for name, x in contents.items())


def test_a_bad_download_of_a_small_file_is_fetched_again_or_refused_and_never_kept(hub, cache, tmp_path):
    formats.write(tmp_path / "m", TENSORS, format="huggingface", max_shard_bytes=256)
    hub.push(tmp_path / "m")
    hub.deliver = lambda name, data: data.replace(b"total", b"tutal") if len(hub.downloads) <= 3 else data
    with pytest.raises(ChecksumError, match="index.json.*not kept"):
        restore.load(URL)
    assert not list(cache.glob("*/blobs/*"))
    assert_same(restore.load(URL).result(), TENSORS)
    assert hub.downloads.count("model.safetensors.index.json") == 4


@pytest.mark.parametrize("bad_downloads", [1, 2])
def test_of_a_mirror_that_lists_no_ids_a_small_file_is_right_or_came_twice(hub, tmp_path, bad_downloads):
    (tmp_path / "config.json").write_text("[1]")
    hub.push(tmp_path)
    hub.describe = lambda name, data: {"rfilename": name}
    hub.deliver = lambda name, data: b"[2]" if len(hub.downloads) <= bad_downloads else data
    assert Path(hub_storage.fetch(f"{URL}/config.json")).read_text() == f"[{bad_downloads}]"
    assert len(hub.downloads) == 2


def test_a_push_that_changes_no_weights_leaves_the_model_cached(hub, tmp_path, monkeypatch):
    formats.write(tmp_path / "m" / "sub", TENSORS, format="huggingface", max_shard_bytes=256)
    hub.push(tmp_path / "m")
    restore.load(f"{URL}/sub").result()
    (tmp_path / "m" / "README.md").write_text("new")
    hub.push(tmp_path / "m")
    hub.server.rule = lambda request: hub.answer(request) if request.target.startswith("/api/") else 429
    for is_offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
        forget_listings()
        assert_same(restore.load(f"{URL}/sub").result(), TENSORS)


def test_damage_in_the_cache_is_caught_by_url_and_by_path(hub, cache, tmp_path):
    tensors = push_shards(hub, tmp_path)
    restore.load(URL).result()
    [link] = cache.glob("*/snapshots/*/t1.safetensors")
    link.write_bytes(damaged(link.read_bytes()))
    for is_recorded in (True, False):
        for path in (link.parent, link.resolve(), URL):
            with pytest.raises(ChecksumError, match="Hub"):
                restore.load(path).result()
        shutil.rmtree(cache / "user", ignore_errors=not is_recorded)
    assert_same(restore.load(URL).result(), tensors)


def test_a_blob_that_links_into_a_store_of_other_hashes_is_good(hub, cache, tmp_path):
    tensors = push_shards(hub, tmp_path)
    read_all(URL)
    [link] = cache.glob("*/snapshots/*/t1.safetensors")
    (cache / "blobs").mkdir(exist_ok=True)
    (blob := link.resolve()).symlink_to(blob.rename(cache / "blobs" / ("f" * 64)))
    assert_same(read_all(link.parent), tensors)
    assert_same(read_all(blob.resolve()), {"t1": tensors["t1"]})


@pytest.mark.parametrize("fault", [429, 503, "reset", "stall"])
def test_in_an_outage_a_cached_model_opens_and_nothing_in_its_place(hub, fault, tmp_path, monkeypatch):
    for name in ("model", "vae"):
        formats.write(tmp_path / f"{name}.safetensors", {name: 1})
    hub.push(tmp_path, "v1")
    formats.write(tmp_path / "model.safetensors", {"model": 2}, overwrite=True)
    hub.push(tmp_path)
    read_all(f"{URL}@v1"), read_all(f"{URL}/vae.safetensors")
    monkeypatch.setattr(hub_storage, "_SECONDS_IF_CACHED", 0.1)
    gate = threading.Event()
    hub.server.rule = lambda request: (gate.wait(30) and "reset") if fault == "stall" else fault
    for _ in ("with the listings that were kept", "as if another tool had filled the cache"):
        forget_listings()
        assert list(read_all(f"{URL}@v1")) == ["model"] and list(read_all(f"{URL}/vae.safetensors")) == [
            "vae"
        ]
        with pytest.raises(hub_storage.HubUnreachableError):
            formats.open(URL)
        shutil.rmtree(huggingface_hub.constants.HF_ASSETS_CACHE)
    gate.set()


def test_offline_a_cached_index_opens_only_if_the_single_file_is_known_to_be_absent(
    hub, tmp_path, monkeypatch
):
    tensors = push_shards(hub, tmp_path)
    for path in tmp_path.iterdir():
        huggingface_hub.hf_hub_download("org/name", path.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(hub_storage.HubUnreachableError):
        formats.open(URL)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    hub.server.rule = lambda _: (
        404,
        b"",
        {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.refs["main"]},
    )
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):  # as Transformers asks first
        huggingface_hub.hf_hub_download("org/name", "model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same(read_all(URL), tensors)


@pytest.fixture
def large(hub, tmp_path):
    """Gives a model whose download stops half way, until `hub.resume` is set, and is then cut."""
    tensors, hub.resume = push_shards(hub, tmp_path, 1, size=8 << 20), threading.Event()
    data = (tmp_path / "t0.safetensors").read_bytes()

    class Cdn(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first = int(self.headers.get("Range", "bytes=0-")[6:-1])
            self.send_response(206 if first else 200)
            self.send_header("Content-Length", str(len(data) - first))
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(data[first:] if hub.resume.is_set() else data[: len(data) // 2])
            hub.resume.wait(30)

    def answer(request):
        if request.method == "GET" and "t0.safetensors" in request.target and not request.range:
            return 302, b"", {"Location": f"http://127.0.0.1:{cdn.server_port}/"}
        return hub.answer(request)

    hub.server.rule = answer
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Cdn) as cdn:
        threading.Thread(target=cdn.serve_forever, args=(0.01,), daemon=True).start()
        yield tensors
        hub.resume.set()
        cdn.shutdown()


@pytest.mark.heavy
@pytest.mark.parametrize("is_client_custom", [False, True])
def test_a_download_is_counted_and_hashed_as_it_comes_and_outlives_a_cut(
    hub, large, is_client_custom, monkeypatch
):
    if is_client_custom:
        default = huggingface_hub.utils._http.default_client_factory
        monkeypatch.setattr(huggingface_hub.utils._http, "_GLOBAL_CLIENT_FACTORY", lambda: default())
    here, download_here = [], download_process.download_here
    monkeypatch.setattr(download_process, "download_here", lambda *x: here.append(x[1]) or download_here(*x))
    with formats.open(URL) as checkpoint:
        loading = restore.load(checkpoint)
        until(lambda: checkpoint.index.files[0].hashed_bytes)
        assert 0 < loading.progress.bytes_done < loading.progress.bytes_total and not loading["t0"].done()
        hub.resume.set()
        assert_same(loading.result(), large)
    assert any(request["filename"] == "t0.safetensors" for request in here) == is_client_custom


@pytest.mark.heavy
def test_a_download_outlives_the_download_process(hub, large, monkeypatch):
    children, popen = [], subprocess.Popen
    monkeypatch.setattr(download_process, "_process", download_process._Process())
    monkeypatch.setattr(subprocess, "Popen", lambda *x, **y: children.append(popen(*x, **y)) or children[-1])
    loading = restore.load(URL)
    until(lambda: loading.progress.bytes_done)
    children[0].kill()
    hub.resume.set()
    assert_same(loading.result(), large)


@pytest.mark.heavy
def test_a_killed_command_has_logged_its_download_and_leaves_no_bad_file(hub, large, cache, monkeypatch):
    settings = {
        "HF_ENDPOINT": hub.server.endpoint,
        "HF_HUB_CACHE": str(cache),
        "HF_HOME": str(cache / "home"),
    }
    command = [sys.executable, "-m", "savedmodel", "restore", URL]
    with subprocess.Popen(command, env=os.environ | settings, stderr=subprocess.PIPE, text=True) as child:
        until(lambda: any(each.stat().st_size > 1 << 20 for each in cache.glob("*/blobs/*")))
        child.kill()
        assert "downloading t0.safetensors: 0 B of 32.0 MiB" in child.stderr.read()
    monkeypatch.setattr(downloads, "_DEAD_SECONDS", 0)
    with formats.open(URL) as checkpoint:
        loading = restore.load(checkpoint)
        until(lambda: checkpoint.index.files[0].hashed_bytes)
        hub.resume.set()
        assert_same(loading.result(), large)
    assert not list(cache.glob("*/blobs/*.incomplete"))


@pytest.mark.heavy
def test_a_real_model(cache):
    found = restore.load("hf://timm/resnet18.a1_in1k").result()
    [file] = cache.glob("*/snapshots/*/*")
    assert_same(found, safetensors.numpy.load_file(file))
