"""What `from_pretrained` does before it imports a library. tests/frameworks has the rest."""

import json
import subprocess
import sys

import numpy as np
import pytest

import formats
import savedmodel

CONFIG = json.dumps({"architectures": ["LlamaModel"]})
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({}, "no such folder, or it is empty"),
        ({"notes.txt": ""}, "has no config.json.*\n.*notes.txt"),
        ({"config.json": "{"}, "config.json: it is not valid JSON"),
        ({"config.json": "[]"}, "not a JSON object"),
        ({"config.json": "{}"}, "names no class"),
        ({"config.json": CONFIG, INDEX: "{}"}, "no weight_map"),
        ({"config.json": CONFIG, INDEX: '{"weight_map": {"a": "../b"}}'}, "not beside it:\n.*b"),
        ({"config.json": CONFIG, "model.safetensors": ""}, "model.safetensors: .*empty"),
        ({"config.json": CONFIG, "v2.delta": ""}, "savedmodel save .*v2.delta NEW"),
        (
            {"config.json": CONFIG, "model.delta": "", "adapter_config.json": "{}", "adapter_model.bin": ""},
            "are a delta",
        ),
        ({"adapter_config.json": "{}", "adapter_model.delta": ""}, "are a delta"),
        ({"adapter_config.json": "{}"}, "names no base model"),
        ({"adapter_config.json": '{"base_model_name_or_path": "./gone"}'}, "gone: there is no such folder"),
    ],
)
def test_a_bad_folder_is_refused_by_its_cause(files, problem, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(savedmodel.CheckpointError, match=problem):
        savedmodel.from_pretrained(tmp_path)


def test_a_file_is_not_taken_for_its_folder(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(savedmodel.UnsupportedError, match="Give the folder"):
        savedmodel.from_pretrained(tmp_path / "model.safetensors")


def test_a_keyword_for_the_hubs_client_is_not_ignored():
    with pytest.raises(savedmodel.UnsupportedError, match="HF_HUB_OFFLINE"):
        savedmodel.from_pretrained("org/name", local_files_only=True)


READS_FIRST = """
import sys, savedmodel
from savedmodel.pretrained.weights import WeightFile

files, read_ahead = [], WeightFile.read_ahead
WeightFile.read_ahead = lambda self, *arguments: (files.append(self), read_ahead(self, *arguments))

class Gate:
    def find_spec(self, name, *_):
        if name in ("torch", "transformers"):
            print(name, files[0]._ahead["a"].result().sum())
            sys.exit()

sys.meta_path.insert(0, Gate())
savedmodel.from_pretrained("model")
"""


def test_the_reads_start_before_the_imports(tmp_path):
    formats.write(tmp_path / "model", {"a": np.ones(8, "float32")}, format="huggingface")
    (tmp_path / "model/config.json").write_text(CONFIG)
    done = subprocess.run([sys.executable, "-c", READS_FIRST], cwd=tmp_path, capture_output=True, timeout=200)
    assert (done.stdout, done.stderr) == (b"torch 8.0\n", b"")
