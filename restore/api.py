"""`restore.load`: the short way, by stored name."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from restore.engine.restore import Restore, Source
from restore.request.options import Options, RestoreOptions
from restore.request.selection import DTypes, Rename, Selection
from restore.runtime.combinators import off_loop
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
    **options: Unpack[RestoreOptions],
) -> Tensors:
    """Read the index, check the whole request, and return a future per tensor while the reads go on.

    One `dtype` applies to floating tensors and to those with quantization scales. `names`, `slices` and a
    mapping of dtypes use stored names; `into` and the result use those that `rename` gives.
    `subtree` applies before them all.
    """
    selection = Selection(
        names=names, dtype=dtype, truncate=truncate, slices=slices, rename=rename, into=into
    )
    return Restore(path, selection, Options(writable=writable, **options), subtree=subtree).start()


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
    **options: Unpack[RestoreOptions],
) -> Tensors:
    """`load`, with the index read off the loop. If it is cancelled, no tensor is read."""
    selection = Selection(
        names=names, dtype=dtype, truncate=truncate, slices=slices, rename=rename, into=into
    )
    prepare = functools.partial(
        Restore, path, selection, Options(writable=writable, **options), subtree=subtree
    )
    return (await off_loop(prepare, discard=Restore.abandon)).start()
