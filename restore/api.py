"""`restore.load` and `restore.stream`: the short way, by stored name."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack

from restore.engine.restore import Restore
from restore.frameworks.placement import Convert, Framework, place
from restore.matching.catalogue import Source, open_catalogue
from restore.matching.planning import plan_request
from restore.matching.streaming import READ_AHEAD, BatchReader, TensorStream
from restore.request.options import Options, RestoreOptions
from restore.request.renaming import Rename
from restore.request.selection import DTypes, Selection
from restore.runtime.combinators import off_loop
from restore.runtime.lending import Lender
from restore.runtime.tensors import Tensors


def load(
    path: Source,
    names: Iterable[str] | None = None,
    dtype: DTypes | None = None,
    truncate: bool = False,
    *,
    slices: Mapping[str, Any] | None = None,
    rename: Rename | None = None,
    into: Mapping[str, Any] | None = None,
    writable: bool = False,
    subtree: str | None = None,
    framework: Framework | None = None,
    device: Any = None,
    **options: Unpack[RestoreOptions],
) -> Tensors:
    """Read the index, check the whole request, and return a future per tensor while the reads go on.

    One `dtype` applies to floating tensors and to those with quantization scales. `names`, `slices` and a
    mapping of dtypes use stored names; `into` and the result use those that `rename` gives.
    `subtree` applies before them all. With a `framework`, futures give its tensors, on `device`.
    """
    selection = Selection(
        names=names, dtype=dtype, truncate=truncate, slices=slices, rename=rename, into=into
    )
    return _preparer(path, selection, subtree, writable, framework, device, options)().start()


async def load_async(
    path: Source,
    names: Iterable[str] | None = None,
    dtype: DTypes | None = None,
    truncate: bool = False,
    *,
    slices: Mapping[str, Any] | None = None,
    rename: Rename | None = None,
    into: Mapping[str, Any] | None = None,
    writable: bool = False,
    subtree: str | None = None,
    framework: Framework | None = None,
    device: Any = None,
    **options: Unpack[RestoreOptions],
) -> Tensors:
    """`load`, with the index read off the loop. If it is cancelled, no tensor is read."""
    selection = Selection(
        names=names, dtype=dtype, truncate=truncate, slices=slices, rename=rename, into=into
    )
    prepare = _preparer(path, selection, subtree, writable, framework, device, options)
    return (await off_loop(prepare, discard=Restore.abandon)).start()


def stream(
    path: Source,
    names: Iterable[str] | None = None,
    dtype: DTypes | None = None,
    truncate: bool = False,
    *,
    read_ahead: int = READ_AHEAD,
    slices: Mapping[str, Any] | None = None,
    rename: Rename | None = None,
    into: Mapping[str, Any] | None = None,
    writable: bool = False,
    subtree: str | None = None,
    framework: Framework | None = None,
    device: Any = None,
    **options: Unpack[RestoreOptions],
) -> TensorStream:
    """`load` in bounded memory: verified `(name, tensor)` pairs in file order, for `for` or `async for`.

    Memory is `read_ahead` plus the largest tensor. Leaving the loop cancels the reads and closes the files.
    """
    if not read_ahead >= 0:
        raise ValueError(f"read_ahead must be a number of bytes, not {read_ahead}")
    selection = Selection(
        names=names, dtype=dtype, truncate=truncate, slices=slices, rename=rename, into=into
    )
    placed = functools.partial(place, framework, device, into or {})
    settings = _settings(writable, framework, placed().convert, options)
    return TensorStream(
        lambda: BatchReader(
            path, selection, settings, lambda: placed().destination, subtree=subtree, read_ahead=read_ahead
        )
    )


def _settings(
    writable: bool, framework: Framework | None, convert: Convert | None, options: RestoreOptions
) -> Options:
    # PyTorch has no read-only tensors.
    return Options.of(options, writable=writable or framework == "torch", convert=convert)


def _preparer(
    path: Source,
    selection: Selection,
    subtree: str | None,
    writable: bool,
    framework: Framework | None,
    device: Any,
    options: RestoreOptions,
) -> Callable[[], Restore]:
    """Checks the arguments on the caller's thread, and returns the part that blocks."""
    convert, destination = place(framework, device, selection.into or {})
    settings = _settings(writable, framework, convert, options)

    def prepare() -> Restore:
        with open_catalogue(path, settings, subtree=subtree, by_key=True) as catalogue:
            restore = plan_request(catalogue, selection.request(catalogue.index), settings, destination)
        if not (writable or convert or selection.into):
            restore.tensors.lender = Lender()
        return restore

    return prepare
