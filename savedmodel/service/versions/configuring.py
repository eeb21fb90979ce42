"""Changes what is served to a new model config, from the config file or from a request."""

import asyncio
import functools
import math
from collections.abc import Iterable, Mapping

from formats.errors import CheckpointError, bulleted
from restore.errors import detached
from restore.interface import off_loop
from savedmodel.protocol.errors import ServiceError
from savedmodel.protocol.status import PreconditionError
from savedmodel.service.config.models import parse_models
from savedmodel.service.config.text import read_config
from savedmodel.service.logs import log
from savedmodel.service.metrics import Metrics
from savedmodel.service.settings import ModelConfig, Settings
from savedmodel.service.versions import scanning
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.models import Model
from savedmodel.service.versions.polling import Poller


class Configurator:
    def __init__(self, settings: Settings, metrics: Metrics, manager: Manager, poller: Poller) -> None:
        self._settings, self._manager, self._poller = settings, manager, poller
        self._applied = settings.models
        """The config file's models, when it was last applied. A request may have replaced them since."""
        self._parsed: tuple[bytes, Mapping[str, ModelConfig]] | None = None
        self.error: CheckpointError | None = None
        """Why the config file, as it was last read, is not in force."""
        metrics.config_refused.set_function(lambda: self.error is not None)

    async def run(self) -> None:
        """Apply each edit of the config file."""
        if (path := self._settings.config_file) is None or self._settings.config_poll == math.inf:
            return
        poll = self._settings.config_poll or scanning.default_poll(path)
        while True:
            await asyncio.sleep(scanning.poll_delay(path, poll))
            await self._apply_file(path, only_if_edited=True)

    async def reload(self) -> None:
        """Apply the config file, edited or not, then rescan and try the failed versions again."""
        if self._settings.config_file:
            await self._apply_file(self._settings.config_file, only_if_edited=False)
        await self._poller.rescan()
        self._manager.retry()
        self._manager.reconsider()

    async def replace(self, configs: Mapping[str, ModelConfig]) -> None:
        """Apply a request's config, and return after the loads that it starts."""
        models = self._manager.models
        added = configs.keys() - models.keys()
        changed = added | {name for name in configs.keys() - added if configs[name] != models[name].config}
        self._apply(configs)
        if self._poller.is_off:
            await self._poller.rescan()
        while not all(models[name].is_settled for name in changed & models.keys()):
            if self._manager.is_closed:
                raise ServiceError("the server is shutting down.")
            await self._manager.changed()
        if failed := [self._why_not(models[name]) for name in added & models.keys() if not models[name].live]:
            raise CheckpointError(f"the config is in force, but not every model loaded:{bulleted(failed)}")
        if not self._settings.allow_unavailable_labels:
            self._check_labels(models[name] for name in changed & models.keys())

    async def first_loads(self) -> None:
        """Return once every model is available. Raises as soon as one has only versions that failed."""
        models = self._manager.models.values()
        while not all(model.default and (model.is_full or model.is_settled) for model in models):
            for model in models:
                will_retry = any(each.retry_at < math.inf for each in model.refusals.values())
                has_given_up = model.is_settled and not (model.default or will_retry or model.is_from_cache)
                if has_given_up and (model.errors or self._poller.is_off):
                    raise ServiceError(f"cannot start: {self._why_not(model)}")
            await self._manager.changed()

    async def _apply_file(self, path: str, *, only_if_edited: bool) -> None:
        """A bad file is logged once, and tried again at every poll."""
        try:
            configs = await off_loop(functools.partial(self._read, path), may_block=True)
        except CheckpointError as error:
            if str(error) != str(self.error):
                log.error("the config stays as it was: %s", str(error), extra={"event": "bad-config"})
            self.error = detached(error)
            return
        if configs != self._applied or not only_if_edited:
            self._apply(configs)
        self._applied, self.error = configs, None

    def _read(self, path: str) -> Mapping[str, ModelConfig]:
        """The parser is slow and holds the GIL, so it runs only when the bytes have changed."""
        data, parsed = read_config(path), self._parsed
        if parsed is None or parsed[0] != data:
            self._parsed = parsed = data, parse_models(data, path, self._settings.cache)
        return parsed[1]

    def _apply(self, configs: Mapping[str, ModelConfig]) -> None:
        if not self._manager.is_closed:
            self._poller.follow(configs)
            log.info("the config is applied", extra={"event": "config"})

    def _check_labels(self, models: Iterable[Model]) -> None:
        for model in models:
            for label, number in model.config.labels.items():
                if number not in model.live:
                    raise PreconditionError(
                        f"the config is in force, but label {label!r} waits for a version that is not "
                        f"currently available: {self._why_not(model, number)}"
                    )

    def _why_not(self, model: Model, number: int | None = None) -> str:
        """Why that version is not live, or why none is."""
        for status in self._manager.statuses(model):
            if status.error and status.version not in model.live and number in (None, status.version):
                return f"{model.name} version {status.version} failed: {status.error}"
        if model.scan_error:
            return f"model {model.name!r} cannot be scanned: {model.scan_error}"
        return f"model {model.name!r} has no versions in {model.config.directory}."
