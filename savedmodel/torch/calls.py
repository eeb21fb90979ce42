"""Finds a moment between a model's forward calls.

A model carries no hook, and a call may have begun before anyone wanted to know. So new calls wait at a gate,
which is there only for the moment, and those under way are found on their threads' stacks.
"""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from restore.interface import Future

_CALL_FRAMES = ("_wrapped_call_impl", "forward")
_CALL_ATTRIBUTE = "_compiled_call_impl"  # which `Module.__call__` prefers, and copies of a module leave out
_POLL_SECONDS = 0.001
_FIRST_TIMEOUT_SECONDS = 1.0
_gating = threading.Lock()  # two models may share a module, which has room for one gate


def between_calls(
    model: torch.nn.Module, change: Callable[[], object], is_wanted: Callable[[], bool]
) -> None:
    """Run `change` while no thread is in a call of the model or of a part of it, unless it is not wanted.

    A call under way may depend on one that waits at the gate. So if they do not end in time, the gate opens,
    and the next attempt allows twice as long.
    """
    timeout = _FIRST_TIMEOUT_SECONDS
    while is_wanted():
        with _gating, _closed_gate(model) as gate:
            deadline = time.monotonic() + timeout
            while is_wanted() and time.monotonic() < deadline:
                with gate.lock:
                    if gate.is_quiet():
                        change()
                        return
                time.sleep(_POLL_SECONDS)
        timeout *= 2


class _Gate:
    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self._modules = set(map(id, modules))
        self._waiting: set[int] = set()  # threads
        self.opened: Future[None] = Future()
        self.lock = threading.Lock()
        """Held during the change. It stops a caller who began with `forward`, and so passed no gate."""

    def call(self, module: torch.nn.Module, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._wait_if_new(sys._getframe(1))
        return (compiled or module._call_impl)(*args, **kwargs)

    def _wait_if_new(self, call: FrameType) -> None:
        """A call that is part of one under way goes on."""
        with self.lock:
            if self._is_in_call(call.f_back):
                return
            self._waiting.add(threading.get_ident())
        self.opened.result()

    def is_quiet(self) -> bool:
        stacks = sys._current_frames().items()
        return not any(self._is_in_call(frame) for thread, frame in stacks if thread not in self._waiting)

    def _is_in_call(self, frame: FrameType | None) -> bool:
        while frame:
            if frame.f_code.co_name in _CALL_FRAMES and id(frame.f_locals.get("self")) in self._modules:
                return True
            frame = frame.f_back
        return False


@contextlib.contextmanager
def _closed_gate(model: torch.nn.Module) -> Iterator[_Gate]:
    compiled = {module: vars(module).get(_CALL_ATTRIBUTE) for module in model.modules()}
    gate = _Gate(list(compiled))
    try:
        for module, call in compiled.items():
            vars(module)[_CALL_ATTRIBUTE] = functools.partial(gate.call, module, call)
        yield gate
    finally:
        for module, call in compiled.items():
            if call:
                vars(module)[_CALL_ATTRIBUTE] = call
            else:
                vars(module).pop(_CALL_ATTRIBUTE, None)
        gate.opened.set_result(None)
