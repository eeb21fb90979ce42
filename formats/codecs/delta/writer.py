"""Writes a delta, a few tensors at a time."""

import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from formats import dtypes, storage
from formats.codecs.bundle.names import OBJECT_GRAPH_KEY
from formats.codecs.delta import bases, manifest
from formats.codecs.delta.comparing import LOCAL_THREADS, REMOTE_THREADS, Comparison
from formats.codecs.delta.contents import bytes_of
from formats.codecs.delta.manifest import DeltaEntry, Manifest
from formats.codecs.delta.patches import segment_units
from formats.codecs.delta.reader import bases_of
from formats.codecs.output import Output
from formats.codecs.writer import Base, WriteRequest
from formats.dtypes import Array
from formats.errors import CheckpointError, CheckpointExistsError, located
from formats.layout.buffers import ALIGNMENT
from formats.layout.index import TensorInfo
from formats.limits import MAX_DELTA_CHAIN
from formats.storage import Stage
from formats.storage.threads import map_concurrently

_REMOTE_BATCH_BYTES = 32 << 20  # tensors are compared together, so that their requests overlap
_IN_MEMORY_BATCH_BYTES = 128 << 20  # likewise, so that no CPU waits at the end of each tensor


def refusal(info: TensorInfo) -> str | None:
    if info.stored_type not in dtypes.BY_NAME or info.stored_type == "resource":
        return f"a delta cannot hold {info.stored_type}"
    return None


def _name_base(destination: str, base: Base) -> str:
    """What the delta records. This refuses a chain that could not be opened."""
    chain = [base.checkpoint, *bases_of(base.checkpoint)]
    if len(chain) > MAX_DELTA_CHAIN:
        raise bases.chain_too_long(destination)
    if bases.identity(destination) in {bases.identity(each.path) for each in chain}:
        raise CheckpointExistsError("the delta would replace a base that it needs. Choose another name.")
    return bases.name_base(destination, base.path)


def write(stage: Stage, request: WriteRequest) -> Sequence[str]:
    base, feed = request.base, request.feed
    assert base
    base_name, is_remote = _name_base(request.destination, base), storage.is_url(base.path)
    most_bytes = _REMOTE_BATCH_BYTES if is_remote else _IN_MEMORY_BATCH_BYTES * feed.is_in_memory
    entries: list[DeltaEntry] = []
    with stage.create(request.name, size=feed.nbytes, in_order=True) as sink, Output(sink) as output:
        output.write(manifest.BLANK_HEADER)
        for batch in _batches(feed.infos, feed.arrays(), most_bytes):
            compare = functools.partial(_compare, base, sum(len(data) for _, data in batch))
            comparisons = map_concurrently(compare, batch, REMOTE_THREADS if is_remote else LOCAL_THREADS)
            entries += [
                _append(output, *tensor, each) for tensor, each in zip(batch, comparisons, strict=True)
            ]
            del batch, comparisons  # or they would stay alive while the next are read
        listed = Manifest(base_name, dict(request.metadata), entries)
        output.write(manifest.encode(listed, output.position))
    return ()


def _batches(
    infos: Sequence[TensorInfo], arrays: Iterator[Array], most_bytes: int
) -> Iterator[list[tuple[TensorInfo, Array]]]:
    batch: list[tuple[TensorInfo, Array]] = []
    total = 0
    for info in infos:
        if batch and total + info.nbytes > most_bytes:
            yield batch
            batch, total = [], 0
        batch.append((info, bytes_of(next(arrays))))
        total += info.nbytes
    yield batch


def _compare(base: Base, batch_bytes: int, tensor: tuple[TensorInfo, Array]) -> Comparison | None:
    """None if the base has nothing to offer. A swap needs the object graph, so that is never left to it."""
    info, data = tensor
    old = base.checkpoint.tensors.get(info.name)
    if old is None or old.stored_type != info.stored_type or info.name == OBJECT_GRAPH_KEY:
        return None
    try:
        with located(base.checkpoint.path, info.name):
            return Comparison(base.checkpoint, info, data, len(data) / max(1, batch_bytes))
    except CheckpointError as error:
        if not base.may_be_damaged:
            raise
        warnings.warn(f"storing a tensor whole, since its base cannot be read: {error}", RuntimeWarning, 1)
        return None


def _append(output: Output, info: TensorInfo, data: Array, found: Comparison | None) -> DeltaEntry:
    entry = DeltaEntry(info.name, info.stored_type, info.shape, len(data), checksum=0)
    if found is None or found.patch_bytes >= found.kept:
        output.align(ALIGNMENT)
        return entry._replace(offset=output.position, checksum=output.write_array(data))
    entry = entry._replace(
        checksum=found.checksum,
        offset=output.position,
        kept=found.kept,
        base_bytes=found.base_bytes,
        base_checksum=found.base_checksum,
    )
    if found.codes:
        for code in found.codes:
            output.write(code)
        bounds = [0, *itertools.accumulate(map(len, found.codes))]
        entry = entry._replace(unit=found.unit, bounds=bounds, is_coded=True)
    elif found.patch_bytes:
        counts = np.zeros(-(-found.kept // found.unit // segment_units(found.unit)), np.int64)
        for records, segments in found.records():
            output.write(records.view(np.uint8).data)
            counts[segments[0] : segments[-1] + 1] += np.bincount(segments - segments[0])
        entry = entry._replace(unit=found.unit, bounds=[0, *np.cumsum(counts).tolist()])
    output.write(data[found.kept :].data)
    return entry
