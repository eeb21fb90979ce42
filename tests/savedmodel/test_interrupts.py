"""Ctrl-C at any point of a module's public calls leaves it whole and usable."""

import numpy as np
import pytest

import formats
import savedmodel
from tests.interrupts import PATIENCE, at_every_entry

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


class Pair(savedmodel.Module):
    def __init__(self):
        self.a, self.b = savedmodel.Variable(np.int64(0)), savedmodel.Variable(np.int64(0))

    @savedmodel.export(savedmodel.TensorSpec([], "int64"))
    def add(self, x):
        self.a.assign_add(x)
        self.b.assign_add(x)
        return self.a - self.b


def test_a_call_publishes_all_of_its_writes_or_none(tmp_path):
    formats.write(tmp_path / "new", {"a": np.int64(7), "b": np.int64(7)})
    pair, errors = Pair(), np.geterr()

    def check():
        assert pair.add(1) == 0
        pair.restore(tmp_path / "new", if_exists="swap").result(PATIENCE)

    at_every_entry(lambda: (lambda: pair.add(1), check), least=30)
    assert np.geterr() == errors


def test_a_first_call_leaves_no_thread_tracing():
    class Small(savedmodel.Module):
        @savedmodel.export()
        def one(self):
            return 1

    def scenario():
        assert savedmodel.Variable(1).numpy() == 1  # which tracing would refuse
        small = Small()
        return lambda: small.one.inputs, lambda: small.one()

    at_every_entry(scenario)


def test_a_managers_save(tmp_path_factory):
    with savedmodel.CheckpointManager(tmp_path_factory.mktemp("run"), keep=1, max_pending=1) as manager:

        def check():
            manager.wait(PATIENCE)
            manager.save({"w": 2}, 2, overwrite=True).result(PATIENCE)

        at_every_entry(lambda: (lambda: manager.save({"w": 1}, 1, overwrite=True).result(), check))
