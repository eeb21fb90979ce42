"""A version's files other than its weights: a large graph, several meta graphs, and assets."""

import shutil
import tracemalloc

import numpy as np
import pytest

import savedmodel
from formats.protos.saved_model import SavedModel
from savedmodel.loading import files
from savedmodel.loading.parse import parse
from savedmodel.service.inference import pool
from savedmodel.service.inference.image import ModelImage
from savedmodel.service.settings import Settings
from tests import corpus
from tests.savedmodel.service.harness import Line, Server, publish

TABLE = np.arange(2 << 20, dtype=np.float32)


class Frozen(savedmodel.Module):
    @savedmodel.export(savedmodel.TensorSpec([None], "int32"))
    def serving_default(self, ids):
        return (ids[:1] * 0 + TABLE)[ids]


def test_a_large_graph_reaches_workers_and_clients(server, name):
    server.serve(name, 1, Frozen())
    assert server.json(f"/v1/models/{name}:predict", {"instances": [7, 2_000_000]}) == {
        "predictions": [7, 2_000_000]
    }
    for address in (server.socket, server.url):
        with savedmodel.connect(address) as client:
            [found] = client.model(name).signatures["serving_default"]([7, 2_000_000]).values()
            assert found.tolist() == [7, 2_000_000]


def test_the_front_keeps_no_copy_of_a_large_graph_for_its_workers(tmp_path):
    savedmodel.save(Frozen(), tmp_path / "m")
    parsed = parse(files.read_files(files.list_model(tmp_path / "m")), path="m")
    tracemalloc.start()
    try:
        parts = pool._blueprint(ModelImage(model="m", parsed=parsed, descriptors=(), tensors={}), Settings())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(len(chunk) for part in parts for chunk in part) > TABLE.nbytes > 8 * peak


def test_a_missing_asset_that_no_op_opens_does_not_stop_a_load(server, name, tmp_path):
    model = shutil.copytree(
        corpus.path("half-plus-three-tf1.0"), tmp_path / "m", copy_function=shutil.copyfile
    )
    (model / "assets").chmod(0o700)
    (model / "assets" / "foo.txt").unlink()
    publish(server.root, name, 1, model)
    server.wait_for(name, 1)
    assert server.json(f"/v1/models/{name}:predict", {"instances": [2.0]}) == {"predictions": [4.0]}


@pytest.mark.heavy
def test_a_client_gets_the_meta_graph_that_the_server_loaded(tmp_path):
    def add_meta_graph(directory):
        model = SavedModel.FromString((directory / "saved_model.pb").read_bytes())
        model.meta_graphs.add().CopyFrom(model.meta_graphs[0])
        model.meta_graphs[1].meta_info_def.tags.append("gpu")
        del model.meta_graphs[1].signature_def["serving_default"]
        del model.meta_graphs[0].signature_def["count"]
        for meta_graph in model.meta_graphs:
            meta_graph.ClearField("object_graph_def")
        (directory / "saved_model.pb").write_bytes(model.SerializeToString())

    publish(tmp_path, "m", 1, Line(1), add_meta_graph)
    with Server(tmp_path, "--tags", "serve,gpu") as server, savedmodel.connect(server.socket) as client:
        server.wait_for("m", 1)
        assert list(client.model("m").signatures) == ["count"]
