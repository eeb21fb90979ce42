"""Inputs for the ops on patterns, Unicode, hashes and serialized records."""

import gzip
import itertools
import zlib

import numpy as np

from formats.protos.example import SequenceExample
from formats.protos.tensors import encode_tensor
from tests.savedmodel.ops.cases import BOTH, F32, F64, I32, I64, STRING, example, grid
from tests.savedmodel.ops.harness import case, failing, sample

MESSY = [b"", b"abbc", "Héllo, wörld! 42".encode(), b"a\n<b>c</b>", b"x\xff\xc3y", "日本語 a😀".encode()]


def patterns():
    expressions = [b"", b"b*", b"^", b"$", rb"\b", b".", b"[^a-]+", b"(a+)+b", b"<[^>]*>", rb"\pL+", b"a|ab"]
    expressions += [rb"(?i)(h)(x)?", b"[[:punct:]]", rb"(?s).*?", rb"\p{Han}", rb"\x{e9}", b"[]a]", b"a{2}"]
    expressions += [rb"[a-h\s]", b"[^a]", "[aé]".encode(), rb"\pP", rb"\W", rb"[^\p{Lu}\d]"]
    expressions += [rb"[\s-_]", rb"[^\s-a]+", "[^é]+".encode(), "[b-😀]+".encode()]
    malformed = [b"\xed\xa0\xbd\xed\xb8\x80", b"a\xe0\x80\x80\xf4\x90\x80\x80\xc0\x80"]
    for pattern in expressions:
        yield from (
            case("StaticRegexFullMatch", MESSY, pattern=pattern),
            case("RegexFullMatch", MESSY, pattern),
        )
        for rewrite, everywhere in itertools.product((b"", b"-", rb"<\0\\>", rb"\2\1", rb"a\nb"), BOTH):
            yield case(
                "StaticRegexReplace", MESSY, pattern=pattern, rewrite=rewrite, replace_global=everywhere
            )
        yield case("RegexReplace", MESSY, pattern, b"_")
        yield case("StaticRegexReplace", [bytes(range(128)), *malformed], pattern=pattern, rewrite=b"")
    for pattern in (b"(", b"[z-a]", rb"(a)\1", b"(?=a)"):
        yield from (failing("RegexFullMatch", MESSY, pattern), failing("RegexReplace", MESSY, pattern, b""))


def unicode():
    for encoding in (b"UTF-8", b"UTF-16-BE"):  # one character in each string
        yield case("UnicodeEncode", [0, 127, 128, 0x1F600, -1], np.arange(6), output_encoding=encoding)
    valid = "a\x01é€😀\ufffd\uffff"
    encoded = {
        b"UTF-8": [*MESSY, valid.encode(), b"\xe2\x82", b"\xed\xa0\x80a", b"\xf4\x90\x80\x80", b"\xc0\x80"],
        b"UTF-16-BE": [valid.encode("utf-16-be"), b"\xd8\x00\x00a", b"\x00a\x00", b""],
        b"utf-16le": [valid.encode("utf-16-le"), b"\x00\xdca\x00"],
        b"UTF-32-BE": [valid.encode("utf-32-be"), b"\x00\x11\x00\x00", b"\x00\x00"],
        b"ISO-8859-1": MESSY,
        b"US-ASCII": MESSY,
    }
    for (encoding, texts), options in itertools.product(
        encoded.items(), grid(errors=(b"replace", b"ignore"), replace_control_characters=BOTH)
    ):
        yield case("UnicodeDecodeWithOffsets", texts, input_encoding=encoding, **options)
        yield case("UnicodeTranscode", texts, input_encoding=encoding, output_encoding=b"UTF-8", **options)
    utf8 = {"input_encoding": b"UTF-8"}
    yield case("UnicodeDecode", [MESSY[:2], MESSY[4:]], replacement_char=63, Tsplits=I32, **utf8)
    yield from (
        case("UnicodeDecode", x, errors=b"strict", **utf8) for x in (valid, sample(0, dtype="string"))
    )
    yield failing("UnicodeDecode", MESSY, errors=b"strict", **utf8)
    controls = {"errors": b"strict", "replace_control_characters": True, **utf8}
    yield case("UnicodeDecode", [b"a\n"], **controls)
    yield failing("UnicodeTranscode", [b"a\n"], output_encoding=b"UTF-8", **controls)
    points, splits = [97, 0x1F600, 0xD800, -1, 0x110000, 0xFFFF, 0xFDD0, 233], np.int64([0, 2, 2, 8])
    for encoding in (b"UTF-8", b"UTF-16-BE", b"UTF-32-BE"):
        yield case("UnicodeTranscode", valid, output_encoding=encoding, **utf8)
        for errors in (b"replace", b"ignore"):
            yield case("UnicodeEncode", points, splits, output_encoding=encoding, errors=errors)
    yield failing("UnicodeEncode", points, splits, output_encoding=b"UTF-8", errors=b"strict")
    yield failing("UnicodeEncode", points[:2], splits, output_encoding=b"UTF-8")
    yield case("UnicodeScript", [[*map(ord, "a1 ЖΩ中あア한ก\u0301אبक😀"), -1, 0xD800, 0x378, 0x110000]])


def hashes():
    noise = np.random.default_rng(0).bytes(300)
    texts, most = [noise[:size] for size in (*range(40), 255, 256, 300)], 2**62 - 57
    yield from (case(op, texts, num_buckets=most) for op in ("StringToHashBucket", "StringToHashBucketFast"))
    yield from (
        case("StringToHashBucketStrong", texts, num_buckets=most, key=key)
        for key in ((1, 2), (-5, 2**63 - 1))
    )
    for x in (texts, sample(3, 2, dtype="string"), sample(3, 2, 2), sample(4, dtype=I64)):
        yield case("Fingerprint", x, "farmhash64")
    yield failing("Fingerprint", texts, "md5")
    yield case("UnsortedSegmentJoin", sample(3, 2, dtype="string"), [2, 0, 2], 4, separator=b"-")
    yield from (
        case("UnsortedSegmentJoin", [["a", "b"]], [[0, 0]], 1),
        failing("UnsortedSegmentJoin", ["a"], [1], 1),
    )


def records():
    for little in BOTH:
        yield case("DecodePaddedRaw", ["abcdefghij", "1", ""], 8, out_type=I32, little_endian=little)
    yield failing("DecodePaddedRaw", ["abcd"], 3, out_type=I32)
    for kind, compress in ((b"", bytes), (b"ZLIB", zlib.compress), (b"GZIP", gzip.compress)):
        yield case("DecodeCompressed", list(map(compress, MESSY)), compression_type=kind)
    yield case("DecodeCompressed", gzip.compress(b"a") + gzip.compress(b"b"), compression_type=b"GZIP")
    yield failing("DecodeCompressed", b"not gzip at all", compression_type=b"GZIP")
    for x in (sample(2, 3), sample(2, dtype="string"), sample(dtype=I64)):
        yield from (
            case("SerializeTensor", x),
            case("ParseTensor", encode_tensor(x).SerializeToString(), out_type=x.dtype),
        )
    yield from (
        failing("ParseTensor", x, out_type=F64)
        for x in (b"\n\x7f", encode_tensor(sample(2)).SerializeToString())
    )
    yield case("DecodeJSONExample", ['{"features": {"feature": {"x": {"bytesList": {"value": ["YWI="]}}}}}'])
    yield failing("DecodeJSONExample", "{")
    defaults = (np.float32([9]), np.int64([]), ["none"])
    yield case("DecodeCSV", ["1.5,2,a b", ',-3,"x,""y"""', 'NA," 4",'], defaults, na_value=b"NA")
    yield case("DecodeCSV", '1;2;"a', defaults, field_delim=b";", use_quote_delim=False)
    yield case("DecodeCSV", [["x,1,y,2,z,w"]], defaults, select_cols=(1, 3, 4))
    for bad in ("1,2", "1,2,3,4", "1,,a", "x,2,a", '1,2,a"b', '1,2,"a', '1,2,"a"b', "1,2,a\nb", ""):
        yield failing("DecodeCSV", [bad], defaults)
    keys = {"sparse_keys": (b"s",), "num_sparse": 1, "sparse_types": (STRING,), "dense_keys": (b"x",)}
    yield case(
        "ParseSingleExample",
        example(x=[1.0], s=[b"a"]),
        (sample(0),),
        Tdense=(F32,),
        dense_shapes=((),),
        **keys,
    )


def sequence_example(context, **lists):
    message = SequenceExample.FromString(context)  # an Example's features are field 1, as a context is
    for name, steps in lists.items():
        features = message.feature_lists.feature_list[name].feature
        for values in steps:
            features.append(SequenceExample.FromString(example(step=values)).context.feature["step"])
    return message.SerializeToString()


def sequences():
    batch = [
        sequence_example(
            example(n=[1], s=[b"a", b"b"]), x=[[1.0, 2.0], [3.0, 4.0]], w=[[b"c"], [], [b"d", b"e"]]
        ),
        sequence_example(example(), x=[[5.0, 6.0]], t=[[b"f"]], i=[[1, 2], [3]]),
        sequence_example(example(n=[2], r=[1.5]), x=[], w=[[b"g"]]),
    ]
    bad = [sequence_example(example(), **lists) for lists in ({}, {"x": [[1.0]]}, {"x": [[1, 2]]})]
    none, default = np.array([], object), (np.int64(-1),)
    specs = {
        "Tcontext_dense": (I64,),
        "context_sparse_types": (STRING,),
        "context_dense_shapes": ((),),
        "feature_list_dense_types": (F32, STRING),
        "feature_list_sparse_types": (STRING,),
        "feature_list_dense_shapes": ((2,), ()),
    }
    counts = {"Ncontext_sparse": 1, "Nfeature_list_sparse": 1, "Nfeature_list_dense": 2}
    ragged = {
        "context_ragged_value_types": (F32,),
        "context_ragged_split_types": (I32,),
        "feature_list_ragged_value_types": (I64,),
        "feature_list_ragged_split_types": (I64,),
    }
    inputs = ["s"], ["n"], ["r"], ["w"], ["x", "t"], ["i"], [False, True], default
    for make, x in [*((case, x) for x in (batch, none)), *((failing, [x]) for x in [*bad, b"\n\x7f"])]:
        yield make("ParseSequenceExampleV2", x, none, *inputs, **specs, **counts, **ragged)
    keys = {
        "feature_list_dense_missing_assumed_empty": (b"t",),
        "context_sparse_keys": (b"s",),
        "context_dense_keys": (b"n",),
        "feature_list_sparse_keys": (b"w",),
        "feature_list_dense_keys": (b"x", b"t"),
    }
    yield case("ParseSequenceExample", batch, none, default, Ncontext_dense=1, **keys, **specs, **counts)
    for x in batch:
        yield case(
            "ParseSingleSequenceExample", x, ["t"], ("s",), ("n",), ("w",), ("x", "t"), default, "", **specs
        )


FAMILIES = (patterns, unicode, hashes, records, sequences)
