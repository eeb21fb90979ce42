from collections.abc import Sequence
from typing import Any, BinaryIO

from typing_extensions import Buffer

# kernels.h numbers the algorithms, casts and float types. Calls on large buffers release the GIL.
def checksum_update(algorithm: int, data: Buffer, previous: int = 0, /) -> int: ...
def checksum_combine(algorithm: int, first: int, second: int, second_size: int, /) -> int: ...
def checksum_copy(algorithm: int, out: Buffer, data: Buffer, previous: int, /) -> int: ...
def cast_elements(cast: int, out: Buffer, values: Buffer, /) -> int:
    """Returns how many finite values overflowed."""

def count_non_finite(float_type: int, values: Buffer, /) -> tuple[int, int]:
    """How many NaNs, and how many infinities."""

def run_elementwise(terms: bytes, out: Buffer, /, *inputs: Buffer) -> bool:
    """Evaluate float32 terms, each an opcode and two operands, into the contiguous `out`.

    `out` may be one of the inputs. False, with nothing written, if they are not aligned floats that
    broadcast to it.
    """

def convolve_depthwise(
    out: Buffer,
    x: Buffer,
    filters: Buffer,
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[int],
    /,
) -> bool:
    """Fill `out` from contiguous NHWC images and HWC filters. `before` is the padding above and to the left.

    False, with nothing written, if the arrays are not aligned floats whose shapes agree.
    """

def kernels_in_use() -> str: ...
def use_kernels(name: str, /) -> bool:
    """Switch the whole process to these kernels. False if the CPU lacks them or they fail their check."""

def scan_entries(
    block: bytes, kinds: dict[tuple[int, bytes], int], key_budget: int, /
) -> tuple[list[str], bytes, dict[str, bytes]] | None:
    """`formats.codecs.bundle.entries.scan_entries`, or None for a block with anything unusual in it."""

def write_pieces(file: BinaryIO, pieces: tuple[tuple[int, bytes | memoryview], ...], /) -> list[int]:
    """Write each piece at its offset, past the file's own buffer, and return each one's CRC-32C."""

# restore/engine/workers.c
def Queue(rows: Buffer, steps: Buffer, first_steps: Buffer, descriptors: Buffer, algorithm: int, /) -> Any:
    """A `restore.engine.step_queue.StepQueue`."""

def wait_for_finished_units() -> None:
    """Block until a native worker of any queue has finished a unit since the last call."""
