import pickle
import random
import shutil
import tracemalloc

import numpy as np
import pytest

import formats
import restore
from formats.codecs.bundle import entries, sorted_table
from formats.storage import open_file
from tests.arrays import assert_all_identical, assert_identical
from tests.formats import tensorflow_files as written
from tests.formats.handmade import Bundle, entry, flip_bit
from tests.formats.samples import read_all

ARRAYS = {name: np.arange(100.0) + number for number, name in enumerate("abcd")}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 800\n"


@pytest.fixture
def prefix(tmp_path):
    formats.write(tmp_path / "model", ARRAYS, max_shard_bytes=1700)
    return tmp_path / "model"


@pytest.mark.parametrize("file", ["model.index", "model.data-00001-of-00002", "weights"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LFS_POINTER, "Git LFS"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (b"", "empty|has 0 bytes"),
        (pickle.dumps({"w": 1}), "pickle"),
    ],
)
def test_something_else_in_a_files_place(prefix, file, content, cause):
    (prefix.parent / file).write_bytes(content)
    with pytest.raises(formats.CheckpointError, match=cause) as caught:
        formats.open(prefix.parent / file)
    assert file in str(caught.value)


def test_missing_and_short_shards_are_all_known_at_open(prefix):
    first, second = sorted(prefix.parent.glob("*.data-*"))
    second.write_bytes(second.read_bytes()[:-1])
    with pytest.raises(
        formats.CorruptCheckpointError, match=r"00001-of-00002 is truncated.*1,631.*1,632.*'d'"
    ):
        formats.open(prefix)
    first.unlink()
    with pytest.raises(formats.CheckpointNotFoundError, match=r"(?s)00000-of-00002 is missing.*truncated"):
        formats.open(prefix)


def test_a_flipped_bit_names_tensor_shard_and_offset(prefix):
    flip_bit(prefix, "d")
    with formats.open(prefix) as checkpoint:
        with pytest.raises(
            formats.CorruptCheckpointError, match=r"00001-of-00002: tensor 'd'.*offset 832"
        ) as caught:
            checkpoint.read("d")
        assert_identical(checkpoint.read("c"), ARRAYS["c"])
        assert checkpoint.read("d", verify=False)[0] != ARRAYS["d"][0]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.tensor) == (type(caught.value), str(caught.value), "d")


def test_every_byte_of_a_string_tensor_is_checked(tmp_path):
    formats.write(tmp_path / "model", {"s": [b"ab", b"", b"c"]})
    assert (tmp_path / "model.data-00000-of-00001").read_bytes().hex() == "02000165148e11616263"
    for position in range(10):
        flip_bit(tmp_path / "model", "s", position)
        with pytest.raises(formats.CorruptCheckpointError):
            read_all(tmp_path / "model")
        flip_bit(tmp_path / "model", "s", position)


def test_index_and_data_from_different_saves(prefix, tmp_path):
    formats.write(
        tmp_path / "new" / "model", {name: each + 1 for name, each in ARRAYS.items()}, max_shard_bytes=1700
    )
    shutil.copy(tmp_path / "new" / "model.index", tmp_path)
    with pytest.raises(formats.CorruptCheckpointError, match="different saves"):
        restore.load(prefix).result()


@pytest.mark.parametrize(
    ("wrong", "error", "cause"),
    [
        (entry("float32", [1 << 40], size=4 << 40), formats.CorruptCheckpointError, "truncated"),
        (entry("float32", [3], size=8), formats.CorruptCheckpointError, "do not fit"),
        (entry("object", [1 << 40], size=8), formats.CorruptCheckpointError, "do not fit"),
        (entry("float32", [None]), formats.CorruptCheckpointError, "impossible"),
        (entry("float32", [0, 1 << 62, 1 << 62]), formats.CorruptCheckpointError, "impossible"),
        (entry("float32", [1], size=4, offset=-4), formats.CorruptCheckpointError, "offset -4"),
        (entry("float32", [1], size=4, offset=(1 << 63) - 1), formats.CorruptCheckpointError, "offset"),
        (entry("float32", [1], size=4, shard_id=1), formats.CorruptCheckpointError, "shard 1"),
        (entry("float32", [2], slices=[{"extent": [{}]}]), formats.CorruptCheckpointError, "lacks its piece"),
        (entry("float32", [1] * 33, size=4), formats.LimitError, "rank"),
    ],
)
def test_an_entry_that_cannot_be_true(tmp_path, wrong, error, cause):
    bundle = Bundle(tmp_path / "model")
    bundle.add(b"fine", np.arange(4))
    bundle.entries[b"w"] = wrong
    with pytest.raises(error, match=cause) as caught:
        formats.open(bundle.write())
    assert "'w'" in str(caught.value)


def test_a_type_of_a_later_tensorflow_fails_alone(tmp_path):
    bundle = Bundle(tmp_path / "model")
    bundle.add(b"fine", np.arange(4))
    bundle.entries[b"w"] = entry("int8", [2], size=2)
    bundle.entries[b"w"].dtype = 77
    tensors = restore.load(bundle.write())
    assert tensors["fine"].result().tolist() == [0, 1, 2, 3]
    with pytest.raises(formats.UnsupportedError, match="'w'.*TensorFlow type 77"):
        tensors["w"].result()


def test_a_later_format_version(tmp_path):
    with pytest.raises(formats.UnsupportedError, match="version"):
        formats.open(Bundle(tmp_path / "model", version={"min_consumer": 2}).write())


def test_keys_that_grow_by_sharing_are_bounded():
    block = b"\0\x7f\0" + b"k" * 127 + b"\x7f\0\0" * 100
    with pytest.raises(formats.LimitError):
        list(sorted_table.block_entries(block, key_budget=1000))


def mutate(data, chance):
    data, position = bytearray(data), chance.randrange(len(data) + 1)
    kind = chance.randrange(4)
    if kind == 0:
        del data[position:]
    elif kind == 1:
        data[position:position] = chance.randbytes(chance.randint(1, 4))
    else:
        data[position : position + 1] = b"\xff" * 9 if kind == 2 else chance.randbytes(1)
    return bytes(data)


def outcomes(path, mutations):
    """The arrays of each mutation that reads, with memory watched."""
    tracemalloc.start()
    try:
        for _ in mutations:
            try:
                yield read_all(path)
            except formats.CheckpointError:
                yield None
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", ["dtypes", "no-grid"])
def test_a_mutated_index_gives_the_right_answer_or_an_error(tmp_path, case):
    index = shutil.copytree(written.DIRECTORY / case, tmp_path / case) / "model.index"
    original, expected, chance = index.read_bytes(), read_all(index), random.Random(0)
    results = list(outcomes(index, (index.write_bytes(mutate(original, chance)) for _ in range(300))))
    assert None in results
    for arrays in filter(None, results):
        assert_all_identical(arrays, expected)


@pytest.mark.parametrize("case", ["dtypes", "partitioned"])
@pytest.mark.parametrize("compiled", [True, False])
def test_mutated_entries_behind_good_block_checksums_raise_only_our_errors(
    tmp_path, monkeypatch, case, compiled
):
    if not compiled:
        monkeypatch.setattr(entries, "scan_natively", None)
    index = shutil.copytree(written.DIRECTORY / case, tmp_path / case) / "model.index"
    file, chance = open_file(str(index)), random.Random(1)
    pairs = list(
        sorted_table.block_entries(sorted_table.read_block(file, sorted_table.list_blocks(file)[0][1]))
    )

    def mutations():
        for _ in range(250):
            changed, row = list(pairs), chance.randrange(len(pairs))
            changed[row] = pairs[row][0], mutate(pairs[row][1], chance)
            yield index.write_bytes(sorted_table.build_table(changed))

    assert sum(arrays is None for arrays in outcomes(index, mutations())) > 150


def test_the_compiled_scanner_declines_or_agrees_on_mutated_blocks():
    scan_natively = entries.scan_natively or pytest.skip("built without a compiler")
    file, chance = open_file(str(written.DIRECTORY / "dtypes" / "model.index")), random.Random(2)
    original, accepted = sorted_table.read_block(file, sorted_table.list_blocks(file)[0][1]), 0
    for block in (mutate(original, chance) for _ in range(2000)):
        if scanned := scan_natively(block, {}, 1 << 30):
            assert scanned == entries.scan_entries(block, {}, 1 << 30)
            accepted += 1
    assert 0 < accepted < 2000


def test_a_mutated_state_file_gives_the_right_answer_or_an_error(prefix):
    original = b'model_checkpoint_path: "model"\nall_model_checkpoint_paths: "model"\n'
    state, chance = prefix.parent / "checkpoint", random.Random(3)
    results = list(outcomes(prefix.parent, (state.write_bytes(mutate(original, chance)) for _ in range(400))))
    assert None in results
    for arrays in filter(None, results):
        assert_all_identical(arrays, ARRAYS)
