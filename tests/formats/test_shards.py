"""Models in several files, and the directories that hold them."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import formats
import restore
from tests.formats import samples
from tests.formats.samples import assert_same, read_all

TENSORS = {name: np.full((2, 3), number, np.float32) for number, name in enumerate("abc")}
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


@pytest.fixture
def index(tmp_path):
    samples.write_sharded_safetensors(path := tmp_path / "model.safetensors.index.json", TENSORS)
    return path


def edit(index, **places):
    document = json.loads(index.read_text())
    document["weight_map"] |= places
    index.write_text(json.dumps(document))


def test_a_directory_opens_as_its_index_and_a_shard_as_itself(index):
    with formats.open(index.parent) as checkpoint:
        assert (checkpoint.path, checkpoint.index.metadata) == (str(index), {"format": "pt"})
    assert_same(restore.load(index.parent).result(), TENSORS)
    assert list(read_all(index.parent / SECOND)) == ["b"]


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n\n " + text.replace("  ", "\t").replace(":", " : ") + " \n\n").encode(),
        lambda text: text.replace("{}", json.dumps({"note": "x" * 5000})).encode(),
    ],
)
def test_an_index_as_editors_save_it(index, retype):
    index.write_bytes(retype(index.read_text()))
    assert_same(read_all(index.parent), TENSORS)


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ({"b": FIRST}, f"'b' is not in {FIRST}"),
        ({"d": "absent.safetensors"}, "shard absent.safetensors is missing"),
        ({"d": "../model.safetensors"}, "inside its directory"),
        ({"d": "/model.safetensors"}, "inside its directory"),
        ({"d": "\ud800"}, "inside its directory"),
        ({"d": 3}, "no file name for 'd'"),
        ({"d": "model.safetensors.index.json"}, "an index itself"),
    ],
)
def test_a_wrong_index(index, places, cause):
    edit(index, **places)
    with pytest.raises(formats.CheckpointError, match=cause):
        formats.open(index)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "not valid JSON.*line 1"), ("[]", "no weight_map"), ("", "empty"), ("<html>", "HTML")],
)
def test_an_index_that_is_none(index, text, cause):
    index.write_text(text)
    with pytest.raises(formats.CorruptCheckpointError, match=cause):
        formats.open(index.parent)


def test_the_index_chooses_between_copies_and_checksums_still_count(index):
    formats.write(index.parent / SECOND, {"a": np.zeros(1), "b": TENSORS["b"]}, overwrite=True)
    assert_same(read_all(index), TENSORS)
    samples.flip(index.parent / SECOND, TENSORS["b"].tobytes())
    with pytest.raises(formats.CorruptCheckpointError, match=f"{SECOND}: tensor 'b': checksum"):
        read_all(index)


def test_half_a_download_is_not_taken_for_the_model(index):
    index.unlink()
    (index.parent / SECOND).unlink()
    with pytest.raises(formats.CheckpointNotFoundError, match="but not their index.json"):
        formats.open(index.parent)


def test_a_model_cache_with_its_symlinks(tmp_path):
    snapshot = tmp_path / "snapshots" / "0a1b"
    for directory in (snapshot, tmp_path / "blobs", tmp_path / "refs"):
        directory.mkdir(parents=True)
    (tmp_path / "refs" / "main").write_text("0a1b")
    samples.write_sharded_safetensors(snapshot / "model.safetensors.index.json", TENSORS)
    samples.write_hdf5(snapshot / "tf_model.h5", {"other": np.ones(1)})
    (snapshot / "config.json").write_text("{}")
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    for path in (tmp_path, snapshot, snapshot / "model.safetensors.index.json"):
        assert_same(read_all(path), TENSORS)


@pytest.mark.filterwarnings("ignore:.*give its path")
def test_other_files_in_a_directory_are_ignored(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\2}.")
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "pytorch_model.bin"}}')
    (tmp_path / "tokenizer.json").write_text('{"model": {}}')
    with pytest.raises(formats.UnsupportedError, match="pickle"):
        formats.open(tmp_path)
    np.save(tmp_path / "labels.npy", np.arange(3))
    safetensors.numpy.save_file(TENSORS, tmp_path / "adapter_model.safetensors")
    with pytest.raises(formats.UnsupportedError, match="pickle"):  # an adapter never stands in for its model
        formats.open(tmp_path)
    for name in ("pytorch_model.bin", "pytorch_model.bin.index.json"):
        (tmp_path / name).unlink()
    with pytest.raises(formats.CheckpointNotFoundError, match="adapter_model.safetensors\n  - labels.npy"):
        formats.open(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert_same(read_all(tmp_path), TENSORS)


def test_keras_shards_with_a_group_that_spans_two(tmp_path):
    names = ["layers/dense/vars/0", "layers/dense/vars/1", "vars/0"]
    tensors = dict(zip(names, TENSORS.values(), strict=True))
    first, second = (f"net_0000{number}.weights.h5" for number in (0, 1))
    samples.write_hdf5(tmp_path / first, {names[0]: tensors[names[0]]})
    samples.write_hdf5(tmp_path / second, {name: tensors[name] for name in names[1:]}, compression="gzip")
    weight_map = {"/layers/dense/vars": [first, second], "/vars": second}
    (tmp_path / "net.weights.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same(read_all(tmp_path), tensors)
    samples.write_hdf5(tmp_path / second, {})
    with pytest.raises(formats.CorruptCheckpointError, match="'/vars' is not in"):
        formats.open(tmp_path)


def test_a_keras_file_unzipped_and_zipped_again(tmp_path):
    samples.write_keras(tmp_path / "m.keras", TENSORS)
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        archive.extractall(tmp_path / "m")
    again = shutil.make_archive(tmp_path / "again", "zip", tmp_path, "m")
    for path, format in [
        (tmp_path / "m", "keras"),
        (again, "keras"),
        (tmp_path / "m/model.weights.h5", "hdf5"),
    ]:
        with formats.open(path) as checkpoint:
            assert checkpoint.format == format
        assert_same(read_all(path), TENSORS)


def test_what_macos_leaves_beside_an_index_is_no_second_one(tmp_path):
    samples.write_sharded_safetensors(tmp_path / "unet.safetensors.index.json", TENSORS)
    (tmp_path / "._unet.safetensors.index.json").write_bytes(b"\0\5\x16\7")
    assert_same(read_all(tmp_path), TENSORS)
