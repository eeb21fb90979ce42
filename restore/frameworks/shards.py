"""The parts that this process holds of a tensor that spans processes: a `DTensor`, or a JAX array.

Nothing here communicates, so any thread of any rank may call it alone.
"""

import functools
import itertools
import math
import sys
from collections import defaultdict
from typing import Any, NamedTuple

from formats.devices.pytorch import is_wrapper
from formats.dtypes import Shape
from formats.errors import UnsupportedError
from formats.layout import boxes
from formats.layout.boxes import Box


class LocalShard(NamedTuple):
    box: Box  # never empty
    data: Any
    """A view of a DTensor's local tensor, or a JAX array on one device. A PRNG key gives its bits."""
    replica: int
    """This process's place among the `replicas` processes that hold the same box."""
    replicas: int


class ShardedValue(NamedTuple):
    shape: Shape  # of the whole
    dtype: Any  # the framework's
    shards: list[LocalShard]
    """Empty for an empty part or a rank outside the mesh. A strided placement can give several."""


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_sharded(value: Any) -> bool:
    """Whether other processes may hold parts of it."""
    jax = sys.modules.get("jax")
    return is_dtensor(value) or (
        jax is not None and isinstance(value, jax.Array) and not value.is_fully_addressable
    )


def shards_of(value: Any) -> ShardedValue:
    """For a DTensor or any JAX array. Over all processes, the boxes of each replica tile the whole."""
    return _dtensor_shards(value) if is_dtensor(value) else _jax_shards(value)


def local_boxes(tensor: Any) -> dict[Box, Box]:
    """Each box of a DTensor that this rank holds, and where in its local tensor that lies."""
    mesh, local = tensor.device_mesh, tensor._local_tensor
    if is_wrapper(local):
        raise UnsupportedError(f"a DTensor of {type(local).__name__} is not supported.")
    splits = []
    coordinate = mesh.get_coordinate()
    for number, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise UnsupportedError(
                f"a DTensor that is placed as {placement!r} has no part of its own on each rank. "
                "Redistribute it to Shard or Replicate first."
            )
        if coordinate is not None:
            factor = int(getattr(placement, "split_factor", 1))
            splits.append((placement.dim, factor, mesh.size(number), coordinate[number]))
    if coordinate is None:
        return {}
    shape, places = _layout(tuple(tensor.shape), tuple(splits))
    if shape != tuple(local.shape) and (places or local.numel()):
        raise UnsupportedError(
            f"a DTensor of shape {tuple(tensor.shape)} has a local tensor of shape {tuple(local.shape)}, "
            f"but its placements give this rank {shape}. Pass shape= and stride= to DTensor.from_local, "
            "and split as torch.chunk does."
        )
    return places


def _dtensor_shards(tensor: Any) -> ShardedValue:
    places, mesh, local = local_boxes(tensor), tensor.device_mesh, tensor._local_tensor.detach()
    replica, replicas = 0, 1
    for number, placement in enumerate(tensor.placements if places else ()):
        if placement.is_replicate():
            replica = replica * mesh.size(number) + mesh.get_coordinate()[number]
            replicas *= mesh.size(number)
    shards = [
        LocalShard(box, local if len(places) == 1 else local[boxes.as_slices(place)], replica, replicas)
        for box, place in places.items()
    ]
    return ShardedValue(tuple(tensor.shape), tensor.dtype, shards)


@functools.lru_cache(maxsize=1024)
def _layout(shape: Shape, splits: tuple[tuple[int, int, int, int], ...]) -> tuple[Shape, dict[Box, Box]]:
    """The local shape, and `local_boxes`. PyTorch's own function gives one box even where there are several.

    A split cuts an axis into `factor` chunks, cuts each of those into `count`, and keeps the rank's of each.
    """
    axes = [[range(size)] for size in shape]
    for axis, factor, count, rank in splits:
        positions = range(sum(map(len, axes[axis])))
        kept = [_chunk(_chunk(positions, factor, each), count, rank) for each in range(factor)]
        axes[axis] = _take(axes[axis], kept)
    pairs = itertools.product(*(zip(runs, _end_to_end(runs), strict=True) for runs in axes))
    places = {tuple(run for run, _ in each): tuple(place for _, place in each) for each in pairs}
    return tuple(sum(map(len, runs)) for runs in axes), {x: y for x, y in places.items() if all(x)}


def _chunk(run: range, count: int, number: int) -> range:
    size = math.ceil(len(run) / count)
    return run[number * size : (number + 1) * size]


def _end_to_end(runs: list[range]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(map(len, runs))])))


def _take(runs: list[range], positions: list[range]) -> list[range]:
    """The indices at these positions of the joined runs, as few runs."""
    taken: list[range] = []
    for wanted, (run, place) in itertools.product(positions, zip(runs, _end_to_end(runs), strict=True)):
        if part := run[max(0, wanted.start - place.start) : max(0, wanted.stop - place.start)]:
            follows = taken and taken[-1].stop == part.start
            taken.append(range(taken.pop().start, part.stop) if follows else part)
    return taken


def _jax_shards(array: Any) -> ShardedValue:
    jax = sys.modules["jax"]
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    shape = tuple(array.shape)
    if getattr(getattr(array.sharding, "spec", None), "unreduced", None):
        raise UnsupportedError("an unreduced array has no part of its own on each device. Reshard it first.")
    holders, shards = _holders(array.sharding, shape), {}
    for shard in array.addressable_shards:
        if all(box := boxes.select(shape, shard.index)[0]):
            replica = holders[box].index(shard.device.process_index)
            shards[box] = LocalShard(box, shard.data, replica, len(holders[box]))
    return ShardedValue(shape, array.dtype, list(shards.values()))


@functools.lru_cache(maxsize=256)
def _holders(sharding: Any, shape: Shape) -> dict[Box, list[int]]:
    """The processes that hold each box. JAX's `replica_id` counts devices, so it cannot share out work."""
    holders = defaultdict(set)
    for device, index in sharding.devices_indices_map(shape).items():
        holders[boxes.select(shape, index)[0]].add(device.process_index)
    return {box: sorted(processes) for box, processes in holders.items()}
