"""Saves on a local file system: lock, stage, fsync, rename, fsync the directory.

A destination's work area is the hidden directory `.NAME.saving` beside it. It holds the writers' lock and
the staged files, so whatever a dead writer left is found, and cleared, by the next one.
"""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence

from formats.errors import CheckpointError, CheckpointExistsError, UnsupportedError, already_exists
from formats.storage.local import storage_error

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_NO_LOCKS = (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK)
_lock_descriptors: set[int] = set()


class LocalStage:
    def __init__(self, destination: str, directory: str) -> None:
        self.directory = directory
        self._destination = destination
        self._parent = os.path.dirname(destination) or "."
        self._may_be_undone = False  # by a power cut, so what the last commit replaced is still needed

    def prepare(self) -> None:
        if os.path.lexists(self.directory):
            sync(self._parent)  # its last writer may have died between a rename and this
            _remove(self.directory)
        os.mkdir(self.directory)

    def clear(self) -> None:
        if not self._may_be_undone:
            with contextlib.suppress(OSError):  # the next writer tries again
                _remove(self.directory)

    def commit_files(self, names: Sequence[str], *, overwrite: bool) -> None:
        moves = [(os.path.join(self.directory, name), os.path.join(self._parent, name)) for name in names]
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
                os.replace(staged, final)
            if moves[:-1]:
                sync(self._parent)  # before the file that refers to them appears
            self._publish(os.replace, *moves[-1])
        except BaseException:
            for final in fresh if os.path.lexists(moves[-1][0]) else ():
                with contextlib.suppress(OSError):
                    os.unlink(final)
            raise

    def commit_directory(self, last: str, *, overwrite: bool) -> None:
        occupied = os.path.lexists(self._destination) and not _is_empty_directory(self._destination)
        if occupied and not overwrite:
            raise already_exists(self._destination)
        _keep_permissions(self._destination, self.directory)
        for directory, _, names in os.walk(self.directory, topdown=False):
            for name in names:
                sync(os.path.join(directory, name))
            sync(directory)
        self._publish(exchange if occupied else os.replace, self.directory, self._destination)

    def _publish(self, rename: Callable[[str, str], None], staged: str, final: str) -> None:
        self._may_be_undone = True
        try:
            rename(staged, final)
        except (OSError, CheckpointError):
            self._may_be_undone = False
            raise
        sync(self._parent)
        self._may_be_undone = False


@contextlib.contextmanager
def local_stage(destination: str) -> Iterator[LocalStage]:
    try:
        if os.path.basename(destination) in (".", ".."):
            destination = os.path.realpath(destination)
        parent, name = os.path.split(destination)
        _make_directories(parent)
        if len(os.fsencode(name)) > 200:
            name = hashlib.sha256(os.fsencode(name)).hexdigest()
        area = os.path.join(parent, f".{name}.saving")
        stage, owner = LocalStage(destination, os.path.join(area, "staged")), os.getpid()
        descriptor = _lock(area)
        try:
            stage.prepare()
            try:
                yield stage
            finally:
                if os.getpid() == owner:  # a forked child must leave its parent's save alone
                    stage.clear()
        finally:
            if os.getpid() == owner:
                _unlock(area, descriptor)
    except OSError as error:
        if isinstance(error, CheckpointError):
            raise
        raise storage_error("save", destination, error) from error


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a directory at all.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not os.path.isdir(path):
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
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise UnsupportedError(
            "this file system cannot replace a directory in one step. Save to a new directory.",
            path=destination,
        )
    raise OSError(code, os.strerror(code))


def _lock(area: str) -> int:
    while (descriptor := _try_lock(area)) is None:
        pass
    return descriptor


def _try_lock(area: str) -> int | None:
    """Wait for the lock. None if its last holder removed it meanwhile."""
    path = os.path.join(area, "lock")
    with contextlib.suppress(FileExistsError):
        os.mkdir(area)
    if os.path.islink(area):
        raise CheckpointExistsError("a save needs this name for its work, but it is a link.", path=area)
    with contextlib.ExitStack() as cleanup:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            _lock_descriptors.add(descriptor)
            cleanup.callback(_release, descriptor)
            _flock(descriptor, fcntl.LOCK_EX)
            if not os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return None
        except FileNotFoundError:
            return None
        cleanup.pop_all()
    return descriptor


def _unlock(area: str, descriptor: int) -> None:
    try:
        with contextlib.suppress(OSError):  # the next writer may have moved in already
            os.unlink(os.path.join(area, "lock"))
            os.rmdir(area)
    finally:
        _release(descriptor)


def _release(descriptor: int) -> None:
    _flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a forked child has a copy
    _lock_descriptors.discard(descriptor)
    os.close(descriptor)


def _flock(descriptor: int, operation: int) -> None:
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        # Some cluster file systems are mounted without locks. There, as in a bucket, there is one writer.
        if error.errno not in _NO_LOCKS:
            raise


def _drop_inherited_locks() -> None:
    """Or a worker that outlives its killed parent would keep every later writer waiting."""
    while _lock_descriptors:
        os.close(_lock_descriptors.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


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
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if os.path.isdir(old) == os.path.isdir(new):
            os.chmod(new, stat.S_IMODE(os.stat(old).st_mode) | stat.S_IRUSR | stat.S_IWUSR)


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
