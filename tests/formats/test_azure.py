"""Azure's blob storage, against Azurite."""

import secrets

import numpy as np
import pytest

import formats
import savedmodel
from formats import storage
from tests import corpus
from tests.azurite import ACCOUNT, KEY, running_azurite
from tests.formats.samples import assert_same, read_all
from tests.formats.test_cloud import LARGE, SMALL, assert_holds
from tests.minio import point_at

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    with running_azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture
def container(azurite, monkeypatch):
    point_at("http://127.0.0.1:9", monkeypatch)
    for name, value in {"ACCOUNT_NAME": ACCOUNT, "ACCOUNT_KEY": KEY, "ENDPOINT": azurite.endpoint}.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    name = f"test-{secrets.token_hex(6)}"
    azurite.put(name, "restype", "container")
    return f"az://{name}"


@pytest.mark.parametrize("name", ["model", "m.safetensors", "m.h5", "m.npz", "a b/é%20#+[1]"])
def test_what_is_written_is_read_back_and_not_replaced_unasked(container, name):
    url, tensors = f"{container}/run/{name}", LARGE if name == "model" else SMALL
    formats.write(url, tensors)
    with pytest.raises(formats.CheckpointExistsError):
        formats.write(url, {"w": np.zeros(1)})
    assert_holds(storage.split(url)[0], tensors)


def test_a_blob_that_is_replaced_in_mid_restore_is_an_error(container):
    url, tensors = f"{container}/m.safetensors", {"w": np.zeros(1 << 17)}
    formats.write(url, tensors)
    with formats.open(url) as checkpoint, pytest.raises(formats.StorageError, match="been replaced"):
        formats.write(url, {"w": np.ones(1 << 17)}, overwrite=True)
        checkpoint.read("w", verify=False)


def test_a_digest_vouches_until_a_save_replaces_its_blob(container):
    formats.write(url := f"{container}/m.safetensors", SMALL)
    with storage.stage(sums := f"{container}/SHA256SUMS") as stage:
        storage.commit_bytes(stage, "SHA256SUMS", b"0" * 64 + b"  m.safetensors\n")
    with pytest.raises(formats.CorruptCheckpointError, match="SHA256SUMS"):
        read_all(url)
    formats.write(url, SMALL, overwrite=True)
    assert_holds(url, SMALL)
    assert storage.stat(sums) is None


def test_steps_are_kept_and_pruned(container):
    with savedmodel.CheckpointManager(f"{container}/run", keep=2) as manager:
        for step in (1, 2, 3):
            manager.save({"step": step}, step)
        assert (manager.load(), manager.steps) == ({"step": 3}, [2, 3])
    assert len(storage.list_directory(f"{container}/run")) == 5


def test_a_saved_model_is_saved_and_loaded(container):
    source = corpus.path("half-plus-two-tf2.14")
    with savedmodel.load(source) as model:
        savedmodel.save(model, f"{container}/1")
    savedmodel.load(f"{container}/1").close()
    assert_same(read_all(f"{container}/1"), read_all(source))


def test_each_refusal_names_its_cause(container, azurite, monkeypatch):
    url = f"{container}/m.npz"
    formats.write(url, SMALL)
    with pytest.raises(formats.CheckpointNotFoundError, match="nearest: 'm.npz'"):
        formats.open(f"{container}/n.npz")
    with pytest.raises(formats.CheckpointNotFoundError, match="the bucket does not exist"):
        formats.open("az://absent/m.npz")
    azurite.put(url.removeprefix("az://"), "comp", "tier", access_tier="Archive")
    with pytest.raises(formats.StorageError, match="409, BlobArchived.*archive tier"):
        formats.open(url)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "d3Jvbmc=")
    with pytest.raises(formats.StorageError, match="access is denied"):
        formats.open(url)


def test_a_connection_string_is_enough(container, azurite, monkeypatch):
    for name in ("ACCOUNT_NAME", "ACCOUNT_KEY", "ENDPOINT"):
        monkeypatch.delenv(f"AZURE_STORAGE_{name}")
    text = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={azurite.endpoint};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    formats.write(f"{container}/m.npz", SMALL)
    assert_holds(f"{container}/m.npz", SMALL)
