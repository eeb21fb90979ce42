"""Each kind of save, in a form that the tests can interrupt. A save's tensors all hold its version."""

import dataclasses
import os
from collections.abc import Callable

import numpy as np

import formats
from formats.codecs.writer import Feed
from formats.steps.directory import StepDirectory
from formats.writing import describe, write_saved_model, write_stream

NAMES = ("a", "b", "c")


def tensors(version):
    return {name: np.full(100, version, np.int32) for name in NAMES}


def stream(version):
    arrays = tensors(version)
    return [describe(name, array) for name, array in arrays.items()], arrays.values()


def version_at(path):
    """Fails unless every tensor is there, passes its checksum and is of one save."""
    with formats.open(path) as checkpoint:
        [version] = {int(value) for name in NAMES for value in np.unique(checkpoint.read(name))}
    return version


def _file(name, **options):
    return lambda root, version: formats.write(root / name, tensors(version), overwrite=True, **options)


def _resharded(root, version):
    formats.write(root / "m", tensors(version), overwrite=True, max_shard_bytes=(None, 900, 400)[version % 3])


def _onto_its_source(root, version):
    if version == 1:
        return formats.write(root / "m", tensors(1))
    with formats.open(root / "m") as source:
        arrays = (source.read(name) * 0 + version for name in source.tensors)
        write_stream(root / "m", list(source.tensors.values()), arrays, overwrite=True)


def _directory(root, version):
    files = {"saved_model.pb": str(version).encode()}
    write_saved_model(str(root / "model"), Feed.of(*stream(version)), files, overwrite=True)


def _read_directory(path):
    version = version_at(path)
    assert (path / "saved_model.pb").read_text() == str(version)
    return version


def _next_step(root, version):
    StepDirectory(root / "run", keep=1).save(version, *stream(version))


def _same_step(root, version):
    StepDirectory(root / "run", keep=1).save(7, *stream(version), overwrite=True)


def _delta(root, version):
    if not (root / "base.index").exists():
        formats.write(root / "base", tensors(1))
    formats.write(root / "m.delta", tensors(version), base=root / "base", overwrite=True)


def _delta_step(root, version):
    StepDirectory(root / "run", keep=1, full_every=5).save(version, *stream(version))


def _step_after_deltas(root, version):
    """It is whole, and so lets a chain go."""
    for step in (0, 1) if version == 1 else (version,):
        StepDirectory(root / "run", keep=1, full_every=2).save(step, *stream(version))


def _base_step(root, version):
    """It replaces the base of a chain."""
    for step in (7, 8, 9) if version == 1 else (7,):
        StepDirectory(root / "run", full_every=5).save(step, *stream(version), overwrite=True)


def _read_steps(path):
    versions = [version_at(each.prefix) for each in StepDirectory(path).steps()]
    assert versions[-1] == version_at(path)
    return versions[-1]


@dataclasses.dataclass(frozen=True)
class Save:
    name: str
    write: Callable
    read_path: Callable = version_at
    is_first: bool = False

    @property
    def old(self):
        return None if self.is_first else 1

    def prepare(self, root):
        root.mkdir()
        if not self.is_first:
            self.write(root, 1)
        return root

    def read(self, root):
        """None if a first save is not there yet."""
        path = root / self.name
        if self.read_path is _read_steps and self.is_first and not StepDirectory(path).steps():
            return None
        if self.is_first and not path.exists() and not os.path.exists(f"{path}.index"):
            return None
        return self.read_path(path)

    def litter(self, root):
        """What is there besides the files of the checkpoint, its bases and the listed steps."""
        needed = {str(root / "run/checkpoint"), str(root / "model/saved_model.pb")}
        others = [each.prefix for each in StepDirectory(root / "run").steps()]
        for path in (root / self.name, *others, *root.glob("base.index")):
            with formats.open(path) as checkpoint:
                prefix, counts = checkpoint.path, {file.path[-9:] for file in checkpoint.index.files}
            needed |= {prefix, f"{prefix}.index"}
            needed |= {
                str(each)
                for each in root.rglob("*")
                if str(each).startswith(prefix) and each.name[-9:] in counts
            }
        return [
            path.name
            for path in root.rglob("*")
            if path.name.startswith(".") or not (path.is_dir() or str(path) in needed)
        ]


SAVES = {
    "new bundle": Save("new/m", _file("new/m"), is_first=True),
    "bundle": Save("m", _file("m")),
    "sharded bundle": Save("m", _file("m", max_shard_bytes=900)),
    "resharded bundle": Save("m", _resharded),
    "bundle onto its source": Save("m", _onto_its_source),
    "new safetensors": Save("m.safetensors", _file("m.safetensors"), is_first=True),
    "safetensors": Save("m.safetensors", _file("m.safetensors")),
    "npz": Save("m.npz", _file("m.npz")),
    "hdf5": Save("m.h5", _file("m.h5")),
    "new directory": Save("model", _directory, _read_directory, is_first=True),
    "directory": Save("model", _directory, _read_directory),
    "first step": Save("run", _next_step, _read_steps, is_first=True),
    "next step": Save("run", _next_step, _read_steps),
    "same step": Save("run", _same_step, _read_steps),
    "delta": Save("m.delta", _delta),
    "delta step": Save("run", _delta_step, _read_steps),
    "step after deltas": Save("run", _step_after_deltas, _read_steps),
    "base step": Save("run", _base_step, _read_steps),
}
