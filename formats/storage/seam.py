"""What a place that holds files must offer. Faults are `CheckpointError`s, never bare `OSError`s."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, Protocol

from formats.errors import CheckpointNotFoundError, StorageError


class AccessDeniedError(StorageError):
    """A bucket refused. To those who may not list it, that is also its answer for a missing object."""


class BrokenLinkError(CheckpointNotFoundError):
    """A symbolic link leads nowhere. Unlike an absent file, it is never passed over for another."""


class ReadSizes(NamedTuple):
    """Read sizes that suit a kind of storage."""

    remote: bool
    chunk_bytes: int  # fetched by one call
    split_bytes: int  # given to one worker at a time
    gap_bytes: int  # a shorter gap between wanted ranges costs less to read than to skip


class Entry(NamedTuple):
    name: str
    is_directory: bool
    size: int
    version: str  # differs after any change to a file
    is_broken_link: bool = False


class File(Protocol):
    path: str
    size: int
    version: str
    read_sizes: ReadSizes

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill all of `buffer` or raise. Any number of threads may call at once."""

    def close(self) -> None: ...


class Sinks(Protocol):
    """Where a process creates the files of a save."""

    def create(self, name: str, *, size: int = 0, in_order: bool = False) -> AbstractContextManager[BinaryIO]:
        """A sink for a new file, which is to lie beside the destination, or in it if that is a directory.

        `in_order` says that the writer can do without seeking, and so lets a bucket's sink stream. Any other
        sink is a real file, which for a bucket lies in the temporary directory. `size` is an estimate.
        """


class Stage(Sinks, Protocol):
    """One writer's work on a destination. What is not committed is gone when its `with` block ends."""

    token: str
    """By which other processes join this stage, and no earlier or later one."""

    @property
    def paths(self) -> Sequence[str]:
        """The files, or the directory, that a commit would now create or replace."""

    def expect(self, names: Sequence[str]) -> None:
        """Name the files that those who join will create. They are committed or cleared with the others."""

    def commit(self, *, overwrite: bool) -> None:
        """Publish the files, durably. Readers find none of the save before the file that was created last.

        `overwrite` is about that file, or the directory. The others replace leftovers of the same name.
        """


class Storage(Protocol):
    """A kind of place: the local file system, buckets, or the Hub."""

    def open(self, path: str) -> File:
        """Raises `CheckpointNotFoundError` unless `path` is a file."""

    def stat(self, path: str) -> Entry | None:
        """None if nothing is there, or only a broken link."""

    def list(self, path: str, prefix: str = "") -> Sequence[Entry]:
        """A directory's children whose names start with `prefix`, sorted. Empty if it is no directory."""

    def delete(self, path: str) -> None:
        """Remove a file, if it exists."""
