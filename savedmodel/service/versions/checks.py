"""What a version must pass to go live, once its bytes are known to be intact. There is no I/O here."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from formats import Checkpoint, dtypes
from formats.errors import MismatchError, UnsupportedError, bulleted
from formats.interface import GRAPH_FILES, Digest
from formats.protos.schema import Message
from formats.protos.tensors import decode_shape
from restore import Tensors
from restore.interface import Request
from savedmodel.loading.parsed import ParsedModel
from savedmodel.service.settings import Requirement, Settings

_WRITE_SUMS = "find . -type f ! -name SHA256SUMS -exec sha256sum {} + > SHA256SUMS"


class VersionOutline(NamedTuple):
    """What the checks look at. It holds no weights, so it may outlive its version."""

    number: int = 0
    """Of its version."""

    tensors: Mapping[str, str] = {}
    """Each one's dtype and shape, if a requirement compares those."""

    non_finite: Mapping[str, tuple[int, int]] = {}
    """How many NaNs and infinities, for the tensors that have some."""

    signatures: Mapping[str, str] = {}
    """The dtype and shape of each input and output."""

    missing_ops: Mapping[str, tuple[str, ...]] = {}
    """By signature. One that lacks none can run."""

    @property
    def runnable(self) -> set[str]:
        return {name for name, ops in self.missing_ops.items() if not ops}

    def why_nothing_runs(self) -> UnsupportedError | None:
        """None if a signature runs, or if there are only weights."""
        if self.runnable or not self.missing_ops:
            return None
        ops = sorted({op for lacking in self.missing_ops.values() for op in lacking})
        return UnsupportedError(f"none of its signatures can run, for lack of: {', '.join(ops)}.")


def needs_counts(settings: Settings) -> bool:
    """Whether a load has to count the values that are not finite."""
    return not settings.allow_nan or Requirement.FINITE in settings.required


def check_checksums(
    checkpoint: Checkpoint, request: Request, digests: Mapping[str, Sequence[Digest]], settings: Settings
) -> list[str]:
    """What vouches for a version's bytes, and where nothing does. `digests` are of its graph and assets."""
    index = checkpoint.index
    infos = [checkpoint.tensors[index.names[row]] for row in request.rows.tolist()]
    tensors = [f"tensor {info.name!r}" for info in infos if info.nbytes and not info.checksummed]
    files = [name for name, found in digests.items() if not found]
    if (tensors or files) and Requirement.CHECKSUMS in settings.required:
        raise MismatchError(
            f"--require {Requirement.CHECKSUMS} refuses it. Run `{_WRITE_SUMS}` in the directory that it "
            f"was saved to, and publish that file with it. Nothing vouches for:"
            f"{bulleted([*map(repr, files), *tensors])}"
        )
    sources = [*checkpoint.vouched_by, *(each.source for found in digests.values() for each in found)]
    gaps = {
        "some tensors": tensors,
        "the graph": set(files).intersection(GRAPH_FILES),
        "assets": set(files).difference(GRAPH_FILES),
    }
    if sources and (tensors or files):
        sources.append(f"nothing for {' or '.join(what for what, names in gaps.items() if names)}")
    return list(dict.fromkeys(sources)) or ["nothing"]


def describe_tensors(tensors: Tensors) -> dict[str, str]:
    return {name: f"{dtypes.dtype_name(each.dtype)} {list(each.shape)}" for name, each in tensors.items()}


def describe_signatures(parsed: ParsedModel) -> dict[str, str]:
    described = {}
    for name in parsed.signatures:
        described[f"signature {name!r}"] = "a signature"
        if declared := parsed.meta_graph.signature_def.get(name):
            for side, infos in (("input", declared.inputs), ("output", declared.outputs)):
                described |= {f"{side} {key!r} of {name!r}": _describe(infos[key]) for key in sorted(infos)}
    return described


def _describe(info: Message) -> str:
    dtype = dtypes.from_number(info.dtype).name if info.dtype else "untyped"
    shape = decode_shape(info.tensor_shape)
    return f"{dtype} {'of any shape' if shape is None else list(shape)}"


def check_alone(new: VersionOutline, settings: Settings, *, is_step: bool) -> None:
    """Raises unless a version is fit to go live, whatever came before it."""
    # A run that has diverged soon prunes its last good step, so no predecessor can be relied on.
    if is_step and not settings.allow_nan and (counts := _new_nans(new, VersionOutline())):
        raise MismatchError(f"it is a step that has NaN (--allow-nan accepts that):{bulleted(counts)}")
    if settings.needs_signatures and not new.runnable:
        raise new.why_nothing_runs() or UnsupportedError("it has no signatures, so it could answer no call.")
    if Requirement.FINITE in settings.required and new.non_finite:
        counts = [
            f"{name!r}: {nans:,} NaN, {infs:,} infinite" for name, (nans, infs) in new.non_finite.items()
        ]
        raise MismatchError(f"--require {Requirement.FINITE} refuses these tensors:{bulleted(counts)}")


def needs_sameness(settings: Settings) -> bool:
    return not {Requirement.SAME_TENSORS, Requirement.SAME_SIGNATURES}.isdisjoint(settings.required)


def depends_on_predecessor(new: VersionOutline, settings: Settings, *, may_run: bool) -> bool:
    """Whether some predecessor would refuse it, apart from sameness. `may_run`: it may have a graph."""
    has_nan = any(nans for nans, _ in new.non_finite.values())
    runs_in_full = bool(new.runnable) and not any(new.missing_ops.values())
    return (has_nan and not settings.allow_nan) or (may_run and not runs_in_full)


def check_succession(new: VersionOutline, old: VersionOutline, settings: Settings) -> None:
    """Raises unless `new` may follow `old`."""
    _check_signatures_run(new, old)
    if not settings.allow_nan and (counts := _new_nans(new, old)):
        raise MismatchError(
            f"it has NaN where version {old.number} has none (--allow-nan accepts that):{bulleted(counts)}"
        )
    if Requirement.SAME_TENSORS in settings.required:
        _check_same(Requirement.SAME_TENSORS, new.tensors, old.tensors, "tensor {!r}", old.number)
    if Requirement.SAME_SIGNATURES in settings.required:
        _check_same(Requirement.SAME_SIGNATURES, new.signatures, old.signatures, "{}", old.number)


def _check_signatures_run(new: VersionOutline, old: VersionOutline) -> None:
    for name in sorted(old.runnable):
        if ops := new.missing_ops.get(name):
            raise UnsupportedError(
                f"signature {name!r} cannot run, for lack of: {', '.join(ops)}. "
                f"It runs in version {old.number}."
            )
    if old.runnable and not new.runnable:
        raise MismatchError(
            f"it has no signature that runs, so every call that version {old.number} answers would fail. "
            "Publish a SavedModel with signatures, or serve this under another model's name."
        )


def _new_nans(new: VersionOutline, old: VersionOutline) -> list[str]:
    return [
        f"{name!r}: {nans:,} NaN"
        for name, (nans, _) in new.non_finite.items()
        if nans and not old.non_finite.get(name, (0, 0))[0]
    ]


def _check_same(
    requirement: Requirement, new: Mapping[str, str], old: Mapping[str, str], title: str, old_number: int
) -> None:
    differences = [f"{title.format(name)} is missing" for name in old if name not in new]
    differences += [f"{title.format(name)} is new" for name in new if name not in old]
    differences += [
        f"{title.format(name)} is {kind}, and was {old[name]}"
        for name, kind in new.items()
        if old.get(name, kind) != kind
    ]
    if differences:
        problem = f"--require {requirement} refuses its differences from version {old_number}"
        raise MismatchError(f"{problem}:{bulleted(differences)}")
