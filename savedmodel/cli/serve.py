"""`savedmodel serve`."""

import math
import re
import signal
from pathlib import Path
from typing import Annotated

import typer

from formats import storage
from formats.dtypes import as_dtype, is_floating
from formats.errors import CheckpointNotFoundError
from savedmodel.cli import choosing
from savedmodel.cli.options import parse_size
from savedmodel.service import settings


def _check_seconds(seconds: float | None) -> float | None:
    if seconds is not None and not (seconds > 0 and math.isfinite(seconds)):
        raise typer.BadParameter("it must be a positive number of seconds.")
    return seconds


def _parse_pins(rules: list[str]) -> dict[str, int]:
    pins: dict[str, int] = {}
    for rule in rules:
        if not (match := re.fullmatch(r"(.+)=([0-9]{1,18})", rule)):
            raise typer.BadParameter(f"{rule!r} is not of the form MODEL=N.", param_hint="--pin")
        if pins.setdefault(match[1], int(match[2])) != int(match[2]):
            raise typer.BadParameter(f"{match[1]!r} is pinned to two versions.", param_hint="--pin")
    return pins


def _read_token(file: Path) -> str:
    token = file.expanduser().read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch(r"[!-~]+", token):
        problem = "it must hold a token: one word of ASCII text, saved as UTF-8."
        raise typer.BadParameter(problem, param_hint="--token-file")
    return token


def _check_root(root: str) -> str:
    root = storage.normalize(root)
    storage.storage_for(root)  # refuses an unknown kind of URL
    # A bucket has no empty directories, so there an absent root is just one that is yet to be filled.
    if not storage.is_url(root) and not ((found := storage.stat(root)) and found.is_directory):
        raise CheckpointNotFoundError("no such directory.", path=root)
    return root


def command(
    root: Annotated[
        str,
        typer.Argument(metavar="ROOT", help="A directory or bucket that holds MODEL/VERSION/ directories."),
    ],
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The HTTP port; 0 takes a free one.")
    ] = settings.DEFAULT_PORT,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but a loopback address needs --token-file.")
    ] = settings.DEFAULT_HOST,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Require the bearer token in this file.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="On loopback, answer this Host name too. Repeatable."),
    ] = None,
    socket: Annotated[
        str | None, typer.Option(metavar="PATH", help="Share the weights over this Unix socket.")
    ] = None,
    socket_group: Annotated[
        str | None, typer.Option(metavar="GROUP", help="Let this group use the socket too.")
    ] = None,
    poll: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", callback=_check_seconds, help="Between scans: 1, or 30 for a bucket."
        ),
    ] = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="MODEL=N", help="Serve only this version. Repeatable.")
    ] = None,
    dtype: choosing.DTypeOption = None,
    truncate: choosing.TruncateOption = False,
    memory_limit: Annotated[
        int | None,
        typer.Option(metavar="SIZE", parser=parse_size, help="For all versions together, as in 8GiB."),
    ] = None,
    load_rate: Annotated[
        int,
        typer.Option(
            metavar="SIZE", parser=parse_size, help="Bytes a second for a background load; 0 is no cap."
        ),
    ] = settings.DEFAULT_LOAD_RATE,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", callback=_check_seconds, help="The deadline of a call.")
    ] = settings.DEFAULT_TIMEOUT,
    max_requests: Annotated[
        int, typer.Option(min=1, metavar="N", help="Calls that may run or wait; any more get 503.")
    ] = settings.DEFAULT_MAX_REQUESTS,
    as_json: Annotated[bool, typer.Option("--json", "--log-json", help="Log JSON lines.")] = False,
) -> None:
    """Serve the newest good version of each model, over HTTP and as shared memory."""
    choosing.Choice(dtype, truncate)
    if dtype and not is_floating(as_dtype(dtype)):
        raise typer.BadParameter("it must be a floating type.", param_hint="--dtype")
    if socket_group and not socket:
        raise typer.BadParameter("--socket-group needs --socket.")
    chosen = settings.Settings(
        host=host,
        port=port,
        token=_read_token(token_file) if token_file else None,
        allowed_hosts=allow_host or (),
        socket=socket and storage.normalize(socket),
        socket_group=socket_group,
        poll=poll,
        pins=_parse_pins(pin or []),
        dtype=dtype,
        truncate=truncate,
        memory_limit=memory_limit,
        load_rate=load_rate or None,
        timeout=timeout,
        max_requests=max_requests,
        root=_check_root(root),
    )
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the server takes it, which begins with a scan anyway
    from savedmodel.service import logs, server

    logs.configure(as_json=as_json)
    server.run(chosen)
