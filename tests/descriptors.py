"""Which files a process has open."""

import contextlib
import os
from pathlib import Path


def open_files(process="self"):
    targets = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return targets


def open_files_below(directory):
    """Not a count of all descriptors: other threads open and close their own at any moment."""
    directory = directory.resolve()
    return [target for target in open_files() if Path(target).is_relative_to(directory)]
