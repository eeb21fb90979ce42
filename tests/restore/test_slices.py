"""Slices that are no single run of bytes, and bundles that are read in another layout than their own.

`scripts/sanitize` runs this file under the sanitizers too.
"""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest

import formats
import restore
from formats import storage
from formats.codecs.bundle import entries, sorted_table
from formats.errors import ChecksumError, StorageError
from formats.layout.boxes import as_slices, box_at, select
from formats.storage.local import LocalFile
from formats.writing import describe, parts
from restore.engine import native, row_units
from restore.engine.piece_units import PieceUnit
from restore.interface import Leaf, Options, Policy, match, open_catalogue, plan
from tests.arrays import assert_identical

RELEASED = Path(__file__).parents[1] / "data" / "released-bundle-blocks" / "v1" / "model"


def values(shape, dtype="f4"):
    return np.random.default_rng(len(shape)).integers(-120, 120, shape, np.int8).astype(dtype)


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def chunks(size, count):
    return [slice(size * n // count, size * (n + 1) // count) for n in range(count)]


def save_by_ranks(prefix, arrays, count, axis=0):
    def write(ticket, rank):
        cuts = [(*[slice(None)] * axis, chunks(x.shape[axis], count)[rank]) for x in arrays.values()]
        pairs = list(zip(arrays.values(), cuts, strict=True))
        infos = list(itertools.starmap(describe, arrays.items()))
        boxes = [select(array.shape, cut)[0] for array, cut in pairs]
        return parts.write_part(ticket, rank, infos, [array[cut] for array, cut in pairs], boxes)

    parts.save(str(prefix), count, lambda ticket: [write(ticket, rank) for rank in range(count)])


def random_index(rng, shape):
    def axis(size):
        first, last = sorted(rng.randrange(size) for _ in range(2))
        return rng.choice(
            [slice(None), first, slice(first, last + 1), slice(first, None, rng.choice([2, 3, 50]))]
        )

    return tuple(map(axis, shape))


@pytest.fixture
def reads(monkeypatch):
    """The sizes of all reads. Native workers leave a file that reads in its own way to Python."""
    sizes, read = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *args: sizes.append(len(args[1])) or read(*args))
    return sizes


@pytest.mark.skipif(native.workers is None, reason="the extension is not built")
@pytest.mark.parametrize("runner", ["native", "python"])
@pytest.mark.parametrize(
    ("shape", "stored", "cast", "axis"),
    [
        ((301, 3701), "f4", "bfloat16", None),
        ((3, 70_001), "f2", "f4", 1),
        ((9, 50, 1100), "i1", None, 2),
        ((41, 5, 7, 6, 11), "f4", "f2", 0),
        ((20_000, 3), "c16", None, None),
    ],
)
def test_any_slice_is_what_numpy_gives(tmp_path, monkeypatch, runner, shape, stored, cast, axis):
    """The Python runner takes a pattern's rows when a native read fails."""
    array, path, rng = values(shape, stored), tmp_path / "m", random.Random(0)
    formats.write(path, {"w": array}) if axis is None else save_by_ranks(path, {"w": array}, 3, axis)
    monkeypatch.delattr(PieceUnit, "_plan")
    if runner == "python":
        monkeypatch.setattr("restore.engine.files.natively", lambda file: None)
    else:
        monkeypatch.delattr(row_units.RowUnit, "run")
    for index in [np.s_[..., ::2], np.s_[..., 1:], *(random_index(rng, shape) for _ in range(14))]:
        dtype = rng.choice([cast, None])
        expected = restore.cast(array, dtype or stored)[(*index, ...) if ... not in index else index]
        into = {"w": np.ones(expected.shape, expected.dtype)} if rng.random() < 0.3 else None
        found = restore.load(path, dtype=dtype, slices={"w": index}, into=into, verify=rng.random() < 0.5)
        assert_identical(found["w"].result(), expected.copy())


@pytest.mark.parametrize(("stored", "cast"), [("i1", None), ("f2", None), ("f2", "f4"), ("f4", "bfloat16")])
@pytest.mark.parametrize("ranks", [1, 2])
def test_short_runs_fill_their_target_and_nothing_beside_it(tmp_path, stored, cast, ranks):
    rng = random.Random(2)
    shapes = [(rng.choice([3, 40, 700]), *rng.choices(range(2, 20), k=rng.randint(1, 3))) for _ in range(60)]
    arrays = {f"w{n}": values(shape, stored) for n, shape in enumerate([*shapes, (99_001, 7)])}
    save_by_ranks(tmp_path / "m", arrays, ranks, axis=1)
    slices = {name: (slice(None), *random_index(rng, x.shape[1:])) for name, x in arrays.items()}
    expected = {name: restore.cast(x, cast or stored)[slices[name]].copy() for name, x in arrays.items()}
    padded = {name: np.full(x.size + 16, 7, x.dtype) for name, x in expected.items()}
    into = {name: padded[name][:-16].reshape(x.shape) for name, x in expected.items()}
    restore.load(tmp_path / "m", dtype=cast, slices=slices, into=into).result()
    for name, array in expected.items():
        assert_identical(into[name], array)
        assert (padded[name][-16:] == 7).all()


@pytest.mark.parametrize("runner", ["native", "python"])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_slices_of_small_neighbours_share_a_read_and_fail_alone(tmp_path, monkeypatch, runner, dtype):
    rng = random.Random(1)
    arrays = {f"w{n}": values(rng.choice([(9, 31), (200, 150), (5, 6, 7), (40,)])) + n for n in range(60)}
    slices = {name: random_index(rng, array.shape) for name, array in arrays.items() if name != "w7"}
    formats.write(tmp_path / "m", arrays)
    flip_bit(tmp_path / "m.data-00000-of-00001", 0)
    if runner == "python":
        monkeypatch.setattr("restore.engine.files.natively", lambda file: None)
    found = dict(restore.load(tmp_path / "m", dtype=dtype, slices=slices))
    assert isinstance(found.pop("w0").exception(), ChecksumError)
    assert native.workers is None or len({each._promise for each in found.values()}) < 10
    for name, each in found.items():
        expected = restore.cast(arrays[name], dtype or "f4")[(*slices.get(name, ()), ...)]
        assert_identical(each.result(), expected.copy())


def test_columns_fail_for_damage_and_for_their_own_overflows_only(tmp_path):
    array = values((600, 600))
    array[5, 0] = 1e30
    formats.write(tmp_path / "m", {"w": array})

    def load(index):
        return restore.load(tmp_path / "m", dtype="f2", slices={"w": index}, overflow="error")["w"].result()

    assert_identical(load(np.s_[:, 1:9]), array[:, 1:9].astype("f2"))
    with pytest.raises(restore.CastError, match="1 finite"):
        load(np.s_[:, :9])
    flip_bit(tmp_path / "m.data-00000-of-00001", (300 * 600 + 4) * 4)
    with pytest.raises(ChecksumError):
        load(np.s_[:, 1:9])


@pytest.mark.parametrize(("saved", "loaded"), [(2, 3), (1, 2), (3, 2)])
def test_resharding_rows_reads_little_more_than_the_step(tmp_path, reads, saved, loaded):
    arrays = {"a": values((1000, 700)), "b": values((700, 201))}
    save_by_ranks(tmp_path / "m", arrays, saved)
    for rank in range(loaded):
        slices = {name: chunks(len(array), loaded)[rank] for name, array in arrays.items()}
        for name, found in restore.load(tmp_path / "m", slices=slices).result().items():
            assert_identical(found, arrays[name][slices[name]])
    assert 1 <= sum(reads) / sum(each.nbytes for each in arrays.values()) <= 1.25


def test_a_rank_finds_damage_in_its_own_rows_and_is_spared_that_of_others(tmp_path):
    array = values((900, 300))
    save_by_ranks(tmp_path / "m", {"w": array}, 2)
    flip_bit(tmp_path / "m.data-00000-of-00002", 440 * 300 * 4)
    first, second = (restore.load(tmp_path / "m", slices={"w": rows})["w"] for rows in chunks(900, 3)[:2])
    assert_identical(first.result(), array[:300])
    assert isinstance(second.exception(), ChecksumError)


def test_a_quarter_of_the_rows_of_our_safetensors(tmp_path, reads):
    array = values((1001, 333))
    formats.write(tmp_path / "m.safetensors", {"w": array})
    found = restore.load(tmp_path / "m.safetensors", slices={"w": np.s_[301:551]})["w"].result()
    assert_identical(found, array[301:551])
    assert found.nbytes <= sum(reads) <= 1.25 * found.nbytes


def test_the_released_blocks_vouch_for_a_slice(reads):
    found = restore.load(RELEASED, slices={"w": np.s_[70_000:70_010]})["w"].result()
    assert_identical(found, (np.arange(70_000, 70_010) % 7).astype("u1"))
    assert max(reads) <= 16 << 10


def test_blocks_that_a_renaming_tool_has_put_out_of_order_are_ignored(tmp_path):
    arrays = {"a": values((400, 100)), "b": values((400, 100)) + 1}
    formats.write(tmp_path / "m", arrays)
    file = LocalFile(str(tmp_path / "m.index"))
    assert entries.read_entries(file).header.block_checksums
    [(_, handle)] = sorted_table.list_blocks(file)
    listed = sorted_table.block_entries(sorted_table.read_block(file, handle))
    (tmp_path / "m.index").write_bytes(
        sorted_table.build_table((x.replace(b"a", b"c"), y) for x, y in listed)
    )
    assert_identical(restore.load(tmp_path / "m", slices={"c": np.s_[7]})["c"].result(), arrays["a"][7])


@pytest.mark.parametrize("starts", [[], [(0, 0), (900, 0)], [(900, 0), (0, 300), (0, 0), (100, 0)]])
def test_a_leaf_reads_its_boxes_and_nothing_between_them(tmp_path, reads, starts):
    array, boxes = values((1000, 600)), [box_at(start, (100, 300)) for start in starts]
    formats.write(tmp_path / "m", {"w": array})
    with open_catalogue(tmp_path / "m", Options()) as catalogue:
        read = plan(match(catalogue, [Leaf(["w"], boxes=boxes)], Policy()), Options())
    found = read.start()["w"].result()
    assert list(found) == boxes
    for box in boxes:
        assert_identical(found[box].copy(), array[as_slices(box)].copy())
    assert sum(reads) < (array.nbytes * 0.6 if boxes else 1000)


@pytest.mark.parametrize("place", ["tmp_path", "memory_bucket"])
def test_of_many_data_files_only_those_that_are_read_are_opened(request, monkeypatch, place):
    array, prefix, opened, try_open = (
        values((8, 3)),
        request.getfixturevalue(place) / "m",
        [],
        storage.try_open,
    )
    save_by_ranks(prefix, {"w": array}, 4)
    monkeypatch.setattr("formats.codecs.bundle.reader._MOST_OPENED_SHARDS", 3)
    monkeypatch.setattr(storage, "try_open", lambda path: opened.append(path) or try_open(path))
    with formats.open(prefix) as checkpoint:
        assert_identical(restore.load(checkpoint, slices={"w": np.s_[2:4]})["w"].result(), array[2:4])
        assert [path[-14:] for path in opened if ".data" in path] == ["00001-of-00004"]
        storage.delete(f"{prefix}.data-00003-of-00004")
        with pytest.raises(StorageError, match="replaced or deleted"):
            checkpoint.read("w")
    with pytest.raises(formats.CheckpointNotFoundError, match="00003-of-00004 is missing"):
        formats.open(prefix)
