"""How many threads a native kernel may use: as many as NumPy's BLAS, so that one setting limits both."""

import functools
from typing import Any

_LEAST_SHARED = 1 << 16  # elements; sharing fewer costs more than it saves


def threads_for(size: int) -> int:
    return min((blas.num_threads for blas in _blas_libraries()), default=1) if size >= _LEAST_SHARED else 1


@functools.cache
def _blas_libraries() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
