"""A pretrained model's folders: where they are, what their configs say, and which weights they mean."""

import functools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from formats import storage
from formats.errors import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedError, bulleted
from formats.extras import require
from formats.interface import DELTA_SUFFIX, Digests, download_process, hub, huggingface, vouching
from formats.limits import MAX_INDEX_BYTES
from formats.storage import PathLike

CONFIG, PIPELINE_CONFIG = huggingface.CONFIG, huggingface.PIPELINE_CONFIG
ADAPTER_CONFIG, GENERATION_CONFIG = huggingface.ADAPTER_CONFIG, huggingface.GENERATION_CONFIG

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
_PROCESSOR_SETTINGS = re.compile(r"(\w+_config|special_tokens_map|added_tokens)\.json")
_WHOLE_TOKENIZER, _VOCABULARY = "tokenizer.json", re.compile(r"vocab\.(json|txt)|merges\.txt|.*\.model")


def resolve(source: PathLike, revision: str | None = None) -> str:
    """A directory or a URL. As in the libraries, a directory that exists goes before a name on the Hub."""
    path = storage.normalize(source)
    if isinstance(source, str) and _HUB_NAME.fullmatch(source) and not os.path.exists(path):
        path = hub.PREFIX + (source if "/" in source else _full_name(source))
    if revision and storage.is_on_hub(path):
        if (place := hub.parse(path)).revision:
            raise ValueError("give the revision in the URL or as revision=, not both")
        path = place._replace(revision=revision.replace("/", "%2F")).url
    return path


def expect_download(path: str) -> None:
    """For a model that was never cached, start the process that downloads while the Hub is being asked."""
    if storage.is_on_hub(path):
        cache = require("huggingface_hub.constants", "hub", "a model on the Hub").HF_HUB_CACHE
        if not os.path.isdir(
            os.path.join(cache, "--".join(["models", *hub.parse(path).repository.split("/")]))
        ):
            download_process.start_early()


def _full_name(name: str) -> str:
    """Early models had no organization, and old adapters still name them so."""
    client = require("huggingface_hub", "hub", "a name on the Hub")
    try:
        return str(client.model_info(name).id)
    except Exception:
        advice = "there is no such directory. For a model on the Hub, write ORG/NAME."
        raise CheckpointNotFoundError(advice, path=name) from None


class Folder:
    def __init__(self, path: str, *, verify: bool) -> None:
        self.path, self.verify = storage.pin(path), verify
        self._contents: dict[str, bytes] = {}
        # The Hub refuses to list a folder during an outage, but still gives the files that are cached.
        entries = (storage.walk_bucket if storage.is_on_hub(path) else storage.list_directory)(self.path)
        self.files = [each.name for each in entries if not each.is_directory and "/" not in each.name]
        self.folders = {x.name.partition("/")[0] for x in entries if x.is_directory or "/" in x.name}
        self._digests = Digests()
        self.missing = self._digests.missing(self.path, {*self.files, *self.folders}) if verify else {}
        self.needed = huggingface.needed_files(self.missing, self.files)

    def place(self, name: str) -> str:
        return storage.join(self.path, name)

    def child(self, name: str) -> "Folder":
        return Folder(self.place(name), verify=self.verify)

    def read(self, name: str) -> bytes:
        self.refuse_missing([name])
        if name not in self._contents:
            checked = functools.partial(vouching.read_file, digests=self._digests)
            read_file = checked if self.verify else storage.read_file
            self._contents[name] = read_file(self.place(name), MAX_INDEX_BYTES)
        return self._contents[name]

    def config(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            found = json.loads(self.read(name)) if name in self.files else {}
        except (ValueError, RecursionError) as error:
            raise CorruptCheckpointError(f"it is not valid JSON ({error}).", path=self.place(name)) from None
        if not isinstance(found, dict):
            raise CorruptCheckpointError("it is not a JSON object.", path=self.place(name))
        return found

    def explain_missing_config(self) -> CheckpointNotFoundError | UnsupportedError:
        if not (self.files or self.folders):
            if (found := storage.stat(self.path)) and not found.is_directory:
                return UnsupportedError("it is a file. Give the folder with its config.", path=self.path)
            return CheckpointNotFoundError("there is no such folder, or it is empty.", path=self.path)
        held = bulleted([*sorted(self.files), *sorted(f"{name}/" for name in self.folders)])
        return CheckpointNotFoundError(
            f"it has no {CONFIG}, {PIPELINE_CONFIG} or {ADAPTER_CONFIG}. It holds:{held}", path=self.path
        )

    def refuse_missing(self, names: Iterable[str]) -> None:
        """Raise if a SHA256SUMS lists one of these files or folders, and it is not there."""
        for name in names:
            if name in self.missing:
                raise huggingface.missing_file(self.place(name), self.missing[name])

    def check_processor_is_whole(self) -> None:
        """A tokenizer or a processor takes defaults for what it lacks. One form of a vocabulary will do."""
        self.refuse_missing(filter(_PROCESSOR_SETTINGS.fullmatch, self.missing))
        if _WHOLE_TOKENIZER not in self.files:
            self.refuse_missing(filter(_VOCABULARY.fullmatch, self.missing))
            if not any(map(_VOCABULARY.fullmatch, self.files)):
                self.refuse_missing([_WHOLE_TOKENIZER])

    def check_not_only_deltas(self) -> None:
        """No library looks for a delta, and beside an adapter it would be passed over for the named base."""
        deltas = sorted(name for name in self.files if name.endswith(DELTA_SUFFIX))
        others = set(self.files).difference(deltas)
        if any(map(huggingface.ANY_MODEL_WEIGHTS.fullmatch, others)):
            return
        if any(map(huggingface.ANY_ADAPTER_WEIGHTS.fullmatch, others)):
            deltas = [name for name in deltas if CONFIG in others and name in huggingface.MODEL_DELTAS]
        if deltas and {CONFIG, ADAPTER_CONFIG} & others:
            command = f"savedmodel save {shlex.quote(self.place(deltas[-1]))} NEW --format huggingface"
            raise UnsupportedError(
                f"its weights are a delta, which from_pretrained does not read. Run `{command}`, "
                "and use NEW in this folder's place.",
                path=self.path,
            )

    def likely_weights(self, stem: str, variant: str | None, use_safetensors: bool | None) -> list[str]:
        """The files to start on. The library makes the choice, and any other file is read when it asks."""
        variants = [f".{variant}", ""] if variant else [""]
        names = (name for each in variants for name in _spellings(stem, each, use_safetensors))
        if (first := next((name for name in names if name in self.files), None)) is None:
            return []
        if not first.endswith(".json"):
            return [first]
        if not isinstance(places := self.config(first).get("weight_map"), dict):
            raise CorruptCheckpointError("it has no weight_map.", path=self.place(first))
        shards = sorted(set(map(str, places.values())))
        if missing := [name for name in shards if name not in self.files]:
            problem = f"it names shards that are not beside it:{bulleted(missing)}"
            raise CheckpointNotFoundError(problem, path=self.place(first))
        return shards


def _spellings(stem: str, variant: str, use_safetensors: bool | None) -> Iterator[str]:
    kinds = [] if use_safetensors is False else [(stem, "safetensors")]
    kinds += [] if use_safetensors else [("pytorch_model" if stem == "model" else stem, "bin")]
    for name, suffix in kinds:
        yield f"{name}{variant}.{suffix}"
        yield f"{name}.{suffix}.index{variant}.json"
