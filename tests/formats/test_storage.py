import os
import resource

import numpy as np
import pytest

import formats
import restore
from formats.storage import local
from tests.arrays import assert_all_identical, assert_identical
from tests.descriptors import open_files_below

ARRAYS = {f"w{number:03d}": np.full(8, number) for number in range(300)}


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) * 2 + 64, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_shards_than_the_process_may_hold_open(tmp_path, few_descriptors):
    count = resource.getrlimit(resource.RLIMIT_NOFILE)[0] + 1
    arrays = {f"w{number:05d}": np.full(8, number) for number in range(count)}
    formats.write(tmp_path / "model", arrays, max_shard_bytes=1)
    assert_all_identical(restore.load(tmp_path / "model").result(), arrays)
    with formats.open(tmp_path / "model") as checkpoint:
        last = tmp_path / f"model.data-{count - 1:05d}-of-{count:05d}"
        (tmp_path / "other").write_bytes(last.read_bytes())
        (tmp_path / "other").replace(last)
        with pytest.raises(formats.StorageError, match="changed"):
            checkpoint.read(max(arrays))


def test_an_open_checkpoint_outlives_an_overwrite(tmp_path):
    formats.write(tmp_path / "model", {"w": np.zeros(3)})
    with formats.open(tmp_path / "model") as checkpoint:
        formats.write(tmp_path / "model", {"w": np.ones(3)}, overwrite=True)
        assert_identical(checkpoint.read("w"), np.zeros(3))
    with pytest.raises(formats.StorageError, match="closed"):
        checkpoint.read("w")


def test_an_open_checkpoint_outlives_an_overwrite_up_to_half_of_the_descriptors(tmp_path, few_descriptors):
    count = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - len(local._open_descriptors) - 1
    arrays = {f"w{number}": np.full(8, number) for number in range(count)}
    formats.write(tmp_path / "model", arrays, max_shard_bytes=1)
    with formats.open(tmp_path / "model") as within, formats.open(tmp_path / "model") as beyond:
        formats.write(tmp_path / "model", {"new": 1}, overwrite=True)
        assert_all_identical({name: within.read(name) for name in arrays}, arrays)
        with pytest.raises(formats.StorageError, match="changed.*ulimit -n"):
            beyond.read(f"w{count - 1}")


def test_a_file_that_shrinks_is_an_exception(tmp_path):
    formats.write(tmp_path / "model", {"w": np.zeros(3)})
    with (
        formats.open(tmp_path / "model") as checkpoint,
        pytest.raises(formats.StorageError, match="ends at byte 5"),
    ):
        os.truncate(tmp_path / "model.data-00000-of-00001", 5)
        checkpoint.read("w")


def test_files_close_when_a_restore_ends_or_is_refused(tmp_path):
    formats.write(tmp_path / "model", ARRAYS)
    tensors = restore.load(tmp_path / "model")
    tensors.result()
    with pytest.raises(formats.TensorNotFoundError) as held_error:
        restore.load(tmp_path / "model", names=["absent"])
    assert held_error.value and not open_files_below(tmp_path)


def test_without_preadv(tmp_path, monkeypatch):
    arrays = {"w": np.arange(200_000)}
    formats.write(tmp_path / "model", arrays)
    monkeypatch.delattr(os, "preadv")
    assert_all_identical(restore.load(tmp_path / "model").result(), arrays)
