"""One version in memory. Everything here blocks, and runs off the event loop."""

import contextlib
import gc
import json

import formats
from formats import storage
from formats.checkpoint import Checkpoint
from formats.discovery.locate import GRAPH_FILES
from formats.dtypes import OBJECT, dtype_name
from formats.errors import CheckpointNotFoundError, located
from restore import Tensors
from restore.interface import Options, Request, Restore, Selection, Targets, from_items
from savedmodel.loading import files
from savedmodel.loading.parse import parse
from savedmodel.loading.parsed import ParsedModel
from savedmodel.loading.request import request_items
from savedmodel.protocol.wire import Payload
from savedmodel.service.config.server import read_batching
from savedmodel.service.inference.image import ModelImage, Placed
from savedmodel.service.settings import Settings
from savedmodel.service.versions import checks, hdf5_probe
from savedmodel.service.versions.shared_memory import Region, lay_out

_BATCHING_FILE = "batching_params.pbtxt"


class Servable:
    """Its steps are `open`, `start` and, once the tensors have arrived, `finish`. `close` may follow any."""

    def __init__(self, path: str, settings: Settings) -> None:
        self.path, self._settings = path, settings
        self.parsed: ParsedModel | None = None
        self.image: ModelImage | None = None
        self.tensors = Tensors({})
        self.contents = checks.Contents()
        self.names: list[str] = []
        self.aliases: dict[str, str] = {}
        self.manifest = Payload.of_bytes(b"")
        self.is_complete = self.is_capped = False
        self.restore: Restore | None = None
        self._batching = settings.batching
        self._region: Region | None = None
        self._placed: dict[str, Placed] = {}
        self._opened: tuple[Checkpoint, Request] | None = None

    @property
    def descriptor(self) -> int | None:
        return self._region.descriptor if self._region else None

    def open(self) -> int:
        """Read the graph and the index. Returns the bytes of memory that the version will take."""
        with located(self.path), contextlib.ExitStack() as on_failure:
            present = {entry.name for entry in storage.list_directory(self.path)}
            if not present.isdisjoint(GRAPH_FILES):
                self.parsed = parse(
                    files.read_files(files.list_model(self.path)), path=self.path, tags=self._settings.tags
                )
            elif self._settings.like_tensorflow_serving:
                raise CheckpointNotFoundError("it is not a SavedModel: saved_model.pb is missing.")
            elif {"variables", "fingerprint.pb", "keras_metadata.pb"} & present:
                raise CheckpointNotFoundError("the SavedModel is incomplete: saved_model.pb is missing.")
            elif hdf5_probe.may_use_hdf5(self.path):
                hdf5_probe.probe(self.path)
            if self._settings.per_model_batching and _BATCHING_FILE in present:
                self._batching, _ = read_batching(storage.join(self.path, _BATCHING_FILE))
            checkpoint = on_failure.enter_context(formats.open(self.path + "/"))
            request = self._request(checkpoint)
            self._opened = checkpoint, request
            on_failure.pop_all()
        graph_bytes = sum(map(len, self.parsed.files.values())) if self.parsed else 0
        return graph_bytes + lay_out(recipe.result_bytes for recipe in request.recipes)[1]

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
        assert self._opened
        checkpoint, request = self._opened
        recipes = request.recipes
        offsets, total = lay_out(0 if each.dtype == OBJECT else each.result_bytes for each in recipes)
        self._region = Region(f"savedmodel:{model}/{version}", total)
        rows, targets = [], {}
        for name, recipe, offset in zip(request.names, recipes, offsets, strict=True):
            dtype, shape = recipe.dtype, recipe.shape
            if dtype != OBJECT:
                targets[name] = self._region.view(offset, dtype, shape)
                self._placed[name] = Placed(0, offset, dtype, shape)
            rows.append((dtype_name(dtype), shape, recipe.result_bytes, offset))
        self.names = request.names
        manifest = {"load": load, "version": version, "path": self.path, "aliases": self.aliases}
        self.manifest = Payload.of_bytes(
            json.dumps(manifest | {"names": self.names, "tensors": rows}).encode()
        )
        rate = self._settings.load_rate if in_background else None
        self.is_capped = rate is not None
        # A bucket needs its many workers to hide latency, and they spend their time waiting.
        workers = 1 if rate and not storage.is_url(self.path) else None
        options = Options(
            workers=workers,
            max_bytes_per_second=rate,
            overflow="error",
            count_non_finite=checks.needs_counts(self._settings),
        )
        self.restore = Restore(checkpoint, request, options, Targets(targets))
        self.tensors = self.restore.start()

    def finish(self, model: str) -> None:
        """Raises unless every tensor has arrived. Sets `contents` and, for a SavedModel, `image`."""
        self._close_files()
        if error := self.tensors.exception():
            raise error
        assert self.restore
        self.is_complete = True
        self.contents = checks.Contents(checks.describe_tensors(self.tensors), self.restore.non_finite)
        if self.parsed is None:
            return
        self.contents = self.contents._replace(signatures=checks.describe_signatures(self.parsed))
        shared = {} if self.descriptor is None else self._placed
        self.image = ModelImage(
            model=model,
            parsed=self.parsed,
            descriptors=[] if self.descriptor is None else [self.descriptor],
            tensors={name: shared.get(name) or future.result() for name, future in self.tensors.items()},
            batching=self._batching,
        )

    def _close_files(self) -> None:
        if self._opened:
            self._opened[0].close()
        self._opened = None

    def cancel(self) -> None:
        if restore := self.restore:
            restore.cancel()

    def close(self) -> None:
        self.cancel()
        self._close_files()
        self.tensors.exception()  # so that no failure is logged a second time
        self.parsed = self.image = self.restore = None
        self.tensors, self.names, self.aliases = Tensors({}), [], {}
        self.manifest = Payload.of_bytes(b"")
        if self._region:
            if not self._region.unmap():
                gc.collect()  # an exception's frames, say, keep an array in a cycle
            self._region.close()
