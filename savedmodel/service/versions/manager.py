"""Owns every version: loads what the policy asks for, makes it live, and frees what nobody holds."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Coroutine, Iterator
from typing import Any

from formats.errors import CheckpointError, LimitError, StorageError, size_text
from restore.errors import detached
from restore.interface import Restore, available_bytes, in_background, off_loop
from savedmodel.service.inference.pool import WorkerPool
from savedmodel.service.logs import log
from savedmodel.service.metrics import Metrics
from savedmodel.service.settings import Settings
from savedmodel.service.versions import checks, policy, warm_up
from savedmodel.service.versions.delta_bases import DeltaBases
from savedmodel.service.versions.last_live import LastLive, ModelDirectory
from savedmodel.service.versions.models import Load, Model, NoRoomError, Refusal, Status
from savedmodel.service.versions.scanning import Found, default_poll, poll_delay, scan_version
from savedmodel.service.versions.servable import Servable

_MOST_REASON_CHARACTERS = 4000
_STALL_SECONDS = 10.0  # without progress, after which a start turns to the cache


class Manager:
    def __init__(self, settings: Settings, metrics: Metrics, pool: WorkerPool) -> None:
        self._settings, self._metrics, self._pool = settings, metrics, pool
        self.models: dict[str, Model] = {}
        self.loads: dict[str, Load] = {}
        """By name, all that are in memory."""
        self.last_live = LastLive(settings.cache) if settings.cache else None
        self.is_closed = False
        self._has_been_ready = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        metrics.memory.set_function(lambda: sum(load.reserved for load in self.loads.values()))
        metrics.served_models = self.models
        metrics.memory_limit.set(settings.memory_limit or 0)

    @property
    def is_ready(self) -> bool:
        """From when all that was found at the start has been tried, for as long as a model is live."""
        return self._has_been_ready and not self.is_closed and any(each.live for each in self.models.values())

    async def changed(self) -> None:
        await self._changed.wait()

    def announce(self) -> None:
        models = self.models.values()
        if not self._has_been_ready and any(each.live for each in models):
            self._has_been_ready = all(each.is_full or each.is_settled for each in models)
        self._changed.set()
        self._changed = asyncio.Event()

    def statuses(self, model: Model) -> list[Status]:
        return model.statuses([load for load in self.loads.values() if load.model == model.name])

    def reconsider(self, only: Model | None = None) -> None:
        """Do what the policy asks for, after anything that it looks at has changed."""
        for model in self.models.values() if only is None else [only]:
            self._judge(model)
            model.move_labels()
            while not self.is_closed and (action := model.next_action(time.monotonic())) is not None:
                if isinstance(action, policy.Start):
                    self._start(model, action)
                elif isinstance(action, policy.Unload):
                    self._unload(model, action.number)
                else:
                    self._abandon(model)
            model.choose_default()
            if model.default:
                self._metrics.series(self._metrics.live_version, model.name).set(model.default.version.number)
        self.announce()

    def _judge(self, model: Model) -> None:
        for objection in model.judge(self._settings):
            self._report_failure(model, objection.version.number, objection.error)

    def retry(self, kind: type[CheckpointError] = CheckpointError) -> None:
        """Give the versions that failed in this way another chance."""
        for model in self.models.values():
            for number, refusal in model.refusals.items():
                if isinstance(refusal.error, kind):
                    model.refusals[number] = refusal._replace(retry_at=0)

    def fall_back(self, model: Model) -> None:
        """After a fault of its storage, serve the cache's copies of a model that has nothing live."""
        if not self.last_live or model.live or model.is_from_cache:
            return
        if copies := model.usable_copies(
            self.last_live.versions(ModelDirectory(model.name, model.config.directory))
        ):
            self._abandon(model)
            model.see_copies(copies)
            notice = "the bucket of %s cannot be read, so what was last live is loaded from the cache"
            log.warning(notice, model.name, extra={"event": "from-cache", "model": model.name})
            self.reconsider(model)

    async def _fall_back_if_stalled(self, model: Model, load: Load) -> None:
        """A request that gets no answer takes minutes to fail."""
        before = None
        while model.loading is load and not load.servable.is_complete:
            if (progress := load.servable.tensors.progress) == before:
                return self.fall_back(model)
            before = progress
            await asyncio.sleep(_STALL_SECONDS)

    def remove(self, model: Model) -> None:
        self._abandon(model)
        del self.models[model.name]
        if load := model.default:
            log.info("%s is gone, and is unloaded", model.name, extra=_about(load, "removed"))
        for number in list(model.live):
            self._unload(model, number)
        self._metrics.drop_unserved_models()
        self.announce()

    def close(self) -> None:
        """Start nothing more, and stop what is loading. What is live goes on serving."""
        self.is_closed = True
        for model in self.models.values():
            self._abandon(model)
        for load in self.loads.values():
            if load.is_abandoned:
                in_background(load.servable.cancel)
        self.announce()

    def hold(self, load: Load) -> None:
        load.holders += 1

    def release(self, load: Load) -> None:
        load.holders -= 1
        if not load.holders:
            self._spawn(self._free(load))
        else:
            self._cancel_if_unwanted(load)

    @contextlib.contextmanager
    def holding(self, load: Load) -> Iterator[Servable]:
        self.hold(load)
        try:
            yield load.servable
        finally:
            self.release(load)

    def background_jobs(self) -> list[Restore]:
        servables = [model.loading.servable for model in self.models.values() if model.loading]
        return [each.restore for each in servables if each.restore and each.is_capped]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _start(self, model: Model, action: policy.Start) -> None:
        found = model.sightings[action.version.number].found
        servable = Servable(found, self._settings)
        model.loading = load = Load(model.name, found.version, servable, action.is_for_comparison)
        self.loads[load.name] = load
        self._spawn(self._load(model, load, found))
        if self.last_live and not model.live:
            self._spawn(self._fall_back_if_stalled(model, load))

    def _unload(self, model: Model, number: int) -> None:
        model.unloaded.append(number)
        self._metrics.remove_version(model.name, number)
        self.release(model.live.pop(number))

    def _abandon(self, model: Model) -> None:
        if load := model.loading:
            model.loading, load.is_abandoned = None, True
            log.info("%s is no longer wanted as it was", _title(load), extra=_about(load, "abandoned"))
            self._cancel_if_unwanted(load)

    def _cancel_if_unwanted(self, load: Load) -> None:
        """An abandoned load reads on for as long as a client holds it."""
        if load.is_abandoned and load.has_started and load.holders == 1 and not load.servable.tensors.done():
            in_background(load.servable.cancel)

    async def _load(self, model: Model, load: Load, found: Found) -> None:
        """Threads cannot be stopped, so this is never cancelled: it looks at `is_abandoned` between steps."""
        purpose = ", to compare a higher one with it" if load.is_for_comparison else ""
        log.info("loading %s%s", _title(load), purpose, extra=_about(load, "loading"))
        started = time.monotonic()
        try:
            live = model.live.get(load.version.number, model.default)
            with self.holding(live) if live else contextlib.nullcontext() as live_servable:
                await self._restore(model, load, found, live_servable)
                if not load.is_abandoned:
                    await self._check(model, load, found)
                if live_servable and live is model.live.get(load.version.number) and not load.is_abandoned:
                    await self._keep_state(load.servable, live_servable)
        except Exception as error:
            if not isinstance(error, CheckpointError):
                log.exception("loading %s met an unexpected error", _title(load))
            if not load.is_abandoned:
                self._refuse(model, load, detached(error, found.path))
                if isinstance(error, StorageError):
                    self.fall_back(model)
        if is_sound := model.loading is load:
            model.loading, model.examined[load.version] = None, load.servable.contents
            model.refusals.pop(load.version.number, None)
            self._judge(model)
        if is_sound and model.may_go_live(load):
            self._go_live(model, load, time.monotonic() - started)
        else:
            self.release(load)
        self.reconsider()

    async def _restore(self, model: Model, load: Load, found: Found, live: Servable | None) -> None:
        if found.problem:
            raise detached(found.problem)
        servable = load.servable
        await off_loop(functools.partial(servable.open, live), may_block=True)
        await self._reserve_when_freed(load)
        if load.is_abandoned:
            return
        is_background = model.is_full or self._has_been_ready
        number = load.version.number
        await off_loop(
            functools.partial(servable.start, load.name, model.name, number, in_background=is_background),
            may_block=True,
        )
        load.has_started = True
        self._cancel_if_unwanted(load)
        self.announce()
        await off_loop(servable.tensors.exception, may_block=True)
        self._metrics.series(self._metrics.restored_bytes, model.name).inc(
            min(servable.stored_bytes, servable.tensors.progress.bytes_done)
        )

    async def _check(self, model: Model, load: Load, found: Found) -> None:
        servable = load.servable
        await off_loop(functools.partial(servable.finish, model.name), may_block=True)
        if servable.image:
            servable.contents = servable.contents._replace(missing_ops=await self._pool.add(servable.image))
        for name, lacks in servable.contents.missing_ops.items():
            if lacks:
                log.warning(
                    "%s: signature %r cannot run, for lack of: %s", found.path, name, ", ".join(lacks)
                )
        checks.check_alone(servable.contents, self._settings, is_step=found.is_step)
        if servable.image:
            await warm_up.run(self._pool, servable.image, load.version.number, self._settings)
        if found.is_step or found.check_copy:
            return
        # Where there are no checksums, only this shows that what was read is what the scans saw.
        now = await off_loop(
            functools.partial(scan_version, found.version.number, found.path), may_block=True
        )
        if now and now.problem:
            raise now.problem
        if now != found and not load.is_abandoned:
            if sighting := model.sightings.get(found.version.number):
                sighting.is_unchanged, sighting.since = False, time.monotonic()
            self._abandon(model)

    async def _keep_state(self, new: Servable, live: Servable) -> None:
        """If the files of a live version have changed and its model has not, what calls wrote still holds."""
        if new.image and live.image:
            is_same = await off_loop(lambda: new.is_same_model(live), may_block=True)
            if is_same:
                self._pool.share_state(new.image, live.image)

    async def _reserve_when_freed(self, load: Load) -> None:
        """Memory that is on its way back is waited for, so that a version does not fail by chance."""
        while not load.is_abandoned:
            leaving = {each.name for each in self.loads.values() if each.reserved and not each.holders}
            free = await off_loop(available_bytes, may_block=True)
            try:
                return self._reserve(load, load.servable.memory_bytes, free)
            except NoRoomError:
                if not leaving:
                    raise
            while leaving <= self.loads.keys():
                await self.changed()

    def _reserve(self, load: Load, needed: int, free: int) -> None:
        others = [each for each in self.loads.values() if each.reserved]
        used, limit = sum(each.reserved for each in others), self._settings.memory_limit
        # What other loads have yet to fill still looks free to the system.
        free -= int(sum(each.reserved * _unread_fraction(each) for each in others))
        if limit is not None and used + needed > limit:
            held = ", ".join(f"{_title(each)} has {size_text(each.reserved)}" for each in others)
            room = (
                f"--memory-limit is {_bytes(limit)}, of which {_bytes(used)} are in use{held and f': {held}'}"
            )
        elif needed > free:
            room = f"only {_bytes(max(0, free))} of memory are free"
        else:
            load.reserved = needed
            return
        kind = LimitError if limit is not None and needed > limit else NoRoomError
        raise kind(f"it needs {_bytes(needed)}, but {room}.")

    def _refuse(self, model: Model, load: Load, error: CheckpointError) -> None:
        if len(error.message) > _MOST_REASON_CHARACTERS:
            error.message = error.message[:_MOST_REASON_CHARACTERS] + " ..."
        retries, earlier = self._settings.retries, model.refusals.get(load.version.number)
        refusal = Refusal(load.version, error, attempts=earlier.attempts + 1 if earlier else 1)
        if refusal.attempts <= retries.count and (retries.any_failure or refusal.is_circumstantial):
            refusal = refusal._replace(retry_at=time.monotonic() + retries.seconds)
            self._spawn(self._reconsider_at(refusal.retry_at))
        model.loading, model.refusals[load.version.number] = None, refusal
        if load.servable.bases.were_needed and self._settings.poll != math.inf:
            self._spawn(self._retry_when_bases_change(model, load.version.number, load.servable.bases))
        self._report_failure(model, load.version.number, error)

    def _report_failure(self, model: Model, number: int, error: CheckpointError) -> None:
        self._metrics.series(self._metrics.load_failures, model.name).inc()
        fields = {"event": "failed", "model": model.name, "version": number}
        log.error("%s version %d failed: %s", model.name, number, str(error), extra=fields)

    async def _retry_when_bases_change(self, model: Model, number: int, bases: DeltaBases) -> None:
        """A delta may fail for want of files that are not its own, and that no scan looks at."""
        error, place = model.refusals[number].error, model.config.directory
        while True:
            await asyncio.sleep(poll_delay(place, self._settings.poll or default_poll(place)))
            has_changed = False
            with contextlib.suppress(CheckpointError):  # the next look may succeed
                has_changed = await off_loop(bases.have_changed, may_block=True)
            refusal = model.refusals.get(number)
            if self.models.get(model.name) is not model or refusal is None or refusal.error is not error:
                return
            if has_changed:
                model.refusals[number] = refusal._replace(retry_at=0)
                return self.reconsider()

    async def _reconsider_at(self, moment: float) -> None:
        while (left := moment - time.monotonic()) > 0:  # a timer may fire a little early
            await asyncio.sleep(left)
        self.reconsider()

    def _go_live(self, model: Model, load: Load, seconds: float) -> None:
        number = load.version.number
        old, model.live[number] = model.live.get(number), load
        self._metrics.add_version(model.name, number)
        self._metrics.series(self._metrics.time_to_ready, model.name).observe(seconds)
        log.info("%s is live, after %.2f s", _title(load), seconds, extra=_about(load, "live"))
        if old:
            self.release(old)

    async def _free(self, load: Load) -> None:
        if load.servable.image:
            await self._pool.remove(load.servable.image)
        await off_loop(load.servable.close, may_block=True)
        del self.loads[load.name]
        for heir in self.loads.values():  # of the memory that it shared
            if heir.has_started and heir.holders and heir.model == load.model:
                heir.reserved = heir.servable.memory_bytes
        if load.reserved:
            log.info("%s is freed", _title(load), extra=_about(load, "freed"))
            self.retry(NoRoomError)
        self.reconsider()


def _unread_fraction(load: Load) -> float:
    if load.servable.is_complete:
        return 0
    done, total, _, _ = load.servable.tensors.progress
    return 1 - done / total if total else 1


def _bytes(count: int) -> str:
    return f"{count:,} bytes ({size_text(count)})"


def _title(load: Load) -> str:
    return f"{load.model} version {load.version.number}"


def _about(load: Load, event: str) -> dict[str, object]:
    return {"event": event, "model": load.model, "version": load.version.number}
