"""Where the value of each key lies: in a file of that name, or in the data files of an OCDBT database."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias

from formats import storage
from formats.codecs.orbax.library import decoding, in_memory, tensorstore
from formats.codecs.siblings import find_siblings, open_siblings
from formats.layout.index import check_count
from formats.storage import File, read_bytes
from formats.storage.ranges import check_range

MANIFEST = "manifest.ocdbt"


class StoredValue(NamedTuple):
    file: File
    offset: int
    length: int
    inline: bytes | None = None  # a short value, which the database keeps in its tree

    def read(self) -> bytes:
        return read_bytes(self.file, self.offset, self.length) if self.inline is None else self.inline


KeyLookup: TypeAlias = Callable[[Sequence[str]], Mapping[str, StoredValue]]
"""Given keys, it gives a mapping that has those of them which exist."""


def plain_files(metadata: File, resources: ExitStack) -> KeyLookup:
    def find(keys: Sequence[str]) -> dict[str, StoredValue]:
        files = find_siblings(metadata, keys, resources)
        return {key: StoredValue(file, 0, file.size) for key, file in files.items()}

    return find


def database(metadata: File, resources: ExitStack) -> KeyLookup:
    values = dict(_Tree(metadata, resources).values())
    return lambda keys: values


class _Location(NamedTuple):
    """A node or a value. The paths in a node are relative to its own `base`."""

    base: str
    relative: str
    offset: int
    length: int

    @classmethod
    def parse(cls, text: str) -> "_Location":
        _, base, relative, offset, length = text.split(":")
        return cls(base, relative, int(offset), int(length))


class _Tree:
    """The B+tree of a database's latest version. TensorStore checks each node's CRC."""

    def __init__(self, metadata: File, resources: ExitStack) -> None:
        self._metadata, self._resources = metadata, resources
        self._files: dict[str, File] = {}

    def values(self) -> Iterator[tuple[str, StoredValue]]:
        [manifest] = open_siblings(self._metadata, [MANIFEST], self._resources).values()
        with decoding("its manifest", manifest.path):
            store = in_memory({MANIFEST: read_bytes(manifest, 0, manifest.size)})
            versions = tensorstore().ocdbt.dump(store).result().get("versions") or [{}]
        root = versions[-1].get("root", {}).get("location")
        level, count = [(b"", _Location.parse(root))] if root else [], 0
        while level:
            self._open([location for _, location in level])
            nodes = storage.overlapped(manifest.path, self._read_node, [location for _, location in level])
            entries = [
                (prefix, each) for (prefix, _), node in zip(level, nodes, strict=True) for each in node
            ]
            check_count(count := count + len(entries), manifest.path)  # which also ends a cycle
            leaves = [(prefix + each["key"], each) for prefix, each in entries if "location" not in each]
            yield from self._leaves(manifest, leaves)
            level = [
                (prefix + each["subtree_common_prefix"], _Location.parse(each["location"]))
                for prefix, each in entries
                if "location" in each
            ]

    def _leaves(
        self, manifest: File, leaves: Sequence[tuple[bytes, Any]]
    ) -> Iterator[tuple[str, StoredValue]]:
        places = {
            key: _Location.parse(each["indirect_value"]) for key, each in leaves if "indirect_value" in each
        }
        self._open(list(places.values()))
        for key, entry in leaves:
            value = (
                self._at(places[key]) if key in places else StoredValue(manifest, 0, 0, entry["inline_value"])
            )
            yield key.decode(errors="replace"), value

    def _open(self, locations: Sequence[_Location]) -> None:
        names = {each.base + each.relative for each in locations} - self._files.keys()
        self._files |= open_siblings(self._metadata, names, self._resources)

    def _at(self, location: _Location) -> StoredValue:
        file = self._files[location.base + location.relative]
        check_range(file, location.offset, location.length)
        return StoredValue(file, location.offset, location.length)

    def _read_node(self, location: _Location) -> list[Any]:
        base, relative, _, length = location
        node = self._at(location)
        with decoding("a node of its tree", node.file.path):
            store = in_memory({base + relative: node.read()})
            dumped = tensorstore().ocdbt.dump(store, f"btreenode:{base}:{relative}:0:{length}").result()
        return list(dumped["entries"])
