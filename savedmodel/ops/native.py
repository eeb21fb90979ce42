"""The graph kernels in C. `kernels` is None wherever the C core is absent, and NumPy does their work."""

import contextlib
import functools
from typing import Any

from formats.native import native

__all__ = ["kernels", "threads_for"]

kernels = None
if native is not None:
    with contextlib.suppress(ImportError):
        import savedmodel.ops._kernels as _extension

        kernels = _extension

_LEAST_SHARED = 1 << 16  # elements; sharing fewer costs more than it saves


def threads_for(size: int) -> int:
    """How many threads a kernel may use: as many as NumPy's BLAS, so that one setting limits both."""
    return min((blas.num_threads for blas in _blas_libraries()), default=1) if size >= _LEAST_SHARED else 1


@functools.cache
def _blas_libraries() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
