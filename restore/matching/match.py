"""Decides which stored tensors fill which of a model's, and checks it all. It reads and changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from formats.checkpoint import opaque_problem
from formats.dtypes import DType, Shape, StoredType, as_stored_type
from formats.errors import MismatchError
from formats.layout.boxes import Box
from formats.layout.index import OPAQUE_TYPES
from restore.matching.catalogue import Catalogue, Stored
from restore.matching.composing import Expression, describe, names_in
from restore.matching.policy import Policy
from restore.request.renaming import unwrapped
from restore.request.report import Report

_MOST_SAMPLED = 200


class Leaf(NamedTuple):
    """A tensor that a model wants."""

    names: Sequence[str]
    """Several if they are tied. The first one names the result."""
    dtype: StoredType | DType | None = None  # None is as stored
    shape: tuple[int | None, ...] | None = None  # of the whole; None fits anything
    boxes: Sequence[Box] | None = None
    """This process's parts. One gives its array, and none or several a dict of arrays by box."""
    made_from: Sequence[Expression] | None = None
    """What to look for in place of `names`. All that are found must hold the same values."""
    if_missing: Literal["ask", "keep", "refuse"] = "ask"
    """Whether it may go unfilled: if the policy allows that, always, or never."""
    declared: StoredType | DType | None = None
    """The dtype by which narrowing is judged, if the user has asked for `dtype` in its place."""
    target: Any = None
    """Memory to fill, as for `into=`."""


class Fill(NamedTuple):
    """A leaf, and what it gets."""

    leaf: Leaf
    type: StoredType
    shape: Shape  # of the whole
    sources: tuple[Expression, ...]
    """There are several only if it takes their values to tell that they are equal."""


class Match(NamedTuple):
    catalogue: Catalogue
    policy: Policy
    fills: dict[str, Fill]  # by the leaf's first name
    unfilled: list[Leaf]


def match(
    catalogue: Catalogue,
    leaves: Sequence[Leaf],
    policy: Policy,
    *,
    ignored: Container[str] = (),
    problems: Iterable[str] = (),
    advice: str = "",
) -> Match:
    """Raises one `MismatchError` that lists all that is wrong.

    Stored names that are `ignored` are never extra. The caller's own `problems` join the report, and its
    `advice` replaces the usual one.
    """
    found, report = Match(catalogue, policy, {}, []), Report(catalogue.path, ())
    used: set[str] = set()
    spellings = stored_spellings(
        catalogue.rows, [name for x in leaves if x.made_from is None for name in x.names]
    )
    fitting: dict[Hashable, Fill] = {}  # leaves and tensors come in few kinds, and each pair is checked once
    for leaf in leaves:
        sources: tuple[Expression, ...]
        if leaf.made_from is None:
            sources = tuple([spellings[name] for name in leaf.names if name in spellings])
            used.update(sources)  # type: ignore[arg-type]
        else:
            sources = tuple([x for x in leaf.made_from if _is_complete(x, catalogue, used, report)])
        if sources:
            is_plain = len(sources) == 1 and isinstance(sources[0], str)
            kind = catalogue.kind_of(sources[0]) if is_plain else None  # type: ignore[arg-type]
            form = kind, leaf.dtype, leaf.declared, leaf.shape
            if kind is not None and (alike := fitting.get(form)):
                found.fills[leaf.names[0]] = Fill(leaf, alike.type, alike.shape, sources)
            elif fill := _fill(leaf, sources, catalogue, policy, report):
                found.fills[leaf.names[0]] = fitting[form] = fill
            continue
        found.unfilled.append(leaf)
        if leaf.if_missing == "refuse" or (leaf.if_missing == "ask" and not policy.allow_missing):
            report.missing.append(leaf.names[0])
    report.known = spare = [name for name in catalogue if name not in used and name not in ignored]
    if unscaled := _dropped_scales(catalogue, used):
        advice = "Load it into a model that is quantized in the same way."
    report.add_lines([*unscaled, *problems])
    report.extra = [] if policy.allow_extra else spare
    if not (used or report) and (spare or any(leaf.if_missing != "keep" for leaf in leaves)):
        report.missing, report.extra = [leaf.names[0] for leaf in leaves], spare
        report.add_lines(["nothing would be filled"])
    if report:
        # Where no name matches, a few of each side show why.
        is_brief = not used and len(report.missing) > 1
        raise report.mismatch(policy.subject, advice or _advice(found, report, spare), is_brief=is_brief)
    return found


def stored_spellings(stored: Collection[str], wanted: Sequence[str]) -> Mapping[str, str]:
    """The stored name of each wanted one that is there. Either side may have been saved in a wrapper."""
    found = {name: name for name in wanted if name in stored}
    if len(found) == len(wanted):
        return found
    groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((wanted, stored)):
        for name in names:
            groups[unwrapped(name)][side].append(name)
    # A model may have a child called `module` too. Its names then keep their order of depth.
    for ours, theirs in groups.values():
        if len(ours) == len(theirs) == len(set(map(len, ours))) == len(set(map(len, theirs))):
            found.update(zip(sorted(ours, key=len), sorted(theirs, key=len), strict=True))
    return found


def _is_complete(expression: Expression, catalogue: Catalogue, used: set[str], report: Report) -> bool:
    """Whether all its parts are stored. If only some are, the others are missing under any policy."""
    if isinstance(expression, str) and expression in catalogue.rows:
        used.add(expression)
        return True
    names = names_in(expression)
    absent = [name for name in names if name not in catalogue]
    if len(absent) < len(names):
        report.missing += absent
        used.update(name for name in names if name in catalogue)
    return not absent


def _fill(
    leaf: Leaf, sources: Sequence[Expression], catalogue: Catalogue, policy: Policy, report: Report
) -> Fill | None:
    name, first = leaf.names[0], sources[0]
    try:
        described = [describe(source, catalogue) for source in sources]
    except MismatchError as error:
        report.add_lines([f"{name!r} cannot be made: {error.message.removesuffix('.')}"])
        return None
    for source, stored in zip(sources, described, strict=True):
        if misfits := _misfits(leaf, stored, policy, is_plain=isinstance(source, str)):
            report.add_lines(f"{name!r} {misfit}" for misfit in misfits)
            return None
    unknown = []
    for source, stored in zip(sources[1:], described[1:], strict=True):
        is_equal = None
        if isinstance(first, str) and isinstance(source, str):
            is_equal = catalogue.are_equal(first, source)
        if is_equal is False or stored.shape != described[0].shape:
            report.add_lines([tie_problem(first, source)])
        elif is_equal is None:
            unknown.append(source)
    result = described[0].type if leaf.dtype is None else as_stored_type(leaf.dtype)
    return Fill(leaf, result, described[0].shape, (first, *unknown))


def tie_problem(first: Expression, second: Expression) -> str:
    names = (repr(names_in(each)[0]) for each in (first, second))
    return f"{' and '.join(names)} are tied in the model, but the checkpoint holds different values"


def _misfits(leaf: Leaf, stored: Stored, policy: Policy, *, is_plain: bool) -> list[str]:
    if stored.type.name in OPAQUE_TYPES:
        return [f"cannot be read: {opaque_problem(stored.type.name).removesuffix('.')}"]
    misfits = []
    if leaf.shape is not None and not _shape_fits(stored.shape, leaf.shape):
        misfits.append(f"has shape {tuple(leaf.shape)}, but is stored as {stored.shape}")
    judged = leaf.dtype if leaf.declared is None else leaf.declared
    target = None if judged is None else as_stored_type(judged)
    if stored.is_quantized:
        if not (target.is_floating if target else is_plain):
            misfits.append("is stored quantized, and only a floating dtype gets its scales applied")
    elif target and (problem := policy.cast_problem(stored.type, target)):
        misfits.append(problem)
    return misfits


def _shape_fits(shape: Shape, wanted: Sequence[int | None]) -> bool:
    return shape == wanted or (
        len(shape) == len(wanted) and all(x in (None, size) for size, x in zip(shape, wanted, strict=True))
    )


def _dropped_scales(catalogue: Catalogue, used: Collection[str]) -> list[str]:
    if not catalogue.scales:
        return []
    keys = set(map(catalogue.key_of, used))
    return [
        f"{key!r} holds quantized codes, and nothing takes their scales: {', '.join(map(repr, dropped))}"
        for key, scales in catalogue.scales.items()
        if key in keys and (dropped := [scale for scale in scales if scale not in keys])
    ]


def _advice(found: Match, report: Report, spare: list[str]) -> str:
    """Leniency is advised only where it is all that is needed, and loses no tensor to a wrong name."""
    if report.missing and spare:
        root = _likely_subtree(report.missing, spare) if not found.fills else None
        return f"Pass subtree={root!r}." if root else "If the names differ, pass subtree= or rename=."
    unfilled = {leaf.names[0] for leaf in found.unfilled if leaf.if_missing == "ask"}
    if report.errors or not found.fills or not unfilled.issuperset(report.missing):
        return ""
    if report.missing:
        return f"To keep their present values, pass {found.policy.lenient_option or 'allow_missing=True'}."
    return f"To leave those out, pass {found.policy.lenient_option or 'allow_extra=True'}."


def _likely_subtree(missing: Sequence[str], spare: Sequence[str]) -> str | None:
    """The only path below which all the missing names are stored. Of two, such as a model and its moving
    average, either might be wrong."""
    sample = set(missing[:_MOST_SAMPLED])
    roots = Counter(
        name[:at]
        for name in spare
        for at, char in enumerate(name)
        if char == "." and name[at + 1 :] in sample
    )
    whole = [root for root, count in roots.items() if count == len(sample)]
    return whole[0] if len(whole) == 1 else None
