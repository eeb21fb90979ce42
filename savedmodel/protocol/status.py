"""gRPC's status codes, which TensorFlow Serving also uses in statuses and metrics, for our errors."""

from formats import errors
from savedmodel.errors import ExecutionError, InputError
from savedmodel.protocol.errors import ServiceError

CODES = (
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
)
"""In the order of their numbers."""


class UnknownSignatureError(InputError):
    """A call names a signature that the model does not have."""


class PreconditionError(errors.CheckpointError):
    """A change of config is well formed, but does not suit what is being served now."""


_CODES_OF_ERRORS = (
    (TimeoutError, "DEADLINE_EXCEEDED"),
    (UnknownSignatureError | PreconditionError, "FAILED_PRECONDITION"),
    (errors.CheckpointNotFoundError | errors.TensorNotFoundError, "NOT_FOUND"),
    (errors.CorruptCheckpointError, "DATA_LOSS"),
    (errors.LimitError, "RESOURCE_EXHAUSTED"),
    (errors.UnsupportedError, "UNIMPLEMENTED"),
    (errors.StorageError | ServiceError, "UNAVAILABLE"),
    (errors.MismatchError | ExecutionError, "INVALID_ARGUMENT"),
    (errors.CheckpointError, "UNKNOWN"),
    (Exception, "INTERNAL"),
    (BaseException, "CANCELLED"),
)


def code_of(error: BaseException | None) -> str:
    """The status of a call that ended with this error, or with none."""
    return "OK" if error is None else next(code for kind, code in _CODES_OF_ERRORS if isinstance(error, kind))


def code_of_load(error: errors.CheckpointError | None) -> str:
    """The status of a version. An op that fails in its warm-up is no fault of the one who asks."""
    return "FAILED_PRECONDITION" if isinstance(error, ExecutionError) else code_of(error)
