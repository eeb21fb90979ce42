"""Puts the service together, and runs it until it is told to stop."""

import asyncio
import contextlib
import functools
import gc
import math
import resource
import signal
import socket

from aiohttp import web

from savedmodel.protocol.errors import ServiceError
from savedmodel.service.inference.calls import Calls
from savedmodel.service.logs import log
from savedmodel.service.metrics import Metrics
from savedmodel.service.settings import Settings
from savedmodel.service.traffic import Budget
from savedmodel.service.transport import sockets
from savedmodel.service.transport.access import Guard
from savedmodel.service.transport.routes import Routes
from savedmodel.service.transport.sessions import Sessions
from savedmodel.service.transport.transfers import Uploads
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.polling import Poller
from savedmodel.service.versions.version_lookup import Finder

_LAST_WRITES_SECONDS = 5.0


def run(settings: Settings) -> None:
    guard = Guard(settings)
    _allow_many_clients()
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
        metrics = Metrics()
        self._manager = manager = Manager(settings, metrics)
        self._poller = poller = Poller(settings, metrics, manager)
        self._active = active = Budget(math.inf, "")
        finder = Finder(manager, poller, metrics)
        self._sessions = sessions = Sessions(manager, poller, finder, metrics, active)
        self._calls = calls = Calls(settings, manager)
        uploads = Uploads(settings.timeout)
        self._routes = Routes(
            guard, manager, poller, finder, sessions, calls, uploads, metrics, active, settings.timeout
        )
        self._stop, self._hang_up = asyncio.Event(), asyncio.Event()

    async def run(self, listener: socket.socket | None) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._hang_up.set)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop.set)
        http = web.Server(
            self._routes.handle, handler_cancellation=True, auto_decompress=False, access_log=None
        )
        runner = web.ServerRunner(http, shutdown_timeout=_LAST_WRITES_SECONDS)
        await runner.setup()
        try:
            await self._listen(runner)
            answer = functools.partial(sockets.serve_connection, self._sessions, self._settings.timeout)
            local = listener and await asyncio.start_unix_server(
                answer, sock=listener, backlog=sockets.BACKLOG
            )
            # If one of these fails, the server stops, and does not go on with a root that nobody watches.
            async with asyncio.TaskGroup() as group:
                chores = [group.create_task(self._poller.run()), group.create_task(self._reload_on_signal())]
                await self._stop.wait()
                for chore in chores:
                    chore.cancel()
            if local:
                local.close()
            await self._drain(runner)
        finally:
            self._sessions.ended.set()
            self._calls.close()
            await runner.cleanup()
        log.info("stopped", extra={"event": "stopped"})

    async def _listen(self, runner: web.ServerRunner) -> None:
        settings = self._settings
        try:
            await web.TCPSite(runner, settings.host, settings.port, backlog=sockets.BACKLOG).start()
        except OSError as error:
            problem = f"cannot listen on {settings.host}, port {settings.port}: {error.strerror or error}."
            raise ServiceError(problem) from None
        host, port, *_ = runner.addresses[0]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        where = f"{url} and {settings.socket}" if settings.socket else url
        fields = {"event": "listening", "url": url, "socket": settings.socket}
        log.info("serving %s on %s", settings.root, where, extra=fields)

    async def _reload_on_signal(self) -> None:
        while await self._hang_up.wait():
            self._hang_up.clear()
            log.info("rescanning", extra={"event": "rescan"})
            await self._poller.reload()

    async def _drain(self, runner: web.ServerRunner) -> None:
        """aiohttp's own shutdown would stop reading the bodies that are still on their way."""
        log.info("draining", extra={"event": "draining"})
        self._manager.close()
        for site in runner.sites:
            await site.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.timeout + 1):
                await asyncio.sleep(0.05)  # for connections that were accepted, and have not yet been read
                await self._active.unused()
