"""A version's shared memory, and writable views of it whose writes stay in this process."""

import mmap
import threading
import weakref

import numpy as np
from numpy.lib.array_utils import byte_bounds

from formats.dtypes import Array
from savedmodel.client.channels import Channel


class SharedMemory(mmap.mmap):
    lease: Channel
    """Closes with the last array, in the last process that has one. So the server knows what is in use."""

    region: int

    is_filled: bool
    """Whether the server had written all of it before it was mapped."""

    @classmethod
    def of(
        cls, channel: Channel, region: int, *, is_filled: bool, access: int = mmap.ACCESS_READ
    ) -> "SharedMemory":
        memory = cls(channel.descriptors[region], 0, access=access)
        memory.lease, memory.region, memory.is_filled = channel, region, is_filled
        return memory


class PrivateViews:
    """Makes arrays writable for one owner. Those in shared memory are mapped again, copy-on-write."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mappings: weakref.WeakKeyDictionary[SharedMemory, SharedMemory] = weakref.WeakKeyDictionary()

    def writable(self, array: Array) -> Array:
        """The array must have arrived. If it is read-only and not in shared memory, it is copied."""
        shared: object = array
        while isinstance(shared, np.ndarray):
            shared = shared.base
        if not (isinstance(shared, SharedMemory) and array.size):
            return array if array.flags.writeable else array.copy()
        with self._lock:
            if shared not in self._mappings:
                self._mappings[shared] = SharedMemory.of(
                    shared.lease, shared.region, is_filled=shared.is_filled, access=mmap.ACCESS_COPY
                )
            private = self._mappings[shared]
        origin = byte_bounds(np.frombuffer(shared, np.uint8))[0]
        start, end = (address - origin for address in byte_bounds(array))
        if not shared.is_filled:
            # A write to a neighbour may have copied the first or last page before this tensor was in it.
            for edge in (
                slice(start, min(end, start + mmap.PAGESIZE)),
                slice(max(start, end - mmap.PAGESIZE), end),
            ):
                if private[edge] != shared[edge]:
                    private[edge] = shared[edge]
        return np.ndarray(array.shape, array.dtype, private, start, array.strides)
