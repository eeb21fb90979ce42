"""What the layer above may use, besides the public names, `restore.errors` and `restore.frameworks`.

    Future     a result, with `when_all`, `as_completed` and `derive`; `off_loop` for blocking work
    STORE      `snapshot`, `transaction` and `install` over `Cell`s
    match      `open_catalogue`, `match` of `Leaf`s under a `Policy`, and `plan`, which gives a `Restore`
    Restore    a request's reads, to start, pause and cancel

The rest are the types that those take and give. None of it is a promise to other programs.
"""

from restore.engine.destinations import Targets
from restore.engine.headroom import available_bytes
from restore.engine.memory import Allotment, allocate
from restore.engine.native import describe_runner
from restore.engine.restore import Restore, verify
from restore.matching import composing, configs, reuse, streaming
from restore.matching.catalogue import Catalogue, Source, open_catalogue
from restore.matching.match import Leaf, Match, match, stored_spellings
from restore.matching.planning import plan, plan_request
from restore.matching.policy import Policy
from restore.request import renaming
from restore.request.items import Item, Request, from_items
from restore.request.options import Options, RestoreOptions
from restore.request.renaming import Rename
from restore.request.report import Report
from restore.request.selection import Selection
from restore.request.slice_specs import parse_shape_and_slice
from restore.runtime import lending
from restore.runtime.combinators import as_completed, derive, in_background, off_loop, when_all
from restore.runtime.future import Future, Spec
from restore.runtime.promise import Interest
from restore.runtime.tensors import Progress
from restore.runtime.threads import holds_lock, start_thread, uninterrupted
from restore.runtime.trace import Trace
from restore.variables import updates
from restore.variables.cells import Cell
from restore.variables.live import live_arrays
from restore.variables.patches import Patch
from restore.variables.registry import Claim, claim
from restore.variables.store import STORE, IfExists, Snapshot, check_if_exists

__all__ = [
    "STORE",
    "Allotment",
    "Catalogue",
    "Cell",
    "Claim",
    "Future",
    "IfExists",
    "Interest",
    "Item",
    "Leaf",
    "Match",
    "Options",
    "Patch",
    "Policy",
    "Progress",
    "Rename",
    "Report",
    "Request",
    "Restore",
    "RestoreOptions",
    "Selection",
    "Snapshot",
    "Source",
    "Spec",
    "Targets",
    "Trace",
    "allocate",
    "as_completed",
    "available_bytes",
    "check_if_exists",
    "claim",
    "composing",
    "configs",
    "derive",
    "describe_runner",
    "from_items",
    "holds_lock",
    "in_background",
    "lending",
    "live_arrays",
    "match",
    "off_loop",
    "open_catalogue",
    "parse_shape_and_slice",
    "plan",
    "plan_request",
    "renaming",
    "reuse",
    "start_thread",
    "stored_spellings",
    "streaming",
    "uninterrupted",
    "updates",
    "verify",
    "when_all",
]
