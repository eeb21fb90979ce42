"""The host's cache of objects in buckets."""

import errno
import hashlib
import os
import stat
import subprocess
import sys
import threading
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

import formats
import restore
from formats import storage
from formats.errors import ChecksumError
from formats.storage import cache
from formats.storage.cache import files
from formats.storage.cache.entries import BLOCK_BYTES, CacheEntry
from formats.storage.cloud.objects import CloudFile
from formats.storage.threads import Background
from restore.engine import native
from tests.descriptors import open_files_below
from tests.formats.test_azure import azurite, container  # noqa: F401
from tests.formats.test_cloud import assert_holds
from tests.proxy import Proxy, failing

MIB = 1 << 20
_RANDOM = np.random.default_rng(0)
TENSORS = {
    "a": _RANDOM.random((1100, 1000), np.float32),
    "b": _RANDOM.random(100_001, np.float32),
    "c": _RANDOM.random(5, np.float32),
    "d": _RANDOM.random(7, np.float32),
    "empty": np.zeros(0, np.float32),
}
UNCHECKSUMMED = save(TENSORS)
DATA = _RANDOM.bytes(MIB + 5)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SAVEDMODEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fetched(monkeypatch):
    """The length of each range that this process has asked a bucket for."""
    lengths, fetch = [], CloudFile.fetch

    def counting(self, buffer, offset):
        lengths.append(len(buffer))
        fetch(self, buffer, offset)

    monkeypatch.setattr(CloudFile, "fetch", counting)
    return lengths


@pytest.fixture
def url(memory_bucket):
    memory_bucket.put("m.safetensors", UNCHECKSUMMED)
    return memory_bucket / "m.safetensors"


def largest(root, name="data"):
    return max(root.glob(f"*/*/{name}"), key=lambda path: path.stat().st_size)


def flip(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def read(url):
    return storage.read_file(url, 1 << 30)


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("name", ["model", "m.safetensors", "m.h5", "m.npz"])
def test_an_object_is_fetched_once_and_mended_when_it_is_damaged(any_bucket, root, fetched, name):
    formats.write(any_bucket / name, TENSORS)
    for _ in range(3):
        assert_holds(any_bucket / name, TENSORS)
    assert sum(fetched) == sum(len(any_bucket.get(key)) for key in any_bucket.keys())  # noqa: SIM118
    flip(largest(root), 2 * MIB)
    fetched.clear()
    assert_holds(any_bucket / name, TENSORS)
    assert 0 < sum(fetched) <= TENSORS["a"].nbytes + 2 * BLOCK_BYTES
    fetched.clear()
    assert_holds(any_bucket / name, TENSORS)
    assert not fetched and not open_files_below(root)


def test_a_hit_asks_all_its_questions_at_once(bucket):
    bucket.put("m.safetensors", UNCHECKSUMMED)
    assert_holds(bucket / "m.safetensors", TENSORS)
    together = threading.Barrier(3, timeout=60)  # the object, a bundle's index, and a SHA256SUMS
    bucket.proxy.requests.clear()
    bucket.proxy.rule = lambda request: (together.wait(), None)[1]
    assert_holds(bucket / "m.safetensors", TENSORS)
    assert len(bucket.proxy.requests) == 3


def test_nothing_is_kept_unless_it_is_given_a_directory(url, root, monkeypatch):
    monkeypatch.setenv("SAVEDMODEL_CACHE", "")
    assert_holds(url, TENSORS)
    assert not root.exists() and cache.whole_copy(storage.open_file(url)) is None


def test_any_range_is_read_whatever_was_read_before(memory_bucket):
    edges = st.sampled_from([0, 1, BLOCK_BYTES - 1, BLOCK_BYTES, 2 * BLOCK_BYTES, MIB, len(DATA)])

    @settings(max_examples=20, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(*[edges | st.integers(0, len(DATA))] * 2).map(sorted), max_size=5))
    def check(ranges):
        memory_bucket.put("data", DATA)  # a new version
        file = storage.open_file(memory_bucket / "data")
        for start, end in ranges:
            assert storage.read_bytes(file, start, end - start) == DATA[start:end]
        assert Path(cache.whole_copy(file)).read_bytes() == DATA
        file.close()
        with pytest.raises(formats.StorageError, match="closed"):
            storage.read_bytes(file, 0, 1)

    check()


def test_a_slice_fetches_little_more_than_itself(url, fetched):
    with formats.open(url) as checkpoint:
        np.testing.assert_array_equal(checkpoint.read("a", np.s_[500:510]), TENSORS["a"][500:510])
    assert sum(fetched) <= 3 * BLOCK_BYTES


@pytest.mark.parametrize("has_digest", [False, True])
def test_a_hit_is_read_natively_and_can_be_mapped(memory_bucket, url, root, monkeypatch, has_digest):
    if has_digest:
        line = f"{hashlib.sha256(UNCHECKSUMMED).hexdigest()}  m.safetensors\n"
        memory_bucket.put("SHA256SUMS", line.encode())
    assert_holds(url, TENSORS)
    with formats.open(url) as checkpoint:
        assert checkpoint.tensors["a"].checksummed == has_digest  # the cache vouches for nothing
    mapped = restore.load(url, mmap=True).result()
    assert str(largest(root)) in Path("/proc/self/maps").read_text()
    np.testing.assert_array_equal(mapped["a"], TENSORS["a"])
    lengths, checked_read = [], CacheEntry.read
    monkeypatch.setattr(CacheEntry, "read", lambda *x: lengths.append(len(x[1])) or checked_read(*x))
    assert_holds(url, TENSORS)
    assert (sum(lengths) < MIB) == bool(native.workers)


@pytest.mark.parametrize(
    "options",
    [{}, {"verify": False}, {"mmap": True}, {"dtype": "float64"}, {"slices": {"a": np.s_[400:600]}}],
)
@pytest.mark.parametrize("offset", [20, 2 * MIB, len(UNCHECKSUMMED) - 1])
def test_no_way_of_reading_meets_damage(url, root, options, offset):
    assert_holds(url, TENSORS)
    flip(largest(root), offset)
    found = restore.load(url, **options).result()
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(found[name], array[options.get("slices", {}).get(name, ...)])


@pytest.mark.parametrize("part", ["data", "checksums", "record"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda x: os.truncate(x, 9), lambda x: flip(x, 60)])
def test_an_entry_recovers_from_damage_to_any_of_its_files(url, root, fetched, part, damage):
    assert_holds(url, TENSORS)
    damage(largest(root, part))
    for _ in range(2):
        fetched.clear()
        found = restore.load(url, verify=False).result()
        np.testing.assert_array_equal(found["a"], TENSORS["a"])
    assert not fetched
    assert_holds(url, TENSORS)


def test_a_cancel_waits_for_a_tensor_that_is_being_mended(url, root, monkeypatch):
    assert_holds(url, TENSORS)
    flip(largest(root), 2 * MIB)
    begun, gate, fetch = threading.Event(), threading.Event(), CloudFile.fetch
    monkeypatch.setattr(CloudFile, "fetch", lambda *x: (begun.set(), gate.wait(60), fetch(*x)))
    tensors = restore.load(url, into={name: np.zeros_like(array) for name, array in TENSORS.items()})
    assert begun.wait(60)
    np.testing.assert_array_equal(tensors["b"].result(), TENSORS["b"])
    cancelling = Background(tensors.cancel)
    assert not cancelling.wait(0.05)
    assert not (native.workers and tensors["a"].done())  # Python's runner mends it in a buffer of its own
    gate.set()
    cancelling.result()
    with pytest.raises(restore.RestoreCancelledError):
        tensors["a"].result()


@pytest.mark.parametrize("voucher", ["own checksums", "digest", "header"])
def test_a_bad_download_does_not_stay(memory_bucket, url, monkeypatch, voucher):
    if voucher == "own checksums":
        formats.write(url, TENSORS, overwrite=True)
    elif voucher == "digest":  # of bytes that no other test has recorded
        memory_bucket.put("m.safetensors", data := save(TENSORS, {"unique": "bad download"}))
        memory_bucket.put("SHA256SUMS", f"{hashlib.sha256(data).hexdigest()}  m.safetensors\n".encode())
    fetch, spoiled = CloudFile.fetch, 8 if voucher == "header" else 2 * MIB

    def spoiling(self, buffer, offset):
        fetch(self, buffer, offset)
        if self.path == url and 0 <= spoiled - offset < len(buffer):
            buffer[spoiled - offset] ^= 1

    with monkeypatch.context() as patch, pytest.raises(formats.CheckpointError, match="damaged|mismatch"):
        patch.setattr(CloudFile, "fetch", spoiling)
        restore.load(url).result()
    assert_holds(url, TENSORS)


def test_an_object_that_is_damaged_in_its_bucket_never_passes(memory_bucket, url):
    formats.write(url, TENSORS, overwrite=True)
    data = bytearray(memory_bucket.get("m.safetensors"))
    data[2 * MIB] ^= 1
    memory_bucket.put("m.safetensors", bytes(data))
    for options in ({}, {"slices": {"a": np.s_[400:600]}}):
        restore.load(url, verify=False).result()
        tensors = restore.load(url, **options)
        with pytest.raises(ChecksumError):
            tensors["a"].result()
        np.testing.assert_array_equal(tensors["b"].result(), TENSORS["b"])


def test_an_entry_is_tied_to_its_version(memory_bucket, url, root):
    assert_holds(url, TENSORS)
    changed = {name: array + 1 for name, array in TENSORS.items()}
    memory_bucket.put("m.safetensors", save(changed))
    assert_holds(url, changed)
    assert len(list(root.glob("*/*/data"))) == 1
    storage.delete(url)
    with pytest.raises(formats.CheckpointNotFoundError):
        restore.load(url)


def test_entries_are_private(url, root, fetched, caplog, monkeypatch):
    assert_holds(url, TENSORS)
    [own] = root.iterdir()
    assert {stat.S_IMODE(each.stat().st_mode) for each in (own, *own.rglob("*"))} == {0o700, 0o600}
    stranger = os.geteuid() + 1
    own.rename(root / f"objects-v1-{stranger}")
    monkeypatch.setattr(os, "geteuid", lambda: stranger)
    fetched.clear()
    assert_holds(url, TENSORS)
    assert sum(fetched) > TENSORS["a"].nbytes and "not a directory of this user's" in caplog.text


def test_the_entry_that_was_opened_longest_ago_is_evicted(memory_bucket, root, fetched, monkeypatch, caplog):
    monkeypatch.setenv("SAVEDMODEL_CACHE_SIZE", "2.5MiB")

    def is_hit(key):
        for entry in root.glob("*/*"):  # a file system's clock is coarse
            os.utime(entry, (0, entry.stat().st_mtime - 1))
        fetched.clear()
        assert read(memory_bucket / key) == memory_bucket.get(key)
        assert sum(each.stat().st_size for each in root.glob("*/*/data")) <= 2.5 * MIB
        return not fetched

    for key, data in {"x": DATA, "y": DATA, "z": DATA, "huge": 3 * DATA}.items():
        memory_bucket.put(key, data)
    assert [is_hit(key) for key in "xyxzxy"] == [False, False, True, False, True, False]
    assert not is_hit("huge") and "larger than its 2.5 MiB" in caplog.text
    in_use = [storage.open_file(memory_bucket / key) for key in "xy"]
    assert [is_hit(key) for key in "zzxy"] == [False, False, True, True]
    in_use[0].close()
    assert [is_hit(key) for key in "zzy"] == [False, True, True]


def test_it_leaves_a_part_of_the_disk_free(url, root, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=len(UNCHECKSUMMED) + 1))
    assert_holds(url, TENSORS)
    assert not list(root.glob("*/*/data"))


def test_a_size_that_is_none_is_refused(url, monkeypatch):
    monkeypatch.setenv("SAVEDMODEL_CACHE_SIZE", "plenty")
    with pytest.raises(formats.StorageError, match="SAVEDMODEL_CACHE_SIZE must be a size"):
        restore.load(url)


@pytest.mark.parametrize("call", ["mkdir", "ftruncate", "pwrite", "preadv"])
def test_a_failing_disk_fails_no_restore(url, fetched, monkeypatch, caplog, call):
    with monkeypatch.context() as patch:
        patch.setattr(os, call, no_space)
        assert_holds(url, TENSORS)
    assert caplog.text.count("No space left on device") == 1
    assert_holds(url, TENSORS)
    fetched.clear()
    assert_holds(url, TENSORS)
    assert not fetched


def test_damage_that_cannot_be_mended_is_read_around_and_never_mapped(url, root, monkeypatch):
    assert_holds(url, TENSORS)
    record = largest(root, "record")
    recorded = record.read_bytes()
    flip(largest(root), 2 * MIB)
    monkeypatch.setattr(os, "pwrite", no_space)
    with pytest.raises(formats.StorageError, match="without mmap"):
        restore.load(url, mmap=True).result()
    record.write_bytes(recorded)
    assert_holds(url, TENSORS)


def test_a_file_in_place_of_the_directory_fails_no_restore(url, root, caplog):
    root.write_text("")
    assert_holds(url, TENSORS)
    assert "reading past the cache" in caplog.text


def test_a_reader_does_not_wait_for_ever_for_one_that_has_stopped(url, root, monkeypatch):
    formats.open(url).close()
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0.05)
    with CacheEntry(str(largest(root).parent), len(UNCHECKSUMMED)).claiming() as claims:
        assert claims.take(range(100))
        assert_holds(url, TENSORS)


def test_an_entry_has_the_layout_of_its_first_version(memory_bucket, root):
    memory_bucket.put("data", b"123456789")
    read(memory_bucket / "data")
    assert largest(root).read_bytes() == b"123456789"
    assert largest(root, "checksums").read_bytes() == bytes.fromhex("839206e3 01000000")


_READER = """
import sys, zlib, restore
tensors = restore.load(sys.argv[1])
print(zlib.crc32(tensors["first"].result()), flush=True)
print(zlib.crc32(tensors["second"].result()), flush=True)
"""


@pytest.fixture(params=["bucket", "container"])
def behind_proxy(request, monkeypatch):
    """The URL of a bucket on MinIO or on Azurite, and the proxy before it."""
    if request.param == "bucket":
        bucket = request.getfixturevalue("bucket")
        yield bucket.url, bucket.proxy
        return
    place, server = request.getfixturevalue("container"), request.getfixturevalue("azurite")
    with Proxy(server.port) as proxy:
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"{proxy.endpoint}/{server.endpoint.rsplit('/', 1)[1]}")
        yield place, proxy


@pytest.mark.heavy
def test_processes_share_one_download_through_a_kill_cut_connections_and_damage(behind_proxy, root):
    place, proxy = behind_proxy
    random = np.random.default_rng(1)
    tensors = {"first": random.random(5 * MIB, np.float32), "second": random.random(5 * MIB, np.float32)}
    first, second = (f"{zlib.crc32(array)}\n" for array in tensors.values())
    formats.write(url := f"{place}/m.safetensors", tensors)
    size, held, gate = storage.stat(url).size, threading.Event(), threading.Event()

    def start():
        return subprocess.Popen([sys.executable, "-c", _READER, url], stdout=subprocess.PIPE, text=True)

    def hold_the_end(request):
        if request.range and request.range.stop == size and not gate.is_set():
            held.set()
            gate.wait(120)

    def asked_bytes():
        return sum(len(x.range) for x in proxy.requests if x.range and x.target.endswith("m.safetensors"))

    proxy.rule = hold_the_end
    with start() as killed:
        assert killed.stdout.readline() == first and held.wait(60)
        others = [start() for _ in range(2)]
        assert [each.stdout.readline() for each in others] == [first] * 2  # before the download has ended
        assert asked_bytes() <= size + 10
        killed.kill()
    gate.set()
    assert [each.communicate()[0] for each in others] == [second] * 2
    assert asked_bytes() <= size + tensors["second"].nbytes + BLOCK_BYTES

    proxy.requests.clear()
    assert_holds(url, tensors)
    assert asked_bytes() == 1

    for offset in (0, 9 * MIB, 30 * MIB):
        flip(largest(root), offset)
    proxy.rule = failing(0.3, seed=1)
    assert_holds(url, tensors)
    assert proxy.faults
