"""A model's files other than its checkpoint, with the large constants of its graph held once."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial

from formats import storage
from formats.errors import StorageError
from formats.interface import GRAPH_FILES, Digests, vouching
from formats.limits import MAX_GRAPH_BYTES
from formats.protos.large_constants import LEAST_GRAPH_BYTES, LargeConstants, SplitGraph, split_graph
from formats.storage import Entry

_GRAPH = GRAPH_FILES[0]


class ModelFiles(Mapping[str, bytes]):
    """Contents by relative path. A large graph is held in pieces, and looking it up joins them in a copy."""

    def __init__(self, files: Mapping[str, bytes | SplitGraph]) -> None:
        self._files = dict(files)

    @classmethod
    def of(cls, files: Mapping[str, bytes]) -> "ModelFiles":
        """The same files, with no reference to the bytes of a large graph."""
        if isinstance(files, ModelFiles):
            return files
        graph = memoryview(files.get(_GRAPH, b""))

        def read_into(buffer: memoryview, offset: int) -> None:
            buffer[:] = graph[offset : offset + len(buffer)]

        if LEAST_GRAPH_BYTES <= len(graph) < MAX_GRAPH_BYTES:
            with contextlib.suppress(ValueError):  # parsing it will say what is wrong
                return cls({**files, _GRAPH: split_graph(read_into, len(graph))})
        return cls(files)

    @classmethod
    def read(cls, directory: str, entries: Mapping[str, Entry], *, lazy: bool = False) -> "ModelFiles":
        """Read these files. With `lazy`, the graph's large constants stay in its file until they are used."""
        files: dict[str, bytes | SplitGraph] = {}
        digests = Digests(directory)
        for name, entry in entries.items():
            path = storage.join(directory, name)
            # From a bucket, one large read is far quicker than one for each constant.
            if name == _GRAPH and entry.size >= LEAST_GRAPH_BYTES and (lazy or not storage.is_url(path)):
                with (
                    contextlib.closing(vouching.open_file(path, digests)) as file,
                    contextlib.suppress(ValueError),
                ):
                    read_later = partial(_read_unchanged, path, file.version) if lazy else None
                    files[name] = split_graph(file.read_into, file.size, read_later)
                    continue
            files |= cls.of({name: vouching.read_file(path, MAX_GRAPH_BYTES, digests)})._files
        return cls(files)

    @property
    def nbytes(self) -> int:
        return sum(each.size if isinstance(each, SplitGraph) else len(each) for each in self._files.values())

    @property
    def constants(self) -> LargeConstants:
        graph = self._files.get(_GRAPH)
        return graph.constants if isinstance(graph, SplitGraph) else LargeConstants()

    def without_constants(self, name: str) -> bytes:
        file = self._files[name]
        return file.slim if isinstance(file, SplitGraph) else file

    def pieces(self, name: str) -> list[bytes | memoryview]:
        """A file's contents as they are held, with no copy."""
        file = self._files[name]
        return list(file.pieces()) if isinstance(file, SplitGraph) else [file]

    def __getitem__(self, name: str) -> bytes:
        return b"".join(self.pieces(name))  # which returns a lone piece itself

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _read_unchanged(path: str, version: str, buffer: memoryview, offset: int) -> None:
    with contextlib.closing(vouching.open_file(path)) as file:
        if file.version != version:
            raise StorageError("the graph has changed since it was loaded. Load it again.", path=path)
        file.read_into(buffer, offset)
