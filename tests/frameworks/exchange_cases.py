"""`framework=`, DLPack writes, `into=`, and the staged path with PyTorch's CPU as the device."""

import asyncio
import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import formats
import restore
import savedmodel
import savedmodel.torch
from formats.devices import pytorch as copying
from tests.frameworks.tensors import IDS, Net, assert_same, every_dtype


def test_torch_tensors_round_trip():
    tensors = every_dtype() | {
        "parameter": torch.nn.Parameter(torch.randn(3, dtype=torch.bfloat16)),
        "transposed": torch.randn(3, 4, dtype=torch.bfloat16).T,
    }
    for path in "model", "model.safetensors":
        formats.write(path, tensors)
        assert_same(restore.load(path, framework="torch").result(), tensors)
    loaded = asyncio.run(restore.load_async("model", dtype=torch.bfloat16, framework="torch"))
    assert_same(loaded["large"].result(), tensors["large"].bfloat16())


def test_lazy_signs_are_written():
    conjugate = torch.tensor([1 + 2j]).conj()
    formats.write("model", {"conjugate": conjugate, "negative": conjugate.imag})
    assert {name: each.item() for name, each in restore.load("model").result().items()} == {
        "conjugate": 1 - 2j,
        "negative": -2,
    }


def test_tensors_without_values_are_refused():
    for tensor in torch.empty(2, device="meta"), torch.eye(2).to_sparse():
        with pytest.raises(formats.UnsupportedError, match="'w'.*cannot be saved"):
            formats.write("model", {"w": tensor})
    with pytest.raises(formats.UnsupportedError, match="'w'.*cannot be saved"):
        savedmodel.CheckpointManager("run").save({"w": torch.empty(2, device="meta")}, step=1)


def test_jax_arrays_round_trip():
    sharding = jax.NamedSharding(jax.make_mesh((8,), ("x",)), jax.P("x"))
    half = jax.device_put(jnp.arange(16, dtype=jnp.bfloat16), sharding)
    formats.write("model", {"half": half, "wide": np.array([1 << 40]), "text": ["a"]})
    loaded = restore.load("model", framework="jax", device="cpu:3").result()
    assert loaded["half"].dtype == jnp.bfloat16 and loaded["half"].tolist() == list(range(16))
    assert loaded["half"].devices() == {jax.devices()[3]}
    assert loaded["wide"].tolist() == [1 << 40] and loaded["text"].tolist() == [b"a"]
    cast = restore.load("model", ["half"], jnp.float16, framework="jax", device=sharding).result()["half"]
    assert (cast.dtype, cast.sharding) == (jnp.float16, sharding)


def test_dtype_objects_work_everywhere():
    for dtype in torch.bfloat16, jnp.bfloat16:
        assert restore.cast(np.ones(2), dtype).dtype == ml_dtypes.bfloat16
        assert restore.VarHandle("", "v", dtype, (2,)).dtype == ml_dtypes.bfloat16
        assert savedmodel.TensorSpec([2], dtype).dtype == ml_dtypes.bfloat16


def test_bad_frameworks_and_devices_are_named():
    formats.write("model", {"w": np.zeros(2, ml_dtypes.int4), "b": np.ones(2)})
    for framework in "torch", "jax":
        with pytest.raises(restore.UnsupportedError, match="cannot use the device 'cuda:99'"):
            restore.load("model", framework=framework, device="cuda:99")
    tensors = restore.load("model", framework="torch")
    assert "no dtype for int4" in str(tensors["w"].exception()) and tensors["b"].result().sum() == 2


def test_a_mapped_tensor_may_be_written():
    formats.write("model.safetensors", {"w": torch.ones(5000)})
    assert (
        restore.load("model.safetensors", framework="torch", mmap=True)["w"].result().add_(1).sum() == 10000
    )
    assert restore.load("model.safetensors")["w"].result().sum() == 5000


def test_immutable_targets_are_refused():
    formats.write("model", {"w": np.ones(4, np.float32)})
    with pytest.raises(restore.MismatchError, match="JAX's tensors are immutable"):
        restore.load("model", into={"w": jnp.zeros(4)})
    with pytest.raises(restore.MismatchError, match="savedmodel.torch.load"):
        restore.load("model", into={"w": torch.empty(4, device="meta")})


def test_the_cuda_path_on_the_cpu():
    tensors, source = every_dtype(), Net().eval()
    upload = mock.patch.object(
        copying.TorchDevice, "upload", autospec=True, side_effect=copying.TorchDevice.upload
    )
    with mock.patch.object(copying, "is_staged", return_value=True), upload as uploads:
        with savedmodel.CheckpointManager("run") as manager:
            manager.save({"tensors": tensors, "model": source}, step=1)
        assert_same(restore.load("run", subtree="tensors", framework="torch").result(), tensors)
        assert sum(len(call.args[1]) for call in uploads.call_args_list) == sum(
            each.nbytes for each in tensors.values()
        )
        uploads.reset_mock()
        savedmodel.torch.load(model := Net(1).eval(), "run", device="cpu", subtree="model")
        assert_same(model(IDS), source(IDS))
        assert uploads.called


def test_a_write_streams_from_the_device():
    tensors = every_dtype() | {"transposed": torch.randn(3, 4).T, "offset": torch.randn(9)[3:]}
    download = mock.patch.object(
        copying.TorchDevice, "download", autospec=True, side_effect=copying.TorchDevice.download
    )
    plain = {name: each for name, each in tensors.items() if "float8" not in name}
    formats.write("base", plain)
    with mock.patch.object(copying, "is_staged", return_value=True), download as downloads:
        tracemalloc.start()  # it sees NumPy's memory, and not PyTorch's ring
        formats.write("model", tensors)
        formats.write("model.safetensors", tensors)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        moved = sum(len(call.args[1]) for call in downloads.call_args_list)
        for path, base in ("model.npz", None), ("model.h5", None), ("model.delta", "base"):
            formats.write(path, plain, base=base)
    assert moved == 2 * sum(each.nbytes for each in tensors.values()) and peak < tensors["large"].nbytes / 2
    for path in "model", "model.safetensors":
        assert_same(restore.load(path, framework="torch").result(), tensors)
    for path in "model.npz", "model.h5", "model.delta":
        assert_same(restore.load(path, framework="torch").result(), plain)
