"""Regular expressions in RE2's syntax, which match in linear time.

A plain row of characters and classes, such as Keras's punctuation pattern, means the same to Python's `re`
and cannot backtrack, so it needs no extra. Every other pattern runs on RE2 itself.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from formats.extras import require
from savedmodel.ops.common import Value, for_each
from savedmodel.ops.op import Kernel, row

_ESCAPE = r"\\[dwstnrf !-/:-@\[-`{-~]"
_ATOM = re.compile(rf"\[\^?+(?:{_ESCAPE}|[^\\\[\]])++\]|{_ESCAPE}|[^\\\[\](){{}}|*+?^$]")
_CLASS = re.compile(rb"\\[pP](?:\w|\{\^?\w+\})|\\[dswDSW]|\[\^?+(?:\[:\^?\w+:\]|\\.|[^\\\[\]])++\]")
# Python's \s also has the vertical tab. This ends in a range, so that a hyphen after it cannot make one.
_SPACES = r"\t\n\f\r - "
_NOT_UTF8 = "\udc80-\udcff"  # how `surrogateescape` decodes stray bytes, which RE2 never matches
# It does take an encoded surrogate for a character. A class that excludes only ASCII takes any sequence.
_SURROGATE = "\udced[\udca0-\udcbf][\udc80-\udcbf]"
_ANY_SEQUENCE = "[\udce0-\udcef][\udc80-\udcbf]{2}|[\udcf0-\udcf4][\udc80-\udcbf]{3}"
_REWRITE_PART = re.compile(rb"\\(\d)|\\(\\)|([^\\]+)|.", re.DOTALL)
_CHARACTER = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}|.?", re.DOTALL
)
_BOOL = np.dtype(bool)


def _as_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _compile_simple(pattern: bytes) -> re.Pattern[str] | None:
    """A row of characters and classes, the last of which may repeat. None for anything else."""
    text = _as_text(pattern)
    atoms = _ATOM.findall(text)
    rest = text.removeprefix("".join(atoms))
    if not atoms or rest not in ("", "+"):
        return None
    try:
        parts = [*map(_for_python, atoms[:-1]), _for_python(atoms[-1], "++" if rest else "")]
        return re.compile("".join(parts), re.ASCII)
    except re.error:
        return None


def _for_python(atom: str, repeat: str = "") -> str:
    atom = {r"\s": r"[\s]", ".": r"[^\n]"}.get(atom, atom)
    if not atom.startswith("["):
        return atom + repeat
    # Python reserves doubled &, | and ~ in a class for set operations.
    spelling = {r"\s": _SPACES, "&": r"\&", "|": r"\|", "~": r"\~"}
    atom = "".join(spelling.get(part, part) for part in re.findall(r"\\?.", atom, re.DOTALL))
    if not re.match(atom, _NOT_UTF8[0]):
        return atom + repeat
    malformed = _ANY_SEQUENCE if atom.isascii() else _SURROGATE
    atom = f"[^{_NOT_UTF8}{atom[2:]}{repeat}" if atom.startswith("[^") else f"(?![{_NOT_UTF8}]){atom}"
    return f"(?:{atom}|{malformed}){repeat}"


def _re2() -> Any:
    return require("re2", "text", "a regular expression")


def compile_re2(pattern: bytes) -> Any:
    re2 = _re2()
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"{pattern[:200]!r} is not a regular expression: {str(error)[:200]}") from None


def _parse_rewrite(rewrite: bytes) -> tuple[list[bytes | int], bool]:
    """Texts and group numbers, up to any bad escape, and whether that is all of `rewrite`."""
    parts: list[bytes | int] = []
    for group, backslash, text in _REWRITE_PART.findall(rewrite):
        if not (group or backslash or text):
            return parts, False
        parts.append(int(group) if group else backslash or text)
    return parts, True


def _matches(compiled: Any, text: bytes) -> Iterator[tuple[Any, int, int]]:
    """The matches that RE2 replaces, with their starts and ends. An empty one just after another is not."""
    position, last_end = 0, -1
    while position <= len(text):
        for found in compiled.finditer(text, position):
            start, end = found.span()
            if end != last_end:
                yield found, start, end
            last_end = end
            if start == end:  # `finditer` would go on from the next byte, and not the next character
                position = end + (len(_CHARACTER.findall(text[end : end + 4])[0]) or 1)
                break
        else:
            return


def _expanded(parts: Sequence[bytes | int], found: Any) -> bytes:
    return b"".join((found[part] or b"") if isinstance(part, int) else part for part in parts)


def _searching_replacer(pattern: bytes, rewrite: bytes, everywhere: bool) -> Callable[[bytes], bytes]:
    if b"\\" not in rewrite and (simple := _compile_simple(pattern)):
        replace = functools.partial(simple.sub, _as_text(rewrite), count=0 if everywhere else 1)
        return lambda text: replace(_as_text(text)).encode(errors="surrogateescape")
    compiled, (parts, is_whole) = compile_re2(pattern), _parse_rewrite(rewrite)
    if any(isinstance(part, int) and part > compiled.groups for part in parts) or not (
        is_whole or everywhere
    ):
        return lambda text: text  # RE2 declines, and TensorFlow does not look

    has_groups = any(isinstance(part, int) for part in parts)
    fixed = b"".join(part for part in parts if isinstance(part, bytes))

    # The binding's `sub` follows Python's rules, for escapes and for an empty match beside another match.
    def run(text: bytes) -> bytes:
        pieces: list[bytes] = []
        copied = 0
        for found, start, end in _matches(compiled, text):
            pieces += text[copied:start], _expanded(parts, found) if has_groups else fixed
            copied = end
            if not everywhere:
                break
        return b"".join([*pieces, text[copied:]])

    return run


def _replacer(pattern: bytes, rewrite: bytes, everywhere: bool) -> Callable[[bytes], bytes]:
    """A pattern of one class, such as punctuation, is a table of bytes wherever it meets only ASCII."""
    search = _searching_replacer(pattern, rewrite, everywhere)
    if not everywhere or len(rewrite) > 1 or not _CLASS.fullmatch(pattern):
        return search
    images = [search(bytes([code])) for code in range(128)]
    table = b"".join(image or b" " for image in images) + bytes(range(128, 256))
    deleted = bytes(code for code, image in enumerate(images) if not image)
    if pattern.isascii() and not pattern.startswith(b"[^") and _compile_simple(pattern):
        return lambda text: text.translate(table, deleted)  # it matches only ASCII
    return lambda text: text.translate(table, deleted) if text.isascii() else search(text)


def _static_replace(*, pattern: bytes, rewrite: bytes, replace_global: bool = True) -> Kernel:
    return for_each(_replacer(pattern, rewrite, replace_global))


def _static_full_match(*, pattern: bytes) -> Kernel:
    if simple := _compile_simple(pattern):
        return for_each(lambda text: simple.fullmatch(_as_text(text)) is not None, _BOOL)
    compiled = compile_re2(pattern)
    return for_each(lambda text: compiled.fullmatch(text) is not None, _BOOL)


def _replace(*, replace_global: bool = True) -> Kernel:
    _re2()  # the pattern is not known until the call

    def run(texts: Value, pattern: Value, rewrite: Value) -> Value:
        return for_each(_searching_replacer(pattern.item(), rewrite.item(), replace_global))(texts)

    return run


def _full_match() -> Kernel:
    _re2()
    return lambda texts, pattern: _static_full_match(pattern=pattern.item())(texts)


OPS = {
    "RegexFullMatch": row(_full_match, ignores=""),
    "RegexReplace": row(_replace, ignores=""),
    "StaticRegexFullMatch": row(_static_full_match, ignores=""),
    "StaticRegexReplace": row(_static_replace, ignores=""),
}
