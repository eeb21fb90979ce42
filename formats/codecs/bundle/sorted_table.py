"""The sorted table in which TensorFlow keeps a bundle's index and a V1 checkpoint."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from formats.checksums import CRC32C, mask
from formats.errors import CorruptCheckpointError, LimitError, located
from formats.limits import MAX_INDEX_BYTES
from formats.protos.wire import decode_varint, encode_varint
from formats.storage import File, read_bytes

MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_TRAILER = struct.Struct("<BI")  # compression, masked checksum
_RAW, _SNAPPY = 0, 1
MOST_SNAPPY_GROWTH = 22  # its densest element, 3 bytes long, stands for 64
_BLOCK_BYTES = 256 << 10
_RESTART_INTERVAL = 16


class Handle(NamedTuple):
    """Where a block lies, without its trailer."""

    offset: int
    size: int


def damaged(problem: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{problem}. The file is damaged: copy it again, or restore another save.")


def too_large() -> LimitError:
    return LimitError("the index expands to more than 1 GiB, which is the limit.")


def _decode_handle(data: bytes, position: int = 0) -> tuple[Handle, int]:
    offset, position = decode_varint(data, position)
    size, position = decode_varint(data, position)
    return Handle(offset, size), position


def list_blocks(file: File) -> list[tuple[bytes, Handle]]:
    """Each data block in order, with a key that is no less than its last one."""
    with located(file.path):
        footer = (
            read_bytes(file, file.size - _FOOTER_BYTES, _FOOTER_BYTES) if file.size >= _FOOTER_BYTES else b""
        )
        if not footer.endswith(MAGIC):
            raise damaged(f"its {file.size:,} bytes do not end as a checkpoint does, so it may be truncated")
        index_handle, _ = _decode_handle(footer, _decode_handle(footer)[1])
        blocks, end = [], 0
        for key, value in block_entries(read_block(file, index_handle)):
            handle, _ = _decode_handle(value)
            if handle.offset < end:
                raise damaged("its blocks overlap")
            end = handle.offset + handle.size + _TRAILER.size
            blocks.append((key, handle))
        return blocks


def read_block(file: File, handle: Handle, limit: int = MAX_INDEX_BYTES, *, verify: bool = True) -> bytes:
    """A block's entries, checked and decompressed, without its restart points."""
    with located(file.path):
        stored = read_bytes(file, handle.offset, handle.size + _TRAILER.size)
        compression, checksum = _TRAILER.unpack_from(stored, handle.size)
        if verify and mask(CRC32C.update(memoryview(stored)[: handle.size + 1], 0)) != checksum:
            raise damaged(f"checksum mismatch in the block at offset {handle.offset:,}")
        if compression not in (_RAW, _SNAPPY):
            raise damaged(f"a block has the unknown compression {compression}")
        block = memoryview(stored)[: handle.size]
        if compression == _SNAPPY:
            block = _decompress(block, limit)
        end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
        if end < 0:
            raise damaged("a block has more restart points than bytes")
        return bytes(block[:end])


def _decompress(block: memoryview, limit: int) -> memoryview:
    import cramjam

    size, _ = decode_varint(bytes(block[:10]), 0)
    if size > limit:
        raise too_large()
    if size > MOST_SNAPPY_GROWTH * len(block):
        raise damaged(f"a Snappy block of {len(block):,} bytes claims to hold {size:,}")
    try:
        return memoryview(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise damaged(f"a Snappy block cannot be decompressed ({error})") from None


def block_entries(block: bytes, key_budget: int = MAX_INDEX_BYTES) -> Iterator[tuple[bytes, bytes]]:
    """Keys and values. Keys share prefixes, so their total size needs a bound of its own."""
    position, key = 0, b""
    while position < len(block):
        sizes = block[position : position + 3]
        if len(sizes) == 3 and sizes.isascii():
            shared, unshared, value_size = sizes
            position += 3
        else:
            shared, position = decode_varint(block, position)
            unshared, position = decode_varint(block, position)
            value_size, position = decode_varint(block, position)
        middle = position + unshared
        if shared > len(key) or middle + value_size > len(block):
            raise damaged("an entry runs past its block")
        key_budget -= shared
        if key_budget < 0:
            raise too_large()
        key = key[:shared] + block[position:middle]
        position = middle + value_size
        yield key, block[middle:position]


class _BlockBuilder:
    def __init__(self, restart_interval: int) -> None:
        self.body = bytearray()
        self.last_key = b""
        self._interval, self._count = restart_interval, 0
        self._restarts = [0]

    def add(self, key: bytes, value: bytes) -> None:
        shared = 0
        if self._count % self._interval:
            size = min(len(key), len(self.last_key))
            difference = int.from_bytes(key[:size]) ^ int.from_bytes(self.last_key[:size])
            shared = size - (difference.bit_length() + 7) // 8
        elif self._count:
            self._restarts.append(len(self.body))
        sizes = shared, len(key) - shared, len(value)
        head = bytes(sizes) if len(key) | len(value) < 0x80 else b"".join(map(encode_varint, sizes))
        self.body += head + key[shared:] + value
        self.last_key = key
        self._count += 1

    def append_to(self, table: bytearray) -> bytes:
        """Finish the block, and return its encoded handle."""
        block = bytes(self.body) + struct.pack(
            f"<{len(self._restarts) + 1}I", *self._restarts, len(self._restarts)
        )
        handle = encode_varint(len(table)) + encode_varint(len(block))
        table += block + _TRAILER.pack(_RAW, mask(CRC32C.update(block + bytes([_RAW]), 0)))
        return handle


def build_table(entries: Iterable[tuple[bytes, bytes]]) -> bytes:
    table = bytearray()
    index, block = _BlockBuilder(1), _BlockBuilder(_RESTART_INTERVAL)
    for key, value in sorted(entries):
        if len(block.body) >= _BLOCK_BYTES:
            index.add(block.last_key, block.append_to(table))
            block = _BlockBuilder(_RESTART_INTERVAL)
        block.add(key, value)
    index.add(block.last_key, block.append_to(table))
    handles = _BlockBuilder(1).append_to(table) + index.append_to(table)
    return bytes(table + handles.ljust(_FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC)
