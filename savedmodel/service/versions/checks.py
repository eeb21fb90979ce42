"""What a version must pass to go live, once its bytes are known to be intact. There is no I/O here."""

from collections.abc import Mapping
from typing import NamedTuple

from formats import dtypes
from formats.errors import MismatchError, UnsupportedError, bulleted
from formats.protos.schema import Message
from formats.protos.tensors import decode_shape
from restore import Tensors
from savedmodel.loading.parsed import ParsedModel
from savedmodel.service.settings import Requirement, Settings


class Contents(NamedTuple):
    """What the checks look at. It holds no weights, so it may outlive its version."""

    tensors: Mapping[str, str] = {}
    """Each one's dtype and shape."""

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


def check(new: Contents, live: Contents | None, settings: Settings, *, is_rollback: bool) -> None:
    """Raises unless `new` may go live. `live` is the version that it would replace or join, if any."""
    if live is not None:
        _check_signatures_run(new, live, is_rollback=is_rollback)
    if settings.needs_signatures and not new.runnable:
        raise new.why_nothing_runs() or UnsupportedError("it has no signatures, so it could answer no call.")
    if Requirement.FINITE in settings.required and new.non_finite:
        counts = [
            f"{name!r}: {nans:,} NaN, {infs:,} infinite" for name, (nans, infs) in new.non_finite.items()
        ]
        raise MismatchError(f"--require {Requirement.FINITE} refuses these tensors:{bulleted(counts)}")
    if live is None:
        return
    if not settings.allow_nan:
        _check_no_new_nan(new, live)
    if Requirement.SAME_TENSORS in settings.required:
        _check_same(Requirement.SAME_TENSORS, new.tensors, live.tensors, "tensor {!r}")
    if Requirement.SAME_SIGNATURES in settings.required:
        _check_same(Requirement.SAME_SIGNATURES, new.signatures, live.signatures, "{}")


def _check_signatures_run(new: Contents, live: Contents, *, is_rollback: bool) -> None:
    for name in sorted(live.runnable):
        if ops := new.missing_ops.get(name):
            raise UnsupportedError(
                f"signature {name!r} cannot run, for lack of: {', '.join(ops)}. It runs in the live version."
            )
    if live.runnable and not new.runnable and not is_rollback:
        raise MismatchError(
            "it has no signature that runs, so every call that the live version answers would fail. "
            "Publish a SavedModel with signatures, or serve this under another model's name."
        )


def _check_no_new_nan(new: Contents, live: Contents) -> None:
    counts = [
        f"{name!r}: {nans:,} NaN"
        for name, (nans, _) in new.non_finite.items()
        if nans and not live.non_finite.get(name, (0, 0))[0]
    ]
    if counts:
        raise MismatchError(
            f"it has NaN where the live version has none (--allow-nan accepts that):{bulleted(counts)}"
        )


def _check_same(
    requirement: Requirement, new: Mapping[str, str], live: Mapping[str, str], title: str
) -> None:
    differences = [f"{title.format(name)} is missing" for name in live if name not in new]
    differences += [f"{title.format(name)} is new" for name in new if name not in live]
    differences += [
        f"{title.format(name)} is {kind}, and was {live[name]}"
        for name, kind in new.items()
        if live.get(name, kind) != kind
    ]
    if differences:
        raise MismatchError(
            f"--require {requirement} refuses its differences from the live version:{bulleted(differences)}"
        )
