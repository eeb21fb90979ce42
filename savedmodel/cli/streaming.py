"""What `save`, `diff` and `restore` take from their sources, and a stream of its arrays."""

import contextlib
import dataclasses
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import formats
from formats import Checkpoint, TensorInfo, storage
from formats.codecs.bundle.names import OBJECT_GRAPH_KEY
from formats.dtypes import Array
from formats.errors import MismatchError, TensorNotFoundError, bulleted, nearest
from formats.layout.index import OPAQUE_TYPES
from savedmodel.cli.choosing import Choice

if TYPE_CHECKING:
    from restore import Tensors
    from restore.interface import Options

BATCH_BYTES = 16 << 20  # small tensors are restored together, so that they share reads
AHEAD_BYTES = 48 << 20  # what may be in memory besides the largest tensor
_TENSOR_OVERHEAD_BYTES = 1024


class Input(NamedTuple):
    checkpoint: Checkpoint
    name: str | None = None  # for its only tensor


class Entry(NamedTuple):
    checkpoint: Checkpoint
    name: str  # which --only, --exclude and the renaming options see
    stored: TensorInfo
    result: TensorInfo  # renamed and cast


class Plan(NamedTuple):
    entries: list[Entry]
    left_out: set[str]  # by the names that they would have had
    drops_object_graph: bool


def open_input(argument: str, choice: Choice, verify: bool, cleanup: contextlib.ExitStack) -> Input:
    """A checkpoint, or `NAME=file.npy`. A path that exists is a path, though it has an equals sign."""
    name, equals, path = argument.partition("=")
    if not (name and equals and path.lower().endswith(".npy")) or storage.stat(storage.normalize(argument)):
        return Input(choice.view(cleanup.enter_context(formats.open(argument)), verify=verify))
    return open_array(name, path, cleanup)


def open_array(name: str, path: str, cleanup: contextlib.ExitStack) -> Input:
    checkpoint = cleanup.enter_context(formats.open(path))
    if len(checkpoint.tensors) != 1:
        raise MismatchError(f"it must hold one array to be given the name {name!r}.", path=path)
    return Input(checkpoint, name)


def make_plan(inputs: Sequence[Input], choice: Choice, *, to_bundle: bool) -> Plan:
    """The object graph lists a bundle's names, so it stays only where all of them do."""
    offered = [(each, info, each.name or info.name) for each in inputs for info in _in_file_order(each)]
    names = list(dict.fromkeys(name for _, _, name in offered))
    chosen = set(choice.select(names))
    # `NAME=file.npy --exclude NAME` replaces one tensor of a checkpoint.
    stored_names = {name for each, _, name in offered if not each.name}
    for name in (each.name for each in inputs if each.name):
        if name not in chosen and name not in stored_names:
            raise TensorNotFoundError(
                f"--only or --exclude leaves out the array {name!r}, "
                f"and no stored tensor has that name for it to replace{nearest(name, stored_names)}."
            )
    entries = [
        Entry(each.checkpoint, name, info, choice.result_info(info, name))
        for each, info, name in offered
        if name in chosen or each.name
    ]
    if offered and not entries:
        raise TensorNotFoundError("--only and --exclude leave no tensor.")
    is_copy = (
        len(inputs) == 1
        and inputs[0].checkpoint.format in ("bundle", "delta")
        and len(entries) == len(offered)
    )
    if not (to_bundle and is_copy and all(each.stored.name == each.result.name for each in entries)):
        kept = [each for each in entries if each.stored.name != OBJECT_GRAPH_KEY]
    else:
        kept = entries
    _check_collisions(kept)
    left_out = {choice.rename(name) for name in names if name not in chosen}
    return Plan(kept, left_out, len(kept) < len(entries))


def _in_file_order(source: Input) -> list[TensorInfo]:
    index = source.checkpoint.index
    # A bundle lists its tensors by name, but stores them in the order in which they were saved.
    rows = np.lexsort((index.offsets, index.file_ids)).tolist() if index.format == "bundle" else None
    return [index.info(row) for row in rows or range(len(index.names))]


def _check_collisions(entries: Sequence[Entry]) -> None:
    counts = Counter(each.result.name for each in entries)
    clashes = [
        f"{each.result.name!r}, from {each.stored.name!r} in {each.checkpoint.path}"
        for each in entries
        if counts[each.result.name] > 1
    ]
    if clashes:
        raise MismatchError(
            f"several tensors would get one name. Use --rename or --exclude.{bulleted(sorted(clashes))}"
        )


class _Batch(NamedTuple):
    entries: list[Entry]
    nbytes: int


def _batches(entries: Sequence[Entry]) -> Iterator[_Batch]:
    batch: list[Entry] = []
    total = 0
    for entry in entries:
        nbytes = entry.result.nbytes + _TENSOR_OVERHEAD_BYTES
        if batch and (total + nbytes > BATCH_BYTES or entry.checkpoint is not batch[0].checkpoint):
            yield _Batch(batch, total)
            batch, total = [], 0
        batch.append(entry)
        total += nbytes
    if batch:
        yield _Batch(batch, total)


def stream(entries: Sequence[Entry], choice: Choice, options: "Options") -> Generator[Array, None, None]:
    """The arrays in order. The engine reads ahead while the caller uses one. Closing it stops the reads."""
    waiting = deque(_batches(entries))
    room = max((batch.nbytes for batch in waiting), default=0) + AHEAD_BYTES
    started: deque[tuple[_Batch, Tensors]] = deque()
    sources: dict[Checkpoint, Checkpoint] = {}
    try:
        while waiting or started:
            while waiting and waiting[0].nbytes <= room:
                room -= waiting[0].nbytes
                started.append((waiting[0], _start(waiting.popleft().entries, choice, options, sources)))
            yield from _arrays(started[0][0].entries, started[0][1], options)
            room += started.popleft()[0].nbytes
    finally:
        for _, tensors in started:
            tensors.cancel()
            tensors.exception()  # only the first failure is told


def _start(
    entries: Sequence[Entry], choice: Choice, options: "Options", sources: dict[Checkpoint, Checkpoint]
) -> "Tensors":
    from restore.interface import Restore, Selection

    checkpoint = entries[0].checkpoint
    source = sources.get(checkpoint, checkpoint)
    if source.index.guards:  # a checksum of the whole file, which the first batch checks for them all
        unguarded = dataclasses.replace(source.index, guards=())
        sources[checkpoint] = Checkpoint(unguarded, contextlib.ExitStack())
    names = [each.stored.name for each in entries if each.stored.stored_type not in OPAQUE_TYPES]
    selection = Selection(names=names, dtype=choice.dtype, truncate=choice.truncate)
    return Restore(source, selection, options).start()


def _arrays(entries: Sequence[Entry], tensors: "Tensors", options: "Options") -> Iterator[Array]:
    arrays = tensors.result()
    for checkpoint, _, stored, _ in entries:
        if stored.stored_type in OPAQUE_TYPES:
            yield checkpoint.read_stored(stored.name, verify=options.verify)
        else:
            yield arrays[stored.name]
