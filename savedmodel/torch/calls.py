"""Finds a moment between a model's calls, and `hold`, which makes a whole request count as one call.

A model carries no hook, and a call may have begun before anyone wanted to know. So new calls wait at a gate,
which exists only while a swap waits for its moment, and those under way are found on their threads' stacks.
"""

import contextlib
import contextvars
import functools
import os
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from restore.interface import Future
from savedmodel.torch.names import uncompiled

_CALL_FRAMES = ("_wrapped_call_impl", "forward", "generate")
_CALL_ATTRIBUTE = "_compiled_call_impl"  # which `Module.__call__` prefers, and copies of a module leave out
_COMPILED_MARK = "_torchdynamo_orig_callable"  # of a compiled function
_POLL_SECONDS = 0.001
_FIRST_TIMEOUT_SECONDS = 1.0

LOCK = threading.RLock()
"""Guards the gates and the holds, and is held while a model changes."""
_gates: list["_Gate"] = []
_holds: dict[object, "hold"] = {}  # by a token, so that a context keeps no model alive
_context_holds = contextvars.ContextVar[tuple[object, ...]]("holds", default=())


def module_ids(model: torch.nn.Module) -> set[int]:
    return set(map(id, model.modules()))


class hold:
    """Keep one version of the model's weights for a `with` or `async with` block, in all threads.

    A swap waits for the block to end. A block that begins while a swap waits starts after the switch.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._tokens = uncompiled(model), list[object]()

    @functools.cached_property
    def _modules(self) -> set[int]:
        return module_ids(self._model)

    def __enter__(self) -> None:
        # Waiting would block any other hold of this thread, such as that of another asyncio task.
        if gate := self._gate_ahead(lambda _, each: each._thread == threading.get_ident()):
            gate.opened.result()
        self._begin()

    async def __aenter__(self) -> None:
        if gate := self._gate_ahead(lambda token, _: token in _context_holds.get()):
            await gate.opened
        self._begin()

    def _gate_ahead(self, is_outer: Callable[[object, "hold"], bool]) -> "_Gate | None":
        """The gate to wait at. There is none for a hold inside a call or inside another hold."""
        with LOCK:
            for gate in (each for each in _gates if each.modules & self._modules):
                outer = (each for token, each in _holds.items() if is_outer(token, each))
                if not (
                    any(gate.modules & each._modules for each in outer) or gate.is_in_call(sys._getframe(1))
                ):
                    return gate
        return None

    def _begin(self) -> None:
        with LOCK:
            self._thread, token = threading.get_ident(), object()
            self._tokens.append(token)
            _holds[token] = self
            _context_holds.set((*(each for each in _context_holds.get() if each in _holds), token))

    def __exit__(self, *exception: object) -> None:
        with LOCK:
            _holds.pop(self._tokens.pop(), None)

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()


def is_held(model: torch.nn.Module) -> bool:
    with LOCK:
        return bool(_holds) and _are_held(module_ids(model))


def _are_held(modules: set[int]) -> bool:
    return any(not modules.isdisjoint(each._modules) for each in _holds.values())


def between_calls(
    model: torch.nn.Module, change: Callable[[], object], is_wanted: Callable[[], bool]
) -> None:
    """Run `change` while no thread is in a call of the model or of a part of it, unless it is not wanted.

    A call under way may depend on one that waits at the gate. So if they do not end in time, the gate opens,
    and the next attempt allows twice as long.
    """
    timeout = _FIRST_TIMEOUT_SECONDS
    while is_wanted():
        with _Gate(model) as gate:
            deadline = time.monotonic() + timeout
            while is_wanted() and time.monotonic() < deadline:
                with LOCK:
                    if gate.is_quiet():
                        change()
                        return
                time.sleep(_POLL_SECONDS)
        timeout *= 2


class _Gate:
    """Holds back new calls of a model and its parts, during its `with` block."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self.modules = model, module_ids(model)
        self._waiting: set[int] = set()  # threads
        self._changer = threading.get_ident()
        self._parts: dict[int, set[int]] = {}  # of the modules that were found in a call
        self._undo = contextlib.ExitStack()
        self.opened: Future[None] = Future()

    def __enter__(self) -> "_Gate":
        while True:  # two models may share a module, whose swaps take turns
            with LOCK:
                if not (earlier := [each for each in _gates if each.modules & self.modules]):
                    self._close()
                    return self
            earlier[0].opened.result()

    def _close(self) -> None:
        _gates.append(self)
        _route_calls()
        for module in self._model.modules():
            if callable(getattr(type(module), "generate", None)) and "generate" not in vars(module):
                vars(module)["generate"] = types.MethodType(_gated_generate(type(module)), module)
                self._undo.callback(vars(module).pop, "generate", None)

    def __exit__(self, *exception: object) -> None:
        with LOCK:
            self._undo.close()
            _gates.remove(self)
            _route_calls()
        self.opened.set_result(None)

    def guards(self, module: torch.nn.Module) -> bool:
        """The model's modules, and any compiled one around them, whose code uses them with no call."""
        if id(inner := uncompiled(module)) in self.modules:
            return True
        return _is_compiled(module) and not self.modules.isdisjoint(self._parts_of(inner))

    def _parts_of(self, module: torch.nn.Module) -> set[int]:
        if id(module) not in self._parts:
            self._parts[id(module)] = module_ids(module) - {id(module)}
        return self._parts[id(module)]

    def holds_back(self, module: torch.nn.Module, caller: types.FrameType | None) -> bool:
        """Whether a call is a new one, which must wait. If so, its thread no longer counts as in a call."""
        if threading.get_ident() == self._changer or self.is_in_call(caller) or _are_held(self.modules):
            return False
        # A call may hand its parts to a thread pool. So the gate closes from the outermost module inwards.
        if any(id(module) in self._parts_of(each) for each in self._calls_under_way()):
            return False
        self._waiting.add(threading.get_ident())
        return True

    def is_quiet(self) -> bool:
        return not _are_held(self.modules) and not self._calls_under_way()

    def is_in_call(self, frame: types.FrameType | None) -> bool:
        return any(True for _ in self._called_from(frame))

    def _calls_under_way(self) -> list[torch.nn.Module]:
        stacks = sys._current_frames()
        del stacks[threading.get_ident()]  # this very frame, whose cycle would keep weights for a collection
        threads = stacks.keys() - self._waiting
        return [module for thread in threads for module in self._called_from(stacks[thread])]

    def _called_from(self, frame: types.FrameType | None) -> Iterator[torch.nn.Module]:
        """The modules that it guards and that have a call in this frame or in its callers."""
        while frame:
            if frame.f_code.co_name in _CALL_FRAMES:
                module = frame.f_locals.get("self")
                # Nothing holds back the `generate` of a module around the model, so that is no call.
                is_call = frame.f_code.co_name != "generate" or id(module) in self.modules
                if is_call and isinstance(module, torch.nn.Module) and self.guards(module):
                    yield uncompiled(module)
            frame = frame.f_back


def _wait_if_new(module: torch.nn.Module, caller: types.FrameType | None) -> None:
    for gate in _gates[:]:  # a compiled module may meet those of several parts
        with LOCK:
            is_new = gate.guards(module) and gate.holds_back(uncompiled(module), caller)
        if is_new:
            gate.opened.result()


def _gated_call(module: torch.nn.Module, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        _wait_if_new(module, sys._getframe(1).f_back)  # beyond this call's own `__call__`
    return (compiled or module._call_impl)(*args, **kwargs)


def _gated_generate(kind: Any) -> Callable[..., Any]:
    @functools.wraps(kind.generate)
    def generate(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        _wait_if_new(self, sys._getframe(1))
        return kind.generate(self, *args, **kwargs)

    return generate


def _is_compiled(module: torch.nn.Module) -> bool:
    """As a wrapper, in place, or by its `forward`."""
    own = vars(module)
    is_wrapper = "_orig_mod" in own.get("_modules", ())
    return is_wrapper or bool(own.get(_CALL_ATTRIBUTE)) or hasattr(own.get("forward"), _COMPILED_MARK)


def _call_of(module: torch.nn.Module) -> Any:
    """What `Module.__call__` runs while there is a gate. None means the usual."""
    if torch.compiler.is_dynamo_compiling():
        return None
    is_gated = _is_compiled(module)
    for gate in _gates[:]:  # a generator would be a frame for Dynamo to compile
        is_gated |= id(module) in gate.modules
    return functools.partial(_gated_call, module, vars(module).get(_CALL_ATTRIBUTE)) if is_gated else None


_GATED_CALL = property(_call_of, lambda module, call: vars(module).update({_CALL_ATTRIBUTE: call}))


def _route_calls() -> None:
    """Compiled code passes no gate, and a model does not know what is compiled around it.

    So the gates are on the class of all modules, where a property goes before a module's own attribute.
    """
    if skip_code := getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None):
        skip_code(_call_of.__code__)  # or other models' graph breaks would have these compiled
        skip_code(_is_compiled.__code__)
    setattr(torch.nn.Module, _CALL_ATTRIBUTE, _GATED_CALL if _gates else None)


def _forget_other_threads() -> None:
    for gate in _gates[:]:
        gate.__exit__()
    for token in [token for token, each in _holds.items() if each._thread != threading.get_ident()]:
        del _holds[token]


os.register_at_fork(after_in_child=_forget_other_threads)
