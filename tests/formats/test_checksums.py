import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import formats
import restore
from formats.checksums import CRC32, CRC32C

DATA = memoryview(np.random.default_rng(0).bytes(3 << 20))
each_algorithm = pytest.mark.parametrize("algorithm", [CRC32C, CRC32], ids=lambda each: each.name)


def test_the_standard_check_values():
    assert CRC32C.update(b"123456789", 0) == 0xE3069283
    assert CRC32.update(b"123456789", 0) == 0xCBF43926


@each_algorithm
@given(st.integers(0, 100), st.integers(0, 100) | st.integers(0, len(DATA) - 100))
def test_the_checksums_of_two_parts_combine_into_that_of_the_whole(algorithm, first, second):
    parts = algorithm.update(DATA[:first], 0), algorithm.update(DATA[first : first + second], 0)
    assert algorithm.combine(*parts, second) == algorithm.update(DATA[: first + second], 0)


@each_algorithm
def test_parts_of_more_than_4_gib_combine(algorithm):
    in_steps = 123
    for _ in range(1 << 12):
        in_steps = algorithm.combine(in_steps, 0, len(DATA))
    assert algorithm.combine(123, 0, len(DATA) << 12) == in_steps


@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_large_target_is_filled_and_checked(tmp_path, has_kernel):
    values = np.frombuffer(bytes(DATA) * 3, np.uint8)[:-5]
    formats.write(tmp_path / "model", {"w": values})

    def fill():
        with formats.open(tmp_path / "model") as checkpoint:
            if not has_kernel:
                checkpoint.index.algorithm = CRC32C._replace(copy_and_update=None)
            return restore.load(checkpoint, into={"w": np.zeros(len(values) + 3, np.uint8)[3:]}).result()["w"]

    assert np.array_equal(fill(), values)
    with open(tmp_path / "model.data-00000-of-00001", "r+b") as shard:
        shard.seek(7 << 20)
        shard.write(bytes([values[7 << 20] ^ 1]))
    with pytest.raises(formats.CorruptCheckpointError, match="checksum mismatch"):
        fill()
