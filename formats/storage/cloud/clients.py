"""obstore's clients, set up from the environment and shared by the whole process."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from formats.errors import StorageError, UnsupportedError
from formats.storage.cloud import credentials
from formats.storage.cloud.faults import MOST_RETRIES

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_AMAZON = "https://s3.amazonaws.com"
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_RETRY_VARIABLE = "SAVEDMODEL_RETRY_SECONDS"
_ARGUMENTS = {"s3": credentials.for_aws, "gs": credentials.for_google, "az": credentials.for_azure}
_runtime_owner: int | None = None
_Environment = tuple[tuple[str, str], ...]
_regions: dict[tuple[str, _Environment], str] = {}  # as S3 has corrected them, by bucket


def retry_seconds() -> float:
    """How long after a request's first attempt another may start."""
    text = os.environ.get(_RETRY_VARIABLE) or "120"
    if not text.replace(".", "", 1).isdecimal():
        raise StorageError(f"{_RETRY_VARIABLE} must be a number of seconds, not {text!r}.")
    return min(float(text), 86400)


def check_process() -> None:
    """obstore's threads do not survive a fork, and a request would wait for them for ever."""
    global _runtime_owner
    _runtime_owner = _runtime_owner or os.getpid()
    if _runtime_owner != os.getpid():
        raise StorageError(
            "a forked child cannot use buckets once its parent has. Finish restoring before the fork, "
            "leave buckets to the children, or start them with 'spawn'."
        )


def can_create_only(scheme: str) -> bool:
    """Whether an upload may be told to fail if its object exists. Some copies of S3 cannot do that."""
    return scheme != "s3" or os.environ.get("AWS_CONDITIONAL_PUT", "").strip() != "disabled"


def connect(scheme: str, bucket: str, *, uploading: bool = False) -> "ObjectStore":
    """The same client, and so the same connections, until the environment changes."""
    if importlib.util.find_spec("obstore") is None:
        raise UnsupportedError(
            'buckets need the cloud extra. In your clone of savedmodel, run: pip install ".[cloud]"'
        )
    environment = _environment(scheme)
    region = _regions.get((bucket, environment)) if scheme == "s3" else None
    return _client(scheme, bucket, uploading, retry_seconds(), environment, region)


def use_region(bucket: str, region: str) -> None:
    """Later clients of this S3 bucket go to `region`, until the environment changes."""
    _regions[bucket, _environment("s3")] = region


def bucket_address(bucket: str) -> str:
    """The HTTP URL of an S3 bucket."""
    settings = dict(_environment("s3"))
    client: Any = connect("s3", bucket)
    named = [client.config.get("endpoint"), *map(settings.get, _ENDPOINT_VARIABLES)]
    endpoint = next(filter(None, named), None)
    if endpoint and credentials.is_true(settings.get("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")):
        return str(endpoint)
    return f"{(endpoint or _AMAZON).rstrip('/')}/{bucket}"


def _environment(scheme: str) -> _Environment:
    return tuple(item for item in os.environ.items() if item[0].startswith(_PREFIXES[scheme]))


@functools.lru_cache(maxsize=64)
def _client(
    scheme: str, bucket: str, uploading: bool, deadline: float, environment: _Environment, region: str | None
) -> "ObjectStore":
    from obstore import store

    settings = {name.removeprefix(_PREFIXES[scheme]): value for name, value in environment if value}
    arguments = _ARGUMENTS[scheme](settings)
    if scheme == "s3":  # a bulk delete would hide its failure in the body of a successful answer
        arguments["disable_bulk_delete"] = True
    if region:
        arguments["region"] = region
    endpoints = [value for name, value in settings.items() if "ENDPOINT" in name or name == "BASE_URL"]
    endpoints.append(arguments.get("endpoint", ""))
    # obstore's own timeout covers the body too, which fails a slow link. A silent one should fail.
    options: dict[str, Any] = {"timeout": "10m"} if uploading else {"timeout": "10m", "read_timeout": "30s"}
    options["allow_http"] = credentials.is_true(
        settings.get("ALLOW_HTTP") or settings.get("STORAGE_USE_EMULATOR")
    ) or any(endpoint.lower().startswith("http://") for endpoint in endpoints)
    if "CA_BUNDLE" in settings:
        try:
            options["root_certificate"] = Path(settings["CA_BUNDLE"]).read_bytes()
        except OSError as error:
            raise StorageError(f"cannot read {_PREFIXES[scheme]}CA_BUNDLE: {error.strerror}.") from None
    backoff = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=15), "base": 2}
    retry = {"max_retries": MOST_RETRIES, "retry_timeout": timedelta(seconds=deadline), "backoff": backoff}
    kind: Any = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[scheme]
    with _without([name for name, value in environment if not value]):
        client: ObjectStore = kind(bucket, client_options=options, retry_config=retry, **arguments)
    return client


@contextlib.contextmanager
def _without(variables: Sequence[str]) -> Iterator[None]:
    """Hide empty variables from obstore, which would use them. To each cloud's own tools they are unset."""
    try:
        for name in variables:
            os.unsetenv(name)
        yield
    finally:
        for name in variables:
            os.putenv(name, "")
