"""One version in memory. Everything here blocks, and runs off the event loop."""

import contextlib
import gc
import json
import time

import formats
from formats import storage
from formats.checkpoint import Checkpoint
from formats.discovery.locate import GRAPH_FILES
from formats.dtypes import OBJECT, dtype_name
from formats.errors import CheckpointError, CheckpointNotFoundError, located
from restore import Tensors
from restore.interface import Options, Request, Restore, Selection, Targets, from_items
from savedmodel.errors import ExecutionError
from savedmodel.loading import files
from savedmodel.loading.binding import bind
from savedmodel.loading.parse import parse
from savedmodel.loading.parsed import ParsedModel
from savedmodel.loading.request import request_items
from savedmodel.protocol.wire import Payload
from savedmodel.service.inference import bodies, predict
from savedmodel.service.inference.signatures import Signatures
from savedmodel.service.logs import log
from savedmodel.service.settings import Settings
from savedmodel.service.versions import checks, hdf5_probe
from savedmodel.service.versions.shared_memory import Region, lay_out

WARMUP_FILE = "assets.extra/warmup.json"
_FOREIGN_WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"


class Servable:
    """Its steps are `open`, `start` and, once the tensors have arrived, `finish`. `close` may follow any."""

    def __init__(self, path: str, settings: Settings) -> None:
        self.path, self._settings = path, settings
        self.parsed: ParsedModel | None = None
        self.signatures: Signatures | None = None
        self.tensors = Tensors({})
        self.contents = checks.Contents()
        self.names: list[str] = []
        self.aliases: dict[str, str] = {}
        self.manifest = Payload.of_bytes(b"")
        self.is_complete = self.is_capped = False
        self.restore: Restore | None = None
        self._region: Region | None = None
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
        options = Options(workers=workers, max_bytes_per_second=rate, overflow="error")
        self.restore = Restore(checkpoint, request, options, Targets(targets))
        self.tensors = self.restore.start()

    def finish(self) -> None:
        """Raises unless every tensor has arrived. Then it has its `contents`."""
        self._close_files()
        if error := self.tensors.exception():
            raise error
        self.is_complete = True
        self.contents = checks.Contents(checks.describe_tensors(self.tensors))
        if self.parsed is None:
            return
        self.signatures = Signatures(bind(self.parsed, self.tensors).signatures)
        missing_ops = {name: self.signatures.unrunnable.get(name, ()) for name in self.parsed.signatures}
        self.contents = self.contents._replace(
            signatures=checks.describe_signatures(self.parsed), missing_ops=missing_ops
        )
        for name, lacks in self.signatures.unrunnable.items():
            log.warning("%s: signature %r cannot run, for lack of: %s", self.path, name, ", ".join(lacks))
        if _FOREIGN_WARMUP_FILE in self.parsed.files:
            notice = "%s: %s is not used. To warm up, put a :predict body in %s."
            log.warning(notice, self.path, _FOREIGN_WARMUP_FILE, WARMUP_FILE)
        if WARMUP_FILE in self.parsed.files:
            self._warm_up(self.signatures, self.parsed.files[WARMUP_FILE])

    def _warm_up(self, signatures: Signatures, body: bytes) -> None:
        caller = signatures.caller(time.monotonic() + self._settings.timeout, discard_writes=True)
        try:
            predict.predict(caller, bodies.parse(body))
        except (CheckpointError, TimeoutError) as error:
            raise ExecutionError(f"the warm-up in {WARMUP_FILE} failed: {error}", path=self.path) from None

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
        self.parsed = self.signatures = self.restore = None
        self.tensors, self.names, self.aliases = Tensors({}), [], {}
        self.manifest = Payload.of_bytes(b"")
        if self._region:
            if not self._region.unmap():
                gc.collect()  # an exception's frames, say, keep an array in a cycle
            self._region.close()
