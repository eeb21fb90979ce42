"""Finds a moment between a model's forward calls.

A model carries no hook, and a call may have begun before anyone wanted to know. So new calls wait at a gate,
which is there only for the moment, and those under way are found on their threads' stacks.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from restore.interface import Future
from savedmodel.torch.names import uncompiled

_CALL_FRAMES = ("_wrapped_call_impl", "forward")
_CALL_ATTRIBUTE = "_compiled_call_impl"  # which `Module.__call__` prefers, and copies of a module leave out
_POLL_SECONDS = 0.001
_FIRST_TIMEOUT_SECONDS = 1.0
_gating = threading.Lock()  # two models may share a module, which has room for one gate
_opening = contextlib.ExitStack()  # undoes the gate that is closed


def between_calls(
    model: torch.nn.Module, change: Callable[[], object], is_wanted: Callable[[], bool]
) -> None:
    """Run `change` while no thread is in a call of the model or of a part of it, unless it is not wanted.

    A call under way may depend on one that waits at the gate. So if they do not end in time, the gate opens,
    and the next attempt allows twice as long.
    """
    timeout = _FIRST_TIMEOUT_SECONDS
    while is_wanted():
        with _gating, _opening:
            gate, deadline = _close_gate(model), time.monotonic() + timeout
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
        self._changer = threading.get_ident()
        self.opened: Future[None] = Future()
        self.lock = threading.Lock()
        """Held during the change. It stops a caller who began with `forward`, and so passed no gate."""

    def call(self, module: torch.nn.Module, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self.wait_if_new(module, sys._getframe(1))
        return (compiled or module._call_impl)(*args, **kwargs)

    def _is_gated(self, module: object) -> bool:
        return isinstance(module, torch.nn.Module) and id(uncompiled(module)) in self._modules

    def wait_if_new(self, module: torch.nn.Module, call: FrameType) -> None:
        """A call that is part of one under way goes on, and so does one that the change itself makes."""
        if threading.get_ident() == self._changer:
            return
        with self.lock:
            if not self._is_gated(module) or self._is_in_call(call.f_back):
                return
            self._waiting.add(threading.get_ident())
        self.opened.result()

    def is_quiet(self) -> bool:
        stacks = sys._current_frames()
        del stacks[self._changer]  # this very frame, whose cycle would keep the new weights for a collection
        return not any(self._is_in_call(stacks[thread]) for thread in stacks.keys() - self._waiting)

    def _is_in_call(self, frame: FrameType | None) -> bool:
        while frame:
            if frame.f_code.co_name in _CALL_FRAMES and self._is_gated(frame.f_locals.get("self")):
                return True
            frame = frame.f_back
        return False


def _close_gate(model: torch.nn.Module) -> _Gate:
    gate = _Gate(modules := list(model.modules()))
    _opening.callback(gate.opened.set_result, None)
    for module in modules:
        compiled = vars(module).get(_CALL_ATTRIBUTE)
        _opening.callback(_set_call, module, compiled)
        _set_call(module, functools.partial(gate.call, module, compiled))

    def call_wrapper(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            gate.wait_if_new(module, sys._getframe(1))
        return module._call_impl(*args, **kwargs)

    # Compiled code passes no gate, and a model does not know its `torch.compile` wrappers. So all get one.
    if wrapper := getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", None):
        _opening.callback(setattr, wrapper, _CALL_ATTRIBUTE, None)
        setattr(wrapper, _CALL_ATTRIBUTE, call_wrapper)
    return gate


def _set_call(module: torch.nn.Module, call: Any) -> None:
    if call:
        vars(module)[_CALL_ATTRIBUTE] = call
    else:
        vars(module).pop(_CALL_ATTRIBUTE, None)


def _open_parents_gate() -> None:
    global _gating
    _gating = threading.Lock()
    _opening.close()


os.register_at_fork(after_in_child=_open_parents_gate)
