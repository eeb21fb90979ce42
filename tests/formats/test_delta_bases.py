"""No writer destroys the base of a delta that lies near it."""

import contextlib
import errno
import os

import pytest

import formats
from formats import storage
from tests.formats.test_delta_steps import save, table, version_at, versions


def write(path, version, **options):
    formats.write(path, {"w": table(version)}, **options)


def refused():
    return pytest.raises(formats.CheckpointExistsError, match=r"(?s)base of these deltas.*\.delta")


@pytest.mark.parametrize(
    ("base", "delta", "options"),
    [
        ("v1.safetensors", "v2.delta", {}),
        ("v1.npz", "v2/model.delta", {}),
        ("v1/model", "v2/model.delta", {}),
        ("v1/model.h5", "v2.delta", {}),
        ("v1", "v2/model.delta", {"format": "huggingface"}),
        ("v1/variables/variables", "v2/variables/variables.delta", {}),
    ],
)
def test_a_base_is_replaced_only_once_its_delta_is_gone(tmp_path, base, delta, options):
    write(tmp_path / base, 1, **options)
    write(tmp_path / delta, 2, base=tmp_path / base)
    write(tmp_path / "v1.other", 3, overwrite=True)
    with refused():
        write(tmp_path / base, 3, overwrite=True, **options)
    assert version_at(tmp_path / delta) == 2
    (tmp_path / delta).unlink()
    write(tmp_path / base, 3, overwrite=True, **options)


@pytest.mark.parametrize(("code", "version"), [(errno.EIO, 1), (errno.EACCES, 3)])
def test_a_delta_that_fails_to_open_stops_a_save_unless_it_is_forbidden(tmp_path, monkeypatch, code, version):
    write(tmp_path / "v1.npz", 1)
    write(tmp_path / "v2.delta", 2, base=tmp_path / "v1.npz")

    def fail_for_deltas(path, *args, real=os.open, **options):
        if os.fsdecode(path).endswith("v2.delta"):
            raise OSError(code, os.strerror(code))
        return real(path, *args, **options)

    monkeypatch.setattr(os, "open", fail_for_deltas)
    with contextlib.suppress(formats.StorageError):
        write(tmp_path / "v1.npz", 3, overwrite=True)
    assert version_at(tmp_path / "v1.npz") == version


def test_relative_paths_and_a_shard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    formats.write("v1", {"w": table(1), "b": table(1)}, format="huggingface", max_shard_bytes=20_000)
    write("v2/model.delta", 2, base="v1")
    monkeypatch.chdir("v1")
    with refused():
        write("model-00001-of-00002.safetensors", 3, overwrite=True)


@pytest.mark.parametrize("name", ["2/variables/variables", "2/variables/variables.delta"])
def test_a_delta_that_is_a_base_may_only_be_made_whole(tmp_path, name):
    write(tmp_path / "1.npz", 1)
    write(tmp_path / "2/variables/variables.delta", 2, base=tmp_path / "1.npz")
    write(tmp_path / "3.delta", 3, base=tmp_path / "2/variables/variables")
    options = {"format": "safetensors", "overwrite": True} if name.endswith(".delta") else {}
    with refused():
        write(tmp_path / name, 9, **options)
    write(tmp_path / name, 2, **options)
    (tmp_path / "1.npz").unlink()
    assert version_at(tmp_path / "3.delta") == 3


def test_a_step_stays_while_another_delta_needs_it(tmp_path):
    run = tmp_path / "run"
    save(run, 1, 2, full_every=2)
    write(tmp_path / "tuned/model.delta", 9, base=run)
    save(run, 3, 4, keep=1)
    with refused():
        save(run, 2, version=7, overwrite=True)
    assert (version_at(tmp_path / "tuned"), versions(run)) == (9, {1: 1, 2: 2, 4: 4})
    (tmp_path / "tuned/model.delta").unlink()
    save(run, 5, keep=1)
    assert versions(run) == {5: 5}


def test_making_a_base_whole_in_a_bucket_needs_no_temporary_file(memory_bucket, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    write(memory_bucket / "v1.safetensors", 1)
    write(memory_bucket / "v2.delta", 2, base=memory_bucket / "v1.safetensors")
    write(memory_bucket / "v3.delta", 3, base=memory_bucket / "v2.delta")
    with refused():
        write(memory_bucket / "v2.delta", 4, format="safetensors", overwrite=True)
    write(memory_bucket / "v2.delta", 2, format="safetensors", overwrite=True)
    assert version_at(memory_bucket / "v3.delta") == 3


def test_a_bucket_is_listed_once_however_many_directories_it_has(any_bucket):
    for version in range(20):
        write(any_bucket / f"{version}/model.npz", version)
    write(any_bucket / "20/model.delta", 20, base=any_bucket / "7/model.npz")
    before = sum(storage.request_counts().values())
    with refused():
        write(any_bucket / "7/model.npz", 1, overwrite=True)
    assert sum(storage.request_counts().values()) - before < 20
    assert version_at(any_bucket / "20") == 20
