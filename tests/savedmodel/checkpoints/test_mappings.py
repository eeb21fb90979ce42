"""A nested mapping comes back as it was saved."""

import dataclasses
import datetime
import enum
import itertools
import subprocess
import sys
import zoneinfo
from collections import deque, namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import formats
import savedmodel
from savedmodel import CheckpointManager
from tests.savedmodel.checkpoints import states
from tests.savedmodel.checkpoints.models import Net, value_of
from tests.savedmodel.checkpoints.states import Best, Config, Holder, Phase


def spelled(item):
    """Equal only for equal types, orders, dtypes and values."""
    if isinstance(item, dict):
        return type(item), [(repr(key), spelled(each)) for key, each in item.items()]
    if isinstance(item, list | tuple | deque):
        return type(item), getattr(item, "maxlen", None), [spelled(each) for each in item]
    if isinstance(item, Config | Holder):
        return type(item), spelled(vars(item))
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, repr(item.tolist())
    return type(item), repr(item)


def test_odd_keys_and_leaves_come_back(tmp_path):
    keys = ["", ".", "/", "a.b", "a/b", "\0", "\udcff", "é", ".ATTRIBUTES", "1", 1, 2.5, None, (1, "x"), b"k"]
    mapping = {
        "keys": {key: np.int32(at) for at, key in enumerate(keys)},
        "save_counter": "mine",
        "_CHECKPOINTABLE_OBJECT_GRAPH": 1,
        "": {"": {}},
        "empty": [{}, [], (), None, np.zeros((0, 2))],
        "scalars": (
            True,
            1,
            1 << 63,
            -(1 << 70),
            0.1,
            1j,
            b"\0",
            "\0é",
            np.array(1.0),
            ml_dtypes.bfloat16(2),
        ),
        "texts": [np.array(["é", ""]), np.array([b"x"]), np.array([b"x\0"], object), np.array(["x"], object)],
        "strided": np.arange(6).reshape(2, 3).T,
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    manager = CheckpointManager(tmp_path)
    manager.save(mapping, step=1)
    loaded = manager.load()
    assert spelled(loaded) == spelled(mapping)
    assert loaded["strided"].flags.writeable


def test_random_structures_come_back(tmp_path):
    keys = st.text(max_size=3) | st.integers(0, 2)
    leaves = st.none() | st.integers() | st.floats() | st.text() | st.binary()
    nested = st.recursive(leaves, lambda each: st.lists(each) | st.dictionaries(keys, each), max_leaves=8)
    manager, steps = CheckpointManager(tmp_path, keep=1), itertools.count()

    @settings(max_examples=30)
    @given(st.dictionaries(keys, nested, max_size=3))
    def check(mapping):
        mapping["value"] = 0  # a state without any is refused
        manager.save(mapping, step=next(steps))
        assert spelled(manager.load()) == spelled(mapping)

    check()


def test_what_cannot_be_saved_is_refused_at_once(tmp_path):
    manager, cyclic = CheckpointManager(tmp_path), {}
    cyclic["self"] = cyclic
    with pytest.raises(savedmodel.LimitError):
        manager.save(cyclic, step=1)

    class Zone(datetime.tzinfo):
        pass

    lossy = np.ma.masked_array([1, 2], [True, False]), np.array(["a", b"a"], object), np.dtype("i1,i1")
    for value in *lossy, print, object(), Config, iter([]), datetime.time(tzinfo=Zone()), memoryview(b""):
        with pytest.raises(savedmodel.UnsupportedError, match="'a.b': .* cannot be saved"):
            manager.save({"a": Holder({"b": value})}, step=1)
    with pytest.raises(savedmodel.UnsupportedError, match="the key"):
        manager.save({print: 1}, step=1)
    with pytest.raises(savedmodel.DeclarationError, match="got list"):
        manager.save([1], step=1)
    assert manager.steps == []


def test_modules_and_mappings_read_each_others_steps(tmp_path):
    manager, net = CheckpointManager(tmp_path), Net()
    manager.save({"model": Net(5), "epoch": 3}, step=1)
    loaded = manager.load()
    assert (loaded["epoch"], loaded["model"]["head"]) == (3, {"a/b.c": 5})
    manager.save(loaded["model"] | {"layers": [{}, loaded["model"]["layers"]["1"]]}, step=2)
    assert (manager.restore(net), value_of(net)) == (2, 5)


def test_a_step_without_objects_loads_flat(tmp_path):
    formats.write(tmp_path / "ckpt-1", {"a/b": 1})
    assert CheckpointManager(tmp_path).load() == {"a/b": 1}


def test_leaves_beside_a_module_come_back_as_they_were(tmp_path):
    others = {"epoch": 3, "names": ["a", b"b"], "random": np.random.default_rng(0).bit_generator.state}
    manager, net = CheckpointManager(tmp_path), Net()
    manager.save({"model": Net(5), **others}, step=1)
    loaded = manager.load()
    assert loaded.pop("model")["w"].tolist() == [5] * 4
    assert loaded == others and type(loaded["epoch"]) is int
    assert (manager.restore({"model": net}, allow_extra=True), value_of(net)) == (1, 5)


def test_a_state_with_modules_resumes_whole_or_not_at_all(tmp_path):
    def build(number):
        return {"nets": [Net(number)], "loader": Holder(number), "seen": {number}, "best": None}

    manager, state = CheckpointManager(tmp_path), build(0)
    manager.save(build(5), step=1)
    manager.save(build(6) | {"more": np.ones(1)}, step=2).result()
    with pytest.raises(savedmodel.MismatchError, match="more"):
        manager.restore(state)
    assert (value_of(state["nets"][0]), state["loader"].state, state["seen"]) == (0, 0, {0})
    assert manager.restore(state, step=1) == 1
    assert (value_of(state["nets"][0]), state["loader"].state, state["seen"]) == (5, 5, {5})


@pytest.mark.parametrize("way", ["load", "like", "replaced", "running", "state_dict"])
def test_typed_values_come_back_in_their_types(way, tmp_path):
    manager, saved = CheckpointManager(tmp_path), states.typed()
    manager.save(Holder(saved) if way == "state_dict" else saved, step=1)
    state = {"replaced": dict.fromkeys(saved), "state_dict": Holder()}.get(way) or states.typed()
    if way in ("load", "like"):
        state = manager.load(like=state if way == "like" else None)
    else:
        manager.restore(state)
    assert spelled(getattr(state, "state", state)) == spelled(saved)


def test_stored_steps_of_each_version_of_the_note():
    assert spelled(CheckpointManager(states.DIRECTORY / "typed-state").load()) == spelled(states.typed())
    CheckpointManager(states.DIRECTORY / "untagged-state").restore(state := states.untagged(filled=False))
    assert spelled(state) == spelled(states.untagged())


def test_a_time_keeps_its_zone(tmp_path):
    manager = CheckpointManager(tmp_path)
    twice = datetime.datetime(2024, 10, 27, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"), fold=1)
    manager.save({"at": twice}, step=1)
    assert repr(manager.load()["at"]) == repr(twice)


def test_containers_are_refilled_in_place(tmp_path):
    @dataclasses.dataclass
    class Run:
        config: Config
        window: deque
        short: deque
        losses: dict
        epoch: int = 0

    manager, shared = CheckpointManager(tmp_path), []
    saved = Run(Config(0.5, Phase.DECAY), deque([1], 2), deque([1, 2, 3], 3), {"a": [1], "b": [2]}, 3)
    manager.save(saved, step=1)
    run = Run(config := Config(), window := deque(maxlen=2), deque(maxlen=1), {"a": shared, "b": shared})
    manager.restore(run)
    assert run == saved and run.config is config and run.window is window and run.short.maxlen == 3
    with pytest.raises(savedmodel.DeclarationError, match="a Best cannot be changed"):
        manager.restore(Best(0, 0))
    manager.save((Holder(1), deque([1, 2], 2)), step=2)
    with pytest.raises(savedmodel.MismatchError, match="this tuple cannot take"):
        manager.restore((Holder(), deque(maxlen=1)))


def test_records_and_enums_are_matched_by_name(tmp_path):
    manager = CheckpointManager(tmp_path)
    manager.save({"best": Best(0.5, 3), "phase": Phase.DECAY}, step=1)
    reordered, grown = namedtuple("Best", "step loss"), namedtuple("Best", "step loss name")
    renumbered = enum.Enum("Phase", "FIRST WARMUP DECAY", module=Phase.__module__)
    loaded = manager.load(like={"best": reordered(0, 0), "phase": renumbered.FIRST})
    assert loaded == {"best": (3, 0.5), "phase": renumbered.DECAY}
    with pytest.raises(savedmodel.MismatchError, match="best.name"):
        manager.load(like={"best": grown(0, 0, "a"), "phase": None})
    assert manager.load(like={"best": grown(0, 0, "a"), "phase": None}, allow_missing=True)["best"] == (
        3,
        0.5,
        "a",
    )
    with pytest.raises(savedmodel.MismatchError, match="'phase'.*no member 'DECAY'"):
        manager.load(like={"best": None, "phase": enum.Enum("Phase", "FIRST", module=Phase.__module__).FIRST})


def test_no_code_runs_because_a_step_names_it(tmp_path):
    made = []

    @dataclasses.dataclass
    class Local:
        value: int

        def __post_init__(self):
            made.append(self)

    with CheckpointManager(tmp_path / "run") as manager:
        manager.save({"local": Local(1)}, step=1)
        assert manager.load() == {"local": made[0]} and len(made) == 1
        manager.save({"config": Config(1), "phase": Phase.DECAY, "best": Best(1, 2)}, step=2)
    script = """
import sys, savedmodel
manager, state = savedmodel.CheckpointManager(sys.argv[1]), dict.fromkeys(["config", "phase", "best"])
assert list(manager.load().values()) == [{"rate": 1, "phase": None, "warmup": 10}, "DECAY", (1, 2)]
try:
    manager.restore(state)
finally:
    print(any(state.values()), "tests" in sys.modules)
"""
    command = [sys.executable, "-c", script, tmp_path / "run"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=100)
    assert done.stdout == "False False\n" and "has no dataclass tests." in done.stderr, done.stderr


@pytest.mark.parametrize(
    "rename",
    [
        {"old": "new", "old.a.b": "new.c.d", "loader": "data.train", "unused": "x"},
        lambda name: name.replace("a.b", "c.d").replace("old.", "new.").replace("loader.", "data.train."),
    ],
)
def test_any_state_can_be_renamed(rename, tmp_path):
    manager, loader = CheckpointManager(tmp_path), {"at": Best(0.5, 2), "none": None, 1: [[], {2}]}
    manager.save({"old": {"a.b": np.ones(2), "e": 3}, "loader": Holder(loader)}, step=1)
    state = {"new": {"c.d": np.zeros(2), "e": 0}, "data": {"train": Holder()}}
    assert manager.load(like=state, rename=rename)["new"]["c.d"].tolist() == [1, 1]
    manager.restore(state, rename=rename)
    assert spelled(state) == spelled({"new": {"c.d": np.ones(2), "e": 3}, "data": {"train": Holder(loader)}})
    assert spelled(manager.load(subtree="loader")) == spelled(loader)
    for clash in {"old.e": "old.a.b"}, {"old.e": "loader"}, {"loader.none": "old"}:
        with pytest.raises(savedmodel.MismatchError, match="several entries"):
            manager.load(rename=clash)


def test_an_unknown_option_is_refused_before_there_is_a_step(tmp_path):
    manager = CheckpointManager(tmp_path)
    for options in {"writable": False}, {"strict": False}, {"rename": "a"}:
        for attempt in lambda **each: manager.restore({"a": Holder()}, **each), manager.load:
            with pytest.raises(TypeError):
                attempt(**options)


@pytest.mark.parametrize(
    ("saved", "dtype"),
    [(np.float32([0.5]), "int64"), (np.int8([1]), "float32"), (0.5, "int64"), (np.ones(1), "float32")],
)
def test_a_cast_that_could_lose_values_must_be_asked_for(saved, dtype, tmp_path):
    manager, like = CheckpointManager(tmp_path), {"a": np.zeros(np.shape(saved), dtype)}
    manager.save({"a": saved}, step=1)
    with pytest.raises(savedmodel.MismatchError, match="narrow=True"):
        manager.load(like=like)
    assert spelled(manager.load(like=like, narrow=True)["a"]) == spelled(np.asarray(saved).astype(dtype))


def test_a_python_number_fills_any_array_of_its_kind_that_can_hold_it(tmp_path):
    manager = CheckpointManager(tmp_path)
    manager.save({"step": 300, "rate": 0.5}, step=1)
    like = {"step": np.zeros((), np.int32), "rate": np.zeros((), np.float32)}
    assert manager.load(like=like) == {"step": 300, "rate": 0.5}
    with pytest.raises(savedmodel.CastError):
        manager.load(like=like | {"step": np.zeros((), np.int8)})


def test_a_lenient_resume_that_would_fill_nothing_is_refused(tmp_path):
    manager = CheckpointManager(tmp_path)
    manager.save({"loader": Holder(1)}, step=1)
    with pytest.raises(savedmodel.MismatchError, match="nothing would be filled"):
        manager.restore({"data": Holder()}, allow_missing=True, allow_extra=True)


def test_the_memory_limit_is_for_the_whole_state(tmp_path):
    manager, block = CheckpointManager(tmp_path), np.ones(1 << 12, np.uint8)
    manager.save({"array": np.tile(block, 100), "loader": Holder([block] * 200)}, step=1)
    state = {"array": np.tile(block, 100), "loader": Holder()}
    with pytest.raises(savedmodel.LimitError):
        manager.restore(state, memory_limit=250 * block.size)
    assert manager.restore(state, memory_limit=350 * block.size) == 1
    assert np.sum(state["loader"].state) == 200 * block.size


def test_an_object_inside_a_state_dict_resumes_as_itself(tmp_path):
    manager, saved, own = CheckpointManager(tmp_path), np.random.default_rng(1), np.random.default_rng(2)
    manager.save(Holder({"random": saved}), step=1)
    manager.restore(loader := Holder({"random": own}))
    assert loader.state["random"] is own and own.random() == saved.random()
    with pytest.raises(savedmodel.MismatchError, match="'random' was saved from a stateful object"):
        manager.restore(Holder({}))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::-1]])
def test_arrays_that_differ_never_fill_one_tie(view, tmp_path):
    tied = np.zeros(2)
    state = {"epoch": 0, "a": tied, "b": view(tied)}
    with CheckpointManager(tmp_path) as manager:
        manager.save({"epoch": 1, "a": tied + 1, "b": tied + 2}, step=1)
        with pytest.raises(savedmodel.MismatchError, match=r"(?s)share memory.*'a' and 'b'"):
            manager.restore(state)
        assert state["a"] is tied and state["epoch"] == 0 and not tied.any()
        assert manager.load(like=state)["b"].tolist() == [2, 2]
