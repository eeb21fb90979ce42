"""All that the layer above may use, besides the package's public names.

    Future     a result, with `when_all`, `as_completed` and `derive`; `off_loop` for blocking work
    STORE      `snapshot`, `transaction` and `install` over `Cell`s
    match      `open_catalogue`, `match` of `Leaf`s under a `Policy`, and `plan`, which gives a `Restore`
    Restore    a request's reads, to start, pause and cancel

The rest are the types that those take and give, and each framework's tensors. None of it is a promise to
other programs.
"""

from restore.engine.destinations import Targets
from restore.engine.headroom import available_bytes
from restore.engine.memory import allocate
from restore.engine.native import describe_runner
from restore.engine.restore import Restore, verify
from restore.errors import detached, mixed_saves_hint, no_value, reraisable
from restore.frameworks.exiting import framework_call
from restore.frameworks.jax_arrays import JaxForm, JaxSpec, copy_from_jax, is_jax
from restore.frameworks.placement import Framework, converter
from restore.frameworks.pytorch import TorchDevices, find_device, memory_identity, to_torch
from restore.frameworks.shards import Shard, Sharded, is_dtensor, is_sharded, local_boxes, shards_of
from restore.frameworks.staging import Staged
from restore.matching.catalogue import Catalogue, Source, open_catalogue
from restore.matching.composing import (
    Computed,
    Concatenate,
    Cut,
    Expression,
    Stack,
    Transpose,
    describe,
    names_in,
)
from restore.matching.match import Leaf, Match, match, stored_spellings
from restore.matching.planning import plan, plan_request
from restore.matching.policy import Policy
from restore.matching.reuse import Provenance, find_reuse, provenances
from restore.matching.streaming import BatchReader, TensorStream
from restore.request.items import Item, Request, from_items
from restore.request.options import Options, RestoreOptions
from restore.request.renaming import Rename, collisions, rename_all, unused_key, unwrapped
from restore.request.report import Report
from restore.request.selection import Selection
from restore.request.slice_specs import parse_shape_and_slice
from restore.runtime.combinators import as_completed, derive, in_background, off_loop, when_all
from restore.runtime.future import Future, Spec
from restore.runtime.lending import Borrower, Lender, Remappable
from restore.runtime.promise import Interest
from restore.runtime.tensors import Progress
from restore.runtime.threads import holds_lock, start_thread, uninterrupted
from restore.runtime.trace import Trace
from restore.variables.cells import Cell
from restore.variables.live import live_arrays
from restore.variables.patches import Patch
from restore.variables.registry import Claim, claim
from restore.variables.store import STORE, IfExists, Snapshot, check_if_exists
from restore.variables.updates import assign_add, checked_copy

__all__ = [
    "STORE",
    "BatchReader",
    "Borrower",
    "Catalogue",
    "Cell",
    "Claim",
    "Computed",
    "Concatenate",
    "Cut",
    "Expression",
    "Framework",
    "Future",
    "IfExists",
    "Interest",
    "Item",
    "JaxForm",
    "JaxSpec",
    "Leaf",
    "Lender",
    "Match",
    "Options",
    "Patch",
    "Policy",
    "Progress",
    "Provenance",
    "Remappable",
    "Rename",
    "Report",
    "Request",
    "Restore",
    "RestoreOptions",
    "Selection",
    "Shard",
    "Sharded",
    "Snapshot",
    "Source",
    "Spec",
    "Stack",
    "Staged",
    "Targets",
    "TensorStream",
    "TorchDevices",
    "Trace",
    "Transpose",
    "allocate",
    "as_completed",
    "assign_add",
    "available_bytes",
    "check_if_exists",
    "checked_copy",
    "claim",
    "collisions",
    "converter",
    "copy_from_jax",
    "derive",
    "describe",
    "describe_runner",
    "detached",
    "find_device",
    "find_reuse",
    "framework_call",
    "from_items",
    "holds_lock",
    "in_background",
    "is_dtensor",
    "is_jax",
    "is_sharded",
    "live_arrays",
    "local_boxes",
    "match",
    "memory_identity",
    "mixed_saves_hint",
    "names_in",
    "no_value",
    "off_loop",
    "open_catalogue",
    "parse_shape_and_slice",
    "plan",
    "plan_request",
    "provenances",
    "rename_all",
    "reraisable",
    "shards_of",
    "start_thread",
    "stored_spellings",
    "to_torch",
    "uninterrupted",
    "unused_key",
    "unwrapped",
    "verify",
    "when_all",
]
