"""What `rename=` means, for every entry point."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from formats.errors import nearest

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]
"""A mapping's key is a whole name, or else a dotted path above some names. "" is the root, on either side."""

_SEPARATOR = re.compile("[./]")
_WRAPPER = re.compile(r"(?<![^.])(?:_orig_mod|module)\.")
_MOST_HINTED = 3


class Renamed(NamedTuple):
    names: list[str]
    unused: list[str]  # a line for each key of a mapping that applies to no name
    collisions: list[str]  # a line for each name that several would get


def check_rename(rename: Rename | None) -> None:
    if not (rename is None or isinstance(rename, Mapping) or callable(rename)):
        raise TypeError(f"rename must be a mapping or a function, not a {type(rename).__name__}")


def rename_all(names: Sequence[str], rename: Rename | None) -> Renamed:
    check_rename(rename)
    if rename is None:
        return Renamed(list(names), [], [])
    new, unused = _by_mapping(names, rename) if isinstance(rename, Mapping) else ([*map(rename, names)], [])
    if not all(isinstance(name, str) for name in new):
        raise TypeError("rename must give a str for every name")
    lines = [unused_key("rename", key, names if at < _MOST_HINTED else ()) for at, key in enumerate(unused)]
    return Renamed(new, lines, collisions(new))


def _by_mapping(names: Sequence[str], mapping: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The new names, and the unused keys. Of several paths above a name, the longest counts."""
    paths = {str(key).rstrip("./"): key for key in mapping.keys() - names}
    unused = set(paths.values())

    def renamed(name: str) -> str:
        ends = [each.start() for each in _SEPARATOR.finditer(name)] if paths else []
        above = [path for path in ("", *(name[:end] for end in ends)) if path in paths]
        unused.difference_update(paths[path] for path in above)
        if name in mapping or not above:
            return mapping.get(name, name)
        old = above[-1]
        if not isinstance(new := mapping[paths[old]], str):
            return new
        rest = name[len(old) :] if old else f".{name}"
        return new + rest[1:] if new[-1:] in ("", ".", "/") else new + rest

    return list(map(renamed, names)), sorted(unused, key=str)


def unused_key(option: str, key: str, known: Iterable[str]) -> str:
    return f"{option}= has the unused key {key!r}{nearest(key, known)}"


def collisions(names: Sequence[str]) -> list[str]:
    if len(set(names)) == len(names):
        return []
    return [f"{n} tensors would get the one name {name!r}" for name, n in Counter(names).items() if n > 1]


def unwrapped(name: str) -> str:
    """The name without the levels that `torch.compile` and `DistributedDataParallel` add."""
    return _WRAPPER.sub("", name)
