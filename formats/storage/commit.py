"""Saves on a local file system: lock, stage, fsync, rename, fsync the directory.

A destination's work area is the hidden directory `.NAME.saving` beside it. It holds the writers' lock and
the staged files, so whatever a dead writer left is found, and cleared, by the next one.
"""

import contextlib
import ctypes
import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import BinaryIO, NoReturn

from formats.errors import (
    CheckpointError,
    CheckpointExistsError,
    StorageError,
    UnsupportedError,
    already_exists,
)
from formats.storage.local import UNSUPPORTED_CALL, storage_error
from formats.storage.locks import LOCK_FILE, writer_lock

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_BUFFER_BYTES = 256 << 10


class LocalSinks:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._names: list[str] = []

    def create(self, name: str, *, size: int = 0, in_order: bool = False) -> BinaryIO:
        path = os.path.join(self._directory, name)
        if "/" in name:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        self._names.append(name)
        return open(path, "w+b", buffering=_BUFFER_BYTES)

    def sync(self) -> None:
        for name in self._names:
            sync(os.path.join(self._directory, name))


class LocalStage(LocalSinks):
    def __init__(self, destination: str, as_directory: bool) -> None:
        self.token, self.area = os.urandom(8).hex(), _work_area(destination)
        super().__init__(os.path.join(self.area, self.token))
        self._destination, self._as_directory = destination, as_directory
        self._parent = os.path.dirname(destination) or "."
        # True while a power cut could undo the last commit. What that replaced must be kept until then.
        self._may_be_undone = True

    def prepare(self) -> None:
        for name in set(os.listdir(self.area)) - {LOCK_FILE}:
            sync(self._parent)  # its last writer may have died between a rename and this
            _remove(os.path.join(self.area, name))
        self._may_be_undone = False
        os.mkdir(self._directory)

    def clear(self) -> None:
        if not self._may_be_undone:
            with contextlib.suppress(OSError):  # the next writer tries again
                _remove(self._directory)

    @property
    def paths(self) -> Sequence[str]:
        return (
            [self._destination]
            if self._as_directory
            else [os.path.join(self._parent, x) for x in self._names]
        )

    def expect(self, names: Sequence[str]) -> None:
        self._names += names

    def commit(self, *, overwrite: bool) -> None:
        (self._commit_directory if self._as_directory else self._commit_files)(overwrite)

    def _commit_files(self, overwrite: bool) -> None:
        moves = [
            (os.path.join(self._directory, name), os.path.join(self._parent, name)) for name in self._names
        ]
        if not overwrite and os.path.lexists(moves[-1][1]):
            raise already_exists(self._destination)
        for staged, final in moves:
            if os.path.exists(final) and not os.path.isfile(final):
                raise CheckpointExistsError("it is not a regular file. Choose another name.", path=final)
            _keep_permissions(moves[-1][1], staged)
            sync(staged)
        fresh = [final for _, final in moves[:-1] if not os.path.lexists(final)]
        try:
            for staged, final in moves[:-1]:
                _make_directories(os.path.dirname(final))
                rename(staged, final)
            for directory in {os.path.dirname(final) for _, final in moves[:-1]}:
                sync(directory)  # before the file that refers to them appears
            self._publish(rename, *moves[-1])
        except BaseException:
            for final in fresh if os.path.lexists(moves[-1][0]) else ():
                with contextlib.suppress(OSError):
                    os.unlink(final)
            raise

    def _commit_directory(self, overwrite: bool) -> None:
        occupied = os.path.lexists(self._destination) and not _is_empty_directory(self._destination)
        if occupied and not overwrite:
            raise already_exists(self._destination)
        _keep_permissions(self._destination, self._directory)
        for directory, _, names in os.walk(self._directory, topdown=False):
            for name in names:
                sync(os.path.join(directory, name))
            sync(directory)
        self._publish(exchange if occupied else rename, self._directory, self._destination)

    def _publish(self, move: Callable[[str, str], None], staged: str, final: str) -> None:
        self._may_be_undone = True
        try:
            move(staged, final)
        except (OSError, CheckpointError):
            self._may_be_undone = False
            raise
        sync(self._parent)
        self._may_be_undone = False


def local_stage(destination: str, as_directory: bool) -> Generator[LocalStage, None, None]:
    try:
        if os.path.basename(destination) in (".", ".."):
            destination = os.path.realpath(destination)
        _make_directories(os.path.dirname(destination))
        stage, owner = LocalStage(destination, as_directory), os.getpid()
        with writer_lock(stage.area):
            try:
                stage.prepare()
                yield stage
            finally:
                if os.getpid() == owner:  # a forked child must leave its parent's save alone
                    stage.clear()
    except OSError as error:
        _raise_explained(error, destination)


@contextlib.contextmanager
def join_local_stage(destination: str, token: str) -> Iterator[LocalSinks]:
    directory = os.path.join(_work_area(destination), token)
    if not os.path.isdir(directory):
        raise StorageError(
            "the save that this process was to join is not here. It has been given up, or the processes do "
            "not share this directory: save to a shared file system, or to a bucket.",
            path=destination,
        )
    try:
        yield (sinks := LocalSinks(directory))
        sinks.sync()  # no other host can do that for this one
    except OSError as error:
        _raise_explained(error, destination)


def _work_area(destination: str) -> str:
    parent, name = os.path.split(destination)
    if len(os.fsencode(name)) > 200:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return os.path.join(parent, f".{name}.saving")


def _raise_explained(error: OSError, destination: str) -> NoReturn:
    if isinstance(error, CheckpointError):
        raise error
    if error.errno in UNSUPPORTED_CALL and error.errno != errno.EPERM:
        raise _lacks("make, rewrite or delete the save's files", destination, error) from error
    raise storage_error("save", destination, error) from error


def _lacks(ability: str, destination: str, error: OSError) -> StorageError:
    return StorageError(
        f"this file system cannot {ability} ({error.strerror}). Save to a local disk and copy the result, "
        "or, if this is a mounted bucket, save to its s3://, gs:// or az:// URL.",
        path=destination,
    )


def rename(staged: str, final: str) -> None:
    try:
        os.replace(staged, final)
    except OSError as error:
        # Both paths are on one mount, so EXDEV too means that it has no rename for them.
        if error.errno in (*UNSUPPORTED_CALL, errno.EXDEV):
            raise _lacks("rename, which is how a save appears whole", final, error) from error
        if error.errno == errno.EEXIST and os.path.isfile(final):
            raise _lacks("rename over an existing file", final, error) from error
        raise


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED_CALL:  # a mount with no fsync keeps data as well as it can
            raise
    finally:
        os.close(descriptor)


def exchange(staged: str, destination: str) -> None:
    """Swap two paths in one step."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(staged), _AT_FDCWD, os.fsencode(destination))
    if renameat2 and renameat2(*paths, _RENAME_EXCHANGE) == 0:
        return
    code = ctypes.get_errno() if renameat2 else errno.ENOSYS
    if code in (*UNSUPPORTED_CALL, errno.EXDEV):
        raise UnsupportedError(
            "this file system cannot replace a directory in one step, as it has no rename that exchanges. "
            "Save to a new directory.",
            path=destination,
        )
    raise OSError(code, os.strerror(code))


def _make_directories(path: str) -> None:
    if path and not os.path.isdir(path):
        parent = os.path.dirname(path)
        _make_directories(parent)
        try:
            os.makedirs(path, exist_ok=True)
        except FileExistsError:
            raise OSError(errno.ENOTDIR, f"{path!r} is not a directory") from None
        sync(parent or ".")


def _keep_permissions(old: str, new: str) -> None:
    """Overwriting must not make private weights readable."""
    try:
        if os.path.exists(old) and os.path.isdir(old) == os.path.isdir(new):
            os.chmod(new, stat.S_IMODE(os.stat(old).st_mode) | stat.S_IRUSR | stat.S_IWUSR)
    except OSError as error:
        if error.errno not in (*UNSUPPORTED_CALL, errno.EACCES):  # without chmod, the mount sets all modes
            raise


def _is_empty_directory(path: str) -> bool:
    return not os.path.islink(path) and os.path.isdir(path) and not os.listdir(path)


def _remove(path: str) -> None:
    # After an exchange this is the old destination, which need not be a directory.
    if os.path.islink(path) or os.path.isfile(path):
        os.unlink(path)
        return
    with contextlib.suppress(OSError):
        return os.rmdir(path)  # as it is after most commits
    for directory, _, _ in os.walk(path):
        if not os.access(directory, os.W_OK):  # of a model that was made read-only
            with contextlib.suppress(OSError):
                os.chmod(directory, stat.S_IRWXU)
    shutil.rmtree(path)
