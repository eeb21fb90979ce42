"""The errors that running and tracing a model add to those of `formats` and `restore`."""

from collections.abc import Iterable

from formats.errors import CheckpointError, CheckpointNotFoundError, MismatchError, UnsupportedError


class InputError(MismatchError):
    """A call's arguments do not fit the function."""


class ExecutionError(CheckpointError):
    """An op refused the values that a call gave it."""


class UnsupportedOpError(UnsupportedError):
    """A function needs ops that we lack, or whose extra is not installed. `ops` lists them all."""

    def __init__(self, message: str, *, path: str | None = None, ops: Iterable[str] = ()) -> None:
        super().__init__(message, path=path)
        self.ops = tuple(ops)


class FunctionNotFoundError(CheckpointError, KeyError):
    """The module has no function or signature of that name."""


class DeclarationError(CheckpointError, ValueError):
    """A module, a variable or a spec is declared in a way that cannot work."""


class TagsNotFoundError(CheckpointNotFoundError):
    """The SavedModel has no meta graph with those tags."""
