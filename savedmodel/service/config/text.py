"""From a config file to its message."""

import io

from google.protobuf import text_format

from formats import storage
from formats.errors import MismatchError
from formats.protos.schema import Message

MAX_CONFIG_BYTES = 4 << 20


class ConfigError(MismatchError):
    """A config is malformed, or asks for what cannot be done."""


def read_config(path: str) -> bytes:
    return storage.read_file(path, MAX_CONFIG_BYTES)


def parse_config(data: bytes, kind: Message, *, is_secret: bool = False) -> Message:
    """The parser's errors quote the line at fault, so for a secret only its number is given."""
    try:
        return text_format.Parse(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read(), kind())
    except UnicodeDecodeError as error:
        raise ConfigError(f"it is not UTF-8 text, at byte {error.start:,}. Save it as UTF-8.") from None
    except text_format.ParseError as error:
        cause = f"see line {error.GetLine()}" if is_secret else str(error)[:500]
        raise ConfigError(f"it is not a {kind.DESCRIPTOR.name} in protobuf's text format: {cause}") from None
