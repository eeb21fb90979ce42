"""Saves tensors in any writable format: check everything, stage, commit."""

import importlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from formats import dtypes, storage
from formats.codecs.bundle.names import INDEX_SUFFIX, encode_name
from formats.dtypes import Array, DType
from formats.errors import (
    CheckpointExistsError,
    MismatchError,
    UnsupportedError,
    already_exists,
    bulleted,
    located,
)
from formats.layout.decoding import is_unicode
from formats.layout.index import TensorInfo, check_count, make_kind
from formats.storage import PathLike
from formats.storage.cloud.uploads import cannot_replace


class Writer(NamedTuple):
    suffixes: tuple[str, ...]
    module: str
    """Imported on first use. Its `refusal(info)` says why it cannot hold a tensor, or is None.

    Its `write_file(local_path, infos, arrays, metadata)` pulls the arrays in order. A bundle, which has
    several files, has `write_files` instead.
    """


WRITERS = {
    "bundle": Writer((), "formats.codecs.bundle.writer"),
    "safetensors": Writer((".safetensors",), "formats.codecs.safetensors"),
    "hdf5": Writer((".h5", ".hdf5"), "formats.codecs.hdf5.writer"),
    "npz": Writer((".npz",), "formats.codecs.npz"),
}
# A bundle under one of these names would be taken for what it is not.
_READ_ONLY_SUFFIXES = {
    ".keras": "A .keras file needs the model's code: save a .weights.h5, which Keras's load_weights takes.",
    ".tflite": "A TFLite file needs a graph: save the tensors in another format.",
    ".npy": "A .npy file has no names and no checksum: save a .npz.",
    ".weights.json": "Keras shards cannot be written: save one .weights.h5.",
    ".index.json": "Shard indexes cannot be written: save one .safetensors file.",
}


def write(
    path: PathLike,
    tensors: Mapping[str, Any],
    *,
    format: str | None = None,
    overwrite: bool = False,
    max_shard_bytes: int | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Save arrays, all or nothing. The suffix chooses the format; any other name is a bundle's prefix.

    `max_shard_bytes` spreads a bundle over several data files, and keeps each tensor whole.
    `metadata` is text that safetensors and HDF5 files keep; the other formats have no place for it.
    """
    arrays, infos = [], []
    destination = storage.normalize(path)
    if not isinstance(tensors, Mapping):
        problem = f"expected a mapping from name to array, got {type(tensors).__name__}."
        raise UnsupportedError(problem, path=destination)
    check_count(len(tensors), destination)
    for name, value in tensors.items():
        with located(destination, name):
            arrays.append(as_saved(value))
            infos.append(describe(name, arrays[-1]))
    write_stream(
        path,
        infos,
        arrays,
        format=format,
        overwrite=overwrite,
        max_shard_bytes=max_shard_bytes,
        metadata=metadata,
    )


def as_saved(value: Any) -> Array:
    """`dtypes.as_tensor`, with an error of ours for whatever NumPy or the value's own library refuses."""
    if isinstance(value, Mapping):
        raise UnsupportedError(
            "it is a nested mapping. Flatten its names, or use savedmodel.CheckpointManager."
        )
    try:
        return dtypes.as_tensor(value)
    except (UnsupportedError, ValueError, TypeError, RuntimeError) as error:
        raise UnsupportedError(f"this {type(value).__name__} cannot be saved: {error}") from None


def describe(name: str, array: Array, dtype: DType | None = None) -> TensorInfo:
    """With `dtype`, as it will be once it is cast to that."""
    dtype = array.dtype if dtype is None else dtype
    is_e8m0 = dtype.type.__name__ == dtypes.E8M0.name
    stored, shape, nbytes = make_kind(dtypes.E8M0 if is_e8m0 else dtypes.stored_type_of(dtype), array.shape)
    if array.dtype == object:
        nbytes = sum(map(len, array.flat)) + array.size + 4
    return TensorInfo(name, stored.dtype, shape, nbytes, True, stored.name)


def choose_format(path: str, format: str | None) -> str:
    if format is None:
        for suffix, advice in _READ_ONLY_SUFFIXES.items():
            if path.lower().endswith(suffix):
                raise UnsupportedError(f"this format is read, but not written. {advice}", path=path)
        matches = (name for name, writer in WRITERS.items() if path.lower().endswith(writer.suffixes))
        return next(matches, "bundle")
    if format not in WRITERS:
        raise UnsupportedError(
            f"cannot write the format {format!r}. Use one of: {', '.join(WRITERS)}.", path=path
        )
    return format


def write_stream(
    path: PathLike,
    infos: Sequence[TensorInfo],
    arrays: Iterable[Array],
    *,
    format: str | None = None,
    overwrite: bool = False,
    max_shard_bytes: int | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Like `write`, but pulls the arrays one at a time, in the order of `infos`."""
    destination = storage.normalize(path)
    format = choose_format(destination, format)
    if max_shard_bytes is not None and (format != "bundle" or max_shard_bytes < 1):
        raise UnsupportedError("max_shard_bytes must be positive, and is for bundles only.", path=destination)
    if not all(
        isinstance(text, str) and is_unicode(text) for pair in (metadata or {}).items() for text in pair
    ):
        raise UnsupportedError("metadata must map text to text.", path=destination)
    writer = importlib.import_module(WRITERS[format].module)
    _check_tensors(destination, format, infos, writer)
    if format == "bundle":
        destination = destination.removesuffix(INDEX_SUFFIX)
    checked = _checked(destination, infos, arrays)
    with located(destination), storage.stage(destination) as stage:
        _check_destination(destination, format, overwrite, os.fsdecode(path).endswith("/"))
        name = storage.split(destination)[1]
        staged = os.path.join(stage.directory, name)
        if format == "bundle":
            old_count = writer.committed_shard_count(destination)
            files = writer.write_files(
                staged, infos, checked, max_shard_bytes=max_shard_bytes, avoid_shard_count=old_count
            )
            stage.commit_files(files, overwrite=overwrite)
            writer.delete_shards(destination, keep=files)
        else:
            writer.write_file(staged, infos, checked, metadata or {})
            stage.commit_files([name], overwrite=overwrite)


def _check_tensors(destination: str, format: str, infos: Sequence[TensorInfo], writer: Any) -> None:
    check_count(len(infos), destination)
    problems, seen = [], set()
    for info in infos:
        if not isinstance(info.name, str) or not _is_encodable(info.name):
            problems.append(f"{info.name!r}: a name must be text")
        elif info.name in seen:
            problems.append(f"{info.name!r}: the name is used twice")
        elif reason := writer.refusal(info):
            problems.append(f"{info.name!r}: {reason}. Leave it out with --exclude {_as_glob(info.name)}")
        seen.add(info.name)
    if problems:
        raise UnsupportedError(f"cannot be saved as {format}:{bulleted(problems)}", path=destination)


def _is_encodable(name: str) -> bool:
    try:
        encode_name(name)
    except UnicodeError:  # a surrogate that stands for no undecodable byte of a stored name
        return False
    return True


def _as_glob(name: str) -> str:
    import glob
    import shlex

    return shlex.quote(glob.escape(name))


def _check_destination(destination: str, format: str, overwrite: bool, names_directory: bool) -> None:
    found, index = storage.stat(destination), storage.stat(destination + INDEX_SUFFIX)
    if names_directory or (found and found.is_directory):
        example = storage.join(destination, "model")
        raise CheckpointExistsError(f"it is a directory. Give a name inside it, such as {example!r}.")
    if index and format != "bundle":
        raise CheckpointExistsError("a bundle has this prefix, and would hide the file. Choose another name.")
    if index and storage.is_url(destination):
        raise cannot_replace(destination)
    if (found or index) and not overwrite:
        raise already_exists(destination)


def _checked(destination: str, infos: Sequence[TensorInfo], arrays: Iterable[Array]) -> Iterator[Array]:
    remaining = iter(arrays)
    for info in infos:
        array = next(remaining, None)
        if array is None or (array.dtype, array.shape) != (info.dtype, info.shape):
            found = "nothing" if array is None else f"{array.dtype} {array.shape}"
            problem = f"declared as {info.dtype} {info.shape}, but {found} was given."
            raise MismatchError(problem, path=destination, tensor=info.name)
        yield array
        del array  # or it would stay alive while the next one is read
