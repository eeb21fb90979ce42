"""Turns an exception of obstore's into an error that names the cause.

obstore's messages quote URLs and response bodies, which may hold credentials. So an error here is made only
of a status, fixed words, a region and a key, and is never chained to the original.
"""

import re
from typing import NamedTuple

from formats.errors import CheckpointError, CheckpointNotFoundError, StorageError, already_exists
from formats.storage.seam import AccessDeniedError

MOST_RETRIES = 20  # that obstore makes itself
_ARCHIVED = "the object is in an archive tier. Have the store bring it back first"
_EXPIRED = "the credentials have expired. Renew them"
_STATE_BY_CODE = {
    "BlobArchived": _ARCHIVED,
    "BlobBeingRehydrated": _ARCHIVED,
    "InvalidObjectState": _ARCHIVED,
    "ExpiredToken": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "InvalidToken": "the session token is not valid. Renew or unset it",
    "RequestTimeTooSkewed": "this machine's clock is too far from the store's. Set it",
    "BlobImmutableDueToPolicy": "a retention policy protects the object. Use another name",
    "LeaseIdMissing": "someone holds a lease on the object. Use another name",
}
_PASSING_CODES = ("ConditionalRequestConflict", "OperationAborted", "RequestTimeout")
_OTHER_CODES = """AccessDenied AuthenticationFailed AuthorizationHeaderMalformed
    AuthorizationPermissionMismatch BlobAlreadyExists ContainerNotFound EntityTooLarge InvalidAccessKeyId
    InvalidBucketName KeyTooLongError NoSuchBucket NotImplemented ServerBusy SignatureDoesNotMatch SlowDown"""
_CODE = re.compile(f"<Code>({'|'.join([*_STATE_BY_CODE, *_PASSING_CODES, *_OTHER_CODES.split()])})</Code>")

REGION_NAME = "[a-z0-9-]{1,32}"
_CHECK_NETWORK = "Check the network and the endpoint"
# For a failure with no status: the first mark that is in its text gives the cause and the advice.
_SYMPTOMS = {
    "BareRedirect": ("the bucket is in another region", "Set AWS_REGION to the bucket's"),
    "InvalidCertificate": (
        "the server's certificate is not trusted",
        "Name its CA in AWS_CA_BUNDLE or the like",
    ),
    "ConnectionRefused": ("the connection was refused", _CHECK_NETWORK),
    "dns error": ("the host name is unknown", _CHECK_NETWORK),
    "TimedOut": ("the request timed out", _CHECK_NETWORK),
    "ConnectionReset": ("the connection was reset", _CHECK_NETWORK),
    "Incomplete": ("the answer was cut short", _CHECK_NETWORK),
    "BadScheme": ("the endpoint is not HTTPS", "Allow that with AWS_ALLOW_HTTP=true or the like"),
    "HTTP error": ("the connection failed", _CHECK_NETWORK),
    "InvalidUri": (
        "the endpoint or the region makes no valid URL",
        "An endpoint starts with https:// or http://",
    ),
    "InvalidHeaderValue": ("a credential holds a line break or another invalid character", "Set it again"),
    "Missing SecretAccessKey": ("AWS_ACCESS_KEY_ID is set without AWS_SECRET_ACCESS_KEY", "Set both"),
    "Missing AccessKeyId": ("AWS_SECRET_ACCESS_KEY is set without AWS_ACCESS_KEY_ID", "Set both"),
    "Account must be specified": ("no storage account is named", "Set AZURE_STORAGE_ACCOUNT_NAME"),
    "Invalid Access Key": ("AZURE_STORAGE_ACCOUNT_KEY is not base64", "Set it again"),
    "service account": ("Google's credentials cannot be read", "Check GOOGLE_APPLICATION_CREDENTIALS"),
    "Config error": ("a setting in the environment has an invalid value", "Check the store's variables"),
    "invalid list response": ("the answer is no listing", "Check that the endpoint is the store's"),
    "non-partial response": (
        "the answer is not the range that was asked for",
        "Check the endpoint and any proxy",
    ),
}


class EmptyRangeError(StorageError):
    """The object has no byte in the range."""


class ReplacedError(StorageError):
    """The object is no longer the version that a request was conditional on."""


class InterruptedUploadError(StorageError):
    """A streamed upload met a passing fault. Its bytes are gone, so only a new save can send them again."""


class OddKeyError(StorageError):
    """A listing met a key that obstore takes for no path, and so gave none of the others."""


class Fault(NamedTuple):
    """A failed request, as obstore tells of it."""

    kind: str  # the exception's class
    text: str  # never shown
    status: int | None
    code: str | None
    retries: int  # those that obstore made itself

    @property
    def region(self) -> str | None:
        """The bucket's region, if the answer names it."""
        found = re.search(f"<Region>({REGION_NAME})</Region>", self.text)
        return found[1] if found else None

    @property
    def is_worth_retrying(self) -> bool:
        """obstore retries no cut listing, no write that may have arrived, and no passing 400 or 409."""
        is_network = not self.status and "HTTP error" in self.text and "BadScheme" not in self.text
        return self.code in _PASSING_CODES or (is_network and self.retries < MOST_RETRIES)


def diagnose(error: BaseException) -> Fault:
    text = str(error)
    status = re.search(r"non-2xx status code: (\d{3})", text)
    retries = re.search(r", after (\d+) retries", text)
    code = _CODE.search(text)
    return Fault(
        type(error).__name__,
        text,
        int(status[1]) if status else None,
        code[1] if code else None,
        int(retries[1]) if retries else 0,
    )


def explain(fault: Fault, kind: str, url: str, doing: str, attempts: int) -> CheckpointError:
    """`kind` is the request's, and `doing` is what it was for, as in "cannot open it"."""
    status = f"status {fault.status}{f', {fault.code}' if fault.code else ''}"
    tried = f", after {attempts} attempts" if attempts > 1 else ""
    if "token request" in fault.text or "credential provider" in fault.text:
        return StorageError(
            f"cannot {doing}: no credentials could be had{f' ({status})' if fault.status else ''}. Set "
            "them or log in again. For a public bucket, set AWS_SKIP_SIGNATURE=true or the like."
        )
    if fault.code in ("NoSuchBucket", "ContainerNotFound"):
        return CheckpointNotFoundError(f"the bucket does not exist ({status}).")
    if fault.code in _STATE_BY_CODE:
        return StorageError(f"cannot {doing} ({status}): {_STATE_BY_CODE[fault.code]}.")
    if region := fault.region:
        return StorageError(f"cannot {doing}: the bucket is in another region. Set AWS_REGION={region}.")
    if fault.kind == "InvalidPathError":
        key = re.search(r'Path "(.{0,1024}?)" contained', fault.text, re.DOTALL)
        return OddKeyError(
            f"cannot {doing}: the key {repr(key[1]) if key else 'of an object'} is no valid path: it has "
            "'//', a '.' or '..' part, or a control character. Rename it, or give a checkpoint's own URL."
        )
    if fault.kind == "FileNotFoundError" and kind != "put":
        return CheckpointNotFoundError(f"cannot {doing}: no such object (status 404).")
    # obstore calls every 409 "already exists", whatever the request was.
    is_taken = fault.status != 409 or fault.code in (None, "BlobAlreadyExists")
    if fault.kind == "AlreadyExistsError" and kind == "put" and is_taken:
        return already_exists(url)
    if fault.kind == "PreconditionError":
        return ReplacedError(
            f"cannot {doing}: the object has been replaced since it was opened (status 412). Restore again."
        )
    if fault.status in (401, 403):
        may_be_missing = fault.status == 403 and kind in ("get", "head")
        more = " The object may also be missing: that is the answer to those who may not list the bucket."
        return AccessDeniedError(
            f"cannot {doing}: access is denied ({status}). Check the credentials and their permissions."
            + (more if may_be_missing else "")
        )
    if fault.status == 501 and kind == "put":
        advice = "If the store has no conditional writes, set AWS_CONDITIONAL_PUT=disabled."
        return StorageError(f"cannot {doing}: {status}{tried}. {advice}")
    if fault.status:
        return (EmptyRangeError if fault.status == 416 else StorageError)(f"cannot {doing}: {status}{tried}.")
    for mark, (cause, advice) in _SYMPTOMS.items():
        if mark in fault.text:
            return StorageError(f"cannot {doing}: {cause}{tried}. {advice}.")
    return StorageError(f"cannot {doing}: the store's client failed with {fault.kind}{tried}.")
