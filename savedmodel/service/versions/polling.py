"""Keeps the manager's picture of the root up to date."""

import asyncio
import time

from formats import storage
from savedmodel.service.logs import log
from savedmodel.service.metrics import Metrics
from savedmodel.service.settings import Settings
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.models import Model
from savedmodel.service.versions.scanning import LAYOUT, Known, ModelScan, Scanner, poll_delay

_MOST_RESCAN_SECONDS = 1.0
_LOOKS_PER_POLL = 20


class Poller:
    def __init__(self, settings: Settings, metrics: Metrics, scanner: Scanner, manager: Manager) -> None:
        self._settings, self._metrics, self._scanner, self._manager = settings, metrics, scanner, manager
        self._poll = settings.poll or (30.0 if storage.is_url(settings.root or "") else 1.0)
        self._turn = asyncio.Lock()
        self._last_started = -float("inf")
        self._problems: set[str] = set()

    async def run(self) -> None:
        await self.rescan()
        while True:
            await _sleep(poll_delay(self._settings.root, self._poll))
            await self._scan(self._poll)

    async def rescan(self) -> None:
        """Two scans, so that what holds still between them is loaded without waiting out a long poll."""
        patience = min(self._poll, _MOST_RESCAN_SECONDS)
        await self._scan(self._poll)
        await _sleep(patience)
        await self._scan(patience)

    async def reload(self) -> None:
        """A rescan that also tries the failed versions again."""
        await self.rescan()
        self._manager.retry()
        self._manager.reconsider()

    async def look(self) -> None:
        """Return after a scan that began after this call. Callers share one, so they cannot flood storage."""
        asked = time.monotonic()
        gap = min(self._poll / _LOOKS_PER_POLL, _MOST_RESCAN_SECONDS)
        await asyncio.sleep(self._last_started + gap - asked if self._last_started + gap > asked else 0)
        await asyncio.shield(self._scan(self._poll, unless_since=asked))

    async def _scan(self, patience: float, unless_since: float = float("inf")) -> None:
        async with self._turn:
            if self._last_started >= unless_since:
                return
            self._last_started = started = time.monotonic()
            scans, problems = await self._read_root()
            for problem in problems - self._problems:
                log.warning("%s", problem, extra={"event": "scan"})
            self._problems = problems
            if scans is not None:
                self._apply(scans, started, patience)
            self._manager.reconsider()

    async def _read_root(self) -> tuple[dict[str, ModelScan | None] | None, set[str]]:
        """None stands for what cannot be read, and must be left as it was."""
        root, pins = self._settings.root, self._settings.pins
        problems: set[str] = set()
        try:
            scans: dict[str, ModelScan | None] = dict.fromkeys(await self._scanner.models())
        except Exception as error:  # whatever storage does, what is live must serve on
            self._metrics.scan_failures.inc()
            return None, {f"the root cannot be scanned, so nothing changes: {error}"}
        for name in scans:
            model = self._manager.models.get(name)
            try:
                scans[name] = scan = await self._scanner.model(
                    name, model.known if model else Known(pin=pins.get(name))
                )
            except Exception as error:
                self._metrics.scan_failures.inc()
                problems.add(f"model {name} cannot be scanned, so it stays as it is: {error}")
                continue
            if not scan.numbers:
                problems.add(f"model {name} has no versions. The layout is {root}/{LAYOUT}")
            elif name in pins and pins[name] not in scan.found:
                problems.add(f"version {pins[name]} of {name} is pinned, but is not in the root")
        problems |= {f"model {name} is pinned, but is not in the root" for name in pins.keys() - scans.keys()}
        if not any(scan is None or scan.numbers for scan in scans.values()):
            problems.add(f"no versions found. The layout is {root}/{LAYOUT}")
        return scans, problems

    def _apply(self, scans: dict[str, ModelScan | None], started: float, patience: float) -> None:
        models, ended = self._manager.models, time.monotonic()
        for name, scan in scans.items():
            if name not in models:
                models[name] = Model(name, self._settings.pins.get(name))
            models[name].absent_since = None
            if scan is not None:
                models[name].see(scan, started, ended, patience)
        # A root with no version at all is more likely an unmounted volume than a wish to serve nothing.
        is_empty = not any(scan and scan.found for scan in scans.values())
        for model in [model for name, model in models.items() if name not in scans]:
            model.see(ModelScan((), {}), started, ended, patience)
            if model.live and is_empty:
                model.absent_since = None
            elif not model.live or started - (model.absent_since or ended) >= patience:
                self._manager.remove(model)
            else:
                model.absent_since = model.absent_since or ended


async def _sleep(seconds: float) -> None:
    # A timer may fire a little early, and the scan after it would then not count as a poll later.
    await asyncio.sleep(seconds + 0.002)
