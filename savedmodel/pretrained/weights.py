"""One file of weights, read ahead of the library that will ask for its tensors."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import restore
from formats.dtypes import BY_NAME
from formats.errors import CheckpointError
from restore import TensorFuture
from restore.frameworks import to_torch
from restore.interface import Options, Selection, open_catalogue, plan_request

PLAIN_FLOATS = ("float32", "float16", "bfloat16")


class Forecast(NamedTuple):
    """What the library is expected to make of a file."""

    dtype: str | None = None  # one of PLAIN_FLOATS
    is_cast_early: bool = False  # for a library that holds all of a file's tensors while it casts them
    share: float = 1.0  # of the file, at most, to read ahead


class WeightFile:
    """It keeps no tensor that it has handed out, so the model's are the only copy."""

    def __init__(self, path: str, options: Options) -> None:
        self._catalogue, self._options = open_catalogue(path, options, by_key=True), options
        self.tensors = self._catalogue.checkpoint.tensors
        self.metadata = self._catalogue.index.metadata
        self.nbytes = sum(each.nbytes for each in self.tensors.values())
        self.failure: CheckpointError | None = None
        """The first that a read met. The libraries hide some, and reword the others."""
        self._ahead: dict[str, TensorFuture] = {}
        self._casts: dict[str, str] = {}
        self._cancel: Callable[[], object] = lambda: None

    def read_ahead(self, forecast: Forecast, bytes_per_second: float | None) -> None:
        """Start on as many bytes as the model will keep, in the order in which Transformers takes them."""
        floats = [name for name, each in self.tensors.items() if each.stored_type in PLAIN_FLOATS]
        budget, names = self.nbytes * forecast.share, list[str]()
        if forecast.dtype and forecast.is_cast_early:
            self._casts = dict.fromkeys(floats, forecast.dtype)
        elif forecast.dtype and not self._options.mmap and BY_NAME[forecast.dtype].itemsize == 2:
            wide = [each for each in self.tensors.values() if each.stored_type == "float32"]
            budget = min(budget, self.nbytes - sum(each.nbytes for each in wide) / 2)
        for name in sorted(self.tensors, key=_natural_order):
            budget -= self.tensors[name].nbytes
            if names and budget < 0 and bytes_per_second is None:  # a cap holds for one restore only
                break
            names.append(name)
        self._casts = {name: self._casts[name] for name in names if name in self._casts}
        options = dataclasses.replace(self._options, max_bytes_per_second=bytes_per_second)
        self._ahead, self._cancel = self._start(names, self._casts, options)

    def _start(
        self, names: Sequence[str], casts: dict[str, str], options: Options
    ) -> tuple[dict[str, TensorFuture], Callable[[], object]]:
        request = Selection(names=names, dtype=casts or None).request(self._catalogue.index)
        planned = plan_request(self._catalogue, request, options)
        return dict(planned.start()), planned.control().cancel

    def keep_as_stored(self, parts: Collection[str]) -> None:
        """Give up the early casts of the tensors whose names contain one of these."""
        for name in self._casts:
            if any(part in name for part in parts):
                self._ahead.pop(name).add_done_callback(TensorFuture.exception)  # so that none is logged

    def take(self, names: Sequence[str]) -> dict[str, Any]:
        """PyTorch tensors that the caller owns. Any number of threads may call this."""
        futures = {name: future for name in names if (future := self._ahead.pop(name, None))}
        try:
            if others := [name for name in names if name not in futures]:
                futures |= self._start(others, {}, self._options)[0]
            arrays = restore.Tensors(futures).result()
            return {name: to_torch(arrays[name]) for name in names}
        except CheckpointError as error:
            self.failure = self.failure or error
            raise

    def check_float16(self) -> None:
        """Apply `overflow` to the casts that the library has made, by making them again."""
        wide = [name for name, each in self.tensors.items() if each.stored_type in ("float32", "bfloat16")]
        checkpoint = self._catalogue.checkpoint
        for _ in restore.stream(checkpoint, wide, "float16", overflow=self._options.overflow):
            pass

    def close(self) -> None:
        self._cancel()
        for future in self._ahead.values():
            future.add_done_callback(TensorFuture.exception)  # nobody wants these, so none is to be logged
        self._ahead.clear()
        self._catalogue.__exit__()


def _natural_order(name: str) -> list[str | int]:
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]{1,9})", name))]
