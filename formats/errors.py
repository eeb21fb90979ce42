"""The error family of the whole project, and the wording that its messages share."""

import contextlib
import heapq
import itertools
import re
import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence

_MOST_LISTED = 50
_MOST_COMPARED = 250_000
_MOST_RANKED = 12
_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


class CheckpointError(Exception):
    """The base of every error. `path` and `tensor` say where it happened, when that is known."""

    def __init__(self, message: str, *, path: str | None = None, tensor: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.path = path
        self.tensor = tensor

    def __str__(self) -> str:
        where = "" if self.path is None else f"{printable(self.path)}: "
        what = "" if self.tensor is None else f"tensor {self.tensor!r}: "
        return where + what + "\n".join(map(printable, self.message.split("\n")))


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """A checkpoint, or one of its files, is absent."""


class CheckpointExistsError(CheckpointError, FileExistsError):
    """A save would replace something, and was not told to."""


class TensorNotFoundError(CheckpointError, KeyError):
    """The checkpoint has no tensor of that name."""


class CorruptCheckpointError(CheckpointError):
    """The bytes are damaged, cut short, or not what they should be."""


class ChecksumError(CorruptCheckpointError):
    """A tensor's bytes are not those that were saved."""


class MismatchError(CheckpointError, ValueError):
    """A requested dtype, shape or slice does not fit what is stored."""


class UnsupportedError(CheckpointError):
    """The input is valid, but uses something that this project does not do."""


class LimitError(CheckpointError):
    """The input is past a stated limit."""


class StorageError(CheckpointError):
    """The file system or object store failed, or a file changed while it was in use."""


class ExitingError(StorageError):
    """A read was cut off because the process is ending. Nothing is wrong, so it is never logged."""


def already_exists(path: str) -> CheckpointExistsError:
    return CheckpointExistsError("it already exists. Choose another name, or pass overwrite=True.", path=path)


def cannot_replace(path: str) -> CheckpointExistsError:
    return CheckpointExistsError(
        "it already exists, and a bucket cannot replace a save of several files in one step. "
        "Save under a new name.",
        path=path,
    )


@contextlib.contextmanager
def located(path: str, tensor: str | None = None) -> Iterator[None]:
    """Add the file and the tensor to an error from code that knows neither."""
    try:
        yield
    except CheckpointError as error:
        error.path = path if error.path is None else error.path
        error.tensor = tensor if error.tensor is None else error.tensor
        raise


def clear_locals(error: BaseException | None, outer: BaseException | None = None) -> None:
    """Free what the frames of a chain of errors hold, up to `outer`, which a caller is still handling."""
    while error is not None and error is not outer:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def bulleted(problems: Sequence[str], *, most: int | None = _MOST_LISTED) -> str:
    """One indented line per problem, to follow a heading."""
    shown = problems[:most]
    rest = [f"and {len(problems) - len(shown):,} more"] if len(shown) < len(problems) else []
    return "".join(f"\n  - {printable(line)}" for line in [*shown, *rest])


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint such as " (nearest: 'a', 'b')", or "" when no known name is close."""
    import difflib

    name = str(name)[:300]
    candidates = [other for other in itertools.islice(known, _MOST_COMPARED) if len(other) <= 300]
    extensions = [other for other in candidates if other.startswith((f"{name}/", f"{name}:"))]
    if len(candidates) > _MOST_RANKED:
        # difflib is slow, so it only ranks the names that share the most fragments.
        step = max(1, len(name) // 12)
        fragments = {name[first : first + 2 * step] for first in range(0, max(1, len(name) - step), step)}
        candidates = heapq.nsmallest(
            _MOST_RANKED,
            candidates,
            key=lambda other: (-sum(map(other.__contains__, fragments)), abs(len(other) - len(name))),
        )
    close = extensions[:3] or difflib.get_close_matches(name, candidates, n=3, cutoff=0.5)
    return f" (nearest: {', '.join(map(repr, close))})" if close else ""


def describe_unknown(names: Sequence[str], known: Collection[str]) -> list[str]:
    """A line for each unknown name. Only the first few get a hint, which bounds the search."""
    hinted = min(_MOST_LISTED, max(2, 100_000 // max(1, len(known))))
    return [
        f"no tensor named {name!r}{nearest(name, known) if position < hinted else ''}"
        for position, name in enumerate(names)
    ]


def size_text(count: float) -> str:
    """A byte count as people read it."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:,.0f} B" if unit == "B" else f"{count:,.1f} {unit}"


def size_of_text(text: str) -> int | None:
    """As Kubernetes reads it: `1G` and `1GB` are powers of 1000, `1Gi` and `1GiB` of 1024."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return None
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
