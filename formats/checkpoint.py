"""An open checkpoint of any format."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from formats.dtypes import Array
from formats.errors import LimitError, UnsupportedError, located, size_text
from formats.layout import boxes, digests, reading
from formats.layout.index import NO_CHECKSUM, OPAQUE_TYPES, Index, TensorInfo, TensorInfos
from formats.layout.sinks import Sink

OWN_CHECKSUMS = "its own checksums"


class Checkpoint:
    """Its files stay open until `close()`. Any number of threads may read from it."""

    def __init__(self, index: Index, resources: ExitStack) -> None:
        self.index = index
        self.format = index.format
        self.path = index.path
        self.tensors: Mapping[str, TensorInfo] = TensorInfos(index)
        self._resources = resources
        self._guards_passed = False

    @property
    def vouched_by(self) -> list[str]:
        """What its bytes are checked against: each SHA256SUMS, the Hub's SHA-256, its own checksums."""
        return vouched_by(self.index)

    def read(self, name: str, index: Any = None, *, verify: bool = True) -> Array:
        """A new, writable array: the whole tensor, or what a NumPy-style `index` picks from it."""
        stored_type = self.index.kind(self.index.row(name)).stored.name
        if stored_type in OPAQUE_TYPES:
            raise UnsupportedError(opaque_problem(stored_type), path=self.path, tensor=name)
        return self.read_stored(name, index, verify=verify)

    def read_stored(self, name: str, index: Any = None, *, verify: bool = True) -> Array:
        """Like `read`, but gives a variant's elements as opaque bytes, so that they can be copied."""
        row = self.index.row(name)
        kind, verify = self.index.kind(row), verify or self.index.must_verify
        with located(self.path, name), digests.verifying(verify):
            box, shape = boxes.select(kind.shape, index)
            parts = reading.find_parts(self.index, row, box)
            if verify and not self._guards_passed:
                reading.run_reads(reading.plan_guards(self.index))
                self._guards_passed = True
            try:
                out = np.empty(shape, kind.stored.dtype)
            except MemoryError:
                raise LimitError(f"its {size_text(kind.nbytes)} do not fit in memory. Read slices.") from None
            sink = Sink(out.reshape(boxes.box_shape(box)))
            reading.run_reads(reading.plan(self.index, row, parts, sink, verify=verify))
        return out

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.format}, {len(self.tensors):,} tensors>"


def vouched_by(index: Index) -> list[str]:
    sources = dict.fromkeys(digest.source for file in index.vouched for digest in file.digests)
    pieces = (piece for held in index.irregular.values() for piece in held)
    has_own = (
        index.guards or (index.checksums != NO_CHECKSUM).any() or any(x.checksum is not None for x in pieces)
    )
    return [*sources, *([OWN_CHECKSUMS] if has_own else ())]


def opaque_problem(stored_type: str) -> str:
    return f"it is a {stored_type}, which only TensorFlow can decode. Leave it out."
