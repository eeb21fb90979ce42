"""Load and swap the weights of a PyTorch model."""

from formats.extras import require

require("torch", "torch", "savedmodel.torch")

from savedmodel.torch.calls import hold  # noqa: E402
from savedmodel.torch.empty import empty_parameters  # noqa: E402
from savedmodel.torch.loading import load  # noqa: E402
from savedmodel.torch.swapping import swap  # noqa: E402

__all__ = ["empty_parameters", "hold", "load", "swap"]
