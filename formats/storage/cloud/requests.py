"""Makes a request to a bucket, counts it, and retries it where obstore does not or in the right region."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from formats.errors import CheckpointError, located
from formats.storage.cloud import clients, faults, regions, urls

_Result = TypeVar("_Result")

KINDS = ("get", "head", "list", "put", "delete")
_ATTEMPTS = 6
_counts = dict.fromkeys(KINDS, 0)  # no lock, which a fork could leave held: the GIL covers one addition


def counts() -> dict[str, int]:
    return dict(_counts)


def request(
    kind: str, url: str, doing: str, send: Callable[[], _Result], *, is_repeatable: bool = True
) -> _Result:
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
                fault = faults.diagnose(error)
            attempts += 1
            if not is_repeatable:
                failure = faults.explain(fault, kind, url, doing, attempts + fault.retries)
                raise faults.InterruptedUploadError(failure.message) if fault.is_worth_retrying else failure
            if attempts == 1 and _correct_region(kind, url, fault):
                continue
            is_late = attempts == _ATTEMPTS or time.monotonic() - started >= clients.retry_seconds()
            if is_late or not fault.is_worth_retrying:
                raise faults.explain(fault, kind, url, doing, attempts + fault.retries)
            time.sleep(random.uniform(0, 0.1 * 2**attempts))


def _correct_region(kind: str, url: str, fault: faults.Fault) -> bool:
    scheme, bucket, _ = urls.parse(url)
    if region := scheme == "s3" and regions.find_region(bucket, kind, fault):
        clients.use_region(bucket, region)
    return bool(region)
