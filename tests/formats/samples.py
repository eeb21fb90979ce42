"""Files of every format, made without our writers wherever the format has another way."""

import io
import json
import zipfile
from contextlib import ExitStack

import flatbuffers
import h5py
import numpy as np

import formats
from formats import dtypes
from formats.checkpoint import Checkpoint
from formats.codecs.bundle import names, sorted_table
from formats.protos.tensors import encode_shape
from formats.protos.v1 import SavedTensorSlices
from formats.writing import write_stream


def read_all(path, **options):
    with formats.open(path) as checkpoint:
        return {name: checkpoint.read(name, **options) for name in checkpoint.tensors}


def read_real(checkpoint, name, dtype=np.float32, index=None):
    """A quantized tensor's real values."""
    real = checkpoint.index.dequantized(checkpoint.index.row(name), np.dtype(dtype))
    return Checkpoint(real, ExitStack()).read(name, index)


def exact(array):
    """Compares equal only for the same dtype, shape and bits."""
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        assert exact(found[name]) == exact(array), name


def convert(source, destination, only=None):
    with formats.open(source) as checkpoint:
        infos = [info for name, info in checkpoint.tensors.items() if only is None or name in only]
        arrays = (checkpoint.read(info.name) for info in infos)
        write_stream(destination, infos, arrays, metadata=checkpoint.index.metadata)


def flip(path, pattern):
    """Change one bit where `pattern` first occurs."""
    data = bytearray(path.read_bytes())
    data[data.index(pattern)] ^= 1
    path.write_bytes(data)


def npy_bytes(array, **options):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, **options)
    return buffer.getvalue()


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)


def write_hdf5(target, tensors, **options):
    with h5py.File(target, "w") as root:
        for name, array in tensors.items():
            root.create_dataset(name, data=array, **(options if array.ndim and array.size else {}))


def write_keras(path, tensors, compression=zipfile.ZIP_STORED):
    weights = io.BytesIO()
    write_hdf5(weights, tensors)
    members = {"metadata.json": "{}", "config.json": "{}", "model.weights.h5": weights.getvalue()}
    write_zip(path, members, compression)


def write_sharded_safetensors(path, tensors):
    import safetensors.numpy

    places = {name: f"model-0000{1 + row % 2}-of-00002.safetensors" for row, name in enumerate(tensors)}
    for shard in set(places.values()):
        held = {name: array.copy() for name, array in tensors.items() if places[name] == shard}
        safetensors.numpy.save_file(held, path.parent / shard, {"format": "pt"})
    path.write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))


_V1_LISTS = {"float32": "float_val", "float64": "double_val", "int64": "int64_val", "bool": "bool_val"}


def write_v1(path, tensors, pieces=None):
    """`pieces` gives some tensors the extents, as starts and lengths, that this file is to hold."""
    header, entries = SavedTensorSlices(meta={}), []
    for name, array in tensors.items():
        stored = dtypes.stored_type_of(array.dtype)
        meta = header.meta.tensor.add(name=name.encode(), type=stored.number, shape=encode_shape(array.shape))
        for extents in (pieces or {}).get(name, [[(0, -1)] * array.ndim]):
            meta.slice.add(
                extent=[{"start": at, "length": size} if size >= 0 else {} for at, size in extents]
            )
            part = array[(*(slice(at, at + size if size >= 0 else None) for at, size in extents), ...)]
            field = "string_val" if array.dtype == object else _V1_LISTS.get(stored.name, "int_val")
            entry = SavedTensorSlices(data={"name": name.encode(), "data": {field: part.ravel().tolist()}})
            entries.append((names.piece_key(name, extents), entry.SerializeToString()))
    path.write_bytes(sorted_table.build_table([(b"", header.SerializeToString()), *entries]))


TFLITE_TYPES = {
    "float32": 0,
    "float16": 1,
    "int32": 2,
    "uint8": 3,
    "int64": 4,
    "string": 5,
    "bool": 6,
    "int8": 9,
    "int4": 17,
}
DEQUANTIZE, CALL_ONCE, VAR_HANDLE, ASSIGN_VARIABLE = 6, 129, 142, 144


def flatbuffer(root):
    """A table is a dict by slot. NumPy scalars and arrays, strings and lists of tables are its fields."""
    builder = flatbuffers.Builder()

    def build(value):
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return builder.CreateNumpyVector(value)
        if isinstance(value, list):
            items = [build(item) for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            return builder.EndVector()
        children = {slot: build(field) for slot, field in value.items() if not isinstance(field, np.generic)}
        builder.StartObject(max(value, default=-1) + 1)
        for slot, field in value.items():
            if slot in children:
                builder.PrependUOffsetTRelativeSlot(slot, children[slot], 0)
            else:
                getattr(builder, f"Prepend{field.dtype.name.title()}Slot")(slot, field.item(), 0)
        return builder.EndObject()

    builder.Finish(build(root), b"TFL3")
    return bytes(builder.Output())


class TFLiteModel:
    """Subgraph 0 calls subgraph 1 once, and that holds all that is added."""

    def __init__(self):
        self.buffers, self.tensors, self.operators = [{}], [], []
        self.codes = [CALL_ONCE, VAR_HANDLE, ASSIGN_VARIABLE, DEQUANTIZE]

    def tensor(self, type_name="float32", shape=(), buffer=None, fields=None):
        tensor = {0: np.array(shape, np.int32), 1: np.int8(TFLITE_TYPES.get(type_name, type_name))}
        if buffer is not None:
            tensor[2] = np.uint32(len(self.buffers))
            self.buffers.append({0: np.frombuffer(buffer, np.uint8)} if isinstance(buffer, bytes) else buffer)
        self.tensors.append(tensor | (fields or {}))
        return len(self.tensors) - 1

    def constant(self, array, scales=(), zero_points=(), axis=0):
        quantization = {
            2: np.array(scales, np.float32),
            3: np.array(zero_points, np.int64),
            6: np.int32(axis),
        }
        return self.tensor(array.dtype.name, array.shape, array.tobytes(), {4: quantization})

    def operator(self, code, inputs, outputs, options=None):
        lists = {1: np.array(inputs, np.int32), 2: np.array(outputs, np.int32)}
        self.operators.append({0: np.uint32(self.codes.index(code)), **lists, 4: options or {}})

    def variable(self, shared_name, value, container=""):
        handle = self.tensor(13)
        self.operator(VAR_HANDLE, [], [handle], {0: container, 1: shared_name})
        self.operator(ASSIGN_VARIABLE, [handle, value], [])

    def to_bytes(self):
        codes = [{0: np.int8(min(code, 127)), 3: np.int32(code)} for code in self.codes]
        subgraphs = [{3: [{4: {0: np.int32(1)}}]}, {0: self.tensors, 3: self.operators}]
        return flatbuffer({0: np.uint32(3), 1: codes, 2: subgraphs, 4: self.buffers})

    def save(self, path):
        path.write_bytes(self.to_bytes())
        return path


def write_tflite(path, tensors):
    model = TFLiteModel()
    for name, array in tensors.items():
        model.variable(name, model.constant(array))
    model.save(path)
