"""Recognises what people find in a model's place."""

import re

from formats.errors import CheckpointError, CorruptCheckpointError, UnsupportedError
from formats.storage import File, read_bytes

HEAD_BYTES = 1024
PICKLE = (
    "it is a pickle that torch.save did not write, and loading it would run its code. "
    "Convert it to safetensors with the tool that wrote it."
)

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
    (rb"\x1f\x8b\x08", UnsupportedError, "it is a gzip archive. Unpack it first."),
]


def read_head(file: File) -> bytes:
    return read_bytes(file, 0, min(file.size, HEAD_BYTES))


def explain_impostor(path: str, head: bytes) -> CheckpointError | None:
    """The error for a file that starts with `head`, if it is a known stand-in for weights."""
    for pattern, kind, message in _IMPOSTORS:
        if re.match(pattern, head):
            return kind(message, path=path)
    return None
