"""The loader behind vLLM's `--load-format savedmodel`. vLLM finds `register` by its entry point."""

import copy
import time
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

import restore
from formats import storage
from formats.errors import UnsupportedError
from savedmodel.pretrained.folders import resolve


class VerifiedLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's own loader, with its check for missing weights, over `restore.stream`.

    `--model-loader-extra-config` holds the options of the stream, and may give the weights another `source`.
    """

    def __init__(self, load_config: Any) -> None:
        self._options = dict(load_config.model_loader_extra_config)
        self._source = self._options.pop("source", None)
        without_options = copy.copy(load_config)  # which the base class would refuse
        without_options.model_loader_extra_config = {}
        super().__init__(without_options)

    def _path(self, model: str, revision: str | None, subfolder: str | None = None) -> str:
        path = resolve(model, revision)
        if self.load_config.download_dir and storage.is_on_hub(path):
            raise UnsupportedError("--load-format savedmodel does not take --download-dir. Set HF_HUB_CACHE.")
        return storage.join(path, subfolder) if subfolder else path

    def download_model(self, model_config: Any) -> None:
        if storage.is_on_hub(path := self._source or self._path(model_config.model, model_config.revision)):
            for _ in restore.stream(path, **self._options):
                pass

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        others = getattr(model, "secondary_weights", ())
        picks_files = any(getattr(each, "allow_patterns_overrides", None) for each in (model, *others))
        if picks_files or self.load_config.safetensors_load_strategy == "torchao":
            raise UnsupportedError("this model needs vLLM's own reader. Leave out --load-format savedmodel.")
        paths = [("", self._source or self._path(model_config.model, model_config.revision))]
        paths += [(x.prefix, self._path(x.model_or_path, x.revision, x.subfolder)) for x in others]
        self.counter_before_loading_weights = time.perf_counter()  # for the duration that vLLM logs
        for prefix, path in paths:
            for name, tensor in restore.stream(path, framework="torch", **self._options):
                yield prefix + name, tensor


def register() -> None:
    register_model_loader("savedmodel")(VerifiedLoader)
