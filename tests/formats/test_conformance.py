"""What every format must do, in each of its layouts."""

import contextlib
import functools
import json
import multiprocessing
import random
import zipfile
from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import formats
import restore
from formats import dtypes
from formats.storage import local
from tests.formats import samples, tool_files
from tests.formats.samples import assert_same, exact, read_all

COMMON = ["float32", "int8", "int32", "int64", "uint8", "bool"]
NUMPY = [*COMMON, "float16", "float64", "int16", "uint16", "uint32", "uint64", "complex64"]
NUMERIC = [row.name for row in dtypes.STORED_TYPES if row.name == row.dtype.name]


class Layout(NamedTuple):
    file_name: str
    format: str
    write: Callable
    dtypes: list
    checksummed: bool


def write_npz(path, tensors, compression=zipfile.ZIP_STORED, change=np.asarray):
    members = {f"{name}.npy": samples.npy_bytes(change(array)) for name, array in tensors.items()}
    samples.write_zip(path, members, compression)


def big_endian(array):
    return array.astype(array.dtype.newbyteorder(">"), order="F")


def write_big_endian_hdf5(path, tensors):
    samples.write_hdf5(path, {name: big_endian(array) for name, array in tensors.items()})


def write_spaced_safetensors(path, tensors):
    import safetensors.numpy

    data = safetensors.numpy.save(tensors)
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:end]), indent=1, sort_keys=True).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])


partial, DEFLATED = functools.partial, zipfile.ZIP_DEFLATED
WRITTEN = {
    "bundle": Layout("m", "bundle", formats.write, [*NUMERIC, "string"], True),
    "bundle-sharded": Layout("m", "bundle", partial(formats.write, max_shard_bytes=64), NUMERIC, True),
    "hdf5": Layout("m.h5", "hdf5", formats.write, [*NUMERIC, "string"], True),
    "npz": Layout("m.npz", "npz", formats.write, NUMERIC, True),
    "safetensors": Layout(
        "m.safetensors", "safetensors", formats.write, [*NUMPY, "bfloat16", "float8_e5m2"], True
    ),
}
# Their files have no suffix, so only the content can tell what they are.
FOREIGN = {
    "v1": Layout("m", "bundle-v1", samples.write_v1, [*COMMON, "float64", "string"], True),
    "hdf5-plain": Layout("m", "hdf5", samples.write_hdf5, NUMPY, False),
    "hdf5-big-endian": Layout("m", "hdf5", write_big_endian_hdf5, NUMPY, False),
    "hdf5-gzip": Layout(
        "m", "hdf5", partial(samples.write_hdf5, compression="gzip", shuffle=True), NUMPY, False
    ),
    "keras": Layout("m", "keras", samples.write_keras, NUMPY, True),
    "keras-deflated": Layout("m", "keras", partial(samples.write_keras, compression=DEFLATED), NUMPY, True),
    "npz-fortran": Layout("m", "npz", partial(write_npz, change=big_endian), NUMPY, True),
    "npz-deflated": Layout("m", "npz", partial(write_npz, compression=DEFLATED), NUMPY, True),
    "npz-deflated-fortran": Layout(
        "m", "npz", partial(write_npz, compression=DEFLATED, change=big_endian), NUMPY, True
    ),
    "safetensors-spaced": Layout("m", "safetensors", write_spaced_safetensors, NUMPY, False),
    "safetensors-sharded": Layout("m", "safetensors", samples.write_sharded_safetensors, NUMPY, False),
    "tflite": Layout("m", "tflite", samples.write_tflite, [*COMMON, "float16"], False),
}
GGUF = ["float16", "float32", "float64", "int8", "int16", "int32", "int64"]
FOREIGN |= {
    "gguf": Layout("m", "gguf", tool_files.write_gguf, [*GGUF, "bfloat16"], False),
    "gguf-big-endian": Layout(
        "m", "gguf", partial(tool_files.write_gguf, endianess=gguf.GGUFEndian.BIG), GGUF, False
    ),
}
TORCH, write_pytorch = tool_files.TORCH_DTYPES, tool_files.write_pytorch
write_legacy_pytorch = partial(write_pytorch, _use_new_zipfile_serialization=False)
HEAVY = {
    "pytorch": Layout("m", "pytorch", write_pytorch, TORCH, True),
    "pytorch-views": Layout("m", "pytorch", partial(write_pytorch, change=tool_files.as_view), TORCH, True),
    "pytorch-legacy": Layout("m", "pytorch", write_legacy_pytorch, TORCH, False),
    "pytorch-dcp": Layout(".metadata", "pytorch-dcp", tool_files.write_distributed, TORCH, True),
    "onnx": Layout("m", "onnx", tool_files.write_onnx, TORCH, False),
    "onnx-external": Layout("m", "onnx", partial(tool_files.write_onnx, external=True), TORCH, False),
}
LAYOUTS = WRITTEN | FOREIGN | HEAVY


def layouts(names=LAYOUTS):
    marked = [pytest.param(name, marks=[pytest.mark.heavy] * (name in HEAVY)) for name in names]
    return pytest.mark.parametrize("layout", marked)


MODEL = {
    "cube": np.arange(7 * 9 * 11, dtype=np.float32).reshape(7, 9, 11) / 7,
    "layer/ids": np.arange(-20, 20, dtype=np.int64),
    "layer/scalar": np.array(2.5, np.float32),
    "mask": np.array([1, 0, 1], np.int8),
}


def save(layout, directory, tensors):
    path = directory / LAYOUTS[layout].file_name
    LAYOUTS[layout].write(path, tensors)
    return path


def without_constants(tensors):
    return {name: array for name, array in tensors.items() if not name.startswith("1:")}


@st.composite
def tensors_of(draw, layout):
    dtype = dtypes.as_dtype(draw(st.sampled_from(LAYOUTS[layout].dtypes)))
    # TFLite does not tell an empty constant from a tensor that has no data.
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=int(layout == "tflite"), max_side=4))
    count = int(np.prod(shape))
    if dtype == dtypes.OBJECT:
        strings = draw(st.lists(st.binary(max_size=5), min_size=count, max_size=count))
        return np.array(strings, object).reshape(shape)
    data = np.frombuffer(random.Random(draw(st.integers(0, 99))).randbytes(count * dtype.itemsize), np.uint8)
    if dtype.kind == "b" or layout == "v1":  # its lists hold numbers, not bits
        return (data[:count] % 7).astype(dtype).reshape(shape)
    return data.view(dtype).reshape(shape)


@pytest.fixture
def small_reads(monkeypatch):
    """Makes small tensors cross the boundaries of chunks and of workers' shares."""
    monkeypatch.setattr(
        local.LocalFile, "read_sizes", local.LOCAL_READ_SIZES._replace(chunk_bytes=100, split_bytes=256)
    )


@layouts()
@settings(max_examples=15)
@given(data=st.data())
def test_round_trip(layout, tmp_path_factory, data):
    found = data.draw(st.lists(tensors_of(layout), min_size=1, max_size=5))
    tensors = {f"group/t{number}": array for number, array in enumerate(found)}
    path = save(layout, tmp_path_factory.mktemp("round"), tensors)
    assert_same(without_constants(read_all(path)), tensors)
    assert_same(without_constants(restore.load(path).result()), tensors)


@layouts()
def test_every_dtype_as_scalar_empty_and_matrix(layout, tmp_path):
    tensors = {}
    for name in LAYOUTS[layout].dtypes:
        values = (
            np.array([b"a", b"", b"b\0", b"\xff"], object) if name == "string" else np.array([1, 0, 1, 1])
        )
        values = values.astype(dtypes.as_dtype(name))
        tensors |= {f"{name}/scalar": values[2:3].reshape(()), f"{name}/matrix": values.reshape(2, 2)}
        if layout != "tflite":
            tensors[f"{name}/empty"] = values[:0].reshape(3, 0)
    path = save(layout, tmp_path, tensors)
    assert_same(without_constants(read_all(path)), tensors)
    assert_same(without_constants(restore.load(path).result()), tensors)


@layouts()
def test_describes_itself(layout, tmp_path):
    with formats.open(save(layout, tmp_path, MODEL)) as checkpoint:
        assert checkpoint.format == LAYOUTS[layout].format
        assert checkpoint.tensors["cube"] == formats.TensorInfo(
            "cube", np.dtype("float32"), (7, 9, 11), 2772, LAYOUTS[layout].checksummed, "float32"
        )
        assert checkpoint.read("cube").flags.writeable
        with pytest.raises(formats.TensorNotFoundError, match="nearest: 'cube'"):
            checkpoint.read("cubes")


@layouts()
def test_slices_and_casts(layout, tmp_path, small_reads):
    path, cube = save(layout, tmp_path, MODEL), MODEL["cube"]
    for index in [np.s_[:], np.s_[2:5], np.s_[:, 3], np.s_[1::3, :4, 5:], np.s_[-1, -1, -1, ...], np.s_[4:4]]:
        with formats.open(path) as checkpoint:
            for verify in (True, False):
                assert exact(checkpoint.read("cube", index, verify=verify)) == exact(cube[index])
        narrow = restore.load(path, ["cube"], dtype="bfloat16", slices={"cube": index})["cube"].result()
        assert exact(narrow) == exact(cube[index].astype(dtypes.as_dtype("bfloat16")))


ODD_NAMES = [
    *["w", "w/Adagrad", "w%", "w/Adagrad/1", "/w", "w/", "a//b", ".", "..", "./a", "a/../b", "%2Fw%", "%"],
    *[
        "kernel:0",
        "a b",
        "a\\b",
        'a"b',
        "a\nb",
        "\x1b[2J",
        "名前",
        "😀",
        "x.npy",
        "x" * 3000,
        "a/" * 300 + "b",
    ],
    *['","crc32c":"', "vars/0", "file"],
]


@pytest.mark.parametrize("layout", WRITTEN)
def test_odd_names_survive(layout, tmp_path):
    tensors = {name: np.array([number]) for number, name in enumerate(ODD_NAMES)}
    assert_same(read_all(save(layout, tmp_path, tensors)), tensors)


@pytest.mark.parametrize("layout", WRITTEN)
@pytest.mark.parametrize("name", ["", "\0a", "a\0b", "\udcff", "__metadata__"])
def test_a_name_is_kept_or_refused_before_writing(layout, name, tmp_path):
    tensors = {name: np.arange(3)}
    try:
        path = save(layout, tmp_path, tensors)
    except formats.UnsupportedError as error:
        assert repr(name) in str(error)
        assert not list(tmp_path.iterdir())
    else:
        assert_same(read_all(path), tensors)


@pytest.mark.parametrize("layout", WRITTEN)
def test_what_we_write_is_aligned_for_mapping(layout, tmp_path):
    tensors = {
        f"{name}{size}": np.ones(size, name) for size in (1, 3, 70) for name in ("f8", "i1", "f2", "c8")
    }
    with formats.open(save(layout, tmp_path, tensors)) as checkpoint:
        for name, array in tensors.items():
            [piece] = checkpoint.index.pieces(checkpoint.index.row(name))
            assert piece.decoder is None and piece.offset % array.itemsize == 0, name


@pytest.mark.parametrize("layout", WRITTEN)
def test_no_tensors(layout, tmp_path):
    assert read_all(save(layout, tmp_path, {})) == {}


@pytest.mark.parametrize("layout", WRITTEN)
def test_strided_and_swapped_arrays_are_written_by_value(layout, tmp_path):
    cube = MODEL["cube"]
    path = save(layout, tmp_path, {"a": cube.T, "b": cube[::2, 1], "c": cube.astype(">f4")})
    assert_same(read_all(path), {"a": cube.T, "b": cube[::2, 1], "c": cube})


@layouts(name for name in LAYOUTS if LAYOUTS[name].checksummed and "defl" not in name)
def test_a_flipped_bit_is_caught_unless_told_otherwise(layout, tmp_path):
    value = np.frombuffer(b"ABBA" * 100_000, np.float32)
    path = save(layout, tmp_path, {"a": np.zeros(100_000, np.float32), "w": value})
    samples.flip(next(each for each in tmp_path.iterdir() if b"ABBAABBA" in each.read_bytes()), b"ABBAABBA")
    with pytest.raises(formats.CorruptCheckpointError, match="checksum mismatch"):
        read_all(path)
    with pytest.raises(formats.CorruptCheckpointError, match="checksum mismatch"):
        restore.load(path)["w"].result()
    assert np.count_nonzero(restore.load(path, verify=False)["w"].result() != value) == 1


@layouts()
def test_a_cut_file_is_refused(layout, tmp_path):
    path = save(layout, tmp_path, MODEL)
    for file in tmp_path.iterdir():
        data = file.read_bytes()
        for size in {0, 3, 9, len(data) // 3, len(data) * 2 // 3} - set(range(len(data), 10)):
            file.write_bytes(data[:size])
            with pytest.raises(formats.CheckpointError):
                read_all(path)
        file.write_bytes(data)


@layouts()
def test_a_storage_fault_is_not_taken_for_damage(layout, tmp_path, monkeypatch):
    path = save(layout, tmp_path, MODEL)
    read_some, calls = local._read_some, []

    def failing(*arguments):
        calls.append(None)
        if len(calls) > allowed:
            raise OSError(5, "Input/output error")
        return read_some(*arguments)

    monkeypatch.setattr(local, "_read_some", failing)
    for allowed in range(200):  # noqa: B007
        calls.clear()
        with contextlib.suppress(formats.StorageError):
            assert_same(without_constants(read_all(path)), MODEL)
            return
    pytest.fail("it never finished")


def mutate(data, seed):
    chance, changed = random.Random(seed), bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 4])):
        position = chance.randrange(len(changed))
        bit = changed[position] ^ 1 << chance.randrange(8)
        changed[position] = chance.choice([bit, bit, 0, 0xFF, chance.randrange(256)])
    return changed


def read_mutants(path, tensors, seeds, progress):
    """Any error must be ours, and a tensor that passes its checksum must have the saved bytes."""
    files = {file: file.read_bytes() for file in sorted(path.parent.iterdir())}
    for seed in seeds:
        progress[0] = seed
        file = list(files)[seed % len(files)]
        file.write_bytes(mutate(files[file], seed))
        try:
            with formats.open(path) as checkpoint:
                for name, info in checkpoint.tensors.items():
                    array = checkpoint.read(name)
                    assert not info.checksummed or exact(array)[2] == exact(tensors[name])[2], (seed, name)
        except formats.CheckpointError:
            progress[1] += 1
        file.write_bytes(files[file])


@layouts()
def test_mutated_files(layout, tmp_path, count=150):
    tensors = MODEL | {"cube": MODEL["cube"][:2, :2]}
    path = save(layout, tmp_path, tensors)
    context = multiprocessing.get_context("spawn")
    progress = context.RawArray("q", 2)  # the present seed, and how many files were refused
    if LAYOUTS[layout].format not in ("hdf5", "keras"):
        read_mutants(path, tensors, range(count), progress)
    else:
        files, first, casualties = {file: file.read_bytes() for file in tmp_path.iterdir()}, 0, []
        while first < count:
            child = context.Process(target=read_mutants, args=(path, tensors, range(first, count), progress))
            child.start()
            child.join(60)
            child.kill()
            child.join()
            # The HDF5 library may crash or hang. An exception, which exits with 1, is our fault.
            assert child.exitcode <= 0, f"seed {progress[0]}"
            casualties += [progress[0]] if child.exitcode else []
            first = progress[0] + 1
            for file, data in files.items():
                file.write_bytes(data)
        assert len(casualties) <= count // 50, casualties
    assert progress[1] > 0
