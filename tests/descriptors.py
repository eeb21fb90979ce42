"""Which files this process has open."""

import contextlib
import os
from pathlib import Path


def open_files_below(directory):
    """Not a count of all descriptors: other threads open and close their own at any moment."""
    targets = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(Path(os.readlink(link)))
    return [target for target in targets if target.is_relative_to(directory.resolve())]
