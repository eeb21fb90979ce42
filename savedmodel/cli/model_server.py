"""`savedmodel model-server`. Typer takes our own options, and `config.flags` the rest."""

from typing import Annotated

import typer

from formats import storage
from savedmodel.cli import service_options as shared
from savedmodel.service import settings

CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def command(
    context: typer.Context,
    host: shared.HostOption = settings.DEFAULT_HOST,
    token_file: shared.TokenFileOption = None,
    cert: shared.CertOption = None,
    key: shared.KeyOption = None,
    insecure: shared.InsecureOption = False,
    allow_anonymous: shared.AllowAnonymousOption = False,
    allow_host: shared.AllowHostOption = None,
    socket: shared.SocketOption = None,
    share_weights: Annotated[
        bool, typer.Option("--share-weights", help="Let HTTP clients read the weights, as `serve` does.")
    ] = False,
    allow_nan: shared.AllowNanOption = False,
    require: shared.RequireOption = None,
    cache: shared.CacheOption = None,
    memory_limit: shared.MemoryLimitOption = None,
    load_rate: shared.LoadRateOption = settings.DEFAULT_LOAD_RATE,
    max_requests: shared.MaxRequestsOption = settings.DEFAULT_MAX_REQUESTS,
    call_workers: shared.CallWorkersOption = None,
    call_memory: shared.CallMemoryOption = None,
    access_log: shared.AccessLogOption = False,
    as_json: shared.LogJsonOption = False,
    version: Annotated[bool, typer.Option("--version", help="Print the version, and exit.")] = False,
) -> None:
    """Serve in place of tensorflow_model_server, with its flags.

    For example: --port=8500 --rest_api_port=8501 --model_name=ranker --model_base_path=/models/ranker

    Or give --model_config_file. docs/tensorflow-serving.md lists every flag. The options below are our own.
    """
    if version:
        from importlib import metadata

        print("savedmodel", metadata.version("savedmodel"))
        return
    own = settings.Settings(
        host=host,
        token=shared.read_token(token_file),
        tls=shared.tls_files(cert, key),
        allow_token_without_tls=insecure,
        allow_anonymous=allow_anonymous,
        allowed_hosts=allow_host or (),
        socket=socket and storage.normalize(socket),
        shares_weights=share_weights,
        allow_nan=allow_nan,
        required=shared.parse_requirements(require),
        cache=cache and storage.normalize(cache),
        memory_limit=memory_limit,
        load_rate=load_rate or None,
        max_requests=max_requests,
        call_workers=call_workers,
        call_memory=call_memory,
        access_log=access_log,
    )
    shared.prepare_process(as_json=as_json)
    from savedmodel.service import server
    from savedmodel.service.config.flags import apply_flags

    commands = context.find_root().command.commands.values()  # type: ignore[attr-defined]
    servers = [each for each in commands if each.name in ("serve", "model-server")]
    options = {name for each in servers for option in each.params for name in option.opts}
    server.run(apply_flags(context.args, own, options))
