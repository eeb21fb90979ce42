"""Which of a directory's files opens, and what is said if none does."""

import itertools
import json
import os
import shutil
import tarfile

import numpy as np
import pytest

import formats
from tests.formats import faults, tool_files
from tests.formats.samples import assert_same, read_all

TOOLS = tool_files.DIRECTORY
TRAINER = ["training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "scaler.pt"]
TRAINER += ["random_states_0.pkl", "custom_checkpoint_0.pkl"]
COMMIT, OTHER_COMMIT = "ab12" * 10, "cd34" * 10


def fill(directory, *names):
    """A real file of the format that each name suggests."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        path = directory / name
        if name.endswith((".bin", ".pt", ".pth", ".ckpt", ".pkl")):
            shutil.copy(TOOLS / "zip.pt", path)
        elif name.endswith(".onnx"):
            shutil.copy(TOOLS / "inline.onnx", path)
        elif name.endswith(".gguf"):
            tool_files.write_gguf(path, {"w": np.ones(2, np.float32)})
        elif name.endswith(".npy"):
            np.save(path, np.arange(3))
        elif name.endswith(".json"):
            path.write_text("{}")
        else:
            formats.write(path, {name: np.ones(1)})
    return directory


def write_index(directory, name, *shards):
    (directory / name).write_text(json.dumps({"weight_map": {shard: shard for shard in shards}}))


def opened(path):
    with formats.open(path) as checkpoint:
        return os.path.basename(checkpoint.path)


@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors", "model.fp16.safetensors", "pytorch_model.bin", "tf_model.h5", "model.onnx"],
        [f"diffusion_pytorch_model.{end}" for end in ("safetensors", "fp16.safetensors", "bin", "fp16.bin")],
        ["pytorch_model.bin", "pytorch_model.fp16.bin", "model.onnx", "labels.npy", *TRAINER],
        ["pytorch_model.bin", "config.json", "tf_model.h5", "model.fp16.safetensors"],
        ["adapter_model.bin", *TRAINER],
        ["q4.gguf"],
        ["pytorch_model.bin", "tf_model.h5", "config.json"],
        ["pytorch_model.bin", "model.fp16.safetensors"],
        ["pytorch_model.bin", "feature_stats.npz", "config.json"],
        ["tf_model.h5", "model.onnx", "config.json"],
        ["model.safetensors", "consolidated.safetensors", "config.json"],
        ["adapter_model.safetensors", "adapter_model.bin", *TRAINER],
        ["adapter_model.safetensors", "adapter_config.json", "non_lora_trainables.bin"],
        ["open_clip_model.safetensors", "open_clip_pytorch_model.bin"],
        ["weights.npy", "optimizer.pt"],
    ],
    ids=lambda names: "+".join(names[:2]),
)
@pytest.mark.filterwarnings("error")
def test_a_directory_opens_as_the_first_of_these(names, tmp_path):
    assert opened(fill(tmp_path, *names)) == names[0]


@pytest.mark.parametrize(
    "names",
    [
        ["model.pt", "stats.npz"],
        ["model.pt", "model.stats.npz"],
        ["model.pt", "adapter_model.safetensors"],
        ["labels.pt", "weights.npy"],
        ["model.safetensors", "diffusion_pytorch_model.safetensors"],
        ["model.safetensors", "model_1.safetensors"],
        ["model.safetensors", "adapter_model.safetensors", "adapter_config.json"],
    ],
    ids="+".join,
)
def test_there_is_no_guess_between_files(names, tmp_path):
    with pytest.raises(formats.CheckpointNotFoundError, match="several checkpoints") as caught:
        formats.open(fill(tmp_path, *names))
    assert all(f"- {name}" in str(caught.value) for name in names[:2])


def test_a_model_does_not_hide_the_delta_beside_it(tmp_path):
    formats.write(tmp_path / "v2.delta", {}, base=fill(tmp_path, "model.safetensors"))
    with pytest.raises(formats.CheckpointNotFoundError, match="(?s)model.safetensors.*v2.delta"):
        formats.open(tmp_path)


@pytest.mark.parametrize(
    "names", [["stats.npz"], ["stats.h5"], ["mean.pt"], ["lora_weights.safetensors", "model_index.json"]]
)
def test_a_side_file_does_not_stand_for_the_model_below_it(names, tmp_path):
    fill(tmp_path / "logs", "run.json")
    assert opened(fill(tmp_path, *names)) == names[0]
    fill(tmp_path / "unet", "diffusion_pytorch_model.safetensors")
    with pytest.raises(formats.CheckpointNotFoundError, match=f"(?s){names[0]}.*unet/"):
        formats.open(tmp_path)


@pytest.mark.parametrize("name", ["flax_model.msgpack", "model.pt", "net.safetensors"])
def test_a_side_file_does_not_stand_for_a_model_that_cannot_be_read(name, tmp_path):
    (fill(tmp_path, "stats.npz") / name).write_bytes(b"\x81" * 1000)
    with pytest.raises(formats.CheckpointNotFoundError, match=f"(?s){name}.*stats.npz"):
        formats.open(tmp_path)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_failed_download_is_not_skipped_for_its_neighbour(content, tmp_path):
    (fill(tmp_path, "mmproj.gguf") / "q4.gguf").write_bytes(content)
    with pytest.raises(formats.CheckpointNotFoundError, match="(?s)several checkpoints.*q4.gguf"):
        formats.open(tmp_path)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["a.pt", "model.onnx"], "several checkpoints.*a.pt.*model.onnx"),
        (["consolidated.00.pth", "consolidated.01.pth"], "several checkpoints"),
        (TRAINER, "no checkpoint.*trainer's state.*optimizer.pt"),
    ],
)
def test_a_directory_with_no_one_model_lists_its_files(names, words, tmp_path):
    with pytest.raises(formats.CheckpointNotFoundError, match=f"(?s){words}"):
        formats.open(fill(tmp_path, *names))


@pytest.mark.parametrize(
    ("stem", "has_shards", "is_index"),
    [
        ("model", True, False),
        ("model", False, False),
        ("diffusion_pytorch_model", True, True),
        ("diffusion_pytorch_model", False, False),
    ],
)
def test_a_single_file_beside_an_index_is_chosen_as_its_writer_would(stem, has_shards, is_index, tmp_path):
    single, shards = f"{stem}.safetensors", [f"{stem}-0000{n}-of-00002.safetensors" for n in (1, 2)]
    fill(tmp_path, single, *shards * has_shards)
    write_index(tmp_path, f"{single}.index.json", *shards)
    assert opened(tmp_path) == single + ".index.json" * is_index


def test_a_single_file_that_its_index_names_among_others_is_only_a_shard(tmp_path):
    names = ["model.safetensors", "vision.safetensors"]
    write_index(fill(tmp_path, *names), "model.safetensors.index.json", *names)
    assert list(read_all(tmp_path)) == names


def test_a_variant_s_index_opens_only_without_the_plain_file(tmp_path):
    shards = [f"model.fp16-0000{n}-of-00002.safetensors" for n in (1, 2)]
    write_index(fill(tmp_path, *shards), "model.safetensors.index.fp16.json", *shards)
    assert list(read_all(tmp_path)) == shards
    assert opened(fill(tmp_path, "model.safetensors")) == "model.safetensors"


@pytest.mark.parametrize("stem", ["pytorch_model", "other"])
def test_pytorch_shards_open_by_their_index_with_their_checksums(stem, tmp_path):
    sources = {f"{stem}-00001-of-00002.bin": "zip.pt", f"{stem}-00002-of-00002.bin": "bare.pt"}
    expected, weight_map = {}, {}
    for shard, source in sources.items():
        tensors = read_all(shutil.copy(TOOLS / source, tmp_path / shard))
        expected |= tensors
        weight_map |= dict.fromkeys(tensors, shard)
    (tmp_path / f"{stem}.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same(read_all(fill(tmp_path, *TRAINER)), expected)
    with formats.open(tmp_path) as checkpoint:
        assert (checkpoint.format, checkpoint.tensors["tensor"].checksummed) == ("pytorch", True)


@pytest.mark.parametrize(
    "name",
    [
        "diffusion_pytorch_model-00001-of-00002.fp16.safetensors",
        "model-00007-of-000163.safetensors",
        "model.safetensors-00001-of-00014.safetensors",
        "model-1-of-10.safetensors",
        "model_2_of_3.safetensors",
        "model-rank-0-part-0.safetensors",
        "model_00000.weights.h5",
        "model_00003.weights.h5",
        "pytorch_model-00001-of-00002.bin",
        "consolidated.01.pth",
        "model_world_size_8_rank_0.pt",
        "checkpoint-00001-of-00002.safetensors",
        "zero_pp_rank_0_mp_rank_00_model_states.pt",
        "layer_01-model_00-model_states.pt",
        "rank1.safetensors",
        "weights.01.safetensors",
        "model0-mp8.safetensors",
    ],
)
def test_a_lone_shard_opens_only_by_its_own_path(name, tmp_path):
    with pytest.raises(formats.CheckpointNotFoundError, match=f"shards such as {name}"):
        formats.open(fill(tmp_path, name))
    assert opened(tmp_path / name) == name


@pytest.mark.parametrize(
    "name",
    [
        "model-00001-of-00001.safetensors",
        "epoch_00010.weights.h5",
        "fold-1-of-5.safetensors",
        "lora_rank16.safetensors",
        "rank0.safetensors",
        "model0-mp1.safetensors",
        "consolidated.00.pth",
    ],
)
def test_other_numbers_in_a_name_make_no_shard(name, tmp_path):
    assert opened(fill(tmp_path, name)) == name


def test_checkpoints_of_several_files_count_once(tmp_path):
    tensors = {name: np.ones(2, np.float32) for name in "abc"}
    tool_files.write_gguf(fill(tmp_path / "gguf") / "m.gguf", tensors, split_max_tensors=1)
    assert len(os.listdir(tmp_path / "gguf")) == 3
    assert_same(read_all(tmp_path / "gguf"), tensors)
    for name in ("external.onnx", "external.onnx.data"):
        shutil.copy(TOOLS / name, fill(tmp_path / "onnx"))
    assert opened(tmp_path / "onnx") == "external.onnx"


@pytest.mark.parametrize("name", ["", "__1_0.distcp"])
def test_a_distributed_checkpoint_needs_its_hidden_metadata(name, tmp_path):
    directory = shutil.copytree(TOOLS / "distributed", tmp_path / "step")
    with formats.open(directory / name) as checkpoint:
        assert checkpoint.format == "pytorch-dcp"
    (directory / ".metadata").unlink()
    with pytest.raises(formats.CheckpointNotFoundError, match=r"without its hidden file \.metadata"):
        formats.open(directory / name)


@pytest.mark.parametrize("neighbours", [[], ["projector.safetensors"]])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "model.safetensors.index.json", "checkpoint", "saved_model.pb", "m.h5"]
)
def test_a_broken_link_is_reported_and_never_passed_over(name, neighbours, tmp_path):
    (fill(tmp_path, *neighbours) / name).symlink_to("../blobs/ff00")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(
            formats.CheckpointNotFoundError, match=rf"{name}: it is a link to '\.\./blobs/ff00'"
        ):
            formats.open(path)


def test_a_broken_link_to_something_else_is_ignored(tmp_path):
    (tmp_path / "README.md").symlink_to("gone")
    (tmp_path / "loop").symlink_to("loop")
    assert opened(fill(tmp_path, "m.npz")) == "m.npz"


@pytest.mark.parametrize("refs", [{}, {"v1.0": COMMIT}, {"refs/pr/1": COMMIT}, {"main": OTHER_COMMIT}])
def test_a_cache_with_one_snapshot_opens_however_it_was_pinned(refs, tmp_path):
    cache = tmp_path / "models--org--name"
    fill(cache / "snapshots" / COMMIT, "model.safetensors")
    for name, commit in refs.items():
        fill((cache / "refs" / name).parent)
        (cache / "refs" / name).write_text(commit)
    assert opened(cache) == "model.safetensors"


def test_a_cache_with_several_snapshots_needs_its_main_branch(tmp_path):
    fill(tmp_path / "snapshots" / COMMIT, "old.npz")
    fill(tmp_path / "snapshots" / OTHER_COMMIT, "new.npz")
    with pytest.raises(formats.CheckpointNotFoundError, match=f"(?s){COMMIT}.*{OTHER_COMMIT}"):
        formats.open(fill(tmp_path / "refs").parent)
    (tmp_path / "refs/main").write_text(OTHER_COMMIT)
    assert opened(tmp_path) == "new.npz"


@pytest.mark.parametrize(
    ("files", "given", "words"),
    [
        (["7/_CHECKPOINT_METADATA", "7/default/checkpoint"], "7", "without the file _METADATA"),
        (["7/_CHECKPOINT_METADATA", "7/a/_METADATA", "7/b/_METADATA"], "7", "several items.*a/.*b/"),
        (["7/_CHECKPOINT_METADATA", "8/_CHECKPOINT_METADATA"], "", "7/.*8/"),
        (["7.orbax-checkpoint-tmp/a/_METADATA"], "7.orbax-checkpoint-tmp/a", "not finished"),
    ],
)
def test_an_orbax_directory_that_is_not_one_item(files, given, words, tmp_path):
    for name in files:
        (fill((tmp_path / name).parent) / os.path.basename(name)).write_bytes(b"\x81\xa1w")
    with pytest.raises(formats.CheckpointError, match=f"(?s){words}"):
        formats.open(tmp_path / given)


@pytest.mark.parametrize(("suffix", "name"), [("", "tar"), ("gz", "gzip"), ("bz2", "bzip2"), ("xz", "xz")])
def test_an_archive_is_named_with_the_command_that_unpacks_it(suffix, name, tmp_path):
    path = fill(tmp_path / "download") / f"model.tar.{suffix}".rstrip(".")
    with tarfile.open(path, f"w:{suffix}") as archive:
        archive.add(fill(tmp_path / "model", "model.safetensors"), "model")
    for given in (path, path.parent):
        with pytest.raises(
            formats.UnsupportedError, match=f"{name} archive. Unpack it first, with `tar -xf`"
        ):
            formats.open(given)


def test_shards_that_are_replaced_while_they_open_are_of_one_save(tmp_path):
    versions = itertools.count()

    def save():
        tensors = dict.fromkeys("ab", np.full(64, next(versions)))
        formats.write(tmp_path / "m", tensors, format="huggingface", max_shard_bytes=600, overwrite=True)

    save()
    for step in range(4):
        counter = itertools.count()
        with faults.before_each_step(lambda call, at=counter, step=step: next(at) == step + 1 and save()):
            tensors = read_all(tmp_path / "m")
        assert tensors["a"][0] == tensors["b"][0] == step + 1
