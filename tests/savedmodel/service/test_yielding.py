import contextlib

import pytest

from savedmodel.service.versions.load_throttle import RightOfWay


class Background:
    """A job, and the clock that it runs by."""

    now, not_before = 100.0, 99.0

    def __init__(self):
        self.right_of_way = RightOfWay(lambda: [self], lambda: self.now)

    def pause(self, until):
        self.not_before = until

    @property
    def is_paused(self):
        return self.not_before > self.now


def test_a_load_waits_until_the_last_call_has_ended():
    job = Background()
    with job.right_of_way.call():
        with job.right_of_way.call():
            job.now += 0.001
        assert job.is_paused
    job.now += 0.002
    assert not job.is_paused


@pytest.mark.parametrize("overlapping", [False, True])
def test_calls_without_a_gap_leave_a_load_a_quarter_of_the_time(overlapping):
    job, paused = Background(), 0
    with job.right_of_way.call() if overlapping else contextlib.nullcontext():
        for _ in range(10_000):
            with job.right_of_way.call():
                paused += job.is_paused
                job.now += 0.001
    assert 4500 < paused < 8000  # a millisecond counts whole if it starts in a pause
