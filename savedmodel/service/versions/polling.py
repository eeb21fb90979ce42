"""Keeps the manager's picture of the models up to date: those in the root, or those of a config.

The root and each model are scanned by a task of their own, so that storage which is slow delays no other.
"""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from formats import storage
from formats.errors import CheckpointError, StorageError
from restore.errors import detached
from restore.interface import off_loop
from savedmodel.service.logs import log
from savedmodel.service.metrics import Metrics
from savedmodel.service.settings import ModelConfig, Settings, VersionPolicy
from savedmodel.service.versions import scanning
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.models import Model
from savedmodel.service.versions.scanning import LAYOUT, ModelScan

_MOST_RESCAN_SECONDS = 1.0
_LOOKS_PER_POLL = 20
_SILENCE_SECONDS = 5.0  # after which a scan is reported as unanswered, and nobody waits for it
_LOCAL_SCANS_AT_ONCE = 4  # more would only take the GIL from the calls
_TURN_SECONDS = 0.05  # a longer scan is waiting for its storage, and lets the next one start

_Scan = TypeVar("_Scan")


class _Watcher(Generic[_Scan]):
    """Scans one directory again and again. A subclass says how, and what to do with the result."""

    def __init__(self, poller: "Poller", directory: str) -> None:
        self._poller, self._manager, self._directory = poller, poller.manager, directory
        poll = _MOST_RESCAN_SECONDS if poller.is_off else poller.settings.poll
        self._poll = poll or scanning.default_poll(directory)
        """The time between scans, and so how long a version's files must stay the same."""
        self._lock = asyncio.Lock()
        self._last_started = -math.inf
        self._notices: set[str] = set()
        self._silence = asyncio.Event()
        self._task = poller.tasks.create_task(self._run())
        self._is_stopped = False

    def _reader(self) -> Callable[[], _Scan]:
        """The blocking part of the next scan."""
        raise NotImplementedError

    def _apply(self, scan: _Scan, started: float, interval: float) -> Iterable[str]:
        """Returns what the log should say about it."""
        raise NotImplementedError

    def _set_error(self, error: CheckpointError | None) -> None:
        raise NotImplementedError

    def _needs_scan(self) -> bool:
        return not self._poller.is_off

    def stop(self) -> None:
        self._is_stopped = True
        self._task.cancel()

    async def _run(self) -> None:
        await self._scan_twice()
        while True:
            while not self._needs_scan():
                await self._manager.changed()
            await _sleep(scanning.poll_delay(self._directory, self._poll))
            if self._needs_scan():
                await self._scan(self._poll)

    async def rescan(self) -> None:
        await self._unless_silent(self._scan_twice)

    async def look(self) -> None:
        """Return after a scan that began after this call. Callers share one, so they cannot flood storage."""
        asked = time.monotonic()
        gap = min(self._poll / _LOOKS_PER_POLL, _MOST_RESCAN_SECONDS)
        await asyncio.sleep(max(0, self._last_started + gap - asked))
        await self._unless_silent(lambda: self._scan(self._poll, unless_since=asked))

    async def _unless_silent(self, scan: Callable[[], Awaitable[None]]) -> None:
        """The scan goes on if its caller is cancelled, or gives up on storage that does not answer."""
        if not self._silence.is_set():
            silence = asyncio.ensure_future(self._silence.wait())
            try:
                await asyncio.wait([asyncio.ensure_future(scan()), silence], return_when="FIRST_COMPLETED")
            finally:
                silence.cancel()

    async def _scan_twice(self) -> None:
        """So that what is the same in both is loaded without waiting out a long poll."""
        interval = min(self._poll, _MOST_RESCAN_SECONDS)
        await self._scan(self._poll)
        await _sleep(interval)
        await self._scan(interval)

    async def _scan(self, interval: float, unless_since: float = math.inf) -> None:
        async with self._lock:
            if self._last_started >= unless_since or self._is_stopped:
                return
            self._last_started = time.monotonic()
            try:
                started, scan = await self._read()
            except Exception as error:  # whatever storage does, what is live must serve on
                self._fail(detached(error, self._directory))
            else:
                if not self._is_stopped:
                    self._set_error(None)
                    self._notify(self._apply(scan, started, interval))

    async def _read(self) -> tuple[float, _Scan]:
        """When the scan began, and its result."""
        async with contextlib.nullcontext() if storage.is_url(self._directory) else self._poller.turns:
            started = time.monotonic()
            reading = asyncio.ensure_future(off_loop(self._reader(), may_block=True))
            reading.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([reading], timeout=_TURN_SECONDS)
        timer = asyncio.get_running_loop().call_later(_SILENCE_SECONDS, self._report_silence)
        try:
            return started, await reading
        finally:
            timer.cancel()
            self._silence.clear()

    def _report_silence(self) -> None:
        self._fail(
            StorageError(f"a scan has had no answer for {_SILENCE_SECONDS:g} s.", path=self._directory)
        )
        self._silence.set()

    def _fail(self, error: CheckpointError) -> None:
        if not self._is_stopped:
            self._poller.metrics.scan_failures.inc()
            self._set_error(error)
            self._notify([f"{self._directory} cannot be scanned, so what it holds stays as it is: {error}"])
            self._manager.announce()

    def _notify(self, notices: Iterable[str]) -> None:
        before, self._notices = self._notices, set(notices)
        for notice in self._notices - before:
            log.warning("%s", notice, extra={"event": "scan"})


class _ModelWatcher(_Watcher[ModelScan]):
    """For one config of a model. Another config gets another watcher, so no outdated scan is applied."""

    def __init__(self, poller: "Poller", model: Model) -> None:
        super().__init__(poller, model.config.directory)
        self._model = model

    def _needs_scan(self) -> bool:
        """With polling off, scans go on only until the bucket has answered and the files hold still."""
        is_changing = not all(each.is_unchanged for each in self._model.sightings.values())
        return super()._needs_scan() or is_changing or self._model.is_from_cache

    def _reader(self) -> Callable[[], ModelScan]:
        live = {load.version for load in self._model.live.values()}
        return functools.partial(scanning.scan_model, self._model.config, live)

    def _set_error(self, error: CheckpointError | None) -> None:
        self._model.scan_error = error
        if error:
            self._manager.fall_back(self._model)

    def _apply(self, scan: ModelScan, started: float, interval: float) -> Iterable[str]:
        model = self._model
        model.see(scan, started, time.monotonic(), interval)
        self._manager.reconsider(model)
        if not scan.numbers:
            yield f"model {model.name} has no versions in {self._directory}. The layout is {LAYOUT}"
        for error in model.absences.values():
            yield f"model {model.name}: {error}"


class _RootWatcher(_Watcher[list[str]]):
    def __init__(self, poller: "Poller", root: str) -> None:
        super().__init__(poller, root)
        self._absent_since: dict[str, float] = {}
        for name, directory in self._manager.last_live.sources() if self._manager.last_live else ():
            if directory == storage.join(root, name):  # in case the root cannot be listed
                self._add(name)

    def _add(self, name: str) -> None:
        pins = self._poller.settings.pins
        policy = VersionPolicy.specific([pins[name]]) if name in pins else VersionPolicy()
        self._poller.configure(name, ModelConfig(storage.join(self._directory, name), policy))

    def _reader(self) -> Callable[[], list[str]]:
        return functools.partial(scanning.scan_root, self._directory)

    def _set_error(self, error: CheckpointError | None) -> None:
        self._poller.root_error = error

    def _apply(self, scan: list[str], started: float, interval: float) -> Iterable[str]:
        models, pins, now = self._manager.models, self._poller.settings.pins, time.monotonic()
        for name in scan:
            if name not in models:
                self._add(name)
        # A root with no version at all is more likely an unmounted volume than a wish to serve nothing.
        is_empty = not any(models[name].sightings for name in scan)
        before, self._absent_since = self._absent_since, {}
        for name in models.keys() - scan:
            if not models[name].live or (not is_empty and started - before.get(name, now) >= interval):
                self._poller.remove(name)
            elif not is_empty:
                self._absent_since[name] = before.get(name, now)
        if not scan:
            yield f"no versions found. The layout is {self._directory}/{LAYOUT}"
        for name in pins.keys() - scan:
            yield f"model {name} is pinned, but is not in the root"


class Poller:
    def __init__(self, settings: Settings, metrics: Metrics, manager: Manager) -> None:
        self.settings, self.metrics, self.manager = settings, metrics, manager
        self.is_off = settings.poll == math.inf
        self.root_error: CheckpointError | None = None
        self.tasks = asyncio.TaskGroup()
        self.turns = asyncio.Semaphore(_LOCAL_SCANS_AT_ONCE)
        self._root: _RootWatcher | None = None
        self._watchers: dict[str, _ModelWatcher] = {}

    async def run(self) -> None:
        """Runs until it is cancelled. Every other method needs it to be running."""
        async with self.tasks:
            if self.settings.root is None:
                self.follow(self.settings.models)
            else:
                self._root = _RootWatcher(self, self.settings.root)
            try:
                await asyncio.Event().wait()
            finally:
                for watcher in self._all_watchers():
                    watcher.stop()

    def _all_watchers(self) -> list[_Watcher[Any]]:
        return [*self._watchers.values(), *([self._root] if self._root else [])]

    def follow(self, configs: Mapping[str, ModelConfig]) -> None:
        """From now on serve these models, and no others."""
        if self._root:
            self._root.stop()
        self._root = self.root_error = None
        for name in self.manager.models.keys() - configs.keys():
            self.remove(name)
        for name, config in configs.items():
            self.configure(name, config)
        self.manager.reconsider()

    def configure(self, name: str, config: ModelConfig) -> None:
        model = self.manager.models.setdefault(name, Model(name, config))
        if name not in self._watchers or config != model.config:
            if name in self._watchers:
                self._watchers[name].stop()
            model.configure(config)
            self._watchers[name] = _ModelWatcher(self, model)

    def remove(self, name: str) -> None:
        self._watchers.pop(name).stop()
        self.manager.remove(self.manager.models[name])

    async def rescan(self) -> None:
        """Return once every model has been scanned twice, or has storage that does not answer."""
        if self._root:
            await self._root.look()
        await asyncio.gather(*(each.rescan() for each in self._all_watchers()))

    async def look(self, name: str) -> None:
        """Scan for a model or a version that a client has asked for, unless polling is off."""
        is_known = self.manager.models and (
            name not in self._watchers or self.manager.models[name].is_scanned
        )
        if self.is_off and is_known:
            return
        if self._root and name not in self._watchers:
            await self._root.look()
        if name in self._watchers:
            await self._watchers[name].look()


async def _sleep(seconds: float) -> None:
    # A timer may fire a little early, and the scan after it would then not count as a poll later.
    await asyncio.sleep(seconds + 0.002)
