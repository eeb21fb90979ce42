"""Turns a file of `torch.save` into an index."""

import dataclasses
from contextlib import ExitStack
from typing import Any

import numpy as np

from formats import dtypes
from formats.checksums import CRC32
from formats.codecs import zips
from formats.codecs.pytorch import arrays, legacy, tensors, zipped
from formats.codecs.pytorch.names import find_module_versions, find_tensors
from formats.codecs.pytorch.pickles import Global, Object
from formats.codecs.pytorch.storages import Saved, logical_shape, view_pieces
from formats.codecs.pytorch.tensors import Unreadable, View
from formats.errors import located
from formats.layout import dequantizing
from formats.layout.decoding import add_unreadable, corrupt, stored_runs
from formats.layout.index import Index, IndexBuilder, Quantization, make_kind
from formats.storage import File


@dataclasses.dataclass(eq=False, repr=False)
class PyTorchIndex(Index):
    module_versions: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    """By the prefix of each state dict, the version that it records for each module's path."""


def read_archive(archive: zips.Archive, resources: ExitStack) -> Index:
    saves = [zipped.read(archive, archive.file)]
    if zips.find_member(archive.names, zipped.CONSTANTS):
        # Tracing or freezing a TorchScript module makes constants, which its code calls by these names.
        saved = zipped.read(archive, archive.file, pickle=zipped.CONSTANTS)
        values = saved.value if isinstance(saved.value, tuple) else ()
        entries = [(f"CONSTANTS.c{number}", value) for number, value in enumerate(values)]
        saves.append(saved._replace(value=Object(entries=entries)))
    return _build_index(archive.file, saves, resources)


def read_index(file: File, resources: ExitStack) -> Index:
    with located(file.path):
        return _build_index(file, [legacy.read(file)], resources)


def _build_index(file: File, saves: list[Saved], resources: ExitStack) -> Index:
    builder = IndexBuilder("pytorch", file.path)
    for saved in saves:
        add_tensors(builder, file, saved)
        resources.callback(saved.release)
    index = builder.build()
    index.algorithm = CRC32
    fields = {field.name: getattr(index, field.name) for field in dataclasses.fields(index)}
    return PyTorchIndex(**fields, module_versions=find_module_versions(saves[0].value))


def add_tensors(builder: IndexBuilder, file: File, saved: Saved) -> None:
    for name, tensor in find_tensors(saved.value).items():
        with located(file.path, name):
            if isinstance(tensor, Object) and arrays.is_array(tensor):
                arrays.add_array(builder, file, name, tensor, saved.checksum)
            elif isinstance(found := tensors.describe(tensor), Unreadable):
                add_unreadable(builder, file, name, *found)
            else:
                _add_view(builder, saved, name, found)


def _add_view(builder: IndexBuilder, saved: Saved, name: str, view: View) -> None:
    storage, stored = saved.storage_of(view), tensors.stored_type(view.type_name)
    if stored is None or storage.member.problem:
        problem = storage.member.problem or f"its dtype ({view.type_name[:100]}) is no tensor type of ours"
        add_unreadable(builder, storage.file, name, view.type_name[:100], view.shape, problem)
        return
    shape = make_kind(stored, logical_shape(view, view.shape)).shape
    pieces = view_pieces(storage, view, stored)
    if view.quantizer is None:
        builder.add(name, stored, shape, pieces)
        return
    quantization = _read_quantization(saved, view)
    [whole] = view_pieces(storage, view, stored, whole=True)
    builder.add(
        name, stored, shape, pieces, quantization, dequantizing.by_channel(whole, stored.dtype, quantization)
    )


def _read_quantization(saved: Saved, view: View) -> Quantization:
    match view.quantizer:
        case (Global(_, "per_tensor_affine"), float(scale), int(zero_point)) if zero_point.bit_length() < 64:
            with np.errstate(over="ignore"):
                return Quantization((float(np.float32(scale)),), (zero_point,))  # as PyTorch rounds it
        case (Global(), Object() as scales, Object() as zero_points, int(axis)) if (
            0 <= axis < len(view.shape)
        ):
            count = view.shape[axis]
            return Quantization(_read_list(saved, scales, count), _read_list(saved, zero_points, count), axis)
    raise corrupt("its pickle gives it no valid scales")


def _read_list(saved: Saved, tensor: Object, count: int) -> tuple[Any, ...]:
    view = tensors.describe(tensor) if tensors.is_tensor(tensor) else None
    if (
        isinstance(view, View)
        and view.shape == (count,)
        and view.type_name in ("float32", "float64", "int64")
    ):
        stored = dtypes.BY_NAME[view.type_name]
        [piece] = view_pieces(saved.storage_of(view), view, stored, whole=True)
        return tuple(
            number for values in stored_runs(piece, stored.dtype, True) for number in values.tolist()
        )
    raise corrupt("its scales do not fit its shape")
