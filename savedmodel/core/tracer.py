"""What variables and functions know of tracing: who is recording them, and how to refuse a use."""

import linecache
import sys
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, Protocol

from savedmodel.errors import DeclarationError

_LIBRARIES = ("savedmodel", "numpy", "contextlib")

LATEST: ContextVar[tuple[str, tuple[str, int]] | None] = ContextVar("savedmodel.core.tracer", default=None)
"""The problem and the place of the last refusal."""


class Tracer(Protocol):
    """Records a use of a variable or a function as nodes of the method that is being traced."""

    def read(self, variable: Any) -> Any: ...

    def assign(self, variable: Any, value: Any, op: str) -> None: ...

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...


TRACER: ContextVar[Tracer] = ContextVar("savedmodel.tracer")


def is_tracing() -> bool:
    return TRACER.get(None) is not None


def user_frame() -> FrameType:
    """The innermost frame that is neither ours nor NumPy's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame


class TracingError(DeclarationError, TypeError):
    """An exported method does something that a graph cannot hold. `path` is the file and line."""


def refusal(problem: str, at: tuple[str, int] | None = None) -> TracingError:
    """The error for `problem`, at the user's current line unless told another."""
    frame = user_frame()
    file, line = at or (frame.f_code.co_filename, frame.f_lineno)
    LATEST.set((problem, (file, line)))
    source = linecache.getline(file, line).strip()
    return TracingError(f"{problem}\n    {source}" if source else problem, path=f"{file}:{line}")
