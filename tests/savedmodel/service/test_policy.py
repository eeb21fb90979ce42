import pytest
from hypothesis import given
from hypothesis import strategies as st

from formats import storage
from savedmodel.service.versions.models import Model
from savedmodel.service.versions.policy import Abandon, Candidate, Start, Version, decide
from savedmodel.service.versions.scanning import Found, Known, ModelScan, Scanner, poll_delay


def v(number, files="a"):
    return Version(number, files)


def on_disk(number, files="a", still=True, failed=False):
    return Candidate(v(number, files), still, failed)


@pytest.mark.parametrize(
    ("candidates", "live", "loading", "pin", "action"),
    [
        pytest.param([on_disk(9), on_disk(10)], None, None, None, Start(v(10)), id="the highest"),
        pytest.param(
            [on_disk(1), on_disk(2, still=False)], None, None, None, Start(v(1)), id="still copying"
        ),
        pytest.param([on_disk(1), on_disk(2, failed=True)], v(1), None, None, None, id="a bad newcomer"),
        pytest.param([on_disk(1)], v(2), None, None, Start(v(1)), id="a rollback"),
        pytest.param([], v(2), None, None, None, id="nothing to roll back to"),
        pytest.param([on_disk(1), on_disk(2, "b")], v(2), None, None, Start(v(2, "b")), id="new files"),
        pytest.param([on_disk(1), on_disk(2, "b", failed=True)], v(2), None, None, None, id="bad new files"),
        pytest.param([on_disk(1), on_disk(2)], None, None, 1, Start(v(1)), id="a pin"),
        pytest.param([on_disk(2)], None, None, 1, None, id="a pin that is absent"),
        pytest.param([on_disk(2), on_disk(3)], v(1), v(2), None, None, id="a load may finish"),
        pytest.param([on_disk(2, "b")], v(1), v(2), None, Abandon(), id="its files change"),
        pytest.param([on_disk(1), on_disk(2)], v(2), v(1), None, Abandon(), id="the live one returns"),
    ],
)
def test_decisions(candidates, live, loading, pin, action):
    assert decide(candidates, live, loading, pin) == action


@given(
    st.dictionaries(st.integers(0, 5), st.tuples(st.sampled_from("ab"), st.booleans(), st.booleans())),
    st.none() | st.integers(0, 5).map(v),
    st.none() | st.integers(0, 5),
)
def test_what_is_started_is_good_and_is_not_then_abandoned(versions, live, pin):
    candidates = [on_disk(number, *rest) for number, rest in versions.items()]
    if (action := decide(candidates, live, None, pin)) is not None:
        assert Candidate(action.version, True, False) in candidates
        assert action.version != live
        assert decide(candidates, live, action.version, pin) is None


def test_a_version_is_still_only_after_a_whole_poll_without_change():
    model = Model("m", None)

    def is_still(files, now):
        model.see(ModelScan([1], {1: Found(v(1, files), "m/1")}), now, now, patience=10)
        return model.candidates(now)[0].is_still

    seen = [("a", 0), ("a", 9), ("b", 10), ("b", 19), ("b", 20), ("c", 21)]
    assert [is_still(*each) for each in seen] == [False, False, False, False, True, False]


def test_only_buckets_are_polled_with_jitter():
    delays = {poll_delay("s3://bucket/models", 30) for _ in range(20)}
    assert len(delays) > 1 and all(30 <= delay <= 37.5 for delay in delays)
    assert poll_delay("/models", 30) == 30


async def test_a_scan_of_a_bucket_costs_a_request_per_version_down_to_the_live_one(memory_bucket):
    for number in range(1, 21):
        memory_bucket.put(f"root/m/{number:05}/variables/variables.index", b"x")
    memory_bucket.put("root/m/latest/file", b"x")
    before = sum(storage.request_counts().values())
    scanner = Scanner(memory_bucket / "root")
    assert await scanner.models() == ["m"]
    scan = await scanner.model("m", Known(live=19))
    requests = sum(storage.request_counts().values()) - before
    assert (list(scan.found), len(scan.numbers), requests) == ([20, 19], 20, 4)
    memory_bucket.put("root/m/00020/variables/variables.index", b"y")
    again = await scanner.model("m", Known(live=19))
    assert again.found[20] != scan.found[20] and again.found[19] == scan.found[19]


async def test_a_circle_of_symlinks_is_a_problem_of_that_version(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    found = await Scanner(str(tmp_path)).version(1, str(tmp_path))
    assert "symlink" in str(found.problem)
