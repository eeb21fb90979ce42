"""Ctrl-C at any point leaves no lock held, no waiter lost and no worker asleep."""

import contextlib

import numpy as np
import pytest

import formats
import restore
from tests.arrays import assert_all_identical
from tests.interrupts import PATIENCE, at_every_entry
from tests.restore.conftest import ARRAYS
from tests.restore.planning import planned

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
A, B = (restore.VarHandle("", name, "int64", ()) for name in "ab")


def test_a_load(prefix):
    def check():
        assert_all_identical(restore.load(prefix).result(PATIENCE), ARRAYS)

    at_every_entry(lambda: (lambda: restore.load(prefix).result(), check), least=100)


def test_the_first_wait_for_a_lazy_tensor(prefix):
    from restore.interface import Item, Options

    def scenario():
        future = planned(prefix, [Item("a", "a", lazy=True)], Options()).start()["a"]
        return future.result, lambda: future.result(PATIENCE)

    at_every_entry(scenario)


def test_a_cancel_fails_all_that_is_pending_or_none_and_wakes_its_waiters(source):
    def scenario():
        tensors = restore.load(source, into={name: np.empty((2, 3), "f4") for name in "ab"})
        arrivals = tensors.as_completed()

        def check():
            assert len({future.done() for future in tensors.values()}) == 1
            tensors.cancel()
            with pytest.raises(restore.RestoreCancelledError):
                next(arrivals)

        return tensors.cancel, check

    at_every_entry(scenario)


@pytest.mark.parametrize("if_exists", ["replace", "swap"])
def test_an_op_changes_all_of_its_variables_or_none(tmp_path, if_exists):
    formats.write(tmp_path / "new", {"a": np.int64(2), "b": np.int64(2)})

    def scenario():
        registry = restore.Registry()
        registry.assign(A, 1), registry.assign(B, 1)

        def start(checkpoint):
            return restore.start_restore(
                checkpoint, ["a", "b"], var_handles=[A, B], registry=registry, if_exists=if_exists
            )

        def check():
            snapshot = registry.snapshot()
            snapshot.exception(PATIENCE)
            assert len({future.has_result() and int(future.result()) for future in snapshot.values()}) == 1
            start(opened).result(PATIENCE)
            assert list(registry.snapshot().result().values()) == [2, 2]

        return lambda: start(opened).result(), check

    with formats.open(tmp_path / "new") as opened:
        at_every_entry(scenario, least=100)


def test_updates_that_cancel_a_swap_or_follow_a_restore():
    def scenario():
        registry = restore.Registry()
        registry.assign(A, 1)
        swap = restore.start_restore(held, ["a", "b"], None, [A, B], registry=registry, if_exists="swap")

        def update():
            registry.assign_add(B, 1)
            registry.assign_add(A, 1)
            registry.remove(A)

        def check():
            if A not in registry:
                assert isinstance(swap.exception(PATIENCE), restore.RestoreCancelledError)
            swap.cancel()
            with contextlib.suppress(restore.VariableNotFoundError):
                assert registry.read(B).exception(PATIENCE)
            registry.assign(A, 5)
            assert registry.read(A).result() == 5

        return update, check

    with restore.testing.held({"a": np.int64(2), "b": np.int64(2)}) as held:
        at_every_entry(scenario)
