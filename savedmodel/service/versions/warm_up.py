"""The requests that a version brings with it, and must answer before it goes live."""

import struct
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from formats import checksums
from formats.errors import CheckpointError, CorruptCheckpointError, LimitError, UnsupportedError, located
from restore.interface import off_loop
from savedmodel.errors import ExecutionError
from savedmodel.protocol.messages import PredictionLog
from savedmodel.service.inference.codec import Codec
from savedmodel.service.inference.grpc_codec import GrpcCodec
from savedmodel.service.inference.image import ModelImage
from savedmodel.service.inference.pool import WorkerPool
from savedmodel.service.inference.rest import RestCodec
from savedmodel.service.logs import log
from savedmodel.service.settings import DEFAULT_TIMEOUT, Settings

_BODY_FILE = "assets.extra/warmup.json"
_RECORDS_FILE = "assets.extra/tf_serving_warmup_requests"
_MOST_RECORDS = 1000
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


async def run(pool: WorkerPool, image: ModelImage, version: int, settings: Settings) -> None:
    """Raises unless every request succeeds. What they write to variables is discarded."""
    files, path = image.parsed.files, image.parsed.path
    timeout = max(settings.timeout, DEFAULT_TIMEOUT)  # a first call may be slower than any later one

    async def call(what: str, codec: Codec, body: bytes) -> None:
        try:
            await pool.warm_up(image, codec, body, timeout=timeout)
        except (CheckpointError, TimeoutError) as error:
            raise ExecutionError(f"the warm-up in {what} failed: {error}", path=path) from None

    if _BODY_FILE in files:
        await call(_BODY_FILE, RestCodec("predict"), files[_BODY_FILE])
    if _RECORDS_FILE in files and settings.warmup_iterations:
        with located(f"{path}/{_RECORDS_FILE}"):
            calls = await off_loop(lambda: read_calls(files[_RECORDS_FILE]))
        for position, (method, body) in enumerate(calls, 1):
            for _ in range(settings.warmup_iterations):
                codec = GrpcCodec(method, image.model, version)
                await call(f"{_RECORDS_FILE}, record {position},", codec, body)
    elif _RECORDS_FILE in files:
        notice = "%s: %s is not used without model-server's --enable_model_warmup. A :predict body in %s is."
        log.warning(notice, path, _RECORDS_FILE, _BODY_FILE)


def read_calls(data: bytes) -> list[tuple[str, bytes]]:
    """The method and the request of each PredictionLog in a TFRecord file."""
    calls = []
    for position, record in enumerate(_records(data), 1):
        if position > _MOST_RECORDS:
            raise LimitError(f"there are more than {_MOST_RECORDS:,} warm-up records, which is the limit.")
        try:
            logged = PredictionLog.FromString(record)
        except DecodeError:
            raise CorruptCheckpointError(f"warm-up record {position} is not a PredictionLog.") from None
        if (kind := logged.WhichOneof("kind")) is None:
            raise UnsupportedError(
                f"warm-up record {position} is not a log of Predict, Classify, Regress or MultiInference."
            )
        calls.append((kind.removesuffix("_log"), getattr(logged, kind).request))
    return calls


def _records(data: bytes) -> Iterator[bytes]:
    """A record is its length and then its bytes, each followed by a masked CRC-32C."""
    offset = 0

    def take(count: int) -> bytes:
        nonlocal offset
        end = offset + count
        part, stored = data[offset:end], data[end : end + _CHECKSUM.size]
        if stored != _CHECKSUM.pack(checksums.mask(checksums.CRC32C.update(part, 0))):
            raise CorruptCheckpointError(
                f"the warm-up records are damaged at byte {offset:,}, or are no uncompressed TFRecord file."
            )
        offset = end + _CHECKSUM.size
        return part

    while offset < len(data):
        yield take(*_LENGTH.unpack(take(_LENGTH.size)))
