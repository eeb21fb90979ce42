"""Requests that arrive together run as one batch, and a bad one fails alone."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import savedmodel
from savedmodel import TensorSpec, Variable
from savedmodel.service.inference import batching
from savedmodel.service.inference.image import ModelImage
from savedmodel.service.inference.signatures import Invocation, Signature
from savedmodel.service.inference.workers.queues import Call, FairShare, HostedVersion
from savedmodel.service.settings import Batching
from savedmodel.service.traffic import OverloadedError
from tests.savedmodel.service.harness import Server

SIZE = 4


class Rows(savedmodel.Module):
    def __init__(self):
        self.table = Variable(np.arange(10, dtype=np.int32) * 10)
        self.calls = Variable(np.int32(0))

    @savedmodel.export(TensorSpec([None], "int32"))
    def serving_default(self, ids):
        return {"value": self.table[ids], "rows": ids * 0 + (ids * 0 + 1).sum()}

    @savedmodel.export(TensorSpec([None, None], "int32"))
    def widths(self, x):
        return (x * 0 + 1).sum(axis=1)

    @savedmodel.export(TensorSpec([None], "int32"))
    def total(self, x):
        return x.sum()

    @savedmodel.export(TensorSpec([None], "int32"))
    def doubled(self, x):
        return np.concatenate([x, x])

    @savedmodel.export(TensorSpec([None], "int32"))
    def counted(self, x):
        self.calls.assign_add(1)
        return x * 0 + self.calls

    @savedmodel.export(TensorSpec([None], "int64"))
    def spin(self, turns):
        return turns + savedmodel.while_loop(lambda left: left > 0, lambda left: left - 1, turns.max())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """No batch runs before it is full, so that each test chooses its batches."""
    options = ["--batch-size", SIZE, "--batch-wait", 3600, "--timeout", 3600]
    with Server(tmp_path_factory.mktemp("root"), *options) as running:
        running.serve("rows", 1, Rows())
        yield running


def together(server, bodies):
    """Each one's only field, or its status if it failed."""

    def ask(body):
        response = server.request("/v1/models/rows:predict", body)
        return next(iter(json.loads(response.data).values())) if response.status == 200 else response.status

    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(ask, bodies))


def calls(signature, *inputs):
    return [{"signature_name": signature, "inputs": each} for each in inputs]


def test_requests_share_a_batch_and_get_their_own_rows(server):
    found = together(server, [{"instances": [number]} for number in range(SIZE)])
    assert found == [[{"value": number * 10, "rows": SIZE}] for number in range(SIZE)]
    assert server.metric('batch_rows_sum{model="rows"}') >= SIZE


def test_a_batch_has_no_more_rows_than_its_size(server):
    found = together(server, calls("", [1, 2], [3, 4], [5, 6], [0] * 9))
    assert [each["value"] for each in found] == [[10, 20], [30, 40], [50, 60], [0] * 9]
    assert max(each["rows"][0] for each in found[:3]) == SIZE and found[3]["rows"][0] == 9


def test_a_bad_request_fails_alone(server):
    good, out_of_range, not_json, other = together(server, [*calls("", [1], [99]), b"{", *calls("", [2])])
    assert (good["value"], out_of_range, not_json, other["value"]) == ([10], 400, 400, [20])


def test_what_cannot_be_joined_gets_the_answer_that_it_would_get_alone(server):
    assert together(server, calls("widths", [[1]], [[1, 2]], [[1]], [[1, 2, 3]])) == [[1], [2], [1], [3]]
    assert together(server, calls("total", [1], [2], [3], [4])) == [1, 2, 3, 4]
    assert together(server, calls("doubled", [1], [2], [3], [4])) == [[1, 1], [2, 2], [3, 3], [4, 4]]
    assert sorted(together(server, calls("counted", [1], [2], [3], [4]))) == [[1], [2], [3], [4]]


@pytest.mark.heavy
def test_a_lone_request_runs_after_the_wait_and_an_endless_one_times_out_alone(tmp_path):
    with Server(tmp_path, "--batch-size", 2, "--batch-wait", 0.2, "--timeout", 4) as server:
        server.serve("rows", 1, Rows())
        assert together(server, calls("spin", [1])) == [[1]]
        assert together(server, calls("spin", [2**62], [1])) == [504, [1]]


def test_a_batch_is_padded_to_an_allowed_size(tmp_path):
    savedmodel.save(Rows(), tmp_path / "m")
    signature = Signature("s", savedmodel.load(tmp_path / "m").signatures["serving_default"])
    invocations = [Invocation(signature, {"ids": np.int32(ids)}) for ids in ([1], [2, 3])]
    first, second = batching.run_joined(invocations, [1, 2], Batching(size=8, allowed_sizes=(2, 5, 8)), None)
    assert (first["value"].tolist(), second["value"].tolist()) == ([10], [20, 30])
    assert first["rows"].tolist() == [5]


class Echo(savedmodel.Module):
    @savedmodel.export(TensorSpec([None, None, 2], "int32"))
    def pairs(self, x):
        return {"y": x}

    @savedmodel.export(TensorSpec([None, None], "string"))
    def words(self, x):
        return {"y": x}


def echoed(name, inputs, limits):
    """What each call gets back from its batch, and so how it was padded."""
    signature = Signature(name, Echo().signatures[name])
    calls = {at: Invocation(signature, {"x": each}) for at, each in enumerate(inputs)}
    rows, answers = dict(enumerate(map(len, inputs))), {}
    for batch in batching.batches(calls, rows, limits):
        results = batching.run_joined([calls[at] for at in batch], [rows[at] for at in batch], limits, None)
        answers |= {at: each["y"].tolist() for at, each in zip(batch, results, strict=True)}
    return [answers[at] for at in calls]


def test_variable_lengths_are_padded_with_each_inputs_first_value_only_on_request():
    short, long = np.int32([[[7, 1]], [[2, 3]]]), np.int32([[[4, 5], [6, 8]]])
    empty, misshapen = np.zeros((1, 0, 2), np.int32), np.int32([[[9]]])
    inputs = [short, empty, long, misshapen]
    as_sent = [each.tolist() for each in inputs]
    assert echoed("pairs", inputs, Batching(size=8)) == as_sent
    padding = Batching(size=8, allowed_sizes=(8,), pads=True)
    assert echoed("pairs", inputs, padding) == [[[[7, 1], [7, 7]], [[2, 3], [7, 7]]], *as_sent[1:]]
    words = [np.array([row], object) for row in ([b"a\0", b"b"], [b"c", b"d", b"e"])]
    assert echoed("words", words, padding) == [[[b"a\0", b"b", b"a\0"]], [[b"c", b"d", b"e"]]]


def test_the_queue_of_batches_has_a_limit():
    image = ModelImage(
        model="m", parsed=None, descriptors=(), tensors={}, batching=Batching(size=2, max_queued=2)
    )
    version, share = HostedVersion(0, image, ()), FairShare(workers=1, most_calls=100)
    for _ in range(4):
        share.admit(version, Call(None, (), 0, 1, None, may_batch=True))
    with pytest.raises(OverloadedError, match="2 batches"):
        share.admit(version, Call(None, (), 0, 1, None, may_batch=True))
