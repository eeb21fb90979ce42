"""What commit 06d4667 stored in tests/data/released-deltas. These must keep opening: never rewrite them.

It added version 1 of deltas and of their lines in the state file, and version 2 of the mapping note.
"""

from pathlib import Path

import ml_dtypes
import numpy as np

import formats
import savedmodel

DIRECTORY = Path(__file__).parent / "data" / "released-deltas"
LIST_STATE = [np.arange(3), {"epoch": 2}, ("x", None)]


def version(number):
    """Each differs from the last in a row, in an element, by growing, and in which tensors it has."""
    table = np.arange(64 * 8, dtype=np.float32).reshape(64, 8)
    table[:number] = -1
    half = np.ones(300, ml_dtypes.bfloat16)
    half[: 70 * number : 70] = 3
    return {
        "table": table,
        "half": half,
        "same": np.arange(5),
        "grown": np.arange(40 + number, dtype=np.int16),
        f"only_in_{number}": np.array(number == 2),
    }


def training_state(steps):
    """A PyTorch model with a tie and buffers, its optimizer and its scheduler, after some steps."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(steps):
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": steps}


def write_all():
    """Into the current directory."""
    import torch

    formats.write("v1/model.safetensors", version(1), metadata={"note": "é"})
    formats.write("v2/model.delta", version(2), base="v1/model.safetensors")
    formats.write("v3/model.delta", version(3), base="v2/model.delta")
    with savedmodel.CheckpointManager("run", full_every=10) as manager:
        for step in (1, 2, 3):
            manager.save(version(step), step=step)
    with savedmodel.CheckpointManager("list") as manager:
        manager.save(LIST_STATE, step=1)
    state = training_state(2)
    with savedmodel.CheckpointManager("pytorch") as manager:
        manager.save(state, step=2)
    torch.save({name: state[name].state_dict() for name in ("model", "optimizer", "scheduler")}, "answers.pt")
