"""Fourier transforms over the last one, two or three axes."""

import numpy as np

from savedmodel.ops.common import Value
from savedmodel.ops.op import Kernel, Op, plain


def _transform(function: Kernel, rank: int, ignores: str) -> Op:
    def run(x: Value, lengths: Value = None) -> Value:
        return function(x, None if lengths is None else lengths.tolist(), range(-rank, 0))

    return plain(run, ignores=ignores)


OPS: dict[str, Op] = {}
for _rank, _suffix in enumerate(("", "2D", "3D"), 1):
    # The lambdas put off importing numpy.fft.
    OPS |= {
        f"FFT{_suffix}": _transform(lambda *args: np.fft.fftn(*args), _rank, "Tcomplex"),
        f"IFFT{_suffix}": _transform(lambda *args: np.fft.ifftn(*args), _rank, "Tcomplex"),
        f"RFFT{_suffix}": _transform(lambda *args: np.fft.rfftn(*args), _rank, "Treal Tcomplex"),
        f"IRFFT{_suffix}": _transform(lambda *args: np.fft.irfftn(*args), _rank, "Treal Tcomplex"),
    }
