"""The tables that a plan is made of. workers.c declares the same records and constants."""

import enum

import numpy as np

ROW = np.dtype(
    [
        # A range of one file, and what to do with it.
        ("offset", "i8"),
        ("length", "i8"),
        ("address", "i8"),  # of its place in the result
        ("expected", "i8"),  # the checksum of all its piece's rows together, or NO_CHECKSUM
        ("pattern", "i8"),  # the address of a `Pattern`'s table, if only some of its bytes are wanted
        ("skipped", "i8"),  # how far after that pattern's start it begins; `address` is the pattern's own
        ("file", "i4"),
        ("mode", "i1"),
        ("cast", "i1"),  # a CAST_ constant of kernels.h
        ("float_type", "i2"),  # the FLOAT_ constant of the stored type, if non-finite values are counted
        # Whose bytes they are, for the Python side.
        ("start", "i8"),  # in the result's bytes
        ("position", "i4"),  # of the tensor in its unit
        ("piece", "i4"),
        # What running it has found. A row is at most a few MiB.
        ("done", "i8"),
        ("checksum", "u4"),
        ("overflows", "u4"),
        ("nans", "u4"),
        ("infinities", "u4"),
    ]
)
FINDINGS = ("done", "checksum", "overflows", "nans", "infinities")

STEP = np.dtype(
    [
        *((field, np.int64) for field in ("next_row", "end_row", "needs_python", "python_bytes", "thread")),
        *((field, np.float64) for field in ("started", "ended")),
    ]
)
"""The rows that one worker takes at a time. They are a part of one tensor, or a group of small ones."""


class Mode(enum.IntEnum):
    FRESH = 0  # read straight into untouched memory, which the OS fills fastest
    COPY = 1  # read into the cache, then copy and checksum in one pass
    CHECK = 2  # read, and keep nothing
    MAPPED = 3  # `address` is a mapping of the range itself


FLOAT_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "float64": 4}


def whole_elements(nbytes: float) -> int:
    """About that many bytes, which end on an element of any type."""
    return max(16, int(nbytes) // 16 * 16)
