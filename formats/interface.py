"""What `savedmodel` may use of the codecs, discovery, layouts, steps and writing, besides the public names.

The storage seam, the protos and the modules below them, such as `dtypes` and `errors`, are imported directly.
None of it is a promise to other programs.
"""

from formats.codecs import huggingface
from formats.codecs.bundle.names import INDEX_SUFFIX, OBJECT_GRAPH_KEY, decode_name, encode_name
from formats.codecs.delta.bases import Chain
from formats.codecs.delta.manifest import DELTA_SUFFIX
from formats.codecs.delta.reader import DeltaIndex, as_version, bases_of
from formats.codecs.huggingface import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, MOST_COMPANION_BYTES
from formats.codecs.inflating import gunzip_at_most, inflated_pieces
from formats.codecs.output import Output
from formats.codecs.safetensors.checksums import CHECKSUMS_KEY
from formats.codecs.safetensors.header import SAFETENSORS_TYPES
from formats.codecs.table import WRITERS
from formats.codecs.writer import Attributes, Feed, Reading
from formats.codecs.wrong_files import HEAD_BYTES, explain_impostor
from formats.discovery import hub_cache
from formats.discovery.locate import GRAPH_FILES, VARIABLES_PREFIX
from formats.discovery.names import is_numbered_shard
from formats.discovery.state_file import STATE_FILE, STEP_NAME, step_number
from formats.layout import boxes, vouching
from formats.layout.boxes import Box, as_slices, box_at, box_shape
from formats.layout.buffers import ALIGNMENT
from formats.layout.index import NO_FILE, OPAQUE_TYPES, Index
from formats.layout.scales import find_scales, scales_in
from formats.opening import SelfOpening, open_alone, retry_if_replaced
from formats.steps.directory import DAMAGE, Step, StepDirectory, check_metrics, check_step
from formats.storage import download_process, downloads, hub
from formats.storage.cache import whole_copy
from formats.storage.hub import HubUnreachableError
from formats.storage.locks import writer_lock
from formats.storage.sums import Digest, Digests
from formats.storage.threads import map_concurrently
from formats.subtrees import BATCH_STATISTICS, is_bookkeeping, read_object_graph, select_subtree, subtree_keys
from formats.writing import (
    SHARDED_FORMATS,
    as_base,
    as_saved,
    choose_format,
    describe,
    format_by_suffix,
    parts,
    write_saved_model,
    write_stream,
)

__all__ = [
    "ADAPTER_CONFIG",
    "ADAPTER_WEIGHTS",
    "ALIGNMENT",
    "BATCH_STATISTICS",
    "CHECKSUMS_KEY",
    "CONFIG",
    "DAMAGE",
    "DELTA_SUFFIX",
    "GRAPH_FILES",
    "HEAD_BYTES",
    "INDEX_SUFFIX",
    "MOST_COMPANION_BYTES",
    "NO_FILE",
    "OBJECT_GRAPH_KEY",
    "OPAQUE_TYPES",
    "SAFETENSORS_TYPES",
    "SHARDED_FORMATS",
    "STATE_FILE",
    "STEP_NAME",
    "VARIABLES_PREFIX",
    "WRITERS",
    "Attributes",
    "Box",
    "Chain",
    "DeltaIndex",
    "Digest",
    "Digests",
    "Feed",
    "HubUnreachableError",
    "Index",
    "Output",
    "Reading",
    "SelfOpening",
    "Step",
    "StepDirectory",
    "as_base",
    "as_saved",
    "as_slices",
    "as_version",
    "bases_of",
    "box_at",
    "box_shape",
    "boxes",
    "check_metrics",
    "check_step",
    "choose_format",
    "decode_name",
    "describe",
    "download_process",
    "downloads",
    "encode_name",
    "explain_impostor",
    "find_scales",
    "format_by_suffix",
    "gunzip_at_most",
    "hub",
    "hub_cache",
    "huggingface",
    "inflated_pieces",
    "is_bookkeeping",
    "is_numbered_shard",
    "map_concurrently",
    "open_alone",
    "parts",
    "read_object_graph",
    "retry_if_replaced",
    "scales_in",
    "select_subtree",
    "step_number",
    "subtree_keys",
    "vouching",
    "whole_copy",
    "write_saved_model",
    "write_stream",
    "writer_lock",
]
