"""A signal handler saves and waits, wherever in the manager's calls the signal lands."""

import itertools
import signal
import sys
from unittest import mock

import pytest

from savedmodel import CheckpointManager
from tests.interrupts import PATIENCE


def signalled(call, number):
    """Raises SIGTERM at that line of those which the call runs. Returns whether it got that far."""
    lines, fired = itertools.count(), []

    def trace(frame, event, argument):
        if event == "line" and next(lines) == number:
            fired.append(True)
            signal.raise_signal(signal.SIGTERM)
        return None if fired else trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return bool(fired)


@pytest.fixture
def on_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, lambda *_: handler())
    signal.signal(signal.SIGTERM, before)


def test_a_handler_saves_at_every_line_of_a_save_and_of_a_wait(tmp_path, on_sigterm):
    manager, written = CheckpointManager(tmp_path, max_pending=1), []

    def handler():
        manager.save({"w": 3}, 3).result(PATIENCE)
        manager.wait(PATIENCE)
        written.append("handled")

    def write(step, *arguments, **options):
        written.append(step)
        return "prefix"

    on_sigterm(handler)
    with mock.patch("formats.steps.directory.StepDirectory.save", staticmethod(write)):
        for number in itertools.count():
            written.clear()
            manager.save({"w": 1}, 1)
            if not signalled(lambda: manager.save({"w": 2}, 2).result(PATIENCE), number):
                break
            assert written in ([1, 3, "handled", 2], [1, 2, 3, "handled"])
    assert number > 100


def test_a_handler_inside_a_snapshot_commits_both_steps_in_order(tmp_path, on_sigterm):
    class Interrupted:
        signals = iter([signal.SIGTERM])

        def state_dict(self):
            for each in self.signals:
                signal.raise_signal(each)
            return {"w": 1}

        def load_state_dict(self, state):
            raise NotImplementedError

    manager, seen = CheckpointManager(tmp_path), []
    on_sigterm(lambda: (manager.save({"w": 2}, 2).result(PATIENCE), seen.extend(manager.steps)))
    assert manager.save(Interrupted(), 1).done()
    assert (seen, manager.load(1), manager.load()) == ([1, 2], {"w": 1}, {"w": 2})
