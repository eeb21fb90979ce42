"""PyTorch files that PyTorch would not write: damaged, rezipped, vast, or made to do harm."""

import collections
import contextlib
import pickle
import pickletools
import random
import shutil
import sys
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import formats
import restore
from formats.codecs.pytorch import distributed, pickles, storages
from formats.layout.index import IndexBuilder, Piece
from formats.storage import local
from tests.formats.samples import assert_same, flip, read_all, write_zip
from tests.formats.test_conformance import mutate
from tests.formats.tool_files import DIRECTORY, expected, record

VALUES = np.arange(1000, 1600, dtype=np.float32)


def plain(value):
    """The opcodes that push a value."""
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def tensor(offset=0, shape=(2,), strides=(1,), key="0"):
    storage = b"(" + plain("storage") + b"ctorch\nFloatStorage\n" + plain(key) + plain("cpu") + b"K\0tQ"
    return (
        b"ctorch._utils\n_rebuild_tensor_v2\n("
        + storage
        + b"".join(map(plain, (offset, shape, strides)))
        + b"tR"
    )


def mapping(entries):
    return b"}(" + b"".join(plain(key) + value for key, value in entries.items()) + b"u"


@pytest.fixture
def save(tmp_path):
    def write(opcodes, values=VALUES, compression=zipfile.ZIP_STORED, **members):
        members |= {"data.pkl": b"\x80\2" + opcodes + b".", "data/0": values.tobytes(), "data/1": b"ABCDEFGH"}
        write_zip(tmp_path / "m", {f"archive/{name}": data for name, data in members.items()}, compression)
        return tmp_path / "m"

    return write


def members_of(name):
    with zipfile.ZipFile(DIRECTORY / name) as archive:
        return {each: archive.read(each) for each in archive.namelist()}


@given(
    axes=st.lists(st.tuples(st.integers(1, 5), st.integers(0, 30)), max_size=4),
    offset=st.integers(0, 100),
    order=st.sampled_from(["little", "big"]),
    compression=st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]),
)
def test_any_strided_view(axes, offset, order, compression, tmp_path_factory):
    shape, strides = (tuple(axis[part] for axis in axes) for part in (0, 1))
    wanted = np.lib.stride_tricks.as_strided(VALUES[offset:], shape, [4 * each for each in strides])
    members = {
        "a/data.pkl": tensor(offset, shape, strides) + b".",
        "a/byteorder": order,
        "a/data/0": VALUES.astype(VALUES.dtype.newbyteorder(order)).tobytes(),
    }
    write_zip(path := tmp_path_factory.mktemp("view") / "m", members, compression)
    last = (*[slice(-2, None)] * len(shape), ...)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storages, "_PIECE_BYTES", 32)
        assert_same(read_all(path), {"tensor": wanted})
        assert_same(restore.load(path, slices={"tensor": last}).result(), {"tensor": wanted[last]})


def test_a_whole_storage_is_a_plain_row_with_its_checksum(save):
    with formats.open(save(tensor(0, (20, 30), (30, 1)))) as checkpoint:
        assert not checkpoint.index.irregular and not checkpoint.index.guards
        assert checkpoint.index.checksums.tolist() == [zipfile.crc32(VALUES.tobytes())]


def test_damage_fails_every_view_of_its_storage_and_no_other_tensor(save):
    path = save(mapping({"start": tensor(), "end": tensor(598), "other": tensor(key="1")}))
    flip(path, VALUES[-1:].tobytes())
    tensors = restore.load(path)
    assert tensors["other"].result().tobytes() == b"ABCDEFGH"
    for name in ("start", "end"):
        with pytest.raises(formats.CorruptCheckpointError, match=f"'{name}'.*checksum mismatch"):
            tensors[name].result()
    assert restore.load(path, verify=False)["start"].result().tolist() == [1000, 1001]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(("step", "stride"), [(1000, 1), (1, 100)], ids=["rows", "columns"])
def test_many_views_cost_one_read(step, stride, compression, save, monkeypatch):
    flat = np.arange(100_000, dtype=np.float32)
    path = save(
        mapping({number: tensor(step * number, (1000,), (stride,)) for number in range(100)}),
        flat,
        compression,
    )
    read_into, sizes = local.LocalFile.read_into, []
    monkeypatch.setattr(
        local.LocalFile, "read_into", lambda *given: sizes.append(len(given[1])) or read_into(*given)
    )
    found = np.stack(list(restore.load(path).result().values()))
    assert np.array_equal(found if stride == 1 else found.T, flat.reshape(-1, max(step, stride)))
    assert sum(sizes) < 1.3 * path.stat().st_size
    assert not any(reference() for reference in storages._kept)


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_view_never_has_bytes_that_changed_after_the_check(is_kept, save, monkeypatch):
    monkeypatch.setattr(storages, "_MOST_KEPT_BYTES", 1 << 20 if is_kept else 0)
    with formats.open(path := save(mapping({"a": tensor(), "b": tensor(598)}))) as checkpoint:
        assert checkpoint.read("a").tolist() == [1000, 1001]
        flip(path, VALUES[-1:].tobytes())
        with contextlib.nullcontext() if is_kept else pytest.raises(formats.CorruptCheckpointError):
            assert checkpoint.read("b").tolist() == [1598, 1599]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays_are_tensors(protocol, save):
    cube = np.arange(24.0).reshape(2, 3, 4)
    arrays = {"c": cube, "f": np.asfortranarray(cube), "k": cube.transpose(1, 2, 0), "none": np.zeros((0, 2))}
    arrays |= {"flag": np.array(True), "half": cube.astype(ml_dtypes.bfloat16), "big": cube.astype(">i2")}
    others = {"labels": np.array(["a"]), "loss": np.float64(1), "nested": np.array([cube, None], object)}
    path = save(pickle.dumps(arrays | others, protocol)[2:-1])
    assert_same(restore.load(path).result(), arrays | {"big": cube.astype("i2"), "nested.4.0": cube})


def save_weights_in_odd_places(directory):
    import torch
    import torch.distributed.checkpoint as dcp

    weight = torch.nn.Parameter(torch.ones(1))
    weight.scale = torch.tensor([2.0])
    torch.save(
        {"w": weight, "raw": torch.tensor([3], dtype=torch.uint8).untyped_storage()}, f"{directory}/a.pt"
    )
    layer, shift = torch.nn.Linear(1, 1, bias=False), torch.tensor([4.0])
    torch.nn.init.ones_(layer.weight)
    layer.forward = lambda x: x @ layer.weight + shift
    torch.jit.trace(layer, torch.ones(1), check_trace=False).save(f"{directory}/b.pt")
    dcp.save(
        {"w": torch.ones(1), "mean": np.float32([5]), "step": 1}, checkpoint_id=f"{directory}/c", no_dist=True
    )


def test_weights_in_odd_places_are_listed(oracle, tmp_path):
    oracle(save_weights_in_odd_places, str(tmp_path))
    found = [
        {key: each.item() for key, each in read_all(tmp_path / name).items()}
        for name in ("a.pt", "b.pt", "c")
    ]
    assert found == [{"w": 1, "raw": 3, "w.scale": 2}, {"weight": 1, "CONSTANTS.c0": 4}, {"w": 1, "mean": 5}]


def test_a_rezipped_file(tmp_path):
    write_zip(tmp_path / "m", members_of("zip.pt"), zipfile.ZIP_DEFLATED)
    assert {name: record(each) for name, each in read_all(tmp_path / "m").items()} == expected("zip.pt")


def test_keys_of_any_kind_stay_apart(save):
    keys = [7, "7", None, 2.5, True, (1, 2), "a.b", "a"]
    entries = {key: tensor(number) for number, key in enumerate(keys)} | {"a": mapping({"b": tensor(7)})}
    found = {name: each[0] - 1000 for name, each in read_all(save(mapping(entries))).items()}
    assert found == {"7": 0, "7#2": 1, "None": 2, "2.5": 3, "True": 4, "5": 5, "a.b": 6, "a.b#2": 7}


def test_a_shared_container_has_each_name_and_a_cycle_ends(save):
    shared = b"]q\1(" + tensor() + b"h\1e"
    assert list(read_all(save(mapping({"a": shared, "b": b"h\1"})))) == ["a.0", "b.0"]


def test_python_2s_ordered_dict(save):
    opcodes = b"ccollections\nOrderedDict\n]](U\1w" + tensor() + b"ea\x85R"
    assert list(read_all(save(opcodes))) == ["w"]


@pytest.mark.parametrize(
    "call",
    [
        b"cos\nmkdir\nVmade\n\x85R",
        b"(Vmade\nios\nmkdir\n",
        b"(cos\nmkdir\nVmade\no",
        b"Vos\nVmkdir\n\x93Vmade\n\x85R",
        b"cbuiltins\nopen\nVmade\nVw\n\x86\x81",
        b"cthis\ns\n)}\x92}b",
        b"\x82\x01)R",
    ],
)
def test_no_name_is_imported_or_called(call, save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert list(read_all(save(mapping({"payload": call, "w": tensor()})))) == ["w"]
    assert not (tmp_path / "made").exists() and "this" not in sys.modules


def doubled(opcodes, times):
    return opcodes + b"2\x86" * times


@pytest.mark.parametrize(
    "harmless",
    [
        b"Nr\xff\xff\xff\x7f",  # a memo index of 2 ** 31
        doubled(b"N", 150),  # 2 ** 150 leaves
        b"}" + doubled(b"N", 150) + b"Ns",  # as a key, which would never finish hashing
        b"}N" + b"\x85" * 20_000 + b"Ns",  # and one whose hash would overflow the stack
        b"\x8f(" + doubled(b"N", 150) + b"\x90",
    ],
    ids=["memo", "shared", "shared key", "deep key", "set"],
)
def test_bombs_beside_a_tensor_cost_nothing(harmless, save):
    path = save(mapping({"bomb": harmless, "w": tensor()}))
    tracemalloc.start()
    try:
        assert list(read_all(path)) == ["w"]
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("opcodes", "error", "cause"),
    [
        (tensor() + b"\x85" * 20_000, formats.LimitError, "nests more than 200"),
        (doubled(tensor(), 100), formats.LimitError, "too many names"),
        (tensor(0, (1 << 40,), (0,)), formats.LimitError, "declares 4.0 TiB"),
        (tensor(0, (1,) * 40, (1,) * 40), formats.LimitError, "rank"),
        (tensor(599), formats.CorruptCheckpointError, "ends at byte 2,404 of a storage that has 2,400"),
        (tensor(5, (2,), (-1,)), formats.CorruptCheckpointError, "impossible"),
        (tensor(0, (2, 2), (1,)), formats.CorruptCheckpointError, "strides"),
        (tensor(key="9"), formats.CorruptCheckpointError, "storage '9' is missing"),
        (b"\x96" + (1 << 40).to_bytes(8, "little"), formats.CorruptCheckpointError, "ends early"),
        (b"\x8e" + (1 << 40).to_bytes(8, "little"), formats.CorruptCheckpointError, "ends early"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_at_open(opcodes, error, cause, save):
    with pytest.raises(error, match=cause):
        formats.open(save(opcodes))


@pytest.mark.parametrize("limit", ["MAX_PICKLE_BYTES", "MAX_PICKLE_OPCODES"])
def test_a_pickle_past_a_limit(limit, save, monkeypatch):
    monkeypatch.setattr(pickles, limit, 1000)
    with pytest.raises(formats.LimitError, match="its pickle"):
        formats.open(save(b"N0" * 501 + tensor()))


def test_a_pickle_that_inflates_vastly(save):
    with pytest.raises(formats.LimitError, match="would inflate to 4.0 MiB"):
        formats.open(save(b"}" * (4 << 20), compression=zipfile.ZIP_DEFLATED))


def test_a_legacy_pickle_longer_than_the_first_read(monkeypatch):
    monkeypatch.setattr(pickles, "_FIRST_READ_BYTES", 3)
    found = read_all(DIRECTORY / "legacy.pt")
    assert {name: record(each) for name, each in found.items()} == expected("legacy.pt")


def scramble(data, seed):
    """Change bytes, or drop, repeat, swap and insert whole opcodes, which gets further into the reader."""
    chance = random.Random(seed)
    if chance.random() < 0.3:
        return mutate(data, seed)
    starts = [position for _, _, position in pickletools.genops(data)]
    parts = [data[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    spare = [*map(plain, [None, -1, 0, 1 << 70, 1.5, "", (), [], {}, (1 << 62,)]), b"2", b"0", b"\x85", b"b"]
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randrange(len(parts))
        other = chance.choice(chance.choice([parts, spare]))
        parts[at] = chance.choice([b"", other, other, parts[at] + other, parts[at] + b"0" + other])
    return b"".join(parts)


def read_what_can_be(path):
    """The outcome. Any error must be one of ours."""
    try:
        with formats.open(path) as checkpoint:
            for name in checkpoint.tensors:
                with contextlib.suppress(formats.CheckpointError):
                    checkpoint.read(name)
    except formats.CheckpointError:
        return "refused"
    return "opened"


@pytest.mark.parametrize("name", ["zip.pt", "training.ckpt", "odd.pt", "module.pt", "distributed/.metadata"])
def test_fuzzed_pickles(name, tmp_path, seeds=range(120)):
    outcomes = collections.Counter()
    if is_zip := not name.endswith(".metadata"):
        path, members = tmp_path / "m", members_of(name)
        [key] = [each for each in members if each.endswith("data.pkl")]
    else:
        path = shutil.copytree(DIRECTORY / "distributed", tmp_path / "d") / ".metadata"
    for seed in seeds:
        if is_zip:  # with a right checksum, which would otherwise catch every change
            write_zip(path, members | {key: scramble(members[key], seed)})
        else:
            path.write_bytes(scramble((DIRECTORY / name).read_bytes(), seed))
        outcomes[read_what_can_be(path)] += 1
    assert set(outcomes) == {"opened", "refused"}


@pytest.mark.parametrize("name", ["legacy.pt", "tar.pth", "zip.pt", "lists.onnx", "inline.onnx", "odd.onnx"])
def test_fuzzed_files(name, tmp_path, seeds=range(60)):
    outcomes = set()
    for seed in seeds:
        (tmp_path / "m").write_bytes(mutate((DIRECTORY / name).read_bytes(), seed))
        outcomes.add(read_what_can_be(tmp_path / "m"))
    assert outcomes == {"opened", "refused"}


def test_a_distributed_checkpoint_that_lacks_a_rank_or_has_a_flipped_bit(tmp_path):
    directory = shutil.copytree(DIRECTORY / "distributed", tmp_path / "d")
    flip(directory / "__3_0.distcp", np.float32([25, 26, 27]).tobytes())
    tensors = restore.load(directory / ".metadata")
    assert tensors["model.columns"].result().shape == (5, 7)
    with pytest.raises(
        formats.CorruptCheckpointError, match=r"__3_0.distcp.*'model.grid'.*checksum mismatch"
    ):
        tensors["model.grid"].result()
    (directory / "__2_0.distcp").unlink()
    with pytest.raises(formats.CheckpointNotFoundError, match=r"__2_0.distcp is missing"):
        formats.open(directory / ".metadata")


def test_no_flip_in_a_distributed_checkpoints_file_names_gives_anothers_bytes(tmp_path):
    path = shutil.copytree(DIRECTORY / "distributed", tmp_path / "d") / ".metadata"
    path.write_bytes(path.read_bytes().replace(b"__1_0.distcp", b"__0_0.distcp"))
    with pytest.raises(formats.CorruptCheckpointError, match="overlap"):
        formats.open(path)


def test_a_rank_that_saved_no_metadata_is_missed(tmp_path):
    directory = shutil.copytree(DIRECTORY / "distributed", tmp_path / "d")
    for rank in range(3):
        shutil.copy(directory / ".metadata", directory / f"__{rank}.metadata")
    with pytest.raises(formats.CheckpointNotFoundError, match=r"__3.metadata is missing"):
        formats.open(directory / "__0.metadata")


@pytest.mark.parametrize(("starts", "cause"), [((0,), "only 2 of its 3"), ((0, 1), "overlap")])
def test_chunks_must_tile_their_tensor(starts, cause, save):
    with contextlib.closing(local.LocalFile(str(save(tensor())))) as file:
        chunks = [distributed._Chunk((start,), (2,), None) for start in starts]
        pieces = [[Piece(file, 0, 8, (2,), start=(start,))] for start in starts]
        with pytest.raises(formats.CorruptCheckpointError, match=cause):
            distributed._add_tensor(
                IndexBuilder("", ""), file, distributed._Tensor("w", "float32", (3,), chunks), pieces
            )


def test_an_exported_program_is_named_for_what_it_is(tmp_path):
    write_zip(tmp_path / "m.pt2", {"m/archive_format": b"pt2", "m/data/weights/weight_0": bytes(4)})
    with pytest.raises(formats.UnsupportedError, match="torch.export.load"):
        formats.open(tmp_path / "m.pt2")
