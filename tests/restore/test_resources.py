"""A restore keeps within the process's descriptors, and leaves nothing behind in the pool."""

import math
import mmap
import os
import re
import resource

import numpy as np
import pytest

import formats
import restore
from restore.engine.memory import address_of, ask_for_huge_pages
from restore.interface import Item, Options, Selection
from restore.runtime.pool import LOCAL_POOL
from tests import descriptors
from tests.arrays import assert_all_identical
from tests.restore.conftest import ARRAYS
from tests.restore.planning import planned
from tests.restore.waiting import drain_the_pool

PATIENCE = 60


@pytest.mark.parametrize("mmap", [False, True])
def test_more_shards_than_the_process_may_have_open(tmp_path, mmap):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = 128 + 8 * len(descriptors.open_files())
    arrays = {f"t{number}": np.full(64, number, "f4") for number in range(allowed + 10)}
    formats.write(tmp_path / "m", arrays, max_shard_bytes=256)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, limits[1]))
    try:
        assert_all_identical(restore.load(tmp_path / "m", mmap=mmap).result(PATIENCE), arrays)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_waiter_who_comes_as_the_last_read_ends_leaves_no_job_in_the_pool(prefix):
    running = planned(prefix, Selection(names=["a"]), Options())
    running.pause(math.inf)
    tensors, job = running.start(), running._job
    queue = job._queue

    class EndsMeanwhile:
        def __getattr__(self, name):
            return getattr(queue, name)

        def add(self, unit, urgent):
            running.pause(0)
            tensors.result(PATIENCE)

    job._queue = EndsMeanwhile()
    tensors["a"].prioritize()
    assert tensors.done() and job not in LOCAL_POOL._clients


def test_a_cancel_that_spares_a_lazy_tensor_leaves_no_job_in_the_pool(prefix):
    running = planned(prefix, [Item("a", "a"), Item("b", "b", lazy=True)], Options())
    running.pause(math.inf)
    spared = running.start()["b"]
    running.control().cancel(sparing=[spared])
    assert running._job not in LOCAL_POOL._clients
    running.pause(0)
    assert_all_identical({"b": spared.result(PATIENCE)}, {"b": ARRAYS["b"]})


def test_a_file_that_fails_to_close_loses_no_waiter(prefix, monkeypatch, caplog):
    monkeypatch.setattr(formats.Checkpoint, "close", lambda _: 1 / 0)
    assert_all_identical(restore.load(prefix).result(PATIENCE), ARRAYS)
    drain_the_pool()
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.hardware
@pytest.mark.skipif(not os.path.isdir("/sys/kernel/mm/transparent_hugepage"), reason="needs huge pages")
def test_huge_pages_are_asked_for_over_all_of_a_foreign_block_and_no_more():
    whole = np.frombuffer(mmap.mmap(-1, 8 << 20, flags=mmap.MAP_PRIVATE), np.uint8)
    ask_for_huge_pages(whole[mmap.PAGESIZE + 64 : -mmap.PAGESIZE - 64])
    start, end = address_of(whole) + mmap.PAGESIZE, address_of(whole) + whole.nbytes - mmap.PAGESIZE
    with open("/proc/self/smaps") as file:
        assert re.search(rf"(?m)^{start:08x}-{end:08x} .*\n(?:[A-Z].*\n)*VmFlags:.* hg", file.read())
