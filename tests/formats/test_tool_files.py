"""Files of PyTorch and `onnx`, against what those tools read from them."""

import subprocess
import sys
from pathlib import Path

import pytest

import formats
import restore
from formats.errors import UnsupportedError
from tests.formats import tool_files
from tests.formats.samples import read_all, read_real
from tests.formats.tool_files import DIRECTORY, expected, record

WHOLE = [
    *["zip.pt", "protocol4.pt", "legacy.pt", "no-crc.pt", "bare.pt", "module.pt", "script.pt"],
    *["tar.pth", "training.ckpt", "distributed/.metadata", "inline.onnx", "external.onnx", "lists.onnx"],
]
UNREADABLE = {
    "odd.pt": {
        "sparse": "sparse tensor",
        "compressed": "sparse tensor",
        "meta": "meta device",
        "complex32": "complex32",
        "nested": "nested",
    },
    "odd.onnx": {"sparse": "sparse", "unknown": "ONNX type 99"},
}


def records(tensors):
    return {name: record(array) for name, array in tensors.items()}


@pytest.mark.parametrize("name", WHOLE)
def test_gives_the_tools_own_bits(name):
    assert records(read_all(DIRECTORY / name)) == expected(name)
    assert records(restore.load(DIRECTORY / name).result()) == expected(name)


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_cannot_be_read_fails_alone(name):
    tensors = restore.load(DIRECTORY / name)
    assert {key: record(tensors[key].result()) for key in expected(name)} == expected(name)
    for key, cause in UNREADABLE[name].items():
        with pytest.raises(UnsupportedError, match=cause):
            tensors[key].result()


def test_quantized_and_packed_pytorch_tensors():
    real = expected("odd.pt dequantized")
    with formats.open(DIRECTORY / "odd.pt") as checkpoint:
        assert {name: record(read_real(checkpoint, name)) for name in real} == real
        assert checkpoint.read("float4").astype(float).tolist() == [[0.5, 1, 6, -6]]
        assert checkpoint.tensors["sparse"].shape == checkpoint.tensors["compressed"].shape == (4, 6)


@pytest.mark.parametrize(
    ("name", "checksummed"), [("zip.pt", True), ("no-crc.pt", False), ("legacy.pt", False)]
)
def test_checksums_count_where_the_writer_made_them(name, checksummed):
    with formats.open(DIRECTORY / name) as checkpoint:
        assert {checkpoint.tensors[key].checksummed for key in ("whole", "row", "column")} == {checksummed}


@pytest.mark.parametrize("name", ["zip.pt", "legacy.pt", "distributed/.metadata", "external.onnx"])
def test_from_a_bucket(name, memory_bucket):
    for file in filter(Path.is_file, DIRECTORY.rglob("*")):
        memory_bucket.put(str(file.relative_to(DIRECTORY)), file.read_bytes())
    assert records(restore.load(f"{memory_bucket.url}/{name}").result()) == expected(name)


def test_no_tool_is_imported():
    code = (
        "import sys, restore\n"
        "for path in sys.argv[1:]: restore.load(path).result()\n"
        "assert not {'torch', 'onnx', 'gguf'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, *(DIRECTORY / name for name in WHOLE)], check=True)


def test_files_of_the_installed_tools(oracle, tmp_path):
    oracle(tool_files.write_all, tmp_path, True)
    for name in [*WHOLE, "protocol1.pt", "frozen.pt"]:
        assert records(read_all(tmp_path / name)) == expected(name, tmp_path) != {}, name
    with pytest.raises(UnsupportedError, match="SerializationFormat.SAFETENSORS"):
        formats.open(tmp_path / "safetensors-chunks")
    by_rank = tmp_path / "by-rank"
    assert records(read_all(by_rank)) == expected("distributed/.metadata", tmp_path)
    (by_rank / "__1.metadata").unlink()
    with pytest.raises(formats.CheckpointNotFoundError, match="__1.metadata is missing"):
        formats.open(by_rank / "__0.metadata")


def test_a_subtree_of_a_training_checkpoint():
    found = restore.load(DIRECTORY / "training.ckpt", subtree="state_dict").result()
    assert records(found) == expected("module.pt")
