"""Ops that decode or encode binary data: raw numbers, base64, compressed bytes and serialized tensors."""

import base64
import gzip
import math
import zlib

import numpy as np
from google.protobuf.message import DecodeError

from formats.dtypes import OBJECT, DType, dtype_name
from formats.errors import CorruptCheckpointError, LimitError, UnsupportedError
from formats.interface import gunzip_at_most
from formats.limits import MAX_DECODED_BYTES
from formats.protos.tensors import TensorProto, decode_tensor, encode_tensor
from savedmodel.ops.common import Value, choose, for_each
from savedmodel.ops.op import Kernel, plain, row


def _decode_raw(*, out_type: DType, little_endian: bool = True) -> Kernel:
    def run(x: Value) -> Value:
        texts = x.ravel().tolist()
        sizes = set(map(len, texts)) or {0}
        if len(sizes) > 1 or max(sizes) % out_type.itemsize:
            raise ValueError(f"strings of {sorted(sizes)[:5]} bytes are not equal runs of {out_type}")
        values = np.frombuffer(b"".join(texts), out_type).reshape(*x.shape, max(sizes) // out_type.itemsize)
        return values if little_endian else values.byteswap()

    return run


def _encode_base64(*, pad: bool = False) -> Kernel:
    return for_each(lambda data: base64.urlsafe_b64encode(data).rstrip(b"" if pad else b"="))


def _decode_base64(text: bytes) -> bytes:
    return base64.b64decode(text + b"=" * (-len(text) % 4), b"-_", validate=True)


def _decode_padded_raw(*, out_type: DType, little_endian: bool = True) -> Kernel:
    decode = _decode_raw(out_type=out_type, little_endian=little_endian)

    def run(x: Value, length: Value) -> Value:
        size = int(length)
        if size < 1 or size % out_type.itemsize:
            raise ValueError(f"{size} bytes are not a run of {out_type}")
        padded = for_each(lambda data: data[:size].ljust(size, b"\0"))(x)
        return decode(padded).reshape(*x.shape, size // out_type.itemsize)

    return run


def _check_decoded_size(size: int) -> None:
    if size > MAX_DECODED_BYTES:
        raise LimitError(f"an input decodes to more than the limit of {MAX_DECODED_BYTES:,} bytes.")


def _inflate(data: bytes, most: int) -> bytes:
    stream = zlib.decompressobj()
    result = stream.decompress(data, most)
    if len(result) < most and not stream.eof:
        raise EOFError("it is cut short")
    return result


def _decompress(*, compression_type: bytes = b"") -> Kernel:
    expand = choose(
        "compression_type", compression_type, {b"": None, b"GZIP": gunzip_at_most, b"ZLIB": _inflate}
    )
    if expand is None:
        return lambda x: x

    def run(x: Value) -> Value:
        results, total = [], 0
        for data in x.ravel().tolist():
            try:
                results.append(expand(data, MAX_DECODED_BYTES + 1 - total))
            except (zlib.error, gzip.BadGzipFile, EOFError) as error:
                raise ValueError(f"the input is not {compression_type.decode()} data: {error}") from None
            total += len(results[-1])
            _check_decoded_size(total)
        return np.array(results, OBJECT).reshape(x.shape)

    return run


def _parse_tensor(*, out_type: DType) -> Kernel:
    def run(serialized: Value) -> Value:
        try:
            proto = TensorProto.FromString(serialized.item())
            if not proto.tensor_content:  # one listed value may fill any shape
                _check_decoded_size(
                    math.prod(each.size for each in proto.tensor_shape.dim) * out_type.itemsize
                )
            tensor = decode_tensor(proto)
        except (DecodeError, CorruptCheckpointError, UnsupportedError):
            raise ValueError("the input is not a serialized tensor") from None
        if tensor.dtype != out_type:
            raise ValueError(f"the tensor holds {dtype_name(tensor.dtype)}, not {dtype_name(out_type)}")
        return tensor

    return run


def _serialize_tensor(x: Value) -> Value:
    return np.array(encode_tensor(np.asarray(x)).SerializeToString(), OBJECT)


OPS = {
    "DecodeBase64": plain(for_each(_decode_base64), ignores=""),
    "DecodeCompressed": row(_decompress, ignores=""),
    "DecodePaddedRaw": row(_decode_padded_raw, ignores=""),
    "DecodeRaw": row(_decode_raw, ignores=""),
    "EncodeBase64": row(_encode_base64, ignores=""),
    "ParseTensor": row(_parse_tensor, ignores=""),
    "SerializeTensor": plain(_serialize_tensor, "serialized"),
}
