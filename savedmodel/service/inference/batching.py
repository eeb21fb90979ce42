"""Runs the invocations of several requests as one, joined along their first axis. This runs in a worker."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from savedmodel.service.inference.signatures import Invocation, Outputs
from savedmodel.service.settings import Batching
from savedmodel.values.specs import TensorSpec


def rows_of(invocation: Invocation) -> int:
    """How many rows it would bring to a batch. 0 if it cannot be part of one."""
    signature, inputs, _ = invocation
    specs = [*map(signature.inputs.get, inputs), *signature.outputs.values()]
    counts = {len(array) if array.ndim else 0 for array in inputs.values()}
    if signature.writes or len(counts) != 1 or not all(map(_has_free_first_axis, specs)):
        return 0
    return counts.pop()


def _has_free_first_axis(spec: object) -> bool:
    return type(spec) is TensorSpec and (spec.shape is None or spec.shape[:1] == (None,))


def batches(invocations: Mapping[int, Invocation], rows: Mapping[int, int], most: int) -> Iterator[list[int]]:
    """The keys, in groups that can be joined without padding and have at most `most` rows."""
    alike: dict[Hashable, list[int]] = {}
    for key, (signature, inputs, any_shape) in invocations.items():
        layout = frozenset((name, array.dtype, array.shape[1:]) for name, array in inputs.items())
        alike.setdefault((signature, any_shape, layout), []).append(key)
    for keys in alike.values():
        batch: list[int] = []
        total = 0
        for key in keys:
            if batch and total + rows[key] > most:
                yield batch
                batch, total = [], 0
            batch.append(key)
            total += rows[key]
        yield batch


def run_joined(
    invocations: Sequence[Invocation], rows: Sequence[int], batching: Batching, deadline: float | None
) -> list[Outputs] | None:
    """The outputs of each. None if the signature does not give one row for each row that it takes."""
    first, total = invocations[0], sum(rows)
    padded = min((size for size in batching.allowed_sizes if size >= total), default=total)
    inputs = {
        name: np.concatenate([each.inputs[name] for each in invocations] + [array[:1]] * (padded - total))
        for name, array in first.inputs.items()
    }
    outputs = first._replace(inputs=inputs).run(deadline)
    if any(array.shape[:1] != (padded,) for array in outputs.values()):
        return None
    bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
    return [{name: array[start:end] for name, array in outputs.items()} for start, end in bounds]
