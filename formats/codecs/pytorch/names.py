"""Finds the tensors in an unpickled object, and names each by the keys and positions that lead to it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from formats.codecs.pytorch.arrays import is_array
from formats.codecs.pytorch.pickles import Object, Persistent
from formats.codecs.pytorch.tensors import attributes_of, is_tensor
from formats.errors import LimitError
from formats.layout.decoding import unique_name
from formats.limits import MAX_INDEX_BYTES, MAX_NESTING

_BARE_TENSOR = "tensor"
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_MOST_ALIASES = 16  # for each link, on average; containers that share containers multiply their names
_FREE_ALIASES = 100_000
_MOST_LEVELS_TO_STATE, _LONGEST_PREFIX = 3, 200

_Link = tuple[str | None, Any]  # a key and a child; with no key, the child's members count as its parent's


def _is_leaf(value: Any) -> bool:
    return is_tensor(value) or is_array(value) or isinstance(value, Persistent)


def find_tensors(root: Any) -> dict[str, Object | Persistent]:
    """Tensors, NumPy arrays and bare storages, and then those that only a tensor's attribute leads to."""
    found: dict[str, Object | Persistent] = {}
    clashes: Counter[str] = Counter()
    for name, tensor in _named_leaves(root):
        if found.setdefault(name, tensor) is not tensor:  # as under the keys 1 and "1"
            found[unique_name(name, found, clashes)] = tensor
    if owners := [(name, state) for name, each in found.items() if (state := attributes_of(each))]:
        listed = set(map(id, found.values()))
        for name, tensor in _named_leaves(Object(entries=owners)):
            if id(tensor) not in listed:
                listed.add(id(tensor))
                found[unique_name(name, found, clashes)] = tensor
    return found


def _named_leaves(root: Any) -> Iterable[tuple[str, Object | Persistent]]:
    return [(_BARE_TENSOR, root)] if _is_leaf(root) else _walk(root, _links_toward_tensors(root))


def _links_toward_tensors(root: Any) -> dict[int, list[_Link]]:
    """By each container's id, its children that are tensors or lead to one."""
    links: dict[int, list[_Link]] = {}
    parents: dict[int, list[int]] = defaultdict(list)
    level, leading = [root], []
    for _ in range(MAX_NESTING + 1):
        below = []
        for node in level:
            if _is_leaf(node):
                leading.append(id(node))
            elif id(node) not in links:
                links[id(node)] = children = list(_children(node))
                for _, child in children:
                    parents[id(child)].append(id(node))
                    below.append(child)
        if not (level := below):
            break
    else:
        raise _too_deep()
    useful = set()
    while leading:
        if (each := leading.pop()) not in useful:
            useful.add(each)
            leading += parents[each]
    return {node: [link for link in children if id(link[1]) in useful] for node, children in links.items()}


def _children(node: Any) -> Iterator[_Link]:
    """Only containers, as no other value can hold a tensor."""
    if not isinstance(node, Object):
        items = enumerate(node) if isinstance(node, list | tuple) else ()
        yield from ((str(position), item) for position, item in items if _is_container(item))
        return
    is_module = any(isinstance(key, str) and key == "_modules" for key, _ in node.entries)
    for position, (key, value) in enumerate(node.entries):
        if _is_container(value):
            text = _key_text(key, position)
            yield None if is_module and text in _MODULE_PARTS else text, value
    if _is_container(node.arguments):
        yield None, node.arguments
    match node.state:
        case (None | Object(), Object(maker=None)):  # an instance's dict, and its slots
            yield from ((None, part) for part in node.state if part)
        case _ if _is_container(node.state):
            yield None, node.state
    yield from _children(node.elements)


def _is_container(value: Any) -> bool:
    return isinstance(value, Object | Persistent) or (isinstance(value, list | tuple) and len(value) > 0)


def _key_text(key: Any, position: int) -> str:
    """A key that is no plain value, such as a tensor, goes by its position."""
    if isinstance(key, bytes):
        return key.decode("utf-8", "surrogateescape")
    is_plain = isinstance(key, str | float | None) or (isinstance(key, int) and key.bit_length() <= 128)
    return str(key if is_plain else position)


def _walk(root: Any, links: dict[int, list[_Link]]) -> Iterator[tuple[str, Object]]:
    """Depth first. A container is listed under each of its names, but never inside itself."""
    steps_left = _FREE_ALIASES + _MOST_ALIASES * sum(map(len, links.values()))
    bytes_left = MAX_INDEX_BYTES
    entered = {id(root)}
    path = [("", root, iter(links[id(root)]))]
    while path:
        prefix, node, children = path[-1]
        key, child = next(children, (None, None))
        if child is None:
            path.pop()
            if not _is_plain_instance(node, links):
                entered.remove(id(node))
            continue
        name = prefix if key is None else f"{prefix}{key}."
        steps_left, bytes_left = steps_left - 1, bytes_left - len(name)
        if steps_left < 0 or bytes_left < 0:
            raise LimitError("its containers share one another so much that the tensors have too many names.")
        if _is_leaf(child):
            yield name[:-1] if name else _BARE_TENSOR, child
        elif id(child) not in entered:
            if len(path) > MAX_NESTING:
                raise _too_deep()
            entered.add(id(child))
            path.append((name, child, iter(links[id(child)])))


def _is_plain_instance(node: Any, links: dict[int, list[_Link]]) -> bool:
    """Whether it is an instance of a class that is no mapping or module.

    Trainers, callbacks and the like all refer to each other, so each is listed under its first name only.
    """
    if not isinstance(node, Object) or node.entries or not isinstance(node.state, Object):
        return False
    return all(key is not None for key, _ in links.get(id(node.state), ()))


def _too_deep() -> LimitError:
    return LimitError(f"its pickle nests more than {MAX_NESTING} deep, which is the limit.")


def find_module_versions(root: Any) -> dict[str, dict[str, int]]:
    """By the prefix of each state dict near the root, the version that it records for each module's path."""
    versions, level, seen = {}, [("", root)], set[int]()
    for _ in range(_MOST_LEVELS_TO_STATE):
        below = []
        for prefix, node in level:
            if not isinstance(node, Object) or id(node) in seen or len(prefix) > _LONGEST_PREFIX:
                continue
            seen.add(id(node))
            if isinstance(recorded := node.fields().get("_metadata"), Object) and id(recorded) not in seen:
                seen.add(id(recorded))
                versions[prefix] = dict(_versions_in(recorded))
            elif not _is_leaf(node):
                children = ((key, x) for key, x in node.entries if isinstance(key, str) and not _is_leaf(x))
                below += [(prefix + key[:_LONGEST_PREFIX] + ".", child) for key, child in children]
        level = below
    return versions


def _versions_in(recorded: Object) -> Iterator[tuple[str, int]]:
    for path, details in recorded.entries:
        match path, details:
            case str(), Object(entries=[("version", int(version)), *_]):
                yield path, version
