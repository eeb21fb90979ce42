"""Reads request bodies and streams answers, so that a slow or greedy peer costs only so much."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from formats.errors import size_text
from savedmodel.service.inference.bodies import TooLargeError
from savedmodel.service.settings import MAX_REQUEST_BYTES
from savedmodel.service.traffic import Budget
from savedmodel.service.transport.access import Rejection

_MOST_BUFFERED_BYTES = 8 * MAX_REQUEST_BYTES


class Uploads:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._bytes = Budget(_MOST_BUFFERED_BYTES, f"it holds {size_text(_MOST_BUFFERED_BYTES)} of requests")

    @contextlib.asynccontextmanager
    async def body(self, request: web.BaseRequest) -> AsyncIterator[bytes]:
        """The body as it was sent. It counts against the budget until the block ends."""
        if (request.content_length or 0) > MAX_REQUEST_BYTES:
            raise TooLargeError
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks, taken = [], 0
        try:
            try:
                async with asyncio.timeout(self._patience):
                    async for chunk in request.content.iter_any():
                        if taken + len(chunk) > MAX_REQUEST_BYTES:
                            raise TooLargeError
                        self._bytes.take(len(chunk))
                        taken += len(chunk)
                        chunks.append(chunk)
            except TimeoutError:
                raise Rejection(408, f"the body did not arrive within {self._patience:g} s.") from None
            except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
                raise Rejection(400, "the body is cut short, or its chunks are malformed.") from None
            chunks = [b"".join(chunks)]
            yield chunks[0]
        finally:
            self._bytes.give_back(taken)


def is_gzip(request: web.BaseRequest) -> bool:
    encoding = request.headers.get("Content-Encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip"):
        raise Rejection(415, f"the Content-Encoding {encoding[:50]!r} is not supported. Use gzip, or none.")
    return encoding.endswith("gzip")


class Download:
    """An answer that is written piece by piece. A peer that stops reading it is dropped."""

    def __init__(self, request: web.BaseRequest, patience: float, headers: dict[str, str]) -> None:
        self._request, self._patience = request, patience
        self.response = web.StreamResponse(headers={"Content-Type": "application/octet-stream", **headers})

    async def write(self, data: bytes | memoryview) -> None:
        try:
            async with asyncio.timeout(self._patience):
                await self.response.prepare(self._request)
                # A copy, because the transport may keep it for longer than the version is held.
                await self.response.write(bytes(data))
        except TimeoutError:
            if self._request.transport:
                self._request.transport.abort()
            raise ConnectionAbortedError from None

    def share(self, descriptor: int, data: bytes) -> bytes:
        return data
