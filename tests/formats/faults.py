"""Ways to interrupt a save: at any call that changes a file system, by a kill, an error or a power cut."""

import contextlib
import io
import itertools
import os
import signal
import stat
import sys
import traceback
import warnings
from pathlib import Path

from formats.native import native

_CHANGES = {os.mkdir, os.replace, os.rename, os.unlink, os.rmdir, os.fsync, os.chmod, os.open, io.open}
_CHANGES |= {native.write_pieces} if native else set()
_FILE_CHANGES = {"write", "flush", "truncate", "close"}


@contextlib.contextmanager
def before_each_step(action):
    """Calls `action(name)` before each such call on this thread. If it raises, so does that call.

    It watches the interpreter's calls into C, so it needs no list of the places where the product writes.
    """

    def watch(frame, event, function):
        if event == "c_call":
            is_file = isinstance(
                getattr(function, "__self__", None), io.BufferedWriter | io.BufferedRandom | io.FileIO
            )
            if (is_file and function.__name__ in _FILE_CHANGES) or function in _CHANGES:
                action(function.__name__)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def fork(function):
    """Run it in a child, whose exit status says whether it returned."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about the test process's other threads
        pid = os.fork()
    if pid:
        return pid
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def exit_status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def killed_at(step, function):
    """Whether a child that ran it got as far as that step, and so was killed."""
    counter = itertools.count()

    def run():
        with before_each_step(lambda _: next(counter) == step and os.kill(os.getpid(), signal.SIGKILL)):
            function()

    status = exit_status(fork(run))
    assert status in (0, -signal.SIGKILL)
    return status != 0


class ForgetfulDisk:
    """Follows a real directory, and lists all that a power cut could leave of it.

    It promises only what POSIX does. A file keeps the bytes that it had at its last fsync. Each name in a
    directory keeps, independently of the others, any meaning that it has had since that directory's.
    """

    def __init__(self, root):
        self._root = root
        self._descriptors = {}  # held open, so that no inode number is used twice
        self._contents = {}
        self._meanings = {}
        self._observe()
        for inode in self._descriptors:
            self._make_durable(inode)
        self.images = set()

    def _hold(self, path, parent=None):
        inode = os.stat(path, dir_fd=parent).st_ino
        if inode not in self._descriptors:
            self._descriptors[inode] = os.open(path, os.O_RDONLY, dir_fd=parent)
            if stat.S_ISDIR(os.fstat(self._descriptors[inode]).st_mode):
                self._meanings[inode] = {}
        return inode

    def _entries(self, inode):
        descriptor = self._descriptors[inode]
        return {name: self._hold(name, descriptor) for name in os.listdir(descriptor)}

    def _observe(self):
        self._hold(self._root)
        seen = set()
        while fresh := self._meanings.keys() - seen:
            seen |= fresh
            for inode in fresh:
                entries, meanings = self._entries(inode), self._meanings[inode]
                for name in entries.keys() | meanings.keys():
                    meanings.setdefault(name, {None}).add(entries.get(name))

    def _make_durable(self, inode):
        if inode in self._meanings:
            self._meanings[inode] = {name: {child} for name, child in self._entries(inode).items()}
        else:
            self._contents[inode] = os.pread(self._descriptors[inode], 1 << 20, 0)

    def fsync(self, descriptor):
        """Stands in for `os.fsync`."""
        self.note()
        self._make_durable(os.fstat(descriptor).st_ino)

    def note(self):
        self.images |= self.possible_now()

    def possible_now(self):
        self._observe()
        return set(self._versions(self._hold(self._root)))

    def _versions(self, inode):
        if inode not in self._meanings:
            return [self._contents.get(inode, b"")]
        choices = [
            [
                (name, each)
                for child in children
                for each in ([None] if child is None else self._versions(child))
            ]
            for name, children in self._meanings[inode].items()
            if not name.endswith(".saving")  # no reader looks there
        ]
        return [
            frozenset(pair for pair in pairs if pair[1] is not None) for pairs in itertools.product(*choices)
        ]

    def close(self):
        for descriptor in self._descriptors.values():
            os.close(descriptor)


def materialize(image, path: Path):
    if isinstance(image, bytes):
        path.write_bytes(image)
    else:
        path.mkdir()
        for name, child in image:
            materialize(child, path / name)
    return path
