"""How a delta names its base, and which bases it may name."""

import os
import posixpath
from collections.abc import Callable
from typing import NamedTuple

from formats import storage
from formats.checkpoint import Checkpoint
from formats.errors import CorruptCheckpointError, LimitError, UnsupportedError, bulleted
from formats.limits import MAX_DELTA_CHAIN


class Chain(NamedTuple):
    """How the file that is being opened may open a base of its own."""

    open: Callable[[str, "Chain"], Checkpoint]  # if it meets a delta, it leaves that one's base for later
    within: str | None = None  # the directory that no base may leave
    deltas: tuple[str, ...] = ()  # those above it in its chain, by `identity`

    def through(self, delta: str) -> "Chain":
        """The same for this delta's base."""
        if (path := identity(delta)) in self.deltas:
            raise CorruptCheckpointError(
                f"it is its own base, through this cycle:{bulleted([*self.deltas, delta])}", path=delta
            )
        if len(self.deltas) >= MAX_DELTA_CHAIN:
            raise chain_too_long(self.deltas[0])
        return self._replace(deltas=(*self.deltas, path))


def chain_too_long(path: str) -> LimitError:
    return LimitError(
        f"its chain has more than {MAX_DELTA_CHAIN} deltas, which is the limit. "
        "Make one of them whole, with `savedmodel save`.",
        path=path,
    )


def identity(path: str) -> str:
    """The same for every path to one file."""
    return path if storage.is_url(path) else os.path.realpath(path)


def _split_root(path: str) -> tuple[str, str]:
    """The bucket, or "" for the file system; and the absolute path in it."""
    if not storage.is_url(path):
        return "", os.path.abspath(path)
    scheme, _, rest = path.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", f"/{key}"


def name_base(delta: str, base: str) -> str:
    """The relative path that a delta records."""
    directory = storage.split(delta)[0] or "."
    (root, start), (base_root, target) = _split_root(directory), _split_root(base)
    if root != base_root:
        raise UnsupportedError(
            f"a delta names its base by a relative path, so it cannot have the base {base!r}. "
            "Put both on disk, or both in one bucket.",
            path=delta,
        )
    name = posixpath.relpath(target, start)
    if identity(find_base(delta, name)) == identity(base):
        return name
    return posixpath.relpath(target, identity(directory))  # `..` leaves a linked directory's target


def find_base(delta: str, name: str, within: str | None = None) -> str:
    if not name or "\0" in name or name.startswith("/") or storage.is_url(name):
        raise CorruptCheckpointError(f"its base {name[:500]!r} is no relative path.", path=delta)
    directory = storage.split(delta)[0] or "."
    root, start = _split_root(directory if within else identity(directory))
    base = root + posixpath.normpath(posixpath.join(start, name))
    if within and not base.startswith("".join(_split_root(within)).rstrip("/") + "/"):
        raise UnsupportedError(
            f"its base {base[:500]!r} lies outside the model's directory, and is not followed. "
            "Publish the base as another version, or make this one whole with `savedmodel save`.",
            path=delta,
        )
    return base
