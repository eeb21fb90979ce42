"""Decides which stored tensor each of a module's variables gets."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from formats.errors import nearest
from restore.interface import Rename
from savedmodel.checkpoints.stored import StoredObjects, is_bookkeeping
from savedmodel.values.object_graph import ObjectGraph, Slot, unescape
from savedmodel.values.tree import Tree

_Pair = tuple[int | None, int]  # a node of the module, if there is one, and a node of the checkpoint


class Match(NamedTuple):
    keys: dict[int, str]  # by the module's node
    shown: dict[str, str]  # each key as messages name it, where that is not the key itself
    collisions: list[str]
    unused_renames: list[str]


def match_names(tree: Tree, stored: Collection[str], rename: Rename | None) -> Match:
    """By exported name or any alias; also by the checkpoint key, which a conversion keeps."""
    graph, renamed = tree.graph, {key: _renamed(key, rename) for key in stored}
    by_name = {name: node for node, name in graph.names.items() if node in tree.leaves}
    by_key: dict[str | None, list[int]] = {}
    for node, variable in tree.leaves.items():
        if variable._is_loaded:  # several may each take a slice of one tensor
            by_key.setdefault(variable.checkpoint_key, []).append(node)
    match = Match({}, {}, [], [])
    # Where tied weights are stored twice, the variable's own name wins.
    for key in sorted(renamed, key=lambda key: renamed[key] not in by_key and renamed[key] not in by_name):
        name = renamed[key]
        named = by_name[name] if name in by_name else _find(graph, name)
        for node in by_key.get(name) or ([named] if named in tree.leaves else []):
            other = match.keys.setdefault(node, key)
            if other != key and (name != key or renamed[other] != other):
                match.collisions.append(_collision(graph, node, other, key))
        if name != key:
            match.shown[key] = name
    if isinstance(rename, Mapping):
        match.unused_renames.extend(_unused(old, stored) for old in rename if old not in renamed)
    return match


def match_objects(tree: Tree, stored: StoredObjects, rename: Rename | None) -> Match:
    """Walk both graphs along equal edges. `rename` pairs objects that the edges would not."""
    match = Match({}, stored.names(), [], [])
    if isinstance(rename, Mapping):
        seeds = list(_mapped_pairs(tree.graph, stored, rename, match))
    else:
        seeds = list(_computed_pairs(tree, stored, rename, match)) if rename else []
    claims: dict[int | None, int] = {}
    for ours, theirs in seeds:
        if ours in tree.leaves and theirs in stored.keys and claims.setdefault(ours, theirs) != theirs:
            first, second = stored.keys[claims[ours]], stored.keys[theirs]
            match.collisions.append(_collision(tree.graph, ours, first, second))
    pairs = _walk(tree.graph, stored.graph, seeds)
    for node, other in pairs:
        if node in tree.leaves and other in stored.keys:
            match.keys.setdefault(node, stored.keys[other])
    return match


def suggest_root(tree: Tree, stored: StoredObjects) -> str | None:
    """The child of the checkpoint's root that holds the most of this module, if any holds some."""

    def covered(child: int) -> int:
        pairs = _walk(tree.graph, stored.graph, [(0, child)])
        return sum(ours in tree.leaves and theirs in stored.keys for ours, theirs in pairs)

    counts = {str(label): covered(child) for label, child in list(stored.graph.children[0].items())[:20]}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _walk(ours: ObjectGraph, theirs: ObjectGraph, seeds: Iterable[_Pair]) -> list[tuple[int, int]]:
    """The pairs that the seeds lead to, and then those that the roots do. No edge leads to a seed."""
    starts = list(seeds)
    moved = {node for _, node in starts}
    pairs: dict[tuple[int, int], None] = {}
    for roots in (starts, [] if 0 in moved else [(0, 0)]):
        queue = deque((mine, other) for mine, other in roots if mine is not None)
        while queue:
            mine, other = pair = queue.popleft()
            if pair not in pairs:
                pairs[pair] = None
                edges = theirs.children[other]
                children = ((child, edges.get(str(label))) for label, child in ours.children[mine].items())
                queue += [(child, each) for child, each in children if each is not None and each not in moved]
    partner = dict(reversed(pairs))
    their_slots = {slot: node for node, slot in theirs.slots.items() if node not in moved}
    for node, (optimizer, variable, name) in ours.slots.items():
        slot = Slot(partner.get(optimizer, -1), partner.get(variable, -1), name)
        if slot in their_slots:
            pairs[node, their_slots[slot]] = None
    return list(pairs)


def _mapped_pairs(
    ours: ObjectGraph, stored: StoredObjects, rename: Mapping[str, str], match: Match
) -> Iterator[_Pair]:
    """Either side may be a variable or an object above some, and "" is the root."""
    nodes = {key: node for node, key in stored.keys.items()}
    nodes |= {name: nodes[key] for key, name in match.shown.items()}
    for old, new in rename.items():
        theirs = nodes[old] if old in nodes else _find_object(stored.graph, old)
        if theirs is None:
            match.unused_renames.append(_unused(old, match.shown.values()))
        else:
            yield _find_object(ours, new), theirs


def _computed_pairs(tree: Tree, stored: StoredObjects, rename: Rename, match: Match) -> Iterator[_Pair]:
    """The function is given a variable's key, and then, unless that settles it, its dotted path."""
    for node, key in stored.keys.items():
        changed, found = False, None
        for old in (key, match.shown.get(key, key)):
            if found not in tree.leaves and (new := _renamed(old, rename)) != old:
                changed, found = True, _find(tree.graph, new)
        if changed:
            yield found, node


def _renamed(name: str, rename: Rename | None) -> str:
    if rename is None or is_bookkeeping(name):
        return name
    new = rename.get(name, name) if isinstance(rename, Mapping) else rename(name)
    if not isinstance(new, str):
        raise TypeError("rename must give a str for every name")
    return new


def _find(graph: ObjectGraph, name: str) -> int | None:
    node = graph.find(name)
    return graph.node_for_key(name) if node is None else node


def _find_object(graph: ObjectGraph, name: str) -> int | None:
    path = name.rstrip("./")
    candidates = (_find(graph, name), graph.find(path), graph.find(unescape(path)))
    return next((node for node in candidates if node is not None), None)


def _collision(graph: ObjectGraph, node: int, first: str, second: str) -> str:
    return f"rename gives variable {graph.names[node]!r} two tensors: {first!r} and {second!r}"


def _unused(old: str, known: Iterable[str]) -> str:
    return f"rename has the unused key {old!r}{nearest(old, known)}"
