"""Turns the blocks of a bundle's index into columns."""

import functools
import struct
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from formats.codecs.bundle import sorted_table
from formats.codecs.bundle.names import decode_name
from formats.errors import UnsupportedError
from formats.layout.index import Column, check_count
from formats.limits import MAX_INDEX_BYTES
from formats.native import native
from formats.protos.bundle import BundleEntryProto, BundleHeaderProto
from formats.protos.schema import Message
from formats.storage import File

scan_natively = None if native is None else native.scan_entries

FORMAT_VERSION = 1
EncodedKind = tuple[int, bytes]  # a type's number and an encoded shape
_ROW = struct.Struct("=5q")


class BundleEntries(NamedTuple):
    header: Message
    names: list[str]
    kinds: list[EncodedKind]
    table: Column  # kind, shard, offset, size, masked checksum
    sliced: dict[str, Message]  # the entries that list pieces and hold no data; equal ones are one object


def read_entries(file: File) -> BundleEntries:
    names: list[str] = []
    kinds: dict[EncodedKind, int] = {}
    rows = bytearray()
    unusual: dict[str, bytes] = {}
    budget = MAX_INDEX_BYTES
    try:
        for _, handle in sorted_table.list_blocks(file):
            block = sorted_table.read_block(file, handle, budget)
            budget -= len(block)
            # The kernel declines whatever is not ordinary, so errors are worded in one place.
            scanned = scan_natively(block, kinds, budget) if scan_natively is not None else None
            block_names, block_rows, block_unusual = scanned or scan_entries(block, kinds, budget)
            names += block_names
            rows += block_rows
            unusual |= block_unusual
            budget -= sum(map(len, block_names))
            if budget < 0:
                raise sorted_table.too_large()
            check_count(len(names), file.path)
        header = _decode_header(unusual.pop("", None))
        decode = functools.cache(BundleEntryProto.FromString)
        sliced = {name: decode(value) for name, value in unusual.items()}
    except DecodeError:
        raise sorted_table.damaged("an entry cannot be decoded") from None
    return BundleEntries(header, names, list(kinds), np.frombuffer(rows, np.int64).reshape(-1, 5), sliced)


def scan_entries(
    block: bytes, kinds: dict[EncodedKind, int], key_budget: int
) -> tuple[list[str], bytes, dict[str, bytes]]:
    """A block's names, their packed rows, and the raw values of the header and of entries with slices."""
    names, rows = [], []
    unusual: dict[str, bytes] = {}
    for key, value in sorted_table.block_entries(block, key_budget):
        name = decode_name(key)
        if not name:
            unusual[name] = value
            continue
        entry = BundleEntryProto.FromString(value)
        if entry.slices:
            unusual[name] = value
        kind = kinds.setdefault((entry.dtype, entry.shape), len(kinds))
        names.append(name)
        rows.append(_ROW.pack(kind, entry.shard_id, entry.offset, entry.size, entry.crc32c))
    return names, b"".join(rows), unusual


def _decode_header(value: bytes | None) -> Message:
    if value is None:
        raise sorted_table.damaged("the index has no header")
    header = BundleHeaderProto.FromString(value)
    if header.version.min_consumer > FORMAT_VERSION or FORMAT_VERSION in header.version.bad_consumers:
        raise UnsupportedError(f"it needs a reader of a later bundle version than {FORMAT_VERSION}.")
    if header.endianness not in (0, 1):
        raise sorted_table.damaged(f"the header names the unknown byte order {header.endianness}")
    return header
