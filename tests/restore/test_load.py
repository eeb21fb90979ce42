import array
import itertools
import threading
import warnings
from contextlib import ExitStack

import numpy as np
import pytest

import formats
import restore
from formats.dtypes import BY_NAME
from formats.errors import nearest
from formats.layout.index import IndexBuilder, Piece
from formats.storage.local import LocalFile
from restore.engine import headroom, memory
from tests.arrays import assert_all_identical, random_array
from tests.formats import tensorflow_files as written
from tests.restore.conftest import ARRAYS


def test_one_dtype_applies_to_floating_tensors_and_a_mapping_to_any():
    stored = written.every_dtype()
    arrays = restore.load(written.DIRECTORY / "dtypes", dtype="float64").result()
    assert {name for name in stored if arrays[name].dtype == np.float64} == {
        name for name in stored if "float" in name or name == "scalar"
    }
    arrays = restore.load(written.DIRECTORY / "dtypes", dtype={"int8": "float32"}).result()
    assert_all_identical(arrays, stored | {"int8": stored["int8"].astype(np.float32)})


def test_names_slices_and_dtype_use_stored_names_and_into_new_ones(prefix):
    target = np.zeros(3, np.float64)
    tensors = restore.load(
        prefix, ["c", "a"], {"a": "float64"}, slices={"a": 1}, rename={"a": "x"}, into={"x": target}
    )
    assert list(tensors) == ["c", "x"] and (tensors["x"].dtype, tensors["x"].shape) == (np.float64, (3,))
    assert np.shares_memory(tensors["x"].result(), target) and target.tolist() == [3, 4, 5]
    assert target.flags.writeable and not tensors["x"].result().flags.writeable
    assert list(restore.load(prefix, rename=str.upper, into={"B": np.zeros((2, 3), "f4")}).result()) == ["B"]
    assert restore.load(prefix, names=[]).result() == {}


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("writable", [False, True])
def test_results_are_aligned_and_read_only_unless_asked(tmp_path, dtype, writable):
    formats.write(tmp_path / "model", {f"w{size}": np.ones(size, "f4") for size in (1, 3, 30_000, 300_000)})
    for path in (tmp_path / "model", written.DIRECTORY / "dtypes"):
        for result in restore.load(path, dtype=dtype, writable=writable, overflow="ignore").result().values():
            assert result.flags.writeable == writable
            assert result.dtype == object or not result.size or result.ctypes.data % 64 == 0


def test_many_small_tensors_lie_in_slabs_of_at_most_2_mib(tmp_path):
    arrays = {f"w{number}": random_array("float16", (number * 37 % 5000,), number) for number in range(1500)}
    formats.write(tmp_path / "model", arrays)
    assert_all_identical(restore.load(tmp_path / "model").result(), arrays)
    for dtype in (None, "float64"):
        slabs = {
            id(each.base): each.base
            for each in restore.load(tmp_path / "model", dtype=dtype).result().values()
        }
        assert 1 < len(slabs) < 50 and max(slab.nbytes for slab in slabs.values()) <= 2 << 20


@pytest.mark.parametrize("shape", [(), (0, 2), (3,), (16, 2)])
@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_neighbours_of_one_shape(tmp_path, name, shape):
    arrays = {f"w{number}": np.full(shape, number, np.float32) for number in range(9)}
    formats.write(tmp_path / name, arrays)
    for dtype, names in itertools.product(("float32", "float64"), (arrays, ["w0", "w1", "w3"])):
        results = restore.load(tmp_path / name, names, dtype).result()
        assert_all_identical(results, {each: arrays[each].astype(dtype) for each in names})
        assert not any(each.flags.writeable for each in results.values())


def test_unknown_names_come_all_at_once_with_the_nearest():
    with pytest.raises(
        restore.TensorNotFoundError, match=r"(?s)'flaot32'.*nearest: 'float32'.*'zzz'"
    ) as caught:
        restore.load(written.DIRECTORY / "dtypes", names=["flaot32", "int8", "zzz"])
    assert isinstance(caught.value, KeyError)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"names": ["a"], "slices": {"b": 0}}, "slices= has the unused key 'b'"),
        ({"dtype": {"z": "int8"}}, "dtype= has the unused key 'z'"),
        ({"rename": {"z": "y"}}, "rename= has the unused key 'z'"),
        ({"rename": {"a": "b"}}, "one name 'b'"),
        ({"rename": {"a": "x"}, "into": {"a": np.zeros((2, 3), "f4")}}, "into= has the unused key 'a'"),
        ({"dtype": "string"}, "(?s)'a'.*no cast.*'d'"),
        ({"into": {"a": np.zeros((3, 2), "f4"), "b": np.zeros((2, 3), "i4")}}, r"(?s)\(3, 2\).*int32"),
        ({"into": {"a": np.zeros((3, 2), "f4").T}}, "C-contiguous"),
        ({"into": {"a": np.broadcast_to(np.float32(0), (2, 3))}}, "not writable"),
        ({"into": {"a": array.array("f", [0] * 6)}}, "not a NumPy array"),
    ],
)
def test_a_wrong_request_is_refused_before_any_read(source, options, cause):
    source.release()
    with pytest.raises(restore.MismatchError, match=cause):
        restore.load(source, **options)
    assert source.reads == []


@pytest.mark.parametrize("option", [{"workers": 0}, {"overflow": "clip"}, {"max_bytes_per_second": 0}])
def test_a_wrong_option(prefix, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        restore.load(prefix, **option)


def test_the_memory_limit_counts_results_and_not_targets(prefix, monkeypatch):
    with pytest.raises(restore.LimitError, match="96 bytes.*95 bytes"):
        restore.load(prefix, memory_limit=95)
    assert restore.load(prefix, dtype="float16", memory_limit=48).exception() is None
    assert restore.load(prefix, into={"a": np.zeros((2, 3), "f4")}, memory_limit=0).exception() is None
    monkeypatch.setattr(headroom, "available_bytes", lambda: 50)
    formats.write(large := f"{prefix}-large", {"a": np.zeros(1 << 20, "u1")})
    with pytest.raises(restore.LimitError, match="free is 50 bytes"):
        restore.load(large)


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/pod/app", "pod/app/memory.max": "max", "pod/memory.max": "5000"}
        | {"pod/memory.current": "4000", "pod/memory.stat": "inactive_file 200\nactive_file 34\n"},
        {"proc/self/cgroup": "3:cpu:/\n2:memory:/elsewhere", "memory/memory.limit_in_bytes": "5000"}
        | {"memory/memory.usage_in_bytes": "4000", "memory/memory.stat": "total_inactive_file 234\n"},
    ],
)
def test_free_memory_heeds_the_container(tmp_path, files):
    for name, text in (files | {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   100 kB\n"}).items():
        path = tmp_path / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert headroom.available_bytes(str(tmp_path)) == 1234


def test_a_result_gives_back_its_own_pages_and_no_others():
    arena = memory.Arena.reserve(1 << 20)
    first, second = arena.block(0, 100_001), arena.block(128 << 10, 100_001)
    first[:], second[:] = 1, 2
    region = np.frombuffer(arena, np.uint8)
    del first
    assert np.count_nonzero(region) == 100_001 and (second == 2).all()


def test_overflows_warn_once_or_fail(tmp_path):
    big = np.full(200_000, 1e6, np.float32)
    formats.write(tmp_path / "model", {"big": big, "small": big[:2], "fine": np.float32([np.inf, np.nan, 1])})
    with pytest.warns(RuntimeWarning) as caught:
        assert np.isinf(
            restore.load(tmp_path / "model", dtype="float16", overflow="warn").result()["big"]
        ).all()
    [message] = [str(each.message) for each in caught]
    assert "'big': 200,000" in message and "'small': 2 " in message and "'fine'" not in message
    tensors = restore.load(tmp_path / "model", dtype="float16")
    assert [type(future.exception()) for future in tensors.values()] == [
        restore.CastError,
        type(None),
        restore.CastError,
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (
            restore.load(tmp_path / "model", dtype="float16", overflow="warn").exception(timeout=60) is None
        )


class OnlyDLPack:
    def __init__(self, array, versioned):
        self._array, self._versioned = array, versioned
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        if options and not self._versioned:
            raise TypeError("unexpected keyword")
        return self._array.__dlpack__(**options)


@pytest.mark.parametrize("versioned", [False, True])
def test_dlpack_targets(versioned):
    stored = {
        name: written.every_dtype()[name] for name in ("float32", "bool", "complex64", "scalar", "empty")
    }
    targets = {name: np.zeros_like(each) for name, each in stored.items()}
    into = {name: OnlyDLPack(each, versioned) for name, each in targets.items()}
    restore.load(written.DIRECTORY / "dtypes", into=into).result()
    assert_all_identical(targets, stored)
    targets["float32"].setflags(write=False)
    with pytest.raises(restore.MismatchError, match="not writable|cannot be filled"):
        restore.load(written.DIRECTORY / "dtypes", into=into)


def fill_torch_parameters(prefix):
    import torch

    layer = torch.nn.Linear(3, 2, bias=False, dtype=torch.bfloat16)
    restore.load(
        prefix, dtype="bfloat16", rename={"b": "weight"}, into=dict(layer.named_parameters())
    ).result()
    return layer.weight.tolist()


def test_pytorch_bfloat16_parameters(oracle, prefix):
    assert oracle(fill_torch_parameters, prefix) == ARRAYS["b"].tolist()


def test_cancel_returns_only_when_nothing_writes_to_a_target(prefix, disk):
    target = np.zeros((2, 3), "f4")
    tensors, seen = restore.load(prefix, into={"b": target}), []
    disk.entered.get()
    canceller = threading.Thread(target=lambda: (tensors.cancel(), seen.append(disk.gate.is_set())))
    canceller.start()
    assert isinstance(tensors.exception(), restore.RestoreCancelledError) and canceller.is_alive()
    disk.gate.set()
    canceller.join()
    assert seen == [True]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"into": {"a": None}}, restore.MismatchError, "'a'.*None"),
        ({"into": np.ones(3)}, TypeError, "into must be a mapping"),
        ({"slices": np.s_[1:]}, TypeError, "slices must be a mapping"),
        ({"rename": "x"}, TypeError, "rename must be"),
        ({"rename": {"a": 1}}, TypeError, "rename must give a str"),
        ({"memory_limit": "1G"}, TypeError, "memory_limit must be a number"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(prefix, options, error, words):
    with pytest.raises(error, match=words):
        restore.load(prefix, **options)


def test_the_nearest_name_is_found_among_very_many():
    names = [f"model/layer_{number}/kernel/.ATTRIBUTES/VARIABLE_VALUE" for number in range(30_000)]
    assert nearest(names[-7].replace("kernel", "kernal"), names).startswith(f" (nearest: {names[-7]!r}")


def test_get_searches_for_no_hint(prefix, monkeypatch):
    monkeypatch.delattr("formats.layout.index.nearest")
    monkeypatch.delattr("restore.runtime.tensors.nearest")
    with formats.open(prefix) as checkpoint:
        for mapping in (checkpoint.tensors, restore.load(prefix)):
            assert mapping.get("x", 1) == 1 and mapping.get("a").shape == (2, 3)


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"dtype": "float16"}])
def test_tensors_that_share_or_overlap_their_stored_bytes(tmp_path, options):
    values = np.arange(2000, dtype="f4")
    (tmp_path / "bytes").write_bytes(values.tobytes())
    spans = [(0, 2000), (0, 2000), (5, 9), (7, 7), (7, 30), (30, 31), (30, 2000), (2000, 2000), (0, 0)]
    file, builder = LocalFile(str(tmp_path / "bytes")), IndexBuilder("handmade", str(tmp_path))
    expected = {f"t{number}": values[first:end] for number, (first, end) in enumerate(spans)}
    for name, (first, end) in zip(expected, spans, strict=True):
        piece = Piece(file, 4 * first, 4 * (end - first), (end - first,))
        builder.add(name, BY_NAME["float32"], piece.shape, [piece])
    results = restore.load(formats.Checkpoint(builder.build(), ExitStack()), **options).result()
    assert_all_identical(
        results, {x: each.astype(options.get("dtype", "f4")) for x, each in expected.items()}
    )
