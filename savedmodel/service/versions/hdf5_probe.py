"""Opens HDF5 in a child process first, because that library can hang or crash on a damaged file."""

import contextlib
import os
import signal
import subprocess
import sys

import formats
from formats import storage
from formats.codecs import table
from formats.discovery.locate import locate
from formats.errors import CorruptCheckpointError

_LEAST_SECONDS = 30.0
_SLOWEST_BYTES_PER_SECOND = 10 << 20


def may_use_hdf5(path: str) -> bool:
    if (file := locate(path, prefer_directory=True)) is None:
        return False
    with contextlib.closing(file):
        row = table.format_of(file)
        if row is table.SHARD_INDEX:
            from formats.codecs import shards

            names = shards.read_weight_map(file).shards
            return not all(name.endswith((".safetensors", ".bin")) for name in names)
        return row is not None and row.name in ("hdf5", "keras")


def probe(path: str, least_seconds: float = _LEAST_SECONDS) -> None:
    """Blocks. Raises unless the child ends by itself: the errors that it meets are met again here."""
    entries = storage.list_directory(path) or storage.list_directory(storage.split(path)[0])
    nbytes = sum(entry.size for entry in entries)
    seconds = least_seconds + nbytes / _SLOWEST_BYTES_PER_SECOND
    command = [sys.executable, "-P", "-m", __name__, path, str(seconds)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    if child.returncode == -signal.SIGALRM:
        problem = f"did not finish opening it in {seconds:.0f} s"
    elif child.returncode < 0:
        problem = f"crashed on it ({signal.strsignal(-child.returncode)})"
    elif child.returncode:
        problem = f"could not be tried on it: {child.stderr.decode(errors='replace').strip()[-300:]}"
    else:
        return
    raise CorruptCheckpointError(f"the HDF5 library {problem}. The file is likely damaged.", path=path)


def _open_and_decode(path: str, seconds: float) -> None:
    # The child keeps its own deadline, so that it ends even if the server is killed.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    with contextlib.suppress(formats.CheckpointError), formats.open(path + "/") as checkpoint:
        for pieces in checkpoint.index.irregular.values() if checkpoint.format != "npz" else ():
            for piece in pieces:
                with contextlib.suppress(formats.CheckpointError):
                    for _ in piece.decoder(piece, True) if piece.decoder else ():
                        pass


if __name__ == "__main__":
    _open_and_decode(sys.argv[1], float(sys.argv[2]))
