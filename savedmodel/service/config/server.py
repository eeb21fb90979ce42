"""The config files for batching, monitoring and TLS."""

import ssl

from formats.errors import located
from savedmodel.protocol.messages import BatchingParameters, MonitoringConfig, SSLConfig
from savedmodel.service.config.text import ConfigError, parse_config, read_config
from savedmodel.service.settings import Batching, Tls, TlsFiles

DEFAULT_BATCHING = Batching(size=1000, wait=0.0, max_queued=10)
"""What TensorFlow Serving takes for a parameter that is not given."""

_DEFAULT_MONITORING_PATH = "/monitoring/prometheus/metrics"


def read_batching(path: str) -> tuple[Batching, int | None]:
    """The parameters, and how many batches may run at once if the file says."""
    with located(path):
        parameters = parse_config(read_config(path), BatchingParameters)

        def number(name: str, least: int) -> int | None:
            if not parameters.HasField(name):
                return None
            value: int = getattr(parameters, name).value
            if value < least:
                raise ConfigError(f"{name} must be at least {least}, not {value}.")
            return value

        size = number("max_batch_size", 1) or DEFAULT_BATCHING.size
        if parameters.enable_large_batch_splitting.value:
            size = number("max_execution_batch_size", 1) or size
        allowed = list(parameters.allowed_batch_sizes)
        if allowed and (allowed != sorted(set(allowed)) or allowed[0] < 1 or allowed[-1] != size):
            raise ConfigError(f"allowed_batch_sizes must be positive, increase, and end with {size}.")
        batching = Batching(
            size=size,
            wait=(number("batch_timeout_micros", 0) or 0) / 1e6,
            allowed_sizes=tuple(allowed),
            max_queued=number("max_enqueued_batches", 1) or DEFAULT_BATCHING.max_queued,
            pads=parameters.pad_variable_length_inputs,
        )
        return batching, number("num_batch_threads", 1)


def read_monitoring_path(path: str) -> str | None:
    """The route that the file gives to the metrics, if it enables one."""
    with located(path):
        prometheus = parse_config(read_config(path), MonitoringConfig).prometheus_config
        route: str = prometheus.path or _DEFAULT_MONITORING_PATH
        if not route.startswith("/"):
            raise ConfigError(f"the path must start with a slash, unlike {route[:200]!r}.")
        return route if prometheus.enable else None


def read_tls(path: str) -> Tls:
    with located(path):
        config = parse_config(read_config(path), SSLConfig, is_secret=True)
        needed = ["server_key", "server_cert"] + ["custom_ca"] * config.client_verify
        for name in needed:
            if "-----BEGIN" not in getattr(config, name):
                raise ConfigError(f"{name} must hold PEM text itself, with \\n between its lines.")
        return Tls(
            key=config.server_key.encode(),
            certificate=config.server_cert.encode(),
            client_authority=config.custom_ca.encode() if config.client_verify else None,
        )


def read_tls_files(files: TlsFiles) -> Tls:
    ssl_context(files)  # the gRPC library would not say what is wrong with them
    return Tls(
        key=read_config(files.key),
        certificate=read_config(files.certificate),
        client_authority=read_config(files.client_authority) if files.client_authority else None,
    )


def ssl_context(files: TlsFiles) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(files.certificate, files.key, password="")  # or it would ask the terminal
    except OSError as error:
        raise ConfigError(
            f"cannot use it with the key {files.key!r}: {error.strerror}. "
            "The two must be PEM, belong together, and have no password.",
            path=files.certificate,
        ) from None
    return context
