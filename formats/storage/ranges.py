"""Bounded reads from an open file, and a file that is already in memory."""

from formats.errors import CorruptCheckpointError
from formats.storage.seam import File


def check_range(file: File, offset: int, length: int, tensor: str | None = None) -> None:
    """Call this before allocating any length that came from a file."""
    if offset < 0 or length < 0 or offset + length > file.size:
        raise CorruptCheckpointError(
            f"{length:,} bytes are needed at offset {offset:,}, but the file has only {file.size:,}. "
            "It is truncated or damaged: copy it again.",
            path=file.path,
            tensor=tensor,
        )


def read_bytes(file: File, offset: int, length: int) -> bytes:
    check_range(file, offset, length)
    buffer = bytearray(length)
    file.read_into(memoryview(buffer), offset)
    return bytes(buffer)


class MemoryFile:
    """Bytes that stand in for `origin`, so that parsing them costs no further requests."""

    def __init__(self, origin: File, data: bytes) -> None:
        self.path, self.version, self.read_sizes = origin.path, origin.version, origin.read_sizes
        self.size = len(data)
        self._data = memoryview(data)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        check_range(self, offset, len(buffer))
        buffer[:] = self._data[offset : offset + len(buffer)]

    def close(self) -> None:
        pass
