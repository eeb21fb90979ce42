import errno
import fcntl
import io
import pkgutil
import subprocess
import sys
import textwrap
import warnings

import h5py
import ml_dtypes
import numpy as np
import pytest

import formats
import restore
from formats.codecs.hdf5 import datasets, library, writer
from formats.storage import local
from tests.formats import samples
from tests.formats.samples import assert_same, convert, read_all

CUBE = np.arange(20 * 6 * 5, dtype=np.float32).reshape(20, 6, 5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.h5"


def run_python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def test_h5py_reads_ours(path):
    tensors = {
        "w": CUBE,
        "w/Adagrad": CUBE + 1,
        "on": np.array(True),
        "words": np.array([b"a", b"bc"], object),
    }
    formats.write(path, tensors | {"narrow": np.ones(2, ml_dtypes.bfloat16)})
    with h5py.File(path) as root:
        assert_same({name: root["w%" if name == "w" else name][...] for name in tensors}, tensors)
        assert root["w%"].attrs["savedmodel.v1.name"] == b"w"
        assert (root["narrow"].dtype, root["narrow"].attrs["dtype"]) == ("V2", "bfloat16")


def test_edits_by_h5py(path):
    formats.write(path, {"w": CUBE, "w/a": CUBE, "b": CUBE})
    with h5py.File(path, "r+") as root:
        root["b"][0] = 7
        root.move("w%", "moved")
    with formats.open(path) as checkpoint:
        assert list(checkpoint.tensors) == ["b", "moved", "w/a"]
        assert checkpoint.read("moved").tolist() == CUBE.tolist()
        with pytest.raises(formats.CorruptCheckpointError, match="'b'.*another tool.*stale.*verify=False"):
            checkpoint.read("b")
        assert (checkpoint.read("b", 0, verify=False) == 7).all()


def test_our_checksum_outlives_repacking(path, tmp_path):
    formats.write(tmp_path / "ours.h5", {"w": CUBE})
    with h5py.File(tmp_path / "ours.h5") as ours, h5py.File(path, "w") as root:
        for name, values in {"same": CUBE, "changed": CUBE + 1}.items():
            root.create_dataset(name, data=values, dtype=">f4", compression="lzf").attrs.update(
                ours["w"].attrs
            )
    tensors = restore.load(path)
    assert tensors["same"].result().tolist() == CUBE.tolist()
    assert "stale" in str(tensors["changed"].exception())


def test_contiguous_datasets_are_plain_bytes_even_after_a_user_block(path):
    with h5py.File(path, "w", userblock_size=2048, libver="latest") as root:
        root["w"], root["flags"], root["complex"] = CUBE, CUBE > 3, CUBE * 1j
    with formats.open(path) as checkpoint:
        assert not checkpoint.index.irregular
    assert_same(read_all(path), {"w": CUBE, "flags": CUBE > 3, "complex": CUBE * 1j})


def test_layouts_and_types_that_need_the_library(path):
    with h5py.File(path, "w") as root:
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        root.create_dataset("compact", data=CUBE, dcpl=compact)
        root.create_dataset("unwritten", (2,), "f4", fillvalue=3)
        root.create_dataset("partly", (4,), "i4", chunks=(2,), fletcher32=True)[3] = 1
        shifted = h5py.h5t.STD_I32LE.copy()
        shifted.set_precision(12)
        shifted.set_offset(4)
        h5py.Dataset(h5py.h5d.create(root.id, b"shifted", shifted, h5py.h5s.create_simple((2,))))[:] = [-5, 9]
        root["text"], root["fixed"], root["nothing"] = "é", np.array([b"a", b"bc"]), h5py.Empty("f4")
        root["unmarked"] = np.ones(2, ml_dtypes.bfloat16).view("V2")
        root["named_type"] = np.dtype("f4")
    found = {name: array.tolist() for name, array in restore.load(path).result().items()}
    assert found == {
        "compact": CUBE.tolist(),
        "unwritten": [3, 3],
        "partly": [0, 0, 0, 1],
        "shifted": [-5, 9],
        "text": "é".encode(),
        "fixed": [b"a", b"bc"],
        "unmarked": [1, 1],
    }


@pytest.mark.parametrize("chunks", [(3, 6, 5), (20, 1, 1), (1, 4, 2)])
def test_chunks_are_read_in_bands(chunks, path, monkeypatch):
    monkeypatch.setattr(datasets, "_BAND_BYTES", 400)
    monkeypatch.setattr(datasets, "_MOST_BAND_BYTES", 1000)

    def call_here(file, function, *arguments, **options):
        with h5py.File(file.path) as root:
            return pkgutil.resolve_name(function)(root, file, *arguments)

    monkeypatch.setattr(library, "call", call_here)
    samples.write_hdf5(path, {"w": CUBE}, chunks=chunks, compression="gzip")
    for index in (np.s_[:], np.s_[5:17, 2:, ::2]):
        assert restore.load(path, slices={"w": index})["w"].result().tolist() == CUBE[index].tolist()


def test_a_dataset_that_is_no_tensor_fails_alone(path):
    with h5py.File(path, "w") as root:
        root["w"], root["records"] = CUBE, np.zeros(2, "i4,f4")
        root.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
        root.create_dataset("filtered", (2,), "f4", compression=32001, allow_unknown_filter=True)
    tensors = restore.load(path)
    assert tensors["w"].result().tolist() == CUBE.tolist()
    for name, cause in {"records": "compound", "ragged": "ragged", "filtered": "filter 32001"}.items():
        with pytest.raises(formats.UnsupportedError, match=cause):
            tensors[name].result()


def test_links_inside_the_file_are_further_names(path):
    with h5py.File(path, "w") as root:
        root["a/w"] = CUBE
        root["tied"], root["soft"], root["b"] = root["a/w"], h5py.SoftLink("/a/w"), root["a"]
    assert_same(restore.load(path).result(), dict.fromkeys(["a/w", "b/w", "soft", "tied"], CUBE))


def external_link(root, other):
    root["z/out"], root["a"] = h5py.ExternalLink(other, "/"), h5py.SoftLink("/z/out/w")


def external_storage(root, other):
    root.create_dataset("w", (4,), "u1", external=[(other, 0, 4)])


def virtual_dataset(root, other):
    layout = h5py.VirtualLayout(CUBE.shape, CUBE.dtype)
    layout[:] = h5py.VirtualSource(other, "w", CUBE.shape)
    root.create_virtual_dataset("w", layout)


def growing_virtual_dataset(root, other):
    layout = h5py.VirtualLayout(CUBE.shape, CUBE.dtype, maxshape=(None, 6, 5))
    source = h5py.VirtualSource(other, "w", CUBE.shape, maxshape=(None, 6, 5))
    layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
    root.create_virtual_dataset("w", layout)


def dangling_links(root, other):
    root["a"], root["b"] = h5py.SoftLink("/gone/w"), h5py.SoftLink("good/w/below")


@pytest.mark.parametrize(
    ("build", "causes"),
    [
        (external_link, {"z/out": "'z/out' is an external link", "a": "'a' leads to an external link"}),
        (external_storage, {"w": "'w'.*external storage"}),
        (virtual_dataset, {"w": "'w'.*virtual dataset"}),
        (growing_virtual_dataset, {"w": "'w'.*virtual dataset"}),
        (dangling_links, {"a": "leads nowhere", "b": "leads nowhere"}),
    ],
)
def test_what_is_not_in_the_file_fails_alone(build, causes, path, tmp_path):
    samples.write_hdf5(tmp_path / "other.h5", {"w": CUBE})
    with h5py.File(path, "w") as root:
        root["good/w"], root["good/soft"] = CUBE, h5py.SoftLink(".//w")
        build(root, str(tmp_path / "other.h5"))
    tensors = restore.load(path)
    assert set(tensors) == {"good/w", "good/soft", *causes}
    assert tensors["good/w"].result().tolist() == tensors["good/soft"].result().tolist() == CUBE.tolist()
    for name, cause in causes.items():
        with pytest.raises(formats.UnsupportedError, match=cause):
            tensors[name].result()


def hard_cycle(root, other):
    root["a/b/up"] = root.create_group("a")


def soft_cycle(root, other):
    root["a"], root["b"] = h5py.SoftLink("/b"), h5py.SoftLink("/a")


def soft_link_to_the_root(root, other):
    root["a/up"] = h5py.SoftLink("/")


def doubling_groups(root, other):
    for _ in range(60):
        root["b"] = root.create_group("a")
        root = root["a"]


def deep_groups(root, other):
    root["a/" * 300 + "w"] = 1


def vast_and_unwritten(root, other):
    root.create_dataset("w", (1 << 40,), "f4", chunks=(1024,))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (hard_cycle, "'a/b/up'.*cycle"),
        (soft_cycle, "cycle"),
        (soft_link_to_the_root, "'a/up'.*cycle"),
        (doubling_groups, "too many names"),
        (deep_groups, "more than 200 deep"),
        (vast_and_unwritten, "declares 4.0 TiB but stores 0 B"),
    ],
)
def test_refused_at_open(build, cause, path, tmp_path):
    samples.write_hdf5(tmp_path / "other.h5", {"w": CUBE})
    with h5py.File(path, "w") as root:
        build(root, str(tmp_path / "other.h5"))
    with pytest.raises(formats.CheckpointError, match=cause):
        formats.open(path)


def test_a_mount_that_cannot_truncate(path, monkeypatch):
    class Mount(io.FileIO):
        def truncate(self, size=None):
            raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(writer, "_Target", type("Target", (writer._Target, Mount), {}))
    formats.write(path, {"w": CUBE, "words": np.array([b"a"], object)})
    assert_same(read_all(path), {"w": CUBE, "words": np.array([b"a"], object)})


def test_overlapping_datasets(path):
    samples.write_hdf5(path, {"a": CUBE, "b": CUBE})
    with h5py.File(path) as root:
        first, second = (root[name].id.get_offset() for name in "ab")
    path.write_bytes(
        path.read_bytes().replace(second.to_bytes(8, "little"), (first + 4).to_bytes(8, "little"))
    )
    with pytest.raises(formats.CorruptCheckpointError, match="'b' overlap those of 'a'"):
        formats.open(path)


def test_no_file_lock_is_needed(path, monkeypatch):
    monkeypatch.setenv("HDF5_USE_FILE_LOCKING", "TRUE")
    samples.write_hdf5(path, {"w": CUBE}, compression="gzip")
    with path.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert_same(read_all(path), {"w": CUBE})


def test_metadata_is_fetched_in_blocks_from_remote_storage(path, monkeypatch):
    samples.write_keras(path, {f"layers/{number}/vars/0": np.ones(4) for number in range(200)})
    read_some, reads = local._read_some, []
    monkeypatch.setattr(local.LocalFile, "read_sizes", local.LOCAL_READ_SIZES._replace(remote=True))
    monkeypatch.setattr(local, "_read_some", lambda *arguments: reads.append(1) or read_some(*arguments))
    with formats.open(path) as checkpoint:
        assert len(checkpoint.tensors) == 200
    assert len(reads) <= 10


def test_fork_and_exit_while_the_library_is_reading(path):
    noise = np.random.default_rng(0).integers(0, 9, 1 << 20)
    samples.write_hdf5(path, {f"w{number}": noise for number in range(4)}, compression=1)
    code = """
        import os, sys, restore
        tensors = restore.load(sys.argv[1])
        tensors["w0"].result()
        if not (child := os.fork()):
            print(tensors["w3"].result().sum(), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        restore.load(sys.argv[1])["w0"].result()
    """
    result = run_python(code, path)
    assert (result.returncode, result.stdout) == (0, f"{noise.sum()}\n"), result.stderr


def test_a_file_on_which_the_library_never_ends_is_damaged(path, monkeypatch):
    with h5py.File(path, "w") as file:
        file.attrs["backend"] = "tensorflow"
        file["w"] = np.ones(2)
        file["w"].attrs["dtype"] = "float32"
        file.create_dataset("s", data=["ab", "cd"], dtype=h5py.string_dtype())
    data = bytearray(whole := path.read_bytes())
    data[data.index(b"GCOL") + 24] ^= 8
    path.write_bytes(data)
    with monkeypatch.context() as patch, pytest.raises(formats.CorruptCheckpointError, match="not finish"):
        patch.setattr(library, "_PATIENCE_SECONDS", 0.2)
        read_all(path)
    path.write_bytes(whole)
    assert read_all(path)["s"].tolist() == [b"ab", b"cd"]


def test_a_helper_that_was_killed_is_replaced(path):
    samples.write_hdf5(path, {"w": CUBE}, compression=1)
    with formats.open(path) as checkpoint:
        library._helpers[0].process.kill()
        assert_same({"w": checkpoint.read("w")}, {"w": CUBE})


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("failures", [1, 1000])
def test_a_storage_fault_anywhere_is_an_error_and_leaves_nothing_behind(path, libver, failures):
    with h5py.File(path, "w", libver=libver) as file:
        for number in range(60):
            file[f"group/{number}"] = np.zeros(300)
            file["group/0"].attrs[f"note {number}"] = np.zeros(30)
        file.create_dataset("packed", data=np.arange(9000), chunks=(100,), compression=1)
    code = """
        import gc, itertools, sys, formats
        from formats.storage import local
        read_some = local._read_some

        def failing(*arguments):
            if first <= next(calls) < first + int(sys.argv[2]):
                raise OSError(5, "Input/output error")
            return read_some(*arguments)

        local._read_some = failing
        for first in itertools.count():
            calls = itertools.count()
            try:
                with formats.open(sys.argv[1]) as checkpoint:
                    found = len(checkpoint.tensors), checkpoint.read("packed").tolist() == [*range(9000)]
                    break
            except formats.StorageError:
                pass
        gc.collect()
        print(*found, first > 20, next(calls) == first, len(local._open_descriptors))
    """
    result = run_python(code, path, failures)
    assert (result.returncode, result.stdout) == (0, "61 True True True 0\n"), result.stderr


def test_a_failed_write_is_an_error_and_leaves_the_old_file(path):
    formats.write(path, {"w": CUBE})
    code = """
        import resource, sys, numpy, formats, formats.codecs.hdf5.writer
        for limit in (0, 3000, 100_000, 430_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, 1 << 30))
            try:
                formats.write(sys.argv[1], {f"{n}/w": numpy.ones(500) for n in range(100)}, overwrite=True)
            except formats.StorageError as error:
                print(error.message)
    """
    result = run_python(code, path)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "cannot save: File too large.\n" * 4)
    assert_same(read_all(path), {"w": CUBE})


def build_keras_model(package):
    keras = __import__(package)
    layers = keras.layers
    inner = keras.Sequential(
        [layers.Dense(3, dtype="bfloat16" if package == "keras" else None), layers.ReLU()]
    )
    stack = [layers.Embedding(9, 4), layers.LSTM(2), layers.Dropout(0.1), layers.BatchNormalization(), inner]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *stack])


def weights_of(model):
    return {str(number): np.asarray(weight) for number, weight in enumerate(model.get_weights())}


def save_with_keras(package, directory):
    model = build_keras_model(package)
    model.save_weights(f"{directory}/m.weights.h5")
    if package == "keras":
        model.save(f"{directory}/m.keras")
        model.save(f"{directory}/unzipped", zipped=False)
        model.save_weights(f"{directory}/sharded.weights.json", max_shard_size=2e-7)
    return weights_of(model)


def load_with_keras(package, path):
    model = build_keras_model(package)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.load_weights(str(path))
    return weights_of(model)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_keras_loads_weights_that_went_through_other_formats(package, oracle, tmp_path):
    expected = oracle(save_with_keras, package, tmp_path)
    for name in ("bundle", "m.safetensors", "m.npz", "m.hdf5"):
        convert(tmp_path / "m.weights.h5", tmp_path / name)
        convert(tmp_path / name, back := tmp_path / f"{name}.back.weights.h5")
        assert_same(oracle(load_with_keras, package, back), expected)
    if package == "keras":
        assert len(list(tmp_path.glob("sharded_*"))) > 1
        for name in ("m.keras", "unzipped", "sharded.weights.json"):
            assert_same(restore.load(tmp_path / name).result(), read_all(tmp_path / "m.weights.h5"))


@pytest.mark.parametrize("text", [b"seven", b"a%2F%2Fb\0", b"float8_e5m2"])
def test_a_flip_in_our_attributes_is_noticed(text, path):
    formats.write(path, {"a//b": np.ones(2, ml_dtypes.float8_e5m2)}, metadata={"step": "seven"})
    data = bytearray(path.read_bytes())
    data[data.index(text.rstrip(b"\0"), data.index(b"savedmodel.v1.name") * text.startswith(b"a%"))] ^= 1
    path.write_bytes(data)
    with pytest.raises(formats.CorruptCheckpointError):
        read_all(path)
