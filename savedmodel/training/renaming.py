"""Moves the parts of a stored state to the places that their new dotted names spell."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from formats.errors import MismatchError, TensorNotFoundError
from restore.interface import Rename, renaming, stored_spellings
from savedmodel.training.trees import StateNode
from savedmodel.values.nest import dotted

Path: TypeAlias = tuple[Any, ...]


def viewed(
    stored: StateNode, subtree: str | None, rename: Rename | None, live: StateNode | None
) -> StateNode:
    """A key may itself hold dots, so `live` and then the old path say where a name divides."""
    if not subtree and rename is None:
        return stored
    ends = list(_ends(stored, (), ()))
    names = [dotted(path) for path, _ in ends]
    if subtree:
        inner = renaming.rename_all(names, {subtree: ""}).names
        if not (below := [at for at, name in enumerate(names) if inner[at] != name]):
            raise TensorNotFoundError(f"there is no subtree {subtree!r}. It has {list(stored.children)}.")
        ends, names = [ends[at] for at in below], [inner[at] for at in below]
    new_names = renaming.rename_all(names, rename).names
    # Two paths that were spelled alike before are still told apart by their keys.
    if collisions := renaming.collisions(list(dict(zip(names, new_names, strict=True)).values())):
        raise MismatchError(f"rename= gives several entries one place: {collisions[0]}.")
    keys_of = functools.cache(lambda node: {str(key): key for key in node.children})
    top = StateNode("dict", children={})
    for (path, route), name in zip(ends, new_names, strict=True):
        new = path if name == dotted(path) else _divided(name, path, live, keys_of)
        _place(top, (None, *new), (None, *path), route)
    return _settled(top)


def redivide(stored: StateNode, live: StateNode) -> None:
    """Divide stored paths where the live ones divide: a state dict's one key `a.w` is a pytree's two."""
    strays = {key: child for key, child in stored.children.items() if key not in live.children}
    lacking = {key: child for key, child in live.children.items() if key not in stored.children}
    if not (strays and lacking):
        return
    ends = list(_ends(StateNode("dict", children=strays), (), ()))
    depths = {dotted(path): len(path) for path, _ in ends}
    places = {dotted(path): path for path, _ in _ends(StateNode("dict", children=lacking), (), ())}
    spellings = stored_spellings(depths, list(places)).items()
    if not (moves := {old: places[new] for new, old in spellings if len(places[new]) != depths[old]}):
        return
    top = StateNode("dict", children={})
    for path, route in ends:
        _place(top, (None, *moves.pop(dotted(path), path)), (None, *path), route)
    kept = {key: child for key, child in stored.children.items() if key not in strays}
    stored.children = {**kept, **_settled(top).children}


def _settled(top: StateNode) -> StateNode:
    """What was placed below it. A sequence that now has gaps becomes a dict."""
    for node in top.nodes():
        if node.form in ("list", "tuple"):
            if node.children.keys() == set(range(len(node.children))):
                node.children = dict(sorted(node.children.items()))
            else:
                node.form = "dict"
    return top.children[None]


def _ends(
    node: StateNode, path: Path, route: tuple[StateNode, ...]
) -> Iterator[tuple[Path, tuple[StateNode, ...]]]:
    """The path of each node that has no children, and the nodes from the root to it."""
    if not node.children:
        yield path, (*route, node)
    for key, child in node.children.items():
        yield from _ends(child, (*path, key), (*route, node))


def _divided(
    name: str, old: Path, live: StateNode | None, keys_of: Callable[[StateNode], Mapping[str, Any]]
) -> Path:
    head: list[Any] = []
    words = name.split(".") if name else []
    while words:
        keys = keys_of(live) if live and live.children else {str(key): key for key in old[len(head) :][:1]}
        counts = (count for count in range(len(words), 0, -1) if ".".join(words[:count]) in keys)
        if not (count := next(counts, 0)):
            break
        head.append(keys[".".join(words[:count])])
        words, live = words[count:], live and live.children.get(head[-1])
    rest, tail = ".".join(words), list[Any]()
    for key in reversed(old):
        if not rest or not f".{rest}".endswith(f".{key}"):
            break
        tail.insert(0, key)
        rest = rest[: -len(f".{key}")]
    return (*head, *([rest] if rest else []), *tail)


def _place(parent: Any, path: Path, old: Path, route: tuple[StateNode, ...]) -> None:
    """A container on the way is a copy of the one that had the same path below it, or else above it."""
    for depth, key in enumerate(path[:-1]):
        below = len(path) - 1 - depth
        is_moved_whole = below < len(old) and path[-below:] == old[-below:]
        if is_moved_whole:
            origin = route[-1 - below]
        else:
            is_in_place = depth < len(old) - 1 and path[: depth + 1] == old[: depth + 1]
            origin = route[depth] if is_in_place else StateNode("dict")
        parent = parent.children.setdefault(key, StateNode(origin.form, None, {}, origin.tag))
        parent.record = origin.record if parent.record is None else parent.record
        parent.is_held = origin.is_held if parent.is_held is None else parent.is_held
        if not isinstance(parent.children, dict):
            break
    if not isinstance(parent.children, dict) or path[-1] in parent.children:
        raise MismatchError(f"rename= gives several entries the place of {dotted(path[1:])!r}.")
    parent.children[path[-1]] = route[-1]
