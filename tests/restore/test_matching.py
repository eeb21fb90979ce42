import contextlib

import numpy as np
import pytest

import formats
import restore
from restore.interface import Leaf, Options, Policy, match, open_catalogue, plan
from restore.matching.composing import Concatenate, Cut, Stack, Transpose
from restore.request.renaming import rename_all

RANDOM = np.random.default_rng(0)
PARTS = {name: RANDOM.standard_normal((160, 128), np.float32) for name in ("a0", "a1", "b0", "b1")}
A0, A1, B0, B1 = PARTS.values()
EXPERTS = Concatenate([Stack(["a0", "a1"]), Stack(["b0", "b1"])], axis=1)
FUSED = np.concatenate([np.stack([A0, A1]), np.stack([B0, B1])], axis=1)
EXPRESSIONS = {
    "plain": ("a0", A0),
    "experts": (EXPERTS, FUSED),
    "columns": (Concatenate(["a0", "b1"], -1), np.concatenate([A0, B1], -1)),
    "interleaved": (Stack(["a0", "b1"], 1), np.stack([A0, B1], 1)),
    "transposed": (Stack([Transpose("a0"), Transpose("a1")]), np.stack([A0.T, A1.T])),
    "cut": (Cut("a0", 0, slice(40, 120)), A0[40:120]),
    "unstacked": (Cut(Cut(EXPERTS, 0, 1), -1, slice(0, None, 2)), FUSED[1, :, ::2]),
    "recut": (Stack([Cut(Stack(["b0", "a0"]), 0, 1), "b1"]), np.stack([A0, B1])),
    "permuted": (Concatenate([Cut("a0", 0, slice(80, None)), Cut("a0", 0, slice(80))]), np.roll(A0, 80, 0)),
}


@pytest.fixture(params=["m", "m.safetensors", "m.npz", "tensors"])
def source(request, tmp_path):
    path = tmp_path / ("m" if request.param == "tensors" else request.param)
    formats.write(path, PARTS)
    return restore.load(path) if request.param == "tensors" else path


def start(source, leaves, options=None, **policy):
    options = options or Options(writable=True)
    with open_catalogue(source, options) as catalogue:
        return plan(match(catalogue, leaves, Policy(**policy)), options).start()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_leaf_made_of_parts_is_what_numpy_makes_whole_and_in_boxes(source, dtype):
    for name, (expression, whole) in EXPRESSIONS.items():
        expected, (*outer, rows, columns) = restore.cast(whole, dtype), map(range, whole.shape)
        by_rows = [(*outer, part, columns) for part in (rows[:32], rows[32:])]
        by_columns = [(*outer, rows[1:], part) for part in (columns[3:20], columns[20:])]
        leaves = [
            Leaf([str(number)], dtype, whole.shape, boxes, [expression])
            for number, boxes in enumerate([None, by_rows[1:], by_columns[:1], by_rows, by_columns])
        ]
        results = start(source, leaves, allow_extra=True, narrow=True).result()
        np.testing.assert_array_equal(results["0"], expected, name)
        for leaf in leaves[1:]:
            found = results[leaf.names[0]]
            for box in leaf.boxes:
                block = found[box] if len(leaf.boxes) > 1 else found
                np.testing.assert_array_equal(block, expected[np.ix_(*box)], name)


@pytest.mark.parametrize("name", sorted(EXPRESSIONS.keys() - {"unstacked"}))
def test_each_part_is_verified(name):
    with restore.testing.held(PARTS) as held:
        tensors = start(held, [Leaf(["w"], made_from=[EXPRESSIONS[name][0]])], allow_extra=True)
        assert not tensors.done()
        held.corrupt("a0")
    assert isinstance(tensors.exception(), formats.errors.ChecksumError)


def test_parts_that_are_absent_or_unlike_are_refused_under_any_policy(source):
    leaves = [
        Leaf(["w"], made_from=[Stack(["a0", "a2"])]),
        Leaf(["v"], made_from=[Stack(["b0", Transpose("b1")])]),
    ]
    with pytest.raises(restore.MismatchError, match=r"(?s)no tensor named 'a2'.*'v' cannot be made"):
        start(source, leaves, allow_missing=True, allow_extra=True)


def test_a_tie_takes_only_equal_tensors(source, tmp_path):
    with pytest.raises(restore.MismatchError, match="'a0' and 'a1' are tied"):
        start(source, [Leaf(["a0", "a1"])], allow_extra=True).result()
    formats.write(tmp_path / "equal.npz", {"x": A0, "y": A0.astype(np.float64)})
    tied = start(tmp_path / "equal.npz", [Leaf(["x", "y"], "float64")]).result()
    assert tied.keys() == {"x"} and (tied["x"] == A0).all()


def test_wrappers_are_ignored_even_around_a_child_called_module(tmp_path):
    formats.write(tmp_path / "m", {"module.w": A0, "module.module.w": A1, "module._orig_mod.b": B0})
    found = start(tmp_path / "m", [Leaf(["module.w"]), Leaf(["w"]), Leaf(["b"])]).result()
    assert (found["w"] == A0).all() and (found["module.w"] == A1).all() and (found["b"] == B0).all()


@pytest.mark.parametrize(
    ("stored", "wanted", "exact", "same_kind"),
    [
        ("float16", "float32", True, True),
        ("bool", "int8", True, True),
        ("float32", "bfloat16", False, True),
        ("bfloat16", "float16", False, True),
        ("int64", "int32", False, True),
        ("uint8", "bool", False, False),
        ("int8", "float32", False, False),
        ("float32", "int64", False, False),
        ("complex64", "float64", False, False),
    ],
)
def test_narrowing(tmp_path, stored, wanted, exact, same_kind):
    formats.write(tmp_path / "m", {"w": restore.cast([0, 1], stored)})
    for policy, is_allowed in (({}, exact), ({"same_kind": True}, same_kind), ({"narrow": True}, True)):
        refusal = pytest.raises(restore.MismatchError, match="narrow=True")
        with contextlib.nullcontext() if is_allowed else refusal:
            assert start(tmp_path / "m", [Leaf(["w"], wanted)], **policy).result()["w"].tolist() == [0, 1]


def test_a_mapping_renames_names_and_the_longest_path_above_them():
    names = ["a.b.c", "a.d", "ab", "a/e", "f"]
    renamed = rename_all(names, {"a": "x", "a.b.": "", "f": "g", "nope": "z"})
    assert renamed.names == ["c", "x.d", "ab", "x/e", "g"]
    assert len(renamed.unused) == 1 and "'nope'" in renamed.unused[0]
    assert rename_all(["w"], {"": "model"}).names == ["model.w"]


@pytest.mark.parametrize("mmap", [False, True])
def test_models_that_take_one_tensors_never_see_each_others_changes(tmp_path, mmap):
    formats.write(tmp_path / "m.safetensors", {"w": A0})
    tensors = restore.load(tmp_path / "m.safetensors", mmap=mmap)
    first, second = (start(tensors, [Leaf(["w"])]).result()["w"] for _ in range(2))
    assert not first.flags.owndata and np.shares_memory(first, tensors["w"].result()) != mmap
    first += 1
    assert (second == A0).all()
    for dtype in ("float32", "float64"):
        later = start(tensors, [Leaf(["w"], dtype)])
        assert (later.result()["w"] == A0).all() if mmap else "has changed it" in str(later.exception())


def test_a_changed_private_mapping_gives_its_own_values(tmp_path):
    formats.write(tmp_path / "m.safetensors", {"w": A0})
    target = restore.load(tmp_path / "m.safetensors", mmap=True, writable=True).result()["w"]
    doubled = restore.load(restore.Tensors({"w": 2 * A0}), into={"w": target})
    assert (start(doubled, [Leaf(["w"])]).result()["w"] == 2 * A0).all()


def test_memory_that_others_hold_is_never_taken(tmp_path):
    formats.write(tmp_path / "m", {"w": A0})
    registry, handle = restore.Registry(), restore.VarHandle("", "w", "float32", A0.shape)
    for tensors in (
        restore.load(tmp_path / "m", writable=True),
        restore.load(tmp_path / "m", into={"w": np.empty_like(A0)}),
        restore.start_restore(tmp_path / "m", ["w"], var_handles=[handle], registry=registry),
    ):
        [(name, theirs)] = tensors.result().items()
        assert not np.shares_memory(start(tensors, [Leaf([name])]).result()[name], theirs)


def test_writable_mappings_of_tensors_that_share_their_bytes_are_apart(tmp_path):
    formats.write(tmp_path / "m.safetensors", {"w": A0})
    leaves = [Leaf([name], made_from=["w"]) for name in "ab"]
    found = start(tmp_path / "m.safetensors", leaves, Options(writable=True, mmap=True)).result()
    found["a"][:] = 5
    assert (found["b"] == A0).all()


def test_a_swap_from_a_delta_keeps_what_is_unchanged_and_makes_the_rest(tmp_path):
    changed, live, options = A1.copy(), {"a0": A0.copy(), "both": np.stack([A0, A1])}, Options()
    changed[3] = 7
    formats.write(tmp_path / "base", {"a0": A0, "a1": A1})
    formats.write(tmp_path / "m.delta", {"a0": A0, "a1": changed}, base=tmp_path / "base")
    leaves = [Leaf(["a0"]), Leaf(["both"], made_from=[Stack(["a0", "a1"])])]
    with open_catalogue(tmp_path / "m.delta", options, is_swap=True) as catalogue:
        found = plan(match(catalogue, leaves, Policy()), options, live=live).start().result()
    assert found["a0"] is live["a0"] and (found["both"] == np.stack([A0, changed])).all()
