"""A load that a save overtakes gets the old model or the new."""

import itertools
import os

import numpy as np
import pytest

import savedmodel
from formats.storage.local import LocalStorage


class Scaled(savedmodel.Module):
    """Its graph and its weights both hold the version."""

    def __init__(self, version):
        self.weight, self.constant = savedmodel.Variable(np.float32(version)), float(version)

    @savedmodel.export(savedmodel.TensorSpec([]))
    def both(self, x):
        return x * self.constant + self.weight


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("sees_old", [False, True], ids=["new directory", "emptied directory"])
async def test_at_each_look_at_the_files(is_async, sees_old, tmp_path, monkeypatch):
    path, pending = tmp_path / "model", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)

    def overtaking(real):
        def call(self, place):
            if pending and not next(pending[0]):
                pending.clear()
                savedmodel.save(Scaled(2), path, overwrite=True)
                if sees_old:  # the lookup had begun in the old directory, whose files are now deleted
                    place = str(tmp_path / "deleted")
            return real(self, place)

        return call

    for name in ("names", "open") if sees_old else ("names", "open", "stat"):
        monkeypatch.setattr(LocalStorage, name, overtaking(getattr(LocalStorage, name)))
    for step in itertools.count():
        savedmodel.save(Scaled(1), path, overwrite=True)
        pending.append(itertools.count(step, -1))
        with await savedmodel.load_async(path) if is_async else savedmodel.load(path) as model:
            assert model.functions["both"](10.0) in (11, 22)
        if pending:
            break
    assert step > 3


def test_a_broken_link_among_the_assets_is_reported(tmp_path):
    savedmodel.save(Scaled(1), tmp_path / "model")
    (tmp_path / "model/assets").mkdir(exist_ok=True)
    (tmp_path / "model/assets/words.txt").symlink_to("../blobs/ff00")
    with pytest.raises(FileNotFoundError, match="words.txt: it is a link to"):
        savedmodel.load(tmp_path / "model")
