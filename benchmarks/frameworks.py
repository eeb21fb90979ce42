"""PyTorch and JAX models, beside `from_pretrained`, Orbax and PyTorch's own background save.

The model has GPT-2's shapes and random weights, 475 MiB in float32. The CUDA rows appear only with a GPU.
"""

import itertools
import os
import shutil
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import formats
import restore
import savedmodel
from benchmarks.harness import MIB, Process, Row, Timings, evict, race, ratios, warm

_PROMPT_TOKENS = 256
_MOST_SLOW_REPEATS = 3  # of the races whose rounds take seconds
_SHARDED_SHAPE, _SHARDED_COUNT = (2048, 4096), 16
_EIGHT_DEVICES = "--xla_force_host_platform_device_count=8"


def run(directory: Path, repeats: int) -> list[Row]:
    model = directory / "gpt2"
    with Process() as ours, Process() as waiting, Process() as theirs:
        with ThreadPoolExecutor() as threads:  # the imports take longer than any race
            list(threads.map(lambda process: process(_import_transformers), (ours, waiting, theirs)))
        ours(_write_model, model)
        rows = _loading_rows(model, repeats, {"ours": ours, "waiting": waiting, "theirs": theirs})
        rows += _pause_rows(directory, repeats, {"ours": ours, "theirs": theirs})
        if ours(_has_gpu):
            rows += _cuda_rows(model, repeats)
    return rows + _jax_rows(directory / "jax", repeats)


def _ratio(case: str, top: Timings, bottom: Timings, **bound: Any) -> Row:
    return Row(case, ratios(top.seconds, bottom.seconds), note=f"{top.note}, {bottom.note}", **bound)


# ---- Loading a Transformers model


def _loading_rows(model: Path, repeats: int, processes: dict[str, Process]) -> list[Row]:
    loaders = {"ours": _load, "waiting": partial(_load, waits=True), "theirs": _from_pretrained}
    casts = {name: partial(_cast, loaders[name], model) for name in ("waiting", "theirs")}
    cast = race(casts, repeats, lambda _: warm(model), processes.__getitem__)
    firsts = {name: partial(_first_output, loader, model) for name, loader in loaders.items()}
    first = race(firsts, repeats, lambda _: evict(model), processes.__getitem__)
    extra = [each / MIB for each in cast["waiting"].extra_bytes]
    cold = "first output, cache evicted: lead over"
    return [
        _ratio("load as bfloat16: lead over from_pretrained", cast["theirs"], cast["waiting"], at_least=2.0),
        Row("load as bfloat16: peak beyond the result", extra, " MiB", at_most=64),
        _ratio(f"{cold} from_pretrained", first["theirs"], first["ours"], at_least=1.0),
        _ratio(f"{cold} waiting for all first", first["waiting"], first["ours"], at_least=1.0),
    ]


def _import_transformers() -> None:
    import transformers.models.gpt2.modeling_gpt2

    transformers.logging.disable_progress_bar()


def _write_model(path: Path) -> None:
    import transformers

    transformers.GPT2LMHeadModel(transformers.GPT2Config()).save_pretrained(path)
    os.sync()


def _load(path: Path, dtype: str, waits: bool = False) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    import savedmodel.torch

    with savedmodel.torch.empty_parameters():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
    loading = savedmodel.torch.load(model.eval(), path, dtype=dtype)
    if waits:
        loading.result()
    return model


def _from_pretrained(path: Path, dtype: str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)


def _cast(loader: Callable[..., Any], path: Path) -> Callable[[], Any]:
    def timed() -> Any:
        model = loader(path, "bfloat16")
        return SimpleNamespace(model=model, nbytes=sum(each.nbytes for each in model.parameters()))

    return timed


def _first_output(loader: Callable[..., Any], path: Path) -> Callable[[], Any]:
    import torch

    @torch.no_grad()
    def timed() -> Any:
        model = loader(path, "float32")
        return model, model(torch.arange(_PROMPT_TOKENS)[None], logits_to_keep=1)

    return timed


# ---- The pause of a save


def _pause_rows(directory: Path, repeats: int, processes: dict[str, Process]) -> list[Row]:
    def settle(_: str) -> None:
        for process in processes.values():
            process(_finish_saves)
        shutil.rmtree(directory / "saves", ignore_errors=True)

    savers = {"ours": _manager_save, "theirs": _async_save}
    contenders = {name: partial(_pause, saver, directory) for name, saver in savers.items()}
    times = race(contenders, min(repeats, _MOST_SLOW_REPEATS), settle, processes.__getitem__)
    settle("")
    return [_ratio("a save's pause: time over dcp.async_save", times["ours"], times["theirs"], at_most=1.0)]


_saves: list[Any] = []


def _finish_saves() -> None:
    while _saves:
        _saves.pop().result()


def _pause(saver: Callable[[Any, Path], Any], directory: Path) -> Callable[[], Any]:
    model, numbers = _load(directory / "gpt2", "float32", waits=True), itertools.count()
    return lambda: _saves.append(saver(model, directory / "saves" / f"{saver.__name__}{next(numbers)}"))


def _manager_save(model: Any, path: Path) -> Any:
    return savedmodel.CheckpointManager(path).save({"model": model}, step=1)


def _async_save(model: Any, path: Path) -> Any:
    import torch.distributed.checkpoint as dcp

    warnings.simplefilter("ignore")  # that there is only one rank
    return dcp.async_save({"model": model.state_dict()}, checkpoint_id=path, no_dist=True)


# ---- A sharded JAX restore


def _jax_rows(directory: Path, repeats: int) -> list[Row]:
    with Process() as ours, Process() as theirs:
        theirs(_write_sharded, directory)
        contenders = {"ours": partial(_jax_load, directory), "theirs": partial(_orbax_restore, directory)}
        processes = {"ours": ours, "theirs": theirs}
        times = race(
            contenders,
            min(repeats, _MOST_SLOW_REPEATS),
            lambda name: warm(directory / name),
            processes.__getitem__,
        )
    case = "512 MiB on eight devices, half by rows and half by columns: lead over Orbax"
    return [_ratio(case, times["theirs"], times["ours"], at_least=3.0)]


def _sharded_like() -> dict[str, Any]:
    os.environ["XLA_FLAGS"] = _EIGHT_DEVICES
    import jax

    mesh, specs = jax.make_mesh((8,), ("model",)), (jax.P("model"), jax.P(None, "model"))
    return {
        f"w{number}": jax.ShapeDtypeStruct(
            _SHARDED_SHAPE, "float32", sharding=jax.NamedSharding(mesh, specs[number % 2])
        )
        for number in range(_SHARDED_COUNT)
    }


def _write_sharded(directory: Path) -> None:
    """Orbax reads its own format, saved in the same shardings."""
    like = _sharded_like()
    import jax
    import numpy as np
    import orbax.checkpoint as ocp

    random = np.random.default_rng(0)
    arrays = {name: random.random(_SHARDED_SHAPE, np.float32) for name in like}
    formats.write(directory / "ours/model", arrays)
    with ocp.StandardCheckpointer() as checkpointer:
        sharded = {name: jax.device_put(arrays[name], each.sharding) for name, each in like.items()}
        checkpointer.save(directory / "theirs", sharded)
    os.sync()


def _jax_load(directory: Path) -> Callable[[], Any]:
    like = _sharded_like()
    import savedmodel.jax

    return lambda: savedmodel.jax.load(directory / "ours/model", like).result()


def _orbax_restore(directory: Path) -> Callable[[], Any]:
    like = _sharded_like()
    import jax
    import orbax.checkpoint as ocp

    checkpointer = ocp.StandardCheckpointer()
    return lambda: jax.block_until_ready(checkpointer.restore(directory / "theirs", like))


# ---- To a GPU


def _has_gpu() -> bool:
    import torch

    return bool(torch.cuda.is_available())


def _cuda_rows(model: Path, repeats: int) -> list[Row]:
    path = model / "model.safetensors"
    contenders = {name: partial(_to_cuda, name, path) for name in ("ours", "safetensors", "host", "pinned")}
    times = race(contenders, repeats, lambda _: warm(model))
    slower = Timings(list(map(max, times["host"].seconds, times["pinned"].seconds)))
    return [
        _ratio("to CUDA: lead over safetensors", times["safetensors"], times["ours"], at_least=2.0),
        _ratio(
            "to CUDA: time over the slower of a host restore and a pinned copy",
            times["ours"],
            slower,
            at_most=1.25,
        ),
    ]


def _to_cuda(contender: str, path: Path) -> Callable[[], Any]:
    import safetensors.torch
    import torch

    pinned = torch.empty(path.stat().st_size, dtype=torch.uint8, pin_memory=True)
    work = {
        "ours": lambda: restore.load(path, framework="torch", device="cuda").result(),
        "safetensors": lambda: safetensors.torch.load_file(path, device="cuda"),
        "host": lambda: restore.load(path).result(),
        "pinned": lambda: pinned.to("cuda", non_blocking=True),
    }[contender]

    def timed() -> Any:
        kept = [work()]  # in a list, since the harness would compare a mapping's values on the host
        torch.cuda.synchronize()
        return kept

    return timed
