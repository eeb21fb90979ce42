"""Saves tensors in any writable format: check everything, stage, commit."""

import contextlib
import glob
import importlib
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from formats import dlpack, dtypes, opening, storage
from formats.checkpoint import Checkpoint
from formats.codecs import table
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.codecs.delta import writer as delta_writer
from formats.codecs.delta.manifest import DELTA_SUFFIX
from formats.codecs.huggingface import (
    ADAPTER_DELTA,
    ADAPTER_WEIGHTS,
    MODEL_DELTAS,
    MODEL_WEIGHTS,
    SINGLE_FILE,
)
from formats.codecs.writer import Attributes, Base, Feed, Reading, Writer, WriteRequest
from formats.devices.pytorch import DeviceArray, Downloads
from formats.discovery.dependents import protect_bases
from formats.discovery.locate import VARIABLES_PREFIX
from formats.discovery.state_file import STATE_FILE, STEP_NAME
from formats.dtypes import Array, DType
from formats.errors import (
    CheckpointExistsError,
    UnsupportedError,
    already_exists,
    bulleted,
    cannot_replace,
    located,
)
from formats.layout.decoding import is_unicode
from formats.layout.index import TensorInfo, check_count, make_kind
from formats.storage import PathLike, sums
from formats.writing import saved_model

SHARDED_FORMATS = ("bundle", "huggingface")
_UNENCODABLE = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # surrogates that stand for no undecodable byte
_OTHER_TOOLS_SUFFIXES = (
    *(".pb", ".pkl", ".pickle", ".joblib", ".msgpack", ".json", ".pbtxt", ".mat", ".csv", ".parquet"),
    *(".pt2", ".ptl", ".ort", ".engine", ".mlmodel", ".mlpackage", ".nemo", ".pte", ".ggml", ".pdparams"),
    *(".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".hdf", ".zarr", ".safetensor", ".sft"),
)


def write(
    path: PathLike,
    tensors: Mapping[str, Any],
    *,
    format: str | None = None,
    overwrite: bool = False,
    max_shard_bytes: int | None = None,
    metadata: Mapping[str, str] | None = None,
    base: PathLike | None = None,
) -> None:
    """Save arrays or DLPack tensors, all or nothing.

    The suffix chooses the format, and a name that suggests none is a bundle's prefix.
    `format="huggingface"` writes a directory for `from_pretrained`.
    `max_shard_bytes` spreads that, or a bundle, over several files, and keeps each tensor whole.
    `metadata` is text that safetensors, HDF5 and delta files keep; the other formats have no place for it.
    With a `base`, of any format, the file is a delta: it stores only what differs from that.
    """
    arrays, infos, downloads = list[Any](), [], Downloads()
    destination = storage.normalize(path)
    if not isinstance(tensors, Mapping):
        problem = f"expected a mapping from name to array, got {type(tensors).__name__}."
        raise UnsupportedError(problem, path=destination)
    check_count(len(tensors), destination)
    for name, value in tensors.items():
        with located(destination, name):
            arrays.append(downloads.find(value) or as_saved(value))
            infos.append(describe(name, arrays[-1]))
    # A delta compares whole tensors, so the host holds one of a device's at a time.
    needs_whole = base is not None and any(isinstance(each, DeviceArray) for each in arrays)
    on_host = map(np.asarray, arrays) if needs_whole else arrays
    with contextlib.nullcontext() if base is None else opening.open(base) as checkpoint:
        write_stream(
            path,
            infos,
            on_host,
            format=format,
            overwrite=overwrite,
            max_shard_bytes=max_shard_bytes,
            metadata=metadata,
            base=as_base(checkpoint) if checkpoint else None,
        )


def as_base(checkpoint: Checkpoint) -> Base:
    """A SavedModel's or a step's delta goes by its prefix, which still opens once it is made whole."""
    prefix = checkpoint.path.removesuffix(DELTA_SUFFIX)
    directory, name = storage.split(prefix)
    is_step = STEP_NAME.fullmatch(name) and storage.stat(storage.join(directory, STATE_FILE))
    by_prefix = (is_step or f"/{prefix}".endswith(f"/{VARIABLES_PREFIX}")) and not (
        storage.stat(prefix + INDEX_SUFFIX) or storage.stat(prefix)
    )
    return Base(checkpoint, prefix if by_prefix else checkpoint.path)


def as_saved(value: Any) -> Array:
    """`dtypes.as_tensor`, with an error of ours for whatever NumPy or the value's own library refuses."""
    if isinstance(value, Mapping):
        raise UnsupportedError(
            "it is a nested mapping. Flatten its names, or use savedmodel.CheckpointManager."
        )
    try:
        return dtypes.as_tensor(dlpack.to_host(value) if dlpack.is_tensor(value) else value)
    except (UnsupportedError, BufferError, ValueError, TypeError, RuntimeError) as error:
        raise UnsupportedError(f"this {type(value).__name__} cannot be saved: {error}") from None


def describe(name: str, array: Array, dtype: DType | None = None) -> TensorInfo:
    """What a writer must know of an array beforehand. With `dtype`, as it will be after a cast to that."""
    stored, shape, nbytes = make_kind(
        dtypes.tensor_type_of(array.dtype if dtype is None else dtype), array.shape
    )
    if array.dtype == object:
        nbytes = sum(map(len, array.flat)) + array.size + 4
    return TensorInfo(name, stored.dtype, shape, nbytes, True, stored.name)


def format_by_suffix(path: str) -> table.Format | None:
    return next((row for row in table.FORMATS if path.lower().endswith(row.suffixes)), None)


def choose_format(path: str, format: str | None, *, has_base: bool = False) -> str:
    if has_base:
        named = format or (format_by_suffix(path) or table.DELTA).name
        if named != table.DELTA.name:
            problem = f"with a base it is a delta, which no reader of {named} could open. Name it NAME.delta."
            raise UnsupportedError(problem, path=path)
        return named
    if format == table.DELTA.name:
        raise UnsupportedError(table.DELTA.instead, path=path)
    if format is not None:
        if format not in table.WRITERS:
            choices = ", ".join(table.WRITERS)
            raise UnsupportedError(f"cannot write the format {format!r}. Use one of: {choices}.", path=path)
        return format
    row = format_by_suffix(path)
    if row is None and path.lower().endswith(_OTHER_TOOLS_SUFFIXES):
        problem = f"{os.path.splitext(path)[1]} files are not written. Save a .safetensors, .h5 or .npz file."
        raise UnsupportedError(problem, path=path)
    if row is None:
        return "bundle"
    if not row.writer:
        raise UnsupportedError(f"this format is read, but not written. {row.instead}", path=path)
    return row.name


def write_stream(
    path: PathLike,
    infos: Sequence[TensorInfo],
    arrays: Iterable[Array] | Reading,
    *,
    format: str | None = None,
    overwrite: bool = False,
    max_shard_bytes: int | None = None,
    metadata: Mapping[str, str] | None = None,
    companions: Mapping[str, bytes] | None = None,
    base: Base | None = None,
    attributes: Attributes | None = None,
    checks_deltas: bool = True,
) -> None:
    """Like `write`, but pulls the arrays one at a time, in the order of `infos`.

    `companions` are further files for a Hugging Face directory, by name, and `attributes` are for HDF5.
    If they can be read twice, as a list or a `Reading` can, safetensors streams to a bucket too.
    Without `checks_deltas`, the caller has made sure that no delta needs what is replaced.
    """
    destination = storage.normalize(path)
    chosen = choose_format(destination, format, has_base=base is not None)
    writer: Writer = delta_writer if base else importlib.import_module(table.WRITERS[chosen].writer)
    if chosen == "bundle":
        destination = destination.removesuffix(INDEX_SUFFIX)
    if checks_deltas:
        # A Hugging Face directory's delta is deleted, so even the same tensors would not answer to its name.
        same = () if chosen == "huggingface" else infos
        arrays = protect_bases(_displaced(destination, chosen, overwrite), same, arrays)
    name, feed = storage.split(destination)[1], Feed.of(infos, arrays)
    request = WriteRequest(
        destination,
        name,
        feed,
        overwrite,
        max_shard_bytes,
        metadata or {},
        companions or {},
        base,
        attributes,
    )
    with located(destination):
        _check_options(chosen, max_shard_bytes, request.metadata)
        check_tensors(destination, chosen, infos, writer)
        if chosen == "huggingface":
            return _write_huggingface(writer, request)
        check = partial(check_replaceable, destination, chosen, overwrite, os.fsdecode(path).endswith("/"))
        _save(writer, request, destination, overwrite, check=check)


def write_saved_model(
    destination: str, feed: Feed, files: Mapping[str, bytes], *, overwrite: bool, base: Base | None = None
) -> None:
    """`files` are the graph and the assets, by name."""
    request = WriteRequest(destination, "", feed, overwrite, companions=files, base=base)
    with located(destination):
        _save(saved_model, request, destination, overwrite, as_directory=True)


def _displaced(destination: str, format: str, overwrite: bool) -> list[str]:
    """What a save there would replace, delete or hide."""
    if format == "huggingface":
        names = storage.list_names(destination) if overwrite else ()
        weights = [name for name in names if MODEL_WEIGHTS.fullmatch(name) or ADAPTER_WEIGHTS.fullmatch(name)]
        weights += [name for name in names if name in MODEL_DELTAS or name == ADAPTER_DELTA]
        return [storage.join(destination, name) for name in weights]
    is_new_prefix = format == "bundle" and not overwrite and storage.split(destination)[1]
    hides_delta = is_new_prefix and storage.stat(destination + DELTA_SUFFIX)
    return [destination] if overwrite or hides_delta else []


def _write_huggingface(writer: Writer, request: WriteRequest) -> None:
    """A new directory appears in one rename. In one that exists, only the save's own files are replaced."""
    destination, found = request.destination, storage.stat(request.destination)
    _check_not_hidden(destination)
    if found and not found.is_directory:
        raise CheckpointExistsError("it is a file, and this format is a directory. Choose another name.")
    is_new = found is None and not storage.is_url(destination)
    locked = destination if is_new else storage.join(destination, SINGLE_FILE)
    _save(writer, request, locked, request.overwrite and not is_new, as_directory=is_new)


def _save(
    writer: Writer,
    request: WriteRequest,
    locked: str,
    overwrite: bool,
    *,
    as_directory: bool = False,
    check: Callable[[], None] = lambda: None,
) -> None:
    """The path of every save: lock, check the destination, write, commit, and delete what was replaced."""

    def attempt() -> None:
        with storage.stage(locked, as_directory=as_directory) as stage:
            check()
            replaced = writer.write(stage, request)
            with sums.withdrawn([*stage.paths, *replaced]):
                stage.commit(overwrite=overwrite)
            for path in replaced:
                storage.delete(path)

    request.feed.with_restarts(attempt)


def _check_options(format: str, max_shard_bytes: int | None, metadata: Mapping[str, str]) -> None:
    if max_shard_bytes is not None and (format not in SHARDED_FORMATS or max_shard_bytes < 1):
        raise UnsupportedError(
            "max_shard_bytes must be positive, and is for bundles and the format 'huggingface' only."
        )
    if not all(isinstance(text, str) and is_unicode(text) for pair in metadata.items() for text in pair):
        raise UnsupportedError("metadata must map text to text.")


def check_tensors(destination: str, format: str, infos: Sequence[TensorInfo], writer: Writer) -> None:
    check_count(len(infos), destination)
    problems, seen = [], set()
    for info in infos:
        if not isinstance(info.name, str) or _UNENCODABLE.search(info.name):
            problems.append(f"{info.name!r}: a name must be text")
        elif info.name in seen:
            problems.append(f"{info.name!r}: the name is used twice")
        elif reason := writer.refusal(info):
            pattern = shlex.quote(glob.escape(info.name))
            problems.append(f"{info.name!r}: {reason}. Leave it out (in a command, --exclude {pattern})")
        seen.add(info.name)
    if problems:
        raise UnsupportedError(f"cannot be saved as {format}:{bulleted(problems)}", path=destination)


def _check_not_hidden(destination: str) -> None:
    if storage.stat(destination + INDEX_SUFFIX):
        raise CheckpointExistsError("a bundle has this prefix, and would hide the file. Choose another name.")


def check_replaceable(
    destination: str, format: str, overwrite: bool, has_trailing_slash: bool = False
) -> None:
    found = storage.stat(destination)
    if has_trailing_slash or (found and found.is_directory):
        raise CheckpointExistsError(
            f"it is a directory. Give a name inside it, such as {storage.join(destination, 'model')!r}, "
            "or the format 'huggingface'."
        )
    if format != "bundle":
        _check_not_hidden(destination)
    has_index = format == "bundle" and storage.stat(destination + INDEX_SUFFIX)
    if has_index and storage.is_url(destination):
        raise cannot_replace(destination)
    if not overwrite and (has_index or found):
        raise already_exists(destination)
