"""What the HDF5 library is asked, in its own process: to make an index of datasets, and to read a block."""

import functools
import json
import math
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5t, h5z

from formats import dtypes
from formats.checksums import CRC32C
from formats.codecs.bundle.names import encode_name
from formats.codecs.hdf5 import conventions, reader, walk
from formats.dtypes import Array, DType, Shape, StoredType
from formats.errors import located
from formats.layout import boxes
from formats.layout.decoding import (
    STALE_CHECKSUM_ADVICE,
    add_unreadable,
    check_disjoint,
    check_expansion,
    corrupt,
    foreign_type,
    refusing,
)
from formats.layout.index import Index, IndexBuilder, Kind, Piece, make_kind
from formats.storage import File

_BAND_BYTES = 4 << 20
_MOST_BAND_BYTES = 64 << 20
_STRING_BYTES = 64  # a guess at one string's memory


class _Type(NamedTuple):
    dtype: DType | None  # as h5py gives it
    is_standard: bool  # the bytes in the file are those of `dtype`


def build_index(root: Any, file: File, checksums: bool) -> Index:
    builder = IndexBuilder("hdf5", file.path)
    types: dict[bytes, _Type] = {}
    ranges: dict[int, tuple[int, int, str]] = {}
    for path, dataset in walk.datasets(root["/"].id):
        if isinstance(dataset, walk.DeadEnd):
            add_unreadable(builder, file, path, "link", (), dataset.problem)
            continue
        creation = dataset.get_create_plist()
        # Before its shape is asked for: the library opens a virtual dataset's sources to find that.
        if creation.get_external_count() or creation.get_layout() == h5d.VIRTUAL:
            problem = f"it is a virtual dataset or has external storage, and {walk.STAYS_INSIDE}"
            add_unreadable(builder, file, path, "external", (), problem)
            continue
        if (shape := dataset.shape) is None:  # a placeholder, with no shape and no values
            continue
        attributes = _read_attributes(dataset)
        name = path
        if conventions.NAME in attributes:
            name = conventions.original_name(path, attributes[conventions.NAME])
        checksum = attributes.get(conventions.CHECKSUM) if checksums else None
        with located(file.path, name):
            found = _read_type(dataset, types)
            stored = _stored_type(found.dtype, attributes)
            pieces = _pieces(file, path, dataset, creation, found, make_kind(stored, shape), checksum)
        builder.add(name, stored, shape, pieces)
        if pieces[0].decoder is None:
            ranges[hash(dataset)] = pieces[0].offset, pieces[0].length, name
    check_disjoint(ranges.values())
    index = builder.build()
    index.metadata, index.damage_advice = _read_metadata(root), STALE_CHECKSUM_ADVICE
    return index


def _read_metadata(root: Any) -> dict[str, str]:
    text = _as_text(root.attrs.get(conventions.METADATA, "{}"))
    checksum = CRC32C.update(text.encode(errors="replace"), 0)
    if (
        conventions.METADATA in root.attrs
        and root.attrs.get(conventions.METADATA_CHECKSUM, checksum) != checksum
    ):
        raise corrupt("checksum mismatch in its metadata")
    metadata = json.loads(text)
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise corrupt("its metadata is not a map of strings")
    return metadata


def _read_attributes(dataset: Any) -> dict[bytes, Any]:
    names: list[bytes] = []
    h5a.iterate(dataset, names.append, order=walk.AS_STORED)
    found: dict[bytes, Any] = {}
    for name in names:
        if name == conventions.CHECKSUM:
            checksum = np.zeros((), np.uint32)
            h5a.open(dataset, name).read(checksum, h5t.NATIVE_UINT32)
            found[name] = checksum.item()
        elif name in (conventions.NAME, conventions.DTYPE):
            found[name] = _as_text(h5py.Dataset(dataset).attrs[name])
    return found


def _as_text(value: object) -> str:
    return value.decode("ascii", "replace") if isinstance(value, bytes) else str(value)


def _read_type(dataset: Any, known: dict[bytes, _Type]) -> _Type:
    in_file = dataset.get_type()
    key = in_file.encode()
    if key not in known:
        try:
            dtype = in_file.dtype
            known[key] = _Type(dtype, in_file == h5t.py_create(dtype, logical=True))
        except (TypeError, ValueError):
            known[key] = _Type(None, False)
    return known[key]


def _stored_type(dtype: DType | None, attributes: dict[bytes, Any]) -> StoredType:
    if dtype is None:
        return foreign_type("unknown")
    marked = dtypes.BY_NAME.get(attributes.get(conventions.DTYPE, ""))
    string = dtypes.BY_NAME["string"]
    if h5py.check_string_dtype(dtype) or (marked is string and h5py.check_vlen_dtype(dtype) == np.uint8):
        return string
    if dtype.hasobject:
        return foreign_type("ragged" if h5py.check_vlen_dtype(dtype) else "reference")
    if dtype.kind == "V" and not dtype.names and not dtype.subdtype:
        if marked and marked.dtype != object and marked.dtype.itemsize == dtype.itemsize:
            return marked
        if dtype.itemsize == 2:  # only Keras 3 marks its bfloat16
            return dtypes.BY_NAME["bfloat16"]
    return dtypes.find_stored_type(dtypes.as_dtype(dtype)) or foreign_type(
        "compound" if dtype.names else dtype.name
    )


def _pieces(
    file: File, path: str, dataset: Any, creation: Any, found: _Type, kind: Kind, checksum: int | None
) -> list[Piece]:
    stored, shape, nbytes = kind
    length = dataset.get_storage_size()
    if found.dtype is None or stored.name not in dtypes.BY_NAME:
        check_expansion(nbytes, min(length, file.size))
        return [Piece(file, 0, 0, shape, decoder=refusing(f"its type ({stored.name}) is no tensor type"))]
    if stored.dtype != object:
        if not nbytes:
            return [Piece(file, 0, 0, shape, checksum)]
        # The checksum is of little-endian values, so it does not vouch for bytes that are to be swapped.
        is_verbatim = found.is_standard and (found.dtype.isnative or checksum is None)
        if creation.get_layout() == h5d.CONTIGUOUS and length and is_verbatim:
            return [
                Piece(file, dataset.get_offset(), length, shape, checksum, swapped=not found.dtype.isnative)
            ]
    return _library_pieces(file, path, creation, kind, found.dtype.itemsize, min(length, file.size), checksum)


def _library_pieces(
    file: File, path: str, creation: Any, kind: Kind, itemsize: int, length: int, checksum: int | None
) -> list[Piece]:
    """Pieces that h5py reads. Their `length` only weighs them."""
    stored, shape, _ = kind
    chunk = creation.get_chunk() if creation.get_layout() == h5d.CHUNKED else (1,)
    check_expansion(max(math.prod(shape), math.prod(chunk), 1) * itemsize, length)
    for number in range(creation.get_nfilters()):
        code, _, _, label = creation.get_filter(number)
        if not h5z.filter_avail(code):
            problem = f"it needs the HDF5 filter {code} ({_as_text(label)[:40]!r}): import hdf5plugin first"
            return [Piece(file, 0, length, shape, decoder=refusing(problem))]
    itemsize = max(itemsize, _STRING_BYTES if stored.dtype == object else 1)
    step = _band_size(shape, chunk[0], itemsize)
    decoder = functools.partial(reader.decode, encode_name(path), shape, stored.dtype, step)
    row = math.prod(shape[1:])
    if checksum is not None or not shape or 0 in shape or step % row:
        return [Piece(file, 0, length, shape, checksum, decoder=decoder)]
    # With no checksum to join them, each band is a piece, and a slice reads only those that it meets.
    origin, rows = (0,) * (len(shape) - 1), step // row
    bands = [(first, min(rows, shape[0] - first)) for first in range(0, shape[0], rows)]
    return [
        Piece(
            file, 0, length * count // shape[0], (count, *shape[1:]), None, (first, *origin), decoder=decoder
        )
        for first, count in bands
    ]


def _band_size(shape: Shape, chunk_rows: int, itemsize: int) -> int:
    """How many elements to read at once: whole rows of chunks if they fit, so that each is inflated once."""
    layer = max(1, chunk_rows * math.prod(shape[1:]))
    if layer * itemsize > _MOST_BAND_BYTES:
        return max(1, _MOST_BAND_BYTES // itemsize)
    return layer * max(1, _BAND_BYTES // (layer * itemsize))


def read_block(root: Any, file: File, path: bytes, block: boxes.Box, dtype: DType) -> Array:
    values: Array = root[path][boxes.as_slices(block)].reshape(-1)
    if dtype == dtypes.OBJECT:
        return np.array([bytes(each) for each in values.tolist()], dtype=object)
    return values.view(dtype) if values.dtype.kind == "V" else values.astype(dtype, copy=False)
