"""Models on the Hugging Face Hub as read-only storage, through `huggingface_hub` and its cache."""

import contextlib
import glob
import hashlib
import json
import logging
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from formats import storage
from formats.errors import CheckpointError, CheckpointNotFoundError, StorageError, UnsupportedError
from formats.extras import require
from formats.storage import download_process
from formats.storage.downloads import ATTEMPTS, HubFile, bad_downloads
from formats.storage.local import LocalFile
from formats.storage.seam import AccessDeniedError, Entry, File
from formats.storage.threads import Background

PREFIX = "hf://"
_URL = re.compile(
    r"hf://(models/(?=[\w.-]+/[\w.-]))?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(@(?P<revision>refs/(pr|convert)/[^/]+|[^/?]+))?"  # any other slash in a revision is written %2F
    r"(/(?P<file>[^\0?]*))?",
    re.ASCII | re.IGNORECASE,
)
_SHA256, _COMMIT = re.compile(r"[0-9a-f]{64}"), re.compile(r"[0-9a-f]{40}")
_BLOB = re.compile(r"(?:\A|/)(?:model|dataset|space)s--[^/]+/blobs/([0-9a-f]{64})\Z")
_GIT_BLOB = re.compile(r"/blobs/([0-9a-f]{40})\Z")
_READ_WHOLE = re.compile(r"(\.(index|json|pb|pbtxt|txt|metadata)|SHA256SUMS)\Z")
# What Transformers and Diffusers load, each in its order of preference.
_FIRST_CHOICES = (
    ("model.safetensors", "model.safetensors.index.json"),
    ("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
)
_LISTING_VERSION = 1
_SECONDS_IF_CACHED, _SECONDS_IF_NOT = 3, 30  # how long the Hub has to answer a question
_OUTAGE_SECONDS = 15
_MOST_LINKS = 8
_LARGE_BYTES = 16 << 20  # worth the start of the download process
_Answer = TypeVar("_Answer")
log = logging.getLogger("restore")


class HubUnreachableError(StorageError):
    """The Hub gave no answer, or the client is in offline mode."""


class _HubStalledError(HubUnreachableError):
    """It kept us waiting, and so is not asked again for a while what the cache can answer."""


class HubUrl(NamedTuple):
    repository: str
    revision: str | None
    file: str  # "" is the top of the repository

    @property
    def url(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{PREFIX}{self.repository}{revision}/{self.file}".rstrip("/")


class _Listing(NamedTuple):
    files: dict[str, tuple[int, str | None]]  # by path: the size, or 0 if unknown, and the SHA-256
    outage: HubUnreachableError | None = None  # why it has only the files that happen to be cached
    git_ids: Mapping[str, str] = {}  # by path: Git's SHA-1, of the small files that it holds itself


# By commit, which never changes.
_listings: dict[HubUrl, _Listing] = {}
_outages: dict[HubUrl, tuple[float, HubUnreachableError]] = {}  # the latest, and its time


def parse(url: str) -> HubUrl:
    match = _URL.fullmatch(url)
    if match is None or ".." in url.split("/"):
        # The URL is not repeated, since it may hold a token.
        raise UnsupportedError(
            "write the URL as hf://ORG/NAME[@REVISION][/FILE]. A token belongs in HF_TOKEN.", path="hf://..."
        )
    file = posixpath.normpath(f"/{(match['file'] or '').lstrip('/')}")[1:]
    return HubUrl(match["repository"], match["revision"], file)


def pin(url: str) -> HubUrl:
    """The same place, with the commit that its revision means now, or in an outage last meant."""
    place = parse(url)
    if _COMMIT.fullmatch(place.revision or ""):
        return place

    def resolve(hub: Any, *, offline: bool = False) -> HubUrl:
        revision = place.revision and unquote(place.revision)
        found = hub.resolve_revision(place.repository, revision=revision, local_files_only=offline)
        return place._replace(revision=found.resolved)

    cached = None
    with contextlib.suppress(HubUnreachableError), _translating_errors(url) as hub:
        cached = resolve(hub, offline=True)
        if hub.is_offline_mode():
            return cached
    if cached and isinstance(_outage(cached), _HubStalledError):
        return cached
    try:
        return _ask(url, resolve, is_hurried=cached is not None)
    except HubUnreachableError as error:
        if cached is None:
            raise
        if not _outage(cached):
            log.warning("The Hub does not answer for %s, so its cached commit is used.", place.repository)
        _outages[cached._replace(file="")] = time.monotonic(), error
        return cached


def _outage(place: HubUrl) -> HubUnreachableError | None:
    """The failure of a recent question about this commit."""
    when, error = _outages.get(place._replace(file=""), (0.0, None))
    return error if time.monotonic() < when + _OUTAGE_SECONDS else None


def read_only(url: str) -> UnsupportedError:
    return UnsupportedError("the Hub is only read. Save to a directory, and `hf upload` that.", path=url)


def sha256_of(path: str) -> str | None:
    """The Hub's digest of a file, by its URL or by a path into the cache. The Hub has none of small files."""
    if path.startswith(PREFIX):
        place = pin(path)
        if listed := _listing(place).files.get(place.file, (0, None))[1]:
            return listed
        path = _cached_path(place) or ""
    # A blob may in turn be a link into a store that has other hashes for names.
    return next((found[1] for each in _links_from(path) if (found := _BLOB.search(each))), None)


def fetch(url: str) -> str:
    """Download one file unless it is cached, and give its path in the snapshot of its commit."""
    place = pin(url)
    with contextlib.closing(HubStorage().open(place.url)) as file:
        if isinstance(file, HubFile):
            file.wait()
    if not (path := _cached_path(place)):
        raise StorageError("it has left the Hub's cache meanwhile. Try again.", path=url)
    return path


def evict(url: str, *, unless: str | None = None) -> bool:
    """Take a damaged file out of the cache, `unless` this digest of it is the Hub's. Says whether it did."""
    if not url.startswith(PREFIX) or sha256_of(url) in (None, unless):
        return False
    return _Origin(pin(url)).evict()


def _links_from(path: str) -> Iterator[str]:
    """The path, and each that a link leads on to."""
    for _ in range(_MOST_LINKS if path else 0):
        yield os.path.abspath(path)
        if not os.path.islink(path):
            return
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.readlink(path))


def _cached_path(place: HubUrl) -> str | None:
    with _translating_errors(place.url) as hub:
        found = hub.try_to_load_from_cache(place.repository, place.file, revision=place.revision)
    return os.path.expanduser(found) if isinstance(found, str) else None


class HubStorage:
    def open(self, path: str) -> File:
        """A large file is downloaded when it is wanted. Others are by the time that this returns."""
        place = pin(path) if parse(path).file else None
        if place is None or place.file not in _listing(place).files:
            raise CheckpointNotFoundError("the repository has no such file.", path=path)
        origin = _Origin(place)
        if cached := _cached_path(place):
            file = LocalFile(cached)
        elif described := origin.describe_if_large():
            size, sha256 = described
            remote = HubFile(path, size, str(place.revision), sha256, origin)
            if not _READ_WHOLE.search(place.file):
                return remote
            file = remote.wait()
        else:
            file = LocalFile(origin.download_small())
        file.path, file.version = path, str(place.revision)
        return file

    def stat(self, path: str) -> Entry | None:
        place = pin(path)
        directory, name = posixpath.split(place.file)
        siblings = _children(place._replace(file=directory), name)
        return (
            next((each for each in siblings if each.name == name), None) if name else Entry("", True, 0, "")
        )

    def list(self, path: str, prefix: str = "") -> Sequence[Entry]:
        place = pin(path)
        children = _children(place, prefix)
        # What a folder means depends on all of its files. Some other file must not win because it is cached.
        if (outage := _listing(place).outage) and not _has_first_choice(place, children):
            raise HubUnreachableError(outage.message, path=path)
        return children

    def walk(self, path: str) -> Sequence[Entry]:
        return _below(pin(path))

    def delete(self, path: str) -> None:
        raise read_only(path)


def _has_first_choice(folder: HubUrl, cached: Sequence[Entry]) -> bool:
    """Whether a library's model is cached, and the cache knows the Hub to lack the file that it prefers."""

    def is_absent(name: str) -> bool:
        with _translating_errors(folder.url) as hub:
            found = hub.try_to_load_from_cache(
                folder.repository, posixpath.join(folder.file, name), revision=folder.revision
            )
            return found is hub._CACHED_NO_EXIST

    names = {entry.name for entry in cached}
    return any(first in names or (second in names and is_absent(first)) for first, second in _FIRST_CHOICES)


def _below(place: HubUrl) -> list[Entry]:
    start = f"{place.file}/" if place.file else ""
    return [
        Entry(name.removeprefix(start), False, size, str(place.revision))
        for name, (size, _) in sorted(_listing(place).files.items())
        if name.startswith(start)
    ]


def _children(place: HubUrl, prefix: str) -> list[Entry]:
    entries = (entry for entry in _below(place) if entry.name.startswith(prefix))
    return sorted({Entry(x.name.partition("/")[0], True, 0, "") if "/" in x.name else x for x in entries})


def _listing(place: HubUrl) -> _Listing:
    commit = place._replace(file="")
    if known := _listings.get(commit):
        return known
    remembered = _remembered_listing(commit)
    outage = _outage(commit)
    if not isinstance(outage, _HubStalledError):
        try:
            return _listings.setdefault(
                commit, _fetch_listing(commit, is_hurried=bool(remembered or _cached_files(commit)))
            )
        except HubUnreachableError as error:
            outage, _outages[commit] = error, (time.monotonic(), error)
    if remembered:
        return _listings.setdefault(commit, remembered)
    if not (files := _cached_files(commit)):
        raise HubUnreachableError(outage.message, path=place.url)
    return _Listing(files, outage)


def _fetch_listing(commit: HubUrl, *, is_hurried: bool) -> _Listing:
    def describe(hub: Any) -> Any:
        return hub.model_info(commit.repository, revision=commit.revision, files_metadata=True)

    siblings = _ask(commit.url, describe, is_hurried=is_hurried).siblings
    files = {file.rfilename: (file.size or 0, file.lfs.sha256 if file.lfs else None) for file in siblings}
    with contextlib.suppress(OSError):
        staged = (path := _listing_path(commit)).with_suffix(f".{os.urandom(8).hex()}")
        staged.write_text(json.dumps({"version": _LISTING_VERSION, "files": files}))
        staged.replace(path)
    git_ids = {file.rfilename: file.blob_id for file in siblings if file.blob_id and not file.lfs}
    _link_cached_blobs(commit, git_ids | {name: sha256 for name, (_, sha256) in files.items() if sha256})
    return _Listing(files, git_ids=git_ids)


def _link_cached_blobs(commit: HubUrl, blobs: Mapping[str, str]) -> None:
    """Add to a commit's snapshot the files that the cache has from other commits. `blobs` is by path.

    The branch now leads here. Without these, a push to a README would leave no model for the next outage.
    """
    hub = require("huggingface_hub", "hub", "an hf:// URL")
    folder = Path(hub.constants.HF_HUB_CACHE, f"models--{commit.repository.replace('/', '--')}").expanduser()
    cached = {blob.name: blob for blob in folder.glob("blobs/*")}
    for name, blob in blobs.items():
        if blob in cached and storage.is_inside(name):
            with contextlib.suppress(OSError):  # as when it is there already
                link = folder / "snapshots" / str(commit.revision) / name
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(os.path.relpath(cached[blob], link.parent))


def _listing_path(commit: HubUrl) -> Path:
    hub = require("huggingface_hub", "hub", "an hf:// URL")
    assets = hub.constants.HF_ASSETS_CACHE  # the default is that of the time of the import
    directory = hub.cached_assets_path("savedmodel", commit.repository, "listings", assets_dir=assets)
    return Path(directory, f"{commit.revision}.json")


def _remembered_listing(commit: HubUrl) -> _Listing | None:
    """The one that an earlier load kept, or else `snapshot_download`."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(_listing_path(commit).read_bytes())
        if kept["version"] == _LISTING_VERSION:
            return _Listing({name: (size, sha256) for name, (size, sha256) in dict(kept["files"]).items()})
    with contextlib.suppress(CheckpointError), _translating_errors(commit.url) as hub:
        tree = hub.get_cached_repo_tree(commit.repository, revision=commit.revision)
        return _Listing({file.path: (file.size, None) for file in tree})
    return None


def _cached_files(commit: HubUrl) -> dict[str, tuple[int, str | None]]:
    with contextlib.suppress(CheckpointError), _translating_errors(commit.url) as hub:
        snapshot = Path(
            hub.snapshot_download(commit.repository, revision=commit.revision, local_files_only=True)
        )
        files = (path for path in snapshot.rglob("*") if path.is_file())
        return {path.relative_to(snapshot).as_posix(): (path.stat().st_size, None) for path in files}
    return {}


class _Origin:
    """One file of one commit."""

    def __init__(self, place: HubUrl) -> None:
        self._place = place
        self._location: str | None = None  # where the Hub has sent a request for it on to

    def _url(self, hub: Any) -> str:
        return str(hub.hf_hub_url(self._place.repository, self._place.file, revision=self._place.revision))

    def describe_if_large(self) -> tuple[int, str] | None:
        """Its size and SHA-256. The Hub has no digest of a small file, and a mirror may list neither."""
        files, is_in_outage = _listing(self._place).files, _outage(self._place) is not None
        size, sha256 = files[self._place.file]
        # In an outage this fails in seconds, where the client would take minutes to give up a download.
        if is_in_outage or not (size and sha256):
            told = _ask(
                self._place.url, lambda hub: hub.get_hf_file_metadata(self._url(hub)), is_hurried=is_in_outage
            )
            size = size or told.size or 0
            sha256 = sha256 or (told.etag if _SHA256.fullmatch(told.etag or "") else None)
            files[self._place.file] = size, sha256
        return (size, sha256) if size and sha256 else None

    def read_range(self, buffer: memoryview, offset: int) -> bool:
        # A download follows a failure here. That retries, and words the error.
        with contextlib.suppress(CheckpointError), _translating_errors(self._place.url) as hub:
            url = self._url(hub)
            headers = {} if self._location else hub.utils.build_hf_headers()  # the token is for the Hub alone
            headers |= {"Range": f"bytes={offset}-{offset + len(buffer) - 1}", "Accept-Encoding": "identity"}
            with hub.get_session().stream(
                "GET", self._location or url, headers=headers, follow_redirects=True, timeout=_SECONDS_IF_NOT
            ) as answer:
                if answer.status_code != 206 and (answer.status_code != 200 or offset):
                    return False
                if answer.history and "authorization" not in answer.request.headers:
                    self._location = str(answer.url)  # requests there do not count towards the Hub's limit
                for data in answer.iter_bytes():
                    count = min(len(data), len(buffer))
                    buffer[:count], buffer = data[:count], buffer[count:]
                    if not buffer and answer.status_code == 200:
                        break
                return not buffer
        return False

    def download(self, on_bytes: Callable[[int], None]) -> str:
        repository, commit, file = self._place
        is_large = _listing(self._place).files[file][0] >= _LARGE_BYTES
        download = download_process.download if is_large else download_process.download_here
        with _translating_errors(self._place.url) as hub:
            return download(hub, {"repo_id": repository, "filename": file, "revision": commit}, on_bytes)

    def download_small(self) -> str:
        """Git's SHA-1 checks only the download: people edit the configs in their caches."""
        listed, found = _listing(self._place).git_ids.get(self._place.file), ""
        for _ in range(ATTEMPTS):
            path = self.download(lambda count: None)
            named = next((match[1] for each in _links_from(path) if (match := _GIT_BLOB.search(each))), None)
            if named is None:
                return path
            earlier, found = found, _git_id(path)
            # A mirror may make up the ETag that names a blob. Unless it lists that id, two must agree.
            if found == named or (found == earlier and named != listed):
                return path
            self.evict()
        raise bad_downloads(f"Git id {named}", found, self._place.url)

    def partial_files(self) -> list[str]:
        """The client does not tell this. If the guess fails, the file is hashed after its download."""
        with contextlib.suppress(CheckpointError), _translating_errors(self._place.url) as hub:
            cache = glob.escape(os.path.expanduser(hub.constants.HF_HUB_CACHE))
            found = glob.glob(f"{cache}/*/*/{sha256_of(self._place.url)}*.incomplete")
            return sorted(found, key=os.path.getmtime)
        return []

    def evict(self) -> bool:
        links = list(_links_from(_cached_path(self._place) or ""))
        with contextlib.suppress(OSError):
            for path in reversed(links):
                os.unlink(path)
            return bool(links)
        return False


def _git_id(path: str) -> str:
    with _translating_errors(path), open(path, "rb") as file:
        header = b"blob %d\0" % os.fstat(file.fileno()).st_size
        return hashlib.file_digest(file, lambda: hashlib.sha1(header, usedforsecurity=False)).hexdigest()


def _ask(url: str, question: Callable[[Any], _Answer], *, is_hurried: bool) -> _Answer:
    """The client's own calls may wait, or retry, for minutes."""

    def ask() -> _Answer:
        with _translating_errors(url) as hub:
            return question(hub)

    require("huggingface_hub.hf_api", "hub", "an hf:// URL")  # its import is not the Hub's time
    asking, seconds = Background(ask), _SECONDS_IF_CACHED if is_hurried else _SECONDS_IF_NOT
    if not asking.wait(seconds):
        raise _HubStalledError(f"the Hub gave no answer in {seconds} s, and its cache lacks this.", path=url)
    return asking.result()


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
