"""`torch.distributed.checkpoint`: a pickled `.metadata`, and files with a `torch.save` for each chunk."""

import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from formats import dtypes, storage
from formats.codecs.pytorch import pickles, tensors, zipped
from formats.codecs.pytorch.pickles import Global, Object
from formats.codecs.pytorch.storages import view_pieces
from formats.codecs.pytorch.tensors import as_shape
from formats.codecs.siblings import open_siblings
from formats.dtypes import Shape
from formats.errors import located
from formats.layout.checksums import CRC32
from formats.layout.decoding import add_unreadable, corrupt
from formats.layout.index import Index, IndexBuilder, Piece, make_kind
from formats.storage import File

_RANK_METADATA = re.compile(r"__\d+\.metadata")


class _Place(NamedTuple):
    file_name: str
    offset: int
    length: int
    is_transformed: bool  # by an extension of the writer, such as compression


_Places = dict[tuple[str, Shape | None], _Place]  # by a chunk's tensor and its start


class _Chunk(NamedTuple):
    start: Shape
    shape: Shape
    place: _Place


class _Tensor(NamedTuple):
    name: str
    type_name: str
    shape: Shape
    chunks: list[_Chunk]

    @property
    def problem(self) -> str | None:
        if not tensors.stored_type(self.type_name) or self.type_name == tensors.PACKED_FLOAT4:
            return f"its dtype ({self.type_name}) cannot be read from a distributed checkpoint"
        if any(chunk.place.is_transformed for chunk in self.chunks):
            return "it was saved through an extension, such as ZStandard, which is not supported"
        return None


def read_index(file: File, resources: ExitStack) -> Index:
    builder = IndexBuilder("pytorch-dcp", file.path)
    with located(file.path):
        found, file_names = _read_metadata([file, *_other_ranks(file, resources)])
        files = open_siblings(file, file_names, resources)
    saves = zipped.TensorReader()
    work = [
        (files[chunk.place.file_name], tensor, chunk)
        for tensor in found
        if not tensor.problem
        for chunk in tensor.chunks
    ]
    pieces = iter(storage.overlapped(file.path, lambda each: _chunk_pieces(saves, *each), work))
    for tensor in found:
        if problem := tensor.problem:
            add_unreadable(builder, file, tensor.name, tensor.type_name, tensor.shape, problem)
        else:
            all_pieces = [piece for _ in tensor.chunks for piece in next(pieces)]
            if 0 in tensor.shape:
                all_pieces = [Piece(file, 0, 0, tensor.shape, checksum=0)]  # that of no bytes
            builder.add(tensor.name, dtypes.BY_NAME[tensor.type_name], tensor.shape, all_pieces)
    index = builder.build()
    index.algorithm = CRC32
    return index


def _other_ranks(file: File, resources: ExitStack) -> Iterable[File]:
    """A save without collectives has no `.metadata`. Each rank describes its own chunks instead."""
    directory, name = storage.split(file.path)
    if not _RANK_METADATA.fullmatch(name):
        return ()
    count = sum(bool(_RANK_METADATA.fullmatch(each)) for each in storage.list_names(directory))
    return open_siblings(file, {f"__{rank}.metadata" for rank in range(count)} - {name}, resources).values()


def _read_metadata(files: Sequence[File]) -> tuple[list[_Tensor], set[str]]:
    """The tensors, and the names of the data files. Of a chunk that several list, the first counts."""
    found: dict[str, _Tensor] = {}
    chunks: dict[str, dict[tuple[Shape, Shape], _Chunk]] = defaultdict(dict)
    file_names: set[str] = set()
    for file in files:
        with located(file.path):
            metadata = _fields(pickles.load_at(file, 0).value)
            places = _read_places(metadata.get("storage_data"))
            file_names.update(place.file_name for place in places.values())
            for tensor in _read_tensors(metadata.get("state_dict_metadata"), places):
                if found.setdefault(tensor.name, tensor).shape != tensor.shape:
                    raise corrupt("another rank gives it another shape", tensor.name)
                for chunk in tensor.chunks:
                    chunks[tensor.name].setdefault((chunk.start, chunk.shape), chunk)
    return [each._replace(chunks=list(chunks[name].values())) for name, each in found.items()], file_names


def _fields(value: Any) -> dict[str, Any]:
    return value.fields() if isinstance(value, Object) else {}


def _entries(value: Any) -> Sequence[tuple[Any, Any]]:
    if not isinstance(value, Object):
        raise corrupt("it lacks its list of tensors, or of where they are stored")
    return value.entries


def _read_places(storage_data: Any) -> _Places:
    places: _Places = {}
    for key, value in _entries(storage_data):
        match _fields(key), _fields(value):
            case {"fqn": str(name), **chunk}, {"relative_path": str(file_name), **place}:
                start = None if chunk.get("offset") is None else as_shape(chunk["offset"])
                offset, length = as_shape((place.get("offset"), place.get("length")))
                places[name, start] = _Place(
                    file_name, offset, length, bool(place.get("transform_descriptors"))
                )
            case _:
                raise corrupt("an entry of its storage_data has no name or no file")
    return places


def _read_tensors(described: Any, places: _Places) -> Iterator[_Tensor]:
    for name, entry in _entries(described):
        match name, entry, _fields(entry):
            case str(), Object(maker=Global(_, "BytesStorageMetadata")), _:
                continue  # a pickled value that is no tensor
            case str(), _, {"properties": Object() as properties, "size": size, "chunks": list(chunks)}:
                held = list(_read_chunks(name, chunks, places))
                yield _Tensor(name, _type_name(properties), as_shape(size), held)
            case _:
                raise corrupt("an entry of its state_dict_metadata describes no tensor")


def _read_chunks(name: str, chunks: list[Any], places: _Places) -> Iterator[_Chunk]:
    """Without empty ones."""
    boxes = ((as_shape(each.get("offsets")), as_shape(each.get("sizes"))) for each in map(_fields, chunks))
    for start, shape in (box for box in boxes if 0 not in box[1]):
        if (name, start) not in places:
            raise corrupt(f"its chunk at {start} is stored nowhere", name)
        yield _Chunk(start, shape, places[name, start])


def _type_name(properties: Object) -> str:
    state = properties.state
    dtype = state[0] if isinstance(state, tuple) and state else properties.fields().get("dtype")
    return dtype.name[:100] if isinstance(dtype, Global) else "unknown"


def _chunk_pieces(saves: zipped.TensorReader, file: File, tensor: _Tensor, chunk: _Chunk) -> list[Piece]:
    stored = dtypes.BY_NAME[tensor.type_name]
    with located(file.path, tensor.name):
        view, held = saves.read(file, chunk.place.offset, chunk.place.length)
        expected = (tensor.type_name, make_kind(stored, chunk.shape).shape, len(chunk.start))
        if (view.type_name, view.shape, len(view.shape)) != expected:
            raise corrupt(f"its chunk at {chunk.start} is not the one that .metadata describes")
        pieces = view_pieces(held, view, stored)
    return [piece._replace(start=_moved(piece.start, chunk.start)) for piece in pieces]


def _moved(start: Shape | None, by: Shape) -> Shape:
    return tuple(map(operator.add, start, by)) if start else by
