"""A real MinIO, behind a proxy that fails."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import formats
import restore
from formats import storage
from formats.errors import CheckpointExistsError
from formats.storage.threads import map_concurrently
from tests.formats.test_cloud import LARGE, SHARD, SMALL, assert_holds
from tests.proxy import FAULTS, failing


def once(fault, matches):
    faults = [fault]
    return lambda request: faults.pop() if faults and matches(request) else None


def test_with_a_tenth_of_the_requests_failing_every_save_and_restore_is_right(bucket):
    tensors = LARGE | {f"layer{number}": np.full(250_000, number, np.int32) for number in range(12)}
    bucket.proxy.rule = failing(0.1)
    for name in ("model", "m.safetensors", "m.h5", "m.npz"):
        formats.write(bucket / f"{name}-run/{name}", tensors)
        for _ in range(3):
            assert_holds(bucket / f"{name}-run", tensors)
    assert set(bucket.proxy.faults) == set(FAULTS)


@pytest.mark.parametrize("fault", [*FAULTS, "lost"])
@pytest.mark.parametrize("step", ["list-type", "uploads", "partNumber=2", "model.index"])
def test_a_save_survives_a_fault_at_any_step(bucket, fault, step):
    bucket.proxy.rule = once(
        fault,
        lambda each: (
            step in each.target and (each.method != "GET") != ("list" in step) and each.method != "HEAD"
        ),
    )
    formats.write(bucket / "model", LARGE)
    assert bucket.proxy.faults == [fault]
    assert_holds(bucket / "model", LARGE)


def test_the_final_error_names_the_object_the_range_and_the_status(bucket, monkeypatch):
    formats.write(bucket / "model", LARGE)
    monkeypatch.setenv("SAVEDMODEL_RETRY_SECONDS", "0.2")
    bucket.proxy.rule = lambda request: 503 if request.range and request.range.start == 8 << 20 else None
    tensors = restore.load(bucket / "model")
    with pytest.raises(
        formats.StorageError, match=f"{SHARD}: tensor 'table'.*8,388,608 to 16,777,216: status 503"
    ):
        tensors["table"].result()
    assert tensors["step"].result() == 7


def test_the_commit_file_goes_last_and_create_only(bucket):
    formats.write(bucket / "model", LARGE, max_shard_bytes=1000)
    writes = [request for request in bucket.proxy.requests if request.method in ("PUT", "POST")]
    assert sum("partNumber" in request.target for request in writes) == 2
    assert writes[-1].target.endswith("model.index")
    assert writes[-1].headers["If-None-Match"] == "*"


def test_a_commit_file_that_appears_meanwhile_is_kept(bucket):
    bucket.proxy.rule = lambda request: bucket.put("m.npz", b"theirs") if request.method == "PUT" else None
    with pytest.raises(CheckpointExistsError):
        formats.write(bucket / "m.npz", SMALL)
    assert bucket.get("m.npz") == b"theirs"


def test_a_failed_upload_is_aborted_and_leaves_nothing(bucket, minio):
    key, pending = "model.data-00000-of-00002", []

    def uploads():
        return minio.admin.list_multipart_uploads(Bucket=bucket.name, Prefix=key).get("Uploads", [])

    def refuse_a_part(request):
        if "partNumber=2" in request.target:
            pending.extend(uploads())
            return 403

    bucket.proxy.rule = refuse_a_part
    with pytest.raises(formats.StorageError, match=f"{key}: cannot upload it: access is denied"):
        formats.write(bucket / "model", LARGE, max_shard_bytes=1000)
    assert len(pending) == 1
    assert uploads() == bucket.keys() == []


def test_reading_needs_no_right_to_list(bucket):
    formats.write(bucket / "m.safetensors", SMALL)
    formats.write(bucket / "model", SMALL)
    present = {f"/{bucket.name}/{key}" for key in bucket.keys()}  # noqa: SIM118
    bucket.proxy.rule = lambda request: None if request.target in present else 403
    assert_holds(bucket / "m.safetensors", SMALL)
    assert_holds(bucket / "model", SMALL)


def test_shards_are_opened_and_ranges_read_at_once(bucket):
    tensors = {f"w{number}": np.full(1 << 20, number, np.uint8) for number in range(6)}
    formats.write(bucket / "model", tensors, max_shard_bytes=1)
    together = threading.Barrier(6, timeout=20)

    def meet(request):
        if ".data-" in request.target:
            together.wait()

    bucket.proxy.rule = meet
    assert_holds(bucket / "model", tensors)
    assert not together.broken


def test_headers_between_large_tensors_cost_no_round_trip_each(bucket):
    tensors = {f"layers/{number}/vars/0": np.full(1 << 20, number, np.uint8) for number in range(8)}
    formats.write(bucket / "m.h5", tensors)
    formats.write(bucket / "m.npz", tensors)
    bucket.proxy.requests.clear()
    formats.open(bucket / "m.h5").close()
    assert len([each for each in bucket.proxy.requests if "m.h5" in each.target]) <= 3
    together = threading.Barrier(7, timeout=20)

    def meet(request):
        if request.range and 0 < request.range.start < 8 << 20:
            together.wait()

    bucket.proxy.rule = meet
    formats.open(bucket / "m.npz").close()
    assert not together.broken


def test_each_byte_is_fetched_once(bucket):
    formats.write(bucket / "model", LARGE)
    assert_holds(bucket / "model", LARGE)
    ranges = [each.range for each in bucket.proxy.requests if each.range and each.target.endswith(SHARD)]
    assert len(ranges) == 5
    assert sum(map(len, ranges)) == len(bucket.get(SHARD))


def test_long_listings_are_paged(bucket):
    names = [f"{number:04}" for number in range(1001)]
    map_concurrently(lambda name: bucket.put(f"run/{name}", b""), names)
    assert [entry.name for entry in storage.list_directory(bucket / "run")] == names
    assert len(bucket.proxy.requests) == 2
    assert [entry.name for entry in storage.walk_bucket(bucket / "run")] == names


def test_empty_objects_and_folder_markers(bucket, minio):
    for key in ("run/", "run/sub/", "run/sub/m.safetensors"):
        minio.admin.put_object(Bucket=bucket.name, Key=key, Body=b"")
    assert [entry[:2] for entry in storage.list_directory(bucket / "run")] == [("sub", True)]
    assert [entry.name for entry in storage.walk_bucket(bucket / "run")] == ["sub/m.safetensors"]
    with pytest.raises(formats.CorruptCheckpointError, match="the file is empty"):
        formats.open(bucket / "run/sub/m.safetensors")
    with pytest.raises(formats.CheckpointNotFoundError, match="the bucket does not exist"):
        formats.open("s3://absent/model")


def test_an_unfinished_restore_does_not_delay_or_crash_an_exit(bucket):
    formats.write(bucket / "model", LARGE)
    released = threading.Event()

    def hold(request):
        if request.range and request.range.start == 8 << 20:
            released.wait()

    bucket.proxy.rule = hold
    program = f"import restore; print(restore.load({bucket / 'model'!r})['step'].result())"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=25)
    released.set()
    assert (done.returncode, done.stdout, done.stderr) == (0, "7\n", "")
