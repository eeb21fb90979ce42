"""Checkpoints go both ways, with `tf.train.Checkpoint` as the oracle."""

from pathlib import Path

import numpy as np
import pytest

import restore
import savedmodel
from formats.codecs.bundle.names import OBJECT_GRAPH_KEY
from savedmodel import CheckpointManager
from tests.savedmodel.checkpoints.models import Net, value_of


def _members(value):
    import tensorflow as tf

    layers = [tf.Module(), tf.Module()]
    for layer in layers:
        layer.kernel = tf.Variable(np.full((2, 3), value, np.float32))
    w, head = tf.Variable(np.full(4, value, np.float32)), {"a/b.c": tf.Variable(np.int64(value))}
    # Its key comes from `alias`, which our module lacks.
    return {"w": w, "layers": layers, "head": head, "tied": layers[0].kernel, "alias": layers[1].kernel}


def _checkpoint(value, child, without=()):
    import tensorflow as tf

    module = tf.Module()
    for name, member in _members(value).items():
        if name not in without:
            setattr(module, name, member)
    return module, tf.train.Checkpoint(**{child: module}) if child else tf.train.Checkpoint(module)


def _save(directory, value, child):
    import tensorflow as tf

    return tf.train.CheckpointManager(_checkpoint(value, child)[1], directory, 3).save()


def _resume(directory, child):
    import tensorflow as tf

    module, checkpoint = _checkpoint(0, child, without=["alias"])
    manager = tf.train.CheckpointManager(checkpoint, directory, 3)
    checkpoint.restore(manager.latest_checkpoint).assert_consumed()
    return {float(each) for variable in module.variables for each in np.unique(variable)}, manager.save()


@pytest.mark.parametrize("child", [None, "model"])
def test_we_restore_what_tensorflow_saved(oracle, child, tmp_path):
    oracle(_save, str(tmp_path), 5, child)
    net, other = Net(), Net()
    net.restore(tmp_path, rename=child and {child: ""})
    assert CheckpointManager(tmp_path).restore({child: other} if child else other) == 1
    assert (value_of(net), value_of(other)) == (5, 5)


@pytest.mark.parametrize("child", [None, "model"])
def test_tensorflow_consumes_what_we_saved_and_goes_on(oracle, child, tmp_path):
    manager = CheckpointManager(tmp_path)
    manager.save({child: Net(5)} if child else Net(5), step=100).result()
    assert oracle(_resume, str(tmp_path), child) == ({5}, str(tmp_path / "ckpt-101"))
    assert manager.steps == [100, 101]


def _restore_mapping(prefix):
    import tensorflow as tf

    layer = {"w": tf.Variable([0.0, 0.0]), "names": [tf.Variable(b"")]}
    tf.train.Checkpoint(layer=layer).restore(prefix).assert_consumed()
    return layer["w"].numpy().tolist(), layer["names"][0].numpy()


def test_tensorflow_consumes_a_mapping(oracle, tmp_path):
    mapping = {"layer": {"w": np.float32([1, 2]), "names": ["x"]}, "empty": {}}
    prefix = CheckpointManager(tmp_path).save(mapping, step=1).result()
    assert oracle(_restore_mapping, prefix) == ([1, 2], b"x")


def _export_with_slots(directory):
    import tensorflow as tf
    import tf_keras

    module = tf.Module()
    module.w, module.optimizer = tf.Variable([1.0, 2.0]), tf_keras.optimizers.legacy.SGD(momentum=0.5)
    module.optimizer.apply_gradients([(tf.ones(2), module.w)])
    tf.saved_model.save(module, f"{directory}/model")
    module.optimizer.apply_gradients([(tf.ones(2), module.w)])
    tf.train.Checkpoint(module).write(f"{directory}/later")
    return module.optimizer.get_slot(module.w, "momentum").numpy()


def test_a_loaded_models_optimizer_slots_are_matched(oracle, tmp_path):
    momentum = oracle(_export_with_slots, str(tmp_path))
    with savedmodel.load(tmp_path / "model") as model:
        restored = model.restore(tmp_path / "later").result()
    np.testing.assert_array_equal(restored["w.OPTIMIZER_SLOT.optimizer.momentum"], momentum)


def _table_module():
    import tensorflow as tf

    module, scalar = tf.Module(), tf.TensorSpec([], tf.int64)
    module.w, module.table = tf.Variable(1.0), tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)

    def put(value):
        module.table.insert(tf.constant(1, tf.int64), value)
        return value

    module.put = tf.function(put, [scalar])
    module.get = tf.function(lambda: module.table.lookup(tf.constant(1, tf.int64)), [])
    return module


def _export_table(path):
    import tensorflow as tf

    tf.saved_model.save(_table_module(), path)


def _restore_table(prefix):
    import tensorflow as tf

    module = _table_module()
    tf.train.Checkpoint(module).restore(prefix).assert_consumed()
    return int(module.get())


def test_a_loaded_models_mutable_table_is_part_of_a_step(oracle, tmp_path):
    oracle(_export_table, str(tmp_path / "model"))
    manager = CheckpointManager(tmp_path / "run")
    with savedmodel.load(tmp_path / "model") as model:
        put, get = model.functions["put"], model.functions["get"]
        put(np.int64(5))
        prefix = manager.save(model, step=1).result()
        put(np.int64(6))
        with restore.testing.held(prefix) as source:
            source.release(OBJECT_GRAPH_KEY)
            swap = model.restore(source, if_exists="swap")
            source.corrupt(model.variables["w"].checkpoint_key)
            assert swap.exception()
        assert get() == 6
        assert (manager.restore(model), get()) == (1, 5)
    assert oracle(_restore_table, prefix) == 5


class _Pair(savedmodel.Module):
    def __init__(self, path):
        self.models = [savedmodel.load(path), savedmodel.load(path)]


def _restore_tables_of_pair(prefix, model):
    import tensorflow as tf

    models = [tf.saved_model.load(model), tf.saved_model.load(model)]
    tf.train.Checkpoint(pair=tf.train.Checkpoint(models=models)).restore(prefix).assert_consumed()
    return [int(each.get()) for each in models]


def test_the_tables_of_nested_models_are_saved(oracle, tmp_path):
    oracle(_export_table, path := str(tmp_path / "model"))
    saved = _Pair(path)
    for value, model in enumerate(saved.models, 5):
        model.functions["put"](np.int64(value))
    with savedmodel.CheckpointManager(tmp_path / "run") as manager:
        for step, hold in enumerate([lambda pair: pair, lambda pair: {"pair": pair}]):
            prefix = manager.save(hold(saved), step=step).result()
            manager.restore(hold(restored := _Pair(path)))
            assert [model.functions["get"]() for model in restored.models] == [5, 6]
    assert oracle(_restore_tables_of_pair, prefix, path) == [5, 6]


def _restore_tables_of_export(export, model):
    import tensorflow as tf

    models = [tf.saved_model.load(model), tf.saved_model.load(model)]
    tf.train.Checkpoint(models=models).read(f"{export}/variables/variables").assert_consumed()
    return [int(each.get()) for each in models], len(tf.saved_model.load(export).models)


def test_the_tables_of_nested_models_are_exported(oracle, tmp_path):
    oracle(_export_table, path := str(tmp_path / "model"))
    saved, restored = _Pair(path), _Pair(path)
    for value, model in enumerate(saved.models, 5):
        model.functions["put"](np.int64(value))
    savedmodel.save(saved, export := str(tmp_path / "export"))
    restored.restore(export)
    assert [model.functions["get"]() for model in restored.models] == [5, 6]
    assert oracle(_restore_tables_of_export, export, path) == ([5, 6], 2)


def _export_vocabulary(path):
    import tensorflow as tf

    module = tf.Module()
    module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    module.table.insert([str(number) for number in range(999)], np.arange(999))
    word = tf.TensorSpec([], tf.string)

    def put(key):
        module.table.insert(key, tf.constant(7, tf.int64))
        return key

    module.put, module.get = tf.function(put, [word]), tf.function(lambda x: module.table.lookup(x), [word])
    tf.saved_model.save(module, path)


def test_a_swap_of_a_delta_draws_on_a_table_that_has_not_been_written(oracle, tmp_path):
    oracle(_export_vocabulary, str(tmp_path / "model"))
    manager = CheckpointManager(tmp_path / "run", full_every=9)
    with savedmodel.load(tmp_path / "model") as trainer, savedmodel.load(tmp_path / "model") as follower:
        put, get = follower.functions["put"], follower.functions["get"]
        base = Path(manager.save(trainer, 0).result() + ".index")
        manager.restore(follower)
        aside = tmp_path / "aside"
        for step, word in enumerate([b"5", b"new"], 1):
            trainer.functions["put"](word)
            manager.save(trainer, step).result()
            base.rename(aside)
            assert (manager.restore(follower, step), get(word), get(b"6")) == (step, 7, 6)
            aside.rename(base)
        put(b"6")
        assert (manager.restore(follower), get(b"6")) == (2, 6)
