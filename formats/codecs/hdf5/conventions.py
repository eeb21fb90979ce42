"""What we add to HDF5, all of it in attributes whose names carry its version."""

from collections.abc import Iterable, Sequence
from urllib.parse import quote, unquote

from formats.checksums import CRC32C
from formats.layout.decoding import is_unicode
from formats.layout.index import check_written_index
from formats.limits import MAX_NESTING

CHECKSUM = b"savedmodel.v1.crc32c"
NAME = b"savedmodel.v1.name"  # percent-encoded, on a dataset that could not take its tensor's name
DTYPE = b"savedmodel.v1.dtype"  # on opaque data, and on strings that are kept as lists of bytes
METADATA = b"savedmodel.v1.metadata"  # JSON, on the root
METADATA_CHECKSUM = b"savedmodel.v1.metadata_crc32c"  # the library has none for long text
KERAS_DTYPE = b"dtype"
KERAS_WEIGHTS = "model.weights.h5"  # in a `.keras` archive

_MARK = "%"


def encode_name(name: str) -> str:
    return quote(name, safe="", errors="surrogateescape")


def choose_paths(names: Sequence[str]) -> list[str]:
    """A dataset's path for each tensor: its name, unless that is no path or is needed for a group."""
    valid = set(filter(_is_path, names))
    groups = set()
    for name in valid:
        while (name := name.rpartition("/")[0]) and name not in groups:
            groups.add(name)
    taken = valid | groups
    paths = []
    for name in names:
        path = name
        if name in groups or name not in valid:
            path = (name if name in valid else encode_name(name)) + _MARK
            while path in taken:
                path += _MARK
            taken.add(path)
        paths.append(path)
    check_written_index(sum(len(path.encode()) for path in taken))
    return paths


def _is_path(name: str) -> bool:
    parts = name.split("/")
    return len(parts) <= MAX_NESTING and not {"", "."} & set(parts) and "\0" not in name and is_unicode(name)


def original_name(path: str, recorded: str) -> str:
    """A dataset that someone has moved since goes by its new path."""
    name = unquote(recorded, errors="surrogateescape")
    return name if path.rstrip(_MARK) in (name.rstrip(_MARK), recorded) else path


def checksum_strings(strings: Iterable[bytes], checksum: int = 0) -> int:
    """Covers each string's length, as 8 little-endian bytes, and then the string."""
    return CRC32C.update(b"".join(len(each).to_bytes(8, "little") + each for each in strings), checksum)
