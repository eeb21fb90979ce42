"""How the gateway cuts up and decompresses a gRPC request."""

import gzip
import random
import zlib
from functools import partial

import pytest

from formats.errors import LimitError
from savedmodel.errors import InputError
from savedmodel.service.transport.grpc.pieces import pieces_of

KIB = 1 << 10
LIMIT = 2000 * KIB


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress, partial(zlib.compress, wbits=9)])
@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize("size", [0, 1, 256 * KIB, 256 * KIB + 1, 512 * KIB, 1024 * KIB, 1500 * KIB])
def test_the_pieces_are_the_request_and_each_is_counted(compress, is_random, size):
    request = (b"\n" + (random.Random(size).randbytes(size) if is_random else bytes(size)))[:size]
    progresses, pieces = zip(*pieces_of(compress(request), LIMIT), strict=True)
    assert b"".join(pieces) == request and len(pieces[0]) <= 512 * KIB
    assert [each.is_whole for each in progresses] == [False] * (len(pieces) - 1) + [True]
    assert progresses[-1] == (size, True, None)
    for count, progress in enumerate(progresses, 1):
        assert progress.request_bytes >= sum(map(len, pieces[:count]))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\n", "after its end"),
        (lambda data: data[:-5] + bytes(5), "incorrect data check"),
    ],
)
def test_a_damaged_stream_is_never_whole_without_a_failure(damage, words):
    *earlier, (last, _) = pieces_of(damage(gzip.compress(b"\n" * 600 * KIB)), LIMIT)
    assert not any(progress.is_whole for progress, _ in earlier)
    assert isinstance(last.failure, InputError) and words in str(last.failure)


@pytest.mark.parametrize("excess", [0, 1])
def test_decompression_stops_at_the_limit(excess):
    progresses = [progress for progress, _ in pieces_of(zlib.compress(bytes(LIMIT + excess)), LIMIT)]
    assert max(each.request_bytes for each in progresses) <= LIMIT
    assert isinstance(progresses[-1].failure, LimitError) == bool(excess)
