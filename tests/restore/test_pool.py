"""The pool's order of work, with stand-ins for restores."""

import pytest

from restore.interface import Future
from restore.runtime.pool import Pool
from restore.runtime.threads import LOCK

PATIENCE = 60


class OneLease:
    """A client with one piece of work, which runs until it is preempted."""

    not_before = 0.0

    def __init__(self, is_urgent=False):
        self.is_urgent, self.leased, self.preempted = is_urgent, Future(), Future()

    def has_work(self, *, urgent):
        return not self.leased.done() and (self.is_urgent or not urgent)

    def lease(self, *, is_alone):
        self.leased.set_result(is_alone)
        return lambda: self.preempted.result(2 * PATIENCE)

    def preempt(self):
        if self.leased.done():
            self.preempted.set_result(None)


@pytest.fixture
def busy_pool():
    pool, first = Pool("one", 1), OneLease()
    pool.serve(first, workers=1)
    assert first.leased.result(PATIENCE) is True
    return pool


def test_a_second_restore_takes_a_worker_from_one_that_was_alone(busy_pool):
    second = OneLease()
    busy_pool.serve(second, workers=1)
    assert second.leased.result(PATIENCE) is False
    second.preempt()


def test_a_chore_takes_a_worker_from_a_restore(busy_pool):
    chore = Future()
    busy_pool.submit(lambda: chore.set_result("ran"))
    assert chore.result(PATIENCE) == "ran"


def test_a_restore_that_a_reader_waits_for_goes_before_an_earlier_one(busy_pool):
    earlier, awaited = OneLease(), OneLease(is_urgent=True)
    with LOCK:
        busy_pool.serve(earlier, workers=1)
        busy_pool.serve(awaited, workers=1)
    awaited.leased.result(PATIENCE)
    assert not earlier.leased.done()
    awaited.preempt()
    earlier.leased.result(PATIENCE)
    earlier.preempt()
