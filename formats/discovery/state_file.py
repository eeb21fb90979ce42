"""The `checkpoint` state file, in which a training directory names its saves.

It is TensorFlow's text message, followed by *notes*: comments that TensorFlow passes over, and drops when it
rewrites the file. Paths and the manager both read it through this module. docs/paths.md has the format.
"""

import itertools
import json
import os
import posixpath
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from formats import storage
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.codecs.delta import manifest
from formats.codecs.wrong_files import HEAD_BYTES, explain_impostor
from formats.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, bulleted
from formats.limits import MAX_STATE_BYTES

if TYPE_CHECKING:  # protobuf is slow to import, and most paths have no state file
    from formats.protos.schema import Message

STATE_FILE = "checkpoint"
JOURNAL_FILE = ".checkpoint.journal"
STEP_NAME = re.compile(r"([^/\\\0]+?)-([0-9]{1,19})(-\?{5}-of-[0-9]{5})?")  # V1 shards add a pattern

# Any spacing counts, since an editor may have changed it.
_NOTE = re.compile(rb"[^\w#]*#[^\w#]*savedmodel\W+(\w+),\W+version\W+(\d+):(.*)")


class DeltaStep(NamedTuple):
    """A save that is a delta over the one before it. Both lie beside the state file."""

    name: str
    base: str
    timestamp: float


class Milestones(NamedTuple):
    """The steps that a run keeps however old they are: every `every`th, and the best by a metric."""

    every: int | None = None
    metric: str | None = None
    mode: str | None = None  # "min" or "max"


class CheckedState(NamedTuple):
    """A state file that has passed its checksum, if it has one, and agrees with itself."""

    path: str
    data: bytes
    message: "Message"
    deltas: dict[str, list[DeltaStep]]  # the chain over each whole save, by that one's name
    metrics: dict[str, dict[str, float]]  # by the save's name
    milestones: Milestones
    highest: int | None  # the highest step in the directory when we wrote the file; None if we did not

    @property
    def latest(self) -> bytes:
        """The recorded path of the latest save, which may be a delta."""
        chain = self.deltas[base_name(self.message.model_checkpoint_path)]
        return os.fsencode(chain[-1].name) if chain else bytes(self.message.model_checkpoint_path)


def quote(recorded: bytes) -> str:
    from google.protobuf.text_encoding import CEscape

    return f'"{CEscape(recorded, as_utf8=False)}"'


def time_line(timestamp: float) -> str:
    return f"all_model_checkpoint_timestamps: {timestamp!r}\n"


def note(kind: str, value: Any) -> str:
    return f"# savedmodel {kind}, version 1: {json.dumps(value)}\n"


def metrics_note(name: str, metrics: dict[str, float]) -> str:
    """It has a checksum of its own, so that it outlives damage to the rest of the file."""
    return note("metrics", [name, metrics, zlib.crc32(json.dumps([name, metrics]).encode())])


def encode(quoted_paths: list[str], time_lines: str, preserved: float, notes: str, highest: int) -> bytes:
    """The file's text. The last of the paths is the latest whole save."""
    fields = _fields([quoted_paths[-1], *quoted_paths], time_lines, preserved)
    return f"{fields}{note('checksum', _checksum(fields + notes, highest))}{notes}".encode()


def _fields(quoted_paths: Iterable[str], time_lines: str, preserved: float) -> str:
    paths = "\nall_model_checkpoint_paths: ".join(quoted_paths)
    return f"model_checkpoint_path: {paths}\n{time_lines}last_preserved_timestamp: {preserved!r}\n"


def _checksum(text: str, highest: int) -> list[int]:
    return [highest, zlib.crc32(f"{text}{highest}".encode())]


def just_written(path: str, data: bytes, latest: str, highest: int) -> CheckedState:
    """Only what `check_directory` needs, for a writer that knows the rest. Parsing a long file is slow."""
    from formats.protos.bundle import CheckpointState

    message = CheckpointState(model_checkpoint_path=os.fsencode(latest))
    return CheckedState(path, data, message, {latest: []}, {}, Milestones(), highest)


def read(path: str) -> CheckedState:
    return parse(path, storage.read_file(path, MAX_STATE_BYTES))


def parse(path: str, data: bytes) -> CheckedState:
    from google.protobuf import text_format

    from formats.protos.bundle import CheckpointState

    if error := explain_impostor(path, data[:HEAD_BYTES]):
        raise refusal(path, error.message.rstrip("."), type(error))
    try:
        message = text_format.Parse(data.decode("utf-8-sig"), CheckpointState(), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise refusal(path, f"the state file cannot be parsed as UTF-8 text ({str(error)[:200]})") from None
    named, listed = message.model_checkpoint_path, list(message.all_model_checkpoint_paths)
    if not named or any(b"\0" in each for each in (named, *listed)):
        raise refusal(path, "the state file has no valid model_checkpoint_path")
    if listed and base_name(listed[-1]) != base_name(named):  # every writer makes them name one save
        raise refusal(
            path,
            f"the state file contradicts itself: its first line names {base_name(named)[:200]!r}, "
            f"but its list ends with {base_name(listed[-1])[:200]!r}",
        )
    try:
        deltas, metrics, milestones, highest = _parse_notes(path, data, message)
    except (ValueError, TypeError, RecursionError):
        problem = "a `# savedmodel` line of the state file is damaged, or is from a later release"
        raise refusal(path, problem) from None
    chains = _chains(path, map(base_name, [*listed, named]), deltas)
    return CheckedState(path, data, message, chains, metrics, milestones, highest)


def _parse_notes(
    path: str, data: bytes, message: "Message"
) -> tuple[list[DeltaStep], dict[str, dict[str, float]], Milestones, int | None]:
    deltas, milestones, checksum, lines = [], Milestones(), None, []
    for line in filter(None, map(_NOTE.match, data.splitlines())):
        kind, value = line[1].decode(), json.loads(line[3])
        match kind, line[2], value:
            case "checksum", b"1", [int(), int()]:
                checksum = value
                continue
            case "delta", b"1", [str(name), str(), float()] if STEP_NAME.fullmatch(name):
                deltas.append(DeltaStep(*value))
            case "milestones", b"1", [int() | None, str() | None, "min" | "max" | None]:
                milestones = Milestones(*value)
            case "metrics", b"1", _ if intact_metrics(line[0]):
                pass
            case _:
                raise ValueError
        lines.append(note(kind, value))
    if checksum:  # of the text as we would write it, so that spacing and other comments do not count
        paths = map(quote, [message.model_checkpoint_path, *message.all_model_checkpoint_paths])
        times = "".join(map(time_line, message.all_model_checkpoint_timestamps))
        text = _fields(paths, times, message.last_preserved_timestamp) + "".join(lines)
        if checksum != _checksum(text, checksum[0]):
            raise refusal(path, "the state file fails its checksum: it is damaged, or was edited")
    return deltas, intact_metrics(data), milestones, checksum[0] if checksum else None


def intact_metrics(data: bytes) -> dict[str, dict[str, float]]:
    """The metrics that pass their own checksums, by the save's name, whatever else is damaged."""
    found = {}
    for line in filter(None, map(_NOTE.match, data.splitlines())):
        try:
            name, metrics, _ = value = json.loads(line[3])
            if line[1] == b"metrics" and note("metrics", value) == metrics_note(name, metrics):
                found[name] = {key: float(number) for key, number in metrics.items()}
        except (ValueError, TypeError, AttributeError, RecursionError):
            continue
    return found


def _chains(path: str, whole: Iterable[str], deltas: list[DeltaStep]) -> dict[str, list[DeltaStep]]:
    chains: dict[str, list[DeltaStep]] = {name: [] for name in whole}
    by_base = {each.base: each for each in deltas}
    for name, chain in chains.items():
        while step := by_base.pop(chain[-1].name if chain else name, None):
            chain.append(step)
    if len({each.name for each in itertools.chain(*chains.values())} - chains.keys()) != len(deltas):
        raise refusal(path, "the state file contradicts itself: its deltas do not follow its saves")
    return chains


def check_directory(state: CheckedState, file_names: Collection[str]) -> None:
    """Raise if the directory has a later step than the state file knows, or no file of its latest.

    A save that is only incomplete is no fault of the state file. Nor is what a running save changes.
    """
    directory, latest = storage.split(state.path)[0], base_name(state.latest)
    start = re.compile(re.escape(latest.partition("-?")[0]) + r"($|\.|-\d{5}-of-)")
    if not any(map(start.match, file_names)):
        is_elsewhere = any(map(save_exists, places(directory, state.latest))) or "?" in latest
        if not is_elsewhere and read(state.path).data == state.data:
            raise missing_save(state)
    for name in _later_steps(state, file_names):
        # In this order: a save removes its journal only after it has rewritten the state file or cleared up.
        if storage.stat(storage.join(directory, JOURNAL_FILE)) or read(state.path).data != state.data:
            return
        if storage.stat(storage.join(directory, name)):
            problem = f"the state file ends with {latest!r}, but its directory also has the later {name!r}"
            raise refusal(state.path, problem)


def _later_steps(state: CheckedState, file_names: Collection[str]) -> list[str]:
    directory, latest = storage.split(state.path)[0], base_name(state.latest)
    if not (step := STEP_NAME.fullmatch(latest)):
        return []
    found = step_files(step[1], file_names)
    if state.highest is not None:
        return [name for name, number in found if int(number) > state.highest]
    # TensorFlow's own file may name any save, but if it was ours before, it has lost its deltas.
    if {latest + INDEX_SUFFIX, latest + manifest.DELTA_SUFFIX} <= set(file_names):
        return []  # TensorFlow has saved in a delta's place, and so has left that chain behind
    listed = {each.name + manifest.DELTA_SUFFIX for each in itertools.chain(*state.deltas.values())}
    unlisted = [name for name, _ in found if name.endswith(manifest.DELTA_SUFFIX) and name not in listed]
    return [name for name in unlisted if manifest.peek_base(storage.join(directory, name)) == latest]


def step_files(stem: str, file_names: Iterable[str]) -> list[tuple[str, str]]:
    """The name and the step's digits, for each file that commits a step with this stem."""
    suffixes = "|".join(map(re.escape, (INDEX_SUFFIX, manifest.DELTA_SUFFIX)))
    return re.findall(
        rf"/({re.escape(stem)}-([0-9]{{1,19}})(?:{suffixes}))(?=/)", f"/{'/'.join(file_names)}/"
    )


def saves_among(file_names: Iterable[str]) -> list[str]:
    """The bundles and deltas, by their prefixes, with steps in the order of their numbers."""
    found = {
        os.path.splitext(name)[0]
        for name in file_names
        if name.endswith((INDEX_SUFFIX, manifest.DELTA_SUFFIX))
    }
    return sorted((name for name in found if name[0] != "."), key=lambda name: (step_number(name) or 0, name))


def missing_save(state: CheckedState) -> CheckpointError:
    problem = f"the state file names {os.fsdecode(state.latest)[:500]!r}, which is missing"
    return refusal(state.path, problem, CheckpointNotFoundError)


def refusal(path: str, problem: str, kind: type[CheckpointError] = CorruptCheckpointError) -> CheckpointError:
    """The error for a state file that cannot say which save is the latest."""
    saves = saves_among(storage.list_names(storage.split(path)[0]))
    return kind(
        f"{problem}. Choose a save: give its own path, or pass its step= to a manager's restore or load. "
        "That manager's next save then mends the state file."
        + (f" The last saves by number:{bulleted(saves[-20:])}" if saves else ""),
        path=path,
    )


def base_name(recorded: bytes) -> str:
    return os.fsdecode(recorded).replace("\\", "/").rpartition("/")[2]


def step_number(name: str) -> int | None:
    return int(match[2]) if (match := STEP_NAME.fullmatch(name)) else None


def save_exists(prefix: str) -> bool:
    if not storage.split(prefix)[1]:  # with a suffix, the top of a bucket would name another bucket
        return False
    found = (
        storage.stat(prefix + INDEX_SUFFIX)
        or storage.stat(prefix + manifest.DELTA_SUFFIX)
        or storage.stat(prefix)
    )
    return found is not None and not found.is_directory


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
