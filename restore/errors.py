"""The errors that restoring adds, and how several failures become one."""

import copy
from collections.abc import Mapping, Sequence

from formats.errors import (
    CheckpointError,
    ChecksumError,
    LimitError,
    MismatchError,
    StorageError,
    TensorNotFoundError,
    bulleted,
)


class VariableExistsError(CheckpointError):
    """The variable has a value, and the restore was told to fail in that case."""


class VariableNotFoundError(CheckpointError, KeyError):
    """No such variable is registered, or it has no value yet."""


class CastError(MismatchError):
    """There is no such cast, or a value overflowed its new dtype."""


class RestoreCancelledError(CheckpointError):
    """The restore was cancelled before this tensor arrived."""


class UnknownAndMismatchedError(TensorNotFoundError, MismatchError):
    """A request has faults of both kinds, so either `except` clause catches it."""


def no_value(name: str) -> VariableNotFoundError:
    return VariableNotFoundError(f"variable {name!r} has no value. Restore or assign it.")


def detached(error: BaseException, path: str | None = None, tensor: str | None = None) -> CheckpointError:
    """An error that can be kept: it holds no frames, and so no buffers."""
    if isinstance(error, CheckpointError):
        kept = reraisable(error)
    else:
        kind = LimitError if isinstance(error, MemoryError) else StorageError
        kept = kind(f"reading failed: {type(error).__name__}: {error}")
        kept.__cause__ = error
    kept.path = path if kept.path is None else kept.path
    kept.tensor = tensor if kept.tensor is None else kept.tensor
    error.__traceback__ = None
    if cause := kept.__cause__:
        cause.__traceback__ = cause.__context__ = cause.__cause__ = None
    return kept


def reraisable(error: CheckpointError) -> CheckpointError:
    """A copy to raise, so that the stored error never collects its readers' frames."""
    fresh = copy.copy(error)
    fresh.__cause__ = error.__cause__
    return fresh


def combine_failures(failures: Mapping[str, CheckpointError], total: int) -> CheckpointError:
    """One error that lists them all, of the most specific class that they share."""
    errors = list({id(error): error for error in failures.values()}.values())
    if len(errors) == 1:
        return reraisable(errors[0])
    causes = [error for error in errors if not isinstance(error, RestoreCancelledError)] or errors
    kind = next(base for base in type(causes[0]).__mro__ if all(isinstance(each, base) for each in causes))
    heading = f"{len(failures):,} of {total:,} tensors failed.{mixed_saves_hint(errors, total)}"
    combined: CheckpointError = kind(heading + bulleted([str(error) for error in errors], most=None))
    combined.__cause__ = causes[0].__cause__
    return combined


def mixed_saves_hint(errors: Sequence[CheckpointError], total: int) -> str:
    damaged = sum(isinstance(error, ChecksumError) for error in errors)
    if damaged > 1 and 2 * damaged > total:
        return " Most checksums fail, so the index and the data may be from different saves."
    return ""
