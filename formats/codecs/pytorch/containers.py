"""The two containers of `torch.save`, a zip and the legacy stream. Each holds a pickle and its storages."""

from collections.abc import Callable
from typing import Any, NamedTuple

from formats import dtypes
from formats.codecs import zips
from formats.codecs.pytorch import pickles
from formats.codecs.pytorch.storages import Storage
from formats.codecs.pytorch.tensors import View, storage_reference
from formats.errors import LimitError, UnsupportedError, size_text
from formats.layout.decoding import corrupt
from formats.storage import File, read_bytes
from formats.storage.ranges import check_range

_PICKLE, _BYTE_ORDER, _STORAGES = "data.pkl", "byteorder", "data/"
_LEGACY_VERSION = 1001
_COUNT_BYTES = 8
_FREE_INFLATED_BYTES, _MOST_INFLATION = 1 << 20, 100


class Saved(NamedTuple):
    value: Any
    storages: dict[str, Storage]

    def storage_of(self, view: View) -> Storage:
        if view.storage not in self.storages:
            raise corrupt(f"its storage {view.storage[:100]!r} is missing")
        return self.storages[view.storage]


def read_zip(
    archive: zips.Archive, file: File, offset: int = 0, load: Callable[[bytes], pickles.Loaded] = pickles.load
) -> Saved:
    """The archive lies at `offset` in `file`, to which the storages refer."""
    root = (zips.find_member(archive.names, _PICKLE) or "").removesuffix(_PICKLE)
    prefixes = (root + _PICKLE, root + _BYTE_ORDER, root + _STORAGES)
    members = {
        each.name[len(root) :]: each for each in archive.members(lambda name: name.startswith(prefixes))
    }
    if _PICKLE not in members:
        raise corrupt(f"it has no {_PICKLE}")
    swapped = _BYTE_ORDER in members and _read_record(archive, members[_BYTE_ORDER]) == b"big"
    storages = {
        name.removeprefix(_STORAGES): Storage(
            file, each._replace(offset=offset + each.offset), swapped=swapped
        )
        for name, each in members.items()
        if name.startswith(_STORAGES)
    }
    return Saved(load(_read_record(archive, members[_PICKLE])).value, storages)


def _read_record(archive: zips.Archive, member: zips.Member) -> bytes:
    pickles.check_size(max(member.size, member.length))
    if member.size > max(_FREE_INFLATED_BYTES, _MOST_INFLATION * member.length):
        raise LimitError(
            f"its pickle would inflate to {size_text(member.size)}, over {_MOST_INFLATION} times what is "
            "stored, which is the limit. Zip it again without compression."
        )
    stored = iter([archive.stream.read_at(member.offset, member.length)])
    return b"".join(zips.inflate(archive.file, member, stored, verify=member.checksum != 0))


def read_legacy(file: File) -> Saved:
    """Five pickles, and then each storage as a count and its elements, which are always little-endian."""
    loaded, offset = [], 0
    for _ in range(5):
        loaded.append(pickles.load_at(file, offset))
        offset += loaded[-1].size
    _magic, version, _system, content, keys = loaded
    if version.value != _LEGACY_VERSION or not isinstance(keys.value, list):
        raise corrupt("it does not have the parts of a legacy PyTorch file")
    references = filter(None, map(storage_reference, reversed(content.references)))
    type_names = {each.key: each.type_name for each in references}
    storages = {}
    for key in keys.value:
        if not isinstance(key, str) or key not in type_names:
            raise corrupt("it lists a storage that its pickle does not use")
        count = int.from_bytes(read_bytes(file, offset, _COUNT_BYTES), "little")
        offset, size = offset + _COUNT_BYTES, count * _itemsize(type_names[key])
        check_range(file, offset, size)
        storages[key] = Storage(file, zips.Member(key, offset, size, size, 0, False))
        offset += size
    return Saved(content.value, storages)


def _itemsize(type_name: str) -> int:
    if type_name in dtypes.BY_NAME:
        return dtypes.BY_NAME[type_name].itemsize
    if type_name.startswith("quint"):  # several to a byte
        return 1
    raise UnsupportedError(f"it has a {type_name[:100]!r}, whose size is unknown to this release.")
