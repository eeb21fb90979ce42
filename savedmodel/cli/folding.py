"""Folds names that differ only in their numbers, as those of repeated layers do, into one."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

_NUMBER = re.compile(r"([0-9]{1,18})")
_Item = TypeVar("_Item")


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """Groups and their items both keep their order."""
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def without_numbers(name: str) -> tuple[str, ...]:
    return tuple(_NUMBER.split(name)[::2])


def folded_name(names: Sequence[str]) -> str:
    """One name for several that are equal without their numbers, such as `h.{0..11}.ln_1.weight`."""
    return "".join(_folded_part(set(parts)) for parts in zip(*map(_NUMBER.split, names), strict=True))


def _folded_part(spellings: set[str]) -> str:
    if len(spellings) == 1:
        return next(iter(spellings))
    first, *_, last = sorted(map(int, spellings))
    return f"{{{first}..{last}}}" if last - first + 1 == len(spellings) else "*"
