"""What a bucket's URL means. One that may hold a secret is refused without being repeated."""

import posixpath
import re
from typing import NamedTuple

from formats.errors import UnsupportedError

SCHEMES = ("s3", "gs", "az")
_BUCKET = re.compile(r"[A-Za-z0-9$][A-Za-z0-9._-]*")
_QUERY = re.compile(r"\?.*=", re.DOTALL)


class BucketUrl(NamedTuple):
    scheme: str
    bucket: str
    key: str  # "" is the top of the bucket


def parse(url: str) -> BucketUrl:
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    shown = f"{scheme}://..."
    if scheme.lower() not in SCHEMES:
        raise UnsupportedError(
            "only s3://, gs://, az:// and hf:// URLs can be used. Download the files first.", path=shown
        )
    if not _BUCKET.fullmatch(bucket) or _QUERY.search(key):
        raise UnsupportedError(
            f"write the URL as {scheme}://BUCKET/KEY. Credentials, signatures and endpoints "
            "belong in the environment.",
            path=shown,
        )
    if ".." in key.split("/") or re.search(r"[\0-\x1f\x7f\ud800-\udfff]", key):
        raise UnsupportedError("a key must be Unicode text without control characters or '..'.", path=url)
    return BucketUrl(scheme.lower(), bucket, posixpath.normpath(f"/{key.lstrip('/')}")[1:])
