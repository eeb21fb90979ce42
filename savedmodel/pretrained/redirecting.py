"""Sends the libraries' reads of a placeholder to our own reader. Those of any other path go on as before."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from formats.devices.pytorch import torch_dtype
from formats.interface import SAFETENSORS_TYPES
from savedmodel.pretrained.weights import WeightFile

Opener = Callable[[], WeightFile]

_LIBRARIES = ("safetensors", "transformers", "diffusers", "peft", "accelerate")
_CODES = {stored.name: code for code, stored in SAFETENSORS_TYPES.items()}

_lock = threading.Lock()
_openers: dict[str, Opener] = {}  # by placeholder
_copiers: dict[str, Callable[[], None]] = {}  # by the path that each would write


class _Slice:
    """A tensor that is not read yet, as safetensors' `get_slice` gives."""

    def __init__(self, file: WeightFile, name: str, device: Any) -> None:
        self._file, self._name, self._device = file, name, device

    def get_shape(self) -> list[int]:
        return list(self._file.tensors[self._name].shape)

    def get_dtype(self) -> str:
        return _CODES[self._file.tensors[self._name].stored_type]

    def __getitem__(self, index: Any) -> Any:
        whole = self._file.take([self._name])[self._name]
        return (whole if index is ... else whole[index].clone()).to(self._device)


class _Reader:
    """What `safetensors.safe_open` gives."""

    def __init__(self, file: WeightFile, framework: str = "pt", device: Any = "cpu", **_: Any) -> None:
        self._file, self._device = file, device

    def keys(self) -> list[str]:
        return sorted(self._file.tensors)

    def metadata(self) -> dict[str, str] | None:
        return dict(self._file.metadata) or None

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._file, name, self._device)

    def get_tensor(self, name: str) -> Any:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Any]:
        return {name: each.to(self._device) for name, each in self._file.take([*self._file.tensors]).items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


def _opener_of(path: object) -> Opener | None:
    return _openers.get(os.path.normpath(path)) if isinstance(path, str | os.PathLike) else None


def _copy_if_due(path: object) -> None:
    if isinstance(path, str | os.PathLike) and (copy := _copiers.pop(os.path.normpath(path), None)):
        copy()


def _safe_open(original: Any, filename: Any, *arguments: Any, **options: Any) -> Any:
    if opener := _opener_of(filename):
        return _Reader(opener(), *arguments, **options)
    return original(filename, *arguments, **options)


def _torch_load(original: Any, f: Any, map_location: Any = None, *arguments: Any, **options: Any) -> Any:
    if not (opener := _opener_of(f)):
        _copy_if_due(f)
        return original(f, map_location, *arguments, **options)
    reader = _Reader(file := opener(), device=map_location or "cpu")
    if str(map_location) == "meta":
        empty = functools.partial(sys.modules["torch"].empty, device="meta")
        return {name: empty(x.shape, dtype=torch_dtype(x.stored_type)) for name, x in file.tensors.items()}
    if os.path.basename(f).startswith("pytorch_model"):  # Transformers would keep whole tensors until the end
        return {name: reader.get_slice(name) for name in file.tensors}
    return reader.get_tensors()


def _disk_offload(original: Any, model: Any, folder: Any, files: Any, *arguments: Any, **options: Any) -> Any:
    """Given files, an offloaded layer would read them at each call. Without, it is written to `folder`."""
    return original(model, folder, None if files and _opener_of(files[0]) else files, *arguments, **options)


def _cached_files(original: Any, path_or_repo_id: Any, filenames: Any, **options: Any) -> Any:
    """How Transformers looks for a model's files."""
    for name in filenames:
        _copy_if_due(os.path.join(str(path_or_repo_id), options.get("subfolder") or "", name))
    return original(path_or_repo_id, filenames, **options)


_REPLACEMENTS: dict[tuple[str, str], Callable[..., Any]] = {
    ("safetensors", "safe_open"): _safe_open,
    ("torch", "load"): _torch_load,
    ("transformers.modeling_utils", "accelerate_disk_offload"): _disk_offload,
    ("transformers.utils.hub", "cached_files"): _cached_files,
}


class _Redirected(functools.partial[Any]):
    """A replacement, whose first argument is the original."""


def _rebind(*, is_redirected: bool) -> None:
    """Also in each of the libraries' modules that has imported a function by name."""
    modules = [each for name, each in sys.modules.copy().items() if name.partition(".")[0] in _LIBRARIES]
    for (home, name), replacement in _REPLACEMENTS.items():
        if (old := getattr(sys.modules.get(home), name, None)) is None:
            continue
        if isinstance(old, _Redirected) != is_redirected:
            new = _Redirected(replacement, old) if is_redirected else old.args[0]
            for module in sys.modules[home], *modules:
                if getattr(module, "__dict__", {}).get(name) is old:
                    setattr(module, name, new)


@contextlib.contextmanager
def redirected(openers: Mapping[str, Opener], copiers: Mapping[str, Callable[[], None]]) -> Iterator[None]:
    """For every thread, since the libraries read on pools of their own.

    Calls take turns. They would have to anyway: a library changes PyTorch's default dtype while it builds.
    """
    with _lock:
        try:
            _openers.update(openers)
            _copiers.update(copiers)
            _rebind(is_redirected=True)
            yield
        finally:
            _openers.clear()
            _copiers.clear()
            _rebind(is_redirected=False)
