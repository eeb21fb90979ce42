"""Finds every dataset of a file, under every name that leads to it, and never leaves the file."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from h5py import h5, h5d, h5g, h5l, h5o

from formats.codecs.bundle.names import decode_name
from formats.errors import CorruptCheckpointError, LimitError
from formats.limits import MAX_INDEX_BYTES, MAX_NESTING

# For any other order the library builds a table, and frees parts that it never filled if a read fails.
AS_STORED = h5.ITER_NATIVE
STAYS_INSIDE = "nothing outside the file is read"
_MOST_ALIASES = 16  # for each object, on average; groups that share groups multiply their names
_FREE_ALIASES = 10_000
_MOST_SOFT_LINKS = 16  # on the way to one object; the library's own limit


class DeadEnd(NamedTuple):
    """A link that leads to no object of this file."""

    problem: str


class _Link(NamedTuple):
    group: Any
    name: bytes
    path: bytes
    ancestors: tuple[int, ...]
    is_hard: bool


def datasets(root: Any) -> Iterator[tuple[str, Any]]:
    """Paths without the leading slash, each with h5py's low-level dataset or a `DeadEnd`."""
    hard: list[_Link] = []
    others: list[_Link] = []  # these wait, so that a dataset is first listed under its own name
    seen: set[int] = set()
    visits = path_bytes = 0
    _list_links(root, b"", (hash(root),), hard, others)
    while hard or others:
        link = (hard or others).pop()
        target = h5o.open(link.group, link.name) if link.is_hard else _follow(link)
        identity = hash(link.name if isinstance(target, DeadEnd) else target)
        seen.add(identity)
        visits, path_bytes = visits + 1, path_bytes + len(link.path)
        if visits > _FREE_ALIASES + _MOST_ALIASES * len(seen) or path_bytes > MAX_INDEX_BYTES:
            raise LimitError(f"its links give {len(seen):,} objects too many names, over {visits:,}.")
        if isinstance(target, h5d.DatasetID | DeadEnd):
            yield decode_name(link.path), target
        elif isinstance(target, h5g.GroupID):
            if identity in link.ancestors:
                raise CorruptCheckpointError(
                    f"the link {decode_name(link.path)!r} leads to a group that holds it. Remove this cycle."
                )
            if len(link.ancestors) >= MAX_NESTING:
                raise LimitError(f"its groups nest more than {MAX_NESTING} deep, which is the limit.")
            _list_links(target, link.path + b"/", (*link.ancestors, identity), hard, others)


def _list_links(
    group: Any, prefix: bytes, ancestors: tuple[int, ...], hard: list[_Link], others: list[_Link]
) -> None:
    found: list[tuple[bytes, int]] = []
    group.links.iterate(lambda name, info: found.append((name, info.type)), info=True, order=AS_STORED)
    for name, kind in sorted(found, reverse=True):
        link = _Link(group, name, prefix + name, ancestors, kind == h5l.TYPE_HARD)
        (hard if link.is_hard else others).append(link)


def _follow(link: _Link) -> Any:
    """One name at a time, since the library would follow any external link that lies on the way."""
    shown = decode_name(link.path)
    place, names, soft_links = link.group, [link.name], 0
    while names:
        name = names.pop()
        if not isinstance(place, h5g.GroupID) or not place.links.exists(name):
            return DeadEnd(f"the soft link {shown!r} leads nowhere")
        kind = place.links.get_info(name).type
        if kind == h5l.TYPE_HARD:
            place = h5o.open(place, name)
        elif kind == h5l.TYPE_SOFT:
            target, soft_links = place.links.get_val(name), soft_links + 1
            if soft_links > _MOST_SOFT_LINKS or target.count(b"/") > MAX_NESTING:
                raise CorruptCheckpointError(
                    f"the soft link {shown!r} is part of a cycle, or its way is too long. Remove it."
                )
            names += [each for each in reversed(target.split(b"/")) if each not in (b"", b".")]
            place = h5o.open(place, b"/") if target.startswith(b"/") else place
        else:
            verb = "leads to" if soft_links else "is"
            return DeadEnd(f"{shown!r} {verb} an external link, and {STAYS_INSIDE}")
    return place
