"""Recognises what people find in a model's place."""

import re

from formats.errors import CheckpointError, CorruptCheckpointError, UnsupportedError
from formats.storage import File, read_bytes

HEAD_BYTES = 1024
PICKLE = (
    "it is a pickle that torch.save did not write, and loading it would run its code. "
    "Convert it to safetensors with the tool that wrote it."
)
_ORBAX_PART = "it is a part of an Orbax checkpoint. Give the directory that has the file _METADATA."
_FLAX = (
    "it is probably a Flax msgpack file, which is not read. Load it with flax.serialization.msgpack_restore, "
    "and save the tree with savedmodel.CheckpointManager."
)

_ARCHIVES = [
    (rb"\x1f\x8b\x08", "a gzip", "`tar -xf` or `gunzip`"),
    (rb"BZh[1-9]1AY&SY", "a bzip2", "`tar -xf` or `bunzip2`"),
    (rb"\xfd7zXZ\0", "an xz", "`tar -xf` or `unxz`"),
    (rb"\x28\xb5\x2f\xfd", "a zstd", "`tar -xf` or `unzstd`"),
    (rb"7z\xbc\xaf\x27\x1c", "a 7-Zip", "`7z x`"),
    (rb"Rar!\x1a\x07", "a RAR", "`unrar x`"),
    (rb"(?s).{257}ustar(\x0000|  \0)", "a tar", "`tar -xf`"),
]
_IMPOSTORS: list[tuple[bytes, type[CheckpointError], str]] = [
    (rb"\Z", CorruptCheckpointError, "the file is empty. Its download or copy failed: fetch it again."),
    (
        rb"version https://git-lfs",
        CorruptCheckpointError,
        "it is a Git LFS pointer, not the file itself. Run `git lfs pull`.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
        CorruptCheckpointError,
        "it is an HTML or XML page, probably an error from a download. Check the address and your access.",
    ),
    (rb"\x80[\x02-\x05][\x8a\x95c}\](]", UnsupportedError, PICKLE),
    (rb"\x0c\xdb(\x3a\x2a|\x20\xde)", UnsupportedError, _ORBAX_PART),
    *(
        (magic, UnsupportedError, f"it is {name} archive. Unpack it first, with {command}.")
        for magic, name, command in _ARCHIVES
    ),
]


def read_head(file: File) -> bytes:
    return read_bytes(file, 0, min(file.size, HEAD_BYTES))


def explain_impostor(path: str, head: bytes) -> CheckpointError | None:
    """The error for a file that starts with `head`, if it is a known stand-in for weights."""
    for pattern, kind, message in _IMPOSTORS:
        if re.match(pattern, head):
            return kind(message, path=path)
    return UnsupportedError(_FLAX, path=path) if path.endswith(".msgpack") else None
