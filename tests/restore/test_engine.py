import asyncio
import dataclasses
import gc
import json
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import formats
import restore
from formats.storage.local import LocalFile
from restore.engine.memory import Allotment, Arena
from restore.interface import Item, Options, Trace
from restore.runtime.pool import LOCAL_POOL
from restore.runtime.threads import holds_lock, log
from tests.arrays import assert_all_identical, assert_identical, random_array
from tests.formats.handmade import flip_bit
from tests.restore.conftest import ARRAYS
from tests.restore.planning import planned
from tests.restore.waiting import drain_the_callbacks, drain_the_pool

HALF_MIB = 512 << 10


@pytest.fixture
def large(tmp_path):
    """Tensors that each take one read of their own, stored against the order of their names."""
    formats.write(tmp_path / "large", {name: np.zeros(HALF_MIB, np.uint8) for name in "edcba"})
    return tmp_path / "large"


async def test_a_reader_waits_only_for_its_own_tensor(source):
    tensors = await restore.load_async(source)
    source.release("c")
    assert_identical(await tensors["c"], ARRAYS["c"])
    assert [future.done() for future in tensors.values()] == [False, False, True, False]
    assert not tensors.done() and tensors.progress == (24, 96, 1, 4)


async def test_a_reader_overtakes_the_queue_and_the_rest_go_in_file_order(large, disk):
    tensors = restore.load(large, workers=1)
    disk.entered.get()
    with pytest.raises(TimeoutError):
        tensors["b"].result(timeout=0)
    disk.gate.set()
    await tensors
    assert [offset // HALF_MIB for offset, _ in disk.reads] == [0, 3, 1, 2, 4]


async def test_waiters_keep_their_order_across_a_release(source):
    tensors = restore.load(source, workers=1)
    readers = [asyncio.ensure_future(tensors[name]) for name in "dc"]
    await source.waiting("c")
    source.release()
    await asyncio.gather(*readers, tensors)
    assert source.reads == ["d", "c", "a", "b"]


async def test_two_loops_and_plain_threads_on_one_future(source):
    future, started = restore.load(source)["a"], threading.Barrier(5)

    async def wait():
        return await future

    def read(how):
        started.wait()
        return how()

    with ThreadPoolExecutor(4) as threads:
        others = threads.map(read, [future.result, lambda: asyncio.run(wait())] * 2)
        started.wait()
        mine = asyncio.ensure_future(future)
        await source.waiting("a")
        source.release()
        array = await mine
        assert all(other is array for other in others)


async def test_a_cancelled_or_timed_out_waiter_leaves_the_read_running(source):
    tensors = restore.load(source)
    impatient = asyncio.ensure_future(tensors["a"])
    await source.waiting("a")
    impatient.cancel()
    await asyncio.wait([impatient])
    for wait in (tensors["a"].result, tensors["a"].exception, tensors.result):
        with pytest.raises(TimeoutError):
            wait(timeout=0)
    source.release("a")
    assert_identical(await tensors["a"], ARRAYS["a"])
    assert source.reads == ["a"]


def test_a_waiter_whose_loop_has_closed_harms_nobody(source):
    future, loop = restore.load(source)["a"], asyncio.new_event_loop()
    waiter = future.__await__()
    loop.call_soon(next, waiter)
    loop.run_until_complete(source.waiting("a"))
    loop.close()
    source.release()
    assert_identical(future.result(), ARRAYS["a"])


async def test_cancelling_fails_what_is_pending_and_keeps_the_rest(source):
    async with await restore.load_async(source) as tensors:
        source.release("a")
        await tensors["a"]
        reader = asyncio.ensure_future(tensors["b"])
        await source.waiting("b")
    with pytest.raises(restore.RestoreCancelledError) as caught:
        await reader
    assert not isinstance(caught.value, asyncio.CancelledError)
    assert tensors.done() and isinstance(tensors.exception(), restore.RestoreCancelledError)
    source.release()
    assert_identical(await tensors["a"], ARRAYS["a"])
    assert source.reads == ["a"]


async def test_dropping_tensors_does_not_cancel(source):
    future = restore.load(source)["b"]
    gc.collect()
    source.release()
    assert_identical(await future, ARRAYS["b"])


async def test_bad_tensors_fail_alone_and_are_listed_together(source):
    tensors, fault = restore.load(source), OSError("gone")
    source.fail("a", fault)
    source.corrupt("b")
    source.release()
    with pytest.raises(restore.CheckpointError, match=r"(?s)2 of 4.*'a'.*gone.*'b'.*checksum"):
        await tensors
    assert (
        isinstance(tensors["a"].exception(), restore.StorageError)
        and tensors["a"].exception().__cause__ is fault
    )
    assert isinstance(tensors["b"].exception(), restore.CorruptCheckpointError)
    assert_identical(await tensors["c"], ARRAYS["c"])


def test_neighbours_share_one_read_and_still_fail_alone(prefix, disk):
    disk.gate.set()
    flip_bit(prefix, "b")
    tensors = restore.load(prefix)
    assert [name for name, future in tensors.items() if future.exception()] == ["b"]
    assert len(disk.reads) == 1


def test_a_bad_sector_fails_only_the_neighbour_on_it(prefix, monkeypatch):
    read_into = LocalFile.read_into

    def faulty(file, buffer, offset):
        if ".data-" in file.path and offset <= 70 < offset + len(buffer):
            raise formats.StorageError("input/output error")
        read_into(file, buffer, offset)

    monkeypatch.setattr(LocalFile, "read_into", faulty)
    tensors = restore.load(prefix)
    assert [name for name, future in tensors.items() if future.exception()] == ["b"]
    assert_identical(tensors["c"].result(), ARRAYS["c"])


def test_a_large_tensor_is_split_among_workers_and_still_checked(tmp_path, disk):
    array = random_array("int32", (2_500_000,))
    formats.write(tmp_path / "model", {"w": array})
    tensors = restore.load(tmp_path / "model", workers=2)
    assert {disk.entered.get(timeout=60), disk.entered.get(timeout=60)} == {0, 4 << 20}
    disk.gate.set()
    assert_identical(tensors["w"].result(), array)
    flip_bit(tmp_path / "model", "w", 5 << 20)
    assert isinstance(restore.load(tmp_path / "model").exception(), restore.CorruptCheckpointError)


@pytest.mark.parametrize(("dtype", "largest"), [("f4", 4 << 20), ("f8", 2 << 20)])
def test_a_cast_reads_in_smaller_chunks_than_a_copy(tmp_path, disk, dtype, largest):
    array = np.arange(3_500_000, dtype=np.float32)
    formats.write(tmp_path / "model", {"w": array})
    disk.gate.set()
    assert_identical(restore.load(tmp_path / "model", dtype=dtype)["w"].result(), array.astype(dtype))
    assert max(length for _, length in disk.reads) == largest


def test_workers_caps_a_restores_share_of_the_pool(large, disk, tmp_path):
    restore.load(large, workers=1)
    disk.entered.get()
    formats.write(tmp_path / "other.safetensors", ARRAYS)
    assert_all_identical(restore.load(tmp_path / "other.safetensors").result(timeout=60), ARRAYS)
    assert len(disk.reads) == 1


def test_a_rate_cap_puts_no_worker_to_sleep(large, prefix):
    slow = [restore.load(large, max_bytes_per_second=1) for _ in range(4 * LOCAL_POOL.default_size)]
    assert_all_identical(restore.load(prefix).result(timeout=60), ARRAYS)
    for tensors in slow:
        with tensors:
            assert tensors.progress.bytes_done <= 4096
    assert restore.load(large, max_bytes_per_second=1e8).exception(timeout=60) is None


async def test_a_callback_may_wait_on_another_tensor(source):
    tensors, seen = restore.load(source), queue.SimpleQueue()
    tensors["a"].add_done_callback(
        lambda _: seen.put((threading.current_thread().name, tensors["b"].result()))
    )
    source.release("a")
    await source.waiting("b")
    source.release("c")
    assert_identical(await tensors["c"], ARRAYS["c"])  # while the callback thread is stuck
    source.release("b")
    thread, array = seen.get(timeout=60)
    assert thread == "restore-callbacks"
    assert_identical(array, ARRAYS["b"])


def test_a_callback_that_raises_is_logged_and_later_ones_run(prefix, caplog):
    future, seen = restore.load(prefix)["a"], queue.SimpleQueue()
    future.result()
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(seen.put)
    assert seen.get(timeout=60) is future
    assert "ZeroDivisionError" in caplog.text


async def test_as_completed_yields_in_order_of_arrival_then_raises(source):
    tensors = restore.load(source)
    arrivals = tensors.as_completed()
    source.corrupt("a")
    for name in "dbc":
        source.release(name)
        assert (await anext(arrivals))[0] == name
    with pytest.raises(restore.CorruptCheckpointError):
        await anext(arrivals)
    names = []
    with pytest.raises(restore.CorruptCheckpointError):
        names.extend(name for name, _ in tensors.as_completed())
    assert names == ["d", "b", "c"]


def test_a_lazy_tensor_is_read_on_its_first_wait(source):
    source.release()
    tensors = planned(source, [Item("a", "a", lazy=True), Item("b", "b")], Options()).start()
    tensors["b"].result()
    assert source.reads == ["b"] and not tensors["a"].done()
    assert_identical(tensors["a"].result(), ARRAYS["a"])


@pytest.mark.parametrize("retrieve", [False, True])
def test_only_a_failure_that_nobody_retrieves_is_logged(source, caplog, retrieve):
    tensors = restore.load(source)
    source.corrupt("a")
    source.release()
    drain_the_pool()
    while not tensors.done():
        drain_the_pool()
    if retrieve:
        tensors["a"].exception()
    del tensors
    gc.collect()
    assert ("tensor 'a'" in caplog.text) != retrieve


@pytest.mark.parametrize("awaited", [False, True])
async def test_a_held_exception_keeps_no_buffer(large, awaited, monkeypatch):
    blocks, allocate = [], Arena.block

    def watched(*args):
        block = allocate(*args)
        blocks.append(weakref.ref(block))
        return block

    monkeypatch.setattr(Arena, "block", watched)
    flip_bit(large, "c")
    with pytest.raises(restore.CorruptCheckpointError) as held:
        await restore.load(large) if awaited else restore.load(large).result()
    drain_the_pool()
    assert held.value and [block() for block in blocks] == [None] * 5


def test_an_allotment_gives_separate_blocks_even_past_its_estimate():
    allotment = Allotment([100_001, 5, 70_000])
    sizes = [100_001, 5, 0, 70_000, 70_000]
    blocks = [allotment(size) for size in sizes]
    for number, block in enumerate(blocks):
        block[:] = number
    assert blocks[0].base.obj is blocks[3].base.obj is not blocks[4].base.obj
    blocks[0], sizes[0] = blocks[0][:0].copy(), 0  # its pages go back, and no others
    assert [block.tobytes() for block in blocks] == [bytes([at]) * size for at, size in enumerate(sizes)]


def test_one_future_keeps_no_other_result_alive(large):
    tensors = restore.load(large)
    kept, other = tensors["a"], weakref.ref(tensors.result()["b"])
    del tensors
    drain_the_pool()
    assert other() is None and kept.done()


def test_a_trace_has_reads_and_waits(source):
    trace = Trace()
    tensors = planned(source, [Item("a", "a")], Options(trace=trace)).start()
    tensors["a"].prioritize()
    source.release()
    tensors.result()
    events = {(each["ph"], each["name"]) for each in json.loads(trace.to_json())["traceEvents"]}
    assert events == {("M", "thread_name"), ("X", "a"), ("b", "wait for a"), ("e", "wait for a")}


def test_waiting_for_a_snapshot_of_some_variables_moves_them_to_the_front(large, disk):
    registry = restore.Registry()
    handles = [restore.VarHandle("", name, "uint8", [HALF_MIB]) for name in "abcde"]
    tensors = restore.start_restore(large, list("abcde"), var_handles=handles, registry=registry, workers=1)
    disk.entered.get()
    for snapshot in (registry.snapshot(), registry.snapshot(handles[:2])):
        with pytest.raises(TimeoutError):
            snapshot.result(timeout=0)
    disk.gate.set()
    tensors.result()
    assert [offset // HALF_MIB for offset, _ in disk.reads] == [0, 4, 3, 1, 2]


def test_cancelling_warns_once_of_overflows_in_what_has_arrived():
    with restore.testing.held({"big": np.float32([1e9, 1]), "late": np.float32([1e9])}) as source:
        tensors = restore.load(source, dtype="float16", overflow="warn")
        source.release("big")
        tensors["big"].result()
        with pytest.warns(RuntimeWarning, match="'big': 1 values$") as caught:
            tensors.cancel()
            tensors.cancel()
    assert len(caught) == 1


def test_a_failure_that_is_dropped_under_the_lock_is_logged_outside_it(source, monkeypatch):
    registry, handle = restore.Registry(), restore.VarHandle("", "a", "float32", (2, 3))
    restore.start_restore(source, ["a"], var_handles=[handle], registry=registry)
    source.corrupt("a")
    while not registry.read(handle).done():
        drain_the_pool()
    drain_the_pool()
    gc.collect()
    locked = []
    monkeypatch.setattr(log, "error", lambda *_: locked.append(holds_lock()))
    registry.remove(handle)
    drain_the_callbacks()
    assert locked == [False]


def test_a_swap_whose_error_was_retrieved_logs_nothing(prefix, caplog):
    flip_bit(prefix, "a")
    flip_bit(prefix, "b")
    handles = [restore.VarHandle("", name, "float32", (2, 3)) for name in "ab"]
    gc.collect()
    drain_the_callbacks()
    caplog.clear()
    swap = restore.start_restore(
        prefix, ["a", "b"], None, handles, registry=restore.Registry(), if_exists="swap"
    )
    assert isinstance(swap.exception(), restore.CorruptCheckpointError)
    del swap
    drain_the_pool()
    gc.collect()
    drain_the_callbacks()
    assert not caplog.text


def test_a_process_that_may_start_no_more_threads_still_restores(large, prefix, monkeypatch):
    restore.load(prefix).result()

    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("_thread.start_new_thread", refuse)
    monkeypatch.setattr(LOCAL_POOL, "_size", LOCAL_POOL._threads + 1)
    tensors = restore.load(large, max_bytes_per_second=1e7, workers=LOCAL_POOL._size)
    others = [restore.load(large) for _ in range(4 * LOCAL_POOL._size)]
    assert all(len(each.result(timeout=60)) == 5 for each in (tensors, *others))


async def test_a_load_that_is_cancelled_while_it_opens_closes_its_files(prefix, monkeypatch):
    loop, entered, gate, closed = (
        asyncio.get_running_loop(),
        asyncio.Event(),
        threading.Event(),
        asyncio.Event(),
    )

    def rename(name):
        loop.call_soon_threadsafe(entered.set)
        assert gate.wait(60)
        return name

    monkeypatch.setattr(formats.Checkpoint, "close", lambda _: loop.call_soon_threadsafe(closed.set))
    loading = asyncio.ensure_future(restore.load_async(prefix, rename=rename))
    await entered.wait()
    loading.cancel()
    await asyncio.wait([loading])
    gate.set()
    await asyncio.wait_for(closed.wait(), 60)
    assert loading.cancelled()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_checksum_of_the_whole_file_is_passed_before_any_tensor_is_handed_out(prefix, is_damaged):
    with formats.open(prefix) as checkpoint:
        [piece] = checkpoint.index.pieces(checkpoint.index.row("a"))
        guard = piece._replace(checksum=piece.checksum ^ is_damaged)
        guarded = formats.Checkpoint(dataclasses.replace(checkpoint.index, guards=(guard,)), ExitStack())
        errors = [future.exception(60) for future in restore.load(guarded, ["b", "d"]).values()]
    assert [isinstance(error, restore.CorruptCheckpointError) for error in errors] == [is_damaged] * 2


def test_a_reader_cannot_settle_a_restores_future(source):
    tensors = restore.load(source, workers=float("inf"))
    with pytest.raises(RuntimeError, match="its own futures"):
        tensors["a"].set_result(np.zeros(1))
    source.release()
    assert_all_identical(tensors.result(), ARRAYS)
