"""The temporary folder that the library loads from."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from formats import storage
from formats.errors import CheckpointError, CorruptCheckpointError, LimitError, size_text
from formats.interface import HubUnreachableError, vouching
from restore.interface import Options, available_bytes
from savedmodel.pretrained.folders import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, PIPELINE_CONFIG, Folder
from savedmodel.pretrained.redirecting import Opener
from savedmodel.pretrained.weights import Forecast, WeightFile

_WEIGHTS = re.compile(r".*\.(safetensors|bin)")
_INDEX = re.compile(r".*\.(safetensors|bin)\b.*\.index\b.*json")
_MODEL_FILES = (CONFIG, PIPELINE_CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG)
_PROCESSOR_FILES = re.compile(r".*\.(json|txt|model|spm|jinja|tiktoken|codes)")  # never code
_TEMPLATES = "additional_chat_templates"  # a folder
_COPIED_BYTES = 16 << 20  # at once


class Staging:
    def __init__(self, options: Options) -> None:
        self._options, self._root = options, os.path.abspath(tempfile.mkdtemp(prefix="savedmodel-"))
        self.names: dict[str, str] = {}  # by staged folder, what the user calls it
        self.openers: dict[str, Opener] = {}
        self.copiers: dict[str, Callable[[], None]] = {}  # by the path that each would write
        self.files: dict[str, WeightFile] = {}  # by placeholder
        self._failure: CheckpointError | None = None

    def new_folder(self, name: str) -> str:
        label = re.sub(r"[^\w-]+", "-", name, flags=re.ASCII)[-60:]  # for the library's log
        self.names[staged := os.path.join(self._root, f"{len(self.names)}-{label}")] = name
        return staged

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """The libraries hide some errors."""
        try:
            yield
        except CheckpointError as error:
            self._failure = error
            raise

    def _open(self, placeholder: str, path: str) -> WeightFile:
        if placeholder not in self.files:
            with self._noting_failure():
                self.files[placeholder] = WeightFile(path, self._options)
        return self.files[placeholder]

    def add_weights(self, folder: Folder, staged: str, *, with_pickled_classes: bool) -> None:
        """Only PyTorch can rebuild a pickled class of tensors, so it gets a checked copy of such a file."""
        os.makedirs(staged, exist_ok=True)
        for name in filter(_WEIGHTS.fullmatch, folder.files):
            Path(placeholder := os.path.join(staged, name)).touch()
            if with_pickled_classes and name.endswith(".bin"):
                self.copiers[placeholder] = functools.partial(self._copy_pickle, folder.place(name), staged)
            else:
                self.openers[placeholder] = functools.partial(self._open, placeholder, folder.place(name))
        # In a directory, Transformers never looks for an adapter's pickle.
        pickled, usual = (os.path.join(staged, f"adapter_model.{each}") for each in ("bin", "safetensors"))
        if pickled in self.openers and usual not in self.openers:
            Path(usual).touch()
            self.openers[usual] = self.openers[pickled]

    def _copy_pickle(self, path: str, staged: str) -> None:
        with self._noting_failure():
            copy = os.path.join(staged, self.add_copy(path, staged))
            if self._options.verify and zipfile.is_zipfile(copy):
                with zipfile.ZipFile(copy) as archive:
                    # PyTorch can be told to leave every checksum at zero.
                    if any(each.CRC for each in archive.infolist()) and (name := archive.testzip()):
                        raise CorruptCheckpointError(f"its record {name!r} fails its checksum.", path=path)

    def read_ahead(self, forecasts: Mapping[str, Forecast], place: str, *, stays_on_host: bool) -> None:
        """Start on the files of these placeholders, which come from `place`."""
        files = storage.overlapped(place, lambda each: self.openers[each](), list(forecasts))
        total, limit = max(1, sum(file.nbytes for file in files)), self._options.memory_limit
        if limit is not None and total > limit:
            problem = f"its weights take {size_text(total)}, and memory_limit is {size_text(limit)}."
            raise LimitError(problem, path=place)
        room = available_bytes() * (0.9 if stays_on_host else 0.25)
        rate = self._options.max_bytes_per_second
        for file, forecast in zip(files, forecasts.values(), strict=True):
            forecast = forecast._replace(share=min(forecast.share, room / total))
            file.read_ahead(forecast, rate and rate * max(1, file.nbytes) / total)

    def add_configs(self, folder: Folder, staged: str, *, with_processors: bool) -> None:
        """Copy the usual files now. Any other, except code, is copied if Transformers asks for it."""

        def copy(name: str) -> None:
            # A cache may lack the index of a variant that is not wanted.
            spared = [HubUnreachableError] if _INDEX.fullmatch(name) else []
            with self._noting_failure(), contextlib.suppress(*spared):
                Path(staged, name).write_bytes(folder.read(name))

        patterns = [_INDEX, _PROCESSOR_FILES] if with_processors else [_INDEX]
        names = [x for x in folder.files if x in _MODEL_FILES or any(each.fullmatch(x) for each in patterns)]
        storage.overlapped(folder.path, copy, names)
        others = [x for x in folder.files if not (x in names or x.endswith(".py") or _WEIGHTS.fullmatch(x))]
        if GENERATION_CONFIG in folder.needed:  # an error only if the model's class asks for it
            others.append(GENERATION_CONFIG)
        self.copiers |= {os.path.join(staged, name): functools.partial(copy, name) for name in others}
        if with_processors and _TEMPLATES in folder.folders:
            os.mkdir(templates := os.path.join(staged, _TEMPLATES))
            self.add_configs(folder.child(_TEMPLATES), templates, with_processors=True)

    def add_copy(self, path: str, staged: str) -> str:
        """For a file that the library parses by itself, such as a GGUF. Returns the name of the copy."""
        name, open_file = storage.split(path)[1], vouching.open_file
        self.copiers.pop(os.path.join(staged, name), None)
        with (
            contextlib.closing((open_file if self._options.verify else storage.open_file)(path)) as file,
            open(os.path.join(staged, name), "wb") as copy,
        ):
            for offset in range(0, file.size, _COPIED_BYTES):
                copy.write(storage.read_bytes(file, offset, min(_COPIED_BYTES, file.size - offset)))
        return name

    def unstaged(self, value: Any) -> Any:
        """A text with the user's names for the staged folders."""
        for staged, name in self.names.items() if isinstance(value, str) else ():
            value = value.replace(staged, name)
        return value

    @property
    def failure(self) -> CheckpointError | None:
        return next((file.failure for file in self.files.values() if file.failure), self._failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
        for file in list(self.files.values()):
            file.close()
