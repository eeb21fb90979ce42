"""Scatters into a few rows of a large variable."""

import tracemalloc

import numpy as np
import pytest

import savedmodel
from tests.savedmodel.graphs import FLOAT, INT, Model

TABLE = np.arange(50_000 * 4, dtype=FLOAT).reshape(-1, 4)


def scatterer(op="ResourceScatterAdd"):
    """Each signature scatters twice. `rows` then gathers, `cells` gathers elements, and `whole` reads all."""
    model = Model()
    inputs = [model.input("at", INT), model.input("by"), model.input("wanted", INT)]
    model.add("first", op, model.variable("table", TABLE), "at", "by")
    model.add("second", op, "table", "at", "by", "^first")
    for key, gather in {"rows": "ResourceGather", "cells": "ResourceGatherNd"}.items():
        model.signature(key, inputs, y=model.add(key, gather, "table", "wanted", "^second", dtype=FLOAT))
    model.signature("whole", inputs, y=model.read("table", "^second"))
    return model


@pytest.mark.parametrize("form", ["ResourceScatter", "ResourceScatterNd"])
@pytest.mark.parametrize(("name", "combine"), [("Add", np.add), ("Min", np.minimum), ("Update", None)])
def test_every_way_to_read_sees_the_scatters(tmp_path, form, name, combine):
    model, expected = scatterer(form + name).load(tmp_path), TABLE.copy()
    random, wanted = np.random.default_rng(0), np.int32([[3, 1], [9, 2], [700, 0]])
    for count in (0, 1, 5, 40, 9000):  # the last are too many to keep as rows
        for key, index in {"rows": wanted, "cells": tuple(wanted.T), "whole": ...}.items():
            at = random.integers(0, (12, 4), (count, 2))[:, : random.integers(1, 3) if "Nd" in form else 1]
            where = tuple(at.T)
            by = random.integers(9, size=expected[where].shape).astype(FLOAT)
            for _ in range(2):
                combine.at(expected, where, by) if combine else expected.__setitem__(where, by)
            found = model.signatures[key](at=at if "Nd" in form else at[:, 0], by=by, wanted=wanted)["y"]
            np.testing.assert_array_equal(found, expected[index], strict=True)
    np.testing.assert_array_equal(model.variables["table"].numpy(), expected)


def test_integers_are_divided_towards_zero_and_never_by_it(tmp_path):
    model = Model()
    inputs = [model.input("at", INT), model.input("by", INT)]
    model.add("divide", "ResourceScatterDiv", model.variable("v", np.int32([-7, 100, 5])), *inputs)
    model.signature("f", inputs, y=model.add("y", "ResourceGather", "v", "at", "^divide", dtype=INT))
    function = model.load(tmp_path).signatures["f"]
    assert function(at=[0, 1, 1], by=[2, 3, -2])["y"].tolist() == [-3, -16, -16]
    with pytest.raises(savedmodel.ExecutionError, match="by zero"):
        function(at=[2], by=[0])


def test_a_scatter_copies_the_table_only_while_something_holds_it(tmp_path):
    model = scatterer().load(tmp_path)
    function, table = model.signatures["rows"], model.variables["table"]
    held = table.numpy()[:9]
    assert function(at=[7], by=1, wanted=7)["y"].tolist() == [30, 31, 32, 33]
    np.testing.assert_array_equal(held, TABLE[:9])
    tracemalloc.start()
    function(at=[7], by=1, wanted=7)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < TABLE.nbytes / 10
    assert table.numpy()[7].tolist() == [32, 33, 34, 35]


@pytest.mark.parametrize("bad", [{"wanted": 50_000}, {"wanted": -1}, {"at": [7, 50_000]}, {"by": [1, 2, 3]}])
def test_a_call_that_fails_after_a_scatter_changes_nothing(tmp_path, bad):
    model = scatterer().load(tmp_path)
    with pytest.raises(savedmodel.ExecutionError):
        model.signatures["rows"](**{"at": [7], "by": 1, "wanted": 7} | bad)
    np.testing.assert_array_equal(model.variables["table"].numpy(), TABLE)
