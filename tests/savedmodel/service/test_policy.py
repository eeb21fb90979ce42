import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from formats import storage
from savedmodel.service.settings import ModelConfig, VersionPolicy
from savedmodel.service.versions.models import Model
from savedmodel.service.versions.policy import Abandon, Candidate, Start, Unload, Version, decide
from savedmodel.service.versions.scanning import (
    Found,
    ModelScan,
    poll_delay,
    scan_model,
    scan_root,
    scan_version,
)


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
    policy = VersionPolicy.specific([pin]) if pin else VersionPolicy()
    assert decide(policy, candidates, [live] if live else [], loading) == action


TWO, ALL, ONLY = VersionPolicy(2), VersionPolicy(math.inf), VersionPolicy.specific


@pytest.mark.parametrize(
    ("policy", "stored", "live", "labelled", "action"),
    [
        pytest.param(VersionPolicy(), [1, 2], [1, 2], [], Unload(1), id="the replaced one leaves"),
        pytest.param(VersionPolicy(), [1, 2], [1, 2], [1], None, id="unless it has a label"),
        pytest.param(TWO, [1, 2, 3], [3], [], Start(v(2)), id="room for a second"),
        pytest.param(TWO, [1, 2, 3], [1, 2], [], Start(v(3)), id="the new one comes first"),
        pytest.param(TWO, [1, 2, 3], [2, 3], [], None, id="full"),
        pytest.param(ALL, [1, 2, 3], [2, 3], [], Start(v(1)), id="all"),
        pytest.param(ALL, [1], [1, 2], [], Unload(2), id="a removed one leaves"),
        pytest.param(ALL, [], [1, 2], [], None, id="an empty directory unloads nothing"),
        pytest.param(ONLY([1]), [1, 2], [1, 2], [], Unload(2), id="a rollback"),
        pytest.param(ONLY([3]), [1, 2], [2], [], None, id="the last one stays"),
        pytest.param(ONLY([1, 3]), [1, 2, 3], [1, 2], [], Start(v(3)), id="no step back in between"),
    ],
)
def test_decisions_among_several_live_versions(policy, stored, live, labelled, action):
    assert decide(policy, list(map(on_disk, stored)), list(map(v, live)), None, labelled) == action


NUMBERS = st.integers(0, 5)


@given(
    st.dictionaries(NUMBERS, st.booleans()),
    st.sets(NUMBERS),
    st.sampled_from([VersionPolicy(), TWO, ALL]) | st.sets(NUMBERS, min_size=1).map(ONLY),
    st.sets(NUMBERS, max_size=1),
)
def test_the_actions_end_at_what_the_policy_asks_for_and_never_leave_a_gap(is_bad, before, policy, labelled):
    candidates = [on_disk(number, failed=bad and number not in before) for number, bad in is_bad.items()]
    live, started = set(before), []
    while (action := decide(policy, candidates, list(map(v, live)), None, labelled)) is not None:
        if isinstance(action, Start):
            assert action.version not in started
            assert decide(policy, candidates, list(map(v, live)), action.version, labelled) is None
            started.append(action.version)
            live.add(action.version.number)
        else:
            live.remove(action.number)
        assert live and before & labelled <= live
    good = [each.version.number for each in candidates if not each.has_failed]
    best = sorted(filter(policy.allows, good), reverse=True)[: int(min(policy.count, 6))]
    assert live - labelled == set(best or before) - labelled
    assert labelled & set(good) <= live


def test_a_version_is_still_only_after_a_whole_poll_without_change():
    model = Model("m", ModelConfig("m"))

    def is_still(files, now):
        model.see(ModelScan([1], {1: Found(v(1, files), "m/1")}), now, now, interval=10)
        return model.sightings[1].is_unchanged

    seen = [("a", 0), ("a", 9), ("b", 10), ("b", 19), ("b", 20), ("c", 21)]
    assert [is_still(*each) for each in seen] == [False, False, False, False, True, False]


def test_only_buckets_are_polled_with_jitter():
    delays = {poll_delay("s3://bucket/models", 30) for _ in range(20)}
    assert len(delays) > 1 and all(30 <= delay <= 37.5 for delay in delays)
    assert poll_delay("/models", 30) == 30


def test_a_scan_of_a_bucket_costs_a_request_per_version_down_to_the_live_one(memory_bucket):
    for number in range(1, 21):
        memory_bucket.put(f"root/m/{number:05}/variables/variables.index", b"x")
    memory_bucket.put("root/m/latest/file", b"x")
    config, live = (
        ModelConfig(memory_bucket / "root/m"),
        [scan_version(19, memory_bucket / "root/m/00019").version],
    )
    before = sum(storage.request_counts().values())
    assert scan_root(memory_bucket / "root") == ["m"]
    scan = scan_model(config, live)
    requests = sum(storage.request_counts().values()) - before
    assert (set(scan.found), len(scan.numbers), requests) == ({19, 20}, 20, 4)
    memory_bucket.put("root/m/00020/variables/variables.index", b"y")
    again = scan_model(config, live)
    assert again.found[20] != scan.found[20] and again.found[19] == scan.found[19]


def test_a_circle_of_symlinks_is_a_problem_of_that_version(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    found = scan_version(1, str(tmp_path))
    assert "symlink" in str(found.problem)
