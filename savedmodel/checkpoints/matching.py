"""Finds the stored names of a module's variables, which any of their routes and keys may spell."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from formats.interface import is_bookkeeping
from restore.interface import Catalogue, Rename, renaming, stored_spellings
from savedmodel.checkpoints.stored import StoredObjects
from savedmodel.values.nest import unique
from savedmodel.values.object_graph import ObjectGraph, Slot, unescape
from savedmodel.values.tree import Tree

_Pair = tuple[int | None, int]  # a node of the module, if there is one, and a node of the checkpoint


class Naming(NamedTuple):
    catalogue: Catalogue
    names: Mapping[int, list[str]]  # in that catalogue, by the module's node
    problems: list[str]


def by_names(tree: Tree, catalogue: Catalogue, rename: Rename | None, allow_unused: bool) -> Naming:
    """By exported name or any alias; also by the checkpoint key, which a conversion keeps."""
    catalogue = catalogue.renamed(_sparing_bookkeeping(rename), allow_unused=allow_unused)
    nodes = {name: node for node, name in tree.graph.names.items()}
    by_key: dict[str | None, list[int]] = defaultdict(list)
    for node, variable in tree.leaves.items():
        if variable._is_loaded:  # several may each take a slice of one tensor
            by_key[variable.checkpoint_key].append(node)

    own_names = {stored: own for own, stored in stored_spellings(catalogue.rows, list(nodes)).items()}
    names = defaultdict(list)
    for name in catalogue:
        own = own_names.get(name, name)
        found = nodes[own] if own in nodes else _find(tree.graph, own)
        for node in by_key.get(own) or ([found] if found in tree.leaves else []):
            names[node].append(name)
    return Naming(catalogue, names, [])


def _sparing_bookkeeping(rename: Rename | None) -> Rename | None:
    return (lambda name: name if is_bookkeeping(name) else rename(name)) if callable(rename) else rename


def by_objects(
    tree: Tree, catalogue: Catalogue, stored: StoredObjects, rename: Rename | None, allow_unused: bool
) -> Naming:
    """Walk both graphs along equal edges. `rename` pairs objects that the edges would not."""
    paths, keys = stored.names(), dict[str, str]()
    for key in catalogue:
        keys[unique(paths.get(key, key), keys)] = key
    shown = {key: name for name, key in keys.items()}
    problems = []
    if isinstance(rename, Mapping):
        nodes = {name: node for node, key in stored.keys.items() for name in (key, shown[key])}
        theirs = {old: nodes[old] if old in nodes else _find_object(stored.graph, old) for old in rename}
        seeds = [(_find_object(tree.graph, rename[old]), x) for old, x in theirs.items() if x is not None]
        problems += [
            renaming.unused_key("rename", x, keys) for x in theirs if theirs[x] is None and not allow_unused
        ]
    else:
        seeds = list(_computed_pairs(tree, stored, shown, rename)) if rename else []
    names = defaultdict(list)
    for ours, other in _walk(tree.graph, stored.graph, seeds):
        if ours in tree.leaves and other in stored.keys:
            names[ours].append(shown[stored.keys[other]])
    if seeds:
        taken = {name for each in names.values() for name in each}
        staying = (shown[stored.keys[x]] for x in _unmoved(stored.graph, seeds) if x in stored.keys)
        places = (_find(tree.graph, name) for name in staying if name not in taken)
        displaced = [ours for ours in places if ours is not None and ours in names]
        claims = [ours for ours, _ in set(seeds) if ours in tree.leaves]
        claims += [*displaced, *set(displaced).difference(claims)]
        problems += renaming.collisions([tree.graph.names[ours] for ours in claims])
    catalogue = catalogue.under(keys)
    if rename is None and len(names) < len(tree.leaves):  # one edge of a state dict spells a whole path
        unpaired = {tree.graph.names[node]: node for node in tree.leaves if node not in names}
        taken = {name for each in names.values() for name in each}
        for own, name in stored_spellings(catalogue.rows, list(tree.graph.names.values())).items():
            if own in unpaired and name not in taken:
                names[unpaired[own]].append(name)
    return Naming(catalogue, names, problems)


def _walk(ours: ObjectGraph, theirs: ObjectGraph, seeds: Iterable[_Pair]) -> list[tuple[int, int]]:
    """The pairs that the seeds lead to, and then those that the roots do. No edge leads to a seed.

    A variable that a seed leads to gets nothing from the roots.
    """
    starts = list(seeds)
    moved = {node for _, node in starts}
    pairs: dict[tuple[int, int], None] = {}
    for roots in (starts, [] if 0 in moved else [(0, 0)]):
        queue = deque((mine, other) for mine, other in roots if mine is not None)
        claimed = {mine for mine, _ in pairs if ours.kinds[mine] == "leaf"}
        while queue:
            mine, other = pair = queue.popleft()
            if pair not in pairs and mine not in claimed:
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


def _unmoved(graph: ObjectGraph, seeds: Iterable[_Pair]) -> list[int]:
    """The stored nodes that the root leads to through no seed, and that so keep their names."""
    seen = {node for _, node in seeds}
    found, pending = [], [0]
    for node in pending:
        if node not in seen:
            seen.add(node)
            found.append(node)
            pending += graph.children[node].values()
    return found


def _computed_pairs(
    tree: Tree, stored: StoredObjects, shown: Mapping[str, str], rename: Rename
) -> Iterator[_Pair]:
    """The function is given a variable's key, and then, unless that settles it, its dotted path."""
    for node, key in stored.keys.items():
        changed, found = False, None
        for old in () if is_bookkeeping(key) else (key, shown[key]):
            if found not in tree.leaves and (new := renaming.rename_all([old], rename).names[0]) != old:
                changed, found = True, _find(tree.graph, new)
        if changed:
            yield found, node


def _find(graph: ObjectGraph, name: str) -> int | None:
    node = graph.find(name)
    return graph.node_for_key(name) if node is None else node


def _find_object(graph: ObjectGraph, name: str) -> int | None:
    path = name.rstrip("./")
    candidates = (_find(graph, name), graph.find(path), graph.find(unescape(path)))
    return next((node for node in candidates if node is not None), None)
