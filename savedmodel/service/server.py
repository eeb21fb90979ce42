"""Puts the service together, and runs it until it is told to stop."""

import asyncio
import contextlib
import functools
import gc
import math
import os
import resource
import signal
import socket
from typing import Any

from aiohttp import web

from formats.errors import CheckpointError
from savedmodel.service.inference.pool import WorkerPool
from savedmodel.service.logs import log
from savedmodel.service.metrics import Metrics
from savedmodel.service.settings import DEFAULT_TIMEOUT, Settings
from savedmodel.service.traffic import Activity
from savedmodel.service.transport import descriptions, sockets
from savedmodel.service.transport.access import Guard, check_token_has_tls
from savedmodel.service.transport.caller import Caller
from savedmodel.service.transport.certificates import Certificates
from savedmodel.service.transport.connections import Connections, Endpoint, most_connections, tcp_listeners
from savedmodel.service.transport.grpc.server import GrpcServer
from savedmodel.service.transport.grpc.services import Services
from savedmodel.service.transport.http import Http
from savedmodel.service.transport.routes import Routes
from savedmodel.service.transport.sessions import Sessions
from savedmodel.service.transport.transfers import Uploads
from savedmodel.service.versions.configuring import Configurator
from savedmodel.service.versions.keeping import Keeper
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.polling import Poller
from savedmodel.service.versions.version_lookup import Finder

_LAST_WRITES_SECONDS = 5.0


def run(settings: Settings) -> None:
    guard = Guard(settings)
    check_token_has_tls(settings)
    _allow_many_clients()
    if settings.cache:
        os.environ["SAVEDMODEL_CACHE"] = settings.cache
    gc.freeze()  # a collection holds up every request, so it should not visit the imported modules
    with contextlib.ExitStack() as cleanup:
        listener = None
        if settings.socket:
            listener = cleanup.enter_context(sockets.bound_socket(settings.socket, settings.socket_group))
        asyncio.run(_Service(settings, guard).run(listener))


def _allow_many_clients() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class _Service:
    def __init__(self, settings: Settings, guard: Guard) -> None:
        self._settings = settings
        # Calls may have no deadline, but no peer may stall for ever.
        self._stall_seconds = DEFAULT_TIMEOUT if settings.timeout == math.inf else settings.timeout
        metrics = Metrics()
        self._pool = pool = WorkerPool(settings, metrics)
        self._manager = manager = Manager(settings, metrics, pool)
        self._poller = poller = Poller(settings, metrics, manager)
        self._configurator = Configurator(settings, metrics, manager, poller)
        self._keeper = Keeper(manager)
        self._certificates = Certificates(settings)
        self._active = active = Activity()
        self._connections = Connections(self._stall_seconds, most_connections(settings))
        finder = Finder(manager, poller, metrics)
        self._sessions = Sessions(manager, poller, finder, metrics, active, self._overview)
        caller = Caller(settings, manager, pool)
        routes = Routes(
            settings=settings,
            guard=guard,
            manager=manager,
            reload=self._reload,
            finder=finder,
            sessions=self._sessions,
            caller=caller,
            uploads=Uploads(self._stall_seconds),
            metrics=metrics,
            stall_seconds=self._stall_seconds,
        )
        self._http = Http(settings, routes.table(), guard, self._connections, manager, metrics, active)
        self._grpc = None
        if settings.grpc:
            services = Services(settings, metrics, manager, finder, self._configurator, caller)
            self._grpc = GrpcServer(settings, metrics, services, self._certificates.grpc)
        self._stop, self._hang_up = asyncio.Event(), asyncio.Event()

    async def run(self, local_listener: socket.socket | None) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._hang_up.set)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop.set)
        http = web.Server(
            self._http.handle, handler_cancellation=True, auto_decompress=False, access_log=None
        )
        try:
            # If one of these fails, the server stops, and does not go on with models that nobody watches.
            async with asyncio.TaskGroup() as group:
                chores = [
                    group.create_task(chore)
                    for chore in (
                        self._poller.run(),  # first, since the others need its models
                        self._listen(http, local_listener),
                        self._configurator.run(),
                        self._keeper.run(),
                        self._reload_on_signal(),
                        self._connections.drop_idle(),
                    )
                ]
                await self._stop.wait()
                for chore in chores:
                    chore.cancel()
            await self._drain()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._manager.close()
            self._sessions.ended.set()
            if self._grpc:
                await self._grpc.stop(0)
            self._pool.close()
            http.pre_shutdown()
            await http.shutdown(_LAST_WRITES_SECONDS)
        log.info("stopped", extra={"event": "stopped"})

    async def _listen(self, http: web.Server, local_listener: socket.socket | None) -> None:
        settings = self._settings
        if self._grpc:
            self._grpc.prepare()
        if settings.listen_when_ready:
            await self._configurator.first_loads()
        addresses: dict[str, str | None] = {"url": None, "socket": settings.socket}
        # No wait comes between the ports, since a probe of one stands for all.
        if self._grpc:
            addresses |= await self._grpc.listen()
        if settings.port is not None:
            listeners = tcp_listeners(settings.host, settings.port)
            host, port, *_ = listeners[0].getsockname()
            scheme = "https" if settings.tls else "http"
            addresses["url"] = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
            for listener in listeners:
                self._connections.listen(listener, Endpoint(http, lambda: self._certificates.http))
        if local_listener:
            answer = functools.partial(
                sockets.serve_connection, self._sessions, self._connections, self._stall_seconds
            )
            self._connections.listen(
                local_listener, Endpoint(lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), answer))
            )
        what = settings.root or settings.config_file or ", ".join(settings.models)
        where = " and ".join(
            f"{each} (gRPC)" if "grpc" in kind else each for kind, each in addresses.items() if each
        )
        log.info("serving %s on %s", what, where, extra={"event": "listening", **addresses})
        if self._grpc:
            await self._grpc.replace_lost_gateways()

    async def _reload_on_signal(self) -> None:
        while await self._hang_up.wait():
            self._hang_up.clear()
            log.info("rescanning", extra={"event": "rescan"})
            await self._reload()

    async def _reload(self) -> list[CheckpointError]:
        """Returns why the certificates or the config were refused."""
        await self._certificates.reload()
        if self._grpc:
            self._grpc.use_tls(self._certificates.grpc)
        await self._configurator.reload()
        return list(filter(None, (self._certificates.error, self._configurator.error)))

    def _overview(self) -> dict[str, Any]:
        errors = {
            "certificates": self._certificates.error,
            **{f"the cache's copy of {each.model}": error for each, error in self._keeper.errors.items()},
            "config": self._configurator.error,
            "root": self._poller.root_error,
        }
        return descriptions.overview(self._manager, errors)

    async def _drain(self) -> None:
        """aiohttp's own shutdown would stop reading the bodies that are still on their way."""
        log.info("draining", extra={"event": "draining"})
        self._manager.close()
        self._connections.stop_listening()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._stall_seconds + 1):
                await asyncio.sleep(0.05)  # for connections that were accepted, and have not yet been read
                if self._grpc:
                    await self._grpc.stop(self._stall_seconds)
                await self._active.ended()
