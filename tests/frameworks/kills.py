"""Kills a random rank at a random moment of saving, again and again, and resumes each time.

python -m tests.frameworks.kills [ROUNDS] [SEED]
"""

import gc
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings

import torch
import torch._dynamo  # which each rank would import anew
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

import formats
from savedmodel import CheckpointManager

_PATIENCE = 120
_FORK = multiprocessing.get_context("fork")


def state_at(step, mesh):
    table = torch.arange(1 << 16).view(-1, 64) + step
    return {
        "rows": distribute_tensor(table, mesh, [Shard(0)], src_data_rank=None),
        "shared": table[0].clone(),
        "own": step * 10 + dist.get_rank(),
        "ranks": mesh.size(),
    }


def run_rank(rank, count, directory, store, resumed, saved, seconds):
    """Checks the latest step, and saves until a save fails."""
    warnings.simplefilter("error")  # such as that for passing over a damaged step
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=count)
    mesh = DeviceMesh("cpu", list(range(count)))
    manager, state = CheckpointManager(directory, keep=1, distributed=True), state_at(0, mesh)
    step = manager.restore(state, allow_missing=True) or 0
    expected = state_at(step, mesh)
    assert step >= saved.value, f"step {saved.value} was reported as saved, but {step} is the latest"
    assert torch.equal(state["rows"].to_local(), expected["rows"].to_local())
    assert torch.equal(state["shared"], expected["shared"])
    assert state["own"] == (expected["own"] if state["ranks"] == count else rank)
    started = time.monotonic()
    manager.save(state_at(step + 1, mesh), step + 1).result()
    seconds.value = time.monotonic() - started
    resumed.release()
    manager = CheckpointManager(directory, keep=1, distributed=True, timeout=0.1 + 2 * seconds.value)
    for number in range(step + 2, sys.maxsize):
        if error := manager.save(state_at(number, mesh), number).exception():
            assert isinstance(error, formats.StorageError), error
            return
        saved.value = number


def kill_in_saves(rounds, seed):
    """Returns the last step. The steps advance, so each round has resumed from a new one."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    choices, saved = random.Random(seed), _FORK.Value("q", 0, lock=False)
    seconds = _FORK.Value("d", 0, lock=False)  # of one save
    with tempfile.TemporaryDirectory() as root:
        with CheckpointManager(f"{root}/warm") as manager:  # for the imports, too
            manager.save(state := {"a": torch.ones(1), "b": torch.ones(1)}, 0)
            manager.restore(state)
        gc.freeze()
        for number in range(rounds + 1):  # the last one checks what the one before has left
            count, resumed = choices.choice([2, 2, 3]), _FORK.Semaphore(0)
            arguments = count, f"{root}/run", f"{root}/store{number}", resumed, saved, seconds
            ranks = [_FORK.Process(target=run_rank, args=(rank, *arguments)) for rank in range(count)]
            try:
                for each in ranks:
                    each.start()
                assert all(resumed.acquire(timeout=_PATIENCE) for _ in ranks), (
                    f"round {number} did not resume"
                )
                time.sleep(choices.uniform(0, 2) * seconds.value)
                (victim := choices.choice(ranks)).kill()
                for each in ranks:
                    each.join(_PATIENCE)
                    assert each is victim or each.exitcode == 0, (
                        f"a survivor of round {number} failed or hung"
                    )
            finally:
                for each in ranks:
                    each.kill()
        return CheckpointManager(f"{root}/run").steps[-1]


if __name__ == "__main__":
    rounds, seed = map(int, [*sys.argv[1:], *["200", "0"][len(sys.argv) - 1 :]])
    print(f"{rounds} kills each left a step that restores. The last is {kill_in_saves(rounds, seed)}.")
