"""From a model's name and a version in a request to a load. Names are only ever looked up in memory."""

import asyncio
import time

from formats.errors import MismatchError, nearest
from restore.errors import reraisable
from savedmodel.protocol.errors import ModelNotFoundError, ServiceError, ServiceTimeoutError
from savedmodel.service.metrics import Metrics
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.models import Load, Model, State, Status
from savedmodel.service.versions.polling import Poller
from savedmodel.service.versions.scanning import LAYOUT


class Finder:
    def __init__(self, manager: Manager, poller: Poller, metrics: Metrics) -> None:
        self._manager, self._poller, self._metrics = manager, poller, metrics

    def model(self, name: str) -> Model:
        models = self._manager.models
        if name not in models:
            raise ModelNotFoundError(self._why_not(name, None))
        return models[name]

    def live(self, name: str, number: int | None, label: str | None = None) -> Load:
        """The version with that number or label, or else the model's default."""
        model = self.model(name)
        number = _resolve(model, number, label)
        if load := model.default if number is None else model.live.get(number):
            return load
        raise ModelNotFoundError(self._why_not(name, number))

    def readable(self, name: str, number: int | None, label: str | None = None) -> Load:
        """Like `live`, but a number may also name a version that is loading."""
        model = self.model(name)
        loading = model.loading
        if loading and loading.has_started and loading.version.number == number and number not in model.live:
            return loading
        return self.live(name, number, label)

    def statuses(self, name: str, number: int | None = None, label: str | None = None) -> list[Status]:
        """Of the version with that number or label, or else of all."""
        model = self.model(name)
        number = _resolve(model, number, label)
        if found := [each for each in self._manager.statuses(model) if number in (None, each.version)]:
            return found
        what = "versions" if number is None else f"version {number}"
        cause = f" It cannot be scanned: {model.scan_error}" if model.scan_error else ""
        raise ModelNotFoundError(f"model {name!r} has no {what}.{cause}")

    def named(self, load: str) -> Load:
        found = self._manager.loads.get(load)
        if found is None or not found.holders or not found.has_started:
            raise ServiceError(
                "the server no longer has that version: it may have restarted. Ask for it again."
            )
        return found

    async def wait(self, name: str, number: int | None, timeout: float | None) -> Load:
        """Like `readable`, once it can be. The caller must hold the load before it next awaits."""
        try:
            return self.readable(name, number)
        except ModelNotFoundError:
            started = time.monotonic()
        try:
            async with asyncio.timeout(timeout):
                if not self._is_coming(name, number):
                    await self._poller.look(name)
                while not (load := self._poll(name, number, is_patient=timeout is not None)):
                    await self._manager.changed()
                return load
        except TimeoutError:
            raise ServiceTimeoutError(f"after {timeout} s, {self._why_not(name, number)}") from None
        finally:
            self._metrics.reader_waits.observe(time.monotonic() - started)

    def _is_coming(self, name: str, number: int | None) -> bool:
        model = self._manager.models.get(name)
        if model is None or number is None:
            return model is not None
        return number in model.waiting or (
            model.loading is not None and model.loading.version.number == number
        )

    def _poll(self, name: str, number: int | None, *, is_patient: bool) -> Load | None:
        """None means to wait on. What is unknown is not waited for without end, since it may be a typo."""
        if self._manager.is_closed:
            raise ServiceError("the server is shutting down.")
        try:
            return self.readable(name, number)
        except ModelNotFoundError:
            models = self._manager.models
            if self._is_coming(name, number):
                return None
            if name in models and number in (errors := models[name].errors):
                raise reraisable(errors[number]) from None
            if number is None and (is_patient or not models):
                return None
            raise

    def _why_not(self, name: str, number: int | None) -> str:
        if name not in self._manager.models:
            return f"there is no model {name[:200]!r}{nearest(name, self._manager.models)}."
        model = self._manager.models[name]
        statuses = self._manager.statuses(model)
        if model.scan_error and not statuses:
            return f"model {name!r} cannot be scanned: {model.scan_error}"
        if not statuses:
            return f"model {name!r} has no versions. The layout is {LAYOUT}."
        states = [
            f" Version {each.version} failed: {each.error}"
            if each.error and each.state == State.END
            else f" Version {each.version} is {each.state}."
            for each in statuses
            if each.version == number or each.error or each.state != State.END
        ]
        what = "no live version" if number is None else f"no live version {number}"
        return f"model {name!r} has {what}.{''.join(states[:5])}"


def _resolve(model: Model, number: int | None, label: str | None) -> int | None:
    """The number of the version that a request names, if it names one."""
    labels = model.labels
    if label is None:
        return number
    if label in labels:
        return labels[label]
    if not labels:
        raise MismatchError(
            f"version labels are not supported for model {model.name!r}, which has none. "
            "Give it version_labels in a model config."
        )
    known = ", ".join(map(repr, sorted(labels)))
    raise MismatchError(f"model {model.name!r} has no version label {label[:200]!r}. It has: {known}.")
