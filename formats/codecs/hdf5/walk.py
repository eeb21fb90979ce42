"""Finds every dataset of a file, under every name that leads to it, and never leaves the file."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from h5py import h5d, h5g, h5l, h5o

from formats.codecs.bundle.names import decode_name
from formats.codecs.hdf5.library import AS_STORED
from formats.errors import CorruptCheckpointError, LimitError, UnsupportedError
from formats.limits import MAX_INDEX_BYTES, MAX_NESTING

_MOST_ALIASES = 16  # for each object, on average; groups that share groups multiply their names
_FREE_ALIASES = 10_000


class _Link(NamedTuple):
    group: Any
    name: bytes
    path: bytes
    ancestors: tuple[int, ...]


def datasets(root: Any) -> Iterator[tuple[str, Any]]:
    """Paths without the leading slash, and h5py's low-level datasets."""
    hard: list[_Link] = []
    soft: list[_Link] = []
    seen: set[int] = set()
    visits = path_bytes = 0
    _list_links(root, b"", (hash(root),), hard, soft)
    # Soft links wait until every group has been searched for external links, which they could lead through.
    while hard or soft:
        link, is_soft = (hard.pop(), False) if hard else (soft.pop(), True)
        target = _follow_soft(link) if is_soft else h5o.open(link.group, link.name)
        identity = hash(target)
        seen.add(identity)
        visits, path_bytes = visits + 1, path_bytes + len(link.path)
        if visits > _FREE_ALIASES + _MOST_ALIASES * len(seen) or path_bytes > MAX_INDEX_BYTES:
            raise LimitError(f"its links give {len(seen):,} objects too many names, over {visits:,}.")
        if isinstance(target, h5d.DatasetID):
            yield decode_name(link.path), target
        elif isinstance(target, h5g.GroupID):
            if identity in link.ancestors:
                raise CorruptCheckpointError(
                    f"the link {decode_name(link.path)!r} leads to a group that holds it. Remove this cycle."
                )
            if len(link.ancestors) >= MAX_NESTING:
                raise LimitError(f"its groups nest more than {MAX_NESTING} deep, which is the limit.")
            _list_links(target, link.path + b"/", (*link.ancestors, identity), hard, soft)


def _list_links(
    group: Any, prefix: bytes, ancestors: tuple[int, ...], hard: list[_Link], soft: list[_Link]
) -> None:
    found: list[tuple[bytes, int]] = []
    group.links.iterate(lambda name, info: found.append((name, info.type)), info=True, order=AS_STORED)
    for name, kind in sorted(found, reverse=True):
        if kind not in (h5l.TYPE_HARD, h5l.TYPE_SOFT):
            raise UnsupportedError(
                f"{decode_name(prefix + name)!r} is an external link, and nothing outside the file is read. "
                "Copy the data into the file."
            )
        (hard if kind == h5l.TYPE_HARD else soft).append(_Link(group, name, prefix + name, ancestors))


def _follow_soft(link: _Link) -> Any:
    try:
        return h5o.open(link.group, link.name)
    except (KeyError, RuntimeError):
        raise CorruptCheckpointError(
            f"the soft link {decode_name(link.path)!r} leads nowhere, or is part of a cycle. Remove it."
        ) from None
