"""Answers the requests of `savedmodel.connect`, on either transport. `protocol.wire` describes them."""

import asyncio
import contextlib
import functools
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any, Protocol

from formats.checksums import CRC32C
from formats.dtypes import OBJECT, Array
from formats.errors import CheckpointError
from formats.interface import boxes
from restore import TensorFuture
from restore.interface import Interest, as_completed, off_loop
from savedmodel.protocol import wire
from savedmodel.protocol.errors import ServiceError, encode_error
from savedmodel.protocol.wire import Header, Payload
from savedmodel.service.inference import bodies
from savedmodel.service.metrics import Metrics
from savedmodel.service.traffic import Activity
from savedmodel.service.transport.transfers import write_chunks
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.models import Load
from savedmodel.service.versions.polling import Poller
from savedmodel.service.versions.version_lookup import Finder

INLINE_BYTES = 256 << 10  # less than this is quicker to handle on the loop than to hand to a thread
_INLINE_CHECKSUM_BYTES = 4 << 20  # the same, where there is nothing to copy
_FRAMES_PER_TURN = 64
_REQUEST_BYTES_PER_TENSOR = 256  # for its slot and its slice


class Peer(Protocol):
    async def write(self, data: bytes | memoryview) -> None:
        """Raises `ConnectionError` if the peer is gone, or has stopped reading."""

    def share(self, descriptors: Sequence[int], data: bytes) -> bytes:
        """Send descriptors with the start of `data`, if this transport can. Returns what is not yet sent."""


async def payload_of(array: Array, index: Any) -> Payload:
    if index is not None:
        array = array[boxes.as_slices(boxes.select(array.shape, index)[0])]
    most_bytes = _INLINE_CHECKSUM_BYTES if array.flags.c_contiguous else INLINE_BYTES
    if array.dtype != OBJECT and array.nbytes < most_bytes:
        return Payload(array)
    return await off_loop(lambda: Payload(array))


class Sessions:
    def __init__(
        self,
        manager: Manager,
        poller: Poller,
        finder: Finder,
        metrics: Metrics,
        active: Activity,
        overview: Callable[[], Header],
    ) -> None:
        self._manager, self._poller, self._finder = manager, poller, finder
        self._metrics, self._active, self._overview = metrics, active, overview
        self.ended = asyncio.Event()
        """Set it to drop the clients' leases."""

    @property
    def most_request_bytes(self) -> int:
        """Enough to list every tensor of any version. The front parses these, so it takes no more."""
        tensors = max((len(load.servable.names) for load in self._manager.loads.values()), default=0)
        return INLINE_BYTES + _REQUEST_BYTES_PER_TENSOR * tensors

    def request_size(self, prefix: bytes) -> int:
        """How many bytes follow a request's prefix."""
        decoded = wire.decode_prefix(prefix)
        if decoded is None or decoded.payload_bytes:
            raise ServiceError("the request is damaged.")
        if decoded.header_bytes > self.most_request_bytes:
            raise bodies.too_large(limit=self.most_request_bytes)
        return decoded.header_bytes

    async def answer(
        self, frame: bytes, peer: Peer, check_sharing: Callable[[], None] = lambda: None
    ) -> None:
        """The transport cancels this when the peer goes away. `check_sharing` raises to withhold weights."""
        sharing = {"files": self._files, "attach": self._attach, "fetch": self._fetch}
        ops = {
            "hello": self._hello,
            "overview": self._send_overview,
            "status": self._status,
            "next": self._next,
        } | sharing
        with contextlib.suppress(ConnectionError):
            try:
                request = await _decode(frame)
                if (op := _field(request, "op", str)) not in ops:
                    raise ServiceError(f"the server does not know the request {op[:50]!r}.")
                if op in sharing:
                    check_sharing()
                await ops[op](request, peer)
            except CheckpointError as error:
                await send_error(peer, error)

    async def _hello(self, request: Header, peer: Peer) -> None:
        await _send(peer, {})

    async def _send_overview(self, request: Header, peer: Peer) -> None:
        await _send(peer, self._overview())

    async def _status(self, request: Header, peer: Peer) -> None:
        name = _field(request, "model", str)
        if name not in self._manager.models:
            await self._poller.look(name)
        versions = [
            (version, state, progress, error and encode_error(error))
            for version, state, progress, error, _ in self._manager.statuses(self._finder.model(name))
        ]
        await _send(peer, {"versions": versions})

    async def _next(self, request: Header, peer: Peer) -> None:
        name, after = _field(request, "model", str), _field(request, "after", str, NoneType)
        found: Header = {}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_timeout(request)):
                while (
                    not (found := self._successor(name, after, now=bool(request.get("now"))))
                    and "after" in request
                ):
                    if self._manager.is_closed:
                        raise ServiceError("the server is shutting down.")
                    await self._manager.changed()
        await _send(peer, found)

    def _successor(self, name: str, after: str | None, *, now: bool) -> Header:
        """A watcher whose last load is forgotten, as after a restart, goes on from the live one."""
        history = list(self._manager.models[name].history) if name in self._manager.models else []
        names = [load for load, _ in history]
        position = 0 if after is None and not now else names.index(after) + 1 if after in names else -1
        return next(({"load": load, "version": number} for load, number in history[position:]), {})

    async def _wait_for_version(self, request: Header) -> Load:
        name, number = _field(request, "model", str), _field(request, "version", int, NoneType)
        return await self._finder.wait(name, number, _timeout(request))

    async def _files(self, request: Header, peer: Peer) -> None:
        files = (await self._wait_for_version(request)).servable.companions
        await _send(peer, {"files": list(files)})
        for data in files.values():
            await _send_file(peer, [data])

    async def _attach(self, request: Header, peer: Peer) -> None:
        load = await self._wait_for_version(request)
        with self._manager.holding(load), self._metrics.clients.track_inprogress():
            await self._describe(load, peer, with_graph=bool(request.get("graph")))
            await self.ended.wait()

    async def _describe(self, load: Load, peer: Peer, *, with_graph: bool) -> None:
        servable = load.servable
        parsed = servable.parsed
        files = {name: parsed.files.pieces(name) for name in parsed.files} if with_graph and parsed else {}
        names = () if servable.is_complete else servable.names
        unready = [slot for slot, name in enumerate(names) if not servable.tensors[name].has_result()]
        manifest = servable.manifest
        header = {"unready": unready, "files": list(files), "tags": sorted(parsed.tags) if parsed else None}
        head = wire.encode_head(header, manifest.nbytes, manifest.checksum)
        await peer.write(peer.share(servable.descriptors, head) if servable.descriptors else head)
        await write_chunks(peer.write, manifest.chunks())
        for pieces in files.values():
            await _send_file(peer, pieces)

    async def _fetch(self, request: Header, peer: Peer) -> None:
        load = self._finder.named(_field(request, "load", str))
        with self._manager.holding(load) as servable, self._active:
            try:
                indices = {
                    slot: tuple(slice(*axis) for axis in box or ()) or None for slot, box in request["sent"]
                }
                futures = {
                    slot: servable.tensors[servable.names[slot]] for slot in [*request["mapped"], *indices]
                }
                received = {
                    slot: max(0, operator.index(count)) for slot, count in request.get("received", ())
                }
            except (LookupError, TypeError, ValueError):
                raise ServiceError("the request is malformed: it lists no valid tensors.") from None
            is_awaited = request.get("urgent") and not all(each.done() for each in futures.values())
            started = time.monotonic()
            slots, interest = list(futures), Interest.FIRST if request.get("urgent") else Interest.START
            async for arrived in as_completed(list(futures.values()), interest):
                await self._settle(
                    load, peer, {slots[at]: futures[slots[at]] for at in arrived}, indices, received
                )
            if is_awaited:
                self._metrics.reader_waits.observe(time.monotonic() - started)

    async def _settle(
        self,
        load: Load,
        peer: Peer,
        futures: Mapping[int, TensorFuture],
        indices: Mapping[int, Any],
        received: Mapping[int, int],
    ) -> None:
        mapped, frames = [], bytearray()  # small frames go out together
        sent_bytes = self._metrics.series(self._metrics.sent_bytes, load.model)
        for position, (slot, future) in enumerate(futures.items(), 1):
            if error := future.exception():
                if self._manager.is_closed:
                    raise ServiceError("the server shut down before it had loaded this version.")
                frames += wire.encode_head({"slots": [slot], "failure": encode_error(error)})
            elif slot in indices:
                payload = await payload_of(future.result(), indices[slot])
                start = min(received.get(slot, 0), payload.nbytes)
                frames += wire.encode_head({"slots": [slot]}, payload.nbytes - start, payload.checksum)
                if payload.nbytes < INLINE_BYTES:
                    frames += b"".join(payload.chunks(start))
                else:
                    await _flush(peer, frames)
                    await write_chunks(peer.write, payload.chunks(start))
                sent_bytes.inc(payload.nbytes - start)
            else:
                mapped.append(slot)
            if len(frames) >= INLINE_BYTES or not position % _FRAMES_PER_TURN:
                await _flush(peer, frames)
                await asyncio.sleep(0)
        if mapped:
            frames += wire.encode_head({"slots": mapped})
        await _flush(peer, frames)


async def _flush(peer: Peer, frames: bytearray) -> None:
    if frames:
        await peer.write(bytes(frames))
        frames.clear()


async def _decode(frame: bytes) -> Header:
    prefix, text = wire.decode_prefix(frame[: wire.PREFIX_BYTES]), frame[wire.PREFIX_BYTES :]
    if prefix is None or wire.checksum(text) != prefix.header_checksum:
        raise ServiceError("the request is damaged.")
    return bodies.parse(text) if len(text) < INLINE_BYTES else await off_loop(lambda: bodies.parse(text))


def _field(request: Header, name: str, *kinds: type) -> Any:
    if type(request.get(name)) not in kinds:
        raise ServiceError(f"the request is malformed: {name!r} must be of type {kinds[0].__name__}.")
    return request.get(name)


def _timeout(request: Header) -> float | None:
    seconds: float | None = _field(request, "timeout", float, int, NoneType)
    if seconds is not None and not 0 <= seconds < 1e9:
        raise ServiceError("the request is malformed: 'timeout' must be a number of seconds.")
    return seconds


async def _send(peer: Peer, header: Header) -> None:
    await peer.write(wire.encode_head(header))


async def _send_file(peer: Peer, pieces: Sequence[bytes | memoryview]) -> None:
    """As one payload. Joining the pieces of a large graph would copy it, and hold up the loop."""
    chunks = [
        memoryview(piece)[start : start + INLINE_BYTES]
        for piece in pieces
        for start in range(0, len(piece), INLINE_BYTES)
    ]

    def checksum() -> int:
        return functools.reduce(lambda so_far, chunk: CRC32C.update(chunk, so_far), chunks, 0)

    nbytes = sum(map(len, chunks))
    await peer.write(
        wire.encode_head({}, nbytes, checksum() if nbytes < INLINE_BYTES else await off_loop(checksum))
    )
    await write_chunks(peer.write, chunks)


async def send_error(peer: Peer, error: CheckpointError) -> None:
    await _send(peer, {"error": encode_error(error)})
