from typing import Any

from typing_extensions import Buffer

def Queue(
    rows: Buffer,
    steps: Buffer,
    first_steps: Buffer,
    descriptors: Buffer,
    algorithm: int,
    chains: tuple[object, ...],
    /,
) -> Any:
    """A `restore.engine.step_queue.StepQueue`."""

def wait_for_finished_units() -> None:
    """Block until a native worker of any queue has finished a unit since the last call."""
