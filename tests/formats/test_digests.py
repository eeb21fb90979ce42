"""A SHA256SUMS vouches for any format: by hashing on the first load, and by recorded blocks after that."""

import asyncio
import hashlib
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import formats
import restore
from formats.errors import ChecksumError
from formats.layout import digests
from formats.storage import records
from formats.storage.local import LocalFile
from tests.formats import tool_files
from tests.formats.samples import assert_same, read_all
from tests.savedmodel.cli.running import run

TENSORS = {
    name: np.random.default_rng(number).random(count, np.float32)
    for number, (name, count) in enumerate({"a": 1000, "b": 700_000, "c": 3, "d": 0, "e": 5000}.items())
}
RECORD = Path(__file__).parent.parent / "data" / "released-blocks" / "v1"


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def write_sums(directory):
    files = sorted(x for x in directory.rglob("*") if x.is_file() and x.name != "SHA256SUMS")
    (directory / "SHA256SUMS").write_text(
        "".join(f"{sha256(x)}  {x.relative_to(directory)}\n" for x in files)
    )


def flip(path, where):
    data = bytearray(path.read_bytes())
    data[data.index(where) if isinstance(where, bytes) else where] ^= 1
    path.write_bytes(data)


def flip_tensor(path, name):
    flip(path, TENSORS[name].tobytes()[-12:])


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory := tmp_path_factory.mktemp("user")))
    return directory


@pytest.fixture
def model(tmp_path):
    (tmp_path / "m").mkdir()
    safetensors.numpy.save_file(TENSORS, path := tmp_path / "m" / "model.safetensors")
    write_sums(path.parent)
    return path


@pytest.fixture
def hashed(monkeypatch):
    """The sizes that passes have hashed."""
    sizes, hash_next = [], digests.VouchedFile._hash_next
    monkeypatch.setattr(
        digests.VouchedFile, "_hash_next", lambda x, y: (sizes.append(len(y)), hash_next(x, y))
    )
    return sizes


def test_the_first_load_reads_each_byte_once_and_later_ones_hash_nothing(model, hashed, monkeypatch):
    read, read_into = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *x: (read.append(len(x[1])), read_into(*x)))
    assert_same(restore.load(model).result(), TENSORS)
    assert sum(hashed) == model.stat().st_size > sum(read) - 20_000
    hashed.clear()
    assert_same(restore.load(model).result(), TENSORS)
    assert_same(read_all(model), TENSORS)
    assert not hashed
    with formats.open(model) as checkpoint:
        assert checkpoint.vouched_by == [str(model.parent / "SHA256SUMS")]
        assert all(info.checksummed for info in checkpoint.tensors.values())


LOADS = {
    "plain": lambda path: restore.load(path)["b"].result(),
    "cast": lambda path: restore.load(path, dtype="float64")["b"].result(),
    "mapped": lambda path: restore.load(path, mmap=True)["b"].result(),
    "into": lambda path: restore.load(path, ["b"], into={"b": np.empty_like(TENSORS["b"])})["b"].result(),
    "stream": lambda path: dict(restore.stream(path, read_ahead=0))["b"],
    "read": lambda path: read_all(path)["b"],
    "slice": lambda path: restore.load(path, slices={"b": np.s_[-9:]})["b"].result(),
    "strided": lambda path: restore.load(path, slices={"b": np.s_[1::2]})["b"].result()[-1:],
}


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_each_way_to_load_is_checked(model, load, is_recorded, user_cache):
    found = load(model)
    np.testing.assert_array_equal(found, TENSORS["b"][-len(found) :])
    del found
    if not is_recorded:
        shutil.rmtree(user_cache / "savedmodel")
    flip_tensor(model, "b")
    with pytest.raises(ChecksumError, match="SHA256SUMS"):
        load(model)
    assert (restore.load(model, verify=False)["b"].result() != TENSORS["b"]).sum() == 1


def test_tensors_fail_together_at_first_and_alone_once_recorded(model):
    good = model.read_bytes()
    flip(model, TENSORS["a"].tobytes()[:12])  # which a look at the file's first bytes meets too
    assert all(future.exception() for future in restore.load(model).values())
    damaged = model.read_bytes()
    model.write_bytes(good)
    restore.load(model).result()
    model.write_bytes(damaged)
    assert [name for name, future in restore.load(model).items() if future.exception()] == ["a"]
    with formats.open(model) as checkpoint:
        assert checkpoint.read("a", verify=False)[0] != TENSORS["a"][0]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_header_that_still_parses_is_caught(model, is_recorded):
    if is_recorded:
        read_all(model)
    model.write_bytes(model.read_bytes().replace(b"F32", b"I32", 1))
    with pytest.raises(ChecksumError):
        restore.load(model, ["d"]).result()


def test_a_header_is_checked_as_it_was_read(model):
    good = model.read_bytes()
    model.write_bytes(good.replace(b"F32", b"I32", 1))
    with formats.open(model) as checkpoint:
        model.write_bytes(good)
        with pytest.raises(ChecksumError):
            checkpoint.read("a")


def test_a_shard_index_is_checked(tmp_path):
    formats.write(tmp_path / "m", TENSORS, format="huggingface", max_shard_bytes=10_000)
    write_sums(tmp_path / "m")
    assert_same(restore.load(tmp_path / "m").result(), TENSORS)
    flip(tmp_path / "m" / "model.safetensors.index.json", b"total_size")
    with pytest.raises(ChecksumError, match="index.json"):
        formats.open(tmp_path / "m")


@pytest.mark.parametrize("name", ["zip.pt", "external.onnx", "m.npz", "m.h5", "m", "m.delta"])
def test_other_formats_are_checked_to_their_last_byte(name, tmp_path, user_cache):
    if name == "m.delta":
        safetensors.numpy.save_file(TENSORS, tmp_path / "base.safetensors")
        formats.write(tmp_path / name, TENSORS | {"c": np.ones(3, "f4")}, base=tmp_path / "base.safetensors")
    elif name.startswith("m"):
        formats.write(
            tmp_path / name, TENSORS | {"text": np.array([b"x"], object)} if name == "m" else TENSORS
        )
    for each in tool_files.DIRECTORY.glob(f"{name}*") if name[0] != "m" else ():
        shutil.copy(each, tmp_path)
    expected, files = read_all(tmp_path / name), list(tmp_path.iterdir())
    write_sums(tmp_path)
    for _ in range(2):
        assert_same(restore.load(tmp_path / name).result(), expected)
    for file in files:
        shutil.rmtree(user_cache / "savedmodel", ignore_errors=True)
        flip(file, -1)
        with pytest.raises(formats.CorruptCheckpointError):
            restore.load(tmp_path / name).result()
        flip(file, -1)


@pytest.mark.parametrize("name", ["saved_model.pb", "assets/words.txt", "variables/variables.index"])
def test_a_saved_models_files_are_checked(name, tmp_path):
    import savedmodel

    class Model(savedmodel.Module):
        def __init__(self):
            self.w = savedmodel.Variable(np.ones(3, "f4"))

    savedmodel.save(Model(), tmp_path / "m")
    (tmp_path / "m" / "assets").mkdir(exist_ok=True)
    (tmp_path / "m" / "assets" / "words.txt").write_text("one\n")
    write_sums(tmp_path / "m")
    savedmodel.load(tmp_path / "m").close()
    flip(tmp_path / "m" / name, 2)
    for load in (savedmodel.load, lambda path: asyncio.run(savedmodel.load_async(path))):
        with pytest.raises(formats.CorruptCheckpointError, match=Path(name).name):
            load(tmp_path / "m")


@pytest.mark.parametrize(
    "spell",
    [
        lambda digest, name: f"{digest} *./{name}\r\n".encode(),
        lambda digest, name: f"# weights\n\n{digest.upper()}  {name}".encode("utf-8-sig"),
        lambda digest, name: f"MD5 ({name}) = {digest[:32]}\nSHA256 ({name}) = {digest}\n".encode(),
        lambda digest, name: f"SHA2-256({name})= {digest}\r".encode(),
        lambda digest, name: f"{digest} {name.replace('/', chr(92))} \r\n".encode("utf-16"),
        lambda digest, name: f"{'0' * 64}  SHA256SUMS\n{'1' * 64}  gone\nnotes\n{digest}\t{name}\n".encode(),
    ],
)
def test_each_spelling_vouches(model, spell):
    (model.parent / "SHA256SUMS").unlink()
    (model.parent.parent / "SHA256SUMS").write_bytes(spell(sha256(model), f"m/{model.name}"))
    assert_same(read_all(model.parent), TENSORS)
    flip_tensor(model, "e")
    with pytest.raises(ChecksumError):
        read_all(model.parent)


@pytest.mark.parametrize("options", [[], ["--tag"], ["-z"], ["--tag", "-z"]])
def test_names_that_sha256sum_escapes(model, options):
    odd = model.rename(model.with_name("a\\b\n c.safetensors"))
    sums = subprocess.check_output(["sha256sum", *options, "SHA256SUMS", odd.name], cwd=odd.parent)
    (odd.parent / "SHA256SUMS").write_bytes(sums)
    assert_same(read_all(odd), TENSORS)
    flip_tensor(odd, "e")
    with pytest.raises(ChecksumError):
        read_all(odd)


@pytest.mark.parametrize("folder", ["m", "./m", "{parent}/m", "/build/m"])
def test_a_list_that_was_made_from_elsewhere_vouches(model, folder, memory_bucket):
    sums = model.parent / "SHA256SUMS"
    folder = folder.format(parent=model.parents[1].name)
    sums.write_text(f"{sha256(model)}  {folder}/{model.name}\n")
    assert_same(read_all(model), TENSORS)
    flip_tensor(model, "e")
    for path in (model.parent, memory_bucket.upload(model.parent, f"{model.parents[1].name}/m")):
        with pytest.raises(ChecksumError):
            read_all(path)
    formats.write(model, {"new": 1}, overwrite=True)
    assert not sums.exists()


@pytest.mark.parametrize("folder", ["m", "fp16", "old/m", "/build/fp16"])
def test_a_line_of_another_folder_is_not_taken_for_its_namesake(model, folder):
    if folder == "m":
        (model.parent / "m").mkdir()
    (model.parent / "SHA256SUMS").write_text(f"{'0' * 64}  {folder}/{model.name}\n")
    assert_same(read_all(model), TENSORS)


def test_a_list_above_a_linked_folder_vouches(model, tmp_path):
    (model.parent / "SHA256SUMS").unlink()
    write_sums(tmp_path)
    (tmp_path / "latest").symlink_to("m")
    flip_tensor(model, "e")
    with pytest.raises(ChecksumError):
        read_all(tmp_path / "latest")


def test_a_damaged_or_contradicting_line_is_refused(model):
    sums = model.parent / "SHA256SUMS"
    line = sums.read_text()
    read_all(model)
    for text, words in [(line[1:], "is not as `sha256sum`"), (line + "0" * 64 + line[64:], "0" * 64)]:
        sums.write_text(text)
        with pytest.raises(formats.CorruptCheckpointError, match=words):
            read_all(model)


def test_a_record_is_private_and_a_bad_one_costs_only_a_pass(model, hashed):
    read_all(model)
    record = Path(records.record_path(sha256(model)))
    assert (record.stat().st_mode & 0o777, record.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    for spoil in (lambda: flip(record, -6), lambda: record.write_bytes(b""), lambda: record.chmod(0o666)):
        spoil()
        hashed.clear()
        assert_same(restore.load(model).result(), TENSORS)
        assert sum(hashed) == model.stat().st_size


def test_a_cancel_ends_the_pass(model, hashed, monkeypatch):
    has_begun, is_cancelled, is_closed = (threading.Event() for _ in range(3))
    take = records.FileBlocks.take
    monkeypatch.setattr(
        records.FileBlocks, "take", lambda *x: (has_begun.set(), is_cancelled.wait(30), take(*x))[-1]
    )
    monkeypatch.setattr(LocalFile, "close", lambda file: is_cancelled.is_set() and is_closed.set())
    loading = restore.load(model)
    assert has_begun.wait(30)
    loading.cancel()
    is_cancelled.set()
    assert is_closed.wait(30) and len(hashed) == 1


def test_every_load_hashes_where_no_record_can_be_written(model, hashed, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    for _ in range(2):
        assert_same(restore.load(model).result(), TENSORS)
    assert sum(hashed) == 2 * model.stat().st_size


def test_the_first_version_of_a_record_is_read(tmp_path):
    (copy := Path(shutil.copy(RECORD, tmp_path))).chmod(0o600)
    blocks = records.load_record(str(copy), hashlib.sha256(b"123456789abc").hexdigest(), 12)
    assert blocks.cuts.tolist() == [0, 9, 12] and blocks.checksums[0] == 0xE3069283


@pytest.mark.parametrize("format", ["safetensors", "bundle", "huggingface"])
def test_a_save_leaves_no_line_stale(format, tmp_path):
    sharded = {} if format == "safetensors" else {"max_shard_bytes": 10_000}
    formats.write(tmp_path / "m", TENSORS, format=format, **sharded)
    (tmp_path / "other").write_text("kept")
    write_sums(tmp_path)
    before = (tmp_path / "SHA256SUMS").read_text()
    with pytest.raises(formats.CheckpointExistsError):
        formats.write(tmp_path / "m", {"new": 1}, format=format)
    assert sorted((tmp_path / "SHA256SUMS").read_text().split("\n")) == sorted(before.split("\n"))
    formats.write(tmp_path / "m", {"new": 1}, format=format, overwrite=True)
    assert read_all(tmp_path / "m") == {"new": 1}
    assert (tmp_path / "SHA256SUMS").read_text() == f"{sha256(tmp_path / 'other')}  other\n"


@pytest.mark.parametrize("folder", ["a/b/c", "latest"])
def test_a_save_withdraws_its_lines_at_any_depth_and_through_links(folder, tmp_path):
    formats.write(tmp_path / "a/b/c/m.npz", {"w": 1})
    (tmp_path / "latest").symlink_to("a/b/c")
    (tmp_path / "best.npz").symlink_to("a/b/c/m.npz")
    (tmp_path / "other").write_text("kept")
    sums = subprocess.check_output(
        ["sha256sum", "-z", "a/b/c/m.npz", "latest/m.npz", "best.npz", "other"], cwd=tmp_path
    )
    (tmp_path / "SHA256SUMS").write_bytes(sums)
    formats.write(tmp_path / folder / "m.npz", {"w": 2}, overwrite=True)
    assert (tmp_path / "SHA256SUMS").read_text() == f"{sha256(tmp_path / 'other')}  other\0"


def test_a_new_step_leaves_no_line_stale(tmp_path):
    import savedmodel

    manager = savedmodel.CheckpointManager(tmp_path, keep=2)
    for step in range(3):
        write_sums(tmp_path)
        manager.save({"w": np.full(3, step)}, step=step).result()
    checked = subprocess.check_output(["sha256sum", "-c", "SHA256SUMS"], cwd=tmp_path, text=True)
    assert "ckpt-1.index" in checked


def test_a_bucket_is_checked_with_one_fetch_of_each_byte(model, any_bucket, hashed):
    def upload():
        for file in model.parent.iterdir():
            any_bucket.put(f"m/{file.name}", file.read_bytes())

    upload()
    assert_same(restore.load(any_bucket / "m", dtype="float32").result(), TENSORS)
    assert sum(hashed) == model.stat().st_size
    flip_tensor(model, "b")
    upload()
    assert [name for name, x in restore.load(any_bucket / "m").items() if x.exception()] == ["b"]


def test_the_commands_say_what_vouched(model):
    for command in ("inspect", "verify", "restore"):
        assert f"against {model.parent / 'SHA256SUMS'}" in run(f"{command} {model}").output
    (model.parent / "SHA256SUMS").unlink()
    for command in ("inspect", "verify", "restore"):
        assert re.search("[Nn]othing (else )?vouches", run(f"{command} {model}").output)
