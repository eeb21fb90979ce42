"""Keeps `LastLive` up to date with what is live, in the background."""

import asyncio
import contextlib
import functools

from formats import storage
from formats.errors import CheckpointError
from restore.errors import detached
from restore.interface import off_loop
from savedmodel.service.logs import log
from savedmodel.service.versions.last_live import LastLive, ModelDirectory
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.scanning import Found

_RETRY_SECONDS = 30.0


class Keeper:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._followers: dict[ModelDirectory, asyncio.Task[None]] = {}
        self.errors: dict[ModelDirectory, CheckpointError] = {}

    async def run(self) -> None:
        """Each model has a task, so that one bucket holds up no other's."""
        async with asyncio.TaskGroup() as tasks:
            while last_live := self._manager.last_live:
                for model in self._manager.models.values():
                    source = ModelDirectory(model.name, directory := model.config.directory)
                    is_in_bucket = storage.is_url(directory) and not storage.is_on_hub(directory)
                    if is_in_bucket and source not in self._followers:
                        self._followers[source] = tasks.create_task(self._follow(last_live, source))
                await self._manager.changed()

    def _live(self, source: ModelDirectory) -> list[Found] | None:
        """Empty once the model has left, and None while the choice of its versions is open."""
        model = self._manager.models.get(source.model)
        if model is None or model.config.directory != source.directory:
            return []
        if not model.is_scanned or model.is_from_cache or not (model.is_full or model.is_settled):
            return None
        found = [load.servable.found for load in model.live.values()]
        return [x for x in found if x.check_copy or storage.split(x.path)[0] == source.directory] or None

    async def _follow(self, last_live: LastLive, source: ModelDirectory) -> None:
        kept = None
        while kept != [] or self._live(source) != []:
            if (live := self._live(source)) is None or live == kept:
                await self._manager.changed()
                continue
            try:
                await off_loop(functools.partial(last_live.keep, source, live), may_block=True)
            except Exception as error:  # whatever the cache's volume does, what is live must serve on
                self.errors[source] = detached(error, source.directory)
                notice = "the cache lacks what is live of %s: %s"
                log.warning(notice, source.model, str(self.errors[source]), extra={"event": "not-cached"})
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY_SECONDS):
                        while self._live(source) == live:
                            await self._manager.changed()
                continue
            kept = live
            self.errors.pop(source, None)
            for number in (each.version.number for each in live):
                fields = {"event": "cached", "model": source.model, "version": number}
                log.info("%s version %d is in the cache", source.model, number, extra=fields)
        del self._followers[source]
