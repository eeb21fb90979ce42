"""The corpus of real model files, which lies beside the checkout and is read in place.

Tests reach it only through these functions, each of which skips the test where there is no corpus.
"""

import hashlib
import json
import os
from pathlib import Path

import pytest

_ROOT = Path(os.environ.get("SAVEDMODEL_CORPUS") or Path(__file__).parents[2] / "shared" / "corpus")
_ANSWERS = json.loads((_ROOT / "expected.json").read_text()) if (_ROOT / "expected.json").exists() else {}
ABSENT = "there is no corpus; set SAVEDMODEL_CORPUS"


def names(*kinds):
    """Case names to parametrize over: all, or those of the given kinds."""
    found = [name for name, case in _ANSWERS.items() if not kinds or case["kind"] in kinds]
    return found if _ANSWERS else [pytest.param(None, marks=pytest.mark.skip(reason=ABSENT))]


def answers(name):
    """What `expected.json` records of a case."""
    if not _ANSWERS:
        pytest.skip(ABSENT)
    return _ANSWERS[name]


def path(name):
    """What to open for a case."""
    return _ROOT / answers(name)["path"]


def describe(array):
    """An array in the form of `expected.json`."""
    if array.dtype == object:
        data = b"".join(len(item).to_bytes(8, "little") + item for item in array.ravel())
    else:
        data = array.tobytes()
    dtype = "string" if array.dtype == object else array.dtype.name
    return {"dtype": dtype, "shape": list(array.shape), "sha256": hashlib.sha256(data).hexdigest()}
