"""The zip that `torch.save` writes: a pickle, and a member for each storage."""

from collections.abc import Callable

from formats.codecs import zips
from formats.codecs.pytorch import pickles
from formats.codecs.pytorch.storages import Saved, Storage
from formats.errors import LimitError, size_text
from formats.layout.decoding import corrupt
from formats.storage import File

_PICKLE, _BYTE_ORDER, _STORAGES = "data.pkl", "byteorder", "data/"
_FREE_INFLATED_BYTES, _MOST_INFLATION = 1 << 20, 100


def read(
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
