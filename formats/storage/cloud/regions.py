"""Finds the region of an S3 bucket that has refused a request for being sent to another."""

import re

from formats.storage.cloud import clients
from formats.storage.cloud.faults import REGION_NAME, Fault

_TIMEOUT_SECONDS = 10


def find_region(bucket: str, kind: str, fault: Fault) -> str | None:
    """None if the fault of this kind of request is not about the region, or the store names none."""
    if fault.region:
        return fault.region
    # A redirect, and the refusal of a HEAD, name it only in a header, which obstore does not pass on.
    is_silent = "BareRedirect" in fault.text or (kind == "head" and fault.status == 400)
    return _ask_store(clients.bucket_address(bucket)) if is_silent else None


def _ask_store(address: str) -> str | None:
    """S3 tells anyone, even in a refusal, so no credentials are sent."""
    import http.client
    import urllib.request

    opener = urllib.request.OpenerDirector()  # with no handler of errors or redirects, each is an answer
    for handler in (urllib.request.ProxyHandler, urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
        opener.add_handler(handler())
    try:
        with opener.open(urllib.request.Request(address, method="HEAD"), timeout=_TIMEOUT_SECONDS) as answer:
            region: str = answer.headers.get("x-amz-bucket-region", "")
    except (OSError, ValueError, http.client.HTTPException):
        return None
    return region if re.fullmatch(REGION_NAME, region) else None
