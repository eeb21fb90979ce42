"""The native workers. `workers` is None wherever the C core is absent, and the Python runner stands in."""

import contextlib

from formats.native import native

__all__ = ["describe_runner", "workers"]

workers = None
if native is not None:
    with contextlib.suppress(ImportError):
        import restore.engine._workers as _extension

        workers = _extension


def describe_runner() -> str:
    """What runs a restore, such as "native workers, AVX2 kernels"."""
    return f"native workers, {native.kernels_in_use()} kernels" if native and workers else "Python runner"
