"""What `torch.save` wrote before the zip: a stream of pickles and storages, and before that a tar archive."""

import struct
import tarfile
from collections.abc import Callable
from typing import Any

from formats import dtypes
from formats.codecs import zips
from formats.codecs.pytorch import pickles
from formats.codecs.pytorch.pickles import Global, Object, Persistent
from formats.codecs.pytorch.storages import Saved, TorchStorage
from formats.codecs.pytorch.tensors import storage_reference
from formats.errors import UnsupportedError
from formats.layout.decoding import corrupt
from formats.storage import File, read_bytes
from formats.storage.ranges import check_range
from formats.storage.streams import FileStream

_VERSION = 1001
_TAR_MEMBERS = 4
_REBUILD = Global("torch._utils", "_rebuild_tensor")


class _Cursor:
    def __init__(self, file: File, offset: int = 0) -> None:
        self._file, self._offset = file, offset

    def load(self, resolve: Callable[[Any], Any] = Persistent) -> Any:
        value, size = pickles.load_at(self._file, self._offset, resolve)
        self._offset += size
        return value

    def numbers(self, code: str, count: int = 1) -> tuple[int, ...]:
        data = read_bytes(self._file, self._offset, count * struct.calcsize(code))
        self._offset += len(data)
        return struct.unpack(f"<{count}{code}", data)

    def storage(self, reference: Any) -> TorchStorage:
        """A count and then the elements, which are always little-endian."""
        if (found := storage_reference(reference)) is None:
            raise corrupt("it has a storage that its pickle does not describe")
        size = self.numbers("Q")[0] * _itemsize(found.type_name)
        check_range(self._file, self._offset, size)
        self._offset += size
        return TorchStorage(self._file, zips.Member(found.key, self._offset - size, size, size, 0, False))


def _itemsize(type_name: str) -> int:
    if type_name in dtypes.BY_NAME:
        return dtypes.BY_NAME[type_name].itemsize
    if type_name.startswith("quint"):  # several to a byte
        return 1
    raise UnsupportedError(f"it has a {type_name[:100]!r}, whose size is unknown to this release.")


def read(file: File) -> Saved:
    starts_with_pickle = read_bytes(file, 0, 1) in (b"\x80", b"L")
    return _read_stream(file) if starts_with_pickle else _read_tar(file)


def _read_stream(file: File) -> Saved:
    references: dict[str, Any] = {}

    def note(reference: Any) -> Persistent:
        if found := storage_reference(reference):
            references.setdefault(found.key, reference)
        return Persistent(reference)

    cursor = _Cursor(file)
    _magic, version, _system, value, keys = (cursor.load(note) for _ in range(5))
    if version != _VERSION or not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise corrupt("it does not have the parts of a legacy PyTorch file")
    return Saved(value, {key: cursor.storage(references.get(key)) for key in keys})


def _read_tar(file: File) -> Saved:
    """The pickle refers by number to tensors, and those to storages. Each kind has a member of its own."""
    stream = FileStream(file)
    try:
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            members = filter(None, (archive.next() for _ in range(_TAR_MEMBERS)))
            cursors = {member.name: _Cursor(file, member.offset_data) for member in members}
        storages, references = _read_tar_storages(cursors["storages"])
        tensors = _read_tar_tensors(cursors["tensors"], references)
        value = cursors["pickle"].load(lambda key: tensors[key] if isinstance(key, str) else None)
    except (tarfile.TarError, OSError, LookupError, TypeError, ValueError, OverflowError):
        raise stream.fault or corrupt("it does not have the parts of PyTorch's tar format") from None
    return Saved(value, storages)


def _key(number: Any) -> str:
    return str(int(number))


def _read_tar_storages(cursor: _Cursor) -> tuple[dict[str, TorchStorage], dict[str, Any]]:
    """The storages, and for them and their views the references that later formats would have."""
    storages = {}
    references: dict[str, Any] = {}
    for _ in range(cursor.load()):
        number, location, storage_type = cursor.load()
        key = _key(number)
        references[key] = ("storage", storage_type, key, location, None)
        storages[key] = cursor.storage(references[key])
    for number, root, offset, size in cursor.load():
        references[_key(number)] = (*references[_key(root)][:5], (number, offset, size))
    return storages, references


def _read_tar_tensors(cursor: _Cursor, references: dict[str, Any]) -> dict[str, Object]:
    tensors = {}
    for _ in range(cursor.load()):
        number, storage, _ = cursor.load()
        rank, _ = cursor.numbers("i", 2)
        shape, strides, [offset] = cursor.numbers("q", rank), cursor.numbers("q", rank), cursor.numbers("q")
        if not rank:  # there were no scalars yet, and this meant an empty tensor
            shape, strides = (0,), (1,)
        reference = Persistent(references[_key(storage)])
        tensors[_key(number)] = Object(_REBUILD, (reference, offset, shape, strides))
    return tensors
