"""Writes a bundle. The index is renamed into place last, and so commits the save."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence

from formats import dtypes, storage
from formats.codecs.bundle import names, objects
from formats.codecs.bundle.entries import FORMAT_VERSION
from formats.codecs.bundle.reader import load_entries
from formats.codecs.bundle.sorted_table import build_table
from formats.codecs.output import Output
from formats.dtypes import Array
from formats.errors import CheckpointNotFoundError, CorruptCheckpointError
from formats.layout.checksums import mask
from formats.layout.index import TensorInfo, check_written_index
from formats.protos.bundle import BundleEntryProto, BundleHeaderProto
from formats.protos.tensors import encode_shape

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


def write_files(
    prefix: str,
    infos: Sequence[TensorInfo],
    arrays: Iterable[Array],
    *,
    max_shard_bytes: int | None = None,
    avoid_shard_count: int | None = None,
) -> list[str]:
    """Write the files at a local, staged prefix. Returns their names, with the index last."""
    shards = list(_divide(infos, max_shard_bytes))
    if len(shards) == avoid_shard_count:
        shards.append([])
    header = BundleHeaderProto(num_shards=len(shards), version={"producer": FORMAT_VERSION})
    entries = [(b"", header.SerializeToString())]
    paths = [names.shard_path(prefix, shard_id, len(shards)) for shard_id in range(len(shards))]
    remaining = iter(arrays)
    for shard_id, shard in enumerate(shards):
        with Output(paths[shard_id], keep_arrays=isinstance(arrays, Sequence)) as output:
            for info in shard:
                _append(output, entries, shard_id, info, next(remaining))
    table = build_table(entries)
    # Keys share prefixes in the table, so a reader counts them again in full.
    check_written_index(len(table) + sum(len(key) for key, _ in entries))
    paths.append(prefix + names.INDEX_SUFFIX)
    with Output(paths[-1]) as output:
        output.write(table)
    return [os.path.basename(path) for path in paths]


def _divide(infos: Sequence[TensorInfo], max_shard_bytes: int | None) -> Iterator[list[TensorInfo]]:
    # Tensors stay whole, because TensorFlow cannot reassemble pieces of every dtype.
    shard: list[TensorInfo] = []
    size = 0
    for info in infos:
        size += -size % _ALIGNMENT + info.nbytes
        if shard and max_shard_bytes is not None and size > max_shard_bytes:
            yield shard
            shard, size = [], info.nbytes
        shard.append(info)
    yield shard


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


def delete_shards(prefix: str, *, keep: Sequence[str] = ()) -> None:
    directory, name = storage.split(prefix)
    kept = set(keep)
    for entry in storage.list_directory(directory, name):
        is_shard = names.SHARD_SUFFIX.match(entry.name, len(name))
        if is_shard and entry.name not in kept:
            storage.delete(storage.join(directory, entry.name))


def delete_stray_shards(prefix: str) -> None:
    """Those that the present index does not use. If it cannot be read, that is not known, and all stay."""
    if count := committed_shard_count(prefix):
        directory, name = storage.split(prefix)
        listed = (entry.name for entry in storage.list_directory(directory, name))
        delete_shards(prefix, keep=[each for each in listed if each.endswith(f"-of-{count:05d}")])
