"""The bases that a version's delta has led the service to."""

from collections.abc import Sequence

from formats import Checkpoint, storage
from formats.interface import Chain, open_alone
from formats.storage import Entry


class DeltaBases:
    """Opens them, and remembers how their directories looked."""

    def __init__(self, model_directory: str) -> None:
        self._model_directory = model_directory
        self._listings: dict[str, Sequence[Entry]] = {}

    @property
    def chain(self) -> Chain:
        return Chain(self._open, within=self._model_directory)

    @property
    def were_needed(self) -> bool:
        return bool(self._listings)

    def _open(self, path: str, chain: Chain) -> Checkpoint:
        directory = storage.split(path)[0]
        self._listings.setdefault(directory, storage.list_directory(directory))
        return open_alone(path, chain)

    def have_changed(self) -> bool:
        """Whether a base that was missing or damaged may have been put right since. This blocks."""
        return any(storage.list_directory(path) != entries for path, entries in self._listings.items())
