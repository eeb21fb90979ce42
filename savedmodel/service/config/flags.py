"""The flags of `tensorflow_model_server`, and the settings that they mean."""

import argparse
import dataclasses
import difflib
import functools
import math
from collections.abc import Collection, Sequence
from typing import NoReturn

from formats import storage
from formats.cgroups import usable_cores
from savedmodel.service.config import server
from savedmodel.service.config.models import checked_directory, read_models
from savedmodel.service.config.text import ConfigError
from savedmodel.service.logs import log
from savedmodel.service.settings import Grpc, ModelConfig, Retries, Settings

_DEFAULTS: dict[str, bool | int | str] = {
    "port": 8500,
    "grpc_socket_path": "",
    "grpc_channel_arguments": "",
    "ssl_config_file": "",
    "enable_grpc_healthcheck_service": False,
    "enable_serialization_as_tensor_content": False,
    "rest_api_port": 0,
    "rest_api_timeout_in_ms": 30_000,
    "rest_api_enable_cors_support": False,
    "monitoring_config_file": "",
    "model_name": "default",
    "model_base_path": "",
    "model_config_file": "",
    "model_config_file_poll_wait_seconds": 0,
    "file_system_poll_wait_seconds": 1,
    "allow_version_labels_for_unavailable_models": False,
    "saved_model_tags": "serve",
    "load_retry_interval_micros": 60_000_000,
    "enable_model_warmup": True,
    "num_request_iterations_for_warmup": 1,
    "enable_batching": False,
    "batching_parameters_file": "",
    "enable_per_model_batching_parameters": False,
    "enable_signature_method_name_check": False,
    # Ignoring these would change results or security, so they may be given only as they are here.
    "use_alts_credentials": False,
    "prefer_tflite_model": False,
    "mixed_precision": "",
}
_REFUSED = {
    "use_alts_credentials": "Use --ssl_config_file or --token-file.",
    "prefer_tflite_model": "Only a SavedModel's own graph is run.",
    "mixed_precision": "Every op computes in the dtype that its graph declares.",
}
_TENSORFLOW_TUNING = (
    "enable_profiler",
    "flush_filesystem_caches",
    "grpc_max_threads",
    "num_load_threads",
    "num_tflite_interpreters_per_pool",
    "num_tflite_pools",
    "num_unload_threads",
    "per_process_gpu_memory_fraction",
    "platform_config_file",
    "remove_unused_fields_from_bundle_metagraph",
    "rest_api_num_threads",
    "skip_initialize_tpu",
    "tensorflow_inter_op_parallelism",
    "tensorflow_intra_op_parallelism",
    "tensorflow_session_config_file",
    "tensorflow_session_parallelism",
    "thread_pool_factory_config_file",
    "xla_cpu_compilation_enabled",
    "xla_gpu_compilation_enabled",
)
_DEFAULT_RETRIES = 5
_MISSPELLING_SIMILARITY = 0.88


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}.")


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def _parse(arguments: Sequence[str], own_options: Collection[str]) -> argparse.Namespace:
    """The last of a repeated flag wins, as Docker's entry point puts the user's after its own."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for name, default in _DEFAULTS.items():
        if isinstance(default, bool):
            parser.add_argument(f"--{name}", type=_boolean, default=default, nargs="?", const=True)
        else:
            parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--max_num_load_retries", type=int)
    for name in _TENSORFLOW_TUNING:
        parser.add_argument(f"--{name}", nargs="?", const="")
    flags, unknown = parser.parse_known_args(arguments)
    for name, advice in _REFUSED.items():
        if getattr(flags, name):
            raise ConfigError(f"--{name} is not supported. {advice}")
    known = [*(f"--{name}" for name in _DEFAULTS), *own_options]
    for argument in unknown:
        name = argument.partition("=")[0]
        if meant := difflib.get_close_matches(name, known, 1, _MISSPELLING_SIMILARITY):
            advice = "Only `serve` has it." if name == meant[0] else f"Did you mean {meant[0]}?"
            raise ConfigError(f"there is no flag {name!r}. {advice}")
        log.warning("unknown argument, which is ignored: %s", argument, extra={"event": "flags"})
    if tuning := [f"--{name}" for name in _TENSORFLOW_TUNING if getattr(flags, name) is not None]:
        notice = "these flags tune TensorFlow itself, and have no effect here: %s"
        log.warning(notice, ", ".join(tuning), extra={"event": "flags"})
    return flags


def apply_flags(arguments: Sequence[str], settings: Settings, own_options: Collection[str] = ()) -> Settings:
    """`settings`, which hold our own options, with what TensorFlow Serving's flags say.

    `own_options` are those of `serve`, which like a misspelt flag would change results if they were ignored.
    """
    flags = _parse(arguments, own_options)
    _check(flags)
    config_file = storage.normalize(flags.model_config_file) if flags.model_config_file else None
    if config_file:
        models = read_models(config_file, settings.cache)
    else:
        models = {flags.model_name: ModelConfig(checked_directory(flags.model_base_path))}
    batching, batch_threads = server.DEFAULT_BATCHING if flags.enable_batching else None, None
    if flags.batching_parameters_file:
        batching, batch_threads = server.read_batching(flags.batching_parameters_file)
    monitoring = flags.monitoring_config_file
    return dataclasses.replace(
        settings,
        needs_signatures=True,
        listen_when_ready=True,
        port=flags.rest_api_port or None,
        grpc=_grpc(flags),
        timeout=_or_never(flags.rest_api_timeout_in_ms / 1000),
        cors=flags.rest_api_enable_cors_support,
        monitoring_path=server.read_monitoring_path(monitoring) if monitoring else None,
        models=models,
        config_file=config_file,
        config_poll=_or_never(flags.model_config_file_poll_wait_seconds),
        poll=_or_never(flags.file_system_poll_wait_seconds),
        allow_unavailable_labels=flags.allow_version_labels_for_unavailable_models,
        tags=flags.saved_model_tags.replace(",", " ").split(),
        retries=_retries(flags),
        warmup_iterations=max(1, flags.num_request_iterations_for_warmup) if flags.enable_model_warmup else 0,
        batching=batching,
        per_model_batching=flags.enable_batching and flags.enable_per_model_batching_parameters,
        call_workers=settings.call_workers or _workers_for(batch_threads),
        check_method_names=flags.enable_signature_method_name_check,
    )


def _check(flags: argparse.Namespace) -> None:
    if not (flags.model_base_path or flags.model_config_file):
        raise ConfigError("give --model_base_path or --model_config_file.")
    if not (flags.port or flags.grpc_socket_path):
        raise ConfigError("give --port or --grpc_socket_path. A port of 0 is closed.")
    if not all(0 <= port <= 65535 for port in (flags.port, flags.rest_api_port)):
        raise ConfigError("--port and --rest_api_port must be from 0 to 65535.")
    if flags.port == flags.rest_api_port != 0:
        raise ConfigError("--rest_api_port must differ from --port, which is gRPC's.")
    if flags.batching_parameters_file and not flags.enable_batching:
        raise ConfigError("--batching_parameters_file needs --enable_batching.")


def _or_never(seconds: float) -> float:
    return seconds if seconds > 0 else math.inf


def _workers_for(batch_threads: int | None) -> int | None:
    """Files often ask for dozens of threads, but a worker is a process, and one a core is enough."""
    return batch_threads and max(2, min(batch_threads, usable_cores()))


def _retries(flags: argparse.Namespace) -> Retries:
    """Damaged files would only fail again, five minutes later, so they are retried only on request."""
    count = flags.max_num_load_retries
    return Retries(
        count=_DEFAULT_RETRIES if count is None else count,
        seconds=max(0, flags.load_retry_interval_micros) / 1e6,
        any_failure=count is not None,
    )


def _grpc(flags: argparse.Namespace) -> Grpc:
    arguments: dict[str, int | str] = {}
    for pair in filter(None, flags.grpc_channel_arguments.split(",")):
        name, has_value, value = pair.strip().partition("=")
        if not has_value:
            raise ConfigError(f"--grpc_channel_arguments takes NAME=VALUE pairs, not {pair!r}.")
        arguments[name] = int(value) if value.removeprefix("-").isdecimal() else value
        if isinstance(number := arguments[name], int) and not -(2**31) <= number < 2**31:
            raise ConfigError(f"--grpc_channel_arguments takes numbers of 32 bits, not {pair!r}.")
    return Grpc(
        port=flags.port or None,
        socket=flags.grpc_socket_path or None,
        read_tls=functools.partial(server.read_tls, flags.ssl_config_file) if flags.ssl_config_file else None,
        timeout=math.inf,
        channel_arguments=arguments,
        closes_idle_channels=False,  # TensorFlow Serving never does, so its clients may not expect it
        health_service=flags.enable_grpc_healthcheck_service,
        tensor_content=flags.enable_serialization_as_tensor_content,
    )
