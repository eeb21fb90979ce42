import shlex

from typer.testing import CliRunner

from savedmodel.cli import app


def run(line, status=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
