"""Every Keras layer, and serving functions of each family of ops, exported and run against TensorFlow."""

import re
from pathlib import Path

import pytest

from tests.savedmodel.sweep import layers
from tests.savedmodel.sweep.exports import disagreements


@pytest.mark.parametrize("group", layers.GROUPS)
@pytest.mark.parametrize("library", layers.LIBRARIES)
def test_keras_layers_give_tensorflows_answers(library, group, tmp_path, oracle):
    found = disagreements(tmp_path, oracle(layers.export, library, group, tmp_path))
    assert not found, "\n".join(found)


def test_every_layer_is_swept_or_listed_in_the_manual_with_its_reason(oracle):
    page = (Path(__file__).parents[3] / "docs" / "ops.md").read_text()
    section = page.partition("## Keras layers")[2].partition("\n## ")[0]
    listed = {
        name for names in re.findall(r"\n\| (`.*?`) \| \w", section) for name in re.findall(r"\w+", names)
    }
    assert listed == set().union(*(oracle(layers.unswept, library) for library in layers.LIBRARIES))


def export_functions(path):
    from tests.savedmodel.sweep import functions

    return functions.export(path)


def test_serving_functions_give_tensorflows_answers(tmp_path, oracle):
    found = disagreements(tmp_path, oracle(export_functions, tmp_path))
    assert not found, "\n".join(found)
