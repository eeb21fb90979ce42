"""Runs each function of the `*_cases` modules as a test, in one subprocess that imports the frameworks."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.oracle import Oracle

pytestmark = pytest.mark.heavy


def cases(subject):
    source = Path(__file__).with_name(f"{subject}_cases.py").read_text()
    names = re.findall(r"(?m)^def test_(\w+)", source)
    return pytest.mark.parametrize("case", [(subject, name) for name in names], ids=names)


def run_case(subject, name, directory):
    os.environ.update(XLA_FLAGS="--xla_force_host_platform_device_count=8", JAX_PLATFORMS="cpu")
    os.chdir(directory)
    try:
        getattr(importlib.import_module(f"tests.frameworks.{subject}_cases"), f"test_{name}")()
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(str(failure)) from failure


def has_gpu():
    import torch

    return torch.cuda.is_available()


@pytest.fixture(scope="module")
def process():
    """Apart from the session's oracle, because JAX fixes its number of devices when it starts."""
    runner = Oracle()
    yield runner
    runner.close()


@cases("exchange")
def test_exchange(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("pytorch")
def test_pytorch(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("swap")
def test_swaps(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("private")
def test_private_apis(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("library")
def test_libraries(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("sharing")
def test_sharing(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("own_code")
def test_own_code(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("device")
def test_devices(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("matching")
def test_matching(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("jax")
def test_jax(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("orbax")
def test_orbax(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("training")
def test_training(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("hub")
def test_hub(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@cases("pretrained")
def test_pretrained(process, case, tmp_path):
    process(run_case, *case, tmp_path)


@pytest.mark.hardware
@cases("cuda")
def test_cuda(process, case, tmp_path, monkeypatch):
    if not process(has_gpu):
        pytest.skip("needs a CUDA GPU")
    monkeypatch.chdir(tmp_path)
    run_case(*case, tmp_path)  # here, since CUDA reserves more address space than the subprocess may


UNFINISHED = """
import sys, torch, formats, savedmodel.torch
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(300)))
formats.write("model", model.state_dict())
loading = savedmodel.torch.load(model, "model", dtype=torch.bfloat16, max_bytes_per_second=2e8)
loading["0.weight"].result()
assert "ml_dtypes" not in sys.modules, "importing it takes longer than the whole load"
"""


def test_an_exit_during_a_load_is_clean(tmp_path):
    done = subprocess.run([sys.executable, "-c", UNFINISHED], cwd=tmp_path, capture_output=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, b"")


@cases("delta")
def test_deltas(process, case, tmp_path):
    process(run_case, *case, tmp_path)
