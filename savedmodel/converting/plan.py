"""What a conversion takes from its sources, and a stream of those arrays."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from formats import Checkpoint, TensorInfo
from formats.dtypes import Array
from formats.errors import MismatchError, TensorNotFoundError, bulleted, nearest
from formats.interface import OBJECT_GRAPH_KEY, OPAQUE_TYPES, find_scales, read_object_graph, scales_in
from savedmodel.converting.choice import Choice

if TYPE_CHECKING:
    from restore.interface import Options, Selection


class Input(NamedTuple):
    checkpoint: Checkpoint
    name: str | None = None  # for its only tensor


class Transfer(NamedTuple):
    checkpoint: Checkpoint
    name: str  # which a choice sees
    stored: TensorInfo
    result: TensorInfo  # renamed and cast
    value: Array | None = None  # to write in place of the stored one


class ConversionPlan(NamedTuple):
    entries: list[Transfer]
    left_out: set[str]  # by the names that they would have had
    drops_object_graph: bool
    scales: dict[str, tuple[str, ...]]  # by the codes that need them; chosen or not


def make_plan(
    inputs: Sequence[Input], choice: Choice, *, to_bundle: bool = False, to_memory: bool = False
) -> ConversionPlan:
    """The object graph lists a bundle's keys, so it is written only to a bundle that has those keys."""
    offered = [(each, info, each.name or info.name) for each in inputs for info in _in_file_order(each)]
    names = list(dict.fromkeys(name for _, _, name in offered))
    chosen = set(choice.select(names))
    # A named array replaces the stored tensor of that name, if that is excluded.
    stored_names = {name for each, _, name in offered if not each.name}
    for name in (each.name for each in inputs if each.name):
        if name not in chosen and name not in stored_names:
            raise TensorNotFoundError(
                f"only= or exclude= leaves out the array {name!r}, "
                f"and no stored tensor has that name for it to replace{nearest(name, stored_names)}."
            )
    entries = [
        Transfer(each.checkpoint, name, info, choice.result_info(info, name))
        for each, info, name in offered
        if name in chosen or each.name
    ]
    if offered and not entries:
        raise TensorNotFoundError("only= and exclude= leave no tensor.")
    keeps_keys = (
        to_bundle
        and [each.checkpoint.format for each in inputs if not each.name] in (["bundle"], ["delta"])
        and all(each.name == each.result.name for each in entries)
    )
    kept = [each for each in entries if to_memory or keeps_keys or each.stored.name != OBJECT_GRAPH_KEY]
    if keeps_keys and (gone := stored_names.difference(each.name for each in kept)):
        kept = [_pruned_graph(each, gone) if each.name == OBJECT_GRAPH_KEY else each for each in kept]
    _check_collisions(kept)
    left_out = {choice.rename(name) for name in names if name not in chosen}
    if len(inputs) == 1:
        scales = scales_in(inputs[0].checkpoint.index)
    else:  # codes and their scales may lie in different sources
        scales = find_scales((name, x.stored_type, x.shape) for _, x, name in offered if not x.quantization)
    return ConversionPlan(kept, left_out, len(kept) < len(entries), scales)


def _pruned_graph(entry: Transfer, gone: Set[str]) -> Transfer:
    """Without a graph, TensorFlow would restore none of the keys that are left, and raise no error."""
    from formats.protos.saved_model import TrackableObjectGraph

    # The nodes alone: our note, which follows them, describes the whole.
    graph = TrackableObjectGraph(nodes=read_object_graph(entry.checkpoint, verify=True)[0])
    for node in graph.nodes:
        for attribute in list(node.attributes):
            if not gone.isdisjoint([attribute.checkpoint_key, f"{attribute.checkpoint_key}-keys"]):
                node.attributes.remove(attribute)
    return entry._replace(value=np.array(graph.SerializeToString(), object))


def _in_file_order(source: Input) -> list[TensorInfo]:
    index = source.checkpoint.index
    # A bundle lists its tensors by name, but stores them in the order in which they were saved.
    rows = np.lexsort((index.offsets, index.file_ids)).tolist() if index.format == "bundle" else None
    return [index.info(row) for row in rows or range(len(index.names))]


def _check_collisions(entries: Sequence[Transfer]) -> None:
    counts = Counter(each.result.name for each in entries)
    clashes = [
        f"{each.result.name!r}, from {each.stored.name!r} in {each.checkpoint.path}"
        for each in entries
        if counts[each.result.name] > 1
    ]
    if clashes:
        raise MismatchError(
            f"several tensors would get one name. Use rename= or exclude=.{bulleted(sorted(clashes))}"
        )


def read_arrays(
    entries: Sequence[Transfer], choice: Choice, options: "Options"
) -> Generator[Array, None, None]:
    """The arrays in order. The engine reads ahead while the caller uses one. Closing it stops the reads."""
    from restore.interface import streaming

    for checkpoint, group in itertools.groupby(entries, lambda each: each.checkpoint):
        listed = list(group)
        selection = select([each.stored for each in listed if each.value is None], choice)
        open_reader = functools.partial(
            streaming.BatchReader, checkpoint, selection, options, in_file_order=False
        )
        with streaming.TensorStream(open_reader) as tensors:
            for entry in listed:
                if entry.value is not None:
                    yield entry.value
                elif entry.stored.stored_type in OPAQUE_TYPES:
                    yield checkpoint.read_stored(entry.stored.name, verify=options.verify)
                else:
                    yield next(tensors)[1]


def select(infos: Sequence[TensorInfo], choice: Choice) -> "Selection":
    """The choice, for the engine. `losses` has already judged a cast of quantized codes."""
    from restore.interface import Selection

    names = [each.name for each in infos if each.stored_type not in OPAQUE_TYPES]
    return Selection(names=names, dtype=choice.dtype, truncate=choice.truncate, may_cast_codes=True)


def with_progress(
    entries: Sequence[Transfer], arrays: Iterator[Array], show: Callable[[int], None]
) -> Iterator[Array]:
    """`show` gets the number of bytes so far."""
    for done in itertools.accumulate(each.result.nbytes for each in entries):
        show(done)
        yield next(arrays)
