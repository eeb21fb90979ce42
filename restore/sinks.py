"""Sinks that convert a chunk while it is in cache."""

import numpy as np

from formats.dtypes import Array, DType, Shape
from formats.errors import CorruptCheckpointError
from formats.layout import boxes
from formats.layout.boxes import Box, Slices
from formats.layout.index import Quantization
from formats.layout.sinks import Sink
from restore.engine.casts import converter


class CastSink(Sink):
    verbatim = False

    def __init__(self, out: Array, source: DType, truncate: bool) -> None:
        super().__init__(out)
        self._convert = converter(source, out.dtype, truncate)
        self.overflows: list[int] = []  # a list, because threads can append without a lock

    def put_run(self, values: Array, first: int) -> None:
        self._fill(values, self.flat[first : first + len(values)])

    def put_block(self, values: Array, where: Slices) -> None:
        converted = np.empty(values.shape, self.out.dtype)
        self._fill(values, converted.reshape(-1))
        self.out[where] = converted

    def _fill(self, values: Array, out: Array) -> None:
        if count := self._convert(values.ravel(), out):
            self.overflows.append(count)


class DequantizeSink(CastSink):
    positional = True

    def __init__(
        self, out: Array, quantization: Quantization, shape: Shape, box: Box, truncate: bool
    ) -> None:
        self._real = np.dtype(np.float64 if out.dtype == np.float64 else np.float32)
        super().__init__(out, self._real, truncate)

        def spread(numbers: tuple[float, ...]) -> Array:
            axis = quantization.axis
            if len(numbers) <= 1:
                return np.broadcast_to(float(sum(numbers)), out.shape)
            if len(shape) == 1:
                axis = 0  # converters leave a bias with the axis of its layer's weights
            if not 0 <= axis < len(shape) or len(numbers) != shape[axis]:
                raise CorruptCheckpointError(
                    f"{len(numbers)} scales do not fit axis {axis} of shape {shape}."
                )
            along_axis = np.array(numbers, np.float64).reshape(-1, *[1] * (len(shape) - axis - 1))
            return np.broadcast_to(along_axis, shape)[boxes.as_slices(box)]

        self._scales, self._zero_points = spread(quantization.scales), spread(quantization.zero_points)

    def put_block(self, values: Array, where: Slices) -> None:
        real = (values.astype(np.float64) - self._zero_points[where]) * self._scales[where]
        super().put_block(np.asarray(real, self._real), where)
