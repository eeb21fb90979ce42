"""The zip that `torch.save` writes: a pickle, and a member for each storage."""

import re
import struct

from formats.codecs import zips
from formats.codecs.pytorch import pickles
from formats.codecs.pytorch.storages import Saved, TorchStorage
from formats.codecs.pytorch.tensors import View, describe, is_tensor
from formats.errors import LimitError, UnsupportedError, size_text
from formats.layout.decoding import corrupt
from formats.storage import File, read_bytes
from formats.storage.streams import Window

_BYTE_ORDER, _PICKLE = "byteorder", "data.pkl"
CONSTANTS = "constants.pkl"  # of TorchScript
_DESCRIPTOR = struct.Struct("<4sI")  # follows a member's data: a signature, and the checksum
_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
_SAFETENSORS = re.compile(rb"(?s).{4}\0{4}\{")
_MOST_HEAD_BYTES = 4096
_FREE_INFLATED_BYTES, _MOST_INFLATION = 1 << 20, 100


def read(archive: zips.Archive, file: File, offset: int = 0, pickle: str = _PICKLE) -> Saved:
    """The archive lies at `offset` in `file`, to which the storages refer."""
    folder = pickle.replace(".pkl", "/")  # holds that pickle's storages
    root = (zips.find_member(archive.names, _PICKLE) or "").removesuffix(_PICKLE)
    prefixes = (root + pickle, root + _BYTE_ORDER, root + folder)
    members = {
        each.name[len(root) :]: each for each in archive.members(lambda name: name.startswith(prefixes))
    }
    if pickle not in members:
        raise corrupt(f"it has no {pickle}")
    swapped = _BYTE_ORDER in members and _read_record(archive, members[_BYTE_ORDER]) == b"big"
    storages = {
        name.removeprefix(folder): TorchStorage(
            file, each._replace(offset=offset + each.offset), swapped=swapped
        )
        for name, each in members.items()
        if name.startswith(folder)
    }
    return Saved(
        pickles.load(_read_record(archive, members[pickle])).value, storages, members[pickle].checksum or None
    )


def _read_record(archive: zips.Archive, member: zips.Member) -> bytes:
    pickles.check_size(max(member.size, member.length))
    if member.size > max(_FREE_INFLATED_BYTES, _MOST_INFLATION * member.length):
        raise LimitError(
            f"its pickle would inflate to {size_text(member.size)}, over {_MOST_INFLATION} times what is "
            "stored, which is the limit. Zip it again without compression."
        )
    stored = iter([archive.stream.read_at(member.offset, member.length)])
    return b"".join(zips.inflate(archive.file, member, stored, verify=member.checksum != 0))


def refuse_safetensors(file: File, offset: int) -> None:
    """Raise if a distributed checkpoint has safetensors where a `torch.save` should be."""
    if _SAFETENSORS.match(read_bytes(file, offset, min(9, file.size - offset))):
        raise UnsupportedError(
            "it was saved with SerializationFormat.SAFETENSORS, whose offsets PyTorch does not record. "
            "Save it in the default format, or with HuggingFaceStorageWriter."
        )


class TensorReader:
    """Reads many saves of one tensor each, as a distributed checkpoint has.

    Parsing each zip and pickle would take longer than restoring its tensor. But saves of one type and shape
    begin with the same bytes, so the first of them stands for the rest, and only their checksums are read.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, bytes], tuple[View, TorchStorage, int]] = {}  # by length and first bytes
        self._head_sizes: dict[int, int] = {}  # by length

    def read(self, file: File, offset: int, length: int) -> tuple[View, TorchStorage]:
        window = Window(file, offset, length)
        if known := self._known.get((length, read_bytes(window, 0, self._head_sizes.get(length, 0)))):
            view, first, start = known
            signature, checksum = _DESCRIPTOR.unpack(
                read_bytes(window, start + first.member.length, _DESCRIPTOR.size)
            )
            if signature == _DESCRIPTOR_SIGNATURE:
                member = first.member._replace(offset=offset + start, checksum=checksum)
                return view, TorchStorage(file, member, swapped=first.swapped)
        refuse_safetensors(file, offset)
        saved = read(zips.Archive(window), file, offset)
        found = describe(saved.value) if is_tensor(saved.value) else None
        if not isinstance(found, View):
            raise corrupt(f"there is no dense tensor at offset {offset:,}")
        view, held = found, saved.storage_of(found)
        start = held.member.offset - offset
        if start <= _MOST_HEAD_BYTES and _PICKLE.encode() in (head := read_bytes(window, 0, start)):
            self._known[length, head], self._head_sizes[length] = (view, held, start), start
        return view, held
