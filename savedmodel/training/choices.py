"""The options of a manager's `restore` and `load`."""

from typing import Any, NamedTuple

from restore.interface import Catalogue, Options, Policy, Rename, RestoreOptions, open_catalogue, renaming
from savedmodel.core.restoring import Restorer

_OF_POLICY = ("allow_missing", "allow_extra", "narrow", "truncate")


class ResumeOptions(RestoreOptions, total=False):
    subtree: str | None
    rename: Rename | None
    allow_missing: bool
    allow_extra: bool
    narrow: bool
    truncate: bool


class Choices(NamedTuple):
    policy: Policy
    given: RestoreOptions
    options: Options
    subtree: str | None
    rename: Rename | None
    """It may have unused keys, since the steps that were saved after a rename have the new names."""

    @classmethod
    def of(cls, given: ResumeOptions) -> "Choices":
        rest: Any = dict(given)
        policy = Policy(subject="the state", **{name: rest.pop(name, False) for name in _OF_POLICY})
        subtree, rename = rest.pop("subtree", None), rest.pop("rename", None)
        renaming.rename_all([], rename)  # which checks its type, also before there is a step
        return cls(policy, rest, Options.of(rest, writable=True), subtree, rename)

    def open(self, prefix: str) -> Catalogue:
        return open_catalogue(prefix, self.options, by_key=True)

    def restorer(self, variables: Any) -> Restorer:
        view: Any = {"subtree": self.subtree, "rename": self.rename}
        return Restorer(variables, self.policy, self.given, **view, allow_unused_renames=True)
