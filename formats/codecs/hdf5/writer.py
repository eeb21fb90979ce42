"""Writes contiguous datasets, laid out as Keras and h5py would."""

import io
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5p, h5s, h5t

from formats import dtypes
from formats.checksums import CRC32C
from formats.codecs.hdf5 import conventions
from formats.codecs.hdf5.attributes import write_attributes
from formats.codecs.writer import WriteRequest
from formats.dtypes import Array
from formats.layout.index import TensorInfo
from formats.storage import Stage
from formats.storage.local import UNSUPPORTED_CALL

_KERAS_VARIABLE = re.compile(r"(^|/)vars/\d+$")
# The layout of HDF5 1.8 is the oldest that has checksums on names, types and shapes.
_FILE_OPTIONS = {"libver": ("v108", "v108"), "alignment_threshold": 1, "alignment_interval": 64}
# Declared together, because metadata between large tensors costs a bucket a round trip for each.
_BATCH = 256


class _Target(io.FileIO):
    """Hides a failed write from the HDF5 library, which could not close the file after one, and may crash."""

    fault: OSError | None = None

    def write(self, data: Any, /) -> int:
        left = memoryview(data).cast("B")
        size = len(left)
        try:
            while left and not self.fault:
                left = left[super().write(left) :]
        except OSError as error:
            self.fault = error
        return size

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            if error.errno not in UNSUPPORTED_CALL:
                self.fault = self.fault or error
            elif size:  # a mount that lacks the call; HDF5 minds only a file that is too short
                self.write(bytes(max(0, size - self.seek(0, io.SEEK_END))))
            return 0

    def raise_fault(self) -> None:
        if self.fault:
            raise self.fault


def refusal(info: TensorInfo) -> str | None:
    if info.stored_type not in dtypes.BY_NAME or (info.dtype == object and info.stored_type != "string"):
        return f"HDF5 cannot hold {info.stored_type}"
    return None


def write(stage: Stage, request: WriteRequest) -> Sequence[str]:
    infos, arrays = request.feed.infos, request.feed.arrays()
    names = [info.name for info in infos]
    placed = list(zip(infos, conventions.choose_paths(names), strict=True))
    with (
        stage.create(request.name) as sink,
        _Target(sink.fileno(), "r+", closefd=False) as target,
        h5py.File(target, "w", **_FILE_OPTIONS) as root,
    ):
        for first in range(0, len(placed), _BATCH):
            for fill in [_declare(root, *each) for each in placed[first : first + _BATCH]]:
                fill(next(arrays))
                target.raise_fault()
        if request.attributes:
            write_attributes(root, request.attributes, {info.name: path for info, path in placed})
        if request.metadata:
            root.attrs[conventions.METADATA] = text = json.dumps(dict(request.metadata))
            root.attrs[conventions.METADATA_CHECKSUM] = np.uint32(CRC32C.update(text.encode(), 0))
        # Of all the empty groups in a `.weights.h5`, this is the one that some Keras releases insist on.
        if "vars" not in root and any(map(_KERAS_VARIABLE.search, names)):
            root.create_group("vars")
    target.raise_fault()
    return ()


def _declare(root: Any, info: TensorInfo, path: str) -> Callable[[Array], None]:
    """Write what can be known of a dataset without its values. Returns the function that takes them."""

    def annotate(dataset: Any) -> Any:
        if path != info.name:
            _mark(dataset, conventions.NAME, conventions.encode_name(info.name))
        return h5a.create(dataset, conventions.CHECKSUM, h5t.STD_U32LE, h5s.create(h5s.SCALAR))

    def fill_strings(array: Array) -> None:
        dataset = _append_strings(root, path, array)
        annotate(dataset).write(np.array(conventions.checksum_strings(array.flat), np.uint32))

    if info.dtype == object:
        return fill_strings
    is_opaque = info.dtype.type.__module__ != "numpy"
    plain = np.dtype(f"V{info.dtype.itemsize}") if is_opaque else info.dtype
    links, creation = h5p.create(h5p.LINK_CREATE), h5p.create(h5p.DATASET_CREATE)
    links.set_create_intermediate_group(True)
    links.set_char_encoding(h5t.CSET_UTF8)
    creation.set_obj_track_times(False)
    in_file = h5t.py_create(plain, logical=True)
    dataset = h5d.create(root.id, path.encode(), in_file, h5s.create_simple(info.shape), creation, links)
    if is_opaque:
        _mark(dataset, conventions.DTYPE, info.dtype.name)
        h5py.Dataset(dataset).attrs[conventions.KERAS_DTYPE] = info.dtype.name
    checksum = annotate(dataset)

    def fill_numbers(array: Array) -> None:
        array = np.asarray(array, order="C")
        if array.size:
            dataset.write(h5s.ALL, h5s.ALL, array.view(plain), in_file)
        checksum.write(np.array(CRC32C.update(dtypes.byte_view(array).data, 0), np.uint32))

    return fill_numbers


def _mark(dataset: Any, name: bytes, text: str) -> None:
    """Text of a fixed length lies in the dataset's header, under its checksum. Other text has none."""
    h5py.Dataset(dataset).attrs[name] = np.bytes_(text)


def _append_strings(root: Any, path: str, array: Array) -> Any:
    if not any(b"\0" in each for each in array.flat):
        return root.create_dataset(path, data=array, dtype=h5py.string_dtype("ascii")).id
    # An HDF5 string ends at its first NUL.
    lists = np.empty(array.size, h5py.vlen_dtype(np.uint8))
    for position, each in enumerate(array.flat):
        lists[position] = np.frombuffer(each, np.uint8)
    dataset = root.create_dataset(path, array.shape, lists.dtype)
    dataset.id.write(h5s.ALL, h5s.ALL, lists.reshape(array.shape))
    _mark(dataset.id, conventions.DTYPE, "string")
    return dataset.id
