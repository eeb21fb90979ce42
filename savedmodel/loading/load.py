"""`load` and `load_async`."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

import formats
from formats import storage
from formats.errors import CheckpointNotFoundError, located
from formats.interface import VARIABLES_PREFIX, SelfOpening, retry_if_replaced
from formats.storage import PathLike
from restore import Registry
from restore.interface import Claim, Item, Options, Restore, RestoreOptions, claim, from_items, off_loop
from savedmodel.core.module import Module
from savedmodel.core.state import snapshot
from savedmodel.errors import TagsNotFoundError
from savedmodel.loading import files, messages
from savedmodel.loading.binding import bind, handle_for, is_shared
from savedmodel.loading.files import Listing
from savedmodel.loading.parse import parse
from savedmodel.loading.parsed import ParsedModel
from savedmodel.loading.request import DTypes, request_items


def load(
    path: PathLike,
    dtype: DTypes | None = None,
    truncate: bool = False,
    *,
    tags: str | Iterable[str] | None = None,
    lazy: bool = True,
    registry: Registry | None = None,
    **options: Unpack[RestoreOptions],
) -> Module:
    """Read the graph and the checkpoint's index, and return while the weights are still being read.

    `dtype`, or a mapping of them by variable, holds floating variables narrower than the graph declares.
    With `lazy`, variables that no function reads are read on first use.
    """
    return _Load(path, dtype, truncate, tags, lazy, registry, Options.of(options)).run()


async def load_async(
    path: PathLike,
    dtype: DTypes | None = None,
    truncate: bool = False,
    *,
    tags: str | Iterable[str] | None = None,
    lazy: bool = True,
    registry: Registry | None = None,
    **options: Unpack[RestoreOptions],
) -> Module:
    """`load`, without blocking the loop. If it is cancelled, so are its reads."""
    job = _Load(path, dtype, truncate, tags, lazy, registry, Options.of(options))
    listing = await off_loop(lambda: files.list_model(path))
    contents = await files.read_files_async(listing)
    return await off_loop(lambda: job.finish(listing, contents) or job.run(), discard=Module.close)


def load_idle(path: PathLike, *, tags: str | Iterable[str] | None = None) -> Module:
    """For looking at a model: no tensor is read before it is waited for, and any tags will do."""
    return _Load(path, None, False, tags, True, None, Options(), idle=True).run()


@dataclass
class _Load:
    path: PathLike
    dtype: DTypes | None
    truncate: bool
    tags: str | Iterable[str] | None
    lazy: bool
    registry: Registry | None
    options: Options
    idle: bool = False

    def run(self) -> Module:
        def attempt() -> Module | None:
            listing = files.list_model(self.path)
            return self.finish(listing, files.read_files(listing, lazy=self.idle))

        return retry_if_replaced(self.path, attempt)

    def finish(self, listing: Listing, contents: Mapping[str, bytes]) -> Module | None:
        """None if a save replaced the model meanwhile, since graph and weights might then be of two."""
        if not contents:
            return None
        with listing.unless_replaced(), located(listing.directory), contextlib.ExitStack() as on_failure:
            parsed = self._parse(listing.directory, contents)
            items = request_items(parsed, dtype=self.dtype, truncate=self.truncate, lazy=self.lazy)
            if self.idle:
                items = [item._replace(lazy=True) for item in items]
            if not items:
                return bind(parsed, {}, registry=self.registry) if listing.is_current() else None
            checkpoint = on_failure.enter_context(self._open_checkpoint(listing.directory))
            if not listing.is_current():
                return None
            claims = self._claims(parsed, items)
            adopted = _adopted(claims)
            request = from_items(checkpoint.index, [item for item in items if item.name not in adopted])
            restore = Restore(checkpoint, request, self.options)
            on_failure.callback(restore.abandon)
            module = bind(
                parsed,
                {**restore.start(), **adopted},
                registry=self.registry,
                started=[item.name for item in items if not item.lazy],
                reads=restore.control(),
                checkpoint=checkpoint,
            )
            on_failure.pop_all()
            return module
        return None

    def _parse(self, directory: str, contents: Mapping[str, bytes]) -> ParsedModel:
        try:
            return parse(contents, path=directory, tags=self.tags)
        except TagsNotFoundError:
            if not self.idle or self.tags is not None:
                raise
        first = messages.decode_model(contents, directory).meta_graphs[0]
        return parse(contents, path=directory, tags=first.meta_info_def.tags)

    def _open_checkpoint(self, directory: str) -> formats.Checkpoint:
        if isinstance(self.path, SelfOpening):
            return formats.open(self.path)
        if not storage.list_directory(storage.join(directory, storage.split(VARIABLES_PREFIX)[0])):
            raise CheckpointNotFoundError(
                "the SavedModel is incomplete: variables/ is missing or empty. Copy it again."
            )
        return formats.open(storage.join(directory, VARIABLES_PREFIX))

    def _claims(self, parsed: ParsedModel, items: Iterable[Item]) -> dict[str, Claim]:
        """On the variables that the registry has, so that no other module's `close` cancels them."""
        if self.registry is None:
            return {}
        claims = {}
        shared = {each.name: (at, each) for at, each in parsed.variables.items() if is_shared(at, each)}
        for item in items:
            if item.name in shared and isinstance(item.dtype, np.dtype) and item.shape is not None:
                handle = handle_for(*shared[item.name], item.dtype, item.shape)
                if handle in self.registry:
                    claims[item.name] = claim(self.registry, handle)
        return claims


def _adopted(claims: Mapping[str, Claim]) -> dict[str, Any]:
    """The values that those variables have, which are not read again."""
    futures = snapshot({name: each.cell for name, each in claims.items()})
    return {name: future for name, future in futures.items() if not future.has_failed()}
