"""`SHA256SUMS` files: what they say of the files beside them, and how a save keeps them true."""

import contextlib
import functools
import os
import posixpath
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from formats import storage
from formats.errors import CheckpointError, CorruptCheckpointError, StorageError
from formats.storage import hub
from formats.storage.seam import AccessDeniedError
from formats.storage.threads import Background

NAME = "SHA256SUMS"
THE_HUB = "the Hub's SHA-256"

_MOST_BYTES = 256 << 20
_LEVELS_UP = 2  # a SavedModel's variables lie one level down, and a version's two
_LINES = (
    re.compile(r"\s*(?P<escaped>\\)?(?P<digest>[0-9a-f]{64})[ \t][ *]?(?P<name>.+)", re.IGNORECASE),
    re.compile(
        r"\s*(?P<escaped>\\)?SHA2?-?256 ?\((?P<name>.+)\) ?= ?(?P<digest>[0-9a-f]{64})\s*", re.IGNORECASE
    ),
)
# Comments, other algorithms' tagged lines, and the frame that `gpg --clearsign` puts around the text.
_OTHER_LINE = re.compile(
    r"\s*([#;].*)?|\\?(?!SHA2?-?256\b)[\w/-]+ ?\(.+\) ?= ?\S+\s*|-----BEGIN PGP.*|Hash: .*"
)
_CHECKPOINT_SUFFIX = re.compile(r"\.(index|meta|delta|data-\d+-of-\d+)\Z")
_SIGNATURE = "-----BEGIN PGP SIGNATURE-----"
_ESCAPES = {"\\\\": "\\", "\\n": "\n", "\\r": "\r"}


class Digest(NamedTuple):
    sha256: str
    source: str  # the path of a SHA256SUMS, or THE_HUB


class _Line(NamedTuple):
    text: str
    path: str | None = None  # absolute
    sha256: str = ""
    is_invalid: bool = False


class Digests:
    """Finds the digests of one model's files. It reads each SHA256SUMS once."""

    def __init__(self, root: str = "", bare: Iterable[str] = ()) -> None:
        """A SHA256SUMS in `root` counts for files at any depth. The `bare` directories have none."""
        self._root = root and _absolute(root)
        self._listed: dict[str, dict[str, list[str]]] = {each: {} for each in bare}  # by directory, then path

    def find(self, path: str) -> list[Digest]:
        """All that is said of a file. A link also has the digests of its target."""
        found = [Digest(sha256, THE_HUB)] if (sha256 := hub.sha256_of(path)) else []
        is_link = not storage.is_url(path) and os.path.islink(path)
        for place in (_absolute(path), *([os.path.realpath(path)] if is_link else ())):
            directories = list(dict.fromkeys([*_above(place), *filter(None, [self._root])]))
            unread = [each for each in directories if each not in self._listed]
            self._listed |= zip(unread, storage.overlapped(place, _read_digests, unread), strict=True)
            for directory in directories:
                listed = self._listed[directory]
                found += [Digest(each, storage.join(directory, NAME)) for each in listed.get(place, ())]
                _check_invalid_lines(directory, listed.get("", ()), place)
        return found


@contextlib.contextmanager
def finding_bare(path: str) -> Iterator[list[str]]:
    """Fills a list with the directories above a bucket's path that have no SHA256SUMS, while the block runs.

    That saves a round trip. One that exists is read again after the file is open, since a save withdraws
    its line before it replaces the file.
    """
    bare: list[str] = []

    def look(directory: str) -> None:
        with contextlib.suppress(CheckpointError):  # whoever needs it meets this again
            bare.extend(() if _read_lines(directory) else [directory])

    looks = []
    if storage.is_url(path) and not storage.is_on_hub(path):
        with contextlib.suppress(RuntimeError):  # no more threads can be had
            looks = [Background(functools.partial(look, each)) for each in _above(path)]
    try:
        yield bare
    finally:
        for each in () if isinstance(sys.exception(), KeyboardInterrupt) else looks:
            each.wait()


def _check_invalid_lines(directory: str, lines: Iterable[str], path: str) -> None:
    """A damaged line must not leave the file that it was for unchecked."""
    for text in lines:
        if posixpath.basename(path) in text:
            raise CorruptCheckpointError(
                f"the line {text[:300]!r} is not as `sha256sum` writes it. Repair it, or copy it again.",
                path=storage.join(directory, NAME),
            )


def _absolute(path: str) -> str:
    return path if storage.is_url(path) else os.path.abspath(path)


def _above(path: str) -> Iterator[str]:
    for _ in range(1 + _LEVELS_UP):
        path, name = storage.split(path)
        if name:
            yield path


def _read_digests(directory: str) -> dict[str, list[str]]:
    """By path. The invalid lines are under ""."""
    listed: dict[str, list[str]] = {}
    for line in _read_lines(directory):
        if line.path or line.is_invalid:
            listed.setdefault(line.path or "", []).append(line.sha256 or line.text)
    return listed


def _read_lines(directory: str) -> list[_Line]:
    try:
        file = storage.try_open(storage.join(directory, NAME))
    except (AccessDeniedError, hub.HubUnreachableError):  # neither can be told from an absent file
        return []
    except StorageError as error:
        if isinstance(error.__cause__, PermissionError) and _is_anothers(directory):  # such as /tmp
            return []
        raise
    if file is None:
        return []
    with contextlib.closing(file):
        data = storage.read_whole(file, _MOST_BYTES)
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # as PowerShell redirects a command's output
    text = data.decode("utf-16", "replace") if is_utf16 else data.decode("utf-8-sig", "surrogateescape")
    lines = re.findall(r"[^\r\n]*(?:\r*\n|\r)|[^\r\n]+", text.partition(_SIGNATURE)[0])
    return [_parse(directory, each) for each in lines]


def _is_anothers(directory: str) -> bool:
    """Whether anybody may have put a file there, or we may not even look."""
    return not os.access(directory, os.X_OK) or bool(os.stat(directory).st_mode & stat.S_ISVTX)


def _parse(directory: str, text: str) -> _Line:
    bare = text.rstrip("\r\n").lstrip("\ufeff")
    found = next(filter(None, (pattern.fullmatch(bare) for pattern in _LINES)), None)
    if found is None:
        return _Line(text, is_invalid=not _OTHER_LINE.fullmatch(bare))
    name = found["name"].strip(" \t")
    if found["escaped"]:
        name = re.sub(r"\\[\\nr]", lambda escape: _ESCAPES[escape[0]], name)
    else:  # `sha256sum` would have escaped a backslash, so this is a path of Windows
        name = name.replace("\\", "/")
    if not storage.is_url(directory):  # as this locale would list the same bytes
        name = os.fsdecode(name.encode("utf-8", "surrogateescape"))
    scheme, separator, rest = (
        directory.rpartition("://") if storage.is_url(directory) else ("", "", directory)
    )
    return _Line(
        text, scheme + separator + posixpath.normpath(posixpath.join(rest, name)), found["digest"].lower()
    )


@contextlib.contextmanager
def withdrawn(paths: Iterable[str], *, are_prefixes: bool = False) -> Iterator[None]:
    """Around a change of these files or directories: first take their lines out of every SHA256SUMS.

    So no reader, and no crash, meets a new file with an old digest. If the change fails and has left the
    files as they were, the lines come back. A checkpoint's prefix stands for each of its files.
    """
    changing = set(map(_absolute, paths))
    directories = sorted({directory for path in changing for directory in _above(path)})
    below = tuple(f"{path}/" for path in changing)

    def is_changing(path: str) -> bool:
        return (_CHECKPOINT_SUFFIX.sub("", path) if are_prefixes else path) in changing or path.startswith(
            below
        )

    undo: dict[str, tuple[list[_Line], dict[str, object]]] = {}
    read = storage.overlapped(min(changing, default=""), _read_lines, directories)
    for directory, lines in zip(directories, read, strict=True):
        stale = {line.path for line in lines if line.path and is_changing(line.path)}
        if stale:
            undo[directory] = lines, {path: storage.stat(path) for path in stale}
            _rewrite(directory, without=stale)
    try:
        yield
    except BaseException:
        for directory, (lines, before) in undo.items():
            with contextlib.suppress(CheckpointError):
                intact = {path for path, entry in before.items() if storage.stat(path) == entry}
                _rewrite(directory, adding=[line for line in lines if line.path in intact])
        raise


def _rewrite(directory: str, *, without: Iterable[str] = (), adding: Iterable[_Line] = ()) -> None:
    path = storage.join(directory, NAME)
    dropped = {path, *without}  # its own digest could not stay true
    with storage.stage(path) as stage:
        lines = [line for line in (*_read_lines(directory), *adding) if line.path not in dropped]
        if any(line.path for line in lines):
            text = "".join(x.text if x.text.endswith(("\n", "\r")) else f"{x.text}\n" for x in lines)
            storage.commit_bytes(stage, NAME, text.encode("utf-8", "surrogateescape"))
        else:  # `sha256sum -c` refuses a file that lists nothing
            storage.delete(path)
