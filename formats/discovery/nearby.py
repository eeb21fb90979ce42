"""Lists directories by name alone, for searches that must stay cheap beside very many files."""

import contextlib
import itertools
import os
from typing import NamedTuple

from formats import storage
from formats.storage.seam import AccessDeniedError


class Neighbours(NamedTuple):
    files: list[str]
    directories: list[str]  # without hidden ones, such as a running save's


def list_children(directory: str, most: int | None = None) -> Neighbours:
    """Empty if the directory may not be read. On disk, `most` bounds how many names are looked at."""
    listing = Neighbours([], [])
    with contextlib.suppress(AccessDeniedError):
        for name, is_directory in _children(directory, most):
            if not is_directory:
                listing.files.append(name)
            elif not name.startswith("."):
                listing.directories.append(name)
    return listing


def _children(directory: str, most: int | None) -> list[tuple[str, bool]]:
    if storage.is_url(directory):
        return [(entry.name, entry.is_directory) for entry in storage.list_directory(directory)]
    found = []
    with contextlib.suppress(OSError), os.scandir(directory or ".") as entries:
        for entry in itertools.islice(entries, most):
            with contextlib.suppress(OSError):  # such as a link that loops
                found.append((entry.name, entry.is_dir()))
    return found
