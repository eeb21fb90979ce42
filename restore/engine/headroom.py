"""How much memory the machine, and each control group around this process, can still give."""

import mmap
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

_UNLIMITED = 1 << 60  # version 1 shows no limit as nearly 2**63


class _Layout(NamedTuple):
    mount: str
    limit: str
    usage: str
    cache: tuple[str, ...]  # in memory.stat


_V2 = _Layout("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = _Layout(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def available_bytes(root: str = "/") -> int:
    free = _number(_text(f"{root}/proc/meminfo"), "MemAvailable:")
    machine = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE if free is None else free << 10
    return max(0, min([machine, *_group_headrooms(root)]))


def _group_headrooms(root: str) -> Iterator[int]:
    for line in _text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        layout = _V1 if controllers else _V2
        parts = [part for part in group.split("/") if part]
        for depth in range(len(parts) + 1):
            directory = "/".join([root, layout.mount, *parts[:depth]])
            limit = _number(_text(f"{directory}/{layout.limit}"))
            if limit is not None and limit < _UNLIMITED:
                # The page cache counts as used, but the kernel gives it up when asked.
                statistics = _text(f"{directory}/memory.stat")
                cache = sum(_number(statistics, label) or 0 for label in layout.cache)
                yield limit - (_number(_text(f"{directory}/{layout.usage}")) or 0) + cache


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _number(text: str, label: str = "") -> int | None:
    found = re.search(rf"^{label} *(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None
