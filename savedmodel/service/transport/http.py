"""What every HTTP request goes through: access, routing, errors, CORS, metrics and the access log."""

import logging
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from aiohttp import web
from aiohttp.http import HttpProcessingError

from formats import errors
from formats.errors import CheckpointError, MismatchError
from savedmodel.errors import ExecutionError
from savedmodel.protocol.errors import ModelNotFoundError, ServiceError
from savedmodel.service import logs
from savedmodel.service.inference.bodies import TooLargeError
from savedmodel.service.inference.rest import METHODS
from savedmodel.service.metrics import Metrics
from savedmodel.service.settings import MAX_VERSION, Settings
from savedmodel.service.traffic import Activity
from savedmodel.service.transport.access import Guard, Rejection
from savedmodel.service.transport.connections import Connections
from savedmodel.service.versions.manager import Manager

_STATUSES = (
    (TimeoutError, 504),
    (TooLargeError, 413),
    (ServiceError, 503),
    (ModelNotFoundError | errors.TensorNotFoundError, 404),
    (MismatchError | ExecutionError | errors.LimitError, 400),
    (errors.UnsupportedError, 501),
    (CheckpointError, 500),
)
_CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "POST, GET",
    "Access-Control-Allow-Headers": "Content-Type, Content-Encoding, Authorization",
    "Access-Control-Expose-Headers": "*",
}
_MOST_REMEMBERED_PATHS = 256
_ABANDONED = 499  # the status that logs give a request whose client left, by nginx's convention


@dataclass(slots=True)
class Exchange:
    """One request. Its handler adds what the answer's headers, the metrics and the access log need."""

    request: web.BaseRequest
    fields: Mapping[str, str]  # of the path
    headers: dict[str, str]
    version: int | None = None  # that answers
    run_seconds: float | None = None

    @property
    def target(self) -> tuple[str, int | None, str | None]:
        """The model, the version's number and the label that the path names."""
        text, number = self.fields.get("version"), None
        if text is not None:
            digits = text.lstrip("0") or "0"
            if not (text.isascii() and text.isdigit() and len(digits) < 20 and int(digits) <= MAX_VERSION):
                raise Rejection(400, f"a version must be an integer from 0 to {MAX_VERSION}.")
            number = int(digits)
        return self.fields["model"], number, self.fields.get("label")

    def answer_from(self, version: int) -> None:
        self.version = version
        self.headers["X-Model-Version"] = str(version)

    def json(self, value: object, status: int = 200) -> web.Response:
        return web.json_response(value, status=status, headers=self.headers)


class Route(NamedTuple):
    name: str  # its label in the metrics
    method: str
    paths: Sequence[str]  # in the syntax of aiohttp's router
    handler: Callable[[Exchange], Awaitable[web.StreamResponse]]
    is_probe: bool = False
    holds_up_drain: bool = True


_Resolved: TypeAlias = tuple[Route | None, Mapping[str, str]]  # with the fields of the path


class Http:
    def __init__(
        self,
        settings: Settings,
        routes: Sequence[Route],
        guard: Guard,
        connections: Connections,
        manager: Manager,
        metrics: Metrics,
        active: Activity,
    ) -> None:
        self._settings, self._guard, self._connections = settings, guard, connections
        self._manager, self._metrics, self._active = manager, metrics, active
        self._router = web.UrlDispatcher()
        # Paths alone choose a route. Otherwise a GET of `m:predict` would ask for a model of that name.
        self._routes: dict[Any, Route] = {
            self._router.add_route("*", path, self.handle): route for route in routes for path in route.paths
        }
        self._resolved: dict[str, _Resolved] = {}  # by path, since clients repeat a few
        logging.getLogger("aiohttp.server").addFilter(_without_clients_tracebacks)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        started = time.perf_counter()
        route, fields = self._resolved.get(request.raw_path) or await self._resolve(request)
        exchange = Exchange(request, fields, dict(_CORS_HEADERS) if self._settings.cors else {})
        status, failure = _ABANDONED, None
        try:
            with self._connections.busy(request.transport):
                try:
                    response = await self._answer(route, exchange)
                except Exception as error:
                    # Without its frames, which hold the body, so that no cycle keeps that in memory.
                    response, failure = _explain(error, exchange), error.with_traceback(None)
            if self._manager.is_closed:
                response.force_close()
            status = response.status
            return response
        finally:
            self._record(route, exchange, status, failure, time.perf_counter() - started)

    async def _resolve(self, request: web.BaseRequest) -> _Resolved:
        match = await self._router.resolve(request)  # type: ignore[arg-type]
        resolved = self._routes.get(match.route), dict(_names_in(request, match))
        if len(self._resolved) >= _MOST_REMEMBERED_PATHS:
            self._resolved.clear()
        self._resolved[request.raw_path] = resolved
        return resolved

    async def _answer(self, route: Route | None, exchange: Exchange) -> web.StreamResponse:
        request = exchange.request
        is_preflight = request.method == "OPTIONS" and self._settings.cors
        self._guard.check(request.headers, is_probe=is_preflight or (route is not None and route.is_probe))
        # To the router, `m:explain` is the status of a model of that name.
        if route is None or (route.name == "status" and ":" in request.rel_url.raw_path):
            status = 400 if request.path.lower().startswith("/v1/") else 404
            raise Rejection(
                status, "there is no such route. Try /v1/models/MODEL, with :predict or /metadata."
            )
        if is_preflight:
            if "Origin" not in request.headers:
                raise Rejection(400, "a CORS preflight needs an Origin header.")
            return exchange.json({})
        if route.method != ("GET" if request.method == "HEAD" else request.method):
            raise Rejection(400, f"this route takes {route.method}.", {"Allow": route.method})
        if not route.holds_up_drain:
            return await route.handler(exchange)
        with self._active:
            return await route.handler(exchange)

    def _record(
        self, route: Route | None, exchange: Exchange, status: int, error: Exception | None, seconds: float
    ) -> None:
        request, name = exchange.request, route.name if route else "other"
        model = exchange.fields.get("model", "")
        model = model if model in self._manager.models else ""
        if route is None or route.holds_up_drain:
            self._metrics.series(self._metrics.requests, model, name, status).observe(seconds)
        if name in METHODS and request.method == "POST" and status != _ABANDONED:
            self._metrics.observe_call(
                model, exchange.version, name, "REST", error, seconds, exchange.run_seconds
            )
        if self._settings.access_log:
            logs.log_request(
                peer=request.remote or "",
                method=request.method,
                path=request.rel_url.raw_path,
                status=status,
                seconds=seconds,
                model=model,
                version=exchange.version,
            )


def _names_in(request: web.BaseRequest, match: Mapping[str, str]) -> Mapping[str, str]:
    """The router leaves bytes that are not UTF-8 escaped, though a directory's name may have them."""
    path = request.rel_url.raw_path
    if "%" not in path or "%25" in path:  # then a percent sign stands for itself
        return match
    return {key: urllib.parse.unquote(text, errors="surrogateescape") for key, text in match.items()}


def _explain(error: Exception, exchange: Exchange) -> web.Response:
    status, message = next((code for kind, code in _STATUSES if isinstance(error, kind)), None), str(error)
    if isinstance(error, Rejection):
        status = error.status
        exchange.headers.update(error.headers)
    elif status == 503:
        exchange.headers["Retry-After"] = "1"
    elif status is None:
        logs.log.error("a request met an unexpected error", exc_info=error)
        status, message = (
            500,
            f"the server met an unexpected {type(error).__name__}. Its log has the details.",
        )
    return exchange.json({"error": message}, status)


def _without_clients_tracebacks(record: logging.LogRecord) -> bool:
    """aiohttp logs a request that is not HTTP as if it were a fault of the server's."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg, record.args = "a request was not valid HTTP: %s", (type(error).__name__,)
        record.exc_info, record.levelname, record.levelno = None, "WARNING", logging.WARNING
    return True
