"""The time to a first token, beside Transformers' `from_pretrained`. We check a SHA-256 in every row.

From the Hub, each sample is a new process, and the model has GPT-2's shapes, 475 MiB in float32. The mixture
of experts is a Mixtral of 1 GiB in bfloat16, in a directory. Both have random weights.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import savedmodel
from benchmarks.harness import MIB, Process, Row, Timings, race, ratios, touch_free_memory, warm
from benchmarks.paced_hub import NAME, PacedHub

_MOST_REPEATS = 3  # a round takes half a minute
_IMPORTS = "import transformers.models.gpt2.modeling_gpt2; from transformers import AutoModelForCausalLM"
_STARTS = {
    "ours": f"import savedmodel; model = savedmodel.from_pretrained({NAME!r})",
    "theirs": f"import transformers; model = transformers.AutoModelForCausalLM.from_pretrained({NAME!r})",
}
_TOKEN = "import torch; answer = model.generate(torch.arange(8)[None], max_new_tokens=1)[0, -1].item()"


def run(directory: Path, repeats: int) -> list[Row]:
    os.environ["XDG_CACHE_HOME"] = str(directory / "records")
    with Process() as ours, Process() as theirs:
        ours(_write_models, directory)
        rows = _expert_rows(directory / "experts", repeats, ours, theirs)
    shutil.rmtree(directory / "experts")
    return _hub_rows(directory, min(repeats, _MOST_REPEATS)) + rows


def _lead(case: str, theirs: Timings, ours: Timings, at_least: float | None, note: str = "") -> Row:
    samples, note = ratios(theirs.seconds, ours.seconds), f"{theirs.note}, {ours.note}{note}"
    return Row(f"{case}: lead over Transformers", samples, at_least=at_least, note=note)


def _write_models(directory: Path) -> None:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.GPT2LMHeadModel(transformers.GPT2Config()).save_pretrained(directory / "gpt2")
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 6, "vocab_size": 1024}
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).bfloat16()
    noise = (torch.randn(1024) * 0.02).bfloat16()  # drawing each weight would take longer than the race
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.view(-1, 1024).copy_(noise)
    model.save_pretrained(directory / "experts")
    with (directory / "experts/model.safetensors").open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    (directory / "experts/SHA256SUMS").write_text(f"{digest}  model.safetensors\n")


# ---- From a new process


def _hub_rows(directory: Path, repeats: int) -> list[Row]:
    times = {(cache, name): Timings() for cache in ("empty", "full") for name in _STARTS}
    tokens = set()
    with PacedHub(directory / "gpt2") as hub:
        imports, _ = _time_program(f"{_IMPORTS}; answer = 0", hub, directory / "unused")
        hub.bytes_per_second = (directory / "gpt2/model.safetensors").stat().st_size / imports
        for round_number in range(repeats):
            for name in sorted(_STARTS, reverse=bool(round_number % 2)):
                for cache in "empty", "full":
                    seconds, token = _time_program(f"{_STARTS[name]}; {_TOKEN}", hub, directory / "home")
                    times[cache, name].seconds.append(seconds)
                    tokens.add(token)
                shutil.rmtree(directory / "home")
    if len(tokens) > 1:
        raise AssertionError(f"the contenders disagree on the token: {tokens}")
    link = f"; {hub.bytes_per_second / 1e6:.0f} MB/s"
    return [
        _lead("new process, empty cache", times["empty", "theirs"], times["empty", "ours"], 1.6, link),
        _lead("new process, full cache", times["full", "theirs"], times["full", "ours"], 1.0),
    ]


def _time_program(program: str, hub: PacedHub, home: Path) -> tuple[float, bytes]:
    """Until it prints its `answer`."""
    settings = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    settings |= {"HF_ENDPOINT": hub.endpoint, "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    settings |= {"HF_HOME": str(home), "XDG_CACHE_HOME": str(home), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, "-c", f"{program}; print(answer, flush=True); import os; os._exit(0)"]
    touch_free_memory()
    started = time.perf_counter()
    with subprocess.Popen(
        command, env=settings | {"TRANSFORMERS_VERBOSITY": "error"}, stdout=subprocess.PIPE
    ) as child:
        answer, seconds = child.stdout.readline(), time.perf_counter() - started
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return seconds, answer


# ---- A mixture of experts, after the imports


def _expert_rows(model: Path, repeats: int, ours: Process, theirs: Process) -> list[Row]:
    loaders = {"load": _load, "from_pretrained": savedmodel.from_pretrained, "theirs": _by_transformers}
    times = {}
    for name in "load", "from_pretrained":
        contenders = {each: partial(_first_token, loaders[each], model) for each in (name, "theirs")}
        processes = {name: ours, "theirs": theirs}
        times[name] = race(contenders, repeats, lambda _: warm(model), processes.__getitem__)
    rows = []
    for name, timings in times.items():
        case, has_target = f"experts through {name}", name == "load"
        extra = [each / MIB for each in timings[name].extra_bytes]
        rows.append(_lead(case, timings["theirs"], timings[name], 2.0 if has_target else None))
        rows.append(Row(f"{case}: peak beyond the result", extra, " MiB", at_most=64 if has_target else None))
    return rows


def _load(path: Path) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    import savedmodel.torch

    with savedmodel.torch.empty_parameters():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
    savedmodel.torch.load(model.eval(), path).result()
    return model


def _by_transformers(path: Path) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(path)


def _first_token(loader: Callable[[Path], Any], path: Path) -> Callable[[], Any]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()

    def timed() -> Any:
        model = loader(path)
        with torch.no_grad():
            model(torch.tensor([[1]]))
        return SimpleNamespace(model=model, nbytes=sum(each.nbytes for each in model.parameters()))

    return timed
