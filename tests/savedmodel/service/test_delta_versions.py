"""Versions that are deltas."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import formats
import savedmodel
from tests.formats.test_deltas import flip
from tests.savedmodel.service.harness import Line, Server, publish, until

V1 = {
    "table": np.random.default_rng(0).random((8192, 128), np.float32),
    "dense": np.random.default_rng(1).random((512, 1024), np.float32),
    "bias": np.ones(64, np.float32),
    "words": np.array([b"a", b"b"], object),
}
MEMORY = sum(array.nbytes for array in V1.values())


def version(number):
    table = V1["table"].copy()
    table[: number - 1] = number
    return V1 | {"table": table}


def publish_delta(directory, number, tensors, base):
    formats.write(directory / f".{number}/model.delta", tensors, base=base)
    return (directory / f".{number}").rename(directory / str(number))


def assert_serves(server, name, number, tensors):
    server.wait_for(name, number)
    with savedmodel.connect(server.socket) as client:
        np.testing.assert_equal(client.tensors(name).result(), tensors)


@pytest.mark.heavy
def test_a_swap_reads_only_the_delta_and_holds_unchanged_tensors_once(tmp_path):
    (tmp_path / "root").mkdir()
    with Server(tmp_path / "root") as server:
        staging, directory = tmp_path / "staging", tmp_path / "root/m"
        publish(tmp_path, "staging", 1, V1)
        server.serve("m", 1, V1)
        for number in (2, 3):
            publish_delta(staging, number, version(number), staging / str(number - 1))
        with savedmodel.connect(server.socket) as client:
            held = client.tensors("m").result()
            shutil.move(staging / "2", directory)
            assert_serves(server, "m", 2, version(2))
            assert server.metric("memory_reserved_bytes") < MEMORY + V1["table"].nbytes + 5000
            np.testing.assert_equal(held, V1)
        del held
        shutil.rmtree(directory / "1")
        shutil.move(staging / "3", directory)
        assert_serves(server, "m", 3, version(3))
        until(lambda: server.regions("m") == {1, 3})
        until(lambda: MEMORY - 100 < server.metric("memory_reserved_bytes") < MEMORY + 5000)
        assert server.metric('restored_bytes_total{model="m"}') < MEMORY + 10_000
        server.serve("m", 4, V1)
        until(lambda: server.regions("m") == {4})


def test_a_region_that_is_mostly_outdated_is_let_go(server, name):
    old = {f"w{number}": np.full(100_000, number, np.float32) for number in range(8)}
    new = {key: array if key == "w0" else array + 1 for key, array in old.items()}
    base = server.serve(name, 1, old)
    publish_delta(base.parent, 2, new, base)
    assert_serves(server, name, 2, new)
    until(lambda: server.regions(name) == {2})


@pytest.mark.heavy
def test_a_base_may_arrive_late(tmp_path):
    staging, directory = tmp_path / "staging", tmp_path / "root/m"
    formats.write(staging / "base/model.h5", {"table": V1["table"]})
    tensors = {"table": version(2)["table"]}
    directory.mkdir(parents=True)
    shutil.move(publish_delta(staging, 2, tensors, staging / "base"), directory)
    with Server(directory.parent) as server:
        assert "its base cannot be opened" in server.failure("m", 2)
        shutil.move(staging / "base", directory)
        assert_serves(server, "m", 2, tensors)


@pytest.mark.heavy
def test_a_restart_needs_the_chain_and_waits_for_a_base_that_is_gone(tmp_path):
    root, directory = tmp_path / "root", tmp_path / "root/m"
    publish(root, "m", 1, version(9))
    publish(root, "m", 2, version(2))
    with Server(root) as server:
        for number in (3, 4):
            publish_delta(directory, number, version(number), directory / str(number - 1))
            assert_serves(server, "m", number, version(number))
    with Server(root) as server:
        assert_serves(server, "m", 4, version(4))
        (directory / "2").rename(tmp_path / "aside")
        server.wait_for_scans()
        assert_serves(server, "m", 4, version(4))
    with Server(root) as server:
        assert f"{directory}/2/weights" in server.failure("m", 4)
        assert_serves(server, "m", 1, version(9))
        publish(root, "m", 2, version(5))  # another model under the base's name
        assert_serves(server, "m", 2, version(5))
        until(lambda: "has been replaced" in server.failure("m", 4))
        (directory / "2").rename(tmp_path / "wrong")
        (tmp_path / "aside").rename(directory / "2")
        assert_serves(server, "m", 4, version(4))


@pytest.mark.heavy
def test_a_narrowed_tensor_that_is_unchanged_keeps_its_memory(tmp_path):
    staging, directory = tmp_path / "staging", tmp_path / "root/m"
    new = V1 | {"table": V1["table"] + 1}
    publish(tmp_path, "staging", 1, V1)
    publish_delta(staging, 2, new, staging / "1")
    publish(tmp_path / "root", "m", 1, V1)
    with Server(directory.parent, "--dtype", "float16") as server:
        server.wait_for("m", 1)
        shutil.rmtree(directory / "1")
        shutil.move(staging / "2", directory)
        narrowed = {name: x if x.dtype == object else x.astype(np.float16) for name, x in new.items()}
        assert_serves(server, "m", 2, narrowed)
        assert server.regions("m") == {1, 2}


def test_versions_may_be_links_to_builds_in_the_models_directory(server, name):
    builds = server.root / name / "builds"
    formats.write(builds / "a/model", V1)
    formats.write(builds / "b/model.delta", version(2), base=builds / "a")
    builds.with_name("2").symlink_to("builds/b")
    assert_serves(server, name, 2, version(2))


def test_a_base_outside_the_models_directory_is_not_followed(server, name):
    base = server.serve(f"{name}-other", 1, V1)
    publish_delta(server.root / name, 2, version(2), base)
    assert "outside the model's directory" in server.failure(name, 2)


def test_a_damaged_delta_never_goes_live(server, name):
    base = server.serve(name, 1, V1)
    formats.write(staged := base.parent / ".2/model.delta", version(2), base=base)
    flip(staged, 50)
    staged.parent.rename(base.parent / "2")
    assert "checksum mismatch" in server.failure(name, 2)
    assert_serves(server, name, 1, V1)


def test_a_nan_that_is_kept_still_counts(server, name):
    old = V1 | {"bias": np.full(64, np.nan, np.float32)}
    base = server.serve(name, 1, old)
    publish_delta(base.parent, 2, old, base)
    server.wait_for(name, 2)
    server.serve(name, 3, old)  # which has no NaN that the live version lacks


@pytest.mark.heavy
@pytest.mark.parametrize("size", [4, 1 << 19])
def test_a_saved_model_delta_answers_calls(server, name, tmp_path, size):
    base = server.serve(name, 1, Line(1, size))
    new = Line(1, size)
    for variable in (new.slope, new.offset):
        variable.assign(np.where(np.arange(size), 1, 2).astype(np.float32))
    savedmodel.save(new, tmp_path / "new")
    command = [sys.executable, "-m", "savedmodel", "delta", base, tmp_path / "new", base.parent / "2"]
    subprocess.run(command, check=True, capture_output=True)
    server.wait_for(name, 2)
    assert server.answer(name) == 2
    with savedmodel.connect(server.socket) as client:
        assert client.model(name).signatures["serving_default"](ids=[0, 1])["y"].tolist() == [2002, 1001]
