"""Lookup tables as immutable values, and dense tables beside TensorFlow's."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import savedmodel
from savedmodel.graph.state.tables import Table
from tests.savedmodel import in_tensorflow
from tests.savedmodel.graphs import Model
from tests.savedmodel.in_tensorflow import assert_same, run_here
from tests.savedmodel.ops.harness import tensor

KEYS = np.arange(400)


def table_of(keys):
    return Table(KEYS[:0], KEYS[:0], mutable=True).holding(keys, keys)


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 399), max_size=4)), max_size=40))
def test_every_version_keeps_its_own_entries(changes):
    versions = [(table_of(KEYS[:300]), dict(enumerate(range(300))))]
    for number, (inserts, keys) in enumerate(changes, 1000):
        table, entries = versions[-1]
        if inserts:
            versions.append(
                (table.inserting(keys, [number] * len(keys)), entries | dict.fromkeys(keys, number))
            )
        else:
            versions.append((table.removing(keys), {key: x for key, x in entries.items() if key not in keys}))
    for table, entries in versions:
        assert table.find(KEYS, -1).tolist() == [entries.get(key, -1) for key in KEYS.tolist()]
        assert len(table) == len(table.keys) == len(entries)
        assert dict(zip(table.keys.tolist(), table.values.tolist(), strict=True)) == entries


def test_a_change_allocates_for_itself_and_not_for_the_table():
    table = table_of(np.arange(100_000))
    tracemalloc.start()
    for key in range(200):
        table = table.inserting([-key], [key]).removing([key + 1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(table) == 99_999
    assert peak < 200_000  # the keys alone take 800,000 bytes


def test_a_table_shares_no_writable_array():
    keys = np.array([1, 2])
    table = table_of(keys).inserting(keys, keys)
    keys[:] = 7
    assert (table.keys.tolist(), table.values.tolist()) == ([1, 2], [1, 2])
    assert not table.keys.flags.writeable and not table.values.flags.writeable


def test_the_empty_key_of_a_dense_table_may_be_computed(tmp_path):
    model, dtype = Model(), KEYS.dtype
    empty = model.add("empty", "Neg", model.const("one", np.int64(1)), T=dtype)
    markers = empty, model.const("deleted", np.int64(-2))
    table = model.add("table", "MutableDenseHashTableV2", *markers, key_dtype=dtype, value_dtype=dtype)
    found = model.add("found", "LookupTableFindV2", table, model.input("keys", dtype), "one")
    model.signature("find", ["keys"], dtype, found=found)
    find = model.load(tmp_path).signatures["find"]
    assert find(keys=[5])["found"].tolist() == [1]
    with pytest.raises(savedmodel.ExecutionError, match="empty key"):
        find(keys=[-1])


# For each kind of key: the two markers, then keys that collide in a small table.
DENSE_KEYS = {
    "integers": np.arange(-2, 40) * 8,
    "strings": tensor([f"word{number}" for number in range(42)]),
    "integer vectors": np.arange(-4, 80).reshape(42, 2),
    "string vectors": tensor([[f"a{number}", "b"] for number in range(42)]),
}


def write_dense(path, keys):
    import tensorflow as tf

    module, spec = tf.Module(), tf.TensorSpec([None, *keys.shape[1:]], tf.as_dtype(keys.dtype), "keys")
    table = module.table = tf.lookup.experimental.DenseHashTable(
        spec.dtype, tf.float32, [-1.0, -1.0], keys[0], keys[1], initial_num_buckets=8
    )

    def insert(keys):
        table.insert(keys, tf.reshape(tf.range(2.0 * tf.cast(tf.shape(keys)[0], tf.float32)), (-1, 2)))
        return {"size": table.size()}

    def remove(keys):
        table.remove(keys)
        return {"size": table.size()}

    insert(tf.constant(keys[2:12]))
    remove(keys[4:6])
    functions = {"insert": insert, "remove": remove, "find": lambda keys: {"values": table.lookup(keys)}}
    signatures = {
        key: tf.function(each, input_signature=[spec], autograph=False) for key, each in functions.items()
    }
    tf.saved_model.save(module, str(path), signatures)


@pytest.mark.parametrize("kind", DENSE_KEYS)
def test_a_dense_table_changes_as_tensorflows_and_is_saved_in_its_buckets(kind, tmp_path, oracle):
    keys = DENSE_KEYS[kind]
    oracle(write_dense, tmp_path / "model", keys)
    model, find = savedmodel.load(tmp_path / "model"), [("find", {"keys": keys[2:]})]
    calls = [*find, ("insert", {"keys": keys[9:40]}), ("remove", {"keys": keys[3:15]}), *find]
    expected = oracle(in_tensorflow.run_signatures, tmp_path / "model", calls)
    assert_same(run_here(model, calls), expected)
    with pytest.raises(savedmodel.ExecutionError, match="empty key"):
        model.signatures["insert"](keys=keys[::-1])

    savedmodel.save(model, tmp_path / "again")
    savedmodel.save(savedmodel.freeze(model), tmp_path / "frozen")
    for path in (tmp_path / "again", tmp_path / "frozen"):
        assert_same(run_here(savedmodel.load(path), find), expected[-1:])
        assert_same(oracle(in_tensorflow.run_session, path, find), expected[-1:])
