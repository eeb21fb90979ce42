"""States of ordinary values. Two are in tests/data/written, and must keep opening: never rewrite those.

`typed-state` is `typed()` under version 3 of the note, and `untagged-state` is `untagged()` under version 1.
"""

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

DIRECTORY = pathlib.Path(__file__).parents[2] / "data" / "written"


class Phase(enum.Enum):
    WARMUP, DECAY = enum.auto(), enum.auto()


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Part(enum.Flag):
    HEAD, BODY = 1, 2


class Best(NamedTuple):
    loss: float
    step: int


@dataclasses.dataclass
class Config:
    rate: float = 0.0
    phase: Phase | None = None

    def __post_init__(self):
        self.warmup = 10 * self.rate


@dataclasses.dataclass(frozen=True, slots=True)
class Shard:
    path: pathlib.Path
    rows: range


class Holder:
    """A stateful object that takes whatever it is given."""

    def __init__(self, state: Any = None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def typed():
    noon = datetime.datetime(2024, 2, 29, 12, 0, 0, 1)
    return {
        "deques": [
            deque([0.5, 2.0], maxlen=3),
            deque(["a.tar", "é\0"]),
            deque([b"a"]),
            deque(maxlen=0),
            deque([1, 2.0, (np.ones(2), None)]),
            deque([np.float32(1)]),
            deque([-1, 1 << 63]),
        ],
        "sets": [{1, 2}, set(), frozenset(["a"]), {(1, "a")}, {True}, {Phase.DECAY}],
        "mappings": [OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1])],
        "paths": [pathlib.Path("/data/é"), pathlib.PurePosixPath("a"), pathlib.PureWindowsPath("C:/a")],
        "enums": [Phase.DECAY, Level.HIGH, Part.HEAD | Part.BODY, Part(0)],
        "records": [Config(0.5, Phase.WARMUP), Shard(pathlib.Path("a"), range(2, 9, 3)), Best(0.25, 7)],
        "arguments": [argparse.Namespace(rate=0.1, tags=["a"]), types.SimpleNamespace(a={1})],
        "times": [noon, noon.replace(tzinfo=datetime.UTC), noon.date(), noon.time(), noon - noon.min],
        "numbers": [decimal.Decimal("0.10"), fractions.Fraction(1, 3), uuid.UUID(int=7)],
        "numpy": [np.dtype(">i2"), np.dtype("U3"), np.dtype(ml_dtypes.bfloat16), np.float16, np.str_("a")],
        "others": [slice(1, None), bytearray(b"a\0"), np.bytes_(b"a"), np.uint8(3)],
        "keys": dict.fromkeys(
            [
                Phase.DECAY,
                Level.LOW,
                pathlib.Path("a"),
                frozenset([1]),
                frozenset([b"a"]),
                (Best(0.5, 1), 2),
                noon,
            ]
        ),
    }


def untagged(filled=True):
    def values():
        if not filled:
            return {"losses": deque(maxlen=3), "files": deque(), "best": Best(0, 0), "level": Level.LOW}
        return {
            "losses": deque([1.0, 2.0], 3),
            "files": deque(["a.tar"]),
            "best": Best(0.5, 3),
            "level": Level.HIGH,
        }

    return {"loader": Holder(values()), **values()}
