"""`hf://` URLs, through the real client: against a Hub on loopback, and once against the real one."""

import hashlib
import json
import re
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
from formats.storage import hub as hub_storage
from tests import corpus
from tests.formats import tool_files
from tests.formats.samples import assert_same, read_all
from tests.proxy import Proxy

URL = "hf://org/name"
TENSORS = {name: np.full(64, number, np.float32) for number, name in enumerate("ab")}


class Hub:
    """One repository, with the two kinds of answer that the client asks for."""

    def __init__(self):
        self.commits, self.refs, self.downloads = {}, {}, []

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
            files = [{"rfilename": name, "size": len(data)} for name, data in self.commits[commit].items()]
            return 200, json.dumps({"id": "org/name", "sha": commit, "siblings": files}).encode()
        if found := re.fullmatch(r"/org/name/resolve/(\w+)/(.+)", target):
            data = self.commits[found[1]][name := unquote(found[2])]
            headers = {"X-Repo-Commit": found[1], "ETag": hashlib.sha256(data).hexdigest()}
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
    for path in (URL, Path(URL), f"{URL}/", cache / "models--org--name"):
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


@pytest.mark.heavy
def test_a_real_model(cache):
    found = restore.load("hf://timm/resnet18.a1_in1k").result()
    [file] = cache.glob("*/snapshots/*/*")
    assert_same(found, safetensors.numpy.load_file(file))
