"""Calls TensorStore on bytes in memory, so that it opens no file and asks for no credentials of its own."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from formats.errors import CorruptCheckpointError
from formats.extras import require


def tensorstore() -> Any:
    return require("tensorstore", "orbax", "reading an Orbax checkpoint")


def in_memory(values: Mapping[str, bytes]) -> Any:
    """A private key-value store that holds these."""
    store = tensorstore().KvStore.open("memory://").result()
    for key, value in values.items():
        store[key] = value
    return store


@contextlib.contextmanager
def decoding(subject: str, path: str) -> Iterator[None]:
    """Turns the library's complaint about `subject` into ours."""
    try:
        yield
    except ValueError as error:
        cause = str(error).partition(" [")[0][:300]  # the rest is its spec and its source lines
        problem = f"{subject} cannot be decoded ({cause!r}). The checkpoint is damaged: copy it again."
        raise CorruptCheckpointError(problem, path=path) from None
