"""Load and swap the weights of a PyTorch model."""

import importlib
from typing import Any

from formats.extras import require

require("torch", "torch", "savedmodel.torch")

from savedmodel.torch.calls import hold  # noqa: E402
from savedmodel.torch.empty import empty_parameters  # noqa: E402
from savedmodel.torch.loading import load  # noqa: E402
from savedmodel.torch.swapping import swap  # noqa: E402

__all__ = ["VerifiedReader", "empty_parameters", "hold", "load", "swap"]


def __getattr__(name: str) -> Any:
    if name == "VerifiedReader":  # importing DCP takes a second
        return importlib.import_module("savedmodel.torch.dcp").VerifiedReader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
