from typing import Any, BinaryIO

from typing_extensions import Buffer

# kernels.h numbers the algorithms, casts and float types. Calls on large buffers release the GIL.
def checksum_update(algorithm: int, data: Buffer, previous: int = 0, /) -> int: ...
def checksum_parts(algorithm: int, data: Buffer, ends: Buffer, out: Buffer, previous: int, /) -> int: ...
def checksum_combine(algorithm: int, first: int, second: int, second_size: int, /) -> int: ...
def checksum_copy(algorithm: int, out: Buffer, data: Buffer, previous: int, /) -> int: ...
def cast_elements(cast: int, out: Buffer, values: Buffer, /) -> int:
    """Returns how many finite values overflowed."""

def count_non_finite(float_type: int, values: Buffer, /) -> tuple[int, int]:
    """How many NaNs, and how many infinities."""

def kernels_in_use() -> str: ...
def use_kernels(name: str, /) -> bool:
    """Switch the whole process to these kernels. False if the CPU lacks them or they fail their check."""

def scan_entries(
    block: bytes, kinds: dict[tuple[int, bytes], int], key_budget: int, /
) -> tuple[list[str], bytes, dict[str, bytes]] | None:
    """`formats.codecs.bundle.entries.scan_entries`, or None for a block with anything unusual in it."""

def write_pieces(
    file: BinaryIO | int | None, pieces: tuple[tuple[int, bytes | memoryview], ...], direct: int = -1, /
) -> list[int]:
    """Write each piece at its offset, past the file's own buffer, and return its CRC-32C. None only sums.

    `direct` is the same file opened with O_DIRECT. It gets what is aligned.
    """

def apply_changes(
    out: Buffer,
    records: Buffer,
    bounds: Buffer,
    unit: int,
    segment_units: int,
    coded: bool,
    skipped: int,
    /,
) -> None:
    """`formats.codecs.delta.patches.apply_changes`."""

def code_changes(marks: Buffer, new: Buffer, old: Buffer, size: int, per_segment: int, /) -> list[bytes]:
    """`formats.codecs.delta.coding.code_changes`."""

def link_patches(descriptor: int, offset: int, kept: int, patches: tuple[Any, ...], /) -> object:
    """A `PatchedFile`, for `read_patched` and `Queue`. The caller keeps the descriptors open."""

def read_patched(chain: object, out: Buffer, start: int, /) -> bool:
    """False if a read fails, a patch is malformed, or the range cuts a coded element."""

# differences.c
def mark_differences(marks: Buffer, new: Buffer, old: Buffer, size: int, /) -> tuple[int, int, int]:
    """Sets bits in `marks`, which must be zeros. Returns their count, and the CRC-32Cs of `new` and `old`."""
