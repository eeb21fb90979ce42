"""The one error that lists all the ways in which a checkpoint and its reader differ."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from formats.errors import (
    CheckpointError,
    MismatchError,
    TensorNotFoundError,
    bulleted,
    describe_unknown,
    nearest,
)
from restore.errors import UnknownAndMismatchedError

_MOST_LISTED, _MOST_IN_BRIEF = 50, 3


@dataclass
class Report:
    path: str | None
    known: Collection[str]
    """The names to suggest for a missing one."""

    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    errors: list[CheckpointError] = field(default_factory=list)

    def add(self, error: CheckpointError, tensor: str | None = None) -> None:
        self.errors.append(type(error)(error.message, path=self.path, tensor=tensor))

    def add_lines(self, problems: Iterable[str]) -> None:
        self.errors += [MismatchError(problem, path=self.path) for problem in problems]

    def __bool__(self) -> bool:
        return bool(self.missing or self.extra or self.errors)

    def raise_for_request(self) -> None:
        """For a request by name, where one problem is raised as itself."""
        if len(self.errors) == 1 and not self.missing:
            raise self.errors.pop()  # kept here, it would be in a cycle with its traceback
        if self:
            kinds = {type(each) for each in self.errors} or {TensorNotFoundError}
            kind = kinds.pop() if len(kinds) == 1 else MismatchError
            if self.missing and self.errors:
                kind = UnknownAndMismatchedError
            tensor = self.missing[0] if len(set(self.missing)) == 1 and not self.errors else None
            raise kind(
                f"the request does not fit the checkpoint:{self._lines()}", path=self.path, tensor=tensor
            )

    def mismatch(self, subject: str, advice: str, *, is_brief: bool = False) -> MismatchError:
        """For a model, where a missing tensor is a mismatch too."""
        kind = UnknownAndMismatchedError if self.missing else MismatchError
        lines = self._lines(_MOST_IN_BRIEF if is_brief else _MOST_LISTED) + (f"\n{advice}" if advice else "")
        return kind(f"the checkpoint does not fit {subject}:{lines}", path=self.path)

    def _lines(self, most: int = _MOST_LISTED) -> str:
        """Each kind of problem is cut short by itself, so that none hides another."""
        hinted = most > _MOST_IN_BRIEF
        missing = describe_unknown(list(dict.fromkeys(self.missing)), self.known if hinted else ())
        extra = [
            f"nothing takes the tensor {name!r}{nearest(name, self.missing) if hinted and at < 3 else ''}"
            for at, name in enumerate(self.extra)
        ]
        others = [f"tensor {x.tensor!r}: {x.message}" if x.tensor else x.message for x in self.errors]
        return "".join(bulleted(lines, most=most) for lines in (missing, extra, others))
