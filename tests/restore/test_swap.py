import asyncio
import gc
import os
import threading
import weakref

import numpy as np
import pytest

import restore
from restore.interface import STORE, Cell, Future, claim
from restore.runtime.threads import holds_lock
from tests.restore.waiting import drain_the_callbacks, drain_the_pool

A, B = (restore.VarHandle("", name, "int64", ()) for name in "ab")


def version(number):
    return restore.testing.held({"a": np.int64(number), "b": np.int64(number)})


@pytest.fixture
def registry():
    registry = restore.Registry()
    registry.assign(A, 1)
    registry.assign(B, 1)
    return registry


def swap(source, registry, handles=(A, B), if_exists="swap"):
    names = [handle.shared_name for handle in handles]
    return restore.start_restore(source, names, var_handles=handles, registry=registry, if_exists=if_exists)


def values(registry):
    return [int(array) for array in registry.snapshot().result(timeout=60).values()]


async def test_readers_get_the_old_values_until_all_have_passed(registry):
    with version(2) as source:
        tensors = swap(source, registry)
        source.release("a")
        drain_the_pool()
        registry.assign_add(A, 10)
        assert values(registry) == [11, 1] and not tensors[A.name].done()
        reader = asyncio.ensure_future(tensors[A.name])
        await source.waiting("b")
        source.release("b")
        assert await reader == 2 and values(registry) == [2, 2]
        assert tensors.progress == (16, 16, 2, 2)


async def test_a_swap_that_fails_changes_nothing(registry):
    with version(2) as source:
        tensors = swap(source, registry)
        source.release("a")
        source.corrupt("b")
        with pytest.raises(restore.CorruptCheckpointError, match="tensor 'b'"):
            await tensors
    assert tensors[A.name].exception() and values(registry) == [1, 1]


@pytest.mark.parametrize("if_exists", ["swap", "replace"])
def test_of_two_that_overlap_the_one_started_last_wins(registry, if_exists):
    with version(2) as earlier, version(3) as later:
        first, second = swap(earlier, registry), swap(later, registry, [B], if_exists)
        assert isinstance(first.exception(timeout=0), restore.RestoreCancelledError)
        later.release()
        second.result()
        earlier.release()
    drain_the_pool()
    assert values(registry) == [1, 3] and earlier.reads == []


def test_removal_or_cancel_ends_a_swap_whole(registry):
    with version(2) as source:
        swap(source, registry).cancel()
        tensors = swap(source, registry)
        registry.remove(B)
        assert isinstance(tensors[A.name].exception(timeout=0), restore.RestoreCancelledError)
    drain_the_pool()
    assert values(registry) == [1]


def test_a_new_variable_appears_with_the_swap_or_not_at_all(registry):
    registry.remove(B)
    with version(2) as source:
        tensors = swap(source, registry)
        source.fail("a")
        assert tensors.exception() and B not in registry
    with version(3) as source:
        swap(source, registry)
        both = registry.snapshot()
    assert list(both.result().values()) == [3, 3]


def test_adding_to_a_new_variable_neither_mixes_versions_nor_blocks_the_swap(registry):
    registry.remove(B)
    with version(2) as source:
        swap(source, registry)
        registry.assign_add(B, 10)
        both, cells = registry.snapshot(), [claim(registry, each).cell for each in (A, B)]
        with pytest.raises(TimeoutError):  # with its turn at A, it would wait for B, and the swap for it
            STORE.transaction(cells, cells[:1], lambda _: {}, timeout=0)
    assert list(both.result(60).values()) == values(registry) == [2, 2]


def change_both(how, registry, cells):
    if how == "transaction":
        STORE.transaction([], cells, lambda _: dict.fromkeys(cells, np.int64(2)))
    elif how == "assign":
        STORE.assign({cell: restore.TensorFuture.ready(cell.name, np.array(2)) for cell in cells})
    else:
        with version(2) as source:
            tensors = swap(source, registry, if_exists=how)
        tensors.result(60)


@pytest.mark.parametrize("how", ["swap", "replace", "transaction", "assign"])
@pytest.mark.parametrize("reader", ["registry", "store", "transaction"])
def test_no_snapshot_mixes_two_versions(registry, how, reader):
    """Cells are read and changed only under the lock. test_lock.py stops a switch between two of them."""
    cells, touches = [claim(registry, each).cell for each in (A, B)], []

    class Watched(Cell):
        @property
        def future(self):
            if threading.current_thread() is reading:
                touches.append(holds_lock())
            return vars(self)["future"]

        @future.setter
        def future(self, future):
            touches.append(holds_lock())
            vars(self)["future"] = future

    def read():
        if reader == "transaction":
            STORE.transaction(cells, [], lambda _: {})
        else:
            registry.snapshot() if reader == "registry" else STORE.snapshot(cells)

    reading = threading.Thread(target=read)
    for cell in cells:
        cell.__class__ = Watched
    change_both(how, registry, cells)
    assert touches == [True] * 2
    reading.start()
    reading.join()
    assert len(touches) >= 4 and all(touches) and values(registry) == [2, 2]


@pytest.mark.parametrize("retrieve", [False, True])
def test_a_failed_swap_is_logged_once_unless_its_error_is_retrieved(registry, caplog, retrieve):
    with version(2) as source:
        tensors = swap(source, registry)
        source.corrupt("a")
        source.corrupt("b")
        while not tensors.done():
            drain_the_pool()
    path = os.fspath(source)
    if retrieve:
        tensors.exception()
    del tensors, source
    drain_the_pool()
    gc.collect()
    drain_the_callbacks()
    assert sum(path in message for message in caplog.messages) == (not retrieve)


def test_a_swap_frees_the_old_values(registry):
    old = weakref.ref(registry.read(A).result())
    with version(2) as source:
        tensors = swap(source, registry)
    tensors.result()
    drain_the_pool()
    gc.collect()
    assert old() is None


def test_a_swap_waits_for_a_writers_turn_to_end(registry):
    cell, swaps = claim(registry, A).cell, []

    def write(snapshot):
        swaps.append(swap(source, registry))
        source.release()
        while swaps[0].progress.bytes_done < 16:
            drain_the_pool()
        drain_the_pool()
        assert values(registry) == [1, 1] and not swaps[0].done()
        with pytest.raises(TimeoutError):
            STORE.transaction([], [cell], dict, timeout=0)
        return {cell: snapshot[0].result() + 10}

    with version(2) as source:
        STORE.transaction([cell], [cell], write)
    swaps[0].result()
    assert values(registry) == [2, 2]


def test_updates_during_a_turn_come_after_its_write(registry):
    cells = [claim(registry, A).cell, claim(registry, B).cell]

    def write(snapshot):
        registry.assign_add(A, 5)
        registry.assign(B, 7)
        return {cell: future.result() * 100 for cell, future in zip(cells, snapshot, strict=True)}

    STORE.transaction(cells, cells, write)
    assert values(registry) == [105, 7]


def test_writers_of_one_cell_take_turns(registry):
    a, b = (claim(registry, each).cell for each in (A, B))

    def write(_):
        with pytest.raises(TimeoutError):
            STORE.transaction([], [b, a], lambda _: {a: np.int64(9)}, timeout=0)
        STORE.transaction([a], [b], lambda _: {b: np.int64(3)}, timeout=0)
        return {a: np.int64(2)}

    STORE.transaction([], [a], write)
    assert values(registry) == [2, 3]


def test_a_new_writer_goes_after_a_swap_that_is_ready(registry):
    """Or else overlapping writers could put the switch off for ever."""
    a, b = (claim(registry, each).cell for each in (A, B))

    def write(_):
        swap(source, registry)
        source.release()
        while not a.swap.is_ready:
            drain_the_pool()
        with pytest.raises(TimeoutError):
            STORE.transaction([], [b], lambda _: {}, timeout=0)
        return {}

    with version(2) as source:
        STORE.transaction([], [a], write)
    assert values(registry) == [2, 2]


def test_whoever_is_woken_for_one_tensor_of_a_swap_finds_all_done(registry):
    seen = Future()
    with version(2) as source:
        tensors = swap(source, registry)
        for future in tensors.values():
            future._promise.add_hook(lambda _: seen.set_result(tensors.done()))
    assert seen.result(60)
