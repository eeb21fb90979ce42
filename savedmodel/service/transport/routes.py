"""The HTTP API: TensorFlow Serving's REST routes, and ours beside them."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from formats.dtypes import dtype_name
from formats.errors import CheckpointError, MismatchError, located
from formats.interface import boxes
from restore.interface import off_loop
from savedmodel.protocol import wire
from savedmodel.service.inference.rest import METHODS, RestCodec
from savedmodel.service.metrics import Metrics
from savedmodel.service.settings import Settings
from savedmodel.service.traffic import Held
from savedmodel.service.transport import descriptions
from savedmodel.service.transport.access import Guard, Rejection
from savedmodel.service.transport.caller import Caller
from savedmodel.service.transport.http import Exchange, Route
from savedmodel.service.transport.sessions import INLINE_BYTES, Sessions, payload_of
from savedmodel.service.transport.transfers import Download, Uploads, write_chunks
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.models import Model
from savedmodel.service.versions.version_lookup import Finder

_rest_codec = functools.cache(RestCodec)  # so that a batch's pickle holds it once


def _any_case(text: str) -> str:
    """A part of a path whose letters may be of either case, as in TensorFlow Serving."""
    return f"{{_{''.join(filter(str.isalnum, text))}:(?i:{text})}}"


def _model_paths(ending: str) -> list[str]:
    model = f"/{_any_case('v1/models')}/{{model:[^/]+}}"
    choices = "", f"/{_any_case('versions')}/{{version}}", f"/{_any_case('labels')}/{{label}}"
    return [f"{model}{choice}{ending}{{_slash:/?}}" for choice in choices]


def _is_loading(model: Model) -> bool:
    """A load from storage that has stopped answering is not waited for."""
    return model.loading is not None and model.scan_error is None


def parse_slice(text: str) -> tuple[Any, ...]:
    """NumPy's notation, as in `10:20,::2`."""

    def parse_axis(axis: str) -> Any:
        if ":" in axis:
            return slice(*(int(bound) if bound.strip() else None for bound in axis.split(":")))
        return ... if axis.strip() == "..." else int(axis)

    try:
        return tuple(map(parse_axis, text.split(",")))
    except (ValueError, TypeError):
        raise MismatchError(f"cannot parse the slice {text[:100]!r}. Write it like '10:20,:'.") from None


@dataclass(kw_only=True)
class Routes:
    settings: Settings
    guard: Guard
    manager: Manager
    reload: Callable[[], Awaitable[Sequence[CheckpointError]]]
    finder: Finder
    sessions: Sessions
    caller: Caller
    uploads: Uploads
    metrics: Metrics
    stall_seconds: float

    def table(self) -> Sequence[Route]:
        """The first whose path fits is taken."""

        def fixed(path: str) -> list[str]:
            return ["/" + _any_case(path[1:])]

        monitoring = [self.settings.monitoring_path] if self.settings.monitoring_path else []
        return [
            *(
                Route(name, "POST", _model_paths(f":{_any_case(name)}"), functools.partial(self._call, name))
                for name in METHODS
            ),
            Route("healthz", "GET", fixed("/healthz"), self._health, is_probe=True),
            Route("readyz", "GET", fixed("/readyz"), self._readiness, is_probe=True),
            Route("metrics", "GET", [*fixed("/metrics"), *monitoring], self._metrics),
            Route("reload", "POST", fixed("/v1/reload"), self._reload),
            # Its streams last as long as their clients do.
            Route("client", "POST", fixed(wire.HTTP_ROUTE), self._client, holds_up_drain=False),
            Route("models", "GET", fixed("/v1/models/?"), self._models),
            Route("status", "GET", _model_paths(""), self._status),
            Route("metadata", "GET", _model_paths(f"/{_any_case('metadata')}"), self._metadata),
            Route("tensors", "GET", _model_paths(f"/{_any_case('tensors')}"), self._tensors),
            Route("tensor", "GET", _model_paths(f"/{_any_case('tensors')}/{{tensor:(?s:.+)}}"), self._tensor),
        ]

    async def _health(self, exchange: Exchange) -> web.Response:
        return exchange.json({"status": "ok"})

    async def _readiness(self, exchange: Exchange) -> web.Response:
        if not self.manager.is_ready:
            reason = "it is shutting down" if self.manager.is_closed else "its models are not live yet"
            raise Rejection(503, f"the server is not ready: {reason}.")
        return exchange.json({"status": "ready"})

    async def _metrics(self, exchange: Exchange) -> web.Response:
        page, content_type = self.metrics.render()
        return web.Response(body=page, headers={"Content-Type": content_type, **exchange.headers})

    async def _reload(self, exchange: Exchange) -> web.Response:
        request, headers = exchange.request, exchange.request.headers
        self.guard.check_change(request.remote or "", headers.get("Authorization", ""), headers.get("Origin"))
        if refusals := await asyncio.shield(self.reload()):
            raise Rejection(400, f"the reload was refused, and the old settings stay: {refusals[0]}")
        while "wait" in request.query and any(map(_is_loading, self.manager.models.values())):
            await self.manager.changed()
        return await self._models(exchange)

    async def _models(self, exchange: Exchange) -> web.Response:
        listed = {
            name: descriptions.status(self.manager.statuses(model))
            for name, model in self.manager.models.items()
        }
        return exchange.json({"models": listed})

    async def _client(self, exchange: Exchange) -> web.StreamResponse:
        exchange.headers |= {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        download = self._download(exchange)
        with Held(self.uploads.budget) as held:
            chunks = await self.uploads.body(exchange.request, held, self.sessions.most_request_bytes)
            await self.sessions.answer(b"".join(chunks), download, self._check_sharing)
        return download.response

    async def _status(self, exchange: Exchange) -> web.Response:
        return exchange.json(descriptions.status(self.finder.statuses(*exchange.target)))

    async def _metadata(self, exchange: Exchange) -> web.Response:
        return exchange.json(descriptions.metadata(self.finder.live(*exchange.target)))

    async def _call(self, method: str, exchange: Exchange) -> web.StreamResponse:
        target = exchange.target
        # As in TensorFlow Serving, a body of any other encoding is read as it is.
        is_gzip = exchange.request.headers.get("Content-Encoding", "").strip().lower() in ("gzip", "x-gzip")
        codec = _rest_codec(method, is_gzip)
        with Held(self.uploads.budget) as held_body, Held(self.caller.answers) as held_answer:
            body = await self.uploads.body(exchange.request, held_body)
            load = self.finder.live(*target)
            exchange.answer_from(load.version.number)
            # Only a worker learns how large a gzip body is, and a large one would hold up its batch.
            answer = await self.caller.call(load, codec, body, held_answer, may_batch=not is_gzip)
            exchange.run_seconds = answer.run_seconds
            headers = {**exchange.headers, "Content-Type": "application/json"}
            if answer.nbytes < INLINE_BYTES:
                return web.Response(body=b"".join(answer.chunks), headers=headers)
            exchange.headers = {**headers, "Content-Length": str(answer.nbytes)}
            download = self._download(exchange)
            with contextlib.suppress(ConnectionError):
                await write_chunks(download.write, answer.chunks)
            return download.response

    async def _tensors(self, exchange: Exchange) -> web.Response:
        self._check_sharing()
        load = self.finder.readable(*exchange.target)
        with self.manager.holding(load):
            # `json.dumps` would keep the GIL until the whole list was written.
            text = await off_loop(lambda: "".join(json.JSONEncoder().iterencode(descriptions.tensors(load))))
        return web.json_response(text=text, headers=exchange.headers)

    async def _tensor(self, exchange: Exchange) -> web.StreamResponse:
        request, name = exchange.request, exchange.fields["tensor"]
        self._check_sharing()
        load = self.finder.readable(*exchange.target)
        exchange.answer_from(load.version.number)
        with self.manager.holding(load) as servable:
            future = servable.tensors[servable.aliases.get(name, name)]
            index = parse_slice(request.query["slice"]) if "slice" in request.query else None
            with located(load.model, future.name):
                shape = boxes.select(future.shape, index)[1]
            if not future.done():
                with self.metrics.reader_waits.time(), contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.stall_seconds):
                        await future
            if not future.done():
                raise TimeoutError(
                    f"the tensor was not read within the deadline of {self.stall_seconds:g} s."
                )
            payload = await payload_of(future.result(), index)
            exchange.headers |= {
                "Content-Length": str(payload.nbytes),
                "X-Tensor-Dtype": dtype_name(future.dtype),
                "X-Tensor-Shape": json.dumps(shape),
                "X-Tensor-Crc32c": f"{payload.checksum:08x}",
            }
            download = self._download(exchange)
            if request.method != "HEAD":
                with contextlib.suppress(ConnectionError):
                    await write_chunks(download.write, payload.chunks())
                    self.metrics.series(self.metrics.sent_bytes, load.model).inc(payload.nbytes)
        return download.response

    def _check_sharing(self) -> None:
        if not self.settings.shares_weights:
            raise Rejection(403, "this server does not hand out weights over HTTP. See --share-weights.")

    def _download(self, exchange: Exchange) -> Download:
        return Download(exchange.request, self.stall_seconds, exchange.headers)
