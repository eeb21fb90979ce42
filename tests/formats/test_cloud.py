"""Buckets, both in memory and on a real server."""

from pathlib import Path

import numpy as np
import pytest

import formats
import restore
from formats import storage
from formats.codecs.writer import Feed
from formats.errors import CheckpointExistsError, ChecksumError
from formats.storage.threads import map_concurrently
from formats.writing import write_saved_model

SMALL = {"w": np.arange(12, dtype=np.float32).reshape(3, 4), "step": np.array(7)}
LARGE = {"table": np.random.default_rng(0).integers(0, 1 << 31, (5000, 1000), np.int32), **SMALL}
SHARD = "model.data-00000-of-00001"


def assert_holds(path, expected):
    found = restore.load(path).result()
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def stage_directory(url, files, *, overwrite=False):
    write_saved_model(url, Feed.of([], []), files, overwrite=overwrite)


@pytest.mark.parametrize("name", ["model", "m.safetensors", "m.h5", "m.npz", "a b/é%20#+*[1]"])
def test_what_is_written_is_read_back(any_bucket, name):
    formats.write(any_bucket / f"run/{name}", LARGE)
    assert_holds(any_bucket / f"run/{name}", LARGE)
    with formats.open(storage.split(any_bucket / f"run/{name}")[0]) as checkpoint:
        np.testing.assert_array_equal(checkpoint.read("table"), LARGE["table"])
        np.testing.assert_array_equal(checkpoint.read("table", np.s_[7:9], verify=False), LARGE["table"][7:9])


def test_the_top_of_a_bucket_and_a_url_that_went_through_pathlib_open(any_bucket):
    formats.write(Path(any_bucket / "model"), SMALL)
    assert any_bucket.keys() == [SHARD, "model.index"]
    for path in (any_bucket.url, any_bucket / "", Path(any_bucket / "model"), any_bucket / "/./model.index"):
        assert_holds(path, SMALL)
    with pytest.raises(formats.UnsupportedError, match="Give a name inside it"):
        formats.write(any_bucket.url, SMALL)


def test_any_range_of_an_object_is_read(any_bucket):
    data = LARGE["table"].tobytes()
    any_bucket.put("data", data)
    file = storage.open_file(any_bucket / "data")
    for offset, length in [
        (0, 0),
        (5, 10),
        (262_000, 1000),
        (262_144, 1),
        (3, len(data) - 3),
        (len(data), 0),
    ]:
        assert storage.read_bytes(file, offset, length) == data[offset : offset + length]
    file.close()
    with pytest.raises(formats.StorageError, match="closed"):
        storage.read_bytes(file, 0, 1)


def test_listing(any_bucket):
    for key in ("run/a", "run/sub/b", "run/sub/deep/c", "runner"):
        any_bucket.put(key, key.encode())
    listed = storage.list_directory(any_bucket / "run")
    assert [entry[:3] for entry in listed] == [("a", False, 5), ("sub", True, 0)]
    assert listed[0] == storage.stat(any_bucket / "run/a")
    assert listed[0].version == storage.open_file(any_bucket / "run/a").version
    assert [entry.name for entry in storage.walk_bucket(any_bucket / "run")] == ["a", "sub/b", "sub/deep/c"]
    assert storage.stat(any_bucket / "run/sub").is_directory
    assert storage.stat(any_bucket / "ru") is None
    assert storage.list_directory(any_bucket / "run/a") == []
    storage.delete(any_bucket / "run/a")
    storage.delete(any_bucket / "run/a")
    assert "run/a" not in any_bucket.keys()  # noqa: SIM118


def test_a_missing_checkpoint_or_shard_is_named(any_bucket):
    formats.write(any_bucket / "model", SMALL)
    with pytest.raises(formats.CheckpointNotFoundError, match="nearest: 'model'"):
        formats.open(any_bucket / "modle")
    any_bucket.store.delete(SHARD)
    with pytest.raises(formats.CheckpointNotFoundError, match=f"{SHARD} is missing"):
        formats.open(any_bucket / "model")


def test_a_flipped_bit_is_caught(any_bucket):
    formats.write(any_bucket / "model", LARGE)
    data = bytearray(any_bucket.get(SHARD))
    data[10_000_000] ^= 1
    any_bucket.put(SHARD, data)
    tensors = restore.load(any_bucket / "model")
    assert isinstance(tensors["table"].exception(), ChecksumError)
    assert tensors["step"].result() == 7


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_a_change_in_mid_restore_is_an_error_even_unverified(any_bucket, change):
    url = any_bucket / "m.safetensors"
    formats.write(url, LARGE)
    with formats.open(url) as checkpoint:
        if change == "replaced":
            formats.write(url, LARGE | {"table": LARGE["table"] + 1}, overwrite=True)
        else:
            storage.delete(url)
        with pytest.raises(
            formats.StorageError, match=rf"m.safetensors.*read bytes [\d,]+ to .*been {change}"
        ):
            restore.load(checkpoint, verify=False)["table"].result()


def test_one_file_is_overwritten_only_on_request_and_several_never(any_bucket):
    newer = {"w": np.zeros(2)}
    for name in ("m.npz", "model"):
        formats.write(any_bucket / name, SMALL)
        with pytest.raises(CheckpointExistsError):
            formats.write(any_bucket / name, newer)
    formats.write(any_bucket / "m.npz", newer, overwrite=True)
    with pytest.raises(CheckpointExistsError, match="Save under a new name"):
        formats.write(any_bucket / "model", newer, overwrite=True)
    assert_holds(any_bucket / "m.npz", newer)
    assert_holds(any_bucket / "model", SMALL)


def test_leftovers_of_a_dead_writer_are_replaced(any_bucket):
    any_bucket.put(SHARD, b"half")
    any_bucket.put("model.data-00001-of-00002", b"half")
    formats.write(any_bucket / "model", SMALL)
    assert any_bucket.keys() == [SHARD, "model.index"]
    assert_holds(any_bucket / "model", SMALL)


def test_a_directory_replaces_leftovers_but_no_save_and_no_other_files(any_bucket):
    files = {"saved_model.pb": b"graph", "assets/v": b"new"}
    any_bucket.put("left/assets/v", b"old")
    stage_directory(any_bucket / "left", files)
    any_bucket.put("text/saved_model.pbtxt", b"graph")
    any_bucket.put("other/notes.txt", b"mine")
    before = any_bucket.keys()
    for name, overwrite in [("left", False), ("left", True), ("text", True), ("other", False)]:
        with pytest.raises(CheckpointExistsError):
            stage_directory(any_bucket / name, files | {"assets/v": b"newer"}, overwrite=overwrite)
    assert any_bucket.keys() == before
    assert any_bucket.get("left/assets/v") == b"new"


def test_opening_takes_few_requests_and_they_are_counted(any_bucket):
    formats.write(any_bucket / "m.safetensors", LARGE)
    formats.write(any_bucket / "model", LARGE)
    for name, gets in [("m.safetensors", 3), ("model", 4)]:  # one of them for a SHA256SUMS
        before = storage.request_counts()
        formats.open(any_bucket / name).close()
        assert storage.request_counts() == before | {"get": before["get"] + gets}


def test_concurrent_calls_keep_their_order_and_stop_after_a_failure():
    assert map_concurrently(str, range(100)) == list(map(str, range(100)))
    with pytest.raises(ZeroDivisionError):
        map_concurrently(lambda number: 1 / number, range(100))
