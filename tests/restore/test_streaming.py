import asyncio
import zipfile

import numpy as np
import pytest

import formats
import restore
from restore.engine import restore as engine
from restore.matching import streaming
from tests.descriptors import open_files_below
from tests.formats import samples

MIB = 1 << 20
TENSORS = {name: np.full(MIB // 4, at + 1, np.float32) for at, name in enumerate("zyxwvutsrqpo")}


@pytest.fixture
def path(tmp_path):
    formats.write(tmp_path / "model", TENSORS)  # a bundle lists its tensors by name, and not in file order
    return tmp_path / "model"


@pytest.fixture
def started(monkeypatch):
    """The names of the tensors whose reads have begun."""
    names = []

    def record(checkpoint, request, *more):
        names.extend(request.names)
        return engine.Restore(checkpoint, request, *more)

    monkeypatch.setattr(streaming, "Restore", record)
    return names


def with_for(stream):
    return list(stream)


def with_async_for(stream):
    async def collect():
        return [pair async for pair in stream]

    return asyncio.run(collect())


both_loops = pytest.mark.parametrize("collect", [with_for, with_async_for])


@both_loops
@pytest.mark.parametrize("options", [{}, {"read_ahead": 0}, {"workers": 1}, {"mmap": True}])
def test_tensors_come_in_file_order(path, collect, options):
    pairs = collect(restore.stream(path, **options))
    assert [name for name, _ in pairs] == list(TENSORS)
    samples.assert_same(dict(pairs), TENSORS)


@both_loops
def test_it_takes_the_arguments_of_load(tmp_path, collect):
    formats.write(tmp_path / "m.npz", {"a.x": np.arange(4.0), "a.y": np.arange(2.0), "a.z": 1, "b.x": 2})
    target = np.zeros(2, np.float16)
    options = {"subtree": "a", "slices": {"x": slice(1, 3)}, "rename": str.upper, "into": {"Y": target}}
    pairs = collect(restore.stream(tmp_path / "m.npz", ["y", "x"], "float16", read_ahead=0, **options))
    assert [(name, each.dtype, each.tolist()) for name, each in pairs] == [
        ("X", np.float16, [1, 2]),
        ("Y", np.float16, [0, 1]),
    ]
    assert target.tolist() == [0, 1]
    assert collect(restore.stream(tmp_path / "m.npz", [])) == []


@pytest.mark.parametrize("read_ahead", [0, 4 * MIB + 8192])
def test_it_reads_as_far_ahead_as_it_may(path, started, read_ahead):
    for position, _ in enumerate(restore.stream(path, read_ahead=read_ahead), 1):
        assert len(started) == min(len(TENSORS), position + read_ahead // MIB)


def test_a_bad_request_reads_nothing(path, started):
    with pytest.raises(formats.TensorNotFoundError):
        next(restore.stream(path, ["z", "absent"], read_ahead=0))
    assert not started
    assert not open_files_below(path.parent)
    with pytest.raises(ValueError, match="read_ahead"):
        restore.stream(path, read_ahead=-1)


@pytest.mark.parametrize("read_ahead", [0, 64 * MIB])
async def test_damage_is_raised_in_its_turn(path, read_ahead):
    samples.flip(path.with_name("model.data-00000-of-00001"), TENSORS["x"][:4].tobytes())
    seen = []
    with pytest.raises(formats.CorruptCheckpointError, match="'x'"):
        for name, _ in restore.stream(path, read_ahead=read_ahead):
            seen.append(name)
    with pytest.raises(formats.CorruptCheckpointError, match="'x'"):
        async for name, _ in restore.stream(path, read_ahead=read_ahead):
            seen.append(name)
    assert seen == ["z", "y"] * 2


async def test_leaving_a_loop_closes_the_stream(path, started):
    first, second = (restore.stream(path, read_ahead=0) for _ in range(2))
    for _ in first:
        assert open_files_below(path.parent)
        break
    async for _ in second:
        break
    assert started == ["z", "z"]
    while open_files_below(path.parent):  # a worker may still be leaving its last read
        await asyncio.sleep(0)
    for stream in (first, second):
        with pytest.raises(restore.RestoreCancelledError, match="closed before its end"):
            next(stream)


async def test_cancelling_the_task_closes_the_stream(path, started):
    stream = restore.stream(path, max_bytes_per_second=4096)
    task = asyncio.ensure_future(anext(stream))
    while not started:
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    with pytest.raises(restore.RestoreCancelledError):
        await anext(stream)


def test_an_open_checkpoint_stays_open(path):
    with formats.open(path) as checkpoint:
        assert len(list(restore.stream(checkpoint))) == len(TENSORS)
        assert checkpoint.read("z")[0] == 1


def test_a_checksum_of_the_whole_file_is_checked_first_and_only_once(tmp_path, monkeypatch):
    plans, make_plan = [], engine.make_plan
    monkeypatch.setattr(engine, "make_plan", lambda *args: plans.append(make_plan(*args)) or plans[-1])
    tensors = {"a": np.zeros(3), "b": np.ones(3), "c": np.frombuffer(b"unlikely", np.uint8)}
    samples.write_keras(path := tmp_path / "m.keras", tensors, zipfile.ZIP_STORED)
    assert len(list(restore.stream(path, read_ahead=0))) == 3
    assert [plan.has_guard for plan in plans] == [True, False, False]
    samples.flip(path, b"unlikely")
    with pytest.raises(formats.CorruptCheckpointError):
        next(restore.stream(path, read_ahead=0))


def stream_as(framework, path):
    pairs = restore.stream(path, ["y", "z"], "bfloat16", framework=framework, read_ahead=0)
    return [(name, type(each).__module__[:3], str(each.dtype)[-8:], float(each[0])) for name, each in pairs]


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_framework_gets_its_own_tensors(oracle, path, framework):
    kind = framework[:3], "bfloat16"
    assert oracle(stream_as, framework, path) == [("z", *kind, 1), ("y", *kind, 2)]
