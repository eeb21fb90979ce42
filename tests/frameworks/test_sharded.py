"""Loading into models that span processes. Each function of a `sharded_*` module runs on every rank."""

import importlib
import os
import re
from pathlib import Path

import pytest

from tests.frameworks.job import Job

pytestmark = pytest.mark.heavy


def cases(framework):
    source = Path(__file__).with_name(f"sharded_{framework}.py").read_text()
    return pytest.mark.parametrize("name", re.findall(r"(?m)^def test_(\w+)", source))


def run_case(framework, name, directory):
    os.chdir(directory)
    getattr(importlib.import_module(f"tests.frameworks.sharded_{framework}"), f"test_{name}")()


@pytest.fixture(scope="module")
def torch_job():
    with Job(4) as job:
        yield job


@pytest.fixture(scope="module")
def jax_job():
    with Job(2, "jax") as job:
        yield job


@cases("torch")
def test_torch(torch_job, name, tmp_path):
    torch_job(run_case, "torch", name, tmp_path)


@cases("jax")
def test_jax(jax_job, name, tmp_path):
    jax_job(run_case, "jax", name, tmp_path)
