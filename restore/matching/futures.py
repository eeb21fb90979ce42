"""`Tensors` as a checkpoint whose files are futures, so that the engine and its options serve them too."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from formats import dlpack
from formats.checkpoint import Checkpoint
from formats.dtypes import Array, Shape, StoredType, as_stored_type, byte_view
from formats.layout.index import NO_CHECKSUM, NO_FILE, Index, Piece, make_kind
from formats.storage.local import LOCAL_READ_SIZES
from restore.engine.files import DelayedFile
from restore.request.items import Recipe
from restore.runtime.future import TensorFuture
from restore.runtime.lending import Lender
from restore.runtime.tensors import Tensors

_PATH = "<Tensors>"


class FutureFile(DelayedFile):
    """The bytes of one future's tensor."""

    path, version, read_sizes = _PATH, "", LOCAL_READ_SIZES

    def __init__(self, future: TensorFuture, size: int, lender: Lender | None) -> None:
        self.available, self.size, self.lender = future, size, lender

    @functools.cached_property
    def _array(self) -> Array:
        array = host_array(self.available.result())
        if self.lender:
            self.lender.check_unchanged(array)
        return np.ascontiguousarray(array)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        np.frombuffer(buffer, np.uint8)[:] = byte_view(self._array)[offset : offset + len(buffer)]

    def decode_strings(self, piece: Piece, verify: bool) -> Iterator[Array]:
        yield self._array.reshape(-1)

    def close(self) -> None:
        pass


def host_array(tensor: Any) -> Array:
    return tensor if isinstance(tensor, np.ndarray) else dlpack.to_host(tensor)


def as_checkpoint(tensors: Tensors) -> Checkpoint:
    """Names that share a future share a file, and so are known to be equal."""
    kinds: dict[tuple[StoredType, Shape], int] = {}
    files: dict[TensorFuture, tuple[int, FutureFile]] = {}
    table, strings = [], dict[int, Sequence[Piece]]()
    for row, future in enumerate(tensors.values()):
        spec, shape = future.spec, tuple(future.shape)
        stored = spec.type if isinstance(spec, Recipe) else as_stored_type(spec.dtype)
        size = spec.nbytes if stored.is_object else math.prod(shape) * stored.itemsize
        number, file = files.setdefault(future, (len(files), FutureFile(future, size, tensors.lender)))
        if stored.is_object:
            number, strings[row] = NO_FILE, (Piece(file, 0, size, shape, decoder=file.decode_strings),)
        table.append((kinds.setdefault((stored, shape), len(kinds)), number, 0, size, NO_CHECKSUM))
    index = Index(
        "tensors",
        _PATH,
        list(tensors),
        [make_kind(*each) for each in kinds],
        [file for _, file in files.values()],
        np.array(table, np.int64).reshape(-1, 5),
        strings,
    )
    return Checkpoint(index, ExitStack())
