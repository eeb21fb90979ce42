"""A server that starts now serves what one that never stopped serves."""

import os
import random
import shutil

import numpy as np
import pytest

import savedmodel
from savedmodel.service.settings import Requirement
from savedmodel.service.versions import servable
from tests.savedmodel.service.drop_in.harness import ConfiguredServer, ModelServer, entry, write_config
from tests.savedmodel.service.harness import Line, Server, flip_bit, in_process, publish, until

DATA = "variables/variables.data-00000-of-00001"


def damage(directory):
    flip_bit(next(directory.rglob("*.data-*")), 0)


def without_mul(directory):
    graph = directory / "saved_model.pb"
    graph.write_bytes(graph.read_bytes().replace(b"\x12\x03Mul", b"\x12\x03Zzz"))


async def settled(manager, poller):
    await poller.rescan()
    while not manager.models["m"].is_settled:
        await manager.changed()
    default = manager.models["m"].default
    return default and default.version.number


@pytest.mark.parametrize("required", [(), (Requirement.SAME_TENSORS,)])
@pytest.mark.parametrize("seed", range(4))
async def test_each_version_is_compared_with_the_accepted_one_below_it(tmp_path, seed, required):
    """Versions come one or several at a time, and the newest may be withdrawn."""
    generator, stored = random.Random(seed), {}

    def expected():
        best = None
        for number, (nans, size, is_damaged) in sorted(stored.items()):
            follows = best is None or (nans <= stored[best][0] and (not required or size == stored[best][1]))
            best = number if follows and not is_damaged else best
        return best

    def add(number, nans, size, is_damaged):
        tensors = {name: np.full(size, np.nan if name in nans else 1.0) for name in "abc"}
        publish(tmp_path, "m", number, tensors, damage if is_damaged else None)
        stored[number] = nans, size, is_damaged

    add(0, set("abc"), 1, False)
    async with in_process(tmp_path, required=required) as (manager, poller, _):
        for number in range(1, 16):
            nans = {name for name in "abc" if generator.random() < 0.7}
            add(number, nans, generator.choice([1, 1, 2]), generator.random() < 0.2)
            if generator.random() < 0.2 and (withdrawn := expected()):
                assert await settled(manager, poller) == withdrawn
                shutil.rmtree(tmp_path / "m" / str(withdrawn))
                del stored[withdrawn]
            if generator.random() < 0.5:
                assert await settled(manager, poller) == expected()
                async with in_process(tmp_path, required=required) as (fresh, _, _):
                    history = [number for _, number in fresh.models["m"].history]
                    assert history == [expected()]  # and no other version answered for a moment


async def test_a_start_loads_only_the_versions_that_it_has_to(tmp_path, caplog):
    def loads():
        found = [each.version for each in caplog.records if getattr(each, "event", "") == "loading"]
        caplog.clear()
        return found

    caplog.set_level("INFO", "savedmodel.service")
    for number in range(1, 9):
        publish(tmp_path, "m", number, {"w": np.ones(1)})
    for options, expected in [({}, [8]), ({"required": [Requirement.SAME_TENSORS]}, [1, 8])]:
        async with in_process(tmp_path, **options):
            assert loads() == expected
    publish(tmp_path, "m", 9, {"w": np.full(1, np.nan)})
    async with in_process(tmp_path, memory_limit=100):  # which has room for one version at a time
        assert loads() == [9, 8]


async def test_a_refusal_stands_when_the_good_versions_are_deleted(tmp_path):
    good = publish(tmp_path, "m", 1, {"w": np.ones(1)})
    publish(tmp_path, "m", 2, {"w": np.full(1, np.nan)})
    async with in_process(tmp_path) as (manager, poller, _):
        shutil.rmtree(good)
        publish(tmp_path, "m", 3, {"w": np.full(1, np.nan)})
        assert await settled(manager, poller) == 1


async def test_a_predecessor_that_cannot_be_read_is_not_passed_over(tmp_path, monkeypatch):
    def open_unless_first(path, chain):
        if path.endswith("m/1/"):
            raise OSError("the disk is away")
        return open_alone(path, chain)

    publish(tmp_path, "other", 1, {"w": np.ones(1)})
    publish(tmp_path, "m", 1, {"w": np.ones(1)})
    publish(tmp_path, "m", 2, {"w": np.full(1, np.nan)})
    open_alone = servable.open_alone
    monkeypatch.setattr(servable, "open_alone", open_unless_first)
    async with in_process(tmp_path) as (manager, poller, _):
        assert await settled(manager, poller) is None
        assert "compared with version 1" in str(manager.models["m"].errors[2])
        monkeypatch.setattr(servable, "open_alone", open_alone)
        manager.retry()
        manager.reconsider()
        assert await settled(manager, poller) == 1


def spoiled(number, how):
    """The arguments of `publish` for a `Line`."""
    if how == "weights only":
        return ({"slope": np.ones(4)},)
    line = Line(number, 5 if how == "wider" else 4)
    if how == "nan":
        line.slope.assign(np.float32([number, np.nan, 0, 0]))
    return line, {"damaged": damage, "unknown op": without_mul}.get(how)


@pytest.mark.heavy
@pytest.mark.parametrize(("seed", "options"), [(0, []), (1, ["--require", "same-tensors"])])
def test_a_server_that_is_killed_at_random_agrees_with_one_that_is_not(tmp_path, seed, options):
    generator, good = random.Random(seed), 1
    kinds = ["good", "good", "wider", "nan", "nan", "damaged", "unknown op", "weights only"]
    publish(tmp_path, "m", 1, Line(1))
    with Server(tmp_path, *options) as steady:
        steady.wait_for("m", 1)
        for first in range(2, 22, 5):
            with Server(tmp_path, *options) as restarted:
                until(lambda: restarted.request("/readyz").status == 200)
                assert restarted.answer("m") == steady.answer("m") == good
                for number in range(first, first + 5):
                    how = generator.choice(kinds)
                    publish(tmp_path, "m", number, *spoiled(number, how))
                    good = number if how == "good" or (how == "wider" and not options) else good
                    if generator.random() < 0.3:
                        restarted.wait_for_scans()
            steady.wait_for_scans()
        with Server(tmp_path, *options, poll=0) as restarted:
            until(lambda: restarted.request("/readyz").status == 200)
            assert restarted.answer("m") == steady.answer("m") == good


@pytest.mark.heavy
def test_model_server_starts_below_any_number_of_bad_versions(tmp_path):
    publish(tmp_path, "m", 1, Line(1))
    for number, how in enumerate(["nan", "damaged", "unknown op", "weights only"] * 2, 2):
        publish(tmp_path, "m", number, *spoiled(number, how))
    flags = ["--model_name=m", f"--model_base_path={tmp_path / 'm'}", "--file_system_poll_wait_seconds=0"]
    with ModelServer(tmp_path, *flags) as server:
        assert server.answer("m") == 1


@pytest.mark.heavy
def test_a_start_loads_the_versions_that_have_labels_and_judges_pinned_ones(tmp_path):
    for model in ("m", "pinned"):
        publish(tmp_path, model, 1, Line(1))
    publish(tmp_path, "m", 2, Line(2))
    publish(tmp_path, "pinned", 2, *spoiled(2, "nan"))
    write_config(tmp_path, entry(tmp_path, "m", stable=1), entry(tmp_path, "pinned", [2]))
    with ConfiguredServer(tmp_path) as server:
        until(lambda: server.request("/readyz").status == 200)
        assert (server.answer("m"), server.answer("m/labels/stable")) == (2, 1)
        assert "NaN where version 1 has none" in server.failure("pinned", 2)


def test_what_calls_wrote_outlives_changes_that_leave_the_model_alone(server, name, tmp_path):
    def count():
        return server.json(f"/v1/models/{name}:predict", {"signature_name": "count", "inputs": {}})["outputs"]

    def after(change, *arguments):
        loads = len(server.logged("live", model=name))
        change(*arguments)
        until(lambda: len(server.logged("live", model=name)) > loads)
        return count()

    directory = server.serve(name, 1, Line(1))
    assert count() == 1
    assert after((directory / "README.md").write_text, "owner: ops") == 2
    assert after(os.utime, directory / DATA) == 3
    savedmodel.save(Line(7), tmp_path / "other")
    other_weights = tmp_path / "other/variables", directory / "variables"
    assert after(lambda: shutil.copytree(*other_weights, dirs_exist_ok=True)) == 1
