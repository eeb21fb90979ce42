"""Reads request bodies and streams answers, so that a slow or greedy peer costs only so much."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

from aiohttp import web
from aiohttp.http import HttpProcessingError

from savedmodel.service.inference.bodies import too_large
from savedmodel.service.settings import MAX_REQUEST_BYTES
from savedmodel.service.traffic import ByteBudget, Held
from savedmodel.service.transport.access import Rejection

_LEAST_CHUNK_BYTES = 4096


class Uploads:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.budget = ByteBudget("requests")

    async def body(self, request: web.BaseRequest, held: Held, limit: int = MAX_REQUEST_BYTES) -> list[bytes]:
        """The chunks of the body, as it was sent. They are added to `held`, a part of `budget`."""
        if (request.content_length or 0) > limit:
            raise too_large(limit=limit)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks: list[bytes] = []
        deadline = time.monotonic() + self._timeout
        while chunk := await self._read(request, deadline):
            if held.nbytes + len(chunk) > limit:
                raise too_large(limit=limit)
            held.add(len(chunk))
            # Tiny chunks would take far more memory than their bytes.
            chunks.append(chunks.pop() + chunk if chunks and len(chunks[-1]) < _LEAST_CHUNK_BYTES else chunk)
        return chunks

    async def _read(self, request: web.BaseRequest, deadline: float) -> bytes:
        try:
            if request.content.is_eof():  # all of it has arrived, as a small body has
                return request.content.read_nowait()
            async with asyncio.timeout_at(deadline):
                return await request.content.readany()
        except TimeoutError:
            raise Rejection(408, f"the body did not arrive within {self._timeout:g} s.") from None
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise Rejection(400, "the body is cut short, or its chunks are malformed.") from None


async def write_chunks(
    write: Callable[[bytes | memoryview], Awaitable[None]], chunks: Iterable[bytes | memoryview]
) -> None:
    for position, chunk in enumerate(chunks):
        if position:
            await asyncio.sleep(0)  # a write to a quick reader does not yield by itself
        await write(chunk)


class Download:
    """An answer that is written piece by piece. A peer that stops reading it is dropped."""

    def __init__(self, request: web.BaseRequest, timeout: float, headers: Mapping[str, str]) -> None:
        self._request, self._timeout = request, timeout
        self.response = web.StreamResponse(headers={"Content-Type": "application/octet-stream", **headers})

    async def write(self, data: bytes | memoryview) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self.response.prepare(self._request)
                # A copy, because the transport may keep it for longer than the version is held.
                await self.response.write(bytes(data))
        except TimeoutError:
            if self._request.transport:
                self._request.transport.abort()
            raise ConnectionAbortedError from None

    def share(self, descriptors: Sequence[int], data: bytes) -> bytes:
        return data
