"""All that the layer above may use, besides the package's public names."""

import asyncio
import contextlib
import dataclasses
import functools
import threading
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, TypeVar

from formats.dtypes import Array
from formats.layout.index import Index
from restore.engine.headroom import available_bytes
from restore.errors import detached, mixed_saves_hint, reraisable
from restore.futures import Interest, Promise, TensorFuture
from restore.options import Options, RestoreOptions
from restore.pool import LOCAL_POOL, LOCK, REMOTE_POOL
from restore.preparing import Source, prepare
from restore.request import Item, Request, from_items
from restore.selection import Selection
from restore.tensors import Progress, Tensors
from restore.trace import Trace
from restore.verifying import verify

__all__ = [
    "Interest",
    "Item",
    "Options",
    "Progress",
    "Request",
    "Restore",
    "RestoreOptions",
    "Selection",
    "Targets",
    "Trace",
    "as_completed",
    "available_bytes",
    "detached",
    "from_items",
    "in_background",
    "mixed_saves_hint",
    "off_loop",
    "reraisable",
    "verify",
]

_T = TypeVar("_T")


@dataclasses.dataclass
class Targets:
    arrays: Mapping[str, Array]


class Restore:
    def __init__(
        self,
        source: Source,
        wanted: Selection | Request,
        options: Options,
        destination: Targets | None = None,
    ) -> None:
        def request(index: Index) -> Request:
            made = wanted if isinstance(wanted, Request) else wanted.request(index)
            for slot, name in enumerate(made.names):
                if destination and name in destination.arrays:
                    made.targets[slot] = destination.arrays[name]
            return made

        self._job, self.tensors = prepare(source, request, options)

    def start(self) -> Tensors:
        self._job.start()
        return self.tensors

    def cancel(self) -> None:
        self._job.cancel()

    def pause(self, until: float) -> None:
        with LOCK:
            self._job.not_before = until
            for pool in (LOCAL_POOL, REMOTE_POOL):
                pool.wake()


def in_background(work: Callable[[], Any]) -> None:
    threading.Thread(target=work, daemon=True).start()


async def off_loop(work: Callable[[], _T], *, may_block: bool = False) -> _T:
    import concurrent.futures

    threads = concurrent.futures.ThreadPoolExecutor(1)
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, work)
    finally:
        threads.shutdown(wait=False)


async def as_completed(
    futures: Sequence[TensorFuture], interest: Interest
) -> AsyncGenerator[list[int], None]:
    loop, arrived = asyncio.get_running_loop(), asyncio.Queue[list[int]]()
    groups: dict[Promise, list[int]] = {}
    for slot, future in enumerate(futures):
        groups.setdefault(future.promise, []).append(slot)

    def deliver(slots: list[int]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(arrived.put_nowait, slots)

    for promise, slots in groups.items():
        promise.add_hook(functools.partial(deliver, slots))
        promise.want(interest)
    for _ in groups:
        yield await arrived.get()
