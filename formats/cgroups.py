"""The control groups around this process, and the project's one count of cores, which follows their quota."""

import functools
import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple


class Group(NamedTuple):
    directory: str
    version: int  # of cgroups: 1 or 2
    is_top: bool  # of what is mounted; a container cannot see the parents of that one


@functools.cache
def usable_cores(root: str = "/") -> int:
    """The cores that this process may run on, or its CPU quota rounded up if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for directory, version, _ in groups("cpu", root):
        names = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        quota_and_period = " ".join(read_text(f"{directory}/{name}") for name in names).split()
        if len(quota_and_period) == 2 and quota_and_period[0].isdecimal():  # no quota is "max" or -1
            quota, period = map(int, quota_and_period)
            cores = min(cores, math.ceil(quota / period))
    return cores


def groups(controller: str, root: str = "/") -> list[Group]:
    """This process's group for a controller such as "memory", and that group's visible parents."""
    return _groups(controller, root, read_text(f"{root}/proc/self/cgroup"))


@functools.lru_cache(maxsize=4)  # limits change, but mounts do not
def _groups(controller: str, root: str, membership: str) -> list[Group]:
    mounts = {version: (top, mount) for version, top, mount in _mounts(controller, root)}
    found = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version, usual_mount = (1, f"/sys/fs/cgroup/{controller}") if controllers else (2, "/sys/fs/cgroup")
        top, mount = mounts.get(version, ("/", usual_mount))
        parts = [part for part in f"{path}/".removeprefix(f"{top.rstrip('/')}/").split("/") if part]
        for depth in range(len(parts) + 1):
            found.append(Group("/".join([root + mount, *parts[:depth]]), version, is_top=depth == 0))
    return found


def _mounts(controller: str, root: str) -> Iterator[tuple[int, str, str]]:
    """Each mount of a controller: its version, the group at its top, and where it is mounted."""
    for line in read_text(f"{root}/proc/self/mountinfo").splitlines():
        place, _, source = (part.split() for part in line.partition(" - "))
        if source[:1] == ["cgroup2"] or (source[:1] == ["cgroup"] and controller in source[-1].split(",")):
            yield 2 if source[0] == "cgroup2" else 1, _unescape(place[3]), _unescape(place[4])


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def read_text(path: str) -> str:
    """A file of /proc or /sys. Empty if this system lacks it."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
