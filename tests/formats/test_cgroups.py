import os

import pytest

from formats.cgroups import usable_cores

V1_MOUNT = "9 8 0:3 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"
V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "mounts", "files", "cores"),
    [
        ("", "", {}, 64),
        ("0::/", "", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", "", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", "", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/pod/app", "", {"pod/cpu.max": "10000 100000\n", "pod/app/cpu.max": "max 100000\n"}, 1),
        ("2:cpu,cpuacct:/docker/abc", V1_MOUNT, V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n"}, 4),
        ("2:cpu,cpuacct:/docker/abc", V1_MOUNT, V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_the_count_of_cores_follows_a_quota(membership, mounts, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(str(tmp_path)) == cores
