"""The host's cache of objects in buckets. It is off unless `SAVEDMODEL_CACHE` names a directory."""

from formats.storage.cache.directory import CacheDirectory
from formats.storage.cache.files import CachedFile, LocalCopy
from formats.storage.cloud.objects import CloudFile
from formats.storage.seam import File

__all__ = ["CachedFile", "LocalCopy", "forget", "open_object", "whole_copy"]


def open_object(url: str) -> File:
    """The bucket is always asked for the object's version, and so also decides who may read it."""
    directory = CacheDirectory.from_environment()
    if directory is None:
        return CloudFile(url)
    origin = CloudFile(url, head_bytes=1)
    # Without a tag, two versions that were written within a second would look alike.
    return CachedFile(origin, directory) if origin.size and origin.tag else origin


def forget(file: File, offset: int = 0, length: int | None = None) -> bool:
    """Have bytes that proved wrong fetched anew at their next read. False if the file is not cached."""
    file = file.cached if isinstance(file, LocalCopy) else file
    if isinstance(file, CachedFile):
        file.forget(offset, file.size if length is None else length)
    return isinstance(file, CachedFile)


def whole_copy(file: File) -> str | None:
    """The path of a checked copy of all of an open object. None if the cache does not keep one."""
    return file.whole_copy() if isinstance(file, CachedFile) else None
