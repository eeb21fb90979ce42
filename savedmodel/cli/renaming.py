"""The options that rewrite names, and the search for those that make one set of names match another."""

import functools
import itertools
import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Annotated, NamedTuple

import typer

_KNOWN_SUFFIXES = ("/.ATTRIBUTES/VARIABLE_VALUE", ":0")
# An object-based checkpoint doubles each dot within a level.
_SEPARATOR_CHANGES = ((), ("/=.",), (".=/",), ("..=.", "/=."), (".=_",), ("/=_",), ("\\=/",), ("__=.",))
_MOST_PREFIX_LEVELS = 4
_MOST_SAMPLED = 200


class Rule(NamedTuple):
    option: str  # as it is typed
    apply: Callable[[str], str]


def make_rules(
    strip_prefix: str | None = None,
    substrings: Sequence[str] | None = None,
    patterns: Sequence[str] | None = None,
    prefix: str | None = None,
) -> list[Rule]:
    """In the order in which they apply."""
    rules = [*map(_substring_rule, substrings or ()), *map(_pattern_rule, patterns or ())]
    if strip_prefix:
        option = f"--strip-prefix {shlex.quote(strip_prefix)}"
        rules.insert(0, Rule(option, lambda name: name.removeprefix(strip_prefix)))
    if prefix:
        rules.append(Rule(f"--prefix {shlex.quote(prefix)}", lambda name: prefix + name))
    return rules


def _substring_rule(text: str) -> Rule:
    old, equals, new = text.partition("=")
    if not (old and equals):
        raise typer.BadParameter(f"{text!r} is not of the form OLD=NEW.", param_hint="'--rename'")
    return Rule(f"--rename {shlex.quote(text)}", lambda name: name.replace(old, new))


def _pattern_rule(text: str) -> Rule:
    old, _, new = text.rpartition("=")  # a lookahead has an equals sign too
    try:
        if not old:
            raise re.error("it is not of the form PATTERN=NEW")
        pattern = re.compile(old)
        pattern.sub(new, "")
        if pattern.groups and re.search(r"\$\{?\d", new):
            raise re.error(r"refer to a group as \1, not as $1")
    except (re.error, IndexError) as error:
        raise typer.BadParameter(f"{text!r}: {error}.", param_hint="'--rename-regex'") from None
    return Rule(f"--rename-regex {shlex.quote(text)}", lambda name: pattern.sub(new, name))


def rename(rules: Sequence[Rule], name: str) -> str:
    for rule in rules:
        name = rule.apply(name)
    return name


def as_function(rules: Sequence[Rule]) -> Callable[[str], str]:
    return functools.partial(rename, rules)


def idle_rules(rules: Sequence[Rule], names: list[str]) -> Iterator[Rule]:
    """Those that change no name when their turn comes."""
    for rule in rules:
        renamed = list(map(rule.apply, names))
        if renamed == names:
            yield rule
        names = renamed


def find_rules(names: Sequence[str], wanted: set[str]) -> list[Rule]:
    """The fewest changes of prefix, separator and suffix that turn the most `names` into `wanted` ones."""
    sample = names[:: 1 + len(names) // _MOST_SAMPLED]
    removed = [f"{each}=" for each in _KNOWN_SUFFIXES if _is_usual_suffix(each, sample)]
    added = [f"$={each}" for each in _KNOWN_SUFFIXES if _is_usual_suffix(each, wanted)]
    olds, news = _usual_prefixes(_ending_alike(names, wanted)), _usual_prefixes(_ending_alike(wanted, names))
    choices = itertools.product(olds, ([], removed), _SEPARATOR_CHANGES, ([], added), news)
    return max(
        (make_rules(old, [*cut, *separators], suffix, new) for old, cut, separators, suffix, new in choices),
        key=lambda rules: (len({rename(rules, name) for name in sample} & wanted), -len(rules)),
    )


def _ending_alike(names: Collection[str], others: Collection[str]) -> Collection[str]:
    """Leaves out an optimizer's tensors, say, which outnumber the model's and would hide its prefix."""
    ends = {other.rpartition(".")[2] for other in others}
    return [name for name in names if name.rpartition(".")[2] in ends] or names


def _is_usual_suffix(suffix: str, names: Collection[str]) -> bool:
    return 2 * sum(name.endswith(suffix) for name in names) >= len(names)


def _usual_prefixes(names: Collection[str]) -> list[str]:
    """The empty one, and the commonest one of each depth."""
    prefixes = [""]
    for _ in range(_MOST_PREFIX_LEVELS):
        level = re.compile(re.escape(prefixes[-1]) + r"[^./]*[./]")
        counts = Counter(match[0] for match in map(level.match, names) if match)
        if not counts:
            break
        prefixes.append(counts.most_common(1)[0][0])
    return prefixes


StripPrefixOption = Annotated[
    str | None, typer.Option("--strip-prefix", metavar="TEXT", help="Remove this from the start of names.")
]
RenameOption = Annotated[
    list[str] | None,
    typer.Option("--rename", metavar="OLD=NEW", help="Replace a substring of names. Repeatable."),
]
RenameRegexOption = Annotated[
    list[str] | None,
    typer.Option(
        "--rename-regex",
        metavar="PATTERN=NEW",
        help=r"Replace a regular expression's matches; \1 is its first group. Repeatable.",
    ),
]
PrefixOption = Annotated[
    str | None, typer.Option("--prefix", metavar="TEXT", help="Put this before every name.")
]
