import numpy as np
import pytest

from savedmodel.ops import OPS
from tests.savedmodel.ops.harness import assert_same, run, run_in_tensorflow, sample, tensor

FLOAT = {"element_dtype": np.dtype("float32")}
ROWS, UNKNOWN, WIDTH = sample(3, 2), tensor(-1), tensor([2])
ITEM = ROWS[0] * 2


def exercise(runner):
    """The tensors that a tour of the list ops gives, and the ops that it used."""
    used = set()

    def call(op, *inputs, **attributes):
        used.add(op)
        results = runner(op, *(tensor(x) if type(x) in (int, list) else x for x in inputs), **attributes)
        return results[0] if len(results) == 1 else results

    made = call("TensorListFromTensor", ROWS, WIDTH)
    reserved = call("TensorListReserve", UNKNOWN, 3, **FLOAT)
    empty = call("EmptyTensorList", WIDTH, -1, **FLOAT)
    shorter, popped = call("TensorListPopBack", made, UNKNOWN, **FLOAT)
    lists = [
        made,
        shorter,
        empty,
        call("TensorListSetItem", made, 1, ITEM),
        call("TensorListSetItem", reserved, 2, ITEM),
        call("TensorListSetItem", shorter, 4, ITEM, resize_if_index_out_of_bounds=True),
        call("TensorListPushBack", empty, ITEM),
        call("TensorListResize", call("TensorListResize", made, 1), 3),
        call("TensorListScatter", ROWS, [3, 0, 1], WIDTH),
        call("TensorListScatterV2", ROWS, [3, 0, 1], WIDTH, 6),
        call("TensorListScatterIntoExistingList", made, ROWS[:2], [3, 0]),
    ]
    results = [popped, call("TensorListGather", made, [2, 2, 0], UNKNOWN, **FLOAT)]
    results += [call("TensorListGetItem", each, 1, WIDTH, **FLOAT) for each in (made, reserved)]
    pieces = call("TensorListSplit", ROWS, [-1, 2], np.int64([1, 0, 2]))
    results += [call("TensorListLength", pieces), *call("TensorListConcat", pieces, **FLOAT)]
    for each in lists:
        results += [call("TensorListStack", each, UNKNOWN, **FLOAT), call("TensorListLength", each)]
        results += [call("TensorListElementShape", each, shape_type=np.dtype("int32"))]
        results += call("TensorListConcatV2", each, WIDTH, np.int64([]), **FLOAT)
    return results, used


def test_lists_agree_with_tensorflow(oracle):
    (ours, used), (theirs, _) = exercise(run), oracle(exercise, run_in_tensorflow)
    assert used == {name for name in OPS if "TensorList" in name}
    for position, pair in enumerate(zip(ours, theirs, strict=True)):
        assert_same(*pair, str(position))


def test_a_change_leaves_earlier_lists_alone():
    versions = run("TensorListReserve", tensor([]), tensor(600), **FLOAT)
    for index in range(600):
        versions += run("TensorListSetItem", versions[-1], np.int32(index), np.float32(index + 1))
    for count in (0, 1, 256, 257, 600):
        (stacked,) = run("TensorListStack", versions[count], UNKNOWN, **FLOAT)
        assert stacked.tolist() == [*range(1, count + 1), *[0] * (600 - count)]


def test_a_huge_list_costs_nothing_and_items_are_not_copied():
    (items,) = run("TensorListReserve", WIDTH, tensor(2**31 - 1), **FLOAT)
    (items,) = run("TensorListSetItem", items, tensor(2**31 - 2), ITEM)
    assert run("TensorListGetItem", items, tensor(2**31 - 2), WIDTH, **FLOAT)[0] is ITEM


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("TensorListGetItem", (tensor(-1), WIDTH), {}, "index -1 is not in a list of 3"),
        ("TensorListSetItem", (tensor(3), ITEM), {}, "index 3 is not in a list of 3"),
        ("TensorListSetItem", (tensor(0), ROWS), {}, r"shape \(3, 2\) does not fit"),
        ("TensorListStack", (WIDTH,), {"num_elements": 2}, "expected a list of 2"),
    ],
)
def test_misuse_is_refused(op, inputs, attributes, message):
    (items,) = run("TensorListFromTensor", ROWS, WIDTH)
    with pytest.raises((ValueError, IndexError), match=message):
        run(op, items, *inputs, **FLOAT, **attributes)
