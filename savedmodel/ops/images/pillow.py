"""What every image decoder starts with: the library, and the limit on an image's size."""

from typing import Any

from formats.errors import LimitError
from formats.extras import require
from formats.limits import MAX_IMAGE_PIXELS


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "images", "an encoded image")


def check_size(width: int, height: int, frames: int = 1) -> None:
    """Call it with the header's figures, before any pixel is decoded."""
    if width * height * frames > MAX_IMAGE_PIXELS:
        size = f"{width:,} x {height:,} pixels" + (f" in {frames:,} frames" if frames > 1 else "")
        raise LimitError(f"an image of {size} is over the limit of {MAX_IMAGE_PIXELS:,} pixels.")
