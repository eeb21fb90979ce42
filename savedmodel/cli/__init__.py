"""The command line. A command's module imports its heavy parts only when it runs, so start-up is quick."""

import sys
from typing import Annotated

import typer

from formats.errors import CheckpointError, printable
from savedmodel.cli import (
    delta,
    diff,
    freeze,
    inspect,
    model_server,
    restore,
    run,
    save,
    serve,
    status,
    steps,
    verify,
)
from savedmodel.cli.output import in_command_terms

app = typer.Typer(
    help="Save, restore and serve model weights, with no framework needed.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in (inspect, steps, restore, verify, save, delta, diff, run, freeze):
    app.command(_module.__name__.rpartition(".")[2])(in_command_terms()(_module.command))
app.command("serve")(serve.command)
app.command("status")(status.command)
app.command("model-server", context_settings=model_server.CONTEXT_SETTINGS)(model_server.command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        from restore.interface import describe_runner

        print(f"savedmodel {version('savedmodel')} ({describe_runner()})")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and the engine."
        ),
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="savedmodel")
    except CheckpointError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {printable(str(error))}")
