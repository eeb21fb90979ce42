"""`savedmodel.connect`."""

import operator
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from formats import storage
from formats.errors import CheckpointError, UnsupportedError
from formats.storage import PathLike
from restore.frameworks import Framework, converter
from restore.interface import Progress
from savedmodel.client.attaching import Attachment, ServedTensors
from savedmodel.client.channels import Address, Channel, Scope
from savedmodel.client.watching import Watch
from savedmodel.protocol.errors import ServiceError, decode_error
from savedmodel.protocol.wire import Header

if TYPE_CHECKING:
    from savedmodel.core.module import Module

_GRACE_SECONDS = 1.0  # lets the server's own reason for a timeout arrive first
_LONG_POLL_SECONDS = 20.0


@dataclass(frozen=True)
class VersionStatus:
    version: int
    state: str
    """START, LOADING, AVAILABLE, UNLOADING or END."""

    progress: Progress | None
    error: CheckpointError | None


def connect(
    address: PathLike,
    token: str | None = None,
    timeout: float | None = None,
    *,
    ca_file: PathLike | None = None,
    insecure: bool = False,
) -> "Client":
    """A client of `savedmodel serve`, at its socket's path or its URL. It fails at once if none answers.

    `timeout` bounds each call, including its wait for a version. It does not apply to futures or to `watch`.
    `ca_file` replaces the system's authorities for `https://`. Without TLS, a token goes to another host
    only if `insecure` is set.
    """
    client = Client(address, token, timeout, ca_file=ca_file, insecure=insecure)
    client._ask(client._scope, {"op": "hello"})
    return client


async def connect_async(
    address: PathLike,
    token: str | None = None,
    timeout: float | None = None,
    *,
    ca_file: PathLike | None = None,
    insecure: bool = False,
) -> "Client":
    client = Client(address, token, timeout, ca_file=ca_file, insecure=insecure)
    await client._scope.off_loop(lambda scope: client._ask(scope, {"op": "hello"}))
    return client


class Client:
    """Any thread, loop or forked child may use it, also after the server has restarted."""

    def __init__(
        self,
        address: PathLike,
        token: str | None,
        timeout: float | None,
        *,
        ca_file: PathLike | None = None,
        insecure: bool = False,
    ) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds, not {timeout}")
        location = os.path.expanduser(os.fsdecode(address))
        if re.fullmatch(r"[\w.-]+:\d+", location) and not os.path.exists(location):
            raise ServiceError(f"there is no such socket. For HTTP, write http://{location}.", path=location)
        if not storage.is_url(location) and len(os.fsencode(absolute := os.path.abspath(location))) < 100:
            location = absolute  # a socket's path is short, so a deep directory is reached as given
        self._address = Address(location, token and token.strip(), ca_file, insecure)
        self._timeout = None if timeout is None or timeout > 1e8 else timeout
        self._scope = Scope()

    def tensors(
        self,
        model: str,
        version: int | None = None,
        *,
        names: Iterable[str] | None = None,
        slices: Mapping[str, Any] | None = None,
        lazy: bool = False,
        framework: Framework | None = None,
    ) -> ServedTensors:
        """Futures for the live version, once there is one, or for a given one that is live or loading.

        With `lazy`, bytes that are not in shared memory are fetched only when they are waited for.
        A `framework`'s tensors share that memory too, and a write to one gets private pages.
        """
        return self._tensors(self._scope, model, version, names, slices, lazy, framework)

    async def tensors_async(
        self,
        model: str,
        version: int | None = None,
        *,
        names: Iterable[str] | None = None,
        slices: Mapping[str, Any] | None = None,
        lazy: bool = False,
        framework: Framework | None = None,
    ) -> ServedTensors:
        return await self._scope.off_loop(
            lambda scope: self._tensors(scope, model, version, names, slices, lazy, framework)
        )

    def model(self, model: str, version: int | None = None) -> "Module":
        """A SavedModel that runs in this process, over the server's weights. Its writes stay here."""
        return self._model(self._scope, model, version)

    async def model_async(self, model: str, version: int | None = None) -> "Module":
        return await self._scope.off_loop(lambda scope: self._model(scope, model, version))

    def files(self, model: str, version: int | None = None) -> dict[str, bytes]:
        """A version's config and tokenizer files, by name, as they were when it was loaded."""
        return self._files(self._scope, model, version)

    async def files_async(self, model: str, version: int | None = None) -> dict[str, bytes]:
        return await self._scope.off_loop(lambda scope: self._files(scope, model, version))

    def overview(self) -> dict[str, Any]:
        """Every model's versions, labels and errors, as `savedmodel status --json` prints them."""
        return self._ask(self._scope, {"op": "overview"})

    def status(self, model: str) -> dict[int, VersionStatus]:
        """By version, highest first."""
        return self._status(self._scope, model)

    async def status_async(self, model: str) -> dict[int, VersionStatus]:
        return await self._scope.off_loop(lambda scope: self._status(scope, model))

    def watch(self, model: str, *, after: int | None = None) -> Watch:
        """Yields a version's number each time that one goes live from now on.

        Pass the version that you hold as `after`, and a swap since you got it is not missed.
        """
        return Watch(self._ask, self._scope, model, after)

    def close(self) -> None:
        """End watches and waits, and cancel pending futures. Arrays that have arrived stay usable."""
        self._scope.close()

    def _open(self, scope: Scope, request: Header) -> Channel:
        wait = _LONG_POLL_SECONDS if "after" in request else 0
        patience = None if self._timeout is None else wait + self._timeout + _GRACE_SECONDS
        return Channel(self._address, scope, request | {"timeout": wait or self._timeout}, patience)

    def _ask(self, scope: Scope, request: Header) -> Header:
        with self._open(scope, request) as channel:
            return channel.read()[0]

    def _attach(self, scope: Scope, model: str, version: int | None, *, graph: bool) -> Attachment:
        request = {"op": "attach", "graph": graph, **_target(model, version)}
        return Attachment(self._address, self._open(scope, request))

    def _files(self, scope: Scope, model: str, version: int | None) -> dict[str, bytes]:
        with self._open(scope, {"op": "files", **_target(model, version)}) as channel:
            return {name: channel.read()[1] for name in channel.read()[0]["files"]}

    def _tensors(
        self,
        scope: Scope,
        model: str,
        version: int | None,
        names: Iterable[str] | None,
        slices: Mapping[str, Any] | None,
        lazy: bool,
        framework: Framework | None,
    ) -> ServedTensors:
        convert = converter(framework)
        tensors = self._futures(self._attach(scope, model, version, graph=False), names, slices or {}, lazy)
        return tensors.converted(convert) if convert else tensors

    def _futures(
        self, attachment: Attachment, names: Iterable[str] | None, slices: Mapping[str, Any], lazy: bool
    ) -> ServedTensors:
        tensors = attachment.tensors(self._scope, names, slices, lazy=lazy)
        if attachment.lacks_only_strings and not lazy:
            # So that a live version comes whole, and needs neither this client nor the server again.
            tensors.exception(None if self._timeout is None else self._timeout + _GRACE_SECONDS)
        return tensors

    def _model(self, scope: Scope, model: str, version: int | None) -> "Module":
        from savedmodel.loading.binding import bind
        from savedmodel.loading.parse import parse

        attachment = self._attach(scope, model, version, graph=True)
        if not attachment.files:
            raise UnsupportedError("it is a checkpoint, with no graph. Use tensors().", path=attachment.path)
        parsed = parse(attachment.files, path=attachment.path, tags=attachment.tags)
        tensors = self._futures(attachment, None, {}, False)
        module = bind(parsed, tensors, reads=tensors._fetcher)
        vars(module)["version"] = tensors.version
        return module

    def _status(self, scope: Scope, model: str) -> dict[int, VersionStatus]:
        versions = self._ask(scope, {"op": "status", "model": model})["versions"]
        return {
            version: VersionStatus(
                version, state, progress and Progress(*progress), error and decode_error(error)
            )
            for version, state, progress, error in versions
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client of {self._address.location!r}>"


def _target(model: str, version: int | None) -> Header:
    return {"model": model, "version": None if version is None else operator.index(version)}
