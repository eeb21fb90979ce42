"""How a delta names its base, and which bases it may name."""

import os
import posixpath
from collections.abc import Callable
from typing import NamedTuple

from formats import storage
from formats.checkpoint import Checkpoint
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.codecs.delta.manifest import DELTA_SUFFIX
from formats.errors import CorruptCheckpointError, LimitError, UnsupportedError, bulleted
from formats.limits import MAX_DELTA_CHAIN

_SELF_CONTAINED = (DELTA_SUFFIX, ".safetensors", ".npz", ".h5", ".keras", ".pt", ".pth", ".ckpt", ".bin")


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
    if root:
        return name
    if identity(_follow(identity(directory), name)) != identity(base):
        name = posixpath.relpath(target, identity(directory))  # `..` leaves a linked directory's target
    # A link such as `latest` will move on. One that leads further out is a part of the layout, and stays.
    direct = posixpath.relpath(_without_links(base), identity(directory))
    return min(direct, name, key=lambda each: each.split("/").count(".."))


def _without_links(path: str) -> str:
    """A link to a file stays where its reader may need its name, or the files beside it."""
    real, suffix = identity(path), posixpath.splitext(path)[1]
    if suffix in _SELF_CONTAINED and real.endswith(suffix):
        return real
    directory, name = posixpath.split(path)
    return posixpath.join(identity(directory), name)


def _follow(directory: str, name: str) -> str:
    root, start = _split_root(directory)
    return root + posixpath.normpath(posixpath.join(start, name))


def find_base(delta: str, name: str, within: str | None = None) -> str:
    """If links lead to the delta, the name may start at either end of them."""
    if not name or "\0" in name or name.startswith("/") or storage.is_url(name):
        raise CorruptCheckpointError(f"its base {name[:500]!r} is no relative path.", path=delta)
    directory = storage.split(delta)[0] or "."
    starts = [identity(directory), storage.split(identity(delta))[0], directory]
    places = list(dict.fromkeys(_follow(each, name) for each in (starts[::-1] if within else starts)))
    if within:
        roots = tuple(_follow(each, ".").rstrip("/") + "/" for each in (within, identity(within)))
        if not places[0].startswith(roots):
            raise UnsupportedError(
                f"its base {places[0][:500]!r} lies outside the model's directory, and is not followed. "
                "Publish the base as another version, or make this one whole with `savedmodel save`.",
                path=delta,
            )
        places = [each for each in places if each.startswith(roots)]
    return next(filter(_exists, places), places[0]) if len(places) > 1 else places[0]


def _exists(prefix: str) -> bool:
    return any(os.path.lexists(prefix + suffix) for suffix in ("", INDEX_SUFFIX, DELTA_SUFFIX))
