"""Gives a model the memory of read-only results, in place of a copy."""

import bisect
import mmap
import threading
import weakref
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from formats.checksums import CRC32C
from formats.dtypes import Array, byte_view
from formats.errors import MismatchError


class Remappable(mmap.mmap):
    """A read-only mapping that can be mapped again, copy-on-write."""

    is_filled = True
    """Whether all of it had been written before it was mapped."""

    def remap(self) -> mmap.mmap | None:
        """None if that is no longer possible."""
        raise NotImplementedError


class Lender:
    """Marks `Tensors` whose memory nobody else holds or can write.

    Private memory goes to its first borrower, who may then change it. Its checksum is kept, so that later
    readers get a copy while it is unchanged, and an error afterwards.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lent: dict[int, tuple[weakref.ref[Array], int]] = {}  # by id: the array and its checksum

    def lend(self, array: Array) -> Array:
        """A writable array with these values."""
        checksum = _checksum(array)
        with self._lock:
            if self._checksum_when_lent(array) is None:
                self._lent[id(array)] = weakref.ref(array), checksum
                return _writable_alias(array)
        copy = array.copy()
        self.check_unchanged(array, copy)
        return copy

    def check_unchanged(self, array: Array, copy: Array | None = None) -> None:
        expected = self._checksum_when_lent(array)
        if expected is not None and expected != _checksum(array if copy is None else copy):
            raise MismatchError(
                "a model took this tensor's memory, and has changed it since. Load from the checkpoint again."
            )

    def _checksum_when_lent(self, array: Array) -> int | None:
        lent = self._lent.get(id(array))
        return lent[1] if lent and lent[0]() is array else None


class Borrower:
    """Makes arrays writable for one owner. No two of its results share memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._remapped: weakref.WeakKeyDictionary[Remappable, mmap.mmap | None] = weakref.WeakKeyDictionary()
        self._ranges: list[tuple[int, int]] = []  # the addresses that it has remapped, in order

    def writable(self, array: Array, lender: Lender | None = None) -> Array:
        """The array must have arrived. It is copied unless it can be remapped or lent."""
        owner: object = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if array.flags.writeable or not array.size or array.dtype.hasobject:
            return array.copy()
        if isinstance(owner, Remappable):  # a writable mapping may have left its file's values behind
            return self._remap(array, owner) if memoryview(owner).readonly else array.copy()
        return lender.lend(array) if lender and array.flags.c_contiguous else array.copy()

    def _remap(self, array: Array, shared: Remappable) -> Array:
        low, high = byte_bounds(array)
        with self._lock:
            if shared not in self._remapped:
                self._remapped[shared] = shared.remap()
            private, at = self._remapped[shared], bisect.bisect(self._ranges, (low, high))
            is_taken = any(low < end and start < high for start, end in self._ranges[max(0, at - 1) : at + 1])
            if not is_taken:
                self._ranges.insert(at, (low, high))
        if private is None or is_taken:
            return array.copy()
        origin = byte_bounds(np.frombuffer(shared, np.uint8))[0]
        start, end = low - origin, high - origin
        if not shared.is_filled:
            # A write to a neighbour may have copied the first or last page before this tensor was in it.
            for edge in (
                slice(start, min(end, start + mmap.PAGESIZE)),
                slice(max(start, end - mmap.PAGESIZE), end),
            ):
                if private[edge] != shared[edge]:
                    private[edge] = shared[edge]
        return np.ndarray(array.shape, array.dtype, private, start, array.strides)


def _checksum(array: Array) -> int:
    return CRC32C.update(byte_view(array).data, 0)


def _writable_alias(array: Array) -> Array:
    """NumPy gives no writable view of a read-only array, but it takes an address from any object."""
    interface = byte_view(array).__array_interface__
    interface["data"] = interface["data"][0], False
    alias = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return np.ndarray(array.shape, array.dtype, alias)
