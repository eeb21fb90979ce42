import itertools
import shutil

import pytest

from tests.savedmodel.service.harness import Server

_numbers = itertools.count()


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("root")) as running:
        yield running


@pytest.fixture(scope="module")
def server(shared_server):
    """Each test serves a model of its own. They go after each file, since every one costs at each poll."""
    yield shared_server
    for model in shared_server.root.iterdir():
        shutil.rmtree(model, ignore_errors=True)


@pytest.fixture
def name():
    return f"model{next(_numbers)}"
