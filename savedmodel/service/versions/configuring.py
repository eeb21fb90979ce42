"""Changes what is served to a new model config, from the config file or from a request."""

import asyncio
import functools
import math
from collections.abc import Collection, Mapping

from formats.errors import CheckpointError, bulleted
from restore.interface import off_loop
from savedmodel.protocol.errors import ServiceError
from savedmodel.protocol.status import PreconditionError
from savedmodel.service.config.models import parse_models
from savedmodel.service.config.text import read_config
from savedmodel.service.logs import log
from savedmodel.service.settings import ModelConfig, Settings
from savedmodel.service.versions import scanning
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.models import Model
from savedmodel.service.versions.polling import Poller


class Configurator:
    def __init__(self, settings: Settings, manager: Manager, poller: Poller) -> None:
        self._settings, self._manager, self._poller = settings, manager, poller
        self._applied = settings.models
        """The config file's models, when it was last applied. A request may have replaced them since."""
        self._parsed: tuple[bytes, Mapping[str, ModelConfig]] | None = None
        self._problem = ""

    async def run(self) -> None:
        """Apply each edit of the config file."""
        if (path := self._settings.config_file) is None or self._settings.config_poll == math.inf:
            return
        poll = self._settings.config_poll or scanning.default_poll([path])
        while True:
            await asyncio.sleep(scanning.poll_delay([path], poll))
            if await self._apply_file(path, only_if_edited=True):
                await self._poller.rescan()

    async def reload(self) -> None:
        """Apply the config file, edited or not, then rescan and try the failed versions again."""
        if self._settings.config_file:
            await self._apply_file(self._settings.config_file, only_if_edited=False)
        await self._poller.reload()

    async def replace(self, configs: Mapping[str, ModelConfig]) -> None:
        """Apply a request's config, and return after the loads that it starts."""
        models = self._manager.models
        added = configs.keys() - models.keys()
        changed = self._apply(configs)
        if changed or self._poller.is_off:
            await asyncio.shield(self._poller.rescan())
        while not all(models[name].is_settled for name in changed & models.keys()):
            if self._manager.is_closed:
                raise ServiceError("the server is shutting down.")
            await self._manager.changed()
        if failed := [
            self._why_not_live(models[name]) for name in added & models.keys() if not models[name].live
        ]:
            raise CheckpointError(f"the config is in force, but not every model loaded:{bulleted(failed)}")

    async def first_loads(self) -> None:
        """Return once every model is available. Raises as soon as a load has failed for good."""
        models = self._manager.models.values()
        while True:
            for model in models:
                has_failed = any(each.retry_at == math.inf for each in model.refusals.values())
                is_never_found = self._poller.is_off and self._poller.has_scanned and not model.sightings
                if has_failed or is_never_found:
                    raise ServiceError(f"cannot start: {self._why_not_live(model)}")
            if all(model.live and (model.is_full or model.is_settled) for model in models):
                break
            await self._manager.changed()
        if not self._settings.allow_unavailable_labels:
            for model in models:
                self._check_available(model.name, model.config.labels, model.live)

    async def _apply_file(self, path: str, *, only_if_edited: bool) -> bool:
        """Whether any model needs a scan. A bad file is logged once, and tried again at every poll."""
        try:
            configs = await off_loop(functools.partial(self._read, path), may_block=True)
            changed = set() if only_if_edited and configs == self._applied else self._apply(configs)
        except CheckpointError as error:
            if str(error) != self._problem:
                log.error("the config stays as it was: %s", str(error), extra={"event": "bad-config"})
            self._problem = str(error)
            return False
        self._applied, self._problem = configs, ""
        return bool(changed)

    def _read(self, path: str) -> Mapping[str, ModelConfig]:
        """The parser is slow and holds the GIL, so it runs only when the bytes have changed."""
        data, parsed = read_config(path), self._parsed
        if parsed is None or parsed[0] != data:
            self._parsed = parsed = data, parse_models(data, path)
        return parsed[1]

    def _apply(self, configs: Mapping[str, ModelConfig]) -> set[str]:
        """All or nothing. Returns the models that are new, or have another directory or policy."""
        changed = set()
        for name, config in configs.items():
            model = self._manager.models.get(name)
            old = model.config if model else ModelConfig("")
            may_wait = self._settings.allow_unavailable_labels
            assigned = {
                label: number
                for label, number in config.labels.items()
                if (number != old.labels[label] if label in old.labels else not may_wait)
            }
            self._check_available(name, assigned, model.live if model else ())
            if not config.has_same_versions(old):
                changed.add(name)
        self._poller.follow(configs)
        log.info("the config is applied", extra={"event": "config"})
        return changed

    def _check_available(self, name: str, labels: Mapping[str, int], live: Collection[int]) -> None:
        for label, number in labels.items():
            if number not in live:
                raise PreconditionError(
                    f"label {label!r} cannot be given to version {number} of model {name!r}, which is not "
                    "currently available. Load that version first, and then give it the label."
                )

    def _why_not_live(self, model: Model) -> str:
        for status in self._manager.statuses(model):
            if status.error and status.version not in model.live:
                return f"{model.name} version {status.version} failed: {status.error}"
        return f"model {model.name!r} has no versions in {model.config.directory}."
