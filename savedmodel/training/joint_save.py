"""One rank's side of a save from many.

All ranks offer their trees. Rank 0 merges those, locks the directory and hands out tasks. All write their own
data files, and rank 0 commits the index.
"""

import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from formats import TensorInfo
from formats.dtypes import Array, DType, Shape
from formats.errors import MismatchError, UnsupportedError
from formats.interface import OBJECT_GRAPH_KEY, Box, StepDirectory, describe, parts
from savedmodel.training.flattening import Flat, Portion
from savedmodel.training.merging import Merge, Offer, digests_of, make_offer
from savedmodel.training.ranks import Meeting
from savedmodel.training.snapshots import StateSnapshot

_Task = tuple[str, int, Box | None]  # a key, a node of the rank's own tree, and a box of its tensor


class _Whole(NamedTuple):
    dtype: DType
    shape: Shape


class _Entry(NamedTuple):
    directory: str
    metrics: Mapping[str, float]
    offer: Offer | None  # None for a module on its own
    variables: Hashable  # a digest of our own modules


def save_jointly(
    meeting: Meeting,
    steps: StepDirectory,
    snapshot: StateSnapshot,
    step: int,
    overwrite: bool,
    metrics: Mapping[str, float],
) -> str:
    with meeting.attending():
        flat = snapshot.flat
        portions = _portions(flat) if flat else {}
        offer = make_offer(flat, portions) if flat else None
        entries = meeting.gather(_Entry(steps.path, metrics, offer, _digest_variables(snapshot)))
        if not meeting.is_leader:
            given: tuple[parts.Ticket, list[_Task]] = meeting.scatter()
            ticket, tasks = given
            meeting.gather(_write(ticket, meeting.job.rank, portions, tasks))
            return meeting.broadcast("")
        _check_alike(entries)
        all_tasks, infos, arrays = _plan(snapshot, [each.offer for each in entries if each.offer], step)
        all_tasks = all_tasks or [[] for _ in entries]

        def gather(ticket: parts.Ticket) -> list[parts.Part]:
            meeting.scatter([(ticket, tasks) for tasks in all_tasks])
            return meeting.gather(_write(ticket, 0, portions, all_tasks[0], infos, arrays))

        means = _means([each.metrics for each in entries])
        return meeting.broadcast(
            steps.save_parts(step, len(entries), gather, overwrite=overwrite, metrics=means)
        )


def _portions(flat: Flat) -> dict[int, Portion]:
    whole = {node: Portion(x.dtype, x.shape, None, {None: x}) for node, x in flat.arrays.items()}
    return whole | flat.portions


def _only_variables(snapshot: StateSnapshot) -> StateSnapshot:
    count = len(snapshot.outline.forms) if snapshot.outline else 0
    values = {node: value for node, value in snapshot.values.items() if node >= count}
    return snapshot._replace(values=values, outline=None)


def _digest_variables(snapshot: StateSnapshot) -> Hashable:
    if snapshot.flat and not snapshot.flat.with_variables:
        return None
    infos, arrays = _only_variables(snapshot).tensors(0)
    digests = zip(infos, digests_of(list(arrays)), strict=True)
    return tuple((info.name, info.shape, digest) for info, digest in digests if info.name != OBJECT_GRAPH_KEY)


def _check_alike(entries: Sequence[_Entry]) -> None:
    first = entries[0]
    for rank, each in enumerate(entries):
        if each.directory != first.directory:
            raise MismatchError(
                f"rank {rank} saves to {each.directory!r}, and all must save to one directory."
            )
        if each.variables != first.variables or bool(each.offer) != bool(first.offer):
            raise UnsupportedError(
                f"ranks 0 and {rank} differ in a savedmodel.Module or Variable. Keep what differs in arrays."
            )


def _plan(
    snapshot: StateSnapshot, offers: Sequence[Offer], step: int
) -> tuple[list[list[_Task]], list[TensorInfo], list[Array]]:
    """Each rank's tasks, and what rank 0 writes besides: the object graph, and our own modules."""
    if not snapshot.outline:
        infos, arrays = snapshot.tensors(step)
        return [], infos, list(arrays)
    merge, own, count = Merge(offers), _only_variables(snapshot), len(snapshot.outline.forms)
    if not (merge.leaves or own.values):
        raise MismatchError("the state holds no value to save, on any rank.")
    graph, shift = merge.graph, len(merge.outline.forms) - count
    graph.kinds += own.graph.kinds[count:]
    graph.children += [
        {x: child + shift for x, child in edges.items()} for edges in own.graph.children[count:]
    ]
    merged = own._replace(
        graph=graph,
        values={node + shift: value for node, value in own.values.items()},
        declared={node + shift: dtype for node, dtype in own.declared.items()},
        outline=merge.outline,
    )
    infos, arrays = merged.tensors(step, merge.leaves.values())
    keys = {node: graph.checkpoint_key(node) for node in merge.leaves.values()}
    return [[(keys[node], *rest) for node, *rest in tasks] for tasks in merge.tasks], infos, list(arrays)  # type: ignore[misc]


def _write(
    ticket: parts.Ticket,
    rank: int,
    portions: Mapping[int, Portion],
    tasks: Sequence[_Task],
    more_infos: Sequence[TensorInfo] = (),
    more_arrays: Sequence[Array] = (),
) -> parts.Part:
    arrays = [portions[node].arrays[box] for _, node, box in tasks]
    infos = [
        describe(key, array if box is None else _Whole(array.dtype, portions[node].shape))  # type: ignore[arg-type]
        for (key, node, box), array in zip(tasks, arrays, strict=True)
    ]
    boxes = [*(box for _, _, box in tasks), *[None] * len(more_infos)]
    return parts.write_part(ticket, rank, [*infos, *more_infos], [*arrays, *more_arrays], boxes)


def _means(metrics: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each over the ranks that give it. `statistics` is exact, so equal values stay as they are."""
    names = dict.fromkeys(name for each in metrics for name in each)
    return {name: statistics.mean(each[name] for each in metrics if name in each) for name in names}
