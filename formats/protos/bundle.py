"""The messages of a bundle's index and of the `checkpoint` state file."""

from formats.protos import tensors  # noqa: F401 (defines the messages that these refer to)
from formats.protos.schema import define

_classes = define(
    "bundle",
    {
        "BundleHeaderProto": [
            ("num_shards", 1, "int32"),
            ("endianness", 2, "int32"),
            ("version", 3, "VersionDef"),
            ("block_checksums", 7001, "bytes"),  # our own
        ],
        "BundleEntryProto": [
            ("dtype", 1, "int32"),
            ("shape", 2, "bytes"),  # left encoded, so that equal shapes are decoded once
            ("shard_id", 3, "int32"),
            ("offset", 4, "int64"),
            ("size", 5, "int64"),
            ("crc32c", 6, "fixed32"),
            ("slices", 7, "TensorSliceProto[]"),
        ],
        "CheckpointState": [
            ("model_checkpoint_path", 1, "bytes"),
            ("all_model_checkpoint_paths", 2, "bytes[]"),
            ("all_model_checkpoint_timestamps", 3, "double[]"),
            ("last_preserved_timestamp", 4, "double"),
        ],
    },
)
BundleHeaderProto = _classes["BundleHeaderProto"]
BundleEntryProto = _classes["BundleEntryProto"]
CheckpointState = _classes["CheckpointState"]
