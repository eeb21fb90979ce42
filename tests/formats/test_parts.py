"""One bundle, written by several processes."""

import multiprocessing
import pickle

import ml_dtypes
import numpy as np
import pytest

import formats
from formats import storage
from formats.layout.boxes import as_slices, box_at
from formats.steps.directory import StepDirectory
from formats.writing import describe, parts
from tests.formats.samples import assert_same, read_all

WHOLES = {
    "rows": np.arange(35, dtype=np.float32).reshape(7, 5),
    "columns": np.arange(600 * 200).reshape(600, 200).astype(ml_dtypes.bfloat16),
    "grid": np.arange(24).reshape(4, 6),
    "uneven": np.int8([1, 2]),
    "empty": np.zeros((0, 4), np.float32),
    "step": np.array(7),
    "words": np.array([b"a", b"bc"], object),
}
# By rank: each tensor's name, and the start and the shape of a box of it, or nothing for all of it.
LAYOUT = [
    [
        ("rows", (0, 0), (3, 5)),
        ("columns", (0, 0), (600, 70)),
        ("grid", (0, 0), (2, 3)),
        ("grid", (2, 3), (2, 3)),
        ("uneven", (0,), (1,)),
        ("empty", (0, 0), (0, 2)),
        ("step",),
    ],
    [
        ("words",),
        ("rows", (3, 0), (3, 5)),
        ("columns", (0, 70), (600, 130)),
        ("grid", (0, 3), (2, 3)),
        ("uneven", (1,), (1,)),
        ("empty", (0, 2), (0, 2)),
    ],
    [("rows", (6, 0), (1, 5)), ("grid", (2, 0), (2, 3)), ("uneven", (2,), (0,))],
]


def write_part(ticket, rank, layout=None, wholes=WHOLES):
    layout = LAYOUT[rank] if layout is None else layout
    boxes = [box_at(*where) if where else None for _, *where in layout]
    infos = [describe(name, wholes[name]) for name, *_ in layout]
    arrays = [wholes[info.name][as_slices(box or ())] for info, box in zip(infos, boxes, strict=True)]
    return pickle.loads(pickle.dumps(parts.write_part(ticket, rank, infos, arrays, boxes)))


def in_turn(ticket):
    return [write_part(ticket, rank) for rank in range(3)]


def save(prefix, gather=in_turn, **options):
    parts.save(str(prefix), 3, gather, **options)


def in_processes(ticket):
    with multiprocessing.get_context("spawn").Pool(3, maxtasksperchild=1) as pool:
        return pool.starmap(write_part, [(ticket, rank) for rank in range(3)], chunksize=1)


@pytest.fixture(params=["disk", "memory_bucket"])
def directory(request, tmp_path):
    return tmp_path if request.param == "disk" else request.getfixturevalue(request.param)


def names_in(directory):
    return sorted(storage.list_names(getattr(directory, "url", str(directory))))


def test_the_boxes_are_read_whole_and_verified(directory):
    save(directory / "m")
    assert_same(read_all(directory / "m"), {name: WHOLES[name] for name in sorted(WHOLES)})
    assert names_in(directory) == [*(f"m.data-0000{rank}-of-00003" for rank in range(3)), "m.index"]
    with formats.open(directory / "m") as checkpoint:
        assert all(info.checksummed for info in checkpoint.tensors.values() if info.nbytes)


def test_a_step_that_a_rank_fails_leaves_the_last_one(directory):
    def fail(ticket):
        write_part(ticket, 0)
        raise RuntimeError

    steps = StepDirectory(directory / "run", keep=1, full_every=3)
    for step in (1, 2):
        steps.save_parts(step, 3, in_turn)
    with pytest.raises(RuntimeError):
        steps.save_parts(3, 3, fail)
    assert {name.partition(".")[0] for name in names_in(directory / "run")} == {"checkpoint", "ckpt-2"}
    assert_same(read_all(directory / "run"), {name: WHOLES[name] for name in sorted(WHOLES)})


def read_in_tensorflow(prefix):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(prefix)
    return {name: np.asarray(reader.get_tensor(name)).tolist() for name in reader.get_variable_to_shape_map()}


def test_tensorflow_reads_what_three_processes_wrote_over_an_earlier_save(oracle, tmp_path):
    save(tmp_path / "m")
    save(tmp_path / "m", in_processes, overwrite=True)
    assert names_in(tmp_path) == [*(f"m.data-0000{rank}-of-00004" for rank in range(4)), "m.index"]
    expected = {name: array.tolist() for name, array in WHOLES.items()}
    assert oracle(read_in_tensorflow, str(tmp_path / "m")) == expected


def test_three_processes_write_to_a_bucket(bucket):
    StepDirectory(bucket / "run").save_parts(1, 3, in_processes)
    assert_same(read_all(bucket / "run"), {name: WHOLES[name] for name in sorted(WHOLES)})
    assert len(bucket.keys()) == 5


@pytest.mark.parametrize(
    ("layout", "wholes", "message"),
    [
        (LAYOUT[2][1:], WHOLES, "'rows'.*overlap or leave a gap.* 30 elements"),
        ([("rows", (5, 0), (1, 5)), *LAYOUT[2][1:]], WHOLES, "'rows'.*overlap or leave a gap"),
        ([*LAYOUT[2], ("step",)], WHOLES, "'step'.*overlap"),
        ([("rows", (6, 0), (2, 5))], WHOLES, "'rows'.*no box of its shape"),
        (LAYOUT[2], WHOLES | {"rows": np.zeros((7, 5))}, "'rows'.*both as float32 .* and float64"),
    ],
)
def test_boxes_that_do_not_make_a_whole_commit_nothing(layout, wholes, message, directory):
    def write(ticket):
        return [write_part(ticket, 0), write_part(ticket, 1), write_part(ticket, 2, layout, wholes)]

    with pytest.raises(formats.MismatchError, match=message):
        save(directory / "m", write)
    assert names_in(directory) == []


def test_a_rank_that_is_missing_or_belongs_to_an_earlier_attempt_is_refused(directory):
    earlier = []

    def without_one(ticket):
        earlier.extend([ticket, write_part(ticket, 0), write_part(ticket, 2)])
        return earlier[1:]

    def with_a_straggler(ticket):
        with pytest.raises(formats.StorageError, match="been given up"):
            write_part(earlier[0], 1)
        return [earlier[1], write_part(ticket, 1), write_part(ticket, 2)]

    for write, rank in (without_one, 1), (with_a_straggler, 0):
        with pytest.raises(formats.MismatchError, match=rf"Ranks that have none: \[{rank}\]"):
            save(directory / "m", write)
        assert names_in(directory) == []
