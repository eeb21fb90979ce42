"""`SHA256SUMS` files: what they say of the files beside them, and how a save keeps them true."""

import contextlib
import functools
import itertools
import os
import posixpath
import re
import stat
import sys
from collections.abc import Collection, Iterable, Iterator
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
    re.compile(r"(?is)\s*(?P<escaped>\\)?(?P<digest>[0-9a-f]{64})[ \t][ *]?(?P<name>.+)"),
    re.compile(r"(?is)\s*(?P<escaped>\\)?SHA2?-?256 ?\((?P<name>.+)\) ?= ?(?P<digest>[0-9a-f]{64})\s*"),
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
        found += (listed := self._listed_for(_absolute(path)))
        # Through a link to its folder, a SHA256SUMS that was found would be found again under another name.
        may_have_more = not storage.is_url(path) and (os.path.islink(path) or not listed)
        if may_have_more and (real := os.path.realpath(path)) != _absolute(path):
            found += self._listed_for(real)
        return found

    def missing(self, directory: str, present: Collection[str]) -> dict[str, str]:
        """A directory's files and folders that are listed but not `present`, each with its SHA256SUMS."""
        found: dict[str, str] = {}
        for place in dict.fromkeys([_real(directory), _absolute(directory)]):
            start = storage.join(place, "")
            for home in self._read_above(start + NAME):
                paths = (path.removeprefix(start) for path in self._listed[home] if path.startswith(start))
                found |= {path.partition("/")[0]: storage.join(home, NAME) for path in paths}
        return {name: found[name] for name in sorted(found.keys() - {NAME, *present})}

    def _read_above(self, path: str) -> list[str]:
        """Read each SHA256SUMS that counts for a file, and return their directories."""
        directories = list(dict.fromkeys([*_near(path), *filter(None, [self._root])]))
        unread = [each for each in directories if each not in self._listed]
        self._listed |= zip(unread, storage.overlapped(path, _read_digests, unread), strict=True)
        return directories

    def _listed_for(self, path: str) -> list[Digest]:
        found = []
        for directory in self._read_above(path):
            listed = self._listed[directory]
            found += [Digest(each, storage.join(directory, NAME)) for each in listed.get(path, ())]
            _check_invalid_lines(directory, listed.get("", ()), path)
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
            looks = [Background(functools.partial(look, each)) for each in _near(path)]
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
    while (parts := storage.split(path))[1]:
        yield (path := parts[0])


def _near(path: str) -> Iterator[str]:
    """The directories whose SHA256SUMS a read looks for."""
    return itertools.islice(_above(path), 1 + _LEVELS_UP)


def _real(directory: str) -> str:
    return directory if storage.is_url(directory) else os.path.realpath(directory)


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
    is_zero_ended = text.endswith("\0") and not text.endswith(("\0\0", "\n\0"))  # by `sha256sum -z`
    pattern = r"[^\0]*\0" if is_zero_ended else r"[^\r\n]*(?:\r*\n|\r)|[^\r\n]+"
    lines = [_parse(directory, each) for each in re.findall(pattern, text.partition(_SIGNATURE)[0])]
    if origin := _other_name(directory, [line.path for line in lines if line.path]):
        return [x._replace(path=x.path and directory + x.path.removeprefix(origin)) for x in lines]
    return lines


def _other_name(directory: str, paths: list[str]) -> str | None:
    """The folder in which all these paths lie, if it is `directory` as seen from where the list was made.

    `sha256sum m/* > m/SHA256SUMS` leads to `m/m`, and full paths lead to where `m` was copied from.
    """
    name = storage.split(directory)[1]
    shared = os.path.commonprefix(paths)  # noqa: RUF071, since `commonpath` would spoil a URL
    parent, found, _ = shared.rpartition(f"/{name}/")
    origin = f"{parent}/{name}"
    if not (name and found) or f"{directory}/".startswith(f"{origin}/"):
        return None
    if not origin.startswith(f"{directory}/"):
        return origin
    with contextlib.suppress(AccessDeniedError):
        if directory.endswith(origin.removeprefix(directory)) and storage.stat(origin) is None:
            return origin
    return None


def _is_anothers(directory: str) -> bool:
    """Whether anybody may have put a file there, or we may not even look."""
    return not os.access(directory, os.X_OK) or bool(os.stat(directory).st_mode & stat.S_ISVTX)


def _parse(directory: str, text: str) -> _Line:
    bare = text.rstrip("\r\n\0").lstrip("\ufeff")
    found = next(filter(None, (pattern.fullmatch(bare) for pattern in _LINES)), None)
    if found is None:
        return _Line(text, is_invalid=not _OTHER_LINE.fullmatch(bare))
    name = found["name"].strip(" \t")
    if found["escaped"]:
        name = re.sub(r"\\[\\nr]", lambda escape: _ESCAPES[escape[0]], name)
    elif not text.endswith("\0"):  # `sha256sum` would have escaped a backslash, so this is a path of Windows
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
    real = functools.cache(_real)

    def in_real_directory(path: str) -> str:
        directory, name = storage.split(path)
        return storage.join(real(directory), name) if name else path

    given = set(map(_absolute, paths))
    changing = set(map(in_real_directory, given))
    directories = sorted({real(directory) for path in given | changing for directory in _above(path)})
    below = tuple(f"{path}/" for path in changing)

    def is_changing(listed: str) -> bool:
        """A link's line has the digest of its target."""
        if "\0" in listed:  # a damaged line, which the system would refuse to look up
            return False
        targets = [os.path.realpath(listed)] if os.path.islink(listed) else []
        return any(
            (_CHECKPOINT_SUFFIX.sub("", path) if are_prefixes else path) in changing or path.startswith(below)
            for path in (in_real_directory(listed), *targets)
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
            text = "".join(x.text if x.text.endswith(("\n", "\r", "\0")) else f"{x.text}\n" for x in lines)
            storage.commit_bytes(stage, NAME, text.encode("utf-8", "surrogateescape"))
        else:  # `sha256sum -c` refuses a file that lists nothing
            storage.delete(path)
