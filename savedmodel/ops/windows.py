"""The geometry that convolution and pooling share: strides, dilations, padding and channel order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from formats.dtypes import DType
from formats.errors import UnsupportedError
from savedmodel.ops.common import Value, choose
from savedmodel.ops.op import Kernel
from savedmodel.ops.shapes import pad

_CHANNELS_FIRST = {
    1: {b"NWC": False, b"NCW": True},
    2: {b"NHWC": False, b"NCHW": True},
    3: {b"NDHWC": False, b"NCDHW": True},
}


class WindowLayout(NamedTuple):
    """Where a window goes on one input, for each spatial axis."""

    widths: list[tuple[int, int]]
    counts: list[int]


class Geometry:
    """A sliding window's attributes. Its methods take tensors with their channels last."""

    def __init__(
        self,
        rank: int,
        data_format: bytes,
        padding: bytes,
        strides: Sequence[int],
        dilations: Sequence[int] = (),
        explicit_paddings: Sequence[int] = (),
    ) -> None:
        self.rank = rank
        self.channels_first = choose("data_format", data_format, _CHANNELS_FIRST[rank])
        self._same = choose("padding", padding, {b"SAME": True, b"VALID": False, b"EXPLICIT": False})
        self.strides = self.spatial("strides", strides)
        self.dilations = self.spatial("dilations", dilations) if dilations else (1,) * rank
        explicit = explicit_paddings if padding == b"EXPLICIT" else (0, 0) * (rank + 2)
        before, after = (self.spatial("explicit_paddings", explicit[side::2], 0) for side in (0, 1))
        self._widths = list(zip(before, after, strict=True))

    def spatial(self, attribute: str, values: Sequence[int], neutral: int = 1) -> tuple[int, ...]:
        """The spatial entries of an attribute that has one for every axis."""
        if len(values) != self.rank + 2 or min(values) < neutral:
            raise UnsupportedError(
                f"{attribute} must be {self.rank + 2} numbers from {neutral} up: {values}."
            )
        if values[0] != neutral or values[1 if self.channels_first else -1] != neutral:
            raise UnsupportedError(f"{attribute} {values} apply to the batch or the channels.")
        return tuple(values[2:] if self.channels_first else values[1:-1])

    def oriented(self, kernel: Kernel) -> Kernel:
        """Adapt a kernel whose first input and result have their channels last."""
        inward, outward = (0, *range(2, self.rank + 2), 1), (0, self.rank + 1, *range(1, self.rank + 1))

        def run(x: Value, *rest: Value) -> Value:
            if x.ndim != self.rank + 2:
                raise ValueError(f"expected an input of rank {self.rank + 2}, found shape {x.shape}")
            return (
                kernel(x.transpose(inward), *rest).transpose(outward)
                if self.channels_first
                else kernel(x, *rest)
            )

        return run

    def place(self, sizes: Sequence[int], window: Sequence[int]) -> WindowLayout:
        placement = WindowLayout([], [])
        for size, taps, stride, dilation, widths in zip(
            sizes, window, self.strides, self.dilations, self._widths, strict=True
        ):
            span = (taps - 1) * dilation + 1
            if self._same:
                total = max((-(-size // stride) - 1) * stride + span - size, 0)
                widths = (total // 2, total - total // 2)
            count = (size + sum(widths) - span) // stride + 1
            if count < 0 or taps < 1:
                raise ValueError(f"a window of {tuple(window)} does not fit an input of {tuple(sizes)}")
            placement.widths.append(widths)
            placement.counts.append(count)
        return placement

    def padded(self, x: Value, placement: WindowLayout, fill: Value = None) -> Value:
        return pad(x, [(0, 0), *placement.widths, (0, 0)], fill)

    def patches(self, x: Value, window: Sequence[int], fill: Value = None) -> Value:
        """The `windows` of `x`, once it is padded."""
        placement = self.place(x.shape[1:-1], window)
        return self.windows(self.padded(x, placement, fill), window, placement)

    def windows(self, padded: Value, window: Sequence[int], placement: WindowLayout) -> Value:
        """A view with the axes (batch, *positions, *taps, channels)."""
        batch, *steps, channel = padded.strides
        strides = [
            step * by
            for factors in (self.strides, self.dilations)
            for step, by in zip(steps, factors, strict=True)
        ]
        shape = (len(padded), *placement.counts, *window, padded.shape[-1])
        return as_strided(padded, shape, (batch, *strides, channel))

    def spread(self, shape: Sequence[int], dtype: DType, window: Sequence[int], share: Kernel) -> Value:
        """The reverse of `patches`: zeros of `shape`, with `share(tap)` added to each window at `tap`."""
        placement = self.place(shape[1:-1], window)
        padded = self.padded(np.zeros(shape, dtype), placement)
        windows = self.windows(padded, window, placement)
        for tap in np.ndindex(*window):
            windows[(..., *tap, slice(None))] += share(tap)
        sides = zip(shape[1:-1], placement.widths, strict=True)
        return padded[(slice(None), *(slice(before, before + size) for size, (before, _) in sides))]
