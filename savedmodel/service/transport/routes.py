"""The HTTP API: TensorFlow Serving's REST routes, and ours beside them."""

import asyncio
import contextlib
import json
import re
import time
import urllib.parse
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiohttp import web

from formats import errors
from formats.dtypes import dtype_name
from formats.errors import CheckpointError, MismatchError, located, printable
from formats.layout import boxes
from savedmodel.errors import ExecutionError
from savedmodel.protocol import wire
from savedmodel.protocol.errors import ModelNotFoundError
from savedmodel.service.inference.bodies import TooLargeError
from savedmodel.service.inference.calls import METHODS, Calls
from savedmodel.service.logs import log
from savedmodel.service.metrics import Metrics
from savedmodel.service.traffic import Budget, OverloadedError
from savedmodel.service.transport import descriptions, transfers
from savedmodel.service.transport.access import Guard, Rejection
from savedmodel.service.transport.sessions import Sessions, payload_of, write_payload
from savedmodel.service.transport.transfers import Download, Uploads
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.polling import Poller
from savedmodel.service.versions.version_lookup import Finder

_MODEL_PATH = re.compile(
    r"/v1/models/(?P<model>[^/:]+)(?:/versions/(?P<version>[^/:]+)|/labels/(?P<label>[^/:]+))?"
    rf"(?::(?P<method>{'|'.join(METHODS)})|/(?P<page>metadata|tensors)|/tensors/(?P<tensor>.+))?/?",
    re.IGNORECASE | re.ASCII,
)
_PROBES = ("healthz", "readyz")
_STATUSES = (
    (TooLargeError, 413),
    (OverloadedError, 503),
    (ModelNotFoundError | errors.TensorNotFoundError, 404),
    (MismatchError | ExecutionError | errors.LimitError, 400),
    (errors.UnsupportedError, 501),
    (CheckpointError, 500),
)


class Target(NamedTuple):
    """What a request's path asks for."""

    route: str = "other"
    model: str = ""
    version: int | None = None
    tensor: str = ""


def parse_path(raw_path: str) -> Target:
    fixed = {"/healthz": "healthz", "/readyz": "readyz", "/metrics": "metrics", "/v1/reload": "reload"}
    if route := (fixed | {wire.HTTP_ROUTE: "client"}).get(raw_path.lower()):
        return Target(route)
    # Some clients escape the colon before the method.
    match = _MODEL_PATH.fullmatch(
        re.sub(rf"(?i)^(?!.*/tensors/)(.*)%3A({'|'.join(METHODS)})$", r"\1:\2", raw_path)
    )
    if not match:
        raise Rejection(404, "there is no such route. Try /v1/models/MODEL, with :predict or /metadata.")
    if match["label"]:
        raise Rejection(400, "version labels are not supported. Use /versions/N, or pin one with --pin.")
    if match["version"] and not re.fullmatch(r"[0-9]{1,18}", match["version"]):
        raise Rejection(400, "a version must be an integer of up to 18 digits.")
    route = "tensor" if match["tensor"] else (match["method"] or match["page"] or "status").lower()
    model, tensor = (
        urllib.parse.unquote(match[part] or "", errors="surrogateescape") for part in ("model", "tensor")
    )
    return Target(route, model, int(match["version"]) if match["version"] else None, tensor)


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


@dataclass
class Routes:
    guard: Guard
    manager: Manager
    poller: Poller
    finder: Finder
    sessions: Sessions
    calls: Calls
    uploads: Uploads
    metrics: Metrics
    active: Budget
    patience: float

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        started, target = time.perf_counter(), Target()
        try:
            path = request.rel_url.raw_path
            self.guard.check(request.headers, is_probe=path[1:].lower() in _PROBES)
            target = parse_path(path)
            if target.route == "client":  # its streams last as long as their clients do
                return await self._dispatch(request, target)
            with self.active.taken():
                response = await self._dispatch(request, target)
        except Exception as error:
            response = self._explain(error)
        if self.manager.is_closed:
            response.force_close()
        model = printable(target.model) if target.model in self.manager.models else ""
        self.metrics.requests.labels(model, target.route, response.status).observe(
            time.perf_counter() - started
        )
        return response

    def _dispatch(self, request: web.BaseRequest, target: Target) -> Awaitable[web.StreamResponse]:
        table: dict[str, tuple[str, Callable[[web.BaseRequest, Target], Awaitable[web.StreamResponse]]]] = {
            "healthz": ("GET", self._health),
            "readyz": ("GET", self._readiness),
            "metrics": ("GET", self._metrics),
            "reload": ("POST", self._reload),
            "client": ("POST", self._client),
            "status": ("GET", self._status),
            "metadata": ("GET", self._metadata),
            "tensors": ("GET", self._tensors),
            "tensor": ("GET", self._tensor),
        }
        method, handler = table.get(target.route, ("POST", self._call))
        if method != ("GET" if request.method == "HEAD" else request.method):
            raise Rejection(405, f"this route takes {method}.", {"Allow": method})
        return handler(request, target)

    def _explain(self, error: Exception) -> web.Response:
        status, message, headers = 500, str(error), {}
        if isinstance(error, Rejection):
            status, headers = error.status, error.headers
        elif isinstance(error, TimeoutError):
            status, message = 504, f"the call ran past its deadline of {self.patience:g} s, and was stopped."
        elif isinstance(error, CheckpointError):
            status = next(code for kind, code in _STATUSES if isinstance(error, kind))
            headers = {"Retry-After": "1"} if status == 503 else {}
        else:
            log.error("a request met an unexpected error", exc_info=error)
            message = f"the server met an unexpected {type(error).__name__}. Its log has the details."
        return web.json_response({"error": message}, status=status, headers=headers)

    async def _health(self, request: web.BaseRequest, target: Target) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _readiness(self, request: web.BaseRequest, target: Target) -> web.Response:
        if not self.manager.is_ready:
            reason = "it is shutting down" if self.manager.is_closed else "its models are not live yet"
            raise Rejection(503, f"the server is not ready: {reason}.")
        return web.json_response({"status": "ready"})

    async def _metrics(self, request: web.BaseRequest, target: Target) -> web.Response:
        page, content_type = self.metrics.render()
        return web.Response(body=page, headers={"Content-Type": content_type})

    async def _reload(self, request: web.BaseRequest, target: Target) -> web.Response:
        await asyncio.shield(self.poller.reload())
        models = self.manager.models
        while "wait" in request.query and any(model.loading for model in models.values()):
            await self.manager.changed()
        statuses = {name: descriptions.status(self.manager.statuses(model)) for name, model in models.items()}
        return web.json_response({"models": statuses})

    async def _client(self, request: web.BaseRequest, target: Target) -> web.StreamResponse:
        download = Download(request, self.patience, {"Cache-Control": "no-store", "X-Accel-Buffering": "no"})
        async with self.uploads.body(request) as frame:
            await self.sessions.answer(frame, download)
        return download.response

    async def _status(self, request: web.BaseRequest, target: Target) -> web.Response:
        statuses = self.manager.statuses(self.finder.model(target.model))
        if not (chosen := [each for each in statuses if target.version in (None, each.version)]):
            what = "versions" if target.version is None else f"version {target.version}"
            raise ModelNotFoundError(f"model {target.model!r} has no {what}.")
        return web.json_response(descriptions.status(chosen))

    async def _metadata(self, request: web.BaseRequest, target: Target) -> web.Response:
        return web.json_response(descriptions.metadata(self.finder.live(target.model, target.version)))

    async def _call(self, request: web.BaseRequest, target: Target) -> web.Response:
        is_gzip = transfers.is_gzip(request)
        async with self.uploads.body(request) as body:
            load = self.finder.live(target.model, target.version)
            answer = await self.calls.run(load, target.route, body, is_gzip=is_gzip)
        headers = {"X-Model-Version": str(load.version.number)}
        return web.Response(body=answer, content_type="application/json", headers=headers)

    async def _tensors(self, request: web.BaseRequest, target: Target) -> web.Response:
        load = self.finder.readable(target.model, target.version)
        with self.manager.holding(load):
            text = await asyncio.to_thread(lambda: json.dumps(descriptions.tensors(load)))
        return web.json_response(text=text)

    async def _tensor(self, request: web.BaseRequest, target: Target) -> web.StreamResponse:
        load = self.finder.readable(target.model, target.version)
        with self.manager.holding(load) as servable:
            future = servable.tensors[servable.aliases.get(target.tensor, target.tensor)]
            index = parse_slice(request.query["slice"]) if "slice" in request.query else None
            with located(load.model, future.name):
                shape = boxes.select(future.shape, index)[1]
            if not future.done():
                with self.metrics.reader_waits.time():
                    async with asyncio.timeout(self.patience):
                        await future
            payload = await payload_of(future.result(), index)
            headers = {
                "Content-Length": str(payload.nbytes),
                "X-Model-Version": str(load.version.number),
                "X-Tensor-Dtype": dtype_name(future.dtype),
                "X-Tensor-Shape": json.dumps(shape),
                "X-Tensor-Crc32c": f"{payload.checksum:08x}",
            }
            download = Download(request, self.patience, headers)
            if request.method != "HEAD":
                with contextlib.suppress(ConnectionError):
                    await write_payload(download.write, payload)
                    self.metrics.sent_bytes.labels(printable(load.model)).inc(payload.nbytes)
        return download.response
