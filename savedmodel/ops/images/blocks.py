"""Ops that trade an image's space for batch or depth."""

import numpy as np

from savedmodel.ops.common import Value, choose
from savedmodel.ops.op import Kernel, Op, plain, row
from savedmodel.ops.shapes import pad


def _blocks(x: Value, block_shape: Value, margins: Value) -> list[int]:
    blocks: list[int] = block_shape.tolist()
    if (
        margins.shape != (len(blocks), 2)
        or x.ndim <= len(blocks)
        or (margins < 0).any()
        or (block_shape < 1).any()
    ):
        raise ValueError(f"blocks {blocks} with margins {margins.tolist()} do not fit shape {x.shape}")
    return blocks


def _space_to_batch(x: Value, block_shape: Value, paddings: Value) -> Value:
    blocks = _blocks(x, block_shape, paddings)
    rank, rest = len(blocks), x.shape[len(blocks) + 1 :]
    x = pad(x, [(0, 0), *paddings.tolist(), *[(0, 0)] * len(rest)])
    outer = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    x = x.reshape(len(x), *(size for pair in zip(outer, blocks, strict=True) for size in pair), *rest)
    moved = np.moveaxis(x, range(2, 2 * rank + 1, 2), range(rank))
    return moved.reshape(len(x) * int(block_shape.prod()), *outer, *rest)


def _batch_to_space(x: Value, block_shape: Value, crops: Value) -> Value:
    blocks = _blocks(x, block_shape, crops)
    rank, batch = len(blocks), len(x) // int(block_shape.prod())
    sizes = [size * block for size, block in zip(x.shape[1:], blocks, strict=False)]
    if (crops.sum(1) > sizes).any():
        raise ValueError(f"cannot crop {crops.tolist()} from size {sizes}")
    moved = np.moveaxis(x.reshape(*blocks, batch, *x.shape[1:]), range(rank), range(2, 2 * rank + 1, 2))
    kept = [slice(before, size - after) for size, (before, after) in zip(sizes, crops.tolist(), strict=True)]
    return moved.reshape(batch, *sizes, *x.shape[rank + 1 :])[(slice(None), *kept)]


def _space_to_depth(x: Value, block: int) -> Value:
    batch, height, width, depth = x.shape
    tiles = x.reshape(batch, height // block, block, width // block, block, depth).swapaxes(2, 3)
    return tiles.reshape(batch, height // block, width // block, depth * block * block)


def _depth_to_space(x: Value, block: int) -> Value:
    batch, height, width, depth = x.shape
    tiles = x.reshape(batch, height, width, block, block, depth // block**2).swapaxes(2, 3)
    return tiles.reshape(batch, height * block, width * block, depth // block**2)


def _shuffle(function: Kernel) -> Op:
    def bind(*, block_size: int, data_format: bytes = b"NHWC") -> Kernel:
        if choose("data_format", data_format, {b"NHWC": False, b"NCHW": True}):
            return lambda x: function(x.transpose(0, 2, 3, 1), block_size).transpose(0, 3, 1, 2)
        return lambda x: function(x, block_size)

    return row(bind)


def _square(function: Kernel, ignores: str) -> Op:
    def bind(*, block_size: int) -> Kernel:
        return lambda x, margins: function(x, np.array([block_size] * 2), margins)

    return row(bind, ignores=ignores)


OPS = {
    "BatchToSpace": _square(_batch_to_space, "T Tidx"),
    "SpaceToBatch": _square(_space_to_batch, "T Tpaddings"),
    "BatchToSpaceND": plain(_batch_to_space, ignores="T Tblock_shape Tcrops"),
    "SpaceToBatchND": plain(_space_to_batch, ignores="T Tblock_shape Tpaddings"),
    "DepthToSpace": _shuffle(_depth_to_space),
    "SpaceToDepth": _shuffle(_space_to_depth),
}
