"""Makes a request, counts it, and words its failure.

obstore's messages quote URLs and response bodies, which may hold credentials. So an error here is made
only of a status and fixed words, and has no cause.
"""

import random
import re
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from formats.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    StorageError,
    already_exists,
    located,
)
from formats.storage.cloud import clients
from formats.storage.seam import AccessDeniedError

_Result = TypeVar("_Result")

KINDS = ("get", "head", "list", "put", "delete")
_ATTEMPTS = 6
_counts = dict.fromkeys(KINDS, 0)  # no lock, which a fork could leave held: the GIL covers one addition

_CODES = re.compile(
    "<Code>(AccessDenied|AuthenticationFailed|AuthorizationHeaderMalformed|AuthorizationPermissionMismatch"
    "|ContainerNotFound|EntityTooLarge|ExpiredToken|InvalidAccessKeyId|InvalidObjectState|InvalidToken"
    "|NoSuchBucket|RequestTimeTooSkewed|ServerBusy|SignatureDoesNotMatch|SlowDown)</Code>"
)
_SYMPTOMS = {
    "ConnectionRefused": "the connection was refused",
    "dns error": "the host name is unknown",
    "InvalidCertificate": "the server's certificate is not trusted",
    "TimedOut": "the request timed out",
    "ConnectionReset": "the connection was reset",
    "Incomplete": "the answer was cut short",
    "BareRedirect": "the bucket is in another region than AWS_REGION says",
}


class EmptyRangeError(StorageError):
    """The object has no byte in the range."""


class _Fault(NamedTuple):
    kind: str  # the exception's class
    status: int | None
    code: str | None
    symptom: str | None
    retries: int
    is_network: bool


def counts() -> dict[str, int]:
    return dict(_counts)


def request(kind: str, url: str, doing: str, send: Callable[[], _Result]) -> _Result:
    with located(url):
        clients.check_process()
        _counts[kind] += 1
        started, attempts = time.monotonic(), 0
        while True:
            try:
                return send()
            except CheckpointError:
                raise
            except BaseException as error:
                # obstore panics, which is no `Exception`, on settings that make an invalid request.
                if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                    raise
                fault = _diagnose(error)
            attempts += 1
            # obstore does not retry a cut listing or refusal, or a write that may have arrived.
            is_ours = fault.is_network and not fault.retries
            if not is_ours or attempts == _ATTEMPTS or time.monotonic() - started >= clients.retry_seconds():
                raise _error(fault, kind, url, doing, attempts + fault.retries)
            time.sleep(random.uniform(0, 0.1 * 2**attempts))


def _diagnose(error: BaseException) -> _Fault:
    text = str(error)
    status = re.search(r"non-2xx status code: (\d{3})", text)
    retries = re.search(r", after (\d+) retries", text)
    code = _CODES.search(text)
    return _Fault(
        type(error).__name__,
        int(status[1]) if status else None,
        code[1] if code else None,
        next((words for mark, words in _SYMPTOMS.items() if mark in text), None),
        int(retries[1]) if retries else 0,
        not status and "HTTP error" in text,
    )


def _error(fault: _Fault, kind: str, url: str, doing: str, attempts: int) -> CheckpointError:
    status = f"status {fault.status}{f', {fault.code}' if fault.code else ''}"
    if fault.code in ("NoSuchBucket", "ContainerNotFound"):
        return CheckpointNotFoundError(f"the bucket does not exist ({status}).")
    if fault.kind == "FileNotFoundError" and kind != "put":
        return CheckpointNotFoundError(f"cannot {doing}: no such object (status 404).")
    if fault.kind == "AlreadyExistsError":
        return already_exists(url)
    if fault.kind == "PreconditionError":
        return StorageError(
            f"cannot {doing}: the object has been replaced since it was opened (status 412). Restore again."
        )
    if fault.status in (401, 403):
        may_be_missing = fault.status == 403 and kind in ("get", "head")
        more = " The object may also be missing: that is the answer to those who may not list the bucket."
        return AccessDeniedError(
            f"cannot {doing}: access is denied ({status}). Check the credentials and their permissions."
            + (more if may_be_missing else "")
        )
    tried = f", after {attempts} attempts" if attempts > 1 else ""
    if fault.status:
        failure = EmptyRangeError if fault.status == 416 else StorageError
        return failure(f"cannot {doing}: {status}{tried}.")
    symptom = fault.symptom or f"the request failed with {fault.kind}"
    return StorageError(
        f"cannot {doing}: {symptom}{tried}. Check the network, the endpoint, and that credentials are set."
    )
