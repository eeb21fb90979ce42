"""Writes a bundle. The index is renamed into place last, and so commits the save."""

import contextlib
import functools
from collections.abc import Sequence

from formats import dtypes, storage
from formats.codecs.bundle import names, objects
from formats.codecs.bundle.entries import FORMAT_VERSION
from formats.codecs.bundle.reader import load_entries
from formats.codecs.bundle.sorted_table import build_table
from formats.codecs.output import Output
from formats.codecs.writer import Feed, WriteRequest
from formats.dtypes import Array
from formats.errors import CheckpointNotFoundError, CorruptCheckpointError
from formats.layout.checksums import mask
from formats.layout.index import TensorInfo, check_written_index
from formats.protos.bundle import BundleEntryProto, BundleHeaderProto
from formats.protos.tensors import encode_shape
from formats.storage import Stage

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
    if len(shards) == committed_shard_count(request.destination):
        shards.append(request.feed.take(()))
    write_shards(stage, request.name, shards)
    return list_shards(request.destination, but_of=len(shards))


def write_shards(stage: Stage, prefix: str, shards: Sequence[Feed]) -> None:
    header = BundleHeaderProto(num_shards=len(shards), version={"producer": FORMAT_VERSION})
    entries = [(b"", header.SerializeToString())]
    for shard_id, feed in enumerate(shards):
        arrays = feed.arrays()
        with (
            stage.create(names.shard_path(prefix, shard_id, len(shards))) as sink,
            Output(sink, keep_arrays=feed.is_in_memory) as output,
        ):
            for info in feed.infos:
                _append(output, entries, shard_id, info, next(arrays))
    table = build_table(entries)
    # Keys share prefixes in the table, so a reader counts them again in full.
    check_written_index(len(table) + sum(len(key) for key, _ in entries))
    storage.create_file(stage, prefix + names.INDEX_SUFFIX, table)


def _append(
    output: Output, entries: list[tuple[bytes, bytes]], shard_id: int, info: TensorInfo, array: Array
) -> None:
    """Write a tensor, and add its entry to `entries` once its checksum is known."""

    def add_entry(size: int, checksum: int) -> None:
        entry = BundleEntryProto(
            dtype=dtypes.BY_NAME[info.stored_type].number,
            shape=encode_shape(info.shape).SerializeToString(),
            shard_id=shard_id,
            offset=offset,
            size=size,
            crc32c=mask(checksum),
        )
        entries.append((names.encode_name(info.name), entry.SerializeToString()))

    output.align(_ALIGNMENT)
    offset = output.position
    if write_objects := _OBJECT_WRITERS.get(info.stored_type):
        checksum = write_objects(output, array)
        add_entry(output.position - offset, checksum)
    else:
        output.queue_array(array, functools.partial(add_entry, array.nbytes))


def committed_shard_count(prefix: str) -> int | None:
    """The count in the shard names that the present index uses. A new save must use other names."""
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
