"""The stated limits. Input past one is refused with `LimitError`; docs/errors.md lists them."""

MAX_TENSORS = 10_000_000
MAX_RANK = 32
MAX_INDEX_BYTES = 1 << 30
MAX_STATE_BYTES = 16 << 20
MAX_GRAPH_BYTES = 2 << 30
MAX_NESTING = 200
MAX_PICKLE_BYTES = 256 << 20
MAX_PICKLE_OPCODES = 20_000_000
MAX_IMAGE_PIXELS = 1 << 27
MAX_DECODED_BYTES = 1 << 29
