"""One version in memory. Everything here blocks, and runs off the event loop."""

import contextlib
import json
from typing import NamedTuple

import numpy as np

from formats import Checkpoint, storage
from formats.dtypes import OBJECT, Array, byte_view, dtype_name
from formats.errors import CheckpointNotFoundError, located
from formats.interface import (
    DELTA_SUFFIX,
    GRAPH_FILES,
    MOST_COMPANION_BYTES,
    DeltaIndex,
    Digests,
    open_alone,
    select_subtree,
    vouching,
)
from restore import TensorFuture, Tensors
from restore.interface import Options, Request, Restore, Selection, Targets, from_items, reuse
from savedmodel.converting.huggingface import is_config_or_tokenizer
from savedmodel.loading import files
from savedmodel.loading.parse import parse
from savedmodel.loading.parsed import ParsedModel
from savedmodel.loading.request import request_items
from savedmodel.protocol.wire import Payload
from savedmodel.service.config.server import read_batching
from savedmodel.service.inference.image import ModelImage
from savedmodel.service.settings import Requirement, Settings
from savedmodel.service.versions import checks
from savedmodel.service.versions.delta_bases import DeltaBases
from savedmodel.service.versions.scanning import Found
from savedmodel.service.versions.weights import Weights

_BATCHING_FILE = "batching_params.pbtxt"


class _Opened(NamedTuple):
    checkpoint: Checkpoint
    request: Request
    resolved: Checkpoint  # these three are `find_reuse`'s
    unread: Request
    kept: dict[str, Array]


class Servable:
    """Its steps are `open`, `start` and, once the tensors have arrived, `finish`. `close` may follow any."""

    def __init__(self, found: Found, settings: Settings) -> None:
        self.path, self.found, self._settings = found.path, found, settings
        self.bases = DeltaBases(storage.split(found.path)[0])
        self.companions: dict[str, bytes] = {}  # its config and tokenizer files
        self.stored_bytes = 0  # that its restore reads from files
        self.verified_by: list[str] = []  # what vouches for its bytes
        self.parsed: ParsedModel | None = None
        self.image: ModelImage | None = None
        self.tensors = Tensors({})
        self.contents = checks.VersionOutline()
        self.names: list[str] = []
        self.aliases: dict[str, str] = {}
        self.manifest = Payload.of_bytes(b"")
        self.is_complete = self.is_capped = False
        self.restore: Restore | None = None
        self._batching = settings.batching
        self._weights: Weights | None = None
        self._opened: _Opened | None = None
        self._provenances: dict[str, reuse.Provenance] = {}
        self._kept_non_finite: dict[str, tuple[int, int]] = {}

    @property
    def descriptors(self) -> list[int]:
        return self._weights.descriptors if self._weights else []

    @property
    def memory_bytes(self) -> int:
        """What it takes, or will once it has started. Memory that an older version shares counts there."""
        file_bytes = sum(map(len, self.companions.values())) + (
            self.parsed.files.nbytes if self.parsed else 0
        )
        return file_bytes + (self._weights.nbytes if self._weights else 0)

    def open(self, live: "Servable | None") -> None:
        """Read the graph and the index. A delta draws on `live`, which must outlast the restore."""
        with located(self.path), contextlib.ExitStack() as on_failure:
            if self.found.check_copy:
                self.found.check_copy()
            is_step = self.found.is_step
            if is_step and self._settings.needs_signatures:
                raise CheckpointNotFoundError("it is a step of a run, and not a SavedModel.")
            digests = Digests(self.found.directory)
            self.companions = _read_companions(self.found.directory, digests)
            weights = self.path if is_step else self._open_directory()
            opened = checkpoint = on_failure.enter_context(open_alone(weights, self.bases.chain))
            # A step's tensors get their dotted names, as a SavedModel's variables do.
            if not self.parsed and (is_step or self._settings.subtree is not None):
                checkpoint = select_subtree(opened, self._settings.subtree or "")
            request = self._request(checkpoint)
            names = self.parsed.files if self.parsed else ()
            listed = {name: digests.find(storage.join(self.path, name)) for name in names}
            self.verified_by = checks.check_checksums(checkpoint, request, listed, self._settings)
            self._provenances = reuse.provenances(checkpoint.index, request)
            self._opened = self._share(checkpoint, request, live)._replace(checkpoint=opened)
            on_failure.pop_all()

    def _open_directory(self) -> str:
        """Parse the graph, if there is one. Returns the path of the weights."""
        present = {entry.name for entry in storage.list_directory(self.path)}
        weights = self.path + "/"
        if len(present) == 1 and (only := min(present)).endswith(DELTA_SUFFIX):
            weights = storage.join(self.path, only)  # which spares a bucket the search for it
        if not present.isdisjoint(GRAPH_FILES):
            self.parsed = parse(
                files.read_files(files.list_model(self.path)), path=self.path, tags=self._settings.tags
            )
        elif self._settings.needs_signatures:
            raise CheckpointNotFoundError("it is not a SavedModel: saved_model.pb is missing.")
        elif {"variables", "fingerprint.pb", "keras_metadata.pb"} & present:
            raise CheckpointNotFoundError("the SavedModel is incomplete: saved_model.pb is missing.")
        if self._settings.per_model_batching and _BATCHING_FILE in present:
            self._batching, _ = read_batching(storage.join(self.path, _BATCHING_FILE))
        return weights

    def _share(self, checkpoint: Checkpoint, request: Request, live: "Servable | None") -> _Opened:
        if live is None or not isinstance(checkpoint.index, DeltaIndex):
            self._weights = Weights(request, None, {})
            return _Opened(checkpoint, request, *reuse.find_reuse(checkpoint, request, {}))
        found = reuse.find_reuse(checkpoint, request, live.tensors.result(), live._provenances)
        self._weights = Weights(request, live._weights, found.kept)
        self._kept_non_finite = {
            name: n for name, n in live.contents.non_finite.items() if name in found.kept
        }
        return _Opened(checkpoint, request, *found)

    def _request(self, checkpoint: Checkpoint) -> Request:
        dtype, truncate = self._settings.dtype, self._settings.truncate
        if self.parsed is None:
            request = Selection(dtype=dtype, truncate=truncate).request(checkpoint.index)
            if not request.names:
                raise CheckpointNotFoundError("the checkpoint holds no tensors.")
            return request
        items = request_items(self.parsed, dtype=dtype, truncate=truncate)
        self.aliases = {
            item.key: item.name
            for item in items
            if item.key not in self.parsed.request and not item.shape_and_slice
        }
        return from_items(checkpoint.index, items)

    def start(self, load: str, model: str, version: int, *, in_background: bool) -> None:
        assert self._opened and self._weights
        _, request, resolved, unread, kept = self._opened
        arrays = self._weights.allocate(f"savedmodel:{model}/{version}")
        self.names = request.names
        self.manifest = self._describe(request, {"load": load, "version": version})
        rate = self._settings.load_rate if in_background else None
        self.is_capped = rate is not None
        unread_bytes = sum(recipe.nbytes for recipe in unread.recipes)
        self.stored_bytes = unread_bytes
        if isinstance(index := resolved.index, DeltaIndex) and not self.bases.were_needed:
            # The cap is on what is read, and the rest of each tensor comes from the live version.
            self.stored_bytes = min(unread_bytes, index.delta.file.size)
            rate = rate and rate * max(1, unread_bytes / index.delta.file.size)
        # A bucket needs its many workers to hide latency, and they spend their time waiting.
        workers = 1 if rate and not storage.is_url(self.path) else None
        options = Options(
            workers=workers,
            max_bytes_per_second=rate,
            overflow="error",
            count_non_finite=checks.needs_counts(self._settings),
        )
        self.restore = Restore(resolved, unread, options, Targets(arrays))
        self.tensors = read = self.restore.start()
        if kept:
            ready = {name: TensorFuture.ready(name, arrays.get(name, old)) for name, old in kept.items()}
            self.tensors = Tensors({name: ready.get(name) or read[name] for name in self.names})

    def _describe(self, request: Request, identity: dict[str, object]) -> Payload:
        """The manifest, from which a client finds each tensor."""
        assert self._weights
        placed = self._weights.placed()
        regions, rows = [], []
        for name, recipe in zip(request.names, request.recipes, strict=True):
            region, offset = placed[name][:2] if name in placed else (0, 0)
            regions.append(region)
            rows.append((dtype_name(recipe.dtype), recipe.shape, recipe.result_bytes, offset))
        tensors = {"aliases": self.aliases, "names": request.names, "tensors": rows, "regions": regions}
        return Payload.of_bytes(json.dumps(identity | {"path": self.path} | tensors).encode())

    def finish(self, model: str) -> None:
        """Raises unless every tensor has arrived. Sets `contents` and, for a SavedModel, `image`."""
        self._close_files()
        if error := self.tensors.exception():
            raise error
        assert self.restore and self._weights
        self.is_complete = True
        is_compared = Requirement.SAME_TENSORS in self._settings.required
        self.contents = checks.VersionOutline(
            self.found.version.number,
            checks.describe_tensors(self.tensors) if is_compared else {},
            self._kept_non_finite | self.restore.non_finite,
        )
        if self.parsed is None:
            return
        self.contents = self.contents._replace(signatures=checks.describe_signatures(self.parsed))
        shared = self._weights.placed() if self.descriptors else {}
        self.image = ModelImage(
            model=model,
            parsed=self.parsed,
            descriptors=self.descriptors,
            tensors={name: shared.get(name) or future.result() for name, future in self.tensors.items()},
            batching=self._batching,
        )

    def is_same_model(self, other: "Servable") -> bool:
        """Whether two SavedModels have the same graph, assets and stored values."""
        new, old = self.parsed, other.parsed
        assert new and old
        graph = next(iter(new.files))
        if new.files[graph] != old.files.get(graph) or list(new.assets.values()) != list(old.assets.values()):
            return False
        return all(_is_same(self.tensors[name].result(), other.tensors[name].result()) for name in self.names)

    def _close_files(self) -> None:
        if self._opened:
            self._opened.checkpoint.close()
        self._opened = None

    def cancel(self) -> None:
        if restore := self.restore:
            restore.cancel()

    def close(self) -> None:
        self.cancel()
        self._close_files()
        self.tensors.exception()  # so that no failure is logged a second time
        self.parsed = self.image = self.restore = None
        self.tensors, self.names, self.aliases, self.companions = Tensors({}), [], {}, {}
        self.manifest = Payload.of_bytes(b"")
        if self._weights:
            self._weights.close()


def _read_companions(directory: str, digests: Digests) -> dict[str, bytes]:
    return {
        entry.name: vouching.read_file(storage.join(directory, entry.name), MOST_COMPANION_BYTES, digests)
        for entry in storage.list_directory(directory)
        if is_config_or_tokenizer(entry.name) and not entry.is_directory
    }


def _is_same(one: Array, other: Array) -> bool:
    """Bit for bit, so that NaN equals itself."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return np.array_equal(one, other) if one.dtype == OBJECT else byte_view(one).data == byte_view(other).data
