"""A run's directory, whose steps are served as versions."""

import numpy as np
import pytest

import savedmodel
from tests.savedmodel.service.harness import PATIENCE, Server, in_process, publish, until


def state(step):
    table = np.zeros((4096, 64), np.float32)
    table[:step] = 1
    return {"model": {"table": table, "head": {"bias": np.ones(3)}}, "optimizer": {"moment": table + 2}}


def test_a_run_is_served_as_it_trains(server, name):
    run = savedmodel.CheckpointManager(server.root / name, keep=2, full_every=3)
    with run, savedmodel.connect(server.socket, timeout=PATIENCE) as client:
        for step in range(1, 8):
            run.save(state(step), step=step).result()
            tensors = client.tensors(name, step).result()
            assert set(tensors) == {"model.table", "model.head.bias", "optimizer.moment"}
            np.testing.assert_array_equal(tensors["model.table"], state(step)["model"]["table"])
            server.wait_for(name, step)
        run.save(state(60), step=6, overwrite=True).result()  # the run has gone back
        until(lambda: client.tensors(name).version == 6)
        assert client.tensors(name)["model.table"].result().sum() == 60 * 64
        run.save(state(1) | {"optimizer": {"moment": np.full(1, np.nan)}}, step=8).result()
        assert "NaN" in server.failure(name, 8)


@pytest.mark.parametrize(("allow_nan", "live"), [(False, []), (True, [4])])
async def test_a_start_refuses_a_diverged_run_that_has_pruned_its_good_steps(tmp_path, allow_nan, live):
    publish(tmp_path, "other", 1, {"w": np.ones(1)})
    with savedmodel.CheckpointManager(tmp_path / "run", keep=2) as run:
        for step, value in enumerate([1, np.nan, np.nan, np.nan], 1):
            run.save({"w": np.float32([value])}, step=step)
    async with in_process(tmp_path, allow_nan=allow_nan) as (manager, *_):
        model = manager.models["run"]
        assert list(model.live) == live and (allow_nan or "'w': 1 NaN" in str(model.errors[4]))


@pytest.mark.heavy
def test_a_subtree_and_the_config_beside_the_steps(tmp_path):
    with savedmodel.CheckpointManager(tmp_path / "run", full_every=4) as run:
        for step in (1, 2):
            run.save(state(step), step=step).result()
        (tmp_path / "run/config.json").write_text("{}")
        with Server(tmp_path, "--subtree", "model") as server, savedmodel.connect(server.socket) as client:
            server.wait_for("run", 2)
            read = server.metric('restored_bytes_total{model="run"}')
            run.save(state(3), step=3).result()
            server.wait_for("run", 3)
            assert server.metric('restored_bytes_total{model="run"}') - read < 10_000
            expected = {"table": state(3)["model"]["table"], "head.bias": np.ones(3)}
            np.testing.assert_equal(client.tensors("run").result(), expected)
            assert client.files("run") == {"config.json": b"{}"}


@pytest.mark.heavy
def test_a_load_finishes_though_its_step_is_pruned(tmp_path):
    with Server(tmp_path, "--load-rate", "2MB") as server:
        with savedmodel.CheckpointManager(tmp_path / "run", keep=1) as run:
            run.save(state(1), step=1).result()
            server.wait_for("run", 1)
            run.save(state(2), step=2).result()
            savedmodel.connect(server.socket).tensors("run", 2)  # which returns once its files are open
            run.save(state(3), step=3).result()
        server.wait_for("run", 3)
        assert server.logged("live", version=2)
