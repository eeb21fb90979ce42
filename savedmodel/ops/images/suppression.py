"""Non-max suppression: keeps the best-scoring boxes, and drops those that overlap a kept one."""

import numpy as np

from savedmodel.ops.common import FLOAT32, INT32, Value
from savedmodel.ops.op import Kernel, plain, row
from savedmodel.ops.shapes import pad

_BLOCK = 192  # candidates whose overlaps are found at once; most calls are done within the first block


def _overlaps(boxes: Value, scores: Value) -> Kernel:
    """A function from two lists of boxes' numbers to the intersection over union of each pair."""
    if scores.ndim != 1 or boxes.shape != (len(scores), 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")

    def sides(numbers: Value) -> Value:
        corners = boxes[numbers].astype(FLOAT32, copy=False).T
        (top, left), (bottom, right) = (
            np.minimum(corners[:2], corners[2:]),
            np.maximum(corners[:2], corners[2:]),
        )
        return np.array([top, left, bottom, right, (bottom - top) * (right - left)])

    def between(first: Value, second: Value) -> Value:
        a, b = sides(first)[:, :, None], sides(second)[:, None, :]
        height, width = (np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2])).clip(0)
        shared = height * width
        return np.where(shared > 0, shared / (a[4] + b[4] - shared), 0)

    return between


def _check(most: Value, threshold: Value) -> None:
    if most < 0 or not 0 <= threshold <= 1:
        raise ValueError(f"cannot keep {most} boxes with an overlap threshold of {threshold}")


def _suppress(overlaps: Kernel, scores: Value, most: Value, threshold: Value, least_score: Value) -> Value:
    (candidates,) = np.nonzero(scores > least_score)
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    kept: list[int] = []
    for start in range(0, len(candidates), _BLOCK):
        if len(kept) >= most:
            break
        block = candidates[start : start + _BLOCK]
        if kept:
            block = block[~(overlaps(block, kept) > threshold).any(1)]
        covers, dropped = (overlaps(block, block) > threshold).T, np.zeros(len(block), bool)
        for position, number in enumerate(block.tolist()):
            if not dropped[position]:
                kept.append(number)
                dropped |= covers[position]
    return np.array(kept[: int(most)], INT32)


def _hard(boxes: Value, scores: Value, most: Value, threshold: Value, least_score: Value = -np.inf) -> Value:
    _check(most, threshold)
    return _suppress(_overlaps(boxes, scores), scores, most, threshold, least_score)


def _soft(boxes: Value, scores: Value, most: Value, least_score: Value, sigma: Value) -> tuple[Value, Value]:
    """A kept box lowers the scores of those that it overlaps, and they drop out below `least_score`."""
    overlaps, (waiting,) = _overlaps(boxes, scores), np.nonzero(scores > least_score)
    left, kept_scores = scores[waiting], []
    kept: list[int] = []
    while len(waiting) and len(kept) < most:
        best = left.argmax()
        kept.append(waiting[best])
        kept_scores.append(left[best])
        left = left * np.exp(-0.5 / sigma * overlaps(kept[-1:], waiting)[0] ** 2)
        stays = left > least_score
        stays[best] = False
        waiting, left = waiting[stays], left[stays]
    return np.array(kept, INT32), np.array(kept_scores, scores.dtype)


def _with_count(kept: list[Value], size: Value, padded: bool) -> Value:
    count = len(kept[0])
    return *(pad(each, [(0, int(size) - count if padded else 0)]) for each in kept), np.int32(count)


def _v1(*, iou_threshold: float = 0.5) -> Kernel:
    return lambda boxes, scores, most: _hard(boxes, scores, most, iou_threshold)


def _v4(*, pad_to_max_output_size: bool = False) -> Kernel:
    return lambda *inputs: _with_count([_hard(*inputs)], inputs[2], pad_to_max_output_size)


def _v5(*, pad_to_max_output_size: bool = False) -> Kernel:
    def run(
        boxes: Value, scores: Value, most: Value, threshold: Value, least_score: Value, sigma: Value
    ) -> Value:
        _check(most, threshold)
        if sigma < 0:
            raise ValueError(f"sigma must not be negative, but is {sigma}")
        if sigma > 0:
            return _with_count(
                [*_soft(boxes, scores, most, least_score, sigma)], most, pad_to_max_output_size
            )
        kept = _hard(boxes, scores, most, threshold, least_score)
        return _with_count([kept, scores[kept]], most, pad_to_max_output_size)

    return run


def _with_overlaps(overlaps: Value, scores: Value, *limits: Value) -> Value:
    if overlaps.shape != 2 * scores.shape:
        raise ValueError(f"overlaps of shape {overlaps.shape} do not fit scores of shape {scores.shape}")
    return _suppress(lambda first, second: overlaps[np.ix_(first, second)], scores, *limits)


def _best_of_all(
    boxes: Value, scores: Value, per_class: Value, total: int, threshold: Value, least_score: Value
) -> Value:
    """The numbers and classes of one image's best boxes. Suppression is within each class."""
    best = np.empty((2, 0), np.intp)
    for label in range(scores.shape[1]):
        kept = _hard(boxes[:, label], scores[:, label], min(per_class, total), threshold, least_score)
        best = np.hstack([best, [kept, np.full_like(kept, label)]])
        best = best[:, np.argsort(-scores[best[0], best[1]], kind="stable")[:total]]
        if best.shape[1] == total:  # later classes need only look at boxes that beat the worst so far
            least_score = scores[best[0, -1], best[1, -1]]
    return best


def _combined(*, pad_per_class: bool = False, clip_boxes: bool = True) -> Kernel:
    def run(boxes: Value, scores: Value, per_class: Value, total: Value, *thresholds: Value) -> Value:
        if scores.ndim != 3 or boxes.shape not in [
            (*scores.shape[:2], each, 4) for each in (1, scores.shape[2])
        ]:
            raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
        if min(per_class, total) < 1:
            raise ValueError(f"cannot keep {per_class} boxes of each class and {total} in all")
        batch, _, class_count = scores.shape
        size = min(int(total), int(per_class) * class_count) if pad_per_class else int(total)
        boxes = np.broadcast_to(boxes, (*scores.shape, 4))
        best_boxes, (best_scores, best_classes) = (
            np.zeros((batch, size, 4), FLOAT32),
            np.zeros((2, batch, size), FLOAT32),
        )
        counts = np.zeros(batch, INT32)
        for image in range(batch):
            numbers, classes = _best_of_all(boxes[image], scores[image], per_class, size, *thresholds)
            counts[image] = count = len(numbers)
            best_boxes[image, :count] = boxes[image, numbers, classes]
            best_scores[image, :count], best_classes[image, :count] = scores[image, numbers, classes], classes
        return best_boxes.clip(0, 1) if clip_boxes else best_boxes, best_scores, best_classes, counts

    return run


OPS = {
    "CombinedNonMaxSuppression": row(
        _combined, "nmsed_boxes nmsed_scores nmsed_classes valid_detections", ""
    ),
    "NonMaxSuppression": row(_v1, "selected_indices", ""),
    "NonMaxSuppressionV2": plain(_hard, "selected_indices", "T T_threshold"),
    "NonMaxSuppressionV3": plain(_hard, "selected_indices", "T T_threshold"),
    "NonMaxSuppressionV4": row(_v4, "selected_indices valid_outputs", "T T_threshold"),
    "NonMaxSuppressionV5": row(_v5, "selected_indices selected_scores valid_outputs"),
    "NonMaxSuppressionWithOverlaps": plain(_with_overlaps, "selected_indices", ""),
}
