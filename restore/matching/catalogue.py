"""Opening a source, and the view of it that `subtree` and `rename` give."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Self, TypeAlias

import formats
from formats.checkpoint import Checkpoint
from formats.codecs.delta.reader import DeltaIndex
from formats.dtypes import Shape, StoredType
from formats.layout.index import Index
from formats.layout.scales import scales_in
from formats.opening import open_alone
from formats.storage import PathLike
from formats.subtrees import subtree_keys
from restore.matching.futures import as_checkpoint
from restore.request.options import Options
from restore.request.renaming import Rename, check_rename, rename_all
from restore.request.report import Report
from restore.runtime.tensors import Tensors

Source: TypeAlias = PathLike | Checkpoint | Tensors
"""An open checkpoint stays open, for its owner to close."""


class Stored(NamedTuple):
    """One tensor of a catalogue."""

    key: str  # in the checkpoint; names with one key are aliases
    type: StoredType
    shape: Shape  # of its real values, if it is quantized
    is_quantized: bool  # whether the format holds its scales, which a floating dtype then applies


class Catalogue(Mapping[str, Stored]):
    """A source's tensors, by name. Leaving its `with` block closes the files, once no restore needs them."""

    def __init__(self, checkpoint: Checkpoint, close: Callable[[], object]) -> None:
        self.checkpoint, self.path = checkpoint, checkpoint.path
        self.index: Index = checkpoint.index
        """Its names are those that errors give: after the subtree, and before any rename."""
        self.rows: Mapping[str, int] = self.index.rows
        self._keys = self.index.names  # by row
        self._close, self._holders = close, set[object]()
        self._release = self.hold()

    def __getitem__(self, name: str) -> Stored:
        index, row = self.index, self.rows[name]
        stored, shape, _ = index.kind(row)
        real = index.dequantizers.get(row)
        return Stored(self._keys[row], stored, real.shape if real else shape, real is not None)

    def __contains__(self, name: object) -> bool:
        return name in self.rows

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def scales(self) -> Mapping[str, tuple[str, ...]]:
        """By key, for each tensor of quantized codes, the keys of its separately stored scales."""
        return scales_in(self.checkpoint.index)

    @property
    def can_reuse(self) -> bool:
        """Whether `plan` would draw on `live` arrays."""
        return isinstance(self.index, DeltaIndex)

    def are_equal(self, first: str, second: str) -> bool | None:
        """Whether two tensors hold the same values. None if only reading them can tell."""
        index, rows = self.index, (self.rows[first], self.rows[second])
        if self._keys[rows[0]] == self._keys[rows[1]]:
            return True
        if index.kind(rows[0]) != index.kind(rows[1]) or any(map(index.is_quantized, rows)):
            return None
        ours, theirs = map(index.pieces, rows)
        if ours == theirs:
            return True
        if len(ours) == len(theirs) == 1 and None not in (ours[0].checksum, theirs[0].checksum):
            layouts = [(each.decoder, each.swapped, each.transposed) for each in (*ours, *theirs)]
            if layouts[0] == layouts[1] and not ours[0].decoder:
                return ours[0].checksum == theirs[0].checksum
        return None

    def named(self, keys: Mapping[str, str]) -> Self:
        """The view with these names, each for a key of the checkpoint."""
        view, whole = copy.copy(self), self.checkpoint.index
        view._keys = list(keys.values())
        view.index = whole.take([whole.rows[key] for key in view._keys], list(keys))
        view.rows = view.index.rows
        return view

    def renamed(self, rename: Rename | None, *, allow_unused: bool = False) -> Self:
        if rename is None:
            return self
        names, unused, collisions = rename_all(list(self), rename)
        report = Report(self.path, self)
        report.add_lines([*collisions, *([] if allow_unused else unused)])
        report.raise_for_request()
        return self.under(names)

    def under(self, names: Iterable[str]) -> Self:
        """The same tensors, in the same order, under these distinct names."""
        view = copy.copy(self)
        view.rows = dict(zip(names, self.rows.values(), strict=True))
        return view

    def kind_of(self, name: str) -> int | None:
        """A number that tensors of one type and shape share. None for a quantized one."""
        row = self.rows[name]
        return None if row in self.index.dequantizers else self.index.kind_ids.item(row)

    def key_of(self, name: str) -> str:
        return self._keys[self.rows[name]]

    def hold(self) -> Callable[[], None]:
        """Keep the files open until the result is called."""
        holders, close, token = self._holders, self._close, object()
        holders.add(token)

        def release() -> None:
            holders.discard(token)
            if not holders:
                close()

        return release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._release()


def open_catalogue(
    source: Source,
    options: Options,
    *,
    subtree: str | None = None,
    rename: Rename | None = None,
    by_key: bool = False,
    is_swap: bool = False,
) -> Catalogue:
    """Read the source's index, which blocks.

    A step's tensors are named by their dotted paths, or `by_key` as they are stored.
    For a swap, a delta's bases are opened only when a tensor needs them.
    """
    check_rename(rename)
    if isinstance(source, Checkpoint | Tensors):
        catalogue = Catalogue(as_checkpoint(source) if isinstance(source, Tensors) else source, lambda: None)
    else:
        checkpoint = open_alone(source) if is_swap else formats.open(source, verify=options.verify)
        catalogue = Catalogue(checkpoint, checkpoint.close)
    try:
        if subtree is not None or not by_key:
            keys = subtree_keys(catalogue.checkpoint, subtree or "", verify=options.verify)
            catalogue = catalogue if keys is None else catalogue.named(keys)
        return catalogue.renamed(rename)
    except BaseException:
        catalogue.__exit__()
        raise
