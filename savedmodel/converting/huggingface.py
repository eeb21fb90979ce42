"""What a Hugging Face directory needs besides its tensors, so that its own library loads the same model."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence

import formats
from formats import storage
from formats.dtypes import as_dtype
from formats.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    LimitError,
    UnsupportedError,
    bulleted,
)
from formats.interface import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    MOST_COMPANION_BYTES,
    Digests,
    huggingface,
    is_numbered_shard,
    vouching,
)
from formats.limits import MAX_NESTING
from savedmodel.converting.destination import SaveTarget
from savedmodel.converting.plan import Input, Transfer

_MODULES = "modules.json"  # of sentence-transformers
_PROCESSOR = "processor_config.json"  # its settings go before those of a preprocessor_config.json
_TOKENIZER = re.compile(
    r"(\w+_)?tokenizer\w*\.(json|model(\.v\d+)?)|[\w.]+\.(spm|tiktoken|tokenizer)|(\w+_)?vocab[\w-]*\.\w+"
    r"|(spiece|spm|sentencepiece|tiktoken)[\w.]*\.model|merges\.txt|dict\.txt|bpe\.codes|chat_template\.\w+"
    r"|(tekken|special_tokens_map|added_tokens|normalizer|alphabet|emoji|byte_maps)\.json"
    r"|word_(shape|pronunciation)\.json|additional_chat_templates"
)
_CONFIGS = re.compile(
    r"([\w-]+_)?config(_sentence_transformers)?\.json|modules\.json|speaker_embeddings\w*\.json"
)
_FOLDERS = re.compile(
    r"additional_chat_templates|\w*(tokenizer|processor)\w*|language_model|speaker_embeddings"
)
_CODE = re.compile(
    r"(configuration|modeling|tokenization|(image_|video_)?processing|feature_extraction)_\w+\.py"
)
_OTHER_SIDE_FILES = re.compile(r".*\.py|.*\.index\b.*json")
_MODULE_FOLDER = re.compile(r"\d+_\w+")  # as sentence-transformers names them
_CONFIG_DTYPE = re.compile(rb'("(?:torch_)?dtype":\s*")b?float(?:16|32|64)"')
_LOADABLE_DTYPES = ("bfloat16", "float16", "float32", "float64")
# What trainers, DistributedDataParallel and torch.compile put before a model's names.
_WRAPPERS = (
    *("state_dict.", "model_state_dict.", "module.", "_orig_mod.", "_forward_module."),
    *("net.", "network.", "ema.", "ema_model.", "student.", "teacher."),
)
_INNER_WRAPPER = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_FOREIGN_NAME = re.compile(r"/|::|^blk\.\d")  # TensorFlow's, ONNX's and GGUF's


def is_config_or_tokenizer(name: str) -> bool:
    return bool(_CONFIGS.fullmatch(name) or _TOKENIZER.fullmatch(name))


def side_files(directory: str) -> Iterator[str]:
    """The relative paths of the files that a library may load with the weights. None is read to tell."""
    entries = storage.list_directory(directory)
    has_modules = any(each.name == _MODULES for each in entries)
    for name, is_directory in ((each.name, each.is_directory) for each in entries):
        if is_directory:
            if _FOLDERS.fullmatch(name) or (has_modules and _MODULE_FOLDER.fullmatch(name)):
                yield from _walk(directory, name)
        elif (
            is_config_or_tokenizer(name)
            or ADAPTER_WEIGHTS.fullmatch(name)
            or _OTHER_SIDE_FILES.fullmatch(name)
        ):
            yield name


def read_companions(
    inputs: Sequence[Input], entries: Sequence[Transfer], dtype: str | None, *, verify: bool
) -> dict[str, bytes]:
    """The files beside the first source that has any, by relative path. After a cast, the config says so."""
    is_adapter = huggingface.is_adapter([each.result.name for each in entries])
    directories = (storage.split(each.checkpoint.path)[0] or "." for each in inputs if not each.name)
    files = next(filter(None, (_read_directory(each, is_adapter, verify) for each in directories)), {})
    if dtype and CONFIG in files and (name := as_dtype(dtype).name) in _LOADABLE_DTYPES:
        files[CONFIG] = _CONFIG_DTYPE.sub(rb'\g<1>%b"' % name.encode(), files[CONFIG])
    return files


def _read_directory(directory: str, is_adapter: bool, verify: bool) -> dict[str, bytes]:
    digests = Digests(directory)

    def read(name: str) -> bytes:
        path = storage.join(directory, name)
        if verify:  # no digest follows the copy, so this is the last chance to notice damage
            return vouching.read_file(path, MOST_COMPANION_BYTES, digests)
        return storage.read_file(path, MOST_COMPANION_BYTES)

    entries = storage.list_directory(directory)
    names = {each.name for each in entries if not each.is_directory}
    missing = digests.missing(directory, names) if verify else {}
    if not is_adapter and (needed := huggingface.needed_files(missing, names)):
        raise huggingface.missing_file(storage.join(directory, needed[0]), missing[needed[0]])
    wanted = {name for name in names if is_config_or_tokenizer(name) or _CODE.fullmatch(name)}
    if not is_adapter:  # `from_pretrained` applies one that lies beside the model
        wanted.update(filter(ADAPTER_WEIGHTS.fullmatch, names))
    elif ADAPTER_CONFIG in names:  # with a config, it would look for the base model's weights here
        wanted.discard(CONFIG)
    files = {name: read(name) for name in sorted(wanted)}
    has_code = any(b'"auto_map"' in files[name] for name in wanted if name.endswith("config.json"))
    if has_code or _MODULES in files:
        files |= {name: read(name) for name in names if name.endswith(".py")}
    folders = {each.name for each in entries if each.is_directory and _FOLDERS.fullmatch(each.name)}
    if _MODULES in files:
        folders.update(_module_folders(files[_MODULES], storage.join(directory, _MODULES)))
    if any(name.endswith("config.json") for name in files):
        files |= {name: read(name) for folder in sorted(folders) for name in _walk(directory, folder)}
    return files


def _module_folders(listing: bytes, path: str) -> list[str]:
    try:
        folders = [module["path"] for module in json.loads(listing) if module["path"]]
        if all(storage.is_inside(folder) and folder.strip("./") for folder in folders):
            return folders
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise CorruptCheckpointError("it is no list of modules inside its directory.", path=path)


def _walk(directory: str, folder: str) -> Iterator[str]:
    if folder.count("/") > MAX_NESTING:
        raise LimitError(f"its folders nest more than {MAX_NESTING} deep.", path=directory)
    for entry in storage.list_directory(storage.join(directory, folder)):
        if not entry.name.startswith("."):
            name = f"{folder}/{entry.name}"
            yield from _walk(directory, name) if entry.is_directory else [name]


def check_loadable(entries: Sequence[Transfer], companions: Mapping[str, bytes], destination: str) -> None:
    """`from_pretrained` leaves random the tensors that it does not find, and uses any file that it does."""
    sources = {(storage.split(each.checkpoint.path)[1], each.checkpoint.format) for each in entries}
    present = set(storage.list_names(destination))
    if len(sources) == 1 and is_numbered_shard(*(source := sources.pop())):
        raise UnsupportedError(
            f"{source[0]} is one shard, and the result would pass for the whole model. "
            "Give its directory, or pass force=True."
        )
    configs = {CONFIG, ADAPTER_CONFIG}.intersection([*companions, *present])
    has_config = bool(configs)
    for name in (each.result.name for each in entries):
        if name.startswith(_WRAPPERS):
            advice = f"Pass subtree={name.partition('.')[0]!r}"
        elif found := _INNER_WRAPPER.search(name):
            advice = f"Pass rename='{found[0]}='"
        elif has_config and name.startswith("base_model.model.") and ADAPTER_CONFIG not in configs:
            advice = "Save it with PEFT, merged or as an adapter"
        elif "/.ATTRIBUTES/" in name:
            advice = "For plain names, pass subtree="
        elif has_config and _FOREIGN_NAME.search(name):
            advice = "Convert the model with its own library"
        else:
            continue
        raise UnsupportedError(
            f"from_pretrained knows no name such as {name!r}, and would leave the model random. "
            f"{advice}, or force=True to write it anyway."
        )
    new = {name.partition("/")[0] for name in companions}
    stale = []
    if "tokenizer_config.json" in new:
        stale += sorted(name for name in present - new if _TOKENIZER.fullmatch(name) or name == _MODULES)
    if _PROCESSOR in present - new and any(name.endswith("preprocessor_config.json") for name in new):
        stale.append(_PROCESSOR)
    if stale:
        raise UnsupportedError(
            "these files of another model would be loaded with the new one's. Remove them, choose another "
            f"directory, or pass force=True to keep them.{bulleted(stale)}",
            path=destination,
        )
    if not has_config:
        warnings.warn(f"there is no {CONFIG} beside the source. from_pretrained needs one.", stacklevel=2)


def check_names_are_kept(
    inputs: Sequence[Input], entries: Sequence[Transfer], destination: SaveTarget
) -> None:
    """A library's own file has the names that its config asks for, so that config's copy needs them all."""
    path = storage.normalize(destination.path)
    if not destination.overwrite and {CONFIG, ADAPTER_CONFIG} & set(storage.list_names(path)):
        return  # that config stays
    names = {each.result.name for each in entries}
    for checkpoint in (each.checkpoint for each in inputs):
        directory, file = storage.split(checkpoint.path)
        is_adapter = bool(huggingface.ANY_ADAPTER_WEIGHTS.fullmatch(file))
        if not is_adapter and not huggingface.ANY_MODEL_WEIGHTS.fullmatch(file):
            continue
        with formats.open(checkpoint.path) as whole:  # the input may be a subtree
            stored = list(whole.tensors)
        if any(name.startswith(_WRAPPERS) or _INNER_WRAPPER.search(name) for name in stored):
            continue
        lost = [name for name in stored if name not in names]
        # Transformers finds a base model's tensors without their prefix.
        if not lost or (not is_adapter and {name.partition(".")[2] for name in stored} == names):
            continue
        if storage.stat(storage.join(directory or ".", ADAPTER_CONFIG if is_adapter else CONFIG)):
            raise UnsupportedError(
                "the result lacks these names, so with the source's config from_pretrained would leave them "
                "random. Keep them; or write to a directory that has only the config that fits; or pass "
                f"force=True.{bulleted([repr(name) for name in lost], most=5)}"
            )


def check_not_pipeline(source: str) -> None:
    """A pipeline is several models, and a conversion writes one."""
    path = storage.normalize(source)
    if storage.stat(storage.join(path, huggingface.PIPELINE_CONFIG)):
        raise CheckpointNotFoundError(
            "it is a Diffusers pipeline. Copy it, and then convert each component's folder, such as unet, "
            "over its copy.",
            path=path,
        )
