"""Two ranks save and resume, beside PyTorch's DCP and Orbax. A time is that of the slower rank."""

import functools
import itertools
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import savedmodel
from benchmarks.harness import Row, Timings, bytes_read, ratios, touch_free_memory, trim_allocator, warm
from restore.engine.memory import allocate
from tests.frameworks.job import Job

# How many tensors, of which shape. The first is 512 MiB.
_LARGE, _SMALL = (32, (2048, 2048)), (2000, (64, 64))
_BLOCKS, _WIDTH = 6, 788  # of a transformer that has 512 MiB together with AdamW's moments
_TOUCHED_BYTES = 1 << 30  # by each rank
_Times = dict[str, list[float]]


def run(directory: Path, repeats: int) -> list[Row]:
    with Job(2) as job:
        by_rank = job(_pytorch, directory, repeats)
    with Job(2) as job:
        resumes = job(_training_resumes, directory / "training", repeats)
        by_rank = [x | y for x, y in zip(by_rank, resumes, strict=True)]
    with Job(3) as job:
        read = sum(job(_bytes_read_in_resume, directory / "ours"))
    stored = sum(path.stat().st_size for path in (directory / "ours").iterdir())
    with Job(2, "jax") as job:
        by_rank = [x | y for x, y in zip(by_rank, job(_jax, directory, repeats), strict=True)]
    times = {name: Timings(list(map(max, *(each[name] for each in by_rank)))) for name in by_rank[0]}

    def row(case: str, top: str, bottom: str, **bound: Any) -> Row:
        note = f"{times[top].note}, {times[bottom].note}"
        return Row(f"2 ranks, {case}", ratios(times[top].seconds, times[bottom].seconds), note=note, **bound)

    return [
        row("a save's pause for 512 MiB, over `dcp.async_save`'s", "pause", "DCP pause", at_most=0.5),
        row("saving 2,000 small tensors: speed over DCP", "DCP small", "small", at_least=2),
        row("resuming FSDP2 and a new AdamW, 512 MiB: speed over DCP", "DCP job 0", "job 0", at_least=2),
        row("resuming that job's rows as columns: speed over DCP", "DCP job 1", "job 1", at_least=2),
        row("refilling 512 MiB of allocated tensors: speed over DCP", "DCP rows", "rows", at_least=2),
        row("refilling their rows as columns: speed over DCP", "DCP columns", "columns", at_least=2),
        row("the limit of both, a bare read into fresh memory: speed over DCP", "DCP rows", "bare"),
        row("resuming 512 MiB in JAX: speed over Orbax", "Orbax", "jax", at_least=2),
        Row("2 ranks' rows resumed on 3: bytes that all read over the step", [read / stored], at_most=1.25),
    ]


def _race(
    contenders: Mapping[str, Callable[[], Any]],
    repeats: int,
    barrier: Callable[[], object],
    before: Callable[[], object],
) -> _Times:
    """As `harness.race`, but on every rank. A future is waited for after the clock has stopped."""
    times: _Times = {name: [] for name in contenders}
    names = deque(contenders)
    for _ in range(repeats + 1):
        for name in names:
            trim_allocator()
            barrier()
            before()
            barrier()
            touch_free_memory(_TOUCHED_BYTES)
            barrier()
            started = time.perf_counter()
            result = contenders[name]()
            times[name].append(time.perf_counter() - started)
            barrier()  # or freeing the result would slow a rank that is still timed
            getattr(result, "result", dict)()
            del result
        names.rotate()
    return {name: seconds[1:] for name, seconds in times.items()}


def _state(count: int, shape: tuple[int, int], axis: int, scale: int) -> dict[str, Any]:
    import torch
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    mesh = DeviceMesh("cpu", list(range(torch.distributed.get_world_size())))
    table = torch.arange(shape[0] * shape[1], dtype=torch.float32).view(shape)
    return {
        f"layer{at}": distribute_tensor((table + at) * scale, mesh, [Shard(axis)], src_data_rank=None)
        for at in range(count)
    }


def _bytes_read_in_resume(directory: Path) -> int:
    manager, live = savedmodel.CheckpointManager(directory, distributed=True), _state(*_LARGE, 0, 0)
    manager.restore(live)  # which also reads the modules that it imports
    before = bytes_read()
    manager.restore(live)
    return bytes_read() - before


def _pytorch(directory: Path, repeats: int) -> _Times:
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    ours, theirs = directory / "ours", directory / "dcp"
    manager, steps = savedmodel.CheckpointManager(ours, keep=1, distributed=True), itertools.count()

    def before_saves() -> None:
        if dist.get_rank() == 0:
            shutil.rmtree(theirs, ignore_errors=True)
            os.sync()

    def before_resumes() -> None:
        if dist.get_rank() == 0:
            warm(directory)

    state = _state(*_SMALL, 0, 1)
    saves: dict[str, Callable[[], Any]] = {
        "small": lambda: manager.save(state, next(steps)).result(),
        "DCP small": lambda: dcp.save(state, checkpoint_id=theirs),
    }
    times = _race(saves, repeats, dist.barrier, before_saves)
    state = _state(*_LARGE, 0, 1)
    # DCP's writer runs collectives, which must not pair with our barriers.
    group = dist.new_group()
    saves = {
        "pause": lambda: manager.save(state, next(steps)),
        "DCP pause": lambda: dcp.async_save(state, checkpoint_id=theirs, process_group=group),
    }
    times |= _race(saves, repeats, dist.barrier, before_saves)
    dcp.save(state, checkpoint_id=(theirs := directory / "dcp-resumed"))
    own_file = sorted(ours.glob("*.data-*"))[dist.get_rank()]
    for axis, layout in enumerate(["rows", "columns"]):
        live, peers = _state(*_LARGE, axis, 0), _state(*_LARGE, axis, 0)
        resumes: dict[str, Callable[[], Any]] = {
            layout: functools.partial(manager.restore, live),
            f"DCP {layout}": functools.partial(dcp.load, peers, checkpoint_id=theirs),
        }
        if layout == "rows":
            resumes["bare"] = functools.partial(_bare_read, own_file)
        times |= _race(resumes, repeats, dist.barrier, before_resumes)
        for name, saved in _state(*_LARGE, axis, 1).items():
            assert all(torch.equal(each[name].to_local(), saved.to_local()) for each in (live, peers))
    return times


def _new_job(axis: int) -> dict[str, Any]:
    """As a job has them at its start: the model is initialized, and the optimizer has no state."""
    import torch
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DeviceMesh, Shard

    mesh = DeviceMesh("cpu", list(range(torch.distributed.get_world_size())))
    blocks = [torch.nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH) for _ in range(_BLOCKS)]
    for module in (*blocks, model := torch.nn.Sequential(*blocks)):
        fully_shard(module, mesh=mesh, shard_placement_fn=lambda each: Shard(min(axis, each.ndim - 1)))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def _training_resumes(directory: Path, repeats: int) -> _Times:
    """DCP follows its tutorial, in which `get_state_dict` first gives the optimizer a state to be filled."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_of(job: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(*job.values()), strict=True))

    def with_dcp() -> None:
        dcp.load(state := state_of(live), checkpoint_id=directory / "dcp")
        set_state_dict(*live.values(), **state)

    def start_anew(axis: int) -> None:
        live.update(_new_job(axis))
        if dist.get_rank() == 0:
            warm(directory)

    def values(job: dict[str, Any]) -> list[Any]:
        moments = job["optimizer"].state
        pairs = ((x, moments[x]["exp_avg"], moments[x]["exp_avg_sq"]) for x in job["model"].parameters())
        return [each.full_tensor() for each in itertools.chain(*pairs)]

    live, times = _new_job(0), _Times()
    for parameter in live["model"].parameters():
        parameter.grad = parameter.detach() + 1
    live["optimizer"].step()
    manager, saved = savedmodel.CheckpointManager(directory / "ours", distributed=True), values(live)
    manager.save(live, 1).result()
    dcp.save(state_of(live), checkpoint_id=directory / "dcp")
    for axis in (0, 1):
        resumes = {f"job {axis}": functools.partial(manager.restore, live), f"DCP job {axis}": with_dcp}
        for resume in resumes.values():
            start_anew(axis)
            resume()
            assert all(map(torch.equal, values(live), saved))
        times |= _race(resumes, repeats, dist.barrier, functools.partial(start_anew, axis))
    return times


def _bare_read(path: Path) -> object:
    """The limit: one rank's bytes come into fresh memory, unchecked, and go no further."""
    with path.open("rb", buffering=0) as file:
        file.readinto((memory := allocate(path.stat().st_size)).data)
    return memory


def _jax(directory: Path, repeats: int) -> _Times:
    import jax
    import orbax.checkpoint as ocp
    from jax.experimental.multihost_utils import sync_global_devices

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("rows",)), jax.P("rows"))  # type: ignore[arg-type]
    count, shape = _LARGE
    make = jax.jit(lambda seed: jax.random.uniform(jax.random.key(seed), shape), out_shardings=rows)
    state, directory = {f"layer{at}": make(at) for at in range(count)}, directory / "jax"
    like = {name: jax.ShapeDtypeStruct(shape, "float32", sharding=rows) for name in state}
    manager, orbax = (
        savedmodel.CheckpointManager(directory / "ours", distributed=True),
        ocp.StandardCheckpointer(),
    )
    manager.save(state, 1).result()
    orbax.save(directory / "orbax", state)
    orbax.wait_until_finished()
    resumes: dict[str, Callable[[], Any]] = {
        "jax": lambda: jax.block_until_ready(manager.load(like=like)),
        "Orbax": lambda: jax.block_until_ready(orbax.restore(directory / "orbax", like)),
    }
    for resume in resumes.values():  # by local shards, since overlapping collectives can deadlock on CPUs
        for name, array in resume().items():
            pairs = zip(array.addressable_shards, state[name].addressable_shards, strict=True)
            assert all((x.data == y.data).all() for x, y in pairs)

    def before() -> None:
        if jax.process_index() == 0:
            warm(directory)

    return _race(resumes, repeats, lambda: sync_global_devices("race"), before)
