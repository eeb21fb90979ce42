"""A version's shared memory."""

import mmap

from restore.interface import lending
from savedmodel.client.channels import Channel


class SharedMemory(lending.Remappable):
    lease: Channel
    """Closes with the last array, in the last process that has one. So the server knows what is in use."""

    region: int

    @classmethod
    def of(
        cls, channel: Channel, region: int, *, is_filled: bool, access: int = mmap.ACCESS_READ
    ) -> "SharedMemory":
        memory = cls(channel.descriptors[region], 0, access=access)
        memory.lease, memory.region, memory.is_filled = channel, region, is_filled
        return memory

    def remap(self) -> mmap.mmap:
        return self.of(self.lease, self.region, is_filled=self.is_filled, access=mmap.ACCESS_COPY)
