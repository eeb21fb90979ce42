"""Reads chosen tensors by dotted name, alike from a checkpoint and from futures such as the service's."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from formats import Checkpoint, dlpack
from formats.dtypes import Array, Shape, as_stored_type
from formats.errors import MismatchError, TensorNotFoundError, bulleted, located
from formats.layout.index import Index
from formats.storage import PathLike
from restore import RestoreCancelledError, TensorFuture, Tensors, cast
from restore.interface import Destination, DisjointViews, Item, Options, Rename, Restore, Spec, derive
from savedmodel.client.memory import PrivateViews

Source: TypeAlias = PathLike | Checkpoint | Tensors


class Stored(NamedTuple):
    key: str  # for an `Item`
    shape: Shape
    fingerprint: Hashable
    """Equal for two tensors that are known to hold the same values."""


class Reading(NamedTuple):
    tensors: Tensors
    cancel: Callable[[], object]
    """Unlike `tensors.cancel`, it keeps no result alive."""


Choose: TypeAlias = Callable[[Mapping[str, Stored]], Sequence[Item]]


def read(
    source: Source,
    choose: Choose,
    options: Options,
    destination: Destination | None = None,
    *,
    subtree: str | None,
    rename: Rename | None,
    live: Callable[[], Mapping[str, Array]] | None = None,
) -> Reading:
    """`choose` gets what the source has, by name after `subtree` and `rename`, and says what to read.

    Results are writable. Those of futures are host arrays, whatever the `destination`.
    A delta draws on the `live` arrays, by key, and gives those very arrays for what it leaves unchanged.
    """
    if isinstance(source, Tensors):
        stored = _below(subtree, {key: Stored(key, each.shape, key) for key, each in source.items()})
        return _read_futures(source, choose(_renamed(stored, rename)))

    def wanted(checkpoint: Checkpoint) -> Sequence[Item]:
        index = checkpoint.index
        with located(checkpoint.path):
            return choose(_renamed({key: _describe(index, key) for key in index.names}, rename))

    if destination is None and options.mmap:
        destination = DisjointViews()
    # The root as a subtree gives a step's tensors their dotted names.
    restore = Restore(source, wanted, options, destination, subtree=subtree or "", live=live)
    return Reading(restore.start(), restore.control().cancel)


def _describe(index: Index, key: str) -> Stored:
    row = index.rows[key]
    if index.is_quantized(row):
        return Stored(key, index.dequantizers[row].shape, key)
    kind, pieces = index.kind(row), index.pieces(row)
    # Where there is a checksum, it stands for the bytes wherever they lie.
    contents = (each if each.checksum is None else each[2:] for each in pieces)
    return Stored(key, kind.shape, (kind, *contents))


def _below(subtree: str | None, stored: dict[str, Stored]) -> dict[str, Stored]:
    if not subtree:
        return stored
    prefix = subtree.rstrip(".") + "."
    if below := {name[len(prefix) :]: each for name, each in stored.items() if name.startswith(prefix)}:
        return below
    raise TensorNotFoundError(f"there is no subtree {subtree!r} among these tensors.")


def _renamed(stored: dict[str, Stored], rename: Rename | None) -> dict[str, Stored]:
    if rename is None:
        return stored
    if isinstance(rename, Mapping):
        problems = [f"rename= has the unused key {name!r}" for name in rename if name not in stored]
        names = [rename.get(name, name) for name in stored]
    else:
        problems, names = [], list(map(rename, stored))
    if not all(isinstance(name, str) for name in names):
        raise TypeError("rename must give a str for every name")
    problems += [
        f"{n} tensors would get the one name {name!r}" for name, n in Counter(names).items() if n > 1
    ]
    if problems:
        raise MismatchError(f"the tensors cannot be renamed:{bulleted(problems)}")
    return dict(zip(names, stored.values(), strict=True))


def _read_futures(source: Tensors, items: Sequence[Item]) -> Reading:
    private, pending = PrivateViews(), dict[str, TensorFuture]()

    def own(item: Item, value: Any) -> Array:
        array = value if isinstance(value, np.ndarray) else dlpack.to_host(value)
        dtype = as_stored_type(item.dtype).dtype
        if array.dtype != dtype:
            return private.writable(cast(array, dtype))
        # Whoever else has a writable array may change it, and would see our changes.
        return array.copy() if array.flags.writeable else private.writable(array)

    def cancel() -> None:
        TensorFuture.fail_all(list(pending.copy().values()), RestoreCancelledError("the load was cancelled."))

    futures = {}
    for item in items:
        stored = source[item.key]
        spec = Spec(as_stored_type(item.dtype).dtype, stored.shape, stored.spec.nbytes)
        futures[item.name] = pending[item.name] = future = TensorFuture(item.name, spec)
        derive(future, [stored], functools.partial(own, item))
        future.add_done_callback(lambda done: pending.pop(done.name))  # this also starts a lazy fetch
    return Reading(Tensors(futures, cancel), cancel)
