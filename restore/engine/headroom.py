"""How much memory the machine, and each control group around this process, can still give."""

import mmap
import os
import re
from typing import NamedTuple

from formats.cgroups import Group, groups, read_text

_UNLIMITED = 1 << 60  # version 1 shows no limit as nearly 2**63


class _Version(NamedTuple):
    """The names that one version of cgroups uses."""

    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # labels in memory.stat


# Past memory.high a process is not killed, but is slowed to a crawl.
_V2 = _Version(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
_V1 = _Version(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def available_bytes(root: str = "/") -> int:
    free = _number(read_text(f"{root}/proc/meminfo"), "MemAvailable:")
    machine = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE if free is None else free << 10
    return max(0, min([machine, *map(_headroom, groups("memory", root))]))


def _headroom(group: Group) -> int:
    directory, version = group.directory, _V2 if group.version == 2 else _V1
    limit = min(_limit(read_text(f"{directory}/{name}")) for name in version.limits)
    may_inherit_limit = version is _V1 and group.is_top and not _is_host_root(directory)
    if limit == _UNLIMITED and not may_inherit_limit:
        return limit
    statistics = read_text(f"{directory}/memory.stat")
    limit = min(limit, _limit(statistics, "hierarchical_memory_limit"))
    if limit == _UNLIMITED:
        return limit
    # The page cache counts as used, but the kernel gives it up when asked.
    cache = sum(_number(statistics, label) or 0 for label in version.page_cache)
    return limit - (_number(read_text(f"{directory}/{version.usage}")) or 0) + cache


def _is_host_root(directory: str) -> bool:
    """The top of the whole tree has no parent, and its memory.stat is slow to read."""
    return os.path.exists(f"{directory}/release_agent")


def _limit(text: str, label: str = "") -> int:
    found = _number(text, label)
    return _UNLIMITED if found is None else min(found, _UNLIMITED)


def _number(text: str, label: str = "") -> int | None:
    found = re.search(rf"^{label} *(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None
