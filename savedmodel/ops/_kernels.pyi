from collections.abc import Sequence

from typing_extensions import Buffer

# The graph kernels fill a contiguous `out`, on at most `threads` threads. They return False, with nothing
# written, unless every array is of aligned float32, is not empty, and has a shape that fits.
def run_elementwise(threads: int, terms: bytes, out: Buffer, /, *inputs: Buffer) -> bool:
    """Evaluate terms, each an opcode and two operands. `out` may be one of the inputs."""

def convolve_depthwise(
    threads: int,
    out: Buffer,
    x: Buffer,
    filters: Buffer,
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[int],
    /,
) -> bool:
    """Convolve contiguous NHWC images with HWC filters. `before` is the padding above and to the left."""

def multiply_matrices(threads: int, out: Buffer, a: Buffer, b: Buffer, /) -> bool:
    """Multiply (*batch, *rows, *depth) by (*batch, depth, columns). Also False on a CPU without AVX2."""

def resize_bilinear(threads: int, out: Buffer, rows: Buffer, columns: Buffer, x: Buffer, /) -> bool:
    """Sample contiguous NHWC images, which may also be uint8, at these positions. Also False without AVX2."""

def fingerprint_words(out: Buffer, texts: list[bytes], /) -> None:
    """Write each one's FarmHash fingerprint as a uint64, or 0 if it is longer than 32 bytes."""
