"""The checksums of all of a file's blocks, how they are taken, and the record that keeps them on disk."""

import contextlib
import os
import struct
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from formats.checksums import CRC32, CRC32C, Algorithm, sum_parts

BLOCK_BYTES = 1 << 20

_HEADER = struct.Struct("<8sII32s")  # magic, version, algorithm, and the SHA-256 of the record's key
_MAGIC, _VERSION = b"SMBLOCKS", 1
_ALGORITHMS = {each.number: each for each in (CRC32C, CRC32)}
_BYTES_PER_BLOCK, _SEAL_BYTES = 12, 4


class FileBlocks(NamedTuple):
    """Block `n` is the bytes from `cuts[n]` to `cuts[n + 1]`. Together they are the whole file."""

    cuts: npt.NDArray[np.int64]
    checksums: npt.NDArray[np.uint32]
    algorithm: Algorithm

    def span(self, start: int, end: int) -> tuple[int, int]:
        """The numbers of the first block that holds a part of a range, and of the one after the last."""
        return int(self.cuts.searchsorted(start, "right")) - 1, int(self.cuts.searchsorted(end))

    def join(self, first: int, stop: int) -> int:
        """The checksum of several blocks together."""
        checksum, combine, cuts = 0, self.algorithm.combine, self.cuts[first : stop + 1].tolist()
        for each, start, end in zip(self.checksums[first:stop].tolist(), cuts, cuts[1:], strict=False):
            checksum = combine(checksum, each, end - start)
        return checksum

    def covers(self, start: int, end: int) -> bool:
        return True

    def around(self, start: int, end: int, algorithm: Algorithm) -> tuple[int, int, int]:
        """The offset, length and joint checksum of the blocks that hold a part of a range."""
        first, stop = self.span(start, end)
        return self.cuts.item(first), self.cuts.item(stop) - self.cuts.item(first), self.join(first, stop)

    def take(self, data: memoryview, offset: int, unfinished: int) -> int:
        """Fill in the checksums of the blocks that end in `data`, which lies at `offset` in the file.

        It takes, and returns, the checksum of what has been seen of the block that has not ended yet.
        """
        first, stop = self.cuts.searchsorted((offset, offset + len(data)), "right").tolist()
        ends = self.cuts[first:stop] - offset
        return sum_parts(self.algorithm, data, ends, self.checksums[first - 1 : stop - 1], unfinished)


def blank_blocks(size: int, edges: Iterable[npt.ArrayLike] = (), algorithm: Algorithm = CRC32C) -> FileBlocks:
    """Blocks that await their checksums. A range between two `edges` can later be checked on its own."""
    parts = [np.arange(0, size, BLOCK_BYTES), [size], *edges]
    cuts = np.sort(np.concatenate([np.ravel(each) for each in parts]).astype(np.int64).clip(0, size))
    cuts = cuts[np.append(True, cuts[1:] != cuts[:-1])]
    return FileBlocks(cuts, np.zeros(len(cuts) - 1, np.uint32), algorithm)


def record_path(sha256: str) -> str:
    """Where the user's cache directory keeps the blocks of any file with this digest."""
    cache = os.environ.get("XDG_CACHE_HOME", "")
    cache = cache if os.path.isabs(cache) else os.path.expanduser("~/.cache")
    return os.path.join(cache, "savedmodel", f"blocks-v{_VERSION}", sha256)


def save_record(path: str, sha256: str, blocks: FileBlocks) -> None:
    """Keep the blocks, privately, if that is possible. `sha256` ties the record to its subject."""
    data = _HEADER.pack(_MAGIC, _VERSION, blocks.algorithm.number, bytes.fromhex(sha256))
    data += blocks.cuts[1:].astype("<i8").tobytes() + blocks.checksums.astype("<u4").tobytes()
    with contextlib.suppress(OSError):
        directory = os.path.dirname(path)
        if os.path.isabs(directory):  # it is not for a user who has no home
            os.makedirs(directory, 0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=directory, prefix=".") as staged:
                staged.write(data + _seal(data))
                staged.flush()
                os.replace(staged.name, path)


def load_record(path: str, sha256: str, size: int) -> FileBlocks | None:
    """None unless the record is whole, has this version, digest and size, and is the user's own."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
            data = file.read(status.st_size)
    except OSError:
        return None
    count, rest = divmod(len(data) - _HEADER.size - _SEAL_BYTES, _BYTES_PER_BLOCK)
    if count < 0 or rest or _seal(data[:-_SEAL_BYTES]) != data[-_SEAL_BYTES:]:
        return None
    magic, version, algorithm, digest = _HEADER.unpack_from(data)
    cuts = np.append(0, np.frombuffer(data, "<i8", count, _HEADER.size))
    if (magic, version, digest.hex(), cuts[-1]) != (_MAGIC, _VERSION, sha256, size):
        return None
    checksums = np.frombuffer(data, "<u4", count, _HEADER.size + 8 * count)
    return FileBlocks(cuts, checksums, _ALGORITHMS[algorithm]) if algorithm in _ALGORITHMS else None


def _seal(data: bytes) -> bytes:
    return CRC32C.update(data, 0).to_bytes(_SEAL_BYTES, "little")
