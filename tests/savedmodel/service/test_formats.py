"""The service takes every format, and every dtype that they hold."""

import shutil

import pytest

import savedmodel
from tests.formats.tool_files import DIRECTORY, expected, record
from tests.savedmodel.service.harness import PATIENCE


@pytest.mark.parametrize("file", ["zip.pt", "distributed/.metadata", "lists.onnx"])
def test_a_tools_file_is_served_whole(file, server, name):
    staged = server.root / name / ".1"
    if "/" in file:
        shutil.copytree((DIRECTORY / file).parent, staged)
    else:
        staged.mkdir(parents=True)
        shutil.copy(DIRECTORY / file, staged)
    staged.rename(staged.with_name("1"))
    server.wait_for(name, 1)
    for address in (server.socket, server.url):
        with savedmodel.connect(address, timeout=PATIENCE) as client:
            served = client.tensors(name).result()
            assert {key: record(array) for key, array in served.items()} == expected(file)
