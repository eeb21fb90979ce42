"""Runs the invocations of several requests as one, joined along their first axis. This runs in a worker."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from formats.dtypes import Array
from savedmodel.service.inference.signatures import Invocation, Outputs
from savedmodel.service.settings import Batching
from savedmodel.values.specs import TensorSpec


def rows_of(invocation: Invocation) -> int:
    """How many rows it would bring to a batch. 0 if it cannot be part of one."""
    signature, inputs = invocation
    specs = [*map(signature.inputs.get, inputs), *signature.outputs.values()]
    counts = {len(array) if array.ndim else 0 for array in inputs.values()}
    if signature.writes or len(counts) != 1 or not all(map(_has_free_first_axis, specs)):
        return 0
    return counts.pop()


def _has_free_first_axis(spec: object) -> bool:
    return type(spec) is TensorSpec and (spec.shape is None or spec.shape[:1] == (None,))


def _shared_sizes(array: Array, spec: TensorSpec, pads: bool) -> tuple[int | None, ...]:
    """The sizes after the first axis that others in its batch must have too. None is one that is padded."""
    declared = (None,) * array.ndim if spec.shape is None else spec.shape
    if not (pads and array.size and array.ndim == len(declared)):  # an empty one has no value to pad with
        return array.shape[1:]
    # Padding an axis of fixed size would make a bad request pass, or a good one fail.
    pairs = zip(array.shape[1:], declared[1:], strict=True)
    return tuple(None if fixed is None else size for size, fixed in pairs)


def batches(
    invocations: Mapping[int, Invocation], rows: Mapping[int, int], batching: Batching
) -> Iterator[list[int]]:
    """The keys, in groups that can be joined and have at most the rows of a batch."""
    alike: dict[Hashable, list[int]] = {}
    for key, (signature, inputs) in invocations.items():
        layout = frozenset(
            (name, array.dtype, _shared_sizes(array, signature.inputs[name], batching.pads))
            for name, array in inputs.items()
        )
        alike.setdefault((signature, layout), []).append(key)
    for keys in alike.values():
        batch: list[int] = []
        total = 0
        for key in keys:
            if batch and total + rows[key] > batching.size:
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
    inputs = {}
    for name in first.inputs:
        arrays = _padded_alike([each.inputs[name] for each in invocations])
        inputs[name] = np.concatenate(arrays + [arrays[0][:1]] * (padded - total))
    outputs = first._replace(inputs=inputs).run(deadline)
    if any(array.shape[:1] != (padded,) for array in outputs.values()):
        return None
    bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
    return [{name: array[start:end] for name, array in outputs.items()} for start, end in bounds]


def _padded_alike(arrays: list[Array]) -> list[Array]:
    """As TensorFlow Serving pads: at the end of each axis but the first, with the array's first value."""
    sizes = tuple(map(max, zip(*(array.shape[1:] for array in arrays), strict=True)))

    def pad(array: Array) -> Array:
        padded = np.full((len(array), *sizes), array.flat[:1], array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        return padded

    return [array if array.shape[1:] == sizes else pad(array) for array in arrays]
