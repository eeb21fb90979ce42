"""The temporary folder that the library loads from."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from formats import storage
from formats.errors import CheckpointError, LimitError, size_text
from formats.layout import vouching
from formats.storage.hub import HubUnreachableError
from restore.interface import Options, available_bytes
from savedmodel.pretrained.folders import ADAPTER_CONFIG, CONFIG, PIPELINE_CONFIG, Folder
from savedmodel.pretrained.redirecting import Opener
from savedmodel.pretrained.weights import Forecast, WeightFile

_WEIGHTS = re.compile(r".*\.(safetensors|bin)")
_INDEX = re.compile(r".*\.(safetensors|bin)\b.*\.index\b.*json")
_MODEL_FILES = (CONFIG, PIPELINE_CONFIG, ADAPTER_CONFIG, "generation_config.json", "spk_dict.pt")
_PROCESSOR_FILES = re.compile(r".*\.(json|txt|model|spm|jinja|tiktoken|codes)")  # never code
_COPIED_BYTES = 16 << 20  # at once


class Staging:
    def __init__(self, options: Options) -> None:
        self._options, self._root = options, os.path.abspath(tempfile.mkdtemp(prefix="savedmodel-"))
        self.names: dict[str, str] = {}  # by staged folder, what the user calls it
        self.openers: dict[str, Opener] = {}
        self.files: dict[str, WeightFile] = {}  # by placeholder
        self._failure: CheckpointError | None = None  # of an open

    def new_folder(self, name: str) -> str:
        label = re.sub(r"[^\w-]+", "-", name, flags=re.ASCII)[-60:]  # for the library's log
        self.names[staged := os.path.join(self._root, f"{len(self.names)}-{label}")] = name
        return staged

    def _open(self, placeholder: str, path: str) -> WeightFile:
        if placeholder not in self.files:
            try:
                self.files[placeholder] = WeightFile(path, self._options)
            except CheckpointError as error:
                self._failure = error
                raise
        return self.files[placeholder]

    def add_weights(self, folder: Folder, staged: str) -> None:
        os.makedirs(staged, exist_ok=True)
        for name in filter(_WEIGHTS.fullmatch, folder.files):
            Path(placeholder := os.path.join(staged, name)).touch()
            self.openers[placeholder] = functools.partial(self._open, placeholder, folder.place(name))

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
        def copy(name: str) -> None:
            # A cache may lack the index of a variant that is not wanted.
            with contextlib.suppress(*[HubUnreachableError] if _INDEX.fullmatch(name) else []):
                Path(staged, name).write_bytes(folder.read(name))

        patterns = [_INDEX, _PROCESSOR_FILES] if with_processors else [_INDEX]
        names = [x for x in folder.files if x in _MODEL_FILES or any(each.fullmatch(x) for each in patterns)]
        storage.overlapped(folder.path, copy, names)

    def add_copy(self, path: str, staged: str) -> str:
        """For a GGUF file, which the library parses and maps by itself. Returns the name of the copy."""
        name, open_file = storage.split(path)[1], vouching.open_file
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
