"""What a file's name says about it, by the habits of the tools that write models."""

import re

from formats.codecs import table
from formats.codecs.bundle.names import INDEX_SUFFIX, SHARD_SUFFIX

DISTRIBUTED_METADATA, DISTRIBUTED_DATA_SUFFIX = ".metadata", ".distcp"
ORBAX_METADATA, ORBAX_STEP_METADATA = "_METADATA", "_CHECKPOINT_METADATA"
GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt", "saved_model.cpb")
V1_SHARD = re.compile(r"-(\d{5}|\?{5})-of-(\d{5}|\?{5})$")

_SELF_JOINING_SHARD = re.compile(r"-(?:\d{5}|\?{5})(-of-(?:\d{5}|\?{5})(?:\.gguf)?)$", re.IGNORECASE)
_MODEL_SUFFIX = re.compile(r"\.(pth?|ckpt|gguf|onnx|safetensors|h5|hdf5|keras|tflite|msgpack|delta)$")
_RANK_METADATA = re.compile(r"^__\d+\.metadata$")
_VARIANT_INDEX = re.compile(r"\.index\.\w+\.json$")
_ONNX_DATA = re.compile(r"\.onnx[._]data(_\d+)?$")
_TRAINING_STATE = re.compile(
    r"""(training_args | optimizer | scheduler | scaler | rng_state | random_states | sampler
        | custom_checkpoint | dl_state_dict | .*_optim_states) (_\d+)? \.(bin|pth?|pkl)""",
    re.VERBOSE,
)
_NUMBERED_SHARD = re.compile(
    r"""\d [-_.]? of [-_.]? 0* ([2-9]|[1-9]\d+) (?!\d)   # Hugging Face's, in any width, before any variant
      | _\d{5} \.weights\.h5$                            # Keras's
      | ^consolidated\. (?!00) \d\d \.                   # Meta's; a lone 00 is a whole small model
      | [mtp]p_rank_ (?!00) \d\d                         # Megatron's and DeepSpeed's; likewise
      | ^zero_pp_rank_ | ^layer_\d+-model_\d             # DeepSpeed's stage 3, and its pipelines
      | ^rank[1-9]\d* \.safetensors$                     # TensorRT-LLM's
      | ^weights\. (?!00) \d\d \.safetensors$            # MLX's
      | ^model\d+-mp (?!1\.) \d                          # DeepSeek's
      | world_size_ (?!1_) \d+ _rank_
      | (?<![a-z]) (shard|part) [-_.]? \d""",
    re.VERBOSE,
)
_NUMBERED_SAVE = re.compile(
    r"(epoch|step|iter|fold|run|ckpt|checkpoint)[-_.]?\d+(\.weights|.?of.?(?!000)\d+)\.\w+$"
)


def format_by_name(name: str) -> str | None:
    """A guess, for a file whose content is missing or would have to be downloaded."""
    if name.endswith(INDEX_SUFFIX):
        return "bundle"
    if _VARIANT_INDEX.search(name):
        return table.SHARD_INDEX.name
    if name == DISTRIBUTED_METADATA or _RANK_METADATA.match(name):
        return "pytorch-dcp"
    if name == ORBAX_METADATA:
        return "orbax"
    if name.endswith(".ckpt"):
        return "pytorch"
    return next((row.name for row in table.FORMATS if name.lower().endswith(row.suffixes)), None)


def is_model_name(name: str) -> bool:
    """Whether it has a suffix that only weights have."""
    return _MODEL_SUFFIX.search(name) is not None


def is_orbax_file(name: str) -> bool:
    return name in (ORBAX_METADATA, ORBAX_STEP_METADATA, "_sharding", "manifest.ocdbt")


def marks_directory(name: str) -> bool:
    """Whether the directory that has this file is itself one save."""
    return is_orbax_file(name) or name in GRAPH_FILES or name.endswith(DISTRIBUTED_DATA_SUFFIX)


def is_data_file(name: str) -> bool:
    """Whether it has bytes that only another file explains."""
    return bool(SHARD_SUFFIX.search(name) or _ONNX_DATA.search(name)) or name.endswith(
        DISTRIBUTED_DATA_SUFFIX
    )


def is_training_state(name: str) -> bool:
    """Whether a trainer gives this name to a PyTorch file that is not the model."""
    return _TRAINING_STATE.fullmatch(name) is not None


def without_part_number(name: str) -> str:
    """The same for all of a checkpoint's files if any of them opens the whole, as a split GGUF model's do."""
    return _SELF_JOINING_SHARD.sub(r"\1", _RANK_METADATA.sub("__.metadata", name))


def is_numbered_shard(name: str, format: str) -> bool:
    """Whether it would open by itself, and yet is only a part of a model."""
    opens_alone = format in ("safetensors", "hdf5", "pytorch")
    return opens_alone and bool(_NUMBERED_SHARD.search(name)) and not _NUMBERED_SAVE.search(name)
