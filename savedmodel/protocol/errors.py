"""The errors that the service adds, and how any error crosses a connection."""

from collections.abc import Mapping
from typing import Any

import formats.errors
import restore.interface
import savedmodel.errors
from formats.errors import CheckpointError, CheckpointNotFoundError


class ServiceError(CheckpointError):
    """The server cannot be started or reached, refused the client, or went away."""


class ModelNotFoundError(CheckpointNotFoundError):
    """The server does not serve that model, or that version of it."""


class ServiceTimeoutError(ServiceError, TimeoutError):
    """The server gave no answer, or had no such version, within the client's timeout."""


_KINDS: dict[str, type[CheckpointError]] = {
    name: kind
    for names in (
        vars(formats.errors),
        vars(restore),
        vars(restore.interface),
        vars(savedmodel.errors),
        dict(globals()),
    )
    for name, kind in names.items()
    if isinstance(kind, type) and issubclass(kind, CheckpointError)
}


def encode_error(error: CheckpointError) -> dict[str, Any]:
    kinds = [kind.__name__ for kind in type(error).__mro__ if kind.__name__ in _KINDS]
    return {"kinds": kinds, "message": error.message, "path": error.path, "tensor": error.tensor}


def decode_error(fields: Mapping[str, Any]) -> CheckpointError:
    """Of the most specific class that both sides know."""
    kind = next((_KINDS[name] for name in fields["kinds"] if name in _KINDS), CheckpointError)
    error = kind(fields["message"], path=fields["path"])
    error.tensor = fields["tensor"]
    return error
