"""The model config: which models are served, with which versions and labels."""

import math
import os

from formats import storage
from formats.errors import CheckpointError, located
from formats.protos.schema import Message
from savedmodel.protocol.messages import ModelServerConfig
from savedmodel.service.config.text import ConfigError, parse_config, read_config
from savedmodel.service.logs import log
from savedmodel.service.settings import ModelConfig, VersionPolicy

_OTHER_MODEL_TYPE = 2


def read_models(path: str) -> dict[str, ModelConfig]:
    return parse_models(read_config(path), path)


def parse_models(data: bytes, path: str) -> dict[str, ModelConfig]:
    with located(path):
        return models_of(parse_config(data, ModelServerConfig))


def models_of(config: Message) -> dict[str, ModelConfig]:
    # A file that an editor has just truncated must not unload every model.
    if not config.HasField("model_config_list"):
        raise ConfigError("the config has no model_config_list.")
    models: dict[str, ModelConfig] = {}
    for entry in config.model_config_list.config:
        if not entry.name:
            raise ConfigError(f"the model at {entry.base_path[:200]!r} has no name.")
        if entry.name in models:
            raise ConfigError(f"model {entry.name[:200]!r} is listed twice.")
        try:
            models[entry.name] = _model(entry)
        except CheckpointError as error:
            raise ConfigError(f"model {entry.name[:200]!r}: {error}") from None
    return models


def _model(entry: Message) -> ModelConfig:
    if entry.model_platform not in ("", "tensorflow") or entry.model_type == _OTHER_MODEL_TYPE:
        raise ConfigError(f"its platform must be 'tensorflow', not {entry.model_platform[:50] or 'OTHER'!r}.")
    if not (storage.is_url(entry.base_path) or os.path.isabs(entry.base_path)):
        raise ConfigError(f"its base_path must be an absolute path or a URL, not {entry.base_path[:200]!r}.")
    if entry.HasField("logging_config"):
        log.warning(
            "model %s: logging_config is ignored. For a log of requests, see --access-log.", entry.name
        )
    labels = dict(sorted(entry.version_labels.items()))
    return ModelConfig(checked_directory(entry.base_path), _policy(entry.model_version_policy), labels)


def checked_directory(path: str) -> str:
    directory = storage.normalize(path)
    storage.storage_for(directory)  # refuses an unknown kind of URL
    return directory


def _policy(policy: Message) -> VersionPolicy:
    if policy.HasField("all"):
        return VersionPolicy(math.inf)
    if not policy.HasField("specific"):
        return VersionPolicy(policy.latest.num_versions or 1)
    if not policy.specific.versions or min(policy.specific.versions) < 0:
        raise ConfigError("a 'specific' policy must list versions, and none may be negative.")
    return VersionPolicy.specific(policy.specific.versions)
