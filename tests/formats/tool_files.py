"""Files written by PyTorch, `gguf` and `onnx`, with the values that each tool reads back from them."""

import argparse
import collections
import io
import json
import multiprocessing
import os
import pickle
import struct
import tarfile
import tempfile
import warnings
from pathlib import Path

import numpy as np

from formats import dtypes

DIRECTORY = Path(__file__).parents[1] / "data" / "tools"
TORCH_DTYPES = [
    *["float64", "float32", "float16", "bfloat16", "complex64", "complex128", "bool"],
    *["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    *["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"],
]
ONNX_DTYPES = [*TORCH_DTYPES, "int4", "uint4", "int2", "uint2", "float4_e2m1fn"]
Pair = collections.namedtuple("Pair", "first second")


class Settings(dict):
    """Like Lightning's AttributeDict."""


def record(array):
    data = [each.hex() for each in array.flat] if array.dtype == object else array.tobytes().hex()
    return [dtypes.dtype_name(array.dtype), list(array.shape), data]


def expected(name, directory=DIRECTORY):
    """What the tool read from a file: a `record` by tensor."""
    return json.loads((directory / "expected.json").read_text())[name]


def to_torch(array):
    import torch

    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    tensor.reshape(-1).view(torch.uint8).numpy()[:] = dtypes.byte_view(np.array(array, order="C"))
    return tensor


def from_torch(tensor):
    import torch

    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return (
        dense.reshape(-1).view(torch.uint8).numpy().view(dtypes.as_dtype(tensor.dtype)).reshape(tensor.shape)
    )


def write_pytorch(path, tensors, change=lambda tensor: tensor, **options):
    import torch

    with open(path, "wb") as file:
        torch.save({name: change(to_torch(array)) for name, array in tensors.items()}, file, **options)


def as_view(tensor):
    """The same values, with reversed strides, in the middle of a larger storage."""
    axes = list(reversed(range(tensor.dim())))
    view = tensor.new_zeros(tensor.numel() + 2)[1:-1].view(tensor.shape[::-1]).permute(axes)
    return view.copy_(tensor)


def write_distributed(path, tensors):
    """`path` is the `.metadata`."""
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):
        state = {name: to_torch(array) for name, array in tensors.items()}
        dcp.save(state, checkpoint_id=path.parent, no_dist=True)


def write_gguf(path, tensors, **options):
    """A value may be a pair of blocks and their type."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list([f"token {number}" for number in range(20)])
    writer.add_array("nested", [[1, 2], [3]])
    for name, value in tensors.items():
        if not isinstance(value, tuple) and value.dtype.name == "bfloat16":
            value = value.view(np.uint16), gguf.GGMLQuantizationType.BF16
        array, raw_dtype = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, array.copy(), raw_dtype=raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def onnx_model(initializers, nodes=(), **fields):
    from onnx import helper

    return helper.make_model(helper.make_graph(nodes, "graph", [], [], initializers, **fields))


def onnx_list(array, name):
    from onnx import helper

    return helper.make_tensor(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array.ravel())


def write_onnx(path, tensors, external=False):
    import onnx

    model = onnx_model([onnx.numpy_helper.from_array(array, name) for name, array in tensors.items()])
    options = {"location": f"{path.name}.data", "size_threshold": 0}
    onnx.save(model, path, format="protobuf", save_as_external_data=external, **options)


def _sample(name):
    return np.array([[1, 0.5, 1], [4, 1, 2]] if "e8m0" in name else [[1, 0, 1], [1, 1, 0]]).astype(
        dtypes.as_dtype(name)
    )


def _torch_samples():
    import torch

    torch.manual_seed(0)
    base, complex_values = torch.randn(4, 6), torch.randn(3, dtype=torch.complex64)
    tagged = torch.randn(2)
    tagged.note = "has an attribute"
    views = {
        "whole": base,
        "tied": base,
        "row": base[2],
        "column": base[:, 1],
        "transposed": base.T,
        "stepped": base[1::2, ::3],
        "expanded": base[0].expand(3, 6),
        "windows": base.view(-1).unfold(0, 4, 2),
        "scalar": base[3, 5],
        "empty": base[:0],
        "channels_last": torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "conjugate": complex_values.conj(),
        "negative": torch._neg_view(base),
        "parameter": torch.nn.Parameter(torch.randn(2)),
        "tagged": tagged,
    }
    return views | {name: to_torch(_sample(name)) for name in TORCH_DTYPES}


def _write_tar(path):
    """As PyTorch 0.1 wrote one, and torchvision's early ResNets are. Today's PyTorch only reads these."""
    import torch

    def pickled(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    def tensor(number, storage, *layout):
        return pickled((number, storage, torch.FloatTensor)) + struct.pack("<6q", 2, *layout)

    parameter = b"ctorch.nn.parameter\nParameter\n)R(U\00211QNN\x88\x89tb"
    members = {
        "sys_info": pickled({"protocol_version": 1000, "little_endian": True}),
        "pickle": b"\x80\2ccollections\nOrderedDict\n](](U\1w" + parameter + b"e](U\1vU\00212Qee\x85R.",
        "tensors": pickled(2) + tensor(11, 1, 2, 3, 3, 1, 0) + tensor(12, 2, 2, 1, 2, 1, 1),
        "storages": pickled(1, (1, "cpu", torch.FloatStorage))
        + struct.pack("<q6f", 6, *range(6))
        + pickled([(2, 1, 2, 4)]),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 0.5
            archive.addfile(member, io.BytesIO(data))


def _write_pytorch_files(directory, rare):
    import torch

    found, samples = {}, _torch_samples()
    old = {name: each for name, each in samples.items() if not name.startswith(("float8", "uint"))}
    for name, state, options in [
        ("zip.pt", samples, {}),
        ("protocol4.pt", samples, {"pickle_protocol": 4}),
        ("legacy.pt", old, {"_use_new_zipfile_serialization": False}),
    ]:
        torch.save(state, directory / name, **options)
        found[name] = torch.load(directory / name, weights_only=False)
    torch.serialization.set_crc32_options(False)
    torch.save(samples, directory / "no-crc.pt")
    torch.serialization.set_crc32_options(True)
    found["no-crc.pt"] = torch.load(directory / "no-crc.pt")
    _write_tar(directory / "tar.pth")
    found["tar.pth"] = torch.load(directory / "tar.pth", weights_only=False)
    torch.save(samples["row"], directory / "bare.pt")
    found["bare.pt"] = {"tensor": torch.load(directory / "bare.pt")}

    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(model[0].parameters(), momentum=0.9)
    model(torch.randn(4, 2)).square().sum().backward()
    optimizer.step()
    torch.save(model, directory / "module.pt")
    torch.jit.save(torch.jit.script(model[0]), directory / "script.pt")
    found |= {"module.pt": model.state_dict(), "script.pt": model[0].state_dict()}
    extra = [torch.randn(1) for _ in range(3)]
    arguments = argparse.Namespace(path=Path("data"), mean=extra[0], kinds={1, 2}, array=np.arange(3))
    arguments.itself = arguments
    training = {
        "epoch": 3,
        "state_dict": model.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "hyper_parameters": Settings(arguments=arguments, activation=torch.nn.GELU, weight=extra[1]),
        "callbacks": {Settings: Pair(None, extra[2])},
    }
    torch.save(training, directory / "training.ckpt")
    found["training.ckpt"] = {
        "hyper_parameters.arguments.array": torch.arange(3),
        **{f"state_dict.{name}": each for name, each in model.state_dict().items()},
        **{
            f"optimizer_states.0.state.{number}.momentum_buffer": each["momentum_buffer"]
            for number, each in optimizer.state_dict()["state"].items()
        },
        "hyper_parameters.arguments.mean": extra[0],
        "hyper_parameters.weight": extra[1],
        "callbacks.0.1": extra[2],
    }

    if rare:
        found |= _write_rare_pytorch_files(directory, model[0], old)

    real = samples["whole"]
    scales, zeros = torch.rand(6, dtype=torch.float64) / 9, torch.arange(6)
    quantized = {
        "by_tensor": torch.quantize_per_tensor(real, 0.03, 120, torch.quint8),
        "by_channel": torch.quantize_per_channel(real, scales, zeros, 1, torch.qint8),
    }
    odd = {
        "sparse": real.to_sparse(),
        "compressed": real.to_sparse_csr(),
        "meta": torch.empty(2, 3, device="meta"),
        "complex32": torch.zeros(2, dtype=torch.complex32),
        "nested": torch.nested.nested_tensor([real[0], real[1, :2]]),
    }
    packed = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    torch.save({"good": real, "float4": packed, **quantized, **odd}, directory / "odd.pt")
    found["odd.pt"] = {"good": real} | {name: each.int_repr() for name, each in quantized.items()}
    found["odd.pt dequantized"] = {name: each.dequantize() for name, each in quantized.items()}

    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as meeting:
        ranks = [
            context.Process(target=_save_rank, args=(directory, meeting, each, rare)) for each in range(4)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.NamedTemporaryFile() as joined:
        dcp_to_torch_save(directory / "distributed", joined.name)
        state = torch.load(joined.name)["model"]
    found["distributed/.metadata"] = {f"model.{name}": each for name, each in state.items()}
    return {file: {name: from_torch(each) for name, each in held.items()} for file, held in found.items()}


def _write_rare_pytorch_files(directory, layer, samples):
    import torch
    import torch.distributed.checkpoint as dcp

    torch.save(samples, directory / "protocol1.pt", pickle_protocol=1, _use_new_zipfile_serialization=False)
    frozen = torch.jit.freeze(torch.jit.script(layer.eval()))
    frozen.save(directory / "frozen.pt")
    constants = frozen.code_with_constants[1].const_mapping
    writer = dcp.FileSystemWriter(
        directory / "safetensors-chunks", serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS
    )
    dcp.save(layer.state_dict(), storage_writer=writer, no_dist=True)
    return {
        "protocol1.pt": torch.load(directory / "protocol1.pt", weights_only=False),
        "frozen.pt": {f"CONSTANTS.{name}": each for name, each in constants.items()},
    }


def _save_rank(directory, meeting, rank, by_rank):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=4)
    mesh, whole = init_device_mesh("cpu", (2, 2)), torch.arange(35.0).reshape(5, 7)
    model = {
        "grid": distribute_tensor(whole, mesh, [Shard(0), Shard(1)]),
        "columns": distribute_tensor(whole.bfloat16(), mesh, [Replicate(), Shard(1)]),
        "fewer_rows_than_ranks": distribute_tensor(whole[:2], mesh, [Shard(0), Shard(0)]),
        "transposed": whole.T,
        "dense": whole.T.contiguous() + 1,
        "twin": whole.T.contiguous() + 2,
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 2),
    }
    os.chdir(directory)  # or the metadata would record where the checkout is
    dcp.save({"model": model, "step": 3}, checkpoint_id="distributed")
    if by_rank:
        dcp.save({"model": model, "step": 3}, checkpoint_id="by-rank", use_collectives=False)
    torch.distributed.destroy_process_group()


def _write_onnx_files(directory):
    import onnx
    from onnx import helper, numpy_helper

    samples = {name: _sample(name) for name in ONNX_DTYPES}
    samples |= {"scalar": np.array(-3), "empty": np.zeros((0, 2), "f4"), "odd": _sample("int4")[0]}
    samples |= {"negative": np.array([-1, -128], "i1"), "large": np.array([2**64 - 1, 1], "u8")}
    write_onnx(directory / "inline.onnx", samples)
    write_onnx(directory / "external.onnx", samples, external=True)
    samples["text"] = np.array([b"ab", b"", "é".encode()], object)
    onnx.save(onnx_model([onnx_list(each, name) for name, each in samples.items()]), directory / "lists.onnx")
    found = {
        name: {
            each.name: numpy_helper.to_array(each) for each in onnx.load(directory / name).graph.initializer
        }
        for name in ("inline.onnx", "external.onnx", "lists.onnx")
    }
    found["lists.onnx"]["text"] = dtypes.as_tensor(found["lists.onnx"]["text"])

    def held(number, name="w"):
        return numpy_helper.from_array(np.array([number]), name)

    branches = {side: helper.make_graph([], side, [], [], [held(len(side))]) for side in ("else", "then!")}
    choice = helper.make_node("If", ["x"], ["y"], else_branch=branches["else"], then_branch=branches["then!"])
    sparse = helper.make_sparse_tensor(held(1, "sparse"), held(2), [3])
    unknown = onnx.TensorProto(name="unknown", data_type=99, dims=[2], raw_data=b"ab")
    model = onnx_model([held(7, "good"), unknown], [choice], sparse_initializer=[sparse])
    onnx.save(model, directory / "odd.onnx")
    return found | {"odd.onnx": {"good": np.array([7]), "w": np.array([4]), "w#2": np.array([5])}}


def write_all(directory, rare=False):
    """`rare` adds the files that are not kept in tests/data."""
    directory.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        found = _write_pytorch_files(directory, rare) | _write_onnx_files(directory)
    lines = (
        f"{json.dumps(file)}: {json.dumps({name: record(each) for name, each in held.items()})}"
        for file, held in found.items()
    )
    (directory / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
