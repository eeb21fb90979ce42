"""Which tensors to take from a checkpoint, and the names and dtypes that they get."""

import contextlib
import fnmatch
import math
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from formats import BlockQuantization, Checkpoint, TensorInfo
from formats.dtypes import Shape, as_dtype, is_floating
from formats.errors import TensorNotFoundError, bulleted, nearest
from formats.interface import select_subtree


@dataclass(frozen=True)
class Choice:
    dtype: str | None = None
    truncate: bool = False
    only: Sequence[str] | None = None
    exclude: Sequence[str] | None = None
    rename: Callable[[str], str] = str
    subtree: str | None = None

    def view(self, checkpoint: Checkpoint, *, verify: bool = True) -> Checkpoint:
        """The part of a checkpoint to which the other options apply."""
        return checkpoint if self.subtree is None else select_subtree(checkpoint, self.subtree, verify=verify)

    def select(self, names: Collection[str]) -> list[str]:
        """A pattern that matches nothing is most likely a typo: an error in `only`, or else a warning."""
        matches = {pattern: matching(pattern, names) for pattern in self.only or ()}
        if unmatched := [f"{each!r}{nearest(each, names)}" for each, found in matches.items() if not found]:
            raise TensorNotFoundError(f"no tensor matches only=:{bulleted(unmatched)}")
        wanted = set().union(*matches.values()) if matches else set(names)
        for pattern in self.exclude or ():
            wanted -= (found := matching(pattern, names))
            if not found:
                warnings.warn(
                    f"exclude={pattern!r} matches no tensor{nearest(pattern, names)}.", stacklevel=2
                )
        return [name for name in names if name in wanted]

    def narrow(self, checkpoint: Checkpoint) -> Checkpoint:
        """A view of the tensors that `only` and `exclude` leave."""
        if not (self.only or self.exclude):
            return checkpoint
        rows = [checkpoint.index.rows[name] for name in self.select(checkpoint.tensors)]
        return Checkpoint(checkpoint.index.take(rows), contextlib.ExitStack())

    def result_info(self, info: TensorInfo, name: str) -> TensorInfo:
        """What a stored tensor becomes. `name` is its name before renaming."""
        name, dtype = (
            self.rename(name),
            as_dtype(self.dtype) if self.dtype and is_castable(info) else info.dtype,
        )
        dequantizes = bool(self.dtype and info.quantization and is_floating(dtype))
        if dtype == info.dtype and not dequantizes:
            return info if name == info.name else replace(info, name=name)
        shape, quantization = (real_shape(info), None) if dequantizes else (info.shape, info.quantization)
        nbytes = math.prod(shape) * dtype.itemsize
        return TensorInfo(name, dtype, shape, nbytes, info.checksummed, dtype.name, quantization)


def is_castable(info: TensorInfo) -> bool:
    """Whether a choice's `dtype` applies to it."""
    return is_floating(info.dtype) or info.quantization is not None


def real_shape(info: TensorInfo) -> Shape:
    """Its shape once it is dequantized."""
    return info.quantization.shape if isinstance(info.quantization, BlockQuantization) else info.shape


def matching(pattern: str, names: Collection[str]) -> set[str]:
    """The names that a glob matches. A name matches itself too, even if it holds brackets."""
    glob = re.compile(fnmatch.translate(pattern))
    return {name for name in names if name == pattern or glob.match(name)}
