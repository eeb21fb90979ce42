"""Deltas: what they store, what they rebuild, and what is refused."""

import contextlib
import functools
import itertools
import json
import os
import shutil
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import formats
import restore
from formats.checksums import CRC32C
from formats.codecs.delta import bases, coding, comparing, manifest, patches, writer
from formats.errors import ChecksumError
from tests.formats.native.builds import in_the_extension

DTYPES = [np.float32, ml_dtypes.bfloat16, np.int8, np.complex128, np.int64]


def noise(shape, dtype=np.float32, seed=0):
    """Any bits, so NaNs with payloads and negative zeros among them."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8).view(dtype).reshape(shape)


def changed(array, where, seed=1):
    array = array.copy()
    array[where] = noise(array[where].shape, array.dtype, seed)
    return array


def bits(array):
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


def assert_holds(path, tensors):
    expected = {name: bits(array) for name, array in tensors.items()}
    assert {name: bits(array) for name, array in restore.load(path).result().items()} == expected
    with formats.open(path) as checkpoint:
        assert {name: bits(checkpoint.read(name)) for name in checkpoint.tensors} == expected


def encodings(path):
    with formats.open(path) as checkpoint:
        return {name: entry.encoding for name, entry in checkpoint.index.delta.entries.items()}


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.fixture
def pair(tmp_path):
    """A base, a delta over it, and the delta's tensors."""
    old = {"table": noise((3000, 32)), "head": noise((64, 64), seed=2)}
    new = old | {"table": changed(old["table"], [5, 2999])}
    base, delta = tmp_path / "v1/model.safetensors", tmp_path / "v2/model.delta"
    formats.write(base, old)
    formats.write(delta, new, base=base)
    return base, delta, new


def test_each_tensor_is_stored_in_the_least_way(tmp_path):
    names = ["same", "rows", "elements", "all", "grown", "shrunk", "reshaped", "retyped", "dropped"]
    old = {name: noise((1000, 64), seed=seed) for seed, name in enumerate(names)}
    old["words"] = old["more words"] = np.array([b"%d" % each for each in range(999)], object)
    new = {
        "same": old["same"],
        "rows": changed(old["rows"], [0, 500]),
        "elements": changed(old["elements"], (slice(None), 3)),
        "all": noise((1000, 64), seed=99),
        "grown": np.concatenate([changed(old["grown"], [7]), noise((3, 64))]),
        "shrunk": old["shrunk"][:10],
        "reshaped": old["reshaped"].reshape(64, 1000),
        "retyped": old["retyped"].view(np.int32),
        "added": np.float32(3)[...],
        "words": old["words"],
        "more words": np.append(old["words"], [b"new"]).astype(object),
    }
    formats.write(tmp_path / "base", old)
    formats.write(tmp_path / "new.delta", new, base=tmp_path / "base", metadata={"step": "2"})
    assert_holds(tmp_path / "new.delta", new)
    assert encodings(tmp_path / "new.delta") == {
        **dict.fromkeys(["same", "shrunk", "reshaped", "words"], "unchanged"),
        **dict.fromkeys(["rows", "grown"], "rows"),
        **dict.fromkeys(["elements", "more words"], "elements"),
        **dict.fromkeys(["all", "retyped", "added"], "whole"),
    }
    assert (tmp_path / "new.delta").stat().st_size < 2 * 256_000 + 10_000
    with formats.open(tmp_path / "new.delta") as checkpoint:
        assert (checkpoint.format, checkpoint.index.metadata) == ("delta", {"step": "2"})


@pytest.mark.parametrize(("dtype", "by_rows", "most"), [("float32", True, 0.012), ("bfloat16", False, 0.025)])
def test_one_percent_of_changes_takes_little_more_than_that(tmp_path, dtype, by_rows, most):
    old = noise((20_000, 128), dtype)
    flat = old if by_rows else old.reshape(-1)
    new = changed(flat, np.random.default_rng(0).choice(len(flat), len(flat) // 100)).reshape(old.shape)
    formats.write(tmp_path / "base", {"w": old})
    formats.write(tmp_path / "new.delta", {"w": new}, base=tmp_path / "base")
    assert (tmp_path / "new.delta").stat().st_size < most * old.nbytes
    assert_holds(tmp_path / "new.delta", {"w": new})


def mutate(array, how, random):
    seed = int(random.integers(1 << 30))
    if how == "new":
        shape = tuple(random.integers(0, 40, random.integers(0, 4)).tolist())
        return noise(shape, DTYPES[random.integers(len(DTYPES))], seed)
    if not array.ndim or not array.size or how == "same":
        return array
    if how == "rows":
        return changed(array, random.integers(0, len(array), 2), seed)
    if how == "elements":
        return changed(array.reshape(-1), random.integers(0, array.size, 9), seed).reshape(array.shape)
    if how == "grow":
        return np.concatenate([array, noise((3, *array.shape[1:]), array.dtype, seed)])
    return array[: len(array) // 2] if how == "shrink" else array.reshape(array.shape[::-1])


CHANGES = st.sampled_from(
    ["same", "rows", "rows", "elements", "elements", "grow", "shrink", "reshape", "new", "drop"]
)


@pytest.fixture(params=["native", "plain C patches", "numpy"])
def each_reader(request, monkeypatch):
    for module in (patches, comparing, coding) if request.param == "numpy" else ():
        monkeypatch.setattr(module, "native", None)
    with contextlib.ExitStack() as stack:
        if request.param == "plain C patches":  # read as from a bucket, and decoded without vectors
            monkeypatch.setattr(patches, "natively", lambda file: None)
            stack.enter_context(in_the_extension("plain C"))
        yield


@pytest.mark.usefixtures("each_reader")
@settings(max_examples=25)
@given(st.integers(0, 1 << 30), st.lists(st.tuples(CHANGES, CHANGES, CHANGES), min_size=1, max_size=5))
def test_random_chains_rebuild_bit_for_bit(tmp_path_factory, seed, steps):
    directory, random = tmp_path_factory.mktemp("chain"), np.random.default_rng(seed)
    with pytest.MonkeyPatch.context() as patch:
        # Small segments and bands, so that small tensors have many.
        patch.setattr(patches, "SEGMENT_BYTES", 224)
        patch.setattr(comparing, "_LOCAL_BAND_BYTES", 2000)
        patch.setattr("os.fsync", lambda descriptor: None)
        tensors = {name: mutate(None, "new", random) for name in "abc"}
        formats.write(path := directory / "0", tensors)
        for number, step in enumerate(steps, 1):
            tensors = {
                name: mutate(tensors.get(name), how if name in tensors else "new", random)
                for name, how in zip("abc", step, strict=True)
                if how != "drop"
            }
            base, path = path, directory / f"{number}.delta"
            formats.write(path, tensors, base=base)
        assert_holds(path, tensors)
        with formats.open(path) as checkpoint:
            for name, array in tensors.items():  # any range, also one that cuts a row
                [piece] = checkpoint.index.pieces(checkpoint.index.row(name))
                start, end = sorted(random.integers(0, array.nbytes + 1, 2).tolist())
                piece.file.read_into(memoryview(part := bytearray(end - start)), piece.offset + start)
                assert part == array.tobytes()[start:end]


@pytest.mark.skipif(comparing.native is None, reason="needs the C extension")
@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_the_native_comparison_agrees_with_numpy(size, monkeypatch):
    pairs = []
    for count, step in itertools.product([0, 1, 7, 128, 129, 40_003], [1, 3, 997]):
        old = noise(count * size + 1, np.uint8)[1:]
        pairs.append((changed(old, np.s_[::step]), old))
    found = [comparing._mark_differences(new, old, size) for new, old in pairs]
    monkeypatch.setattr(comparing, "native", None)
    np.testing.assert_equal(found, [comparing._mark_differences(new, old, size) for new, old in pairs])


@pytest.mark.parametrize("share", [0.01, 0.017])
@pytest.mark.parametrize("update", ["of the weights", "of a float32 copy", "to a neighbour"])
def test_small_steps_in_bfloat16_take_little_more_than_a_byte(tmp_path, share, update):
    random = np.random.default_rng(0)
    exact, step = random.standard_normal((2, 500, 1024), np.float32)
    old = (exact := exact * 0.02).astype(ml_dtypes.bfloat16)
    if update == "to a neighbour":
        moves = (random.random(old.shape) < share) * np.sign(step).astype(np.int16)
        new = (old.view(np.int16) + moves).view(old.dtype)
    elif update == "of the weights":
        new = (old.astype(np.float32) + step * share * 9e-5).astype(old.dtype)
    else:
        new = (exact + step * share * 2.4e-5).astype(old.dtype)
    count = np.count_nonzero(new.view(np.int16) != old.view(np.int16))
    assert count / old.size == pytest.approx(share, rel=0.2)
    formats.write(tmp_path / "base", {"w": old})
    formats.write(tmp_path / "new.delta", {"w": new}, base=tmp_path / "base")
    assert (tmp_path / "new.delta").stat().st_size < 1.6 * count
    assert_holds(tmp_path / "new.delta", {"w": new})


@pytest.mark.usefixtures("each_reader")
@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32])
def test_the_widest_steps_and_gaps(tmp_path, dtype):
    limits, per_segment = np.iinfo(dtype), patches.SEGMENT_BYTES // np.dtype(dtype).itemsize
    values = [limits.min, limits.min + 1, -1, 0, 1, 2, limits.max]
    old, new = np.zeros((2, 3 * per_segment + 1), dtype)
    old[:4900:100], new[:4900:100] = zip(*itertools.product(values, values), strict=True)
    new[[2 * per_segment - 1, -1]] = limits.min
    formats.write(tmp_path / "base", {"w": old})
    formats.write(tmp_path / "new.delta", {"w": new}, base=tmp_path / "base")
    assert encodings(tmp_path / "new.delta") == {"w": "elements"}
    assert_holds(tmp_path / "new.delta", {"w": new})


@pytest.mark.skipif(coding.native is None, reason="needs the C extension")
@pytest.mark.parametrize("size", coding.CODED_SIZES)
def test_the_native_code_is_numpys(size, monkeypatch):
    cases = []
    for count, step in itertools.product([0, 1, 63, 64, 9_003], [1, 3, 997]):
        new = changed(old := noise(count * size + 1, np.uint8)[1:], np.s_[::step])
        cases.append((comparing._mark_differences(new, old, size)[0], new, old, size, 4096))
    found = [coding.code_changes(*case) for case in cases]
    monkeypatch.setattr(coding, "native", None)
    assert found == [coding.code_changes(*case) for case in cases]


@pytest.mark.skipif(coding.native is None, reason="needs the C extension")
@pytest.mark.hardware
@pytest.mark.parametrize("kernels", ["AVX-512", "AVX2", "plain C"])
def test_each_decoder_adds_the_steps_of_any_range(kernels, request):
    request.addfinalizer(functools.partial(coding.native.use_kernels, coding.native.kernels_in_use()))
    if not coding.native.use_kernels(kernels):
        pytest.skip("this CPU lacks them")
    random, count = np.random.default_rng(0), 20_000
    for size, share, most in itertools.product(coding.CODED_SIZES, [0.001, 0.3, 1], [1, 100, 1 << 31]):
        old = noise(count, f"u{size}")
        new = old + ((random.random(count) < share) * random.integers(-most, most, count)).astype(old.dtype)
        pair = new.view(np.uint8), old.view(np.uint8)
        [code] = coding.code_changes(comparing._mark_differences(*pair, size)[0], *pair, size, count)
        records, bounds = code + b"\xff" * coding.OVERREAD_BYTES, np.int64([0, len(code)])
        for start, end in ((0, count), (777, 9999)):
            out = old[start:end].copy()
            patches.apply_changes(out.data, patches.Changes(records, bounds, size, count, True, start * size))
            assert bits(out) == bits(new[start:end])


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_dense_band_among_sparse_ones(tmp_path, monkeypatch, is_replaced):
    """Its steps come from a second read of the base, which must find what the first did."""
    monkeypatch.setattr(comparing, "_LOCAL_BAND_BYTES", patches.SEGMENT_BYTES)
    old = noise((1000, 333))
    new = changed(changed(old, np.s_[190:400]), np.s_[:, ::50])
    np.save(base := tmp_path / "w.npy", old)
    [name], code_late = restore.load(base), comparing.Comparison._code_late

    def replacing(*arguments):
        np.save(base, new)
        return code_late(*arguments)

    if is_replaced:
        monkeypatch.setattr(comparing.Comparison, "_code_late", replacing)
        with pytest.raises(formats.StorageError, match="changed while"):
            formats.write(tmp_path / "new.delta", {name: new}, base=base)
    else:
        formats.write(tmp_path / "new.delta", {name: new}, base=base)
        assert encodings(tmp_path / "new.delta") == {name: "elements"}
        assert_holds(tmp_path / "new.delta", {name: new})


def stored_versions():
    """What tests/data/written/delta-v2/steps.delta holds, and its base."""
    old = {f"int{bits}": np.arange(120).astype(f"int{bits}") for bits in (8, 16, 32, 64)}
    new = {name: array.copy() for name, array in old.items()}
    for array in new.values():
        array[[0, 3, 50, 51, 119]] += np.array([1, -1, -100, 5, -1], array.dtype)
    return old, new


@pytest.mark.usefixtures("each_reader")
def test_stored_steps_open_and_no_flipped_bit_of_them_gives_wrong_values(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "data/written/delta-v2", tmp_path / "v")
    path, (_, new) = directory / "steps.delta", stored_versions()
    assert_holds(path, new)
    good = path.read_bytes()
    with formats.open(path) as checkpoint:
        entry = checkpoint.index.delta.entries["int16"]
    assert entry.is_coded
    with formats.open(path) as checkpoint, open(path, "r+b", buffering=0) as file:
        for at, bit in itertools.product(range(entry.offset, entry.offset + entry.stored_bytes), range(8)):
            os.pwrite(file.fileno(), bytes([good[at] ^ 1 << bit]), at)
            with contextlib.suppress(formats.CorruptCheckpointError):  # a bit of padding does no harm
                assert bits(checkpoint.read("int16", verify=False)) == bits(new["int16"])
            os.pwrite(file.fileno(), good[at : at + 1], at)


@pytest.mark.parametrize("step", [3, 1001], ids=["dense", "sparse"])
def test_a_tensor_of_many_bands_and_reads(tmp_path, step):
    formats.write(tmp_path / "0", {"w": (array := noise(4_500_001))})
    for number in (1, 2):
        array = changed(array, np.s_[number::step], number)
        formats.write(tmp_path / f"{number}.delta", {"w": array}, base=tmp_path / str(number - 1))
    assert encodings(tmp_path / "2.delta") == {"w": "elements"}
    assert_holds(tmp_path / "2.delta", {"w": array})


@pytest.mark.parametrize("suffix", ["", ".safetensors", ".npz", ".h5", ".compressed.npz", ".fortran.npy"])
def test_a_base_may_have_any_format(tmp_path, suffix):
    base, old = tmp_path / f"base{suffix}", noise((40_000, 33))
    if suffix == ".compressed.npz":
        np.savez_compressed(base, w=np.ones_like(old))
    elif suffix == ".fortran.npy":
        np.save(base, np.asfortranarray(old))
    else:
        formats.write(base, {"w": old})
    [(name, old)] = restore.load(base).result().items()
    for new in (old, changed(old, [0, 31_775, 39_999])):
        formats.write(tmp_path / "new.delta", {name: new}, base=base, overwrite=True)
        assert (tmp_path / "new.delta").stat().st_size < 1000
        assert_holds(tmp_path / "new.delta", {name: new})


def test_slices_casts_targets_and_mappings(pair):
    _, delta, new = pair
    with formats.open(delta.parent) as checkpoint:
        assert bits(checkpoint.read("table", np.s_[4:7, ::2])) == bits(new["table"][4:7, ::2])
    cast = restore.load(delta, dtype="bfloat16", overflow="ignore").result()
    assert bits(cast["table"]) == bits(restore.cast(new["table"], "bfloat16"))
    targets = {name: np.empty_like(array) for name, array in new.items()}
    for options in ({"into": targets}, {"mmap": True}):
        found = restore.load(delta, **options).result()
        assert all(bits(found[name]) == bits(new[name]) for name in new)


def test_a_chain_moves_as_a_whole_and_opens_through_links(pair, tmp_path):
    _, delta, new = pair
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/current").symlink_to(delta.parent)
    assert_holds(tmp_path / "elsewhere/current", new)
    formats.write(tmp_path / "elsewhere/current/next.delta", new, base=tmp_path / "v1")
    assert_holds(delta.with_name("next.delta"), new)
    for name in ("v1", "v2"):
        shutil.move(tmp_path / name, tmp_path / "elsewhere" / name)
    assert_holds(tmp_path / "elsewhere/v2/model.delta", new)


def test_a_missing_base_is_named(pair):
    base, delta, _ = pair
    base.unlink()
    with pytest.raises(formats.CheckpointNotFoundError, match=f"{delta}: its base cannot be opened: {base}"):
        restore.load(delta)


@pytest.mark.parametrize(
    ("tensors", "difference"),
    [
        ({"table": noise((3000, 32), seed=7)}, "another checksum"),
        ({"table": noise((3000, 31))}, r"now float32 of shape \(3000, 31\)"),
        ({"other": noise(3)}, "lacks this tensor"),
    ],
)
def test_a_replaced_base_is_named(pair, tensors, difference):
    base, delta, _ = pair
    base.unlink()
    formats.write(base, tensors)
    with pytest.raises(formats.CorruptCheckpointError, match=f"{base}' has been replaced.*{difference}"):
        formats.open(delta)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("new", [np.arange(999.0), changed(np.arange(999.0), [3])], ids=["same", "patched"])
def test_a_base_with_no_checksums_is_verified_too(tmp_path, new, verify):
    np.save(base := tmp_path / "w.npy", np.arange(999.0))
    [name] = restore.load(base)
    formats.write(tmp_path / "new.delta", {name: new}, base=base)
    np.save(base, -np.arange(999.0))
    with pytest.raises(ChecksumError, match=r"has been replaced: .*w\.npy"):
        restore.load(tmp_path / "new.delta", verify=verify).result()
    with formats.open(tmp_path / "new.delta") as checkpoint, pytest.raises(ChecksumError):
        checkpoint.read(name, 0, verify=verify)


def test_damage_to_a_base_fails_one_tensor_and_any_new_delta(pair):
    base, delta, new = pair
    flip(base, base.read_bytes().index(new["head"].tobytes()))
    tensors = restore.load(delta)
    assert bits(tensors["table"].result()) == bits(new["table"])
    assert str(base) in str(tensors["head"].exception())
    with pytest.raises(ChecksumError, match=f"{base}: tensor 'head'"):
        formats.write(delta.with_name("next.delta"), new, base=base)
    assert [each.name for each in delta.parent.iterdir()] == ["model.delta"]


def test_no_flipped_bit_and_no_cut_gives_wrong_values(pair):
    _, delta, _ = pair
    good = delta.read_bytes()
    for offset in range(0, len(good), 5):
        for damaged in (good[:offset], good[:offset] + bytes([good[offset] ^ 1]) + good[offset + 1 :]):
            delta.write_bytes(damaged)
            with pytest.raises(formats.CheckpointError), formats.open(delta) as checkpoint:
                checkpoint.read("table")


def rewrite_manifest(path, change):
    data = path.read_bytes()
    *_, offset, _ = manifest.HEADER.unpack(data[-manifest.HEADER.size :])
    document = json.loads(zlib.decompress(data[offset:]))
    change(document)
    packed = zlib.compress(json.dumps(document).encode())
    header = manifest.HEADER.pack(manifest.MAGIC, 2, CRC32C.update(packed, 0), offset, len(packed))
    path.write_bytes(data[:offset] + packed + header)


@pytest.mark.parametrize("field", range(len(manifest.DeltaEntry._fields)))
@pytest.mark.parametrize("value", [-1, 1 << 50, None, "x", [1 << 40]])
def test_a_wrong_manifest_is_an_error_of_ours(pair, field, value):
    _, delta, _ = pair
    rewrite_manifest(delta, lambda document: document["tensors"][0].__setitem__(field, value))
    with pytest.raises(formats.CheckpointError):
        restore.load(delta).result()


@pytest.mark.parametrize(
    ("name", "problem"),
    [("model.delta", "cycle"), ("../v2", "cycle"), ("/v1", "no relative"), ("s3://b/k", "no relative")],
)
def test_a_base_is_a_relative_path_and_no_cycle(pair, name, problem):
    _, delta, _ = pair
    rewrite_manifest(delta, lambda document: document.update(base=name))
    with pytest.raises(formats.CorruptCheckpointError, match=problem):
        formats.open(delta)


def test_a_later_version_is_refused(pair):
    _, delta, _ = pair
    delta.write_bytes(delta.read_bytes().replace(manifest.MAGIC + b"\2", manifest.MAGIC + b"\4", 1))
    with pytest.raises(formats.UnsupportedError, match="version 4"):
        formats.open(delta)


def test_a_chain_has_a_limit(tmp_path, monkeypatch):
    formats.write(tmp_path / "0", {"w": noise(99)})
    for number in (1, 2, 3):
        formats.write(tmp_path / f"{number}.delta", {"w": noise(99)}, base=tmp_path / str(number - 1))
    monkeypatch.setattr(bases, "MAX_DELTA_CHAIN", 2)
    monkeypatch.setattr(writer, "MAX_DELTA_CHAIN", 2)
    assert_holds(tmp_path / "2.delta", {"w": noise(99)})
    with pytest.raises(formats.LimitError, match=r"3\.delta: its chain has more than 2 deltas"):
        formats.open(tmp_path / "3.delta")
    with pytest.raises(formats.LimitError, match=r"x\.delta: its chain has more than 2 deltas"):
        formats.write(tmp_path / "x.delta", {"w": noise(99)}, base=tmp_path / "2.delta")


def test_saves_that_could_not_be_opened_are_refused(pair, tmp_path):
    base, delta, new = pair
    with pytest.raises(formats.UnsupportedError, match="needs a base"):
        formats.write(tmp_path / "x.delta", new, format="delta")
    with pytest.raises(formats.UnsupportedError, match=r"Name it NAME\.delta"):
        formats.write(tmp_path / "x.safetensors", new, base=base)
    with pytest.raises(formats.CheckpointExistsError, match="already exists"):
        formats.write(delta, new, base=base)
    formats.write(tmp_path / "x.delta", new, base=delta)
    with pytest.raises(formats.CheckpointExistsError, match="would replace a base"):
        formats.write(delta, new, base=tmp_path / "x.delta", overwrite=True)
    assert_holds(tmp_path / "x.delta", new)


def test_a_chain_in_a_bucket(any_bucket, pair):
    base, _, new = pair
    url = any_bucket.url
    with pytest.raises(formats.UnsupportedError, match="both in one bucket"):
        formats.write(f"{url}/v2/model.delta", new, base=base)
    tensors = new | {"large": noise((70_000, 33))}
    formats.write(f"{url}/v1/model", tensors)
    for number in (2, 3):
        tensors = tensors | {"large": changed(tensors["large"], np.s_[number::100], number)}
        formats.write(f"{url}/v{number}/model.delta", tensors, base=f"{url}/v{number - 1}")
    assert_holds(f"{url}/v3", tensors)


@pytest.mark.parametrize(
    ("link", "target", "next_target"),
    [("current", "v1", "v2"), ("latest.safetensors", "v1/model.safetensors", "v2/model.delta")],
)
def test_a_link_that_gave_the_base_may_move_on(pair, tmp_path, link, target, next_target):
    _, delta, new = pair
    (tmp_path / link).symlink_to(target)
    formats.write(delta, new, base=tmp_path / link, overwrite=True)
    (tmp_path / link).unlink()
    (tmp_path / link).symlink_to(next_target)
    assert_holds(delta, new)
    assert_holds(tmp_path / link, new)


def test_files_that_are_links_into_a_store_keep_their_names(pair, tmp_path):
    base, delta, new = pair
    (store := tmp_path / "store").mkdir()
    base.symlink_to(base.rename(store / "0"))
    formats.write(delta, new, base=base, overwrite=True)
    delta.symlink_to(delta.rename(store / "1"))
    (store / "0").rename(store / "2")
    base.unlink()
    base.symlink_to(store / "2")
    assert_holds(delta, new)


def test_the_longest_chain_opens_and_closes(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    formats.write(path := tmp_path / "0", {"w": (array := noise(200))})
    for number in range(1, bases.MAX_DELTA_CHAIN + 1):
        base, path, array = path, tmp_path / f"{number}.delta", changed(array, [number], number)
        formats.write(path, {"w": array}, base=base)
    assert_holds(path, {"w": array})
