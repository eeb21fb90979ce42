"""Models that span processes. Each test of a `sharded_*` or `ranks_*` module runs on every rank."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from savedmodel import CheckpointManager
from tests.frameworks.job import Job
from tests.minio import environment
from tests.test_docs import ROOT

pytestmark = pytest.mark.heavy


def cases(framework):
    sources = {
        x: Path(__file__).with_name(f"{x}.py").read_text()
        for x in (f"sharded_{framework}", f"ranks_{framework}")
    }
    found = [
        (module, name) for module in sources for name in re.findall(r"(?m)^def test_(\w+)", sources[module])
    ]
    return pytest.mark.parametrize(("module", "name"), found)


def run_case(module, name, directory):
    os.chdir(directory)
    call(module, f"test_{name}")


def call(module, name, *arguments):
    return getattr(importlib.import_module(f"tests.frameworks.{module}"), name)(*arguments)


@pytest.fixture(scope="module")
def torch_job():
    with Job(4) as job:
        yield job


@pytest.fixture(scope="module")
def jax_job():
    with Job(2, "jax") as job:
        yield job


@cases("torch")
def test_torch(torch_job, module, name, tmp_path):
    torch_job(run_case, module, name, tmp_path)


@cases("jax")
def test_jax(jax_job, module, name, tmp_path):
    jax_job(run_case, module, name, tmp_path)


def test_a_step_in_a_bucket(torch_job, bucket):
    torch_job(call, "ranks_torch", "resume_from_a_bucket", bucket / "run", environment(bucket.proxy.endpoint))
    shards = [f"run/ckpt-2.data-0000{rank}-of-00004" for rank in range(4)]
    assert bucket.keys() == ["run/checkpoint", *shards, "run/ckpt-2.index"]


def read_in_tensorflow(directory, names):
    import tensorflow as tf

    found = tf.train.Checkpoint(**{name: tf.Variable(tf.zeros([2, 4], name)) for name in names})
    found.position = tf.train.Checkpoint(rank2=tf.Variable(0, dtype="int64"))
    found.restore(tf.train.latest_checkpoint(directory)).assert_existing_objects_matched().expect_partial()
    return [getattr(found, name).numpy().tolist() for name in names], int(found.position.rank2)


def read_columns_in_tensorflow(prefix, name):
    """It cannot join boxes of this dtype, even its own."""
    import tensorflow as tf

    key, boxes = f"{name}/.ATTRIBUTES/VARIABLE_VALUE", [f"2 4 0,2:{at},1" for at in range(4)]
    columns = tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=[key] * 4, shape_and_slices=boxes, dtypes=[name] * 4
    )
    tf.raw_ops.SaveV2(prefix=f"{prefix}-own", tensor_names=[key] * 4, shape_and_slices=boxes, tensors=columns)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not supported"):
        tf.raw_ops.RestoreV2(prefix=f"{prefix}-own", tensor_names=[key], shape_and_slices=[""], dtypes=[name])
    return tf.concat(columns, 1).numpy().tolist()


def test_tensorflow_reads_a_step_of_many_ranks_whole(torch_job, oracle, tmp_path):
    names = ["float32", "float64", "bfloat16", "int64", "int32", "uint8", "complex64", "float16", "uint16"]
    torch_job(call, "ranks_torch", "save_columns", str(tmp_path), names)
    expected = [[[0, 1, 2, 3]] * 2] * len(names)
    loaded = CheckpointManager(tmp_path).load(allow_missing=True)
    assert [loaded[name].tolist() for name in names] == expected
    assert oracle(read_in_tensorflow, str(tmp_path), names[:-2]) == (expected[:-2], 2)
    for name in names[-2:]:
        assert oracle(read_columns_in_tensorflow, str(tmp_path / "ckpt-1"), name) == expected[0]


def test_a_kill_of_any_rank_leaves_a_step_that_restores():
    command = [sys.executable, "-m", "tests.frameworks.kills", "3"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr


# torchrun's own store would listen on every interface. It takes over one of its process that has its port.
TORCHRUN = """
import socket, torch.distributed, torch.distributed.run

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = torch.distributed.TCPStore(
    "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
)
arguments = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} train.py"
torch.distributed.run.main(arguments.split())
"""


def test_the_manuals_script_resumes_under_torchrun(torch_job, tmp_path):
    script = re.findall(r"(?ms)^```py\n(.*?)^```", (ROOT / "docs" / "ranks.md").read_text())[0]
    (tmp_path / "train.py").write_text(script)
    torch_job(call, "ranks_torch", "begin_the_manuals_run", str(tmp_path / "run"))
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", TORCHRUN]
    done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    manager = CheckpointManager(tmp_path / "run")
    assert (manager.steps, manager.load()["optimizer"]["state"][0]["step"]) == ([2, 3, 4], 4)
