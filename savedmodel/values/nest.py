"""Nested structures and their index paths, by the rules of the `tf_saved_model` dialect.

Lists, tuples and mappings nest, and a mapping's keys go in sorted order. None holds no leaf.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypeAlias

from formats.errors import LimitError
from formats.limits import MAX_NESTING
from savedmodel.errors import DeclarationError

IndexPath: TypeAlias = tuple[str | int, ...]


def children(structure: Any) -> list[tuple[str | int, Any]] | None:
    """The keys and items of a container, in order, or None for a leaf."""
    if isinstance(structure, list | tuple):
        return list(enumerate(structure))
    if isinstance(structure, Mapping):
        for key in structure:
            if not isinstance(key, str):
                raise DeclarationError(f"the keys of a nested dict must be strings, but one is {key!r}.")
        return [(key, structure[key]) for key in sorted(structure)]
    return [] if structure is None else None


def flatten(structure: Any) -> dict[IndexPath, Any]:
    """Each leaf under its index path, in order. A bare leaf has the path `()`."""
    leaves: dict[IndexPath, Any] = {}
    map_with_paths(leaves.__setitem__, structure)
    return leaves


def pack(structure: Any, leaves: Iterable[Any]) -> Any:
    """A copy of `structure` with these leaves, given in the order of `flatten`."""
    remaining = iter(leaves)
    return map_with_paths(lambda _path, _leaf: next(remaining), structure)


def map_with_paths(function: Callable[[IndexPath, Any], Any], structure: Any, path: IndexPath = ()) -> Any:
    """A copy of `structure` with `function(path, leaf)` for each leaf."""
    items = children(structure)
    if items is None:
        return function(path, structure)
    if len(path) >= MAX_NESTING:
        raise LimitError(f"a structure contains itself, or nests deeper than the limit of {MAX_NESTING}.")
    mapped = {key: map_with_paths(function, item, (*path, key)) for key, item in items}
    if structure is None:
        return None
    if isinstance(structure, Mapping):
        return mapped
    if is_named_tuple(structure):
        return type(structure)(*mapped.values())
    return list(mapped.values()) if isinstance(structure, list) else tuple(mapped.values())


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def dotted(path: IndexPath) -> str:
    """The exported name for a path."""
    return ".".join(map(str, path))


def unique(name: str, taken: Container[Any]) -> str:
    """`name`, with a number after it if it is taken."""
    found, count = name, 0
    while found in taken:
        count += 1
        found = f"{name}_{count}"
    return found
