"""Where a restore's bytes end up."""

import contextlib
import math
import mmap
import os
import resource
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from formats.dtypes import Array
from formats.errors import CheckpointError
from formats.layout import boxes
from formats.layout.digests import VouchedFile
from formats.layout.index import NO_FILE, Index
from formats.storage import File
from formats.storage.local import LocalFile
from restore.engine.memory import address_of
from restore.request.items import Request
from restore.runtime.lending import Remappable

_live_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Stream(Protocol):
    """A result that the host cannot address, and that is filled through staging buffers."""

    def window(self, start: int, nbytes: int) -> AbstractContextManager[Array]:
        """Host bytes to fill, which go on to this place in the result when the block ends.

        Several threads call it at once, each for whole elements and at most a few chunks' worth.
        """

    def close(self) -> Any:
        """Wait until every window has arrived, and return the result. It is called after a failure too."""


class FileView(NamedTuple):
    """A result that is the file's own pages, so that its reads only fetch and check them."""

    mapping: mmap.mmap
    offset: int
    address: int


ResultMemory: TypeAlias = Array | Stream | FileView


class Destination:
    """Fresh private memory. A subclass gives some results, or all, another place."""

    keeps_results = True
    is_borrowed = False
    """Whether the caller can see the memory. Then no future fails, even by a cancel, while it is written."""

    def outputs(self, index: Index, request: Request) -> Mapping[int, ResultMemory]:
        """By slot, the results that are not fresh memory."""
        return {}

    def prepare(self) -> None:
        """Called once, on the caller's thread, before the first read."""

    def drain(self) -> None:
        """Wait for any writes that the destination itself has under way."""


class Targets(Destination):
    """The caller's own arrays, or shared memory, by result name."""

    is_borrowed = True

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    def outputs(self, index: Index, request: Request) -> Mapping[int, ResultMemory]:
        return {slot: self._arrays[name] for slot, name in enumerate(request.names) if name in self._arrays}


class Nowhere(Destination):
    """Every byte is checked, and none is kept."""

    keeps_results = False


class Mapped(Destination):
    """Views of the page cache, for the results that are aligned runs of a local file's bytes."""

    def __init__(self, *, writable: bool) -> None:
        """A write to a `writable` result gets a private page, and never reaches the file."""
        self._is_writable = writable

    def outputs(self, index: Index, request: Request) -> Mapping[int, ResultMemory]:
        views, mappings = {}, dict[int, FileView | None]()
        _, files, offsets, _, _ = index.table[request.rows].T.tolist()
        for slot, (file, offset, recipe) in enumerate(zip(files, offsets, request.recipes, strict=True)):
            if file == NO_FILE or recipe.is_cast or recipe.dequantize or not recipe.result_bytes:
                continue
            if recipe.box is not None:
                span = boxes.flat_span(recipe.box, index.kind(request.rows.item(slot)).shape)
                if len(span) != math.prod(recipe.shape):
                    continue
                offset += span.start * recipe.type.itemsize
            if offset % recipe.type.itemsize:
                continue
            if file not in mappings:
                mappings[file] = self._map(index.files[file])
            if whole := mappings[file]:
                views[slot] = FileView(whole.mapping, offset, whole.address + offset)
        return _disjoint(views, request) if self._is_writable else views

    def _map(self, file: File) -> FileView | None:
        """None for a file that cannot be mapped, which is then read as usual."""
        file = file.raw if isinstance(file, VouchedFile) else file  # whose pages are hashed as they are read
        # A mapping holds a descriptor while it lives, so mappings get a quarter of the process's.
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        has_room = allowed == resource.RLIM_INFINITY or len(_live_mappings) < allowed // 4
        if not (has_room and isinstance(file, LocalFile)):
            return None
        try:
            mapping = _FileMapping.of(file, mmap.ACCESS_COPY if self._is_writable else mmap.ACCESS_READ)
        except (OSError, ValueError, CheckpointError):
            return None
        return FileView(mapping, 0, address_of(np.frombuffer(mapping, np.uint8, 1)))


class _FileMapping(Remappable):
    _path: str
    _version: str

    @classmethod
    def of(cls, file: LocalFile, access: int) -> "_FileMapping":
        descriptor = file.descriptor()
        mapping = cls(descriptor.number, file.size, access=access)
        mapping._path, mapping._version = os.path.abspath(file.path), file.version
        _live_mappings.add(mapping)
        return mapping

    def remap(self) -> mmap.mmap | None:
        with contextlib.suppress(OSError, ValueError, CheckpointError):
            if (file := LocalFile(self._path)).version == self._version:
                return self.of(file, mmap.ACCESS_COPY)
        return None


def _disjoint(views: Mapping[int, FileView], request: Request) -> dict[int, FileView]:
    """Where a file ties two tensors, only one is mapped, so that a write to it leaves the other alone."""
    disjoint, end = {}, 0
    for slot in sorted(views, key=lambda slot: views[slot].address):
        if views[slot].address >= end:
            disjoint[slot], end = views[slot], views[slot].address + request.recipe(slot).result_bytes
    return disjoint
