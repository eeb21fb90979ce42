import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import formats
import restore
from formats.codecs.bundle import entries, sorted_table
from formats.codecs.bundle.names import piece_key
from formats.storage import open_file
from formats.storage.local import LOCAL_READ_SIZES, LocalFile
from tests.arrays import assert_all_identical, assert_identical, indexes, random_array
from tests.formats import tensorflow_files as written
from tests.formats.handmade import Bundle, flip_bit
from tests.formats.samples import read_all


def load_all(path):
    return restore.load(path).result()


both_readers = pytest.mark.parametrize("read", [read_all, load_all])


@both_readers
def test_every_dtype_as_tensorflow_wrote_it(read):
    assert_all_identical(read(written.DIRECTORY / "dtypes"), written.every_dtype())


def test_info_keeps_the_stored_type_beside_the_dtype():
    with formats.open(written.DIRECTORY / "dtypes") as checkpoint:
        info = checkpoint.tensors["qint8"]
        assert (checkpoint.format, checkpoint.path) == ("bundle", str(written.DIRECTORY / "dtypes" / "model"))
    assert (info.dtype, info.shape, info.nbytes, info.checksummed) == (np.int8, (2, 3), 6, True)
    assert info.stored_type == "qint8"
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.shape = ()


@both_readers
def test_an_index_of_several_blocks(read, tmp_path):
    formats.write(tmp_path / "model", written.many_blocks())
    for directory in (written.DIRECTORY / "blocks", tmp_path):
        assert len(sorted_table.list_blocks(open_file(str(directory / "model.index")))) > 1
        assert_all_identical(read(directory), written.many_blocks())


@both_readers
@pytest.mark.parametrize(("case", "name"), [("partitioned", "w"), ("no-grid", "w" + written.SUFFIX)])
def test_pieces_are_assembled_and_hidden(read, case, name):
    arrays = read(written.DIRECTORY / case)
    assert set(arrays) - {"_CHECKPOINTABLE_OBJECT_GRAPH"} == {name}
    assert_identical(arrays[name], written.matrix())


def test_variants_are_listed_and_skipped():
    with formats.open(written.DIRECTORY / "variant") as checkpoint:
        [name] = [name for name, info in checkpoint.tensors.items() if info.stored_type == "variant"]
        assert checkpoint.tensors[name].dtype == object
        assert all(isinstance(each, bytes) for each in checkpoint.read_stored(name).flat)
        with pytest.raises(formats.UnsupportedError, match="variant"):
            checkpoint.read(name)
        assert set(load_all(checkpoint.path)) == set(checkpoint.tensors) - {name}
        with pytest.raises(formats.UnsupportedError, match="variant"):
            restore.load(checkpoint.path, names=[name])


@both_readers
def test_big_endian(read, tmp_path):
    arrays = {
        name: random_array(name, (5, 2)) for name in ("float32", "int64", "bfloat16", "complex64", "uint8")
    }
    bundle = Bundle(tmp_path / "model", endianness=1)
    for name, array in arrays.items():
        words = array.view(f"u{array.itemsize // 2 if name == 'complex64' else array.itemsize}")
        bundle.add(name.encode(), array, words.byteswap().tobytes())
    assert_all_identical(read(bundle.write()), arrays)


def test_piece_keys():
    assert piece_key("w", [(0, 70), (0, -1)]).hex(" ") == "00 77 00 01 01 02 80 c0 46 80 7f"
    assert (
        piece_key("\0\udcff", [(8192, 2_000_000)]).hex(" ")
        == "00 00 ff ff 00 00 01 01 01 e0 20 00 f0 1e 84 80"
    )


@st.composite
def partitions(draw, box):
    axes = [axis for axis, (_, length) in enumerate(box) if length > 1]
    if not axes or draw(st.integers(0, 2)) == 0:
        return [box]
    axis = draw(st.sampled_from(axes))
    start, length = box[axis]
    cut = draw(st.integers(1, length - 1))
    halves = [[*box[:axis], half, *box[axis + 1 :]] for half in ((start, cut), (start + cut, length - cut))]
    return draw(partitions(halves[0])) + draw(partitions(halves[1]))


@given(st.data(), st.lists(st.integers(1, 6), min_size=1, max_size=3).map(tuple), st.booleans())
def test_any_slice_of_any_partition_in_any_chunks(tmp_path_factory, data, shape, verify):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    bundle = Bundle(tmp_path_factory.mktemp("pieces") / "model")
    bundle.add_pieces("w", array, data.draw(partitions([(0, size) for size in shape])))
    prefix, index = bundle.write(), data.draw(indexes(shape))
    sizes = {name: data.draw(st.integers(1, 64)) for name in ("chunk_bytes", "split_bytes", "gap_bytes")}
    with pytest.MonkeyPatch.context() as patch, formats.open(prefix) as checkpoint:
        patch.setattr(LocalFile, "read_sizes", LOCAL_READ_SIZES._replace(**sizes))
        assert_identical(checkpoint.read("w", index, verify=verify), array[index])
        cast = restore.load(prefix, dtype="float64", slices={"w": index}, verify=verify)
        assert_identical(cast["w"].result(), array[index].astype(np.float64))


def test_gaps_matter_only_inside_the_request(tmp_path):
    array, bundle = np.arange(8), Bundle(tmp_path / "model")
    bundle.add_pieces("gap", array, [[(0, 3)], [(5, 3)]])
    # The overlap is as large as the gap, so counting elements would miss both.
    bundle.add_pieces("overlap", array, [[(0, 4)], [(2, 4)]])
    with formats.open(bundle.write()) as checkpoint:
        assert_identical(checkpoint.read("gap", np.s_[5:]), array[5:])
        with pytest.raises(formats.CorruptCheckpointError, match="only 6 of the 8"):
            checkpoint.read("gap")
        with pytest.raises(formats.CorruptCheckpointError, match="overlap"):
            checkpoint.read("overlap")


def test_a_slice_is_verified_by_its_blocks_or_else_reads_only_its_own_bytes(tmp_path, monkeypatch):
    array = random_array("int32", (16, 40_000))
    formats.write(tmp_path / "model", {"w": array})
    flip_bit(tmp_path / "model", "w", -1)
    sizes, read_into = [], LocalFile.read_into
    with formats.open(tmp_path / "model") as checkpoint:
        with pytest.raises(formats.CorruptCheckpointError):
            checkpoint.read("w", np.s_[-1, -9:-2])
        monkeypatch.setattr(
            LocalFile, "read_into", lambda *args: (sizes.append(len(args[1])), read_into(*args))
        )
        for index in (np.s_[3:5], np.s_[:, 10:20], np.s_[::7, :100]):
            sizes.clear()
            assert_identical(checkpoint.read("w", index, verify=False), array[index])
            assert sum(sizes) == array[index].nbytes


@pytest.mark.parametrize(
    "index", [np.s_[5], np.s_[0, 0, 0], np.s_[::-1], [0, 1], np.s_[0.5:], True, (..., ...)]
)
def test_a_wrong_slice_names_the_tensor(index):
    with (
        formats.open(written.DIRECTORY / "dtypes") as checkpoint,
        pytest.raises(formats.MismatchError) as caught,
    ):
        checkpoint.read("int32", index)
    assert caught.value.tensor == "int32"


def test_values_are_stored_as_they_are_given(tmp_path):
    given = {
        "text": ["é", "a\0"],
        "big": np.arange(3, dtype=">i4"),
        "turned": np.arange(6).reshape(2, 3).T,
        "n": 3,
    }
    formats.write(tmp_path / "model", given)
    arrays = read_all(tmp_path / "model")
    assert {name: array.tolist() for name, array in arrays.items()} == {
        "text": ["é".encode(), b"a\0"],
        "big": [0, 1, 2],
        "turned": [[0, 3], [1, 4], [2, 5]],
        "n": 3,
    }
    assert all(array.flags.writeable for array in arrays.values())


def test_more_strings_than_one_run_holds(tmp_path):
    strings = random_array("string", (70_000,))
    formats.write(tmp_path / "model", {"s": strings})
    assert_identical(load_all(tmp_path / "model")["s"], strings)


@pytest.mark.parametrize(
    "tensors", [{"": 1}, {"\0w": 1}, {3: 1}, {"w": np.array([None])}, {"w": np.zeros(1, "M8[s]")}]
)
def test_what_a_bundle_cannot_hold_is_refused_before_any_write(tmp_path, tensors):
    with pytest.raises(formats.UnsupportedError):
        formats.write(tmp_path / "model", {"fine": 1} | tensors)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("case", ["dtypes", "blocks", "partitioned", "no-grid"])
def test_the_compiled_scanner_agrees_with_the_portable_one(case):
    scan_natively = entries.scan_natively or pytest.skip("built without a compiler")
    file = open_file(str(written.DIRECTORY / case / "model.index"))
    for _, handle in sorted_table.list_blocks(file):
        block, native_kinds, kinds = sorted_table.read_block(file, handle), {}, {}
        assert scan_natively(block, native_kinds, 1 << 30) == entries.scan_entries(block, kinds, 1 << 30)
        assert native_kinds == kinds


@pytest.mark.heavy
def test_a_tensor_over_4_gib(tmp_path):
    array = np.zeros((1 << 29) + 100, np.int64)  # untouched, so it takes no memory
    array[-1] = 7
    formats.write(tmp_path / "model", {"huge": array, "then": np.arange(3)})
    try:
        arrays = restore.load(tmp_path / "model", dtype={"huge": "int8"}).result()
        assert (arrays["huge"].shape, arrays["huge"][-1], np.count_nonzero(arrays["huge"])) == (
            array.shape,
            7,
            1,
        )
        assert arrays["then"].tolist() == [0, 1, 2]
    finally:
        (tmp_path / "model.data-00000-of-00001").unlink()
