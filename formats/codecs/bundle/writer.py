"""Writes a bundle. The index is renamed into place last, and so commits the save."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from formats import dtypes, storage
from formats.checksums import mask
from formats.codecs.bundle import blocks, names, objects
from formats.codecs.bundle.sorted_table import build_table
from formats.codecs.output import Output
from formats.codecs.writer import Feed, WriteRequest
from formats.dtypes import Array, Shape
from formats.errors import CheckpointNotFoundError, CorruptCheckpointError
from formats.layout.index import TensorInfo, check_count, check_written_index
from formats.storage import Sinks, Stage

IndexRecord: TypeAlias = tuple[
    bytes, bytes, bytes
]  # a key of the index, its entry, and its blocks' checksums

_ALIGNMENT = 64  # lets a reader use small tensors where one read put them
_OBJECT_WRITERS = {"string": objects.write_strings, "variant": objects.write_variants}


def refusal(info: TensorInfo) -> str | None:
    if not info.name or info.name.startswith("\0"):
        return "a bundle reserves the empty name, and names that start with NUL"
    if info.stored_type == "resource":
        return "a bundle cannot hold a resource handle"
    if info.stored_type not in dtypes.BY_NAME or not dtypes.BY_NAME[info.stored_type].number:
        return f"a bundle cannot hold {info.stored_type}"
    return None


def write(stage: Stage, request: WriteRequest) -> Sequence[str]:
    # Tensors stay whole, because TensorFlow cannot reassemble pieces of every dtype.
    shards = request.feed.divide(request.max_shard_bytes, lambda info: info.nbytes, _ALIGNMENT)
    shards += [request.feed.take(())] * (count_shards(request.destination, len(shards)) - len(shards))
    write_shards(stage, request.name, shards)
    return list_shards(request.destination, but_of=len(shards))


def write_shards(stage: Stage, prefix: str, shards: Sequence[Feed]) -> None:
    records = []
    for shard_id, feed in enumerate(shards):
        keys = (names.encode_name(info.name) for info in feed.infos)
        records += write_shard(stage, prefix, shard_id, len(shards), feed, keys)
    write_index(stage, prefix, len(shards), records)


def write_shard(
    stage: Sinks, prefix: str, shard_id: int, count: int, feed: Feed, keys: Iterable[bytes]
) -> list[IndexRecord]:
    records: list[IndexRecord] = []

    def record(
        key: bytes, info: TensorInfo, offset: int, size: int, checksum: int, packed: bytes = b""
    ) -> None:
        where = {"shard_id": shard_id, "offset": offset, "size": size, "crc32c": mask(checksum)}
        records.append((key, encode_entry(info.stored_type, info.shape, **where), packed))

    arrays = feed.arrays()
    with (
        stage.create(names.shard_path(prefix, shard_id, count), size=feed.nbytes, in_order=True) as sink,
        Output(sink, keep_arrays=feed.is_in_memory) as output,
    ):
        for key, info in zip(keys, feed.infos, strict=True):
            _append(output, info, next(arrays), functools.partial(record, key, info))
    return records


def _append(output: Output, info: TensorInfo, array: Array, record: Callable[..., None]) -> None:
    """`record` is given the offset, the size, the checksum and any of its blocks, once they are known."""
    output.align(_ALIGNMENT)
    offset = output.position
    if write_objects := _OBJECT_WRITERS.get(info.stored_type):
        checksum = write_objects(output, array)
        record(offset, output.position - offset, checksum)
    elif count := blocks.block_count(nbytes := array.nbytes):
        found: list[int] = []

        def note(checksum: int) -> None:
            found.append(checksum)
            if len(found) == count:
                record(offset, nbytes, *blocks.pack(nbytes, found))

        output.queue_array(array, note, blocks.block_bytes(nbytes))
    else:
        output.queue_array(array, functools.partial(record, offset, nbytes))


def encode_entry(stored_type: str, shape: Shape, **fields: Any) -> bytes:
    return bytes(_entry_maker(stored_type, tuple(shape))(**fields).SerializeToString())


@functools.lru_cache(maxsize=256)
def _entry_maker(stored_type: str, shape: Shape) -> Callable[..., Any]:
    # Every program imports this module, and protobuf is slow to import.
    from formats.protos.bundle import BundleEntryProto
    from formats.protos.tensors import encode_shape

    encoded = encode_shape(shape).SerializeToString()
    return functools.partial(BundleEntryProto, dtype=dtypes.BY_NAME[stored_type].number, shape=encoded)


def write_index(stage: Stage, prefix: str, count: int, records: Sequence[IndexRecord]) -> None:
    from formats.codecs.bundle.entries import FORMAT_VERSION
    from formats.protos.bundle import BundleHeaderProto

    check_count(len(records), prefix)
    records = sorted(records, key=operator.itemgetter(0))
    header = BundleHeaderProto(num_shards=count, version={"producer": FORMAT_VERSION})
    header.block_checksums = blocks.encode(packed for _, _, packed in records)
    table = build_table([(b"", header.SerializeToString()), *(record[:2] for record in records)])
    # Keys share prefixes in the table, so a reader counts them again in full.
    check_written_index(len(table) + sum(len(key) for key, _, _ in records))
    storage.create_file(stage, prefix + names.INDEX_SUFFIX, table)


def count_shards(prefix: str, needed: int) -> int:
    """One more than needed if the present bundle has as many, so that no new file replaces one of its own."""
    return needed + (needed == committed_shard_count(prefix))


def committed_shard_count(prefix: str) -> int | None:
    from formats.codecs.bundle.reader import load_entries

    try:
        with contextlib.closing(storage.open_file(prefix + names.INDEX_SUFFIX)) as file:
            return int(load_entries(file).header.num_shards)
    except (CheckpointNotFoundError, CorruptCheckpointError):
        return None


def list_shards(prefix: str, *, but_of: int | None = None) -> list[str]:
    """The paths of the prefix's data files, without those of a bundle that has `but_of` shards."""
    directory, name = storage.split(prefix)
    return [
        storage.join(directory, entry.name)
        for entry in storage.list_directory(directory, name)
        if names.SHARD_SUFFIX.match(entry.name, len(name)) and int(entry.name.rpartition("-")[2]) != but_of
    ]


def delete_shards(prefix: str, *, but_of: int | None = None) -> None:
    for path in list_shards(prefix, but_of=but_of):
        storage.delete(path)


def delete_stray_shards(prefix: str) -> None:
    """Those that the present index does not use. If it cannot be read, that is not known, and all stay."""
    if count := committed_shard_count(prefix):
        delete_shards(prefix, but_of=count)
