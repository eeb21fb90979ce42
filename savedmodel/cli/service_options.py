"""The options that `serve` and `model-server` share."""

import re
import signal
from pathlib import Path
from typing import Annotated

import typer

from savedmodel.cli.options import parse_size
from savedmodel.service.settings import Requirement, TlsFiles

HostOption = Annotated[
    str,
    typer.Option(
        "--host",
        metavar="ADDRESS",
        help="Any but a loopback address needs --token-file or --allow-anonymous.",
    ),
]
TokenFileOption = Annotated[
    Path | None, typer.Option("--token-file", metavar="FILE", help="Require the bearer token in this file.")
]
CertOption = Annotated[
    Path | None, typer.Option("--cert", metavar="FILE", help="Use TLS for HTTP, with this PEM certificate.")
]
KeyOption = Annotated[Path | None, typer.Option("--key", metavar="FILE", help="The certificate's key.")]
InsecureOption = Annotated[
    bool, typer.Option("--insecure", help="Take the token from other hosts without TLS, as behind a proxy.")
]
AllowAnonymousOption = Annotated[
    bool, typer.Option("--allow-anonymous", help="Answer other hosts without a token, except for reloads.")
]
AllowHostOption = Annotated[
    list[str] | None,
    typer.Option("--allow-host", metavar="NAME", help="On loopback, answer this Host name too. Repeatable."),
]
SocketOption = Annotated[
    str | None, typer.Option("--socket", metavar="PATH", help="Share the weights over this Unix socket.")
]
CacheOption = Annotated[
    str | None,
    typer.Option(
        "--cache",
        metavar="DIR",
        envvar="SAVEDMODEL_CACHE",
        help="Keep a bucket's files here, and start from them if the bucket is down.",
    ),
]
MemoryLimitOption = Annotated[
    int | None,
    typer.Option(
        "--memory-limit", metavar="SIZE", parser=parse_size, help="For all versions together, as in 8GiB."
    ),
]
LoadRateOption = Annotated[
    int,
    typer.Option(
        "--load-rate",
        metavar="SIZE",
        parser=parse_size,
        help="Bytes a second for a background load; 0 is no cap.",
    ),
]
AllowNanOption = Annotated[
    bool, typer.Option("--allow-nan", help="Accept a version that has NaN where the one before it has none.")
]
RequireOption = Annotated[
    list[str] | None,
    typer.Option(
        "--require",
        metavar="CHECK",
        help=f"Also ask this of a version: {', '.join(Requirement)}. Repeatable.",
    ),
]
MaxRequestsOption = Annotated[
    int,
    typer.Option("--max-requests", min=1, metavar="N", help="Calls that may run or wait; more are refused."),
]
CallWorkersOption = Annotated[
    int | None,
    typer.Option(
        "--call-workers", min=1, metavar="N", help="Processes that run calls: one a core, and at least 2."
    ),
]
CallMemoryOption = Annotated[
    int | None,
    typer.Option(
        "--call-memory",
        metavar="SIZE",
        parser=parse_size,
        help="Memory for one call: 2GiB, or twice the version's size if that is more.",
    ),
]
AccessLogOption = Annotated[bool, typer.Option("--access-log", help="Log every request.")]
LogJsonOption = Annotated[bool, typer.Option("--json", "--log-json", help="Log JSON lines.")]


def read_token(file: Path | None) -> str | None:
    if file is None:
        return None
    token = file.expanduser().read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch(r"[!-~]+", token):
        problem = "it must hold a token: one word of ASCII text, saved as UTF-8."
        raise typer.BadParameter(problem, param_hint="--token-file")
    return token


def tls_files(
    certificate: Path | None, key: Path | None, authority: Path | None = None, *, prefix: str = "--"
) -> TlsFiles | None:
    """`prefix` is what the options' names start with."""
    if certificate and key:
        return TlsFiles(
            key=str(key), certificate=str(certificate), client_authority=str(authority) if authority else None
        )
    if certificate or key or authority:
        raise typer.BadParameter(f"TLS needs both {prefix}cert and {prefix}key.")
    return None


def parse_requirements(texts: list[str] | None) -> frozenset[Requirement]:
    """Each text may name several, with commas."""
    names = {name.strip() for text in texts or () for name in text.split(",")}
    if unknown := names.difference(Requirement):
        problem = f"{min(unknown)!r} is not one of {', '.join(Requirement)}."
        raise typer.BadParameter(problem, param_hint="--require")
    return frozenset(map(Requirement, names))


def prepare_process(*, as_json: bool) -> None:
    """Call this before reading a config, which may log a warning."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the server takes it, which begins with a scan anyway
    from savedmodel.service import logs

    logs.configure(as_json=as_json)
