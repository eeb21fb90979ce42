"""Results that are wanted as several blocks, such as a JAX array's shards. Each byte is read once."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from formats.dtypes import Array, DType, Shape, StoredType
from formats.layout import boxes
from formats.layout.boxes import Box
from formats.layout.buffers import ALIGNMENT
from formats.layout.index import Index
from restore.engine.destinations import Destination, ResultMemory
from restore.engine.memory import allocate
from restore.engine.plan import check_memory
from restore.request.items import Request

_LEAST_SCATTERED_BYTES = 64 << 10


def are_runs(blocks: Collection[Box], shape: Shape, stored: StoredType) -> bool:
    """Whether `split` will do: the tensor is small, or the blocks are aligned runs that make it up."""
    if math.prod(shape) * stored.itemsize < _LEAST_SCATTERED_BYTES or stored.is_object:
        return True
    counts = {box: math.prod(boxes.box_shape(box)) for box in blocks}
    spans = [(boxes.flat_span(box, shape), count) for box, count in counts.items() if count]
    return sum(counts.values()) == math.prod(shape) and all(
        len(span) == count and span.start * stored.itemsize % ALIGNMENT == 0 for span, count in spans
    )


def split(array: Array, blocks: Collection[Box]) -> dict[Box, Array]:
    return {box: array[boxes.as_slices(box)] for box in blocks}


class _Scatter:
    """The `Stream` of a tensor whose blocks interleave in the file. Each window is dealt out to them."""

    def __init__(self, dtype: DType, shape: Shape, wanted: Collection[Box]) -> None:
        self._dtype, self._shape = dtype, shape
        self._blocks = {
            box: np.ndarray(sizes, dtype, allocate(math.prod(sizes) * dtype.itemsize))
            for box, sizes in ((box, boxes.box_shape(box)) for box in wanted)
        }

    @contextlib.contextmanager
    def window(self, start: int, nbytes: int) -> Iterator[Array]:
        yield (data := np.empty(nbytes, np.uint8))
        values, first = data.view(self._dtype), start // self._dtype.itemsize
        for run in boxes.flat_blocks(first, first + len(values), self._shape):
            sizes = boxes.box_shape(run)
            held, values = values[: math.prod(sizes)].reshape(sizes), values[math.prod(sizes) :]
            for box, block in self._blocks.items():
                if shared := boxes.meet(box, run):
                    block[boxes.as_slices(shared[1])] = held[boxes.as_slices(shared[0])]

    def close(self) -> dict[Box, Array]:
        return self._blocks


class Scattered(Destination):
    """Host memory for the results in `Request.blocks`. The others go where they would have gone."""

    def __init__(self, others: Destination, memory_limit: int | None) -> None:
        self._others, self._memory_limit, self.is_borrowed = others, memory_limit, others.is_borrowed

    def outputs(self, index: Index, request: Request) -> Mapping[int, ResultMemory]:
        outputs, scattered, needed = dict(self._others.outputs(index, request)), {}, 0
        for slot, (name, recipe) in enumerate(zip(request.names, request.recipes, strict=True)):
            if blocks := set(request.blocks.get(name, ())):
                scattered[slot] = recipe.dtype, recipe.shape, blocks
                needed += sum(math.prod(boxes.box_shape(box)) for box in blocks) * recipe.type.itemsize
            elif slot not in outputs:
                needed += recipe.result_bytes
        check_memory(needed, self._memory_limit, index.path)
        return outputs | {slot: _Scatter(*each) for slot, each in scattered.items()}

    def prepare(self) -> None:
        self._others.prepare()

    def drain(self) -> None:
        self._others.drain()
