"""The tables that a plan is made of. workers.c declares the same records and constants."""

import enum

import numpy as np

ROW = np.dtype(
    [
        (field, np.int64)
        for field in (
            # A range of one file, and what to do with it.
            "file",
            "offset",
            "length",
            "address",  # of its place in the result
            "mode",
            "cast",  # a CAST_ constant of kernels.h
            "float_type",  # the FLOAT_ constant of the stored type, if non-finite values are counted
            "expected",  # the checksum of its whole piece, or NO_CHECKSUM
            # Whose bytes they are, for the Python side.
            "position",  # of the tensor in its unit
            "piece",
            "start",  # in the result's bytes
            # What running it has found.
            "done",
            "checksum",
            "overflows",
            "nans",
            "infinities",
        )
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
