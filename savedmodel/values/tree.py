"""Finds the variables and functions in Python objects, and the graph of attributes that leads to them."""

import contextlib
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from savedmodel.errors import DeclarationError
from savedmodel.values.object_graph import NodeKind, ObjectGraph


class Tree(NamedTuple):
    graph: ObjectGraph
    leaves: dict[int, Any]
    """By node, in breadth-first order."""


class Owner:
    """The base of `Module`: an object whose attributes are walked."""

    _loaded_tree: Tree | None = None
    _origin: Any = None  # what a loaded module keeps of its files

    def _owned(self) -> Iterable[tuple[str, Any]]:
        return vars(self).items()


_holders: "weakref.WeakValueDictionary[int, Owner]" = weakref.WeakValueDictionary()
"""By a leaf's or a module's id, the module that it was last given to. It is only a hint of where to look."""


@dataclass(frozen=True)
class _Grafted:
    """An inner node of a loaded module that is itself part of something larger."""

    module: int
    node: int
    tree: Tree = field(compare=False)


def note_holder(holder: Owner, values: Iterable[Any], leaf_type: type) -> None:
    """Remember that `holder` has the leaves and modules in these values and their containers."""
    pending, seen = list(values), set()
    for value in pending:
        if isinstance(value, leaf_type | Owner):
            _holders[id(value)] = holder
        elif isinstance(value, _CONTAINERS) and id(value) not in seen:
            seen.add(id(value))
            pending += (child for _, child in _children(value, (leaf_type, _CONTAINERS)))


def trees_above(leaf: Any) -> Iterator[Tree]:
    """The trees of the module that holds a leaf, and of each module that holds that one."""
    held, seen = leaf, set()
    while (held := _holders.get(id(held))) is not None and id(held) not in seen:
        seen.add(id(held))
        with contextlib.suppress(DeclarationError):  # that is for its own users to hear of
            yield walk(held, type(leaf))


def walk(
    root: Any, leaf_types: type | tuple[type, ...], identity: Callable[[Any], Any] = lambda leaf: leaf
) -> Tree:
    """Find the leaves under a module or a container, through attributes, lists, tuples and dicts.

    An object that is met twice is one node, as are leaves of one `identity`. Whatever leads to no leaf
    is left out.
    """
    if isinstance(root, Owner) and root._loaded_tree is not None:
        graph, loaded = root._loaded_tree
        return Tree(graph, {node: leaf for node, leaf in loaded.items() if isinstance(leaf, leaf_types)})
    walked = leaf_types, _CONTAINERS
    objects, numbers = [root], {id(root): 0}
    grafts: dict[_Grafted, _Grafted] = {}
    edges: list[dict[Any, int]] = []
    leaves: dict[int, Any] = {}
    for number, parent in enumerate(objects):
        edges.append(labelled := {})
        if isinstance(parent, leaf_types):
            leaves[number] = parent
            continue
        for label, child in _children(parent, walked):
            if isinstance(child, leaf_types):
                key = id(identity(child))
            else:
                child = grafts.setdefault(child, child) if isinstance(child, _Grafted) else child
                key = id(child)
            found = labelled[label] = numbers.setdefault(key, len(objects))
            if found == len(objects):
                objects.append(child)
    return _pruned(objects, edges, leaves)


def loaded_modules(root: Any) -> Iterator[tuple[tuple[Any, ...], Owner]]:
    """The loaded modules at or under `root`, each once, with its first breadth-first path."""
    pending: list[tuple[tuple[Any, ...], Any]] = [((), root)] if isinstance(root, _CONTAINERS) else []
    seen = {id(root)}
    for path, parent in pending:
        if isinstance(parent, Owner) and parent._loaded_tree is not None:
            yield path, parent
            continue
        for label, child in _children(parent, _CONTAINERS):
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(((*path, label), child))


def hidden_leaves(root: Any, leaf_type: type, ignored: type) -> Iterator[tuple[Any, Any]]:
    """The leaves that a plain object or a deque holds, and so `walk` passes over, each with that holder.

    A plain object inside another is not searched: that way lies the whole program.
    """
    pending, seen = [(root, None)], {id(root)}
    for parent, holder in pending:
        held = _contents(parent)
        types = set(map(type, held))
        if holder is None:
            kinds = {each for each in types if issubclass(each, _CONTAINERS) or _is_plain(each, ignored)}
        else:  # any other mapping may load its values when it is asked for them
            kinds = {each for each in types if issubclass(each, (leaf_type, Owner, dict, list, tuple, set))}
        for child in (each for each in held if type(each) in kinds) if kinds else ():
            if isinstance(child, leaf_type):
                yield from [] if holder is None else [(holder, child)]
            elif id(child) not in seen:
                seen.add(id(child))
                pending.append((child, holder if isinstance(child, _CONTAINERS) else child))


def _is_plain(kind: type, ignored: type) -> bool:
    return kind is deque or (bool(kind.__dictoffset__) and not issubclass(kind, (ignored, type, ModuleType)))


def _contents(holder: Any) -> Collection[Any]:
    if isinstance(holder, Owner) and holder._loaded_tree is not None:
        return holder._loaded_tree.leaves.values()
    if isinstance(holder, list | tuple | set | frozenset | deque):
        return holder
    return list((holder if isinstance(holder, Mapping) else vars(holder)).values())


class Place(NamedTuple):
    """`holder[label]` was `held`, which is this node of an object graph."""

    holder: Any
    label: Any
    held: Any
    node: int


def places_in(root: Any, graph: ObjectGraph) -> list[Place]:
    """Where each of the objects in `root`'s graph is now. A module's attributes are its `vars`."""
    objects = {0: root}
    places = []
    for node, edges in enumerate(graph.children):
        holder: Any = objects.get(node)
        if isinstance(holder, Owner) and holder._loaded_tree is not None:
            continue
        holder = vars(holder) if isinstance(holder, Owner) else holder
        for label, child in edges.items() if node in objects else ():
            objects[child] = holder[label]
            places.append(Place(holder, label, objects[child], child))
    return places


def put_back(places: Iterable[Place]) -> None:
    for holder, label, held, _ in places:
        if isinstance(holder, list):
            holder[label : label + 1] = [held]
        elif isinstance(holder, MutableMapping):
            holder[label] = held


def items_leading_to(nodes: Iterable[int], graph: ObjectGraph, places: Sequence[Place]) -> list[Place]:
    """The places in lists and dicts from which any of these nodes is reached."""
    parents = defaultdict(list)
    for parent, edges in enumerate(graph.children):
        for child in edges.values():
            parents[child].append(parent)
    above = set(pending := list(nodes))
    for node in pending:
        pending += set(parents[node]) - above
        above.update(parents[node])
    containers = {id(each.held) for each in places if isinstance(each.held, list | dict)}
    return [each for each in places if each.node in above and id(each.holder) in containers]


def first_changed(places: Iterable[Place]) -> Place | None:
    for place in places:
        holder, label, held, _ = place
        is_there = label < len(holder) if isinstance(holder, list) else label in holder
        if not is_there or holder[label] is not held:
            return place
    return None


_CONTAINERS = (Owner, Mapping, list, tuple, set, frozenset)


def _children(parent: Any, walked: Any) -> Iterator[tuple[Any, Any]]:
    """The labels and items that are of the types in `walked`, or are grafted."""
    if isinstance(parent, Owner) and parent._loaded_tree is not None:
        parent = _Grafted(id(parent), 0, parent._loaded_tree)
    if isinstance(parent, _Grafted):
        graph, leaves = parent.tree
        for label, node in graph.children[parent.node].items():
            if node not in leaves:
                yield label, _Grafted(parent.module, node, parent.tree)
            elif isinstance(leaves[node], walked) and not callable(
                leaves[node]
            ):  # its functions stay its own
                yield label, leaves[node]
    elif isinstance(parent, Owner):
        yield from (item for item in parent._owned() if isinstance(item[1], walked))
    elif isinstance(parent, Mapping):
        if _holds_any(parent.values(), walked):
            items = (item for item in parent.items() if isinstance(item[1], walked))
            yield from sorted(items, key=lambda item: str(item[0]))
    elif _holds_any(parent, walked):
        yield from (item for item in enumerate(parent) if isinstance(item[1], walked))


def _holds_any(items: Iterable[Any], walked: Any) -> bool:
    """Quick, since a module may keep a vocabulary of a million words beside its variables."""
    return any(issubclass(kind, walked) for kind in set(map(type, items)))


def _pruned(objects: list[Any], edges: list[dict[Any, int]], leaves: dict[int, Any]) -> Tree:
    if useless := _useless(edges, leaves):
        kept = [number for number in range(len(objects)) if number not in useless]
        new = {old: number for number, old in enumerate(kept)}
        objects, leaves = [objects[old] for old in kept], {new[old]: each for old, each in leaves.items()}
        for old in kept:
            if edges[old]:
                edges[old] = {label: new[child] for label, child in edges[old].items() if child in new}
        edges = [edges[old] for old in kept]
    kinds: list[NodeKind] = [
        "leaf" if node in leaves else _container_kind(each, edges[node]) for node, each in enumerate(objects)
    ]
    return Tree(ObjectGraph(kinds, edges), leaves)


def _useless(edges: list[dict[Any, int]], leaves: Mapping[int, Any]) -> set[int]:
    """The containers that lead to no leaf. Most hold one themselves, and need no search."""
    inner = (node for node in range(1, len(edges)) if node not in leaves)
    useless = {node for node in inner if leaves.keys().isdisjoint(edges[node].values())}
    parents, pending = defaultdict(list), []
    for node in useless:
        for child in edges[node].values():
            if child in useless:
                parents[child].append(node)
            else:
                pending.append(node)
    for node in pending:
        if node in useless:
            useless.remove(node)
            pending += parents[node]
    return useless


def _container_kind(container: Any, labels: Iterable[Any]) -> NodeKind:
    if isinstance(container, _Grafted):
        return container.tree.graph.kinds[container.node]
    if isinstance(container, set | frozenset):
        raise DeclarationError(
            "a set has no order, so what it holds has no index path. Use a list or a dict."
        )
    if not isinstance(container, Mapping):
        return "object" if isinstance(container, Owner) else "list"
    for label in labels:
        if not isinstance(label, str):
            raise DeclarationError(f"a dict that holds variables needs string keys, but one is {label!r}.")
    return "dict"
