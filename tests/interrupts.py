"""Raises KeyboardInterrupt at each function entry of a call in turn, as Ctrl-C might."""

import itertools
import sys
import threading

from restore.runtime.threads import holds_lock

PATIENCE = 60


def _interrupted(call, number):
    """Whether the call got as far as that entry."""
    entries = itertools.count()
    fired = []

    def trace(frame, event, argument):
        if next(entries) == number:
            fired.append(frame.f_code.co_qualname)
            raise KeyboardInterrupt

    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # it may land in a finalizer
    try:
        sys.settrace(trace)
        call()
    except KeyboardInterrupt:
        pass
    except Exception:
        if not fired:  # the standard library turns a few interrupts into other errors
            raise
    finally:
        sys.settrace(None)
        sys.unraisablehook = hook
    return fired


def on_another_thread(check):
    """A re-entrant lock that this thread has kept would not stop this thread."""
    passed = []
    thread = threading.Thread(target=lambda: passed.append(check()), daemon=True)
    thread.start()
    thread.join(PATIENCE)
    return bool(passed)


def at_every_entry(scenario, least=10):
    """`scenario()` sets up, and gives the call to interrupt and a check of what must work afterwards."""
    call, check = scenario()
    call()  # imports and caches are not what is being tried
    check()
    for number in itertools.count():
        call, check = scenario()
        if not (fired := _interrupted(call, number)):
            assert number >= least
            return
        assert not holds_lock(), f"the lock was kept after an interrupt in {fired}"
        assert on_another_thread(check), f"the check failed or hung after an interrupt in {fired}"
