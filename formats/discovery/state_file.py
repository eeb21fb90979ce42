"""The `checkpoint` state file, in which a training directory names its saves."""

import json
import os
import posixpath
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf import text_format

from formats import storage
from formats.codecs.wrong_files import HEAD_BYTES, explain_impostor
from formats.errors import CorruptCheckpointError, printable
from formats.limits import MAX_STATE_BYTES
from formats.protos.bundle import CheckpointState
from formats.protos.schema import Message

STATE_FILE = "checkpoint"
STEP_NAME = re.compile(r"([^/\\\0]+?)-([0-9]{1,19})(-\?{5}-of-[0-9]{5})?")  # V1 shards add a pattern

# Deltas are listed in comments, so that TensorFlow and earlier releases see only the whole saves.
_DELTA_COMMENT = "# savedmodel delta, version 1: "
# Any spacing counts: if an editor changed it, a line that was passed over would restore an older step.
_DELTA_LINE = re.compile(rb"[^\w#]*#[^\w#]*savedmodel\W+delta,\W+version\W+1:(.*)")


class DeltaStep(NamedTuple):
    """A save that is a delta over the one before it. Both lie beside the state file."""

    name: str
    base: str
    timestamp: float

    def encode(self) -> str:
        return f"{_DELTA_COMMENT}{json.dumps(self)}\n"


def parse_deltas(path: str, data: bytes) -> dict[str, DeltaStep]:
    """By the name of the base."""
    try:
        lines = filter(None, map(_DELTA_LINE.match, data.splitlines()))
        steps = [DeltaStep(*json.loads(line[1])) for line in lines]
        if all(STEP_NAME.fullmatch(each.name) and isinstance(each.timestamp, float) for each in steps):
            return {each.base: each for each in steps}
    except (ValueError, TypeError, RecursionError):
        pass
    raise CorruptCheckpointError(
        "the state file lists a delta wrongly. Repair it, or give a checkpoint's prefix.", path=path
    )


def take_chain(deltas: dict[str, DeltaStep], name: str) -> Iterator[DeltaStep]:
    """Removes and yields the deltas that follow a save, in order."""
    while step := deltas.pop(name, None):
        yield step
        name = step.name


def read_latest(path: str) -> tuple[Message, bytes]:
    """The state, and the recorded path of the latest save, which may be a delta."""
    data = storage.read_file(path, MAX_STATE_BYTES)
    state = parse_state(path, data)
    chain = list(take_chain(parse_deltas(path, data), base_name(state.model_checkpoint_path)))
    return state, os.fsencode(chain[-1].name) if chain else state.model_checkpoint_path


def parse_state(path: str, data: bytes) -> Message:
    if error := explain_impostor(path, data[:HEAD_BYTES]):
        raise error
    try:
        state = text_format.Parse(data.decode("utf-8-sig"), CheckpointState(), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        problem = f"the state file cannot be parsed as UTF-8 text ({str(error)[:200]})"
    else:
        if state.model_checkpoint_path and b"\0" not in state.model_checkpoint_path:
            return state
        problem = "the state file has no valid model_checkpoint_path"
    raise CorruptCheckpointError(f"{problem}. Repair it, or give a checkpoint's prefix.", path=path)


def base_name(recorded: bytes) -> str:
    return os.fsdecode(recorded).replace("\\", "/").rpartition("/")[2]


def contradicts_itself(state: Message) -> bool:
    """Whether its first line differs from the end of its list. Every writer makes them name one save."""
    listed = state.all_model_checkpoint_paths
    return bool(listed) and base_name(listed[-1]) != base_name(state.model_checkpoint_path)


def warn_of_contradiction(path: str, state: Message, chosen: bytes) -> None:
    named, last, used = (
        repr(base_name(each)[:200])
        for each in (state.model_checkpoint_path, state.all_model_checkpoint_paths[-1], chosen)
    )
    warnings.warn(
        f"{printable(path)}: the state file contradicts itself: its first line names {named}, but its list "
        f"ends with {last}. Using {used}. For another save, give its step or its prefix.",
        RuntimeWarning,
        stacklevel=1,
    )


def places(directory: str, recorded: bytes) -> Iterator[str]:
    """Where a recorded prefix may be now, the likeliest first.

    What lies beside the state file comes before an absolute path, which goes stale when a directory is
    moved, and leads to the wrong save when it is copied.
    """
    path = os.fsdecode(recorded)
    parts = [part for part in path.replace("\\", "/").split("/") if part][-8:]
    is_inside = storage.is_inside(path)
    if is_inside:
        yield storage.join(directory, path)
    for first in range(len(parts)):
        if ".." not in parts[first:]:
            yield storage.join(directory, *parts[first:])
    # A file in a bucket never leads to the local disk, nor a local file to the network.
    if not is_inside and not storage.is_url(path) and not storage.is_url(directory):
        yield posixpath.join(directory, path)
    elif storage.is_url(path) and storage.is_url(directory):
        yield path
