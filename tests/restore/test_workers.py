"""The scheduler and its runners. Every test runs on the native workers and on the Python runner.

`scripts/sanitize` runs this file under the sanitizers too.
"""

import contextlib
import json
import math
import os
import random
import threading

import numpy as np
import pytest

import formats
import restore
from formats.native import native
from restore.engine import step_queue
from restore.engine.destinations import Destination
from restore.engine.row_units import RowUnit
from restore.engine.tables import ROW, STEP
from restore.interface import Options, Selection, Trace, verify
from tests.arrays import assert_all_identical, assert_identical, random_array
from tests.formats.handmade import flip_bit
from tests.restore.planning import planned

PATIENCE = 120
MIB = 1 << 20


@pytest.fixture(params=["native", "python"], autouse=True)
def runner(request, monkeypatch, tmp_path):
    """Native runs must not fall back to Python unnoticed, so the steps that did are counted."""
    if request.param == "python":
        monkeypatch.setattr("restore.engine.native.workers", None)
    elif native is None:
        pytest.skip("the extension is not built")
    paths, run = [], RowUnit.run  # an earlier test's restore may still be running
    monkeypatch.setattr(RowUnit, "run", lambda x, turn: paths.append(x.context.index.path) or run(x, turn))
    return lambda: any(each.startswith(f"{tmp_path}/") for each in paths) == (request.param == "python")


@pytest.fixture(scope="module")
def arrays():
    sizes = {"huge": 2_300_001, "large": 300_000, "empty": 0} | {f"small{n}": n * 1777 for n in range(1, 40)}
    return {name: np.random.default_rng(size).normal(size=size).astype("f4") for name, size in sizes.items()}


@pytest.fixture
def model(tmp_path, arrays):
    formats.write(tmp_path / "model", arrays)
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("dtype", "truncate"), [(None, False), ("bfloat16", False), ("bfloat16", True), ("float16", True)]
)
@pytest.mark.parametrize("fills", [False, True])
def test_copies_and_casts(model, arrays, runner, dtype, truncate, fills):
    expected = {name: restore.cast(each, dtype or "f4", truncate) for name, each in arrays.items()}
    into = {name: np.ones_like(each) for name, each in expected.items()} if fills else None
    assert_all_identical(restore.load(model, None, dtype, truncate, into=into, workers=3).result(), expected)
    assert_all_identical(into or expected, expected)
    assert runner()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_widening(tmp_path, runner, dtype):
    narrow = restore.cast(np.linspace(-9, 9, 3 * MIB), dtype)
    formats.write(tmp_path / "m.safetensors", {"w": narrow})
    assert_identical(restore.load(tmp_path / "m.safetensors", dtype="f4")["w"].result(), narrow.astype("f4"))
    assert runner()


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bfloat16"}, {"mmap": True}, {"max_bytes_per_second": 9e8}]
)
def test_damage_fails_only_its_own_tensor(model, arrays, runner, options):
    flip_bit(model, "huge", 5 * MIB)
    flip_bit(model, "small7")
    tensors = restore.load(model, **options)
    failed = {name for name, future in tensors.items() if future.exception()}
    assert failed == {"huge", "small7"} and "checksum" in str(tensors["huge"].exception()) and runner()


@pytest.mark.parametrize("options", [{}, {"verify": False}, {"mmap": True}, {"dtype": "float16"}])
def test_a_slice_of_rows(model, arrays, runner, options):
    wanted = slice(MIB // 2 + 1, 2 * MIB + 3)
    result = restore.load(model, ["huge"], slices={"huge": wanted}, **options)["huge"].result()
    assert_identical(result, arrays["huge"][wanted].astype(result.dtype))
    flip_bit(model, "huge", 9 * MIB - MIB // 4)
    error = restore.load(model, ["huge"], slices={"huge": wanted}, **options).exception()
    assert isinstance(error, restore.CorruptCheckpointError) == options.get("verify", True) and runner()


@pytest.mark.parametrize("options", [{}, {"mmap": True}])
def test_a_file_that_is_cut_short_meanwhile_is_an_error_and_no_signal(model, options):
    unstarted = planned(model, Selection(names=["huge"]), Options(**options))
    os.truncate(f"{model}.data-00000-of-00001", 5 * MIB)
    assert "rewriting it in place" in str(unstarted.start().exception(PATIENCE))


def test_overflows_and_non_finite_values_are_counted_in_the_same_pass(tmp_path, runner):
    values = np.zeros(2 * MIB, "f4")
    values[[5, -5]], values[MIB], values[7:10] = np.nan, -np.inf, 1e9
    formats.write(tmp_path / "m", {"long": values, "short": values[:8], "fine": values[10:20], "n": [1]})
    options = Options(count_non_finite=True, overflow="ignore")
    cast = planned(tmp_path / "m", Selection(dtype="float16"), options)
    cast.start().result()
    assert cast.overflows == {"long": 3, "short": 1} and cast.non_finite == {"long": (2, 4), "short": (1, 1)}
    with formats.open(tmp_path / "m") as checkpoint:
        checks = verify(checkpoint, finite=True)
        checks.tensors.result()
    assert checks.non_finite == {"long": (2, 1), "short": (1, 0)} and runner()


def test_waiters_go_first_and_take_turns_and_the_rest_go_in_file_order(tmp_path, runner):
    sizes = {"e": 1, "d": 9, "c": 1, "b": 1, "a": 1}
    formats.write(tmp_path / "m", {name: np.zeros(size * MIB, "u1") for name, size in sizes.items()})
    trace = Trace()
    paused = planned(tmp_path / "m", Selection(), Options(workers=1, trace=trace))
    paused.pause(math.inf)
    tensors = paused.start()
    tensors["d"].prioritize(), tensors["b"].prioritize()
    assert tensors.progress.bytes_done == 0
    paused.pause(0)
    tensors.result(PATIENCE)
    reads = sorted((x["ts"], x["name"]) for x in json.loads(trace.to_json())["traceEvents"] if x["ph"] == "X")
    assert "".join(name for _, name in reads) == "dbddeca" and runner()


def test_a_rate_cap_stops_in_the_middle_of_a_step(model):
    with restore.load(model, ["huge"], max_bytes_per_second=1) as tensors:
        while not tensors.progress.bytes_done:
            pass
        assert tensors.progress.bytes_done <= 4096


def test_nothing_writes_to_a_target_once_its_future_has_failed(model, arrays):
    for attempt in range(20):
        target = np.zeros_like(arrays["huge"])
        tensors = restore.load(model, into={"huge": target}, workers=3)
        while attempt % 2 and not tensors.progress.bytes_done:
            pass
        canceller = threading.Thread(target=tensors.cancel)
        canceller.start()
        tensors.exception(PATIENCE)
        target[:] = 7
        canceller.join()
        assert (target == 7).all()


def test_many_restores_with_waiters_pauses_and_cancels_at_once(model, arrays):
    def meddle(seed):
        chance = random.Random(seed)
        for _ in range(6):
            running = planned(model, Selection(), Options(workers=chance.choice([1, 2, 4])))
            tensors = running.start()
            running.pause(0)
            for name in chance.sample(list(arrays), 4):
                assert_identical(tensors[name].result(PATIENCE), arrays[name])
            if chance.random() < 0.5:
                tensors.cancel()
            for name, future in tensors.items():
                if not isinstance(future.exception(PATIENCE), restore.RestoreCancelledError):
                    assert_identical(future.result(), arrays[name])
        passed.append(seed)

    passed = []
    threads = [threading.Thread(target=meddle, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(passed) == 3


@pytest.mark.parametrize("seed", range(20))
def test_both_queues_give_one_order(seed):
    chance = random.Random(seed)
    first_steps = np.cumsum([0] + [chance.randint(1, 4) for _ in range(6)])
    steps = np.zeros(first_steps[-1], STEP)
    steps["needs_python"] = 1
    tried = step_queue.make_queue(np.zeros(1, ROW), steps, first_steps, np.zeros(1, np.int64), 0)
    queues, running, finished = (tried, step_queue.PythonQueue(first_steps)), [], []

    def both(method, *arguments):
        first, second = (getattr(queue, method)(*arguments) for queue in queues)
        assert first == second
        return first

    for unit in [chance.randrange(6) for _ in range(8)] + list(range(6)):
        both("add", unit, chance.random() < 0.3)
        for _ in range(chance.randrange(3)):
            if both("has_work", False):
                running.append(both("run", 0, 1, 0)[1])
        if running and chance.random() < 0.7:
            both("give_back", running.pop(chance.randrange(len(running))), True)
    while running or both("has_work", False):
        both("give_back", running.pop() if running else both("run", 0, 1, 0)[1], True)
        finished += both("finished")
    assert sorted(finished + both("finished")) == list(range(6))


class Staged(Destination):
    """Results that are reached only through windows, as a device's are."""

    is_borrowed = True

    def outputs(self, index, request):
        return {slot: self.Stream(recipe) for slot, recipe in enumerate(request.recipes)}

    class Stream:
        def __init__(self, recipe):
            self.array = np.zeros(recipe.shape, recipe.dtype)

        def window(self, start, nbytes):
            assert nbytes <= 8 * MIB
            return contextlib.nullcontext(self.array.reshape(-1).view("u1")[start : start + nbytes])

        def close(self):
            return self.array


def test_a_staged_destination_gets_plain_and_scattered_tensors(model, arrays):
    slices = {"large": np.s_[::2]}
    staged = planned(model, Selection(dtype="float64", slices=slices), Options(), Staged()).start().result()
    assert_all_identical(staged, {x: each[slices.get(x, ...)].astype("f8") for x, each in arrays.items()})


def mapped_file(array):
    with open("/proc/self/maps") as maps:
        for line in maps:
            low, high = (int(each, 16) for each in line.split()[0].split("-"))
            if low <= array.ctypes.data < high:
                return os.path.basename(line.split(maxsplit=5)[5:][0].strip()) if "/" in line else None


def test_mmap_gives_views_of_the_file_where_it_can_and_reads_the_rest(tmp_path, runner):
    stored = {"w": random_array("float32", (600, 700)), "cast": np.ones(9), "strided": np.arange(8), "b": [1]}
    formats.write(tmp_path / "m.safetensors", stored)
    options = {"dtype": {"cast": "f4"}, "slices": {"strided": np.s_[::2]}, "mmap": True}
    results = restore.load(tmp_path / "m.safetensors", **options).result()
    assert {name for name, each in results.items() if mapped_file(each) == "m.safetensors"} == {"w", "b"}
    assert_identical(results["w"], stored["w"])
    assert results["strided"].tolist() == [0, 2, 4, 6] and not results["w"].flags.writeable


def test_a_write_to_a_mapped_result_never_reaches_the_file(model, arrays):
    mine = restore.load(model, mmap=True, writable=True)["large"].result()
    mine[:] = 0
    assert_identical(restore.load(model, mmap=True)["large"].result(), arrays["large"])


def test_an_unaligned_tensor_is_read_and_not_mapped(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode().ljust(65)
    (tmp_path / "m.safetensors").write_bytes(
        (65).to_bytes(8, "little") + header + np.float32([1, 2]).tobytes()
    )
    result = restore.load(tmp_path / "m.safetensors", mmap=True)["w"].result()
    assert result.tolist() == [1, 2] and result.flags.aligned and not mapped_file(result)


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"dtype": "bfloat16"}])
def test_a_file_that_is_not_in_the_page_cache(model, arrays, runner, options):
    with open(f"{model}.data-00000-of-00001", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    expected = {name: restore.cast(each, options.get("dtype", "f4")) for name, each in arrays.items()}
    assert_all_identical(restore.load(model, **options).result(), expected)
    assert runner()


@pytest.mark.parametrize("checks", [False, True])
def test_a_file_cut_short_after_it_was_mapped_fails_its_tensors_and_not_the_process(tmp_path, arrays, checks):
    path = tmp_path / "m.safetensors"
    formats.write(path, {"w": arrays["huge"]})
    mapped = planned(path, Selection(), Options(mmap=True, verify=checks))
    os.truncate(path, path.stat().st_size - 8192)
    assert isinstance(mapped.start().exception(PATIENCE), formats.CheckpointError)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_chain_of_deltas(model, arrays, runner, dtype):
    version, base = {name: each.copy() for name, each in arrays.items()}, model
    for number in range(1, 4):
        for each in version.values():
            each[number :: 97 * number] += 1
        version["large"] = np.append(version["large"], np.float32([number]))
        formats.write(path := model.with_name(f"{number}.delta"), version, base=base)
        base = path
    expected = {name: restore.cast(each, dtype or "f4") for name, each in version.items()}
    assert_all_identical(restore.load(path, dtype=dtype).result(), expected)
    assert_identical(
        restore.load(path, slices={"huge": np.s_[70_001:]})["huge"].result(), version["huge"][70_001:]
    )
    assert runner()
