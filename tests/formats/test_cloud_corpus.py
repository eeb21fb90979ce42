"""Real files of every format, read through the bucket code."""

import pytest
from obstore.store import LocalStore

import formats
import restore
from tests import corpus


def described(path):
    try:
        return {name: corpus.describe(array) for name, array in restore.load(path).result().items()}
    except formats.CheckpointError as error:
        return type(error)


@pytest.mark.parametrize("case", corpus.names())
def test_a_bucket_gives_what_the_disk_gives(memory_bucket, monkeypatch, case):
    path, key = corpus.path(case), corpus.answers(case)["path"]
    store = LocalStore(path.parents[key.count("/")])
    monkeypatch.setattr("formats.storage.cloud.clients.connect", lambda *args, **options: store)
    assert described(memory_bucket / key) == described(path)
