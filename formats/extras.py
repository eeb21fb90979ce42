"""Imports the optional dependencies, each of which is installed by an extra."""

import importlib
from typing import Any

from formats.errors import UnsupportedError


def require(module: str, extra: str, purpose: str) -> Any:
    """The module, or an error that gives the install command. `purpose` names the feature that needs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f'{purpose} needs the {extra} extra. In your clone of savedmodel, run: pip install ".[{extra}]"'
        ) from error
