"""The model config: which models are served, with which versions and labels."""

import math
import os

from formats import storage
from formats.errors import CheckpointError, StorageError, located
from formats.protos.schema import Message
from savedmodel.protocol.messages import ModelServerConfig
from savedmodel.service.cache_folder import live_folder, name_for
from savedmodel.service.config.text import ConfigError, parse_config, read_config
from savedmodel.service.logs import log
from savedmodel.service.settings import ModelConfig, VersionPolicy

_OTHER_MODEL_TYPE = 2


def read_models(path: str, cache: str | None) -> dict[str, ModelConfig]:
    """For a start. If the file's bucket is down, the cache has the last good one."""
    try:
        data = read_config(path)
    except StorageError as error:
        if not (copy := _copy_path(path, cache)) or not storage.stat(copy):
            raise
        log.warning("the cache's copy of the config is used: %s", str(error), extra={"event": "from-cache"})
        data = read_config(copy)
    return parse_models(data, path, cache)


def parse_models(data: bytes, path: str, cache: str | None = None) -> dict[str, ModelConfig]:
    """A good one is kept in the cache."""
    with located(path):
        models = models_of(parse_config(data, ModelServerConfig))
    try:
        if copy := _copy_path(path, cache):
            with storage.stage(copy) as stage:
                storage.commit_bytes(stage, os.path.basename(copy), data)
    except CheckpointError as error:
        log.warning("the cache lacks the config: %s", str(error), extra={"event": "not-cached"})
    return models


def _copy_path(path: str, cache: str | None) -> str | None:
    return f"{live_folder(cache)}/{name_for(path)}.config" if cache and storage.is_url(path) else None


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
