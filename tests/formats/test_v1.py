import numpy as np
import pytest

import formats
import restore
from formats.codecs.bundle import sorted_table
from tests.formats.samples import assert_same, read_all, write_v1

TABLE = np.arange(24, dtype=np.float32).reshape(6, 4)
TENSORS = {"table": TABLE, "step": np.array(7)}


@pytest.fixture
def prefix(tmp_path):
    write_v1(tmp_path / "m-00000-of-00002", {"table": TABLE}, {"table": [[(0, 2), (0, -1)]]})
    write_v1(tmp_path / "m-00001-of-00002", TENSORS, {"table": [[(2, 4), (0, 1)], [(2, 4), (1, 3)]]})
    return tmp_path / "m"


@pytest.mark.parametrize("name", ["m", "m-?????-of-00002", "m-?????-of-?????", "m-00001-of-00002", "."])
def test_any_name_opens_all_the_shards(prefix, name):
    with formats.open(prefix.parent / name) as checkpoint:
        assert checkpoint.path == f"{prefix}-?????-of-00002"
    assert_same(restore.load(prefix.parent / name).result(), TENSORS)


def test_a_missing_shard(prefix):
    (prefix.parent / "m-00000-of-00002").unlink()
    for path in (prefix, prefix.parent):
        with pytest.raises(formats.CheckpointNotFoundError, match="m-00000-of-00002 is missing"):
            formats.open(path)


def test_two_saves_with_one_prefix_are_not_mixed(prefix):
    write_v1(prefix.parent / "m-00000-of-00001", {"old": TABLE})
    with pytest.raises(formats.CheckpointNotFoundError, match="several saves"):
        formats.open(prefix)
    (prefix.parent / "checkpoint").write_text('model_checkpoint_path: "m-?????-of-00002"')
    assert_same(read_all(prefix.parent), TENSORS)


@pytest.mark.parametrize(
    ("array", "rows", "cause"),
    [
        (TABLE.astype(np.float64), (0, 2), "disagree"),
        (TABLE, (0, 1), "hold only 20 of the 24"),
        (TABLE, (0, 3), "overlap"),
        (TABLE, (5, 3), "outside its shape"),
        (TABLE, (0, 1 << 40), "cannot hold"),
    ],
)
def test_pieces_that_do_not_fit(prefix, array, rows, cause):
    write_v1(prefix.parent / "m-00000-of-00002", {"table": array}, {"table": [[rows, (0, -1)]]})
    with pytest.raises(formats.CorruptCheckpointError, match=f"'table'.*{cause}"):
        read_all(prefix)


def test_small_tensors_share_the_reading_of_their_block(tmp_path, monkeypatch):
    tensors = {f"t{number:04d}": np.full(100, number, np.float32) for number in range(2000)}
    write_v1(tmp_path / "m", tensors)
    read_block, reads = sorted_table.read_block, []
    monkeypatch.setattr(
        sorted_table, "read_block", lambda *args, **kw: reads.append(1) or read_block(*args, **kw)
    )
    assert_same(read_all(tmp_path / "m"), tensors)
    assert 3 < len(reads) < 10


def test_a_renamed_bundle_index_is_explained(tmp_path):
    formats.write(tmp_path / "m", TENSORS)
    with pytest.raises(formats.UnsupportedError, match="PREFIX.index"):
        formats.open((tmp_path / "m.index").rename(tmp_path / "other"))


def save_with_tensorflow(prefix, tensors):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default():
        for number, (name, array) in enumerate(tensors.items()):
            with tf.device(f"/cpu:{number % 2}"):
                tf.Variable(array, name=name)
        partitioner = tf.fixed_size_partitioner(3)
        tf.get_variable("table", initializer=tf.constant(TABLE), partitioner=partitioner)
        with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(tf.global_variables_initializer())
            tf.train.Saver(write_version=1, sharded=True).save(session, prefix)


def test_what_tensorflow_writes(oracle, tmp_path):
    names = ["float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool", "complex64"]
    tensors = {name: np.arange(-3, 3).astype(name).reshape(2, 3) for name in names}
    tensors |= {"words": np.array([b"", b"a\0"], object), "large": np.arange(200_000, dtype=np.float32)}
    tensors |= {"scalar": np.array(1.5), "empty": np.zeros((0, 2), np.float32)}
    oracle(save_with_tensorflow, str(tmp_path / "m"), tensors)
    assert len(list(tmp_path.glob("m-0*"))) > 1
    assert_same(restore.load(tmp_path).result(), tensors | {"table": TABLE})
