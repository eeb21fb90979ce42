"""Opens the other files that a checkpoint's first file names."""

from collections.abc import Iterable
from contextlib import ExitStack

from formats import storage
from formats.errors import CheckpointNotFoundError, CorruptCheckpointError, bulleted
from formats.layout import vouching
from formats.storage import File


def open_siblings(
    file: File, names: Iterable[str], resources: ExitStack, kind: str = "file"
) -> dict[str, File]:
    """All of them, by name. They must lie in the directory of `file`, or below it."""
    names = sorted(names)
    files = find_siblings(file, names, resources)
    if missing := [f"{kind} {name} is missing" for name in names if name not in files]:
        problem = f"the checkpoint is incomplete. Copy it again.{bulleted(missing)}"
        raise CheckpointNotFoundError(problem, path=file.path)
    return files


def find_siblings(file: File, names: Iterable[str], resources: ExitStack) -> dict[str, File]:
    """Like `open_siblings`, but gives only those that exist."""
    directory, names = storage.split(file.path)[0], sorted(names)
    for name in names:
        if not name.isprintable() or not storage.is_inside(name):
            problem = f"it names {name[:500]!r}, which is no file inside its directory."
            raise CorruptCheckpointError(problem, path=file.path)

    def open_one(name: str) -> File | None:
        if sibling := vouching.try_open(storage.join(directory, name)):
            resources.callback(sibling.close)
        return sibling

    opened = zip(names, storage.overlapped(directory, open_one, names), strict=True)
    return {name: sibling for name, sibling in opened if sibling}
