"""`torch.distributed.checkpoint`: a pickled `.metadata`, and files with a `torch.save` for each chunk."""

import dataclasses
import io
import math
import operator
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from formats import dtypes, storage
from formats.checksums import CRC32
from formats.codecs import zips
from formats.codecs.pytorch import pickles, tensors, zipped
from formats.codecs.pytorch.pickles import Global, Object
from formats.codecs.pytorch.reader import add_tensors
from formats.codecs.pytorch.storages import Saved, view_pieces
from formats.codecs.pytorch.tensors import as_shape
from formats.codecs.siblings import open_siblings
from formats.dtypes import Shape
from formats.errors import ChecksumError, UnsupportedError, located
from formats.layout import boxes
from formats.layout.decoding import add_unreadable, check_disjoint, corrupt
from formats.layout.index import Index, IndexBuilder, Piece, make_kind
from formats.storage import File
from formats.storage.streams import Window

_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_RANK_FILE = re.compile(r"__(\d{1,6})(\.metadata|_\d+\.distcp)")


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


class _Metadata(NamedTuple):
    tensors: list[_Tensor]  # a chunk that several ranks saved is listed for each
    values: dict[str, dict[int, _Place]]  # pickled, and no tensors themselves; by the rank that lists each
    places: set[tuple[_Place, str]]  # with their owners' names


@dataclasses.dataclass(eq=False, repr=False)
class DistributedIndex(Index):
    """Its rows also have the tensors that lie inside pickled values."""

    declared: dict[str, tuple[str, Shape]] = dataclasses.field(default_factory=dict)
    """The type's name and the shape of each tensor that the metadata lists."""
    values: dict[str, dict[int, Window]] = dataclasses.field(default_factory=dict)
    """Each is a `torch.save`. Only a save without collectives keeps one for each rank."""
    is_first_rank_alone: bool = False
    """Whether it has only what rank 0 saved without collectives. Nothing says if there were others."""

    def read_value(self, name: str, rank: int) -> bytes:
        """A rank's own, or else the one that all have, with its CRCs checked."""
        held = self.values[name]
        windows = [held[rank]] if rank in held else held.values()
        with located(self.path, name):
            saves = [storage.read_bytes(window, 0, window.size) for window in windows]
            if len(set(map(_checked_members, saves))) > 1:
                raise UnsupportedError(f"each rank saved another value, and rank {rank} saved none.")
        return saves[0]


def _checked_members(save: bytes) -> tuple[bytes, ...]:
    """The pickle and the storages. The other members differ from one save of a value to the next."""
    if not save.startswith(zips.SIGNATURES):
        raise UnsupportedError("it is no plain torch.save: it is damaged, or a planner or extension made it.")
    try:
        with zipfile.ZipFile(io.BytesIO(save)) as archive:
            for member in archive.infolist():
                if not member.CRC:  # as `set_crc32_options(False)` leaves it
                    del member.CRC
            members = {name: archive.read(name) for name in archive.namelist()}
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError) as error:
        raise ChecksumError(f"its bytes are damaged ({error}). {Index.damage_advice}") from None
    return tuple(data for name, data in members.items() if "/data" in name)


def read_index(file: File, resources: ExitStack) -> Index:
    builder = IndexBuilder("pytorch-dcp", file.path)
    with located(file.path):
        others = list(_other_ranks(file, resources))
        found, values, places = _read_metadata([file, *others])
        files = open_siblings(file, {place.file_name for place, _ in places}, resources)
        _check_places(places, files)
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
            with located(file.path, tensor.name):
                _add_tensor(builder, file, tensor, [next(pieces) for _ in tensor.chunks])
    firsts = ((name, next(iter(held.values()))) for name, held in values.items())
    pickled = [(files[place.file_name], name, place) for name, place in firsts if not place.is_transformed]
    for (holder, _, _), saved in zip(
        pickled, storage.overlapped(file.path, lambda each: _read_value(*each), pickled), strict=True
    ):
        add_tensors(builder, holder, saved)
    index = builder.build()
    index.algorithm = CRC32
    return DistributedIndex(
        **{field.name: getattr(index, field.name) for field in dataclasses.fields(index)},
        declared={tensor.name: (tensor.type_name, tensor.shape) for tensor in found},
        values={
            name: {rank: Window(files[x.file_name], x.offset, x.length) for rank, x in held.items()}
            for name, held in values.items()
        },
        is_first_rank_alone=not others and bool(_RANK_METADATA.fullmatch(storage.split(file.path)[1])),
    )


def _check_places(places: Iterable[tuple[_Place, str]], files: Mapping[str, File]) -> None:
    by_file = defaultdict[str, list[tuple[int, int, str]]](list)
    for place, name in places:
        by_file[place.file_name].append((place.offset, place.length, name))
    for name, ranges in by_file.items():
        # All the tensors in a file of safetensors have one offset, which is no damage.
        [(offset, count)] = Counter(offset for offset, _, _ in ranges).most_common(1)
        if count > 1 and offset < files[name].size:
            zipped.refuse_safetensors(files[name], offset)
        check_disjoint(ranges)


def _add_tensor(builder: IndexBuilder, file: File, tensor: _Tensor, pieces: list[list[Piece]]) -> None:
    """`pieces` are by chunk."""
    stored = dtypes.BY_NAME[tensor.type_name]
    shape = make_kind(stored, tensor.shape).shape
    by_box: dict[tuple[Shape, Shape], list[Piece]] = {}
    for chunk, own in zip(tensor.chunks, pieces, strict=True):
        if by_box.setdefault((chunk.start, chunk.shape), own)[0].checksum != own[0].checksum:
            problem = "several ranks saved it, with different values"
            add_unreadable(builder, file, tensor.name, tensor.type_name, shape, problem)
            return
    if 0 in shape:
        builder.add(tensor.name, stored, shape, [Piece(file, 0, 0, shape, checksum=0)])  # that of no bytes
        return
    builder.add(tensor.name, stored, shape, [piece for own in by_box.values() for piece in own])
    if (held := sum(math.prod(size) for _, size in by_box)) < math.prod(shape):
        raise corrupt(
            f"its chunks hold only {held:,} of its {math.prod(shape):,} values, so a rank's are missing"
        )
    if len(by_box) > 1 and not boxes.tiles((boxes.box_at(*box) for box in by_box), shape):
        raise corrupt("its chunks overlap")


def _read_value(file: File, name: str, place: _Place) -> Saved:
    """A value that is no tensor is a `torch.save` of its own, which may hold tensors or NumPy arrays."""
    with located(file.path, name):
        window = Window(file, place.offset, place.length)
        if not storage.read_bytes(window, 0, min(4, place.length)).startswith(zips.SIGNATURES):
            return Saved(None, {})  # a planner's own bytes
        saved = zipped.read(zips.Archive(window), file, place.offset)
    return saved._replace(value=Object(entries=[(name, saved.value)]))


def _other_ranks(file: File, resources: ExitStack) -> Iterable[File]:
    """A save without collectives has no `.metadata`. Each rank describes its own chunks instead."""
    directory, name = storage.split(file.path)
    if not _RANK_METADATA.fullmatch(name):
        return ()
    ranks = {int(match[1]) for match in map(_RANK_FILE.fullmatch, storage.list_names(directory)) if match}
    # If any rank is missing, one below the count is.
    names = {f"__{rank}.metadata" for rank in range(len(ranks))}
    return open_siblings(file, names - {name}, resources).values()


def _read_metadata(files: Sequence[File]) -> _Metadata:
    found: dict[str, _Tensor] = {}
    values: dict[str, dict[int, _Place]] = {}
    all_places: set[tuple[_Place, str]] = set()
    for file in files:
        with located(file.path):
            metadata = _fields(pickles.load_at(file, 0).value)
            places = _read_places(metadata.get("storage_data"))
            all_places.update(
                (place, f"{name} at {start}" if start else name) for (name, start), place in places.items()
            )
            for tensor in _read_tensors(metadata.get("state_dict_metadata"), places):
                if (first := found.setdefault(tensor.name, tensor)).shape != tensor.shape:
                    raise corrupt("another rank gives it another shape", tensor.name)
                if first is not tensor:
                    first.chunks.extend(tensor.chunks)
            rank = _RANK_METADATA.fullmatch(storage.split(file.path)[1])
            for (name, start), place in places.items():
                if start is None:
                    values.setdefault(name, {})[int(rank[1]) if rank else 0] = place
    return _Metadata(list(found.values()), values, all_places)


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
