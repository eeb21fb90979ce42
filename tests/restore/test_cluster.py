"""Sharded restores. Most run their shards in this process; `ray_scenarios.py` has those that need Ray."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import formats
import restore
from formats.errors import ChecksumError
from formats.storage.local import LocalFile
from restore.cluster.layout import _level
from restore.cluster.shard import Shard
from tests import corpus

TABLE = np.random.default_rng(0).standard_normal((1001, 64), np.float32)
TENSORS = {
    "table": TABLE,
    "bias": np.arange(5, dtype=np.float32),
    "step": np.array(7),
    "none": np.zeros((0, 3), np.float32),
    "words": np.array([b"a", b"", b"ccc"], object),
}


class LocalActors:
    """Real shards, called directly."""

    def __init__(self, origin, shares, settings, options):
        self._arguments = [(origin, share, settings) for share in shares]
        self.handles = [Shard(*each) for each in self._arguments]

    def restart(self, shard):
        self.handles[shard] = Shard(*self._arguments[shard])

    def call(self, shard, method, *arguments):
        return lambda: getattr(self.handles[shard], method)(*arguments)

    def results(self, calls, timeout):
        return [asyncio.run(asyncio.wait_for(call(), timeout)) for call in calls]

    def end(self):
        self.handles.clear()


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr("restore.cluster.sharded.Actors", LocalActors)
    return restore.cluster.load


@pytest.fixture
def model(tmp_path):
    formats.write(tmp_path / "model", TENSORS)
    return tmp_path / "model"


@pytest.fixture
def keras_file(tmp_path):
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        file["table"], file["bias"], file["step"] = TABLE, TENSORS["bias"], 7
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.write(tmp_path / "weights.h5", "model.weights.h5")
    return tmp_path / "m.keras"


@pytest.fixture
def reads(monkeypatch):
    """The ranges that the engine's workers have read."""
    seen, read_into = [], LocalFile.read_into

    def record(file, buffer, offset):
        if threading.current_thread() is not threading.main_thread():
            seen.append(range(offset, offset + len(buffer)))
        read_into(file, buffer, offset)

    monkeypatch.setattr(LocalFile, "read_into", record)
    return seen


def flip(path, row):
    """One bit of a row of the table, in place."""
    position = path.read_bytes().index(TABLE[row].tobytes())
    with path.open("r+b") as file:
        file.seek(position)
        file.write(bytes([TABLE[row].tobytes()[0] ^ 1]))


def data_file(prefix):
    return Path(f"{prefix}.data-00000-of-00001")


@pytest.mark.parametrize("shards", [1, 3, 8])
def test_gathers_equal_numpys(load, model, shards):
    with load(model, shards=shards) as sharded:
        for ids in ([], 5, [1000, 0, -1, 0], np.arange(1000).reshape(10, 100), np.array([255], np.uint8)):
            np.testing.assert_array_equal(sharded.gather("table", ids), TABLE[np.int64(ids)], strict=True)
        assert sharded.gather("words", [2, 0]).tolist() == [b"ccc", b"a"]
        for name, array in TENSORS.items():
            np.testing.assert_array_equal(sharded.read(name), array, strict=True)
            assert sharded.ready(name)
    with pytest.raises(restore.RestoreCancelledError, match="closed"):
        sharded.gather("table", [0])


@pytest.mark.parametrize("case", corpus.names())
def test_every_real_file_gives_what_one_machine_reads(load, case):
    try:
        expected = restore.load(corpus.path(case), dtype="float16", overflow="ignore").result()
    except formats.CheckpointError as error:
        with pytest.raises(type(error)):
            load(corpus.path(case), shards=3, dtype="float16").wait()
        return
    with load(corpus.path(case), shards=3, dtype="float16", overflow="ignore") as sharded:
        sharded.wait()
        assert sharded.tensors.keys() == expected.keys()
        for name in list(expected)[:200]:
            assert corpus.describe(sharded.read(name)) == corpus.describe(expected[name]), name


def test_each_byte_is_read_once(load, model, reads):
    load(model, shards=4, names=["table"]).wait()
    assert len(reads) == 4
    assert sorted(byte for span in reads for byte in span) == list(range(TABLE.nbytes))


@pytest.mark.parametrize("names", [None, ["bias"]])
def test_each_byte_under_a_guard_is_read_once(load, keras_file, reads, names):
    load(keras_file, shards=4, names=names).wait()
    positions = [byte for span in reads for byte in span]
    assert len(positions) == len(set(positions)) == keras_file.with_name("weights.h5").stat().st_size


def test_shares_are_even(load, tmp_path):
    tensors = {f"small{number}": np.zeros(100 + number) for number in range(200)}
    tensors |= {"table": TABLE, "wide": np.zeros((1, 9000)), "short": np.zeros((3, 2000))}
    formats.write(tmp_path / "m.safetensors", tensors)
    sizes = [share.nbytes for share in load(tmp_path / "m.safetensors", shards=6)._layout.shares]
    assert sum(sizes) == sum(array.nbytes for array in tensors.values())
    assert max(sizes) < 1.05 * min(sizes)


@given(
    st.lists(st.integers(0, 1 << 42), min_size=1, max_size=70),
    st.integers(1, 1 << 34),
    st.integers(1, 1 << 20),
)
def test_every_row_gets_one_shard(loads, count, row_bytes):
    counts = _level(loads, count, row_bytes)
    assert sum(counts) == count
    assert min(counts) >= 0


@pytest.mark.parametrize("row", [0, 500, 1000])
def test_a_flipped_bit_fails_every_gather_of_its_tensor_only(load, model, row):
    flip(data_file(model), row)
    sharded = load(model, shards=3)
    for attempt in (sharded.wait, lambda: sharded.ready("table"), lambda: sharded.gather("table", [1])):
        with pytest.raises(ChecksumError, match="'table': checksum mismatch"):
            attempt()
    assert sharded.read("step") == 7
    assert load(model, shards=3, verify=False).gather("table", row)[0] != TABLE[row, 0]


@pytest.mark.parametrize("names", [None, ["bias"]])
def test_a_flipped_bit_under_a_guard_fails_all(load, keras_file, names):
    flip(keras_file, 500)
    with pytest.raises(ChecksumError):
        load(keras_file, shards=3, names=names).gather("bias", [0])


@pytest.mark.parametrize("guarded", [False, True])
def test_damage_before_a_restart_is_never_served(load, model, keras_file, guarded):
    sharded = load(keras_file if guarded else model, shards=2)
    sharded.wait()
    sharded._actors.restart(1)
    np.testing.assert_array_equal(sharded.gather("table", [0, 900]), TABLE[[0, 900]])
    flip(keras_file if guarded else data_file(model), 900)
    sharded._actors.restart(1)
    with pytest.raises(ChecksumError, match="shard 1 has restarted"):
        sharded.gather("table", [0, 900])
    np.testing.assert_array_equal(sharded.gather("table", [0]), TABLE[[0]])


@pytest.mark.parametrize("checksummed", [True, False])
def test_a_save_replaced_before_a_restart_is_never_mixed_in(load, tmp_path, checksummed):
    def save(table):
        if checksummed:
            return formats.write(tmp_path / "m.h5", {"table": table}, overwrite=True)
        with h5py.File(tmp_path / "new", "w") as file:
            file["table"] = table
        os.replace(tmp_path / "new", tmp_path / "m.h5")

    save(TABLE)
    sharded = load(tmp_path / "m.h5", shards=2)
    sharded.wait()
    save(TABLE + 1)
    sharded._actors.restart(1)
    with pytest.raises(restore.StorageError, match="another save"):
        sharded.gather("table", [1000])


def test_a_restart_reads_the_save_that_the_directory_meant_at_first(load, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    sharded = load(".", shards=2)
    formats.write(model.with_name("model.safetensors"), {"table": TABLE + 1})
    monkeypatch.chdir("/")
    sharded._actors.restart(1)
    np.testing.assert_array_equal(sharded.read("table"), TABLE)


def test_casts_and_overflows(load, tmp_path):
    path, table = tmp_path / "m", TABLE.copy()
    table[[0, -1], 0] = 1e30
    formats.write(path, {"table": table})
    found = load(path, shards=3, dtype="bfloat16", truncate=True).read("table")
    assert found.tobytes() == restore.cast(table, "bfloat16", truncate=True).tobytes()
    with pytest.warns(RuntimeWarning, match="'table': 2 values") as warned:
        load(path, shards=3, dtype="float16", overflow="warn").wait()
    assert len(warned) == 1
    with pytest.raises(restore.CastError):
        load(path, shards=3, dtype="float16").gather("table", [500])


def test_limits_and_timeouts(load, model):
    load(model, shards=4, memory_limit=TABLE.nbytes // 3).wait()
    with pytest.raises(restore.LimitError, match="memory_limit"):
        load(model, shards=2, memory_limit=TABLE.nbytes // 3)
    slow = load(model, shards=2, max_bytes_per_second=1, workers=1)
    assert not slow.ready("table")
    with pytest.raises(TimeoutError):
        slow.gather("table", [0], timeout=0.01)


def test_bad_requests(load, model):
    with pytest.raises(ValueError, match="shards"):
        load(model, shards=0)
    sharded = load(model, shards=2)
    with pytest.raises(restore.TensorNotFoundError, match="nearest: 'table'"):
        sharded.wait(["tabel"])
    for name, ids in [
        ("table", [1001]),
        ("table", [-1002]),
        ("table", [0.0]),
        ("table", [True]),
        ("step", 0),
    ]:
        with pytest.raises(restore.MismatchError):
            sharded.gather(name, ids)


def test_ray_is_not_imported_before_it_is_needed():
    program = "import sys, restore; restore.cluster.load; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def loopback_only():
    """A command prefix that cuts off every other network, where this machine allows one."""
    enter = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        if not subprocess.run(["unshare", flags, *enter, "true"], capture_output=True).returncode:
            return ["unshare", flags, *enter]
    return []


@pytest.mark.heavy
def test_on_a_ray_cluster(tmp_path):
    # Without all of these, Ray asks cloud metadata services, reports usage or binds outward addresses.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    environment = {
        name: os.environ[name] for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ
    }
    environment |= {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    scenarios = Path(__file__).with_name("ray_scenarios.py")
    options = ["--all", "-q", "--tb=short", f"--basetemp={tmp_path / 'tests'}"]
    command = [*loopback_only(), sys.executable, "-m", "pytest", *options, str(scenarios)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # as a socket's path must be
        subprocess.run(command, env=environment | {"RAY_TMPDIR": short}, cwd=scenarios.parents[2], check=True)
