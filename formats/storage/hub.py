"""Models on the Hugging Face Hub as read-only storage. Opening a file downloads it into the Hub's cache."""

import contextlib
import functools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from formats.errors import CheckpointError, CheckpointNotFoundError, StorageError, UnsupportedError
from formats.extras import require
from formats.storage.local import LocalFile
from formats.storage.seam import AccessDeniedError, Entry

PREFIX = "hf://"
_URL = re.compile(
    r"hf://(?P<repository>[\w.-]+/[\w.-]+)"
    r"(@(?P<revision>refs/(pr|convert)/[^/]+|[^/?]+))?"  # any other slash in a revision is written %2F
    r"(/(?P<file>[^\0?]*))?",
    re.ASCII | re.IGNORECASE,
)


class HubUnreachableError(StorageError):
    """The Hub gave no answer, or the client is in offline mode."""


class Location(NamedTuple):
    repository: str
    revision: str | None
    file: str  # "" is the top of the repository

    @property
    def url(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{PREFIX}{self.repository}{revision}/{self.file}".rstrip("/")


def parse(url: str) -> Location:
    match = _URL.fullmatch(url)
    if match is None or ".." in url.split("/"):
        # The URL is not repeated, since it may hold a token.
        raise UnsupportedError(
            "write the URL as hf://ORG/NAME[@REVISION][/FILE]. A token belongs in HF_TOKEN.", path="hf://..."
        )
    file = posixpath.normpath(f"/{(match['file'] or '').lstrip('/')}")[1:]
    return Location(match["repository"], match["revision"], file)


def pin(url: str) -> Location:
    """The same place, with the commit that its revision means now."""
    place = parse(url)
    with _translating_errors(url) as hub:
        found = hub.resolve_revision(place.repository, revision=place.revision and unquote(place.revision))
    return place._replace(revision=found.resolved)


def read_only(url: str) -> UnsupportedError:
    return UnsupportedError("the Hub is only read. Save to a directory, and `hf upload` that.", path=url)


class HubStorage:
    def open(self, path: str) -> LocalFile:
        if not parse(path).file or (found := self.stat(path)) is None or found.is_directory:
            raise CheckpointNotFoundError("the repository has no such file.", path=path)
        place = pin(path)
        with _translating_errors(path) as hub:
            file = LocalFile(hub.hf_hub_download(place.repository, place.file, revision=place.revision))
        file.path, file.version = path, found.version
        return file

    def stat(self, path: str) -> Entry | None:
        place = pin(path)
        directory, name = posixpath.split(place.file)
        siblings = self.list(place._replace(file=directory).url)
        return (
            next((each for each in siblings if each.name == name), None) if name else Entry("", True, 0, "")
        )

    def list(self, path: str, prefix: str = "") -> Sequence[Entry]:
        children = {
            Entry(entry.name.partition("/")[0], True, 0, "") if "/" in entry.name else entry
            for entry in self.walk(path)
            if entry.name.startswith(prefix)
        }
        return sorted(children)

    def walk(self, path: str) -> Sequence[Entry]:
        place = pin(path)
        top = place._replace(file="")
        try:
            sizes = _sizes_on_hub(top)
        except HubUnreachableError:
            if not (sizes := _sizes_in_cache(top)):
                raise
        start = f"{place.file}/" if place.file else ""
        return [
            Entry(name.removeprefix(start), False, size, str(place.revision))
            for name, size in sorted(sizes.items())
            if name.startswith(start)
        ]

    def delete(self, path: str) -> None:
        raise read_only(path)


@functools.lru_cache(maxsize=64)  # a commit never changes
def _sizes_on_hub(commit: Location) -> dict[str, int]:
    with _translating_errors(commit.url) as hub:
        info = hub.model_info(commit.repository, revision=commit.revision, files_metadata=True)
    return {file.rfilename: file.size or 0 for file in info.siblings}


def _sizes_in_cache(commit: Location) -> dict[str, int]:
    with _translating_errors(commit.url) as hub:
        folder = f"models--{commit.repository.replace('/', '--')}"
        snapshot = Path(
            os.path.expanduser(hub.constants.HF_HUB_CACHE), folder, "snapshots", f"{commit.revision}"
        )
        files = (path for path in snapshot.rglob("*") if path.is_file())
        return {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in files}


@contextlib.contextmanager
def _translating_errors(url: str) -> Iterator[Any]:
    """Gives the client library. Its own messages quote signed URLs, so ours repeat none of them."""
    hub = require("huggingface_hub", "hub", "an hf:// URL")
    try:
        yield hub
    except CheckpointError:
        raise
    except Exception as error:
        failure = _explain(error)
        failure.path = url
        raise failure from None


def _explain(error: Exception) -> CheckpointError:
    errors = require("huggingface_hub.errors", "hub", "an hf:// URL")
    status = getattr(getattr(error, "response", None), "status_code", None)
    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return AccessDeniedError(f"the model is gated. Accept its terms on its page, and {log_in}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointNotFoundError("the repository has no such branch, tag or commit.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        return CheckpointNotFoundError(f"the Hub has no such model or revision. If it is private, {log_in}.")
    if status in (401, 403):
        return AccessDeniedError(f"the Hub denies access (status {status}). Check the name, and {log_in}.")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return StorageError(f"cannot write to the Hub's cache (HF_HOME): {error.strerror}.")
    if status:
        return HubUnreachableError(
            f"the Hub answers with status {status}, and its cache lacks this. Try later."
        )
    if require("huggingface_hub", "hub", "an hf:// URL").is_offline_mode():
        return HubUnreachableError("it is not in the Hub's cache, and HF_HUB_OFFLINE forbids a download.")
    cause = type(error.__cause__ or error).__name__
    return HubUnreachableError(f"it is not in the Hub's cache, and the request for it failed ({cause}).")
