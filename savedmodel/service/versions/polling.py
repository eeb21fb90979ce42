"""Keeps the manager's picture of the models up to date: those in the root, or those of a config."""

import asyncio
import math
import time
from collections.abc import Mapping

from formats import storage
from savedmodel.service.logs import log
from savedmodel.service.metrics import Metrics
from savedmodel.service.settings import ModelConfig, Settings, VersionPolicy
from savedmodel.service.versions import scanning
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.models import Model
from savedmodel.service.versions.scanning import LAYOUT, Known, ModelScan

_MOST_RESCAN_SECONDS = 1.0
_LOOKS_PER_POLL = 20

_Scans = dict[str, ModelScan | None]
"""By model. None stands for one that cannot be read, and must be left as it was."""


class Poller:
    def __init__(self, settings: Settings, metrics: Metrics, manager: Manager) -> None:
        self._settings, self._metrics, self._manager = settings, metrics, manager
        self.is_off = settings.poll == math.inf
        self._root = settings.root
        self._configs: Mapping[str, ModelConfig] = {}
        self._lock = asyncio.Lock()
        self._last_started = -math.inf
        self._problems: set[str] = set()
        self.has_scanned = False
        if settings.root is None:
            self.follow(settings.models)

    @property
    def _places(self) -> list[str]:
        return [self._root] if self._root else [each.directory for each in self._configs.values()]

    @property
    def _poll(self) -> float:
        """The time between scans, and so how long a version's files must stay the same."""
        if self.is_off:
            return _MOST_RESCAN_SECONDS
        return self._settings.poll or scanning.default_poll(self._places)

    def follow(self, configs: Mapping[str, ModelConfig]) -> None:
        """From now on serve these models, and no others. Their labels apply at once."""
        self._root, self._configs = None, configs
        models = self._manager.models
        for name in models.keys() - configs.keys():
            self._manager.remove(models[name])
        for name, config in configs.items():
            models.setdefault(name, Model(name, config)).configure(config)
        self._manager.reconsider()

    async def run(self) -> None:
        await self.rescan()
        while True:
            while not self._needs_scan():
                await self._manager.changed()
            await _sleep(scanning.poll_delay(self._places, self._poll))
            if self._needs_scan():
                await self._scan(self._poll)

    def _needs_scan(self) -> bool:
        """With polling off, only a version that was found in the middle of its copy is looked at again."""
        models = self._manager.models.values()
        return not self.is_off or not all(
            each.is_unchanged for one in models for each in one.sightings.values()
        )

    async def rescan(self) -> None:
        """Two scans, so that what is the same in both is loaded without waiting out a long poll."""
        interval = min(self._poll, _MOST_RESCAN_SECONDS)
        await self._scan(self._poll)
        await _sleep(interval)
        await self._scan(interval)

    async def reload(self) -> None:
        """A rescan that also tries the failed versions again."""
        await self.rescan()
        self._manager.retry()
        self._manager.reconsider()

    async def look(self) -> None:
        """Return after a scan that began after this call. Callers share one, so they cannot flood storage."""
        if self.is_off and self.has_scanned:
            return
        asked = time.monotonic()
        gap = min(self._poll / _LOOKS_PER_POLL, _MOST_RESCAN_SECONDS)
        await asyncio.sleep(max(0, self._last_started + gap - asked))
        await asyncio.shield(self._scan(self._poll, unless_since=asked))

    async def _scan(self, interval: float, unless_since: float = math.inf) -> None:
        async with self._lock:
            if self._last_started >= unless_since:
                return
            self._last_started = started = time.monotonic()
            followed = self._configs
            problems: set[str] = set()
            if self._root:
                configs, scans = await self._read_root(self._root, problems)
            else:
                configs, scans = followed, await self._read_models(followed, problems)
            if self._configs is not followed:  # a config came meanwhile, and brings scans for what it changed
                scans = {
                    name: scans[name] if scans and config.has_same_versions(configs.get(name)) else None
                    for name, config in self._configs.items()
                }
            for problem in problems - self._problems:
                log.warning("%s", problem, extra={"event": "scan"})
            self._problems, self.has_scanned = problems, True
            if scans is not None:
                self._apply(configs, scans, started, interval)
            self._manager.reconsider()

    async def _read_root(
        self, root: str, problems: set[str]
    ) -> tuple[Mapping[str, ModelConfig], _Scans | None]:
        try:
            names = await scanning.scan_root(root)
        except Exception as error:  # whatever storage does, what is live must serve on
            self._metrics.scan_failures.inc()
            problems.add(f"the root cannot be scanned, so nothing changes: {error}")
            return {}, None
        pins = {name: VersionPolicy.specific([number]) for name, number in self._settings.pins.items()}
        configs = {
            name: ModelConfig(storage.join(root, name), pins.get(name, VersionPolicy())) for name in names
        }
        scans = await self._read_models(configs, problems)
        problems |= {f"model {name} is pinned, but is not in the root" for name in pins.keys() - scans.keys()}
        if not any(scan is None or scan.numbers for scan in scans.values()):
            problems.add(f"no versions found. The layout is {root}/{LAYOUT}")
        return configs, scans

    async def _read_models(self, configs: Mapping[str, ModelConfig], problems: set[str]) -> _Scans:
        scans: _Scans = dict.fromkeys(configs)
        for name, config in configs.items():
            model = self._manager.models.get(name)
            try:
                scan = await scanning.scan_model(
                    config.directory, model.known if model else Known(config.policy)
                )
            except Exception as error:
                self._metrics.scan_failures.inc()
                problems.add(f"model {name} cannot be scanned, so it stays as it is: {error}")
                continue
            scans[name] = scan
            if not scan.numbers:
                problems.add(f"model {name} has no versions in {config.directory}. The layout is {LAYOUT}")
            for number in (config.policy.only or frozenset()).difference(scan.found):
                problems.add(f"version {number} of {name} is pinned, but is not in {config.directory}")
        return scans

    def _apply(
        self, configs: Mapping[str, ModelConfig], scans: _Scans, started: float, interval: float
    ) -> None:
        models, ended = self._manager.models, time.monotonic()
        for name, scan in scans.items():
            if name not in models:
                models[name] = Model(name, configs[name])
            models[name].absent_since = None
            if scan is not None:
                models[name].see(scan, started, ended, interval)
        # A root with no version at all is more likely an unmounted volume than a wish to serve nothing.
        is_empty = not any(scan and scan.found for scan in scans.values())
        for model in [model for name, model in models.items() if name not in scans]:
            model.see(ModelScan((), {}), started, ended, interval)
            if model.live and is_empty:
                model.absent_since = None
            elif not model.live or started - (model.absent_since or ended) >= interval:
                self._manager.remove(model)
            else:
                model.absent_since = model.absent_since or ended


async def _sleep(seconds: float) -> None:
    # A timer may fire a little early, and the scan after it would then not count as a poll later.
    await asyncio.sleep(seconds + 0.002)
