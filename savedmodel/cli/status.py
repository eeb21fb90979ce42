"""`savedmodel status`."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from formats.errors import printable
from savedmodel.cli import output
from savedmodel.cli.service_options import read_token

_MOST_UNLOADED = 3  # that are listed for a model, of those that left without an error


def command(
    address: Annotated[
        str, typer.Argument(metavar="ADDRESS", help="The server's HOST:PORT, its URL, or its socket's path.")
    ],
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Send the bearer token in this file.")
    ] = None,
    ca_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use TLS, and trust this PEM certificate.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Send the token to another host without TLS.")
    ] = False,
    timeout: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to wait.")] = 10,
    as_json: output.JsonOption = False,
) -> None:
    """Show what a server serves, and why anything failed. Exits with 1 unless every model is live."""
    from savedmodel.client.client import Client

    if re.fullmatch(r"([\w.-]+|\[[\w:.]+\]):\d+", address) and not os.path.exists(address):
        address = f"{'https' if ca_file else 'http'}://{address}"
    with Client(address, read_token(token_file), timeout, ca_file=ca_file, insecure=insecure) as client:
        overview = client.overview()
    if as_json:
        output.print_json(overview)
    else:
        _print(overview)
    models = overview["models"].values()
    if not models or any(model["default_version"] is None for model in models):
        raise typer.Exit(1)


def _print(overview: dict[str, Any]) -> None:
    rows = []
    problems = [f"{what}: {error}" for what, error in overview["errors"].items()]
    for name, model in sorted(overview["models"].items()):
        unloaded = [each for each in model["versions"] if each["state"] == "END" and not each["error"]]
        versions = [each for each in model["versions"] if each not in unloaded[_MOST_UNLOADED:]]
        rows += [_row(name, model, each) for each in versions] or [[name, "-", "no versions", "", "", ""]]
        if model["error"]:
            problems.append(f"{name}: {model['error']}")
        if model["from_cache"]:
            problems.append(f"{name}: until its bucket answers, what was last live comes from the cache.")
        problems += [
            f"{name} version {each['version']}: {each['error']}" for each in versions if each["error"]
        ]
    if rows:
        output.print_table(["MODEL", "VERSION", "STATE", "LABELS", "VERIFIED BY", "READ"], rows, right=[1, 5])
    else:
        print("The server has no models.")
    for problem in problems:
        print("\n" + "\n".join(map(printable, problem.split("\n"))))


def _row(name: str, model: dict[str, Any], version: dict[str, Any]) -> list[str]:
    number, progress = version["version"], version["progress"]
    labels = ["(default)"] if number == model["default_version"] else []
    labels += [label for label, at in model["labels"].items() if at == number]
    labels += [f"{label} (waiting)" for label, at in model["pending_labels"].items() if at == number]
    state = "FAILED" if version["state"] == "END" and version["error"] else version["state"]
    read = f"{progress['bytes_done'] / (progress['bytes_total'] or 1):.0%}" if progress else ""
    sources = dict.fromkeys(map(os.path.basename, version["verified_by"]))
    return [name, str(number), state, ", ".join(labels), ", ".join(sources), read]
