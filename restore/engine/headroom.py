"""How much memory the machine, and each control group around this process, can still give."""

import functools
import mmap
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

_UNLIMITED = 1 << 60  # version 1 shows no limit as nearly 2**63


class _Version(NamedTuple):
    """The names that one version of cgroups uses."""

    usual_mount: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # labels in memory.stat


# Past memory.high a process is not killed, but is slowed to a crawl.
_V2 = _Version(
    "/sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
)
_V1 = _Version(
    "/sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


class _Group(NamedTuple):
    directory: str
    version: _Version
    may_inherit: bool  # a limit from a parent that the container cannot see


def available_bytes(root: str = "/") -> int:
    free = _number(_text(f"{root}/proc/meminfo"), "MemAvailable:")
    machine = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE if free is None else free << 10
    groups = _groups(root, _text(f"{root}/proc/self/cgroup"))
    return max(0, min([machine, *map(_headroom, groups)]))


def _headroom(group: _Group) -> int:
    directory, version = group.directory, group.version
    limit = min(_limit(_text(f"{directory}/{name}")) for name in version.limits)
    if limit == _UNLIMITED and not group.may_inherit:
        return limit
    statistics = _text(f"{directory}/memory.stat")
    limit = min(limit, _limit(statistics, "hierarchical_memory_limit"))
    if limit == _UNLIMITED:
        return limit
    # The page cache counts as used, but the kernel gives it up when asked.
    cache = sum(_number(statistics, label) or 0 for label in version.page_cache)
    return limit - (_number(_text(f"{directory}/{version.usage}")) or 0) + cache


@functools.lru_cache(maxsize=4)  # limits change, but mounts do not
def _groups(root: str, membership: str) -> list[_Group]:
    """This process's memory group and its visible parents, given the text of /proc/self/cgroup."""
    mounts = {version: (top, mount) for version, top, mount in _mounts(root)}
    groups = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version = _V1 if controllers else _V2
        top, mount = mounts.get(version, ("/", version.usual_mount))
        parts = [part for part in f"{path}/".removeprefix(f"{top.rstrip('/')}/").split("/") if part]
        for depth in range(len(parts) + 1):
            directory = "/".join([root + mount, *parts[:depth]])
            if any(os.path.exists(f"{directory}/{name}") for name in version.limits):
                may_inherit = version is _V1 and depth == 0 and not _is_host_root(directory)
                groups.append(_Group(directory, version, may_inherit))
    return groups


def _is_host_root(directory: str) -> bool:
    """The top of the whole tree has no parent, and its memory.stat is slow to read."""
    return os.path.exists(f"{directory}/release_agent")


def _mounts(root: str) -> Iterator[tuple[_Version, str, str]]:
    """Each mount of the memory controller: its version, the group at its top, and where it is mounted."""
    for line in _text(f"{root}/proc/self/mountinfo").splitlines():
        place, _, source = (part.split() for part in line.partition(" - "))
        if source[:1] == ["cgroup2"] or (source[:1] == ["cgroup"] and "memory" in source[-1].split(",")):
            yield _V2 if source[0] == "cgroup2" else _V1, _unescape(place[3]), _unescape(place[4])


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _limit(text: str, label: str = "") -> int:
    found = _number(text, label)
    return _UNLIMITED if found is None else min(found, _UNLIMITED)


def _number(text: str, label: str = "") -> int | None:
    found = re.search(rf"^{label} *(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None
