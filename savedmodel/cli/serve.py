"""`savedmodel serve`."""

import functools
import math
import re
from pathlib import Path
from typing import Annotated

import typer

from formats import storage
from formats.dtypes import as_dtype, is_floating
from formats.errors import CheckpointNotFoundError
from savedmodel.cli import choosing
from savedmodel.cli import service_options as shared
from savedmodel.cli.options import TagsOption, split_tags
from savedmodel.service import settings


def _check_seconds(seconds: float | None) -> float | None:
    if seconds is not None and not (seconds > 0 and math.isfinite(seconds)):
        raise typer.BadParameter("it must be a positive number of seconds.")
    return seconds


def _check_seconds_or_zero(seconds: float | None) -> float | None:
    return seconds and _check_seconds(seconds)


def _parse_pins(rules: list[str]) -> dict[str, int]:
    pins: dict[str, int] = {}
    for rule in rules:
        if not (match := re.fullmatch(r"(.+)=([0-9]{1,19})", rule)):
            raise typer.BadParameter(f"{rule!r} is not of the form MODEL=N.", param_hint="--pin")
        if pins.setdefault(match[1], int(match[2])) != int(match[2]):
            raise typer.BadParameter(f"{match[1]!r} is pinned to two versions.", param_hint="--pin")
    return pins


def _check_root(root: str) -> str:
    root = storage.normalize(root)
    storage.storage_for(root)  # refuses an unknown kind of URL
    # A bucket has no empty directories, so there an absent root is just one that is yet to be filled.
    if not storage.is_url(root) and not ((found := storage.stat(root)) and found.is_directory):
        raise CheckpointNotFoundError("no such directory.", path=root)
    return root


def command(
    root: Annotated[
        str | None,
        typer.Argument(metavar="ROOT", help="A directory or bucket that holds MODEL/VERSION/, or runs."),
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="TensorFlow Serving's model config, in place of ROOT.")
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The HTTP port; 0 takes a free one.")
    ] = settings.DEFAULT_PORT,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Answer gRPC here; 0 takes a free port.")
    ] = None,
    grpc_socket: Annotated[
        str | None, typer.Option(metavar="PATH", help="Answer gRPC on this Unix socket.")
    ] = None,
    grpc_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use TLS for gRPC, with this PEM certificate.")
    ] = None,
    grpc_key: Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's key.")] = None,
    grpc_client_ca: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Require a client certificate that this CA signed.")
    ] = None,
    host: shared.HostOption = settings.DEFAULT_HOST,
    token_file: shared.TokenFileOption = None,
    cert: shared.CertOption = None,
    key: shared.KeyOption = None,
    insecure: shared.InsecureOption = False,
    allow_anonymous: shared.AllowAnonymousOption = False,
    allow_host: shared.AllowHostOption = None,
    cors: Annotated[bool, typer.Option("--cors", help="Let web pages of any origin call.")] = False,
    socket: shared.SocketOption = None,
    socket_group: Annotated[
        str | None, typer.Option(metavar="GROUP", help="Let this group use the socket too.")
    ] = None,
    poll: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            callback=_check_seconds_or_zero,
            help="Between scans: 1, or 30 for a bucket. With 0, only a reload scans.",
        ),
    ] = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="MODEL=N", help="Serve only this version. Repeatable.")
    ] = None,
    allow_unavailable_labels: Annotated[
        bool,
        typer.Option("--allow-unavailable-labels", help="Let a gRPC reload leave a label waiting."),
    ] = False,
    allow_nan: shared.AllowNanOption = False,
    require: shared.RequireOption = None,
    tags: TagsOption = None,
    subtree: choosing.SubtreeOption = None,
    dtype: choosing.DTypeOption = None,
    truncate: choosing.TruncateOption = False,
    cache: shared.CacheOption = None,
    memory_limit: shared.MemoryLimitOption = None,
    load_rate: shared.LoadRateOption = settings.DEFAULT_LOAD_RATE,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", callback=_check_seconds, help="The deadline of a call.")
    ] = settings.DEFAULT_TIMEOUT,
    max_requests: shared.MaxRequestsOption = settings.DEFAULT_MAX_REQUESTS,
    call_workers: shared.CallWorkersOption = None,
    call_memory: shared.CallMemoryOption = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="ROWS", help="Join calls into batches of up to this size.")
    ] = None,
    batch_wait: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            callback=_check_seconds_or_zero,
            help=f"How long a call may wait for its batch to fill: {settings.DEFAULT_BATCH_WAIT}.",
        ),
    ] = None,
    access_log: shared.AccessLogOption = False,
    as_json: shared.LogJsonOption = False,
) -> None:
    """Serve the newest good version of each model, over HTTP and gRPC and as shared memory."""
    choosing.check_truncate(dtype, truncate)
    if dtype and not is_floating(as_dtype(dtype)):
        raise typer.BadParameter("it must be a floating type.", param_hint="--dtype")
    if (root is None) == (config is None):
        raise typer.BadParameter("give either ROOT or --config.")
    grpc_tls = shared.tls_files(grpc_cert, grpc_key, grpc_client_ca, prefix="--grpc-")
    has_grpc = grpc_port is not None or grpc_socket is not None
    for is_given, is_met, problem in (
        (socket_group, socket, "--socket-group needs --socket."),
        (pin, root, "--pin needs ROOT. In a config, use a 'specific' policy."),
        (batch_wait is not None, batch_size, "--batch-wait needs --batch-size."),
        (grpc_cert, has_grpc, "--grpc-cert needs --grpc-port or --grpc-socket."),
    ):
        if is_given and not is_met:
            raise typer.BadParameter(problem)
    shared.prepare_process(as_json=as_json)
    from savedmodel.service import server
    from savedmodel.service.config.models import read_models
    from savedmodel.service.config.server import read_tls_files

    config = config and storage.normalize(config)
    cache = cache and storage.normalize(cache)
    poll = math.inf if poll == 0 else poll
    grpc = settings.Grpc(
        port=grpc_port,
        socket=grpc_socket and storage.normalize(grpc_socket),
        read_tls=functools.partial(read_tls_files, grpc_tls) if grpc_tls else None,
        timeout=timeout,
    )
    wait = settings.DEFAULT_BATCH_WAIT if batch_wait is None else batch_wait
    chosen = settings.Settings(
        host=host,
        port=port,
        grpc=grpc if has_grpc else None,
        token=shared.read_token(token_file),
        tls=shared.tls_files(cert, key),
        allow_token_without_tls=insecure,
        allow_anonymous=allow_anonymous,
        allowed_hosts=allow_host or (),
        cors=cors,
        socket=socket and storage.normalize(socket),
        socket_group=socket_group,
        poll=poll,
        pins=_parse_pins(pin or []),
        allow_unavailable_labels=allow_unavailable_labels,
        allow_nan=allow_nan,
        required=shared.parse_requirements(require),
        tags=split_tags(tags),
        subtree=subtree,
        dtype=dtype,
        truncate=truncate,
        cache=cache,
        memory_limit=memory_limit,
        load_rate=load_rate or None,
        timeout=timeout,
        max_requests=max_requests,
        call_workers=call_workers,
        call_memory=call_memory,
        batching=settings.Batching(size=batch_size, wait=wait) if batch_size else None,
        access_log=access_log,
        root=None if root is None else _check_root(root),
        models={} if config is None else read_models(config, cache),
        config_file=config,
        config_poll=poll,
    )
    server.run(chosen)
