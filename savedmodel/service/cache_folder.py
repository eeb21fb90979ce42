"""The service's own part of the host's cache, which eviction does not reach."""

import hashlib
import os
from pathlib import Path

from formats import storage
from formats.errors import StorageError


def live_folder(cache: str) -> Path:
    """Made if it is absent, and private to this user."""
    folder = Path(cache, f"live-v1-{os.geteuid()}").absolute()
    if storage.is_url(cache):
        raise StorageError("the cache must be a local directory.", path=cache)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.lstat().st_uid != os.geteuid():
            raise StorageError("it is another user's.", path=str(folder))
        folder.chmod(0o700)
    except OSError as error:
        raise StorageError(f"cannot use it as the cache: {error.strerror}.", path=cache) from None
    return folder


def name_for(*key: str) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
