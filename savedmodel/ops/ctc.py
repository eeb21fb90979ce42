"""CTC decoding, which turns a speech or handwriting model's scores for each step into labels."""

import heapq
import itertools
import math
from collections import defaultdict
from typing import NamedTuple, TypeAlias

import numpy as np

from savedmodel.ops.common import INT64, Value, by_part, check_indices
from savedmodel.ops.op import Kernel, row
from savedmodel.ops.rows import from_rows

_Labels: TypeAlias = tuple[int, ...]
_DECODED = ("decoded_indices", "decoded_values", "decoded_shape")


def _greedy(*, merge_repeated: bool = False, blank_index: int = -1) -> Kernel:
    def run(logits: Value, lengths: Value) -> Value:
        step_count, _, class_count = logits.shape
        check_indices(lengths, step_count + 1, "sequence length")
        blank, rows = range(class_count)[blank_index], []
        for labels, length in zip(logits.argmax(2).T, lengths.tolist(), strict=True):
            kept = (labels != blank) & ((np.diff(labels, prepend=-1) != 0) | (not merge_repeated))
            rows.append(labels[:length][kept[:length]].tolist())
        costs = -logits.max(2).sum(0, where=np.arange(step_count)[:, None] < lengths)
        return *from_rows(rows, INT64), costs[:, None]

    return run


class _Beam(NamedTuple):
    """The log probabilities of a row of labels: in all, and by whether the last step was a blank."""

    total: float
    after_blank: float
    after_label: float

    def before(self, label: int, labels: _Labels) -> float:
        """What `label` can follow. Only a blank lets a label repeat."""
        return self.after_blank if labels[-1:] == (label,) else self.total


def _continued(beams: dict[_Labels, _Beam], labels: _Labels, scores: Value) -> _Beam:
    """A beam after a step that leaves its labels as they are, or that makes them from a shorter beam's."""
    beam, after_label = beams[labels], -math.inf
    if labels:
        shorter, last = labels[:-1], labels[-1]
        joining = beams[shorter].before(last, shorter) if shorter in beams else -math.inf
        after_label = np.logaddexp(beam.after_label, joining) + scores[last]
    after_blank = beam.total + scores[-1]
    return _Beam(np.logaddexp(after_blank, after_label), after_blank, after_label)


def _step(beams: dict[_Labels, _Beam], scores: Value, width: int) -> dict[_Labels, _Beam]:
    """The best beams after one more step. Both dicts have the best first, and the last score is the blank's.

    As in TensorFlow, a beam grows no further if it has lost its place by its shorter beam's turn.
    """
    kept = {labels: _continued(beams, labels, scores) for labels in beams}
    ranking = sorted((beam.total, labels) for labels, beam in kept.items())  # a heap, with the worst first
    endings, lost = defaultdict(list), set()
    for labels in filter(None, beams):
        endings[labels[:-1]].append(labels[-1])

    def least() -> float:
        return ranking[0][0] if len(ranking) == width else -math.inf

    for labels, beam in beams.items():
        if labels in lost or not beam.total > least():
            continue
        promising = np.flatnonzero(beam.total + scores[:-1] > least()).tolist()
        for label in sorted({*promising, *endings[labels]}):
            longer, total = (*labels, label), beam.before(label, labels) + scores[label]
            if longer in kept:
                continue
            if not total > least():
                lost.add(longer)
                continue
            if len(ranking) == width:
                del kept[heapq.heappop(ranking)[1]]
            heapq.heappush(ranking, (total, longer))
            kept[longer] = _Beam(total, -math.inf, total)
    return {labels: kept[labels] for _, labels in sorted(ranking, reverse=True)}


def _beam_search(*, beam_width: int, top_paths: int, merge_repeated: bool = True) -> Kernel:
    def search(steps: Value) -> list[tuple[_Labels, float]]:
        beams: dict[_Labels, _Beam] = {(): _Beam(0, 0, -math.inf)}
        for scores in steps - np.logaddexp.reduce(steps, 1, keepdims=True):
            beams = _step(beams, scores, beam_width)
        if len(beams) < top_paths:
            raise ValueError(f"{top_paths} paths are wanted, but the search found {len(beams)}")
        return [
            (tuple(label for label, _ in itertools.groupby(labels)) if merge_repeated else labels, beam.total)
            for labels, beam in itertools.islice(beams.items(), top_paths)
        ]

    def run(logits: Value, lengths: Value) -> Value:
        check_indices(lengths, len(logits) + 1, "sequence length")
        sequences = zip(logits.astype(np.float64).transpose(1, 0, 2), lengths.tolist(), strict=True)
        found = [search(steps[:length]) for steps, length in sequences]
        paths = [from_rows([each[rank][0] for each in found], INT64) for rank in range(top_paths)]
        totals = np.array([[total for _, total in each] for each in found], logits.dtype)
        return *by_part(paths), totals.reshape(len(found), top_paths)

    return run


OPS = {
    "CTCBeamSearchDecoder": row(
        _beam_search, lambda given: dict.fromkeys(_DECODED, given["top_paths"]) | {"log_probability": 1}
    ),
    "CTCGreedyDecoder": row(_greedy, " ".join([*_DECODED, "log_probability"])),
}
